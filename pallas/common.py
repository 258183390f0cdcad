"""What the TPU and the GPU kernels have in common.

A *pair* is a uint32 that holds an even input's bfloat16 in its low half and the next input's in
its high half, which is how both kinds of matrix unit take their operands.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from gizquant_jax._core import packing
from gizquant_jax._core.narrow_floats import widen
from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import Shortcut
from gizquant_jax._formats.w4 import Int8Grid

LONGEST = 256
"""The most inputs in a span or a rotation that the kernels unroll."""

SIGNS = 0x80008000
"""The sign bits of a pair."""

E4M3 = np.dtype(jnp.float8_e4m3fn)


def unsupported(scheme: Format) -> str | None:
    """Why no kernel takes this format, if none does."""
    if scheme.group_size % 16:
        return f"the kernels need groups of a multiple of 16 inputs, not {scheme.group_size}"
    if scheme.input_multiple > LONGEST:
        return f"the kernels need groups and rotations that divide {LONGEST} inputs"
    return None


class Block(NamedTuple):
    """128 inputs of some rows, as a decode step finds them in fast memory."""

    scheme: Format
    slabs: Sequence[Array]
    side: Callable[[int, str, int], Array]
    """`side(span, name, index)` in 32 bits, with E4M3 as its bits. Spans count from `first`."""
    first: int
    """The block's first input, counted from the start of some span."""

    def _group(self, run: int) -> tuple[int, int]:
        span, offset = divmod(self.first + 8 * run, self.scheme.superblock_size)
        return span, offset // self.scheme.group_size

    def factors(self, run: int) -> tuple[Array, ...]:
        """The factors of a run of 8 inputs. The compilers merge repeated requests."""
        span, group = self._group(run)

        def read(name: str, index: int = 0) -> Array:
            value = self.side(span, name, index)
            return (
                widen(value << 24, E4M3) if self.scheme.scale_specs[name].dtype == E4M3 else value
            )

        return self.scheme.factors(read, group)

    def scale_byte(self, run: int) -> Array:
        """The bits of a W4 run's E4M3 scale."""
        span, group = self._group(run)
        return self.side(span, "groups", group)


def has_grid_table(scheme: Format) -> bool:
    """Whether `grid_table` serves this format."""
    return scheme.shortcut is Shortcut.INT8_GRID_TABLE


def grid_table(q: Quantized) -> Array:
    """A W4 weight's INT8 number for each E4M3 scale and each code: float32 `[256, 16]`."""
    scheme: Any = q.scheme
    scales = widen(jnp.arange(256, dtype=jnp.uint32) << 24, E4M3)
    return scheme.grid(
        scheme.levels(q.codebook, jnp.arange(16, dtype=jnp.uint32) << 28), scales[:, None]
    )


def to_pairs(even: Array, odd: Array) -> Array:
    """float32 values as pairs, in plain JAX."""
    low, high = (lax.bitcast_convert_type(a.astype(jnp.bfloat16), jnp.uint16) for a in (even, odd))
    return low.astype(jnp.uint32) | high.astype(jnp.uint32) << 16


def row_scaled(scheme: Format) -> bool:
    """Whether a product can take the INT8 grid as its weights, and the rows' scales afterwards."""
    return isinstance(scheme, Int8Grid) and "correction" not in scheme.scale_specs


def as_bits(side: Array) -> Array:
    """A side as integers, unless it is in a float type that every chip loads."""
    if side.dtype in (jnp.float16, E4M3):
        return lax.bitcast_convert_type(side, f"uint{8 * side.dtype.itemsize}")
    return side


def widened(values: Array, dtype: DTypeLike) -> Array:
    """What `as_bits` made of a side of `dtype`, as `Block.side` gives it."""
    if jnp.issubdtype(values.dtype, jnp.floating):
        return values.astype(jnp.float32)
    if values.dtype != jnp.uint32:
        values = packing.as_unsigned(values.astype(jnp.int32))
    return widen(values << 16, dtype) if dtype == jnp.float16 else values


def sign_pair(block: Block, run: int) -> Array:
    """The top bits of a run's codes, at the signs of a pair."""
    plane = packing.planes(block.scheme.bits)[-1]
    index, shift = plane.locate(run)
    return packing.move(block.slabs[index], shift + plane.width - 1, 15, SIGNS)


def float_pair(block: Block, run: int) -> Array:
    """The levels of a run of bf16 or f8 codes.

    E4M3's subnormals come out up to 2 ** -7 too large. A block's largest level is 448, so that is
    far below the rounding of the activations.
    """
    index, shift = packing.planes(block.scheme.bits)[0].locate(run)
    if block.scheme.bits == 16:
        return block.slabs[index]
    magnitudes = packing.move(block.slabs[index], shift, 4, 0x07F007F0)
    return magnitudes + np.uint32((127 - 7 << 7) * 0x10001) | sign_pair(block, run)


def rotation_of(scheme: Format) -> np.ndarray:
    """The format's rotation, with the identity for none."""
    return np.eye(1) if scheme.rotation is None else scheme.rotation


def sign_matrix(rotation: np.ndarray) -> tuple[np.ndarray, float]:
    """For `x @ rotation.T`: a bfloat16 matrix of 0 and ±1, at least 128 wide, and its factor."""
    repeated = np.kron(np.eye(max(BLOCK_SIZE // len(rotation), 1)), np.sign(rotation.T))
    return repeated.astype(jnp.bfloat16), float(np.abs(rotation).max())


def split(values: Array, count: int) -> list[Array]:
    """bfloat16 terms that sum to the values. Each adds 8 bits, so three make a float32."""
    if values.dtype == jnp.bfloat16:
        return [values]
    terms: list[Array] = []
    rest = values.astype(jnp.float32)
    for _ in range(count - 1):
        # Masking, unlike a cast and its inverse, cannot be optimized away.
        top: Any = lax.bitcast_convert_type(rest, jnp.uint32) & np.uint32(0xFFFF0000)
        top = lax.bitcast_convert_type(top, jnp.float32)
        terms, rest = [*terms, top.astype(jnp.bfloat16)], rest - top
    return [*terms, rest.astype(jnp.bfloat16)]


def terms_for(dtype: DTypeLike) -> int:
    """How many terms of `split` a result of this type deserves."""
    return 2 if jnp.dtype(dtype).itemsize == 2 else 3
