"""k4, k6 and the other GGUF block types, with every bit of their blocks kept."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gizquant_jax._core import byte_packing, lookup, packing
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats import ggml_search, scale_search
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.decoding import Factors, ScaleSpec
from gizquant_jax._formats.ggml_types import TYPES, BlockType, BytePlane, SubScales
from gizquant_jax._formats.ggml_vectors import VECTOR_TYPES, GGMLVectors
from gizquant_jax._formats.levels import IntegerLevels, TableLevels
from gizquant_jax._formats.scalar import ScalarFormat
from gizquant_jax._formats.weight_types import GGMLWeight
from gizquant_jax.errors import GizquantError

K4, K6 = 20, 22
"""The formats' numbers in gizml:quant."""

_SHORT_NAMES = {"Q4_K": "k4", "Q5_K": "k5", "Q6_K": "k6"}
_WIDELY_SEARCHED = ("Q2_K", "Q3_K", "Q4_1")
"""These types take `ggml_search`. With the quick search, ggml's imatrix encoder would beat ours."""
_IQ4_PEAK_LEVELS = (-135, -127, -119, -111, 105, 113, 121, 129)
"""The levels to try for a group's peak: around either end of the table."""


@dataclasses.dataclass(frozen=True)
class GGML(ScalarFormat):
    """One of GGUF's block types, with every bit of its blocks kept.

    Args:
        kind: Its name in GGUF, in capitals.

    Raises:
        GizquantError: For a type that cannot stay packed.

    Example:
        >>> gq.formats.GGML("Q4_K").name
        'k4'
    """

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
        return sum(field.width for field in self.block.fields if isinstance(field, BytePlane))

    @property
    def encodes(self) -> bool:
        return self.block.encodes

    @property
    def block_bytes(self) -> int:
        return sum(map(self._field_bytes, self.block.fields))

    @property
    def has_mins(self) -> bool:
        return "mins" in self.block.fields

    @property
    def zero_code(self) -> int:
        """What GGUF subtracts from a code."""
        return 0 if self.has_mins or self.block.levels else 1 << (self.bits - 1)

    @property
    def smallest_magnitude(self) -> float:
        # A block's float16 scale must stay a few steps above zero.
        largest_level = 128 if self.block.levels else 1 << (self.bits - 1)
        sub_scales = self.block.sub_scales
        return 2.0**-23 * largest_level * (sub_scales.limits[1] if sub_scales else 4)

    @property
    def group_size(self) -> int:
        sub_scales = self.block.sub_scales
        return self.block.inputs // (len(sub_scales.scales) if sub_scales else 1)

    @property
    def superblock_size(self) -> int:
        return max(self.block.inputs, packing.BLOCK_SIZE)

    @property
    def scale_specs(self) -> dict[str, ScaleSpec]:
        specs = {"scales": ScaleSpec(jnp.float16, self.superblock_size // self.block.inputs)}
        if self.has_mins:
            specs["mins"] = specs["scales"]
        if sub_scales := self.block.sub_scales:
            specs["subs"] = ScaleSpec(f"uint{sub_scales.word_bits}", sub_scales.words)
        return specs

    @property
    def level_kind(self) -> IntegerLevels | TableLevels:
        if self.block.levels:
            return TableLevels(self.block.levels, self.mirrored)
        return IntegerLevels("unsigned" if self.has_mins else "signed")

    @property
    def factor_form(self) -> Factors:
        offsets = "mins" if self.has_mins else None
        return Factors(scales="scales", offsets=offsets, sub_scales=self.block.sub_scales)

    def fallback(self, inputs: int) -> Format | None:
        if inputs % self.block.inputs == 0:
            return self
        return GGML(self.block.fallback).fallback(inputs) if self.block.fallback else None

    def check_view(self, view: View) -> None:
        if view.inputs % self.block.inputs == 0:
            return
        relative = self.fallback(view.inputs)
        or_relative = f"{relative.name}, or " if relative else ""
        raise GizquantError(
            f"{self.name} needs a multiple of {self.block.inputs} inputs, and axis "
            f"{', '.join(map(str, view.input_axes))} of {list(view.shape)} has {view.inputs}; "
            f"use {or_relative}q{max(self.bits, 2)}, which takes any width"
        )

    @property
    def _level_limits(self) -> tuple[int, int]:
        if self.block.levels:
            return self.block.levels[0], self.block.levels[-1]
        return -self.zero_code, (1 << self.bits) - 1 - self.zero_code

    def nearest_codes(
        self, values: Array, factors: Sequence[Array], codebook: None, threshold: Array | None
    ) -> Array:
        if self.has_mins:
            values = values - factors[1]
        levels = scale_search.divide(values, factors[0])
        if (table := self.table(codebook)) is not None:
            return lookup.nearest_index(levels, table, threshold)
        levels = scale_search.round_within(levels, *self._level_limits, threshold)
        return scale_search.as_codes(levels, self.bits)

    def fit_scales(
        self, values: Array, fixed_leaves: Mapping[str, Array], importance: Array | None
    ) -> dict[str, Array]:
        if self.kind in _WIDELY_SEARCHED:
            return self._search_widely(values, importance)
        rows, sub_scales = len(values), self.block.sub_scales
        fitted = self._fit_groups(values.reshape(-1, self.group_size), importance)
        if sub_scales is None:
            return {
                name: scale_search.stored_as(array.reshape(rows, -1), jnp.float16)
                for name, array in fitted.items()
            }
        lowest, highest = sub_scales.limits
        block_values, integers = {}, {}
        for name, array in fitted.items():
            array = array.reshape(rows, -1, len(sub_scales.scales))
            # Signed sub-scales reach furthest on their negative side.
            unit = scale_search.peak(array) / (lowest or highest)
            block_values[name] = scale_search.stored_as(unit, jnp.float16)
            multiples = scale_search.divide(array, block_values[name].astype(jnp.float32))
            integers[name] = scale_search.round_within(multiples, lowest, highest)
        return _with_sub_scales(sub_scales, block_values, integers)

    def _search_widely(self, values: Array, importance: Array | None) -> dict[str, Array]:
        sub_scales = self.block.sub_scales
        # Without sub-scales, groups are independent, and a whole row can pass for one block.
        blocks = values.shape[1] // self.block.inputs if sub_scales else 1
        by_block = values.reshape(len(values), blocks, -1, self.group_size)
        groups = ggml_search.Groups.of(by_block, importance, self._level_limits)
        if self.has_mins:
            scale, offset = groups.offset_fit(positive_offsets=sub_scales is None)
        else:
            scale, offset = groups.centred_fit()
        if sub_scales:
            return _with_sub_scales(sub_scales, *groups.as_multiples(scale, offset, sub_scales))
        return {
            name: scale_search.stored_as((array * groups.peak)[:, 0], jnp.float16)
            for name, array in {"scales": scale, "mins": offset}.items()
        }

    def _fit_groups(self, groups: Array, importance: Array | None) -> dict[str, Array]:
        """The float32 scale of each group, and its minimum if the type has one."""
        error_weights = scale_search.error_weights_for(importance, groups)
        if (table := self.table(None)) is not None:
            peak_levels = scale_search.trials(_IQ4_PEAK_LEVELS, groups)
            trials = scale_search.peak(groups)[None] / peak_levels
            rounding = functools.partial(lookup.nearest_value, table=table)
            return {"scales": scale_search.best_scale(groups, trials, rounding, error_weights)}
        if not self.has_mins:
            return {"scales": scale_search.centred_scale(groups, self.bits, error_weights)}
        subtracts = self.block.sub_scales is not None
        low = groups.min(axis=-1, keepdims=True)
        if subtracts:
            low = jnp.minimum(low, 0)
        highest_code = self._level_limits[1]
        scales, offsets = scale_search.scale_and_offset(groups, low, highest_code, error_weights)
        return {"scales": scales, "mins": jnp.maximum(-offsets, 0) if subtracts else offsets}

    def covering_scales(self, values: Array, codebook: None) -> dict[str, Array]:
        rows, sub_scales = len(values), self.block.sub_scales
        groups = values.reshape(rows, -1, self.group_size)
        block_values, integers = {}, {}

        def store_at_least(name: str, needed: Array) -> Array:
            """Keep `[rows, groups, 1]` as the type can, and give what that comes to."""
            if sub_scales is None:
                block_values[name] = scale_search.rounded_up(needed, jnp.float16)
                return block_values[name].astype(jnp.float32)
            by_block, highest = (
                needed.reshape(rows, -1, len(sub_scales.scales)),
                sub_scales.limits[1],
            )
            unit = by_block.max(axis=-1, keepdims=True) / highest
            block_values[name] = scale_search.rounded_up(unit, jnp.float16)
            unit = block_values[name].astype(jnp.float32)
            integers[name] = jnp.minimum(jnp.ceil(scale_search.divide(by_block, unit)), highest)
            return (unit * integers[name]).reshape(needed.shape)

        if self.has_mins:
            subtrahend = -groups.min(axis=-1, keepdims=True)
            if sub_scales:
                subtrahend = jnp.maximum(subtrahend, 0)
            groups = groups + store_at_least("mins", subtrahend)
        store_at_least("scales", scale_search.covering_scale(groups, *self._level_limits))
        if sub_scales:
            return _with_sub_scales(sub_scales, block_values, integers)
        if self.has_mins:  # These types add theirs.
            block_values["mins"] = -block_values["mins"]
        return {name: array[..., 0] for name, array in block_values.items()}

    def split_blocks(self, data: Array) -> tuple[Array, dict[str, Array]]:
        """Bytes `[rows, row bytes]` as codes `[rows, inputs]` and scale arrays `[rows, values]`."""
        rows, count = len(data), data.shape[1] // self.block_bytes
        field_ends = np.cumsum([self._field_bytes(field) for field in self.block.fields])
        parts = jnp.split(data.reshape(rows, count, self.block_bytes), field_ends[:-1], axis=-1)
        codes, scale_arrays = jnp.uint8(self._code_flip), {}
        for field, part in zip(self.block.fields, parts, strict=True):
            if isinstance(field, BytePlane):
                codes ^= byte_packing.unpack(part, field.width, field.stride) << field.start
            else:
                dtype = np.dtype(self.scale_specs[field].dtype)
                by_value = part.reshape(rows, count * part.shape[2] // dtype.itemsize, -1)
                scale_arrays[field] = lax.bitcast_convert_type(by_value, dtype)
        return codes.reshape(rows, count * self.block.inputs), scale_arrays

    def join_blocks(self, codes: Array, scale_arrays: Mapping[str, Array]) -> Array:
        """The inverse of `split_blocks`. The scale arrays may run on past the codes."""
        rows, count = len(codes), codes.shape[1] // self.block.inputs
        codes = codes.reshape(rows, count, self.block.inputs) ^ self._code_flip
        parts = []
        for field in self.block.fields:
            if isinstance(field, BytePlane):
                parts.append(byte_packing.pack(codes >> field.start, field.width, field.stride))
            else:
                data = lax.bitcast_convert_type(scale_arrays[field], jnp.uint8)
                parts.append(data.reshape(rows, -1, self._field_bytes(field))[:, :count])
        return jnp.concatenate(parts, axis=-1).reshape(rows, -1)

    @property
    def _code_flip(self) -> int:
        """The XOR from a file's code to ours, which is two's complement if it is centred."""
        return 0 if self.block.twos_complement else self.zero_code

    def _field_bytes(self, field: str | BytePlane) -> int:
        if isinstance(field, BytePlane):
            return self.block.inputs * field.width // 8
        if field == "subs" and self.block.sub_scales:
            return self.block.sub_scales.nbytes
        return np.dtype(np.float16).itemsize


def _with_sub_scales(
    sub_scales: SubScales, block_values: Mapping[str, Array], integers: Mapping[str, Array]
) -> dict[str, Array]:
    """The scale arrays, from float16 `[rows, blocks, 1]` and integers `[rows, blocks, groups]`."""
    words: list[Any] = [0] * sub_scales.words
    for name, array in integers.items():
        stored = (array + sub_scales.zero).astype(jnp.uint32) ^ sub_scales.flip
        for group, fields in enumerate(getattr(sub_scales, name)):
            bits_left = stored[..., group]
            for position, width in fields:
                word, shift = divmod(position, sub_scales.word_bits)
                words[word] |= (bits_left & ((1 << width) - 1)) << shift
                bits_left >>= width
    packed = jnp.stack(words, axis=-1).astype(f"uint{sub_scales.word_bits}")
    scale_arrays = {name: array[..., 0] for name, array in block_values.items()}
    return {**scale_arrays, "subs": packed.reshape(len(packed), -1)}


GGUF_FORMATS: dict[str, GGML | GGMLVectors] = {
    **{kind: GGML(kind) for kind in TYPES},
    **{kind: GGMLVectors(kind) for kind in VECTOR_TYPES},
}
"""The formats that are GGUF's own, by their names there."""
