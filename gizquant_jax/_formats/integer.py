"""int4, uint4, int2, uint2, int8 and uint8: ONNX's `(code - zero point) * scale`, in blocks."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array

from gizquant_jax._core import byte_packing, packing
from gizquant_jax._core.numbers import FLOAT_DTYPES
from gizquant_jax._formats import scale_search
from gizquant_jax._formats.decoding import NIBBLE_BITS, Factors, ScaleSpec
from gizquant_jax._formats.levels import IntegerLevels
from gizquant_jax._formats.scalar import ScalarFormat, check_block_size, check_choice
from gizquant_jax._formats.weight_types import IntegerWeight
from gizquant_jax.errors import GizquantError


class GroupedIntegers(ScalarFormat):
    """Whole-number levels, with a scale and a zero point or offset for each block or row."""

    signed: bool
    block_size: int | None
    zero_points: str | None
    scale_dtype: str

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest level."""
        half = 1 << (self.bits - 1)
        return (-half, half - 1) if self.signed else (0, 2 * half - 1)

    @property
    def default_zero_point(self) -> int:
        return 0 if self.signed else 1 << (self.bits - 1)

    @property
    def smallest_magnitude(self) -> float:
        if self.scale_dtype == "float16":
            return 2.0 ** (self.bits - 21)  # The scale must stay a few steps above zero.
        return super().smallest_magnitude

    @property
    def group_size(self) -> int:
        return self.block_size or packing.BLOCK_SIZE

    @property
    def scale_specs(self) -> dict[str, ScaleSpec]:
        count = self.superblock_size // self.group_size if self.block_size else 0
        specs = {"scales": ScaleSpec(jnp.dtype(self.scale_dtype), count)}
        if self.zero_points == "offset":
            specs["offsets"] = specs["scales"]
        elif self.zero_points == "packed":
            specs["zero_points"] = ScaleSpec(jnp.uint8, count // 2)
        elif self.zero_points == "float":
            specs["zero_points"] = specs["scales"]
        elif self.zero_points == "integer":
            specs["zero_points"] = ScaleSpec(jnp.int8 if self.signed else jnp.uint8, count)
        return specs

    @property
    def level_kind(self) -> IntegerLevels:
        return IntegerLevels("signed" if self.signed else "unsigned")

    @property
    def factor_form(self) -> Factors:
        if self.zero_points == "offset":
            return Factors(scales="scales", offsets="offsets")
        return Factors(
            scales="scales",
            zero_points="zero_points" if self.zero_points else None,
            centre=self.default_zero_point,
            packed_zero_points=self.zero_points == "packed",
        )

    def _unscaled(self, values: Array, factors: Sequence[Array]) -> Array:
        """The inverse of `apply_factors`."""
        if self.zero_points == "offset":
            return scale_search.divide(values - factors[1], factors[0])
        zero_point = factors[1] if self.zero_points else self.default_zero_point
        return scale_search.divide(values, factors[0]) + zero_point

    def nearest_codes(
        self, values: Array, factors: Sequence[Array], codebook: None, threshold: Array | None
    ) -> Array:
        levels = scale_search.round_within(self._unscaled(values, factors), *self.limits, threshold)
        return scale_search.as_codes(levels, self.bits)

    def fit_scales(
        self, values: Array, fixed_leaves: Mapping[str, Array], importance: Array | None
    ) -> dict[str, Array]:
        if "scales" in fixed_leaves:
            return {name: fixed_leaves[name] for name in self.scale_specs}
        groups = values.reshape(-1, self.block_size or values.shape[1])
        error_weights = scale_search.error_weights_for(importance, groups)
        return self._stored(self._fit_groups(groups, error_weights), len(values))

    def covering_scales(self, values: Array, codebook: None) -> dict[str, Array]:
        groups = values.reshape(-1, self.block_size or values.shape[1])
        return self._stored(self._cover_groups(groups), len(values))

    def _cover_groups(self, groups: Array) -> dict[str, Array]:
        lowest, highest = self.limits
        if self.zero_points == "offset":
            offsets = -scale_search.rounded_up(-groups.min(-1, keepdims=True), self.scale_dtype)
            scales = scale_search.covering_scale(groups - offsets.astype(jnp.float32), *self.limits)
            return {"scales": scale_search.rounded_up(scales, self.scale_dtype), "offsets": offsets}
        zero_points: Array | int = self.default_zero_point
        if self.zero_points:
            low = jnp.minimum(groups.min(axis=-1, keepdims=True), 0)
            high = jnp.maximum(groups.max(axis=-1, keepdims=True), 0)
            share_below = scale_search.divide(-low, high - low)
            # Each sign that occurs keeps at least one level.
            zero_points = jnp.round(lowest + share_below * (highest - lowest))
            zero_points = jnp.clip(zero_points, lowest + (low < 0), highest - (high > 0))
        scales = scale_search.covering_scale(groups, lowest - zero_points, highest - zero_points)
        scales = scale_search.rounded_up(scales, self.scale_dtype)
        return {"scales": scales, "zero_points": jnp.asarray(zero_points)}

    def _stored(self, fitted: Mapping[str, Array], rows: int) -> dict[str, Array]:
        stored = {
            name: scale_search.stored_as(fitted[name].reshape(rows, -1), spec.dtype)
            for name, spec in self.scale_specs.items()
        }
        if self.zero_points == "packed":
            stored["zero_points"] = byte_packing.pack(stored["zero_points"], NIBBLE_BITS)
        return stored

    def _fit_groups(self, groups: Array, error_weights: Array | None) -> dict[str, Array]:
        if self.zero_points is None:
            return {"scales": scale_search.centred_scale(groups, self.bits, error_weights)}
        lowest, highest = self.limits
        if self.zero_points == "offset":
            low = groups.min(axis=-1, keepdims=True)
            scales, offsets = scale_search.scale_and_offset(groups, low, highest, error_weights)
            return {"scales": scales, "offsets": offsets}
        # A zero point is one of the levels, so the range always includes zero.
        low = jnp.minimum(groups.min(axis=-1, keepdims=True), 0)[None]
        high = jnp.maximum(groups.max(axis=-1, keepdims=True), 0)[None]
        overshoots = scale_search.trials([-0.4, 0.0, 0.4, 0.8, 1.2, 1.6], groups)
        trial_scales = (high - low) / (highest - lowest + overshoots)
        zero_points = (highest + lowest - scale_search.divide(high + low, trial_scales)) / 2
        zero_points = scale_search.round_within(zero_points, lowest, highest)

        def rounding(values: Array) -> Array:
            return jnp.clip(jnp.round(values), lowest - zero_points, highest - zero_points)

        scales, explained_norm = scale_search.refit(groups, trial_scales, rounding, error_weights)
        scale, zero_point = scale_search.best_trial(explained_norm, scales, zero_points)
        return {"scales": scale, "zero_points": zero_point}


@dataclasses.dataclass(frozen=True)
class Integer(GroupedIntegers):
    """ONNX's integers: `(code - zero point) * scale`, without a rotation.

    Args:
        bits: 2, 4 or 8.
        signed: Whether codes are in two's complement.
        block_size: The inputs that share a scale, or None for all of a row.
        zero_points: None, "integer", or "float" for the fractional ones that MatMulNBits allows.
        scale_dtype: "float32", "float16" or "bfloat16".

    Raises:
        GizquantError: For any other value.

    Example:
        >>> gq.formats.Integer(4, block_size=128) == gq.formats.parse_format("int4:block_size=128")
        True
    """

    bits: int = 4
    signed: bool = True
    block_size: int | None = 32
    zero_points: str | None = None
    scale_dtype: str = "float32"

    weight_type = IntegerWeight

    def __post_init__(self) -> None:
        if self.bits not in (2, 4, 8):
            raise GizquantError(f"integer codes have 2, 4 or 8 bits, not {self.bits!r}")
        check_block_size(self.block_size)
        if self.zero_points not in (None, "integer", "float"):
            raise GizquantError(f"zero_points is None, integer or float, not {self.zero_points!r}")
        check_choice("scale_dtype", self.scale_dtype, FLOAT_DTYPES)

    @property
    def name(self) -> str:
        return f"int{self.bits}" if self.signed else f"uint{self.bits}"
