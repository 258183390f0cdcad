"""Codes in a stream: a run of words, read as one string of bits from the lowest up."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import ScalarFormat
from gizquant_jax._formats.unpacked import from_rows

DTYPE = np.dtype(np.float32)
"""Of every imported weight. The model's own dtype would round what the codes stand for."""


class Codes(NamedTuple):
    """The codes of a weight, in a stream for each output."""

    words: Any
    """Unsigned `[..., words, outputs]`."""
    starts: Any
    """The bit at which each input's code starts. This also undoes any shuffling."""

    @classmethod
    def down_columns(cls, array: np.ndarray, bits: int, count: int | None = None) -> "Codes":
        """The first `count` codes of each column of any dtype, or all of them."""
        words = array.view(f"u{array.itemsize}")
        count = count or words.shape[-2] * 8 * words.itemsize // bits
        return cls(words, bits * np.arange(count, dtype=np.uint32))

    @classmethod
    def along_rows(cls, array: np.ndarray, bits: int, count: int | None = None) -> "Codes":
        """The first `count` codes of each row of any dtype, or all of them."""
        return cls.down_columns(array.swapaxes(-1, -2), bits, count)

    def reordered(self, order: np.ndarray) -> "Codes":
        """The codes with `order[i]` as their `i`-th."""
        return Codes(self.words, self.starts[order])

    def high_nibbles_first(self) -> "Codes":
        return Codes(self.words, self.starts ^ np.uint32(4))


def unpack(codes: Codes, bits: int) -> Any:
    """uint8 `[..., codes, streams]`, in NumPy or under `jit`."""
    words, starts = codes
    word_bits = 8 * words.dtype.itemsize
    index = starts // word_bits
    shift = (starts % word_bits).astype(words.dtype).reshape(*[1] * (words.ndim - 2), -1, 1)
    fields = words.take(index, axis=-2, mode="clip") >> shift
    if word_bits % bits:  # A code may end in the next word.
        following = words.take(index + 1, axis=-2, mode="clip")
        fields |= following << 1 << (word_bits - 1 - shift)
    return (fields & ((1 << bits) - 1)).astype(np.uint8)


@jax.jit(static_argnums=(0, 1))
def repack(
    scheme: ScalarFormat,
    view: View,
    codes: Codes,
    scale_arrays: Mapping[str, Any],
    codebook: Array | np.ndarray | None,
) -> Quantized:
    """The weight in our own layout. In one program, the unpacked codes never reach memory."""
    return from_rows(scheme, view, DTYPE, unpack(codes, scheme.bits).mT, scale_arrays, codebook)
