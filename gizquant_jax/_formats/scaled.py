"""nf4, bnb_fp4, mxfp4, nvfp4, fp8 and mxfp8: a level times its block's scale, unrotated."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from gizquant_jax._core import lookup, narrow_floats
from gizquant_jax._core.narrow_floats import E4M3, E4M3_MAX, E5M2, E8M0_NAN
from gizquant_jax._core.numbers import FLOAT_DTYPES
from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._formats import scale_search
from gizquant_jax._formats.base import TENSOR_SCALE, Format
from gizquant_jax._formats.decoding import Factors, ScaleSpec
from gizquant_jax._formats.levels import FloatLevels, TableLevels
from gizquant_jax._formats.scalar import (
    ScalarFormat,
    check_block_size,
    check_choice,
    checked_codebook,
)
from gizquant_jax.errors import GizquantError

E8M0 = "e8m0"
"""The `scale_dtype` of powers of two. Their leaf is uint8, which every file and chip can hold."""

E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)

_NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_BNB_FP4_MAGNITUDES = np.array([0, 0.0625, 2, 3, 4, 6, 8, 12]) / 12
_CODEBOOKS = {
    "nf4": np.array(_NF4_LEVELS),
    "bnb_fp4": np.concatenate([-_BNB_FP4_MAGNITUDES[::-1], _BNB_FP4_MAGNITUDES]),
}

_LEAST_TENSOR_SCALE = 2.0**-117
"""The product of this and the least E4M3 scale is still a normal float32."""


class ScaledLevels(ScalarFormat):
    """`level * scale`, with a scale for a block of inputs or for a row."""

    kind: str
    block_size: int | None
    scale_dtype: str

    def __post_init__(self) -> None:
        check_block_size(self.block_size)
        check_choice("scale_dtype", self.scale_dtype, (*FLOAT_DTYPES, E4M3.name, E8M0))

    @abc.abstractmethod
    def _level_limits(self, codebook: Any) -> tuple[Any, Any]:
        """The least and the greatest level."""

    @abc.abstractmethod
    def _nearest_levels(self, unscaled: Array, codebook: Any) -> Array:
        """The float32 level that is nearest to each value."""

    @property
    @abc.abstractmethod
    def _trials(self) -> Sequence[float]:
        """The scales to try, as multiples of the one that puts a block's peak at the top level."""

    def _top_level(self, codebook: Any) -> Array:
        lowest, highest = self._level_limits(codebook)
        return jnp.maximum(-lowest, highest)

    @property
    def _usual_top_level(self) -> float:
        """`_top_level` with the format's own codebook."""
        return 1.0 if self.codebook_spec else self._level_limits(None)[1]

    @property
    def name(self) -> str:
        return self.kind

    @property
    def has_tensor_scale(self) -> bool:
        """E4M3 scales have so narrow a range that they need a second scale for the matrix."""
        return self.scale_dtype == E4M3.name

    @property
    def smallest_magnitude(self) -> float:
        # The scale must stay a few steps above zero.
        least_scale = 2.0**-20 if self.scale_dtype == "float16" else 2.0**-124
        return max(least_scale * self._usual_top_level, super().smallest_magnitude)

    @property
    def group_size(self) -> int:
        return self.block_size or BLOCK_SIZE

    @property
    def scale_specs(self) -> dict[str, ScaleSpec]:
        count = self.superblock_size // self.group_size if self.block_size else 0
        dtype = jnp.dtype("uint8" if self.scale_dtype == E8M0 else self.scale_dtype)
        specs = {"scales": ScaleSpec(dtype, count)}
        if self.has_tensor_scale:
            specs[TENSOR_SCALE] = ScaleSpec(jnp.float32, 0)
        return specs

    @property
    def factor_form(self) -> Factors:
        return Factors(
            scales="scales",
            row_scales=TENSOR_SCALE if self.has_tensor_scale else None,
            e8m0_scales=self.scale_dtype == E8M0,
        )

    def tensor_scale(self, peak: Array) -> Array | None:
        if not self.has_tensor_scale:
            return None
        # A power of two has an exact reciprocal, which is what some files hold.
        needed = jnp.maximum(peak / (E4M3_MAX * self._usual_top_level), _LEAST_TENSOR_SCALE)
        return narrow_floats.widen_e8m0(jnp.minimum(narrow_floats.exponent_above(needed), E8M0_NAN))

    def fit_scales(
        self, values: Array, fixed_leaves: Mapping[str, Array], importance: Array | None
    ) -> dict[str, Array]:
        if "scales" in fixed_leaves:
            return {name: fixed_leaves[name] for name in self.scale_specs}
        codebook, tensor_scale = fixed_leaves.get("codebook"), fixed_leaves.get(TENSOR_SCALE)
        if tensor_scale is not None:
            values = scale_search.divide(values, tensor_scale)
        groups = values.reshape(-1, self.block_size or values.shape[1])
        error_weights = scale_search.error_weights_for(importance, groups)
        unclipped = jnp.abs(groups).max(axis=-1, keepdims=True) / self._top_level(codebook)

        def rounding(unscaled: Array) -> Array:
            return self._nearest_levels(unscaled, codebook)

        if self.scale_dtype == E8M0:
            trials = self._at_least(unclipped)[None] * scale_search.trials([1, 0.5], groups)
        else:
            trials = unclipped[None] * scale_search.trials(self._trials, groups)
        if self.scale_dtype in FLOAT_DTYPES:
            scales = scale_search.best_scale(groups, trials, rounding, error_weights)
        else:
            # These types are too coarse for a least-squares scale to survive being stored.
            if self.has_tensor_scale:
                trials = narrow_floats.round_to_grid(trials.clip(-E4M3_MAX, E4M3_MAX), E4M3, 0.5)
            scales = scale_search.least_error_scale(groups, trials, rounding, error_weights)
        return self._stored(scales, values, tensor_scale)

    def covering_scales(self, values: Array, codebook: Any) -> dict[str, Array]:
        groups = values.reshape(-1, self.block_size or values.shape[1])
        scales = scale_search.covering_scale(groups, *self._level_limits(codebook))
        return self._stored(self._at_least(scales), values, None)

    def _at_least(self, scales: Array) -> Array:
        """The least scales of `scale_dtype` that are no less than these, as float32."""
        if self.scale_dtype == E8M0:
            return narrow_floats.widen_e8m0(narrow_floats.exponent_above(scales).clip(2, 254))
        if self.has_tensor_scale:
            scales = jnp.minimum(scales, E4M3_MAX)
        return scale_search.rounded_up(scales, self.scale_dtype).astype(jnp.float32)

    def _stored(self, scales: Array, values: Array, tensor_scale: Array | None) -> dict[str, Array]:
        rows = len(values)
        scales = scales.reshape(rows, -1)
        if self.scale_dtype == E8M0:
            is_finite = jnp.isfinite(values).reshape(*scales.shape, -1).all(axis=-1)
            scales = jnp.where(is_finite, narrow_floats.exponent_above(scales), E8M0_NAN)
        stored = {"scales": scale_search.stored_as(scales, self.scale_specs["scales"].dtype)}
        if self.has_tensor_scale:
            ones = jnp.ones((rows, 1), jnp.float32)
            stored[TENSOR_SCALE] = ones if tensor_scale is None else tensor_scale
        return stored


@dataclasses.dataclass(frozen=True)
class Table(ScaledLevels):
    """nf4, bnb_fp4, mxfp4 and nvfp4: one of 16 levels times its block's scale.

    `parse_format` gives each with its usual options.

    Args:
        kind: "nf4" or "bnb_fp4", which hold bitsandbytes' table as their codebook. Or "mxfp4" or
            "nvfp4", whose codes are E2M1 floats.
        block_size: The inputs that share a scale, or None for all of a row.
        scale_dtype: "float32", "float16", "bfloat16", "e8m0", or "float8_e4m3fn", which comes with
            a second scale for the whole matrix.

    Raises:
        GizquantError: For any other value.

    Example:
        >>> gq.formats.parse_format("mxfp4")
        Table(kind='mxfp4', block_size=32, scale_dtype='e8m0')
    """

    kind: str
    block_size: int | None
    scale_dtype: str

    bits = 4

    def __post_init__(self) -> None:
        check_choice("a table's kind", self.kind, (*_CODEBOOKS, "mxfp4", "nvfp4"))
        super().__post_init__()

    @property
    def mirrored(self) -> bool:  # type: ignore[override]
        return self.kind not in _CODEBOOKS

    @property
    def codebook_spec(self) -> ShapeDtypeStruct | None:
        return None if self.mirrored else ShapeDtypeStruct((1 << self.bits,), jnp.float32)

    def with_codebook(self, codebook: ArrayLike | None) -> tuple[Format, Array | None]:
        if self.mirrored:
            return super().with_codebook(codebook)
        if codebook is not None and self.has_tensor_scale:
            raise GizquantError(f"E4M3 scales take only {self.name}'s own codebook; use float ones")
        codebook = _CODEBOOKS[self.kind] if codebook is None else codebook
        return self, checked_codebook(codebook, self.bits)

    @property
    def level_kind(self) -> TableLevels:
        return TableLevels(E2M1_MAGNITUDES, mirrored=True) if self.mirrored else TableLevels()

    @property
    def _trials(self) -> Sequence[float]:
        if self.mirrored:  # A block's peak is best put near level 6, or near level 4.
            return [2 ** (step / 8) for step in range(-2, 6)]
        return (1, -1, 0.88, -0.88, 1.15, -1.15)  # The two sides of a codebook may differ.

    def _level_limits(self, codebook: Any) -> tuple[Any, Any]:
        if self.mirrored:
            return -E2M1_MAGNITUDES[-1], E2M1_MAGNITUDES[-1]
        return codebook[0], codebook[-1]

    def _nearest_levels(self, unscaled: Array, codebook: Any) -> Array:
        table = cast(Array, self.table(codebook))
        if self.mirrored:
            return jnp.copysign(lookup.nearest_value(jnp.abs(unscaled), table), unscaled)
        return lookup.nearest_value(unscaled, table)

    def nearest_codes(
        self, values: Array, factors: Sequence[Array], codebook: Any, threshold: Array | None
    ) -> Array:
        unscaled, table = scale_search.divide(values, factors[0]), cast(Array, self.table(codebook))
        if not self.mirrored:
            return lookup.nearest_index(unscaled, table, threshold)
        signs = jnp.where(unscaled < 0, np.uint32(len(table)), 0)
        return lookup.nearest_index(jnp.abs(unscaled), table, threshold) | signs


@dataclasses.dataclass(frozen=True)
class BlockFloat(ScaledLevels):
    """fp8 and mxfp8: an 8-bit float times its block's scale. Unlike f8, they are not rotated.

    `parse_format` gives each with its usual options.

    Args:
        kind: "fp8" or "mxfp8".
        block_size: As for `Table`.
        scale_dtype: As for `Table`.
        element: The type of the codes: "e4m3" or "e5m2".

    Raises:
        GizquantError: For any other value.

    Example:
        >>> gq.formats.parse_format("fp8:block_size=none")
        BlockFloat(kind='fp8', block_size=None, scale_dtype='float32', element='e4m3')
    """

    kind: str
    block_size: int | None
    scale_dtype: str
    element: str = "e4m3"

    bits = 8

    def __post_init__(self) -> None:
        check_choice("a block float's kind", self.kind, ("fp8", "mxfp8"))
        check_choice("element", self.element, ("e4m3", "e5m2"))
        super().__post_init__()

    @property
    def element_dtype(self) -> np.dtype:
        return E4M3 if self.element == "e4m3" else E5M2

    @property
    def level_kind(self) -> FloatLevels:
        return FloatLevels("float8_e4m3fn" if self.element == "e4m3" else "float8_e5m2")

    @property
    def _trials(self) -> Sequence[float]:
        # Each trial puts the peak exactly on one of the four highest levels.
        info = jnp.finfo(self.element_dtype)
        top, spacing = float(info.max), 2.0 ** (info.maxexp - 1) * float(info.eps)
        return [top / (top - steps * spacing) for steps in range(4)]

    def _level_limits(self, codebook: None) -> tuple[float, float]:
        top = float(jnp.finfo(self.element_dtype).max)
        return -top, top

    def _nearest_levels(self, unscaled: Array, codebook: None) -> Array:
        clipped = unscaled.clip(*self._level_limits(None))
        return narrow_floats.round_to_grid(clipped, self.element_dtype, threshold=0.5)

    def nearest_codes(
        self, values: Array, factors: Sequence[Array], codebook: None, threshold: Array | None
    ) -> Array:
        levels = scale_search.divide(values, factors[0]).clip(*self._level_limits(None))
        return narrow_floats.narrow(levels, self.element_dtype, threshold)


NF4 = Table("nf4", 64, "float32")
BNB_FP4 = Table("bnb_fp4", 64, "float32")
MXFP4 = Table("mxfp4", 32, E8M0)
NVFP4 = Table("nvfp4", 16, E4M3.name)
FP8 = BlockFloat("fp8", 128, "float32")
MXFP8 = BlockFloat("mxfp8", 32, E8M0)
