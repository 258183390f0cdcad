"""k4, k6 and the other GGUF block types, with every bit of their blocks kept."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gizquant_jax import codebook
from gizquant_jax._core import byte_packing, packing
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats import scale_search
from gizquant_jax._formats.base import AffineForm, Format, Quantized, Side, SideReader, weight_class
from gizquant_jax._formats.ggml_types import TYPES, BlockType, Pieces, Plane, Subs
from gizquant_jax.errors import GizquantError

K4, K6 = 20, 22
"""The formats' numbers in gizml:quant."""

_SHORT_NAMES = {"Q4_K": "k4", "Q5_K": "k5", "Q6_K": "k6"}


@weight_class
class GGMLWeight(Quantized):
    """A weight in one of GGUF's block types."""

    scales: Array
    """float16 `[..., blocks, rows]`."""
    mins: Array | None = None
    """float16 `[..., blocks, rows]`."""
    subs: Array | None = None
    """Each block's sub-scale bytes as little-endian words: `[..., blocks * words, rows]`."""


@dataclasses.dataclass(frozen=True)
class GGML(Format):
    """A block type by its name in GGUF, such as `GGML("Q4_K")`."""

    kind: str

    weight_type = GGMLWeight

    def __post_init__(self) -> None:
        if self.kind not in TYPES:
            raise GizquantError(f"{self.kind!r} is none of the GGUF types {', '.join(TYPES)}")

    @property
    def block(self) -> BlockType:
        return TYPES[self.kind]

    @property
    def name(self) -> str:
        return _SHORT_NAMES.get(self.kind, self.kind.lower())

    @property
    def id(self) -> int | None:
        return {"Q4_K": K4, "Q6_K": K6}.get(self.kind)

    @property
    def bits(self) -> int:  # type: ignore[override]
        return sum(field.width for field in self.block.fields if isinstance(field, Plane))

    @property
    def block_bytes(self) -> int:
        return sum(map(self._size, self.block.fields))

    @property
    def has_mins(self) -> bool:
        return "mins" in self.block.fields

    @property
    def zero(self) -> int:
        """The code whose level is 0."""
        return 0 if self.has_mins or self.block.levels else 1 << (self.bits - 1)

    @property
    def signed(self) -> bool | None:  # type: ignore[override]
        return None if self.block.levels else not self.has_mins

    @property
    def smallest(self) -> float:
        # A block's float16 scale must stay a few steps above zero.
        top = 128 if self.block.levels else 1 << (self.bits - 1)
        return 2.0**-23 * top * (self.block.subs.limits[1] if self.block.subs else 4)

    @property
    def grain(self) -> int:
        return self.block.inputs // (len(self.block.subs.scales) if self.block.subs else 1)

    @property
    def span(self) -> int:
        return max(self.block.inputs, packing.GROUP)

    @property
    def sides(self) -> dict[str, Side]:
        halves = Side(jnp.float16, self.span // self.block.inputs)
        sides = dict.fromkeys(("scales", "mins") if self.has_mins else ("scales",), halves)
        if subs := self.block.subs:
            sides["subs"] = Side(f"uint{subs.word_bits}", 8 * subs.size // subs.word_bits)
        return sides

    @property
    def affine_form(self) -> AffineForm:
        offsets = "mins" if self.has_mins else None
        return AffineForm(scales="scales", offsets=offsets, subs=self.block.subs)

    def fallback(self, inputs: int) -> Format | None:
        if inputs % self.block.inputs == 0:
            return self
        return GGML(self.block.fallback).fallback(inputs) if self.block.fallback else None

    def check_view(self, view: View) -> None:
        if view.inputs % self.block.inputs:
            other = self.fallback(view.inputs)
            raise GizquantError(
                f"{self.name} needs a multiple of {self.block.inputs} inputs, and axis "
                f"{', '.join(map(str, view.input_axes))} of {list(view.shape)} has {view.inputs}; "
                f"use {f'{other.name}, or ' if other else ''}q{self.bits}, which takes any width"
            )

    def factors(self, side: SideReader, group: Any) -> tuple[Array, ...]:
        subs = self.block.subs
        if subs is None:
            return super().factors(side, group)
        scale = side("scales") * _read_sub(subs, subs.scales[group], side)
        if not subs.mins:
            return (scale,)
        return scale, -(side("mins") * _read_sub(subs, subs.mins[group], side))

    def table(self, book: None) -> Array | None:
        return jnp.array(self.block.levels, jnp.bfloat16) if self.block.levels else None

    def apply(self, level: Array, *factors: Array) -> Array:
        return level * factors[0] + factors[1] if self.has_mins else level * factors[0]

    def nearest(self, book: None, values: Array, cut: Array | None, *factors: Array) -> Array:
        values = scale_search.divide(values - factors[1] if self.has_mins else values, factors[0])
        if (table := self.table(book)) is not None:
            return codebook.nearest(values, table, cut)
        top = (1 << self.bits) - 1
        return scale_search.as_codes(
            scale_search.round_within(values, -self.zero, top - self.zero, cut), top
        )

    def fit(
        self, values: Array, held: Mapping[str, Array], importance: Array | None
    ) -> dict[str, Array]:
        groups, subs = values.reshape(-1, self.grain), self.block.subs
        shares = scale_search.shares_of(importance, groups)
        if self.has_mins:
            low = groups.min(axis=-1, keepdims=True)
            low = jnp.minimum(low, 0) if subs else low  # A K type can only subtract.
            scales, offsets = scale_search.scale_and_offset(
                groups, low, (1 << self.bits) - 1, shares
            )
            found = {"scales": scales, "mins": jnp.maximum(-offsets, 0) if subs else offsets}
        elif (table := self.table(None)) is not None:
            ends = scale_search.starts([-135, -127, -119, -111, 105, 113, 121, 129], groups)
            rounding = functools.partial(codebook.nearest_value, book=table)
            found = {
                "scales": scale_search.scale(
                    groups, scale_search.peak(groups)[None] / ends, rounding, shares
                )
            }
        else:
            found = {"scales": scale_search.centred_scale(groups, self.zero, shares)}
        if subs is None:
            return {
                k: scale_search.stored(v.reshape(len(values), -1), "f2") for k, v in found.items()
            }
        return _two_levels(subs, found, len(values))

    def split_blocks(self, data: Array) -> tuple[Array, dict[str, Array]]:
        """Bytes `[rows, row bytes]` as codes `[rows, inputs]` and sides `[rows, values]`."""
        rows, sizes = len(data), [self._size(field) for field in self.block.fields]
        blocks = data.reshape(rows, data.shape[1] // sum(sizes), sum(sizes))
        codes, sides = jnp.uint8(self._flip), {}
        parts = jnp.split(blocks, np.cumsum(sizes[:-1]), axis=-1)
        for field, part in zip(self.block.fields, parts, strict=True):
            if isinstance(field, Plane):
                codes ^= byte_packing.unpack(part, field.width, field.stride) << field.start
            else:
                dtype = np.dtype(self.sides[field].dtype)
                words = part.reshape(rows, blocks.shape[1] * part.shape[2] // dtype.itemsize, -1)
                sides[field] = lax.bitcast_convert_type(words, dtype)
        return codes.reshape(rows, blocks.shape[1] * self.block.inputs), sides

    def join_blocks(self, codes: Array, sides: Mapping[str, Array]) -> Array:
        """The inverse of `split_blocks`. Sides may run on past the codes."""
        rows, count = len(codes), codes.shape[1] // self.block.inputs
        codes = codes.reshape(rows, count, self.block.inputs) ^ self._flip
        parts = []
        for field in self.block.fields:
            if isinstance(field, Plane):
                parts.append(byte_packing.pack(codes >> field.start, field.width, field.stride))
            else:
                data = lax.bitcast_convert_type(sides[field], jnp.uint8)
                parts.append(data.reshape(rows, -1, self._size(field))[:, :count])
        return jnp.concatenate(parts, axis=-1).reshape(rows, -1)

    @property
    def _flip(self) -> int:
        """What turns a file's code into ours, which is two's complement if it is centred."""
        return 0 if self.block.twos_complement else self.zero

    def _size(self, field: str | Plane) -> int:
        if isinstance(field, Plane):
            return self.block.inputs * field.width // 8
        return self.block.subs.size if self.block.subs and field == "subs" else 2


def _read_sub(subs: Subs, pieces: Pieces, side: SideReader) -> Array:
    parts, done = [], 0
    for position, width in pieces:
        index, shift = divmod(position, subs.word_bits)
        parts.append((side("subs", index) >> shift & (1 << width) - 1) << done)
        done += width
    number = functools.reduce(jnp.bitwise_or, parts) ^ subs.flip
    return (packing.as_signed(number) - subs.zero).astype(jnp.float32)


def _two_levels(subs: Subs, found: Mapping[str, Array], rows: int) -> dict[str, Array]:
    """Each group's scale and minimum as its block's float16 times a small whole number."""
    lowest, highest = subs.limits
    words: list[Any] = [0] * (8 * subs.size // subs.word_bits)
    sides = {}
    for name, wanted in found.items():
        wanted = wanted.reshape(rows, -1, len(subs.scales))
        unit = scale_search.stored(scale_search.peak(wanted) / (lowest or highest), jnp.float16)
        numbers = scale_search.divide(wanted, unit.astype(jnp.float32))
        numbers = scale_search.round_within(numbers, lowest, highest) + subs.zero
        raw = numbers.astype(jnp.uint32) ^ subs.flip
        for group, pieces in enumerate(getattr(subs, name)):
            number = raw[..., group]
            for position, width in pieces:
                index, shift = divmod(position, subs.word_bits)
                words[index] |= (number & (1 << width) - 1) << shift
                number >>= width
        sides[name] = unit[..., 0]
    packed = jnp.stack(words, axis=-1).reshape(rows, -1)
    return {**sides, "subs": packed.astype(f"uint{subs.word_bits}")}
