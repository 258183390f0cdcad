"""What the TPU and the GPU kernels have in common.

A *pair* is a uint32 that holds an even input's bfloat16 in its low half and the next input's in
its high half, which is how both kinds of matrix unit take their operands. `packing` defines
blocks, slabs, planes and runs.

A kernel chooses its instructions by matching on the format's `Decoding`. Where it has none for that
record, it runs the format's `levels`, `factors` and `apply_factors` in float32.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from gizquant_jax._core import packing
from gizquant_jax._core.narrow_floats import E4M3, widen
from gizquant_jax._core.packing import BLOCK_SIZE, RUN_SIZE
from gizquant_jax._core.token_groups import Groups, per_token
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.levels import FloatLevels, TableLevels
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import ScalarFormat, as_scalar, known_factors
from gizquant_jax._formats.w4 import ROW_SCALES

Ref: TypeAlias = Any
"""A Pallas reference to memory, or a view of one. The two have no public type in common."""

MAX_UNROLLED_INPUTS = 256
"""The longest superblock or rotation that the kernels unroll."""

BOTH_HALVES = 0x10001
"""Multiplying by this copies 16 bits into both halves of a pair."""

GROUP_SCALES = "groups"
"""The leaf of E4M3 scales in a format that `has_grid_table`."""

FLOAT32_TERMS = 3
"""A bfloat16 has 8 significant bits, so a sum of three holds a float32."""

_SCALE_DTYPES = (
    *("float32", "bfloat16", "float16", E4M3.name),
    *("uint32", "int32", "uint16", "uint8", "int8"),
)
_MAX_TABLE_BITS = 8
_PAIR_SIGNS = 0x8000 * BOTH_HALVES


def unsupported(scheme: Format) -> str | None:
    """Why no kernel takes this format, if none does."""
    rotation = scheme.decoding.rotation
    if not scheme.decoding.is_scalar:
        return f"the kernels need a code for each weight, and {scheme.name} is no ScalarFormat"
    if scheme.group_size % 16:
        return f"the kernels need groups of a multiple of 16 inputs, not {scheme.group_size}"
    if scheme.input_multiple > MAX_UNROLLED_INPUTS:
        return f"the kernels need groups and rotations that divide {MAX_UNROLLED_INPUTS} inputs"
    if rotation and rotation.kind == "other":
        return "the kernels rotate only by `hadamard`, `signed_hadamard` or `regular_hadamard`"
    for name, spec in scheme.scale_specs.items():
        if (dtype := jnp.dtype(spec.dtype).name) not in _SCALE_DTYPES:
            return f"the kernels load no {dtype}, which is the type of {name}"
    if scheme.bits > _MAX_TABLE_BITS and as_scalar(scheme).table(scheme.codebook_spec) is not None:
        return f"the kernels look up codes of at most {_MAX_TABLE_BITS} bits, not {scheme.bits}"
    return None


def without_row_scales(q: Quantized) -> Quantized:
    """A weight on an INT8 grid as one that decodes to the grid's own numbers."""
    return q.replace(**{ROW_SCALES: jnp.ones_like(q.scale_arrays[ROW_SCALES])})


def row_scales(q: Quantized, groups: Groups, tokens: int) -> Array:
    """The row scales of an INT8 grid: `[1, rows]`, or with groups `[tokens, rows]`."""
    return per_token(groups, q.scale_arrays[ROW_SCALES], tokens)


def of_each_expert(function: Callable[[Quantized], Any], q: Quantized, groups: Groups) -> Any:
    """`function(q)`, or with groups its stacked results for each expert."""
    return function(q) if groups is None else jax.vmap(function)(q)


class Block(NamedTuple):
    """128 inputs of some rows, as a dequantizer finds them in fast memory."""

    scheme: ScalarFormat
    slabs: Sequence[Array]
    read_scale: Callable[[int, str, int], Array]
    """`read_scale(superblock, name, index)` gives 32-bit values. E4M3 may come as its bits."""
    first_input: int
    """Like `superblock`, this counts from the start of the chunk that the pipeline has loaded."""

    def _locate(self, run: int) -> tuple[int, int]:
        """A run's superblock, and its group within that."""
        superblock, offset = divmod(self.first_input + RUN_SIZE * run, self.scheme.superblock_size)
        return superblock, offset // self.scheme.group_size

    def factors(self, run: int) -> tuple[Array, ...]:
        """The float32 factors of a run. The compilers merge repeated requests."""
        superblock, group = self._locate(run)

        def read(name: str, index: int = 0) -> Array:
            value = self.read_scale(superblock, name, index)
            if self.scheme.scale_specs[name].dtype == E4M3 and value.dtype == jnp.uint32:
                return widen(value << 24, E4M3)
            return value

        return self.scheme.factors(read, group)

    def scale_byte(self, run: int) -> Array:
        """The bits of a run's E4M3 scale, which choose its row of `grid_table`."""
        superblock, group = self._locate(run)
        return self.read_scale(superblock, GROUP_SCALES, group)

    def computed_levels(self, run: int, half: int) -> Array:
        """The float32 levels of a run's even or odd inputs, in a format without a table."""
        codes = packing.extract_msb_aligned(self.slabs, self.scheme.bits, run, half)
        return self.scheme.levels(None, codes)


def level_table(q: Quantized) -> Array:
    """The float32 level of every code."""
    scheme = as_scalar(q.scheme)
    codes = jnp.arange(1 << scheme.bits, dtype=jnp.uint32)
    return scheme.levels(q.codebook, codes << (32 - scheme.bits))


def has_grid_table(scheme: ScalarFormat) -> bool:
    """Whether `grid_table` serves this format."""
    factors = scheme.decoding.factors
    if factors is None or factors.multipliers != GROUP_SCALES:
        return False
    return scheme.bits == 4 and scheme.scale_specs[GROUP_SCALES].dtype == E4M3


def grid_table(q: Quantized) -> Array:
    """A W4 weight's INT8 number for each E4M3 scale and each code: float32 `[256, 16]`."""
    scales = widen(jnp.arange(256, dtype=jnp.uint32) << 24, E4M3)
    return known_factors(q.scheme).grid(level_table(q), scales[:, None])


def has_bfloat16_table(scheme: ScalarFormat) -> bool:
    """Whether a kernel may round the format's table to bfloat16.

    On an INT8 grid it may not, since a level would then round to another INT8 number.
    """
    return isinstance(scheme.decoding.levels, TableLevels) and not scheme.decoding.on_int8_grid


def has_mirrored_table(scheme: ScalarFormat) -> bool:
    """Whether a kernel may look up a magnitude, and take a code's top bit as its sign."""
    levels = scheme.decoding.levels
    return isinstance(levels, TableLevels) and levels.mirrored


def loadable_scales(q: Quantized) -> dict[str, Array]:
    """The scale arrays, with the float types that not every chip loads as unsigned integers."""

    def loadable(scales: Array) -> Array:
        if scales.dtype in (jnp.float16, E4M3):
            return lax.bitcast_convert_type(scales, f"uint{8 * scales.dtype.itemsize}")
        return scales

    return {name: loadable(scales) for name, scales in q.scale_arrays.items()}


def widen_scales(loaded: Array, dtype: DTypeLike) -> Array:
    """Values from `loadable_scales` that were of `dtype`, as `Block.read_scale` gives them."""
    if jnp.issubdtype(loaded.dtype, jnp.floating):
        return loaded.astype(jnp.float32)
    if loaded.dtype != jnp.uint32:
        loaded = packing.as_unsigned(loaded.astype(jnp.int32))
    return widen(loaded << 16, dtype) if dtype == jnp.float16 else loaded


def to_pairs(even: Array, odd: Array) -> Array:
    """float32 values as pairs, in plain JAX."""
    low = lax.bitcast_convert_type(even.astype(jnp.bfloat16), jnp.uint16)
    high = lax.bitcast_convert_type(odd.astype(jnp.bfloat16), jnp.uint16)
    return low.astype(jnp.uint32) | (high.astype(jnp.uint32) << 16)


def sign_pairs(block: Block, run: int) -> Array:
    """The top bits of a run's codes, moved to the sign bits of pairs."""
    top_plane = packing.planes(block.scheme.bits)[-1]
    slab, shift = top_plane.locate(run)
    return packing.move(block.slabs[slab], shift + top_plane.width - 1, 15, _PAIR_SIGNS)


def float_pairs(block: Block, run: int) -> Array:
    """A run's levels as pairs, if they are bfloat16 or full-range E4M3.

    E4M3's subnormals come out up to 2 ** -7 too large. A block's largest level is 448, so that is
    far below the rounding of the activations.
    """
    slab, shift = packing.planes(block.scheme.bits)[0].locate(run)
    if block.scheme.decoding.levels == FloatLevels("bfloat16"):
        return block.slabs[slab]
    # E4M3 has 3 bits of mantissa and a bias of 7, where bfloat16 has 7 bits and a bias of 127.
    magnitudes = packing.move(block.slabs[slab], shift, 4, 0x07F0 * BOTH_HALVES)
    rebiased = magnitudes + np.uint32(((127 - 7) << 7) * BOTH_HALVES)
    return rebiased | sign_pairs(block, run)


def rotation_of(scheme: Format) -> np.ndarray:
    """The format's rotation, with the identity for none."""
    return np.eye(1) if scheme.rotation is None else scheme.rotation


def _block_diagonal(matrix: np.ndarray, min_size: int) -> np.ndarray:
    """A square matrix repeated along the diagonal until it is at least `min_size` wide."""
    return np.kron(np.eye(max(min_size // len(matrix), 1)), matrix)


def reordered_rotation(scheme: Format, order: np.ndarray) -> np.ndarray:
    """The format's rotation, followed by a permutation of each `len(order)` results.

    INT8 weights leave a dequantizer in an order that suits its registers. Permuting the
    activations to match costs nothing when it is part of their rotation.
    """
    rotation = _block_diagonal(rotation_of(scheme), len(order))
    row_groups = rotation.reshape(-1, len(order), len(rotation))
    return row_groups[:, order].reshape(rotation.shape)


def sign_matrix(rotation: np.ndarray) -> tuple[np.ndarray, float]:
    """For `x @ rotation.T`: a bfloat16 matrix of 0 and ±1, at least 128 wide, and its factor."""
    signs = _block_diagonal(np.sign(rotation.T), BLOCK_SIZE)
    return signs.astype(jnp.bfloat16), float(np.abs(rotation).max())


def bfloat16_terms(values: Array, count: int) -> list[Array]:
    """Up to `count` bfloat16 arrays that sum to the values. Each adds 8 bits of precision."""
    if values.dtype == jnp.bfloat16:
        return [values]
    terms = []
    remainder = values.astype(jnp.float32)
    for _ in range(count - 1):
        # The term is masked, since XLA may optimize away a cast to bfloat16 and back.
        high_bits = lax.bitcast_convert_type(remainder, jnp.uint32) & np.uint32(0xFFFF0000)
        term = lax.bitcast_convert_type(high_bits, jnp.float32)
        terms.append(term.astype(jnp.bfloat16))
        remainder = remainder - term
    return [*terms, remainder.astype(jnp.bfloat16)]


def terms_for(dtype: DTypeLike) -> int:
    """How many `bfloat16_terms` a result of this type needs."""
    return 2 if jnp.dtype(dtype).itemsize == 2 else FLOAT32_TERMS
