"""GGUF's types in which weights share a code: IQ1 to IQ3, and the base-3 digits of TQ1_0.

They stay as compressed as in the file. A block of 256 weights, less its float16 scale, is a whole
number of 32-bit words. The leaf "codes" holds the first `8 * bits` of them, and "subs" the others.
Arrays here are uint32 `[blocks, values, rows]`.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gizquant_jax._core import packing
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.decoding import ScaleReader, ScaleSpec
from gizquant_jax._formats.weight_types import GGMLWeight
from gizquant_jax.errors import GizquantError

_INPUTS = 256
"""The inputs in a block."""
_WORDS_PER_BIT = _INPUTS // 32
_QUADS = _INPUTS // 4
"""A word of a table holds four weights, as signed bytes."""
_NIBBLE_SHIFTS = np.arange(0, 16, 4, dtype=np.uint16).reshape(1, 1, 4)


def _fields(words: Array, width: int, count: int | None = None) -> Array:
    """The lowest `count` fields of each word, or all that it holds."""
    shifts = width * np.arange(count or 32 // width, dtype=np.uint32).reshape(1, 1, -1, 1)
    fields = (words[:, :, None] >> shifts) & ((1 << width) - 1)
    return fields.reshape(len(words), -1, words.shape[-1])


def _with_parity(signs: Array) -> Array:
    """Seven sign bits, and the eighth that makes the count of negative weights even."""
    return signs | (lax.population_count(signs) & 1) << 7


@functools.cache
def _table(kind: str) -> np.ndarray:
    """uint32 `[entries, quads]`. The tables came out of a search, so no formula gives them."""
    import gguf

    quant = getattr(gguf.quants, kind)
    quant.init_grid()
    entries = quant.grid[0, 0]
    if kind == "IQ1_S":  # One more bit of the index shifts an entry down by 1/8, rather than up.
        entries = np.concatenate([8 * entries + 1, 8 * entries - 1])
    return entries.astype(np.int8).view("<u4")


def _looked_up(kind: str, indices: Array, sub_scales: Array, signs: Array | None = None) -> Array:
    """Entries of a table, times `2 * sub_scale + 1`. Each of `signs` is a byte, for 8 weights."""
    blocks, _, rows = indices.shape
    columns = [jnp.asarray(column) for column in _table(kind).T]
    quads = jnp.stack([column.at[indices].get(mode="promise_in_bounds") for column in columns], 2)
    quads = quads.reshape(blocks, _QUADS, rows)
    if signs is not None:
        negated = (_fields(signs, 4, 2) * 0x00204081) & 0x01010101  # A bit for each byte.
        # In two's complement. No entry is zero, so nothing carries into the next byte.
        quads = (quads ^ (negated * 0xFF)) + negated
    multipliers = jnp.repeat(2 * sub_scales + 1, _QUADS // sub_scales.shape[1], axis=1)
    # Without the barrier, XLA would fuse the look-ups into each weight, and so repeat them.
    quads, multipliers = lax.optimization_barrier((quads, packing.as_signed(multipliers)))
    to_top = np.array([24, 16, 8, 0], np.uint32).reshape(1, 1, 4, 1)
    entries = packing.as_signed(quads[:, :, None] << to_top) >> 24
    return (entries * multipliers[:, :, None]).reshape(blocks, _INPUTS, rows)


def _iq1_s(words: Array) -> Array:
    of_groups = _fields(words[:, 8:], 16)
    high_bits = _fields(of_groups, 3, 4) | jnp.repeat(of_groups >> 15, 4, axis=1) << 3
    return _looked_up("IQ1_S", _fields(words[:, :8], 8) | high_bits << 8, (of_groups >> 12) & 7)


def _iq1_m(words: Array) -> Array:
    indices = _fields(words[:, :8], 8) | _fields(words[:, 8:12], 4) << 8
    return _looked_up("IQ1_S", indices, _fields(_fields(words[:, 12:], 16), 3, 4))


def _iq2_xxs(words: Array) -> Array:
    indices, of_groups = _fields(words[:, 0::2], 8), words[:, 1::2]
    return _looked_up("IQ2_XXS", indices, of_groups >> 28, _with_parity(_fields(of_groups, 7)))


def _iq2_xs(words: Array) -> Array:
    codes = _fields(words[:, :16], 16)
    return _looked_up("IQ2_XS", codes & 511, _fields(words[:, 16:], 4), _with_parity(codes >> 9))


def _iq2_s(words: Array) -> Array:
    indices = _fields(words[:, :8], 8) | _fields(words[:, 16:18], 2) << 8
    return _looked_up("IQ2_S", indices, _fields(words[:, 18:], 4), _fields(words[:, 8:16], 8))


def _iq3_xxs(words: Array) -> Array:
    indices, of_groups = _fields(words[:, :16], 8), words[:, 16:]
    return _looked_up("IQ3_XXS", indices, of_groups >> 28, _with_parity(_fields(of_groups, 7)))


def _iq3_s(words: Array) -> Array:
    indices = _fields(words[:, :16], 8) | _fields(words[:, 16:18], 1) << 8
    return _looked_up("IQ3_S", indices, _fields(words[:, 26:], 4), _fields(words[:, 18:26], 8))


def _tq1_0(words: Array) -> Array:
    """A byte is a fraction of 256 whose base-3 digits are weights. Bytes form three runs."""
    blocks, _, rows = words.shape
    runs = lax.optimization_barrier(jnp.split(_fields(words, 8), [32, 48], axis=1))
    digits = []
    for run, count in zip(runs, (5, 5, 4), strict=True):
        powers = 3 ** np.arange(count, dtype=np.uint32).reshape(1, -1, 1, 1)
        fractions = (run[:, None] * powers) & 255
        digits.append(((3 * fractions) >> 8).reshape(blocks, -1, rows))
    return packing.as_signed(jnp.concatenate(digits, axis=1)) - 1


class VectorType(NamedTuple):
    """A weight is `scale * unit * level`."""

    words: int
    """The 32-bit words in a block, without its scale."""
    levels: Callable[[Array], Array]
    """From a block's words to an int32 for each of its weights."""
    unit: float = 1
    scale_place: str = "first"
    """Or "last", or "spread" over the top nibbles of the block's last four half-words."""


VECTOR_TYPES = {
    "TQ1_0": VectorType(13, _tq1_0, scale_place="last"),
    "IQ1_S": VectorType(12, _iq1_s, 1 / 8),
    "IQ1_M": VectorType(14, _iq1_m, 1 / 8, scale_place="spread"),
    "IQ2_XXS": VectorType(16, _iq2_xxs, 1 / 8),
    "IQ2_XS": VectorType(18, _iq2_xs, 1 / 8),
    "IQ2_S": VectorType(20, _iq2_s, 1 / 8),
    "IQ3_XXS": VectorType(24, _iq3_xxs, 1 / 4),
    "IQ3_S": VectorType(27, _iq3_s),
}


@dataclasses.dataclass(frozen=True)
class GGMLVectors(Format):
    """One of `VECTOR_TYPES`, by its name in GGUF. XLA decodes it, and nothing here encodes it."""

    kind: str

    weight_type = GGMLWeight
    encodes = False
    group_size = file_multiple = _INPUTS

    @property
    def block(self) -> VectorType:
        return VECTOR_TYPES[self.kind]

    @property
    def name(self) -> str:
        return self.kind.lower()

    @property
    def bits(self) -> int:  # type: ignore[override]
        return self.block.words // _WORDS_PER_BIT

    @property
    def block_bytes(self) -> int:
        return 4 * self.block.words + (0 if self.block.scale_place == "spread" else 2)

    @property
    def _sub_words(self) -> int:
        return self.block.words % _WORDS_PER_BIT

    @property
    def scale_specs(self) -> dict[str, ScaleSpec]:
        subs = {"subs": ScaleSpec(jnp.uint32, self._sub_words)} if self._sub_words else {}
        return {"scales": ScaleSpec(jnp.float16), **subs}

    def check_view(self, view: View) -> None:
        if view.inputs % _INPUTS:
            raise GizquantError(
                f"{self.name} needs a multiple of {_INPUTS} inputs, not {view.inputs}"
            )

    def factors(self, read: ScaleReader, group: Any) -> tuple[Array, ...]:
        """The scale, and then the words of "subs" as they are."""
        return read("scales"), *(read("subs", word) for word in range(self._sub_words))

    def decode_block(self, words: Array, factors: Sequence[Array], codebook: None) -> Array:
        scales, *subs = (factor[:, None] for factor in factors)
        blocks, _, rows = scales.shape
        levels = self.block.levels(jnp.concatenate([words.reshape(blocks, -1, rows), *subs], 1))
        return (levels.astype(jnp.float32) * (scales * self.block.unit)).reshape(-1, rows)

    def split_blocks(self, data: Array) -> tuple[Array, dict[str, Array]]:
        """As `GGML.split_blocks`. A code is just `bits` of the block's bits, and no weight's."""
        rows, count = len(data), data.shape[1] // self.block_bytes
        halves = lax.bitcast_convert_type(data.reshape(rows, count, -1, 2), jnp.uint16)
        if self.block.scale_place == "first":
            scales, halves = halves[..., 0], halves[..., 1:]
        elif self.block.scale_place == "last":
            scales, halves = halves[..., -1], halves[..., :-1]
        else:
            scales = ((halves[..., -4:] >> 12) << _NIBBLE_SHIFTS).sum(axis=-1, dtype=jnp.uint16)
        words = lax.bitcast_convert_type(halves.reshape(rows, count, -1, 2), jnp.uint32)
        code_words, subs = jnp.split(words, [self.bits * _WORDS_PER_BIT], axis=-1)
        scale_arrays = {"scales": lax.bitcast_convert_type(scales, jnp.float16)}
        if self._sub_words:
            scale_arrays["subs"] = subs.reshape(rows, -1)
        return packing.unpack(code_words.reshape(rows, -1).T, self.bits).T, scale_arrays

    def join_blocks(self, codes: Array, scale_arrays: Mapping[str, Array]) -> Array:
        """The inverse of `split_blocks`."""
        rows, count = scale_arrays["scales"].shape
        parts = [self.pack(codes.T).T, *([scale_arrays["subs"]] if self._sub_words else [])]
        words = jnp.concatenate([part.reshape(rows, count, -1) for part in parts], axis=-1)
        halves = lax.bitcast_convert_type(words, jnp.uint16).reshape(rows, count, -1)
        scales = lax.bitcast_convert_type(scale_arrays["scales"], jnp.uint16)[..., None]
        if self.block.scale_place == "first":
            parts = [scales, halves]
        elif self.block.scale_place == "last":
            parts = [halves, scales]
        else:
            top_nibbles = (scales >> _NIBBLE_SHIFTS) << 12
            parts = [halves[..., :-4], (halves[..., -4:] & 0x0FFF) | top_nibbles]
        data = lax.bitcast_convert_type(jnp.concatenate(parts, axis=-1), jnp.uint8)
        return data.reshape(rows, -1)
