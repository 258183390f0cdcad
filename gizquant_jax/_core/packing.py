"""How the codes of one row fill 32-bit words.

A block of 128 codes of `b` bits takes `4 * b` words, in `b` slabs of 4. A code is cut into planes
whose widths are powers of two (7 = 4 + 2 + 1), so that no field straddles a word. An even input
and the odd one after it sit at the same place in the low and the high half of a word: one shift
and one mask then give the pair that a bfloat16 register holds, on TPU and on GPU.

Arrays here have inputs first and outputs last.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

GROUP = 128
"""Inputs in a block."""

SLAB = 4
"""Words in a slab: one for each lane that serves a row in the matrix cores."""

RUNS = GROUP // (2 * SLAB)
"""Runs of 8 inputs in a block. The four words of a slab hold a pair of each of their runs."""

BLOCK_SHAPE = (2, 2, 2, 2, SLAB, 2)
"""A block's inputs by the binary digits of their run, their word and their half of it."""


class Plane(NamedTuple):
    """Bits `start` to `start + width` of every code. They fill the slabs of the same numbers."""

    start: int
    width: int

    def locate(self, run: int) -> tuple[int, int]:
        """The slab that holds this plane of a run, and its shift within each half-word."""
        return self.start + run % self.width, run // self.width * self.width

    @property
    def mask(self) -> int:
        return (1 << self.width) - 1


def planes(bits: int) -> list[Plane]:
    """The planes of a code, widest and least significant first."""
    widths = [width for width in (16, 8, 4, 2, 1) if bits & width]
    return [Plane(sum(widths[:index]), width) for index, width in enumerate(widths)]


def _shifts(plane: Plane) -> np.ndarray:
    """Shifts over the axes (field, word, half, output), which flatten to a block's inputs."""
    fields = np.arange(0, 16, plane.width, dtype=np.uint32)
    return fields[:, None, None, None] + np.array([[0], [16]], np.uint32)


def pack(codes: Array, bits: int) -> Array:
    """Unsigned codes `[inputs, outputs]` to uint32 words `[inputs * bits / 32, outputs]`."""
    inputs, outputs = codes.shape
    words = []
    for plane in planes(bits):
        fields = (codes.astype(jnp.uint32) >> plane.start) & plane.mask
        fields = fields.reshape(inputs // GROUP, 16 // plane.width, SLAB * plane.width, 2, outputs)
        words.append((fields << _shifts(plane)[None]).sum(axis=(1, 3), dtype=jnp.uint32))
    return jnp.concatenate(words, axis=1).reshape(inputs * bits // 32, outputs)


def unpack(words: Array, bits: int) -> Array:
    """The inverse of `pack`, as uint32."""
    return (unpack_leading(words, bits) >> (32 - bits)).reshape(
        len(words) * 32 // bits, words.shape[1]
    )


def unpack_leading(words: Array, bits: int) -> Array:
    """Like `unpack`, but each code fills the top bits of its word and the rest means nothing.

    That form costs one shift, and decoding finds the sign where a float or an integer has it. The
    shape is `[blocks, *BLOCK_SHAPE, outputs]`: a reshape would keep XLA from vectorizing.
    """
    count, outputs = words.shape
    blocks = words.reshape(count // (SLAB * bits), SLAB * bits, outputs)

    def leading(plane: Plane) -> Array:
        low = plane.width.bit_length() - 1  # These digits of a run choose its slab.
        plane_words = blocks[:, SLAB * plane.start : SLAB * (plane.start + plane.width)]
        plane_words = plane_words.reshape(
            len(blocks), *[1] * (4 - low), *[2] * low, SLAB, 1, outputs
        )
        shifts = _shifts(plane).reshape(1, *[2] * (4 - low), *[1] * low, 1, 2, 1)
        return plane_words << (32 - plane.width - shifts)

    return _join(leading, bits)


def extract_leading(slabs: Sequence[Array], bits: int, run: int, half: int) -> Array:
    """The leading codes of inputs `8 * run + 2 * q + half`, from word `q` of a block's slabs."""

    def leading(plane: Plane) -> Array:
        index, shift = plane.locate(run)
        return slabs[index] << (32 - plane.width - shift - 16 * half)

    return _join(leading, bits)


def extract(slabs: Sequence[Array], bits: int, run: int, half: int | None = None) -> Array:
    """The codes of `extract_leading` as plain numbers. Without `half`, a pair in each word."""
    copies, skip = (0x10001, 0) if half is None else (1, 16 * half)

    def field(plane: Plane) -> Array:
        index, shift = plane.locate(run)
        return move(slabs[index], shift + skip, plane.start, plane.mask * copies << plane.start)

    return functools.reduce(operator.or_, map(field, planes(bits)))


def extract_bits(slabs: Sequence[Array], bits: int, run: int) -> list[Array]:
    """Each bit of four codes, lowest first, at the bottom of a word's bytes.

    The bytes are the even inputs of `run` and `run + 8`, then their odd inputs.
    """
    places = [(plane.locate(run), bit) for plane in planes(bits) for bit in range(plane.width)]
    return [move(slabs[index], shift + bit, 0, 0x01010101) for (index, shift), bit in places]


def move(words: Array, source: int, target: int, mask: int) -> Array:
    """Shift bit `source` to bit `target`, then keep the bits of `mask`."""
    if source != target:
        words = words >> (source - target) if source > target else words << (target - source)
    return words & np.uint32(mask)


def as_signed(words: Array) -> Array:
    """The bits of uint32 words as int32.

    This must not be a bitcast. Mosaic GPU keeps a value's signedness through one, and would go on
    to shift, compare and convert -1 as 4294967295.
    """
    return words.astype(jnp.int32)


def as_unsigned(numbers: Array) -> Array:
    """The inverse of `as_signed`."""
    return numbers.astype(jnp.uint32)


def unsigned_level(leading: Array, bits: int) -> Array:
    """Each leading code as a float32 from 0 up."""
    return as_signed(leading >> (32 - bits)).astype(jnp.float32)


def signed_level(leading: Array, bits: int) -> Array:
    """Each leading two's complement code as a float32."""
    return (as_signed(leading) >> (32 - bits)).astype(jnp.float32)


def _join(leading: Callable[[Plane], Array], bits: int) -> Array:
    """Put each higher plane in front of those before it."""
    lowest, *higher = planes(bits)
    codes = leading(lowest)
    for plane in higher:
        codes = codes >> plane.width | leading(plane) & np.uint32(plane.mask << (32 - plane.width))
    return codes
