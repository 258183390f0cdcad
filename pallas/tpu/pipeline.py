"""Bringing a weight of any format through VMEM.

Pallas copies in the inputs of one *grid step*. A loop takes them a *chunk* at a time, and the
blocks of a chunk are unrolled. A register holds two slabs, so one field of its words is the even
or the odd half of 16 inputs.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from gizquant_jax._core import packing
from gizquant_jax._core.narrow_floats import E4M3, widen
from gizquant_jax._core.packing import BLOCK_SIZE, SLAB
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import ScalarFormat
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Block, Ref
from gizquant_jax.pallas.tpu.launch import LANES, SUBLANES

# A `BlockSpec` of 8-bit scales needs a multiple of 32 rows, and so of 32 superblocks.
_MAX_STEP_INPUTS = 32 * common.MAX_UNROLLED_INPUTS

ScaleBuffers = dict[str, Ref]
"""Scratch memory for each scale array, as `Pipeline.scale_buffers` describes it."""

ChunkConsumer = Callable[[Array | int, list[Block]], None]
"""Takes a chunk's first input within the grid step, and its blocks."""


class WeightRefs(NamedTuple):
    """A weight's operands in VMEM. The same tree holds their arrays and their specs."""

    codes: Ref
    scale_arrays: dict[str, Ref]


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A grid step takes `lanes` rows and `step_inputs` inputs."""

    scheme: ScalarFormat
    columns: int
    lanes: int
    chunk_inputs: int
    """A multiple of 256, to keep loads aligned."""

    @property
    def step_inputs(self) -> int:
        return min(self.columns, _MAX_STEP_INPUTS)

    @property
    def steps(self) -> int:
        return pl.cdiv(self.columns, self.step_inputs)

    def _words(self, inputs: int) -> int:
        return inputs * self.scheme.bits // 32

    def _keeps_bits(self, name: str) -> bool:
        """Whether these are the E4M3 scales of an INT8 grid, which may index a table."""
        return self.scheme.decoding.on_int8_grid and self.scheme.scale_specs[name].dtype == E4M3

    def operands(self, q: Quantized) -> WeightRefs:
        return WeightRefs(q.codes, common.loadable_scales(q))

    def specs(self, row_axis: int = 0, input_axis: int = -1) -> WeightRefs:
        """For a grid that goes through the weight's rows and inputs along these axes."""

        def block_spec(height: int) -> pl.BlockSpec:
            if height == 0:  # One value serves the whole row, at every step.
                return pl.BlockSpec((1, self.lanes), lambda *grid: (0, grid[row_axis]))
            return pl.BlockSpec(
                (height, self.lanes), lambda *grid: (grid[input_axis], grid[row_axis])
            )

        superblocks = self.step_inputs // self.scheme.superblock_size
        scale_arrays = {
            name: block_spec(superblocks * spec.values_per_superblock)
            for name, spec in self.scheme.scale_specs.items()
        }
        return WeightRefs(block_spec(self._words(self.step_inputs)), scale_arrays)

    def scale_buffers(self) -> dict[str, Any]:
        """Scratch for the scales in 32 bits, since only those can be loaded a row at a time.

        Scales that stay as bits get one buffer for each 128 lanes, so that a load can broadcast.
        """
        buffers: dict[str, Any] = {}
        for name, block_spec in self.specs().scale_arrays.items():
            dtype = self.scheme.scale_specs[name].dtype
            height, _ = block_spec.block_shape
            if self._keeps_bits(name):
                buffers[name] = [pltpu.VMEM((height, LANES), jnp.uint32)] * (self.lanes // LANES)
            elif jnp.issubdtype(dtype, jnp.floating):
                buffers[name] = pltpu.VMEM((height, self.lanes), jnp.float32)
            else:
                buffers[name] = pltpu.VMEM((height, self.lanes), jnp.uint32)
        return buffers

    def run(
        self,
        weight: WeightRefs,
        scale_buffers: ScaleBuffers,
        consume: ChunkConsumer,
        input_axis: int,
        only_sign: Array | None = None,
    ) -> None:
        """Call `consume` for each chunk of a grid step.

        With `only_sign`, E4M3 scales that have the other sign bit count as 0.
        """
        self._fill_scale_buffers(weight, scale_buffers, only_sign)
        load_blocks = functools.partial(self._load_blocks, weight.codes, scale_buffers)

        def consume_full_chunk(chunk: Array, _: None) -> None:
            first_input = pl.multiple_of(chunk * self.chunk_inputs, self.chunk_inputs)
            consume(first_input, load_blocks(chunk, self.chunk_inputs))

        # The last grid step may be shorter than the others, and may end in part of a chunk.
        last_step_inputs = self.columns - (self.steps - 1) * self.step_inputs
        last_step_chunks, leftover_inputs = divmod(last_step_inputs, self.chunk_inputs)
        is_last_step = pl.program_id(input_axis) == self.steps - 1
        step_chunks = self.step_inputs // self.chunk_inputs
        if step_chunks:
            chunks: Array | int = step_chunks
            if last_step_chunks != step_chunks:
                chunks = jnp.where(is_last_step, last_step_chunks, step_chunks)
            lax.fori_loop(0, chunks, consume_full_chunk, None)
        if leftover_inputs:

            @pl.when(is_last_step)
            def consume_leftover() -> None:
                first_input = last_step_chunks * self.chunk_inputs
                consume(first_input, load_blocks(last_step_chunks, leftover_inputs))

    def _fill_scale_buffers(
        self, weight: WeightRefs, scale_buffers: ScaleBuffers, only_sign: Array | None
    ) -> None:
        for name, spec in self.scheme.scale_specs.items():
            scales = common.widen_scales(weight.scale_arrays[name][...], spec.dtype)
            if not self._keeps_bits(name):
                is_e4m3 = spec.dtype == E4M3  # Here a register widens 8 groups at once.
                scale_buffers[name][...] = widen(scales << 24, E4M3) if is_e4m3 else scales
                continue
            if only_sign is not None:
                scales = jnp.where((scales >> 7) == only_sign.astype(jnp.uint32), scales, 0)
            for index, buffer in enumerate(scale_buffers[name]):
                buffer[...] = scales[:, LANES * index : LANES * (index + 1)]

    def _load_blocks(
        self, codes_ref: Ref, scale_buffers: ScaleBuffers, chunk: Array | int, inputs: int
    ) -> list[Block]:
        """The blocks of a chunk's first `inputs` inputs."""
        scheme = self.scheme
        first_word = pl.multiple_of(jnp.int32(chunk) * self._words(self.chunk_inputs), SUBLANES)
        words_ref = codes_ref.at[pl.ds(first_word, self._words(inputs))]
        chunk_superblocks = self.chunk_inputs // scheme.superblock_size

        @functools.cache
        def read_scale(superblock: int, name: str, index: int) -> Array:
            spec = scheme.scale_specs[name]
            row: Array | int = 0
            if spec.values_per_superblock:
                row = (chunk * chunk_superblocks + superblock) * spec.values_per_superblock + index
            if not self._keeps_bits(name):
                return scale_buffers[name][pl.ds(row, 1), :]
            parts = [buffer[pl.ds(row, 1), :] for buffer in scale_buffers[name]]
            registers = [jnp.broadcast_to(part, (SUBLANES, LANES)) for part in parts]
            return jnp.concatenate(registers, axis=1)

        blocks = []
        for first_input in range(0, inputs, BLOCK_SIZE):
            slabs = _load_double_slabs(words_ref, self._words(first_input), scheme.bits)
            blocks.append(Block(scheme, slabs, read_scale, first_input))
        return blocks


def _stack_slabs(first: Array, second: Array) -> Array:
    """One register with `first` in sublanes 0 to 3, and `second` in the others."""
    # A roll's result is aligned to a register. Mosaic would realign a concatenation at every use.
    return pltpu.roll(jnp.concatenate([second, first]), SLAB, 0)


def _load_double_slabs(words_ref: Ref, first_word: int, bits: int) -> Sequence[Array]:
    """A block's registers, in place of the slabs that `packing` expects.

    Where `packing` looks for an even run's slab, it finds that run's words above the next run's.
    It never asks for an odd run, so the slabs of those are only filled to keep the numbering.
    """

    def load_slab(word: int) -> Array:
        return words_ref[pl.ds(word, SLAB), :]

    slabs: list[Array] = []
    for plane in packing.planes(bits):
        start = first_word + SLAB * plane.start
        if plane.width == 1:  # Both runs are in one slab, one bit apart.
            slab = load_slab(start)
            slabs.append(_stack_slabs(slab, slab >> 1))
            continue
        for word in range(start, start + SLAB * plane.width, SUBLANES):
            if word % SUBLANES == 0:
                register = words_ref[pl.ds(word, SUBLANES), :]
            else:
                register = _stack_slabs(load_slab(word), load_slab(word + SLAB))
            slabs += [register, register]
    return slabs
