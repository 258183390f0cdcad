"""How the codes of one row fill 32-bit words. docs/glossary.md draws it.

A block of 128 codes of `b` bits takes `4 * b` words, in `b` slabs of 4. A code is cut into planes
whose widths are powers of two (7 = 4 + 2 + 1), so that no field straddles a word. An even input
and the odd one after it sit at the same place in the low and the high half of a word: one shift
and one mask then give the pair that a bfloat16 register holds, on TPU and on GPU.

A code is *MSB-aligned* if it fills the top bits of a uint32 whose other bits mean nothing. That
form costs one shift, and it puts the sign where a float or an integer has it.

Arrays here have inputs first and outputs last.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

BLOCK_SIZE = 128
"""Inputs in a block."""

SLAB = 4
"""Words in a slab: one for each lane that serves a row in the matrix cores."""

RUN_SIZE = 2 * SLAB
"""Inputs in a run. Each of a slab's four words holds one pair of them."""

RUNS = BLOCK_SIZE // RUN_SIZE
"""Runs in a block."""

BLOCK_SHAPE = (2, 2, 2, 2, SLAB, 2)
"""A block's inputs by the four binary digits of their run, their word, and their half of it."""

_BOTH_HALVES = 0x10001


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
    within_half = np.arange(0, 16, plane.width, dtype=np.uint32)
    halves = np.array([[0], [16]], np.uint32)
    return within_half[:, None, None, None] + halves


def pack(codes: Array, bits: int) -> Array:
    """Unsigned codes `[inputs, outputs]` to uint32 words `[inputs * bits / 32, outputs]`."""
    inputs, outputs = codes.shape
    blocks = inputs // BLOCK_SIZE
    words = []
    for plane in planes(bits):
        fields = (codes.astype(jnp.uint32) >> plane.start) & plane.mask
        fields = fields.reshape(blocks, 16 // plane.width, SLAB * plane.width, 2, outputs)
        words.append((fields << _shifts(plane)[None]).sum(axis=(1, 3), dtype=jnp.uint32))
    return jnp.concatenate(words, axis=1).reshape(inputs * bits // 32, outputs)


def unpack(words: Array, bits: int) -> Array:
    """The inverse of `pack`, as uint32."""
    count, outputs = words.shape
    codes = unpack_msb_aligned(words, bits) >> (32 - bits)
    return codes.reshape(count * 32 // bits, outputs)


def unpack_msb_aligned(words: Array, bits: int) -> Array:
    """The codes as `[blocks, *BLOCK_SHAPE, outputs]`. A reshape would keep XLA from vectorizing."""
    count, outputs = words.shape
    blocks = words.reshape(count // (SLAB * bits), SLAB * bits, outputs)

    def aligned(plane: Plane) -> Array:
        # The low binary digits of a run choose its slab, and the high ones its field in a word.
        slab_digits = plane.width.bit_length() - 1
        field_digits = 4 - slab_digits
        slabs = blocks[:, SLAB * plane.start : SLAB * (plane.start + plane.width)]
        slabs = slabs.reshape(
            len(blocks), *[1] * field_digits, *[2] * slab_digits, SLAB, 1, outputs
        )
        shifts = _shifts(plane).reshape(1, *[2] * field_digits, *[1] * slab_digits, 1, 2, 1)
        return slabs << (32 - plane.width - shifts)

    return _join_planes(aligned, bits)


def extract_msb_aligned(slabs: Sequence[Array], bits: int, run: int, half: int) -> Array:
    """The codes of inputs `8 * run + 2 * word + half`, from each word of a block's slabs."""

    def aligned(plane: Plane) -> Array:
        slab, shift = plane.locate(run)
        return slabs[slab] << (32 - plane.width - shift - 16 * half)

    return _join_planes(aligned, bits)


def extract(slabs: Sequence[Array], bits: int, run: int, half: int | None = None) -> Array:
    """The same codes as plain numbers. Without `half`, each word keeps both, one in each half."""
    mask_copies = _BOTH_HALVES if half is None else 1
    half_shift = 0 if half is None else 16 * half

    def field(plane: Plane) -> Array:
        slab, shift = plane.locate(run)
        mask = (plane.mask * mask_copies) << plane.start
        return move(slabs[slab], shift + half_shift, plane.start, mask)

    return functools.reduce(operator.or_, map(field, planes(bits)))


def extract_bits(slabs: Sequence[Array], bits: int, run: int) -> list[Array]:
    """Each bit of four codes, lowest first, at the bottom of a word's bytes.

    The bytes are the even inputs of `run` and `run + 8`, then their odd inputs.
    """
    code_bits = []
    for plane in planes(bits):
        slab, shift = plane.locate(run)
        code_bits += [move(slabs[slab], shift + bit, 0, 0x01010101) for bit in range(plane.width)]
    return code_bits


def move(words: Array, source: int, target: int, mask: int) -> Array:
    """Shift bit `source` to bit `target`, then keep the bits of `mask`."""
    if source > target:
        words = words >> (source - target)
    elif source < target:
        words = words << (target - source)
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


def _join_planes(aligned: Callable[[Plane], Array], bits: int) -> Array:
    """MSB-aligned codes from their MSB-aligned planes. Each higher plane goes in front."""
    lowest, *higher = planes(bits)
    codes = aligned(lowest)
    for plane in higher:
        top_bits = np.uint32(plane.mask << (32 - plane.width))
        codes = (codes >> plane.width) | (aligned(plane) & top_bits)
    return codes
