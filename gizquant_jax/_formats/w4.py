"""W4 (ComfyUI's asym_w4a8_int8) and int8_tensorwise: weights that decode to an INT8 grid."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from gizquant_jax import rotation
from gizquant_jax._core import lookup, packing
from gizquant_jax._core.narrow_floats import E4M3, E4M3_MAX
from gizquant_jax._core.numbers import FLOAT_DTYPES
from gizquant_jax._formats import scale_search
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.decoding import INT8_MAX, Factors, ScaleSpec
from gizquant_jax._formats.levels import IntegerLevels, TableLevels
from gizquant_jax._formats.scalar import ScalarFormat, checked_codebook
from gizquant_jax._formats.weight_types import Int8Weight, W4Weight
from gizquant_jax.codebook import gaussian
from gizquant_jax.errors import GizquantError

DEFAULT_CODEBOOK = (
    *(-0.980602, -0.794529, -0.638165, -0.500986, -0.377321, -0.263187, -0.155210, -0.050720),
    *(0.052541, 0.156985, 0.265284, 0.379533, 0.502636, 0.638953, 0.794876, 0.980671),
)
"""The table that ComfyUI's own encoder writes."""


class Int8Grid(ScalarFormat):
    """A format whose weights are INT8 numbers times a float32 scale for each row."""

    rotation_size: int | None

    @property
    def rotation(self) -> np.ndarray | None:
        return rotation.regular_hadamard(self.rotation_size) if self.rotation_size else None

    def fallback(self, inputs: int) -> Format | None:
        if inputs % self.file_multiple == 0:
            return self
        if not self.rotation_size or self.rotation_size <= 16:
            return None
        smaller = dataclasses.replace(self, rotation_size=self.rotation_size // 4)  # type: ignore[type-var]
        return smaller.fallback(inputs)

    @property
    def file_multiple(self) -> int:
        return self.rotation_size or 1


ROW_SCALES = "scale"
"""The leaf, float32 `[..., 1, rows]`, in which every `Int8Grid` has its rows' scales."""


@dataclasses.dataclass(frozen=True)
class W4(Int8Grid):
    """w3 to w6: a level times its group's scale, rounded to INT8, times its row's scale.

    The defaults are ComfyUI's `asym_w4a8_int8`.

    Args:
        bits: From 3 to 6.
        group_size: The inputs that share a scale: 4, 8, or a multiple of 16 up to 4096.
        rotation_size: The inputs that are rotated together: a power of 4 from 4 to 4096.
        has_codebook: Whether codes index a table. If not, levels are whole numbers around 0.
        group_dtype: Of the groups' scales: "float8_e4m3fn" or "float32".
        correction_dtype: Of an offset for each group, or None for no offsets.

    Raises:
        GizquantError: For any other value.

    Example:
        >>> gq.formats.W4(group_size=32).name
        'w4'
    """

    bits: int = 4
    group_size: int = 16
    rotation_size: int = rotation.ROTATED
    has_codebook: bool = True
    group_dtype: str = "float8_e4m3fn"
    correction_dtype: str | None = None

    weight_type = W4Weight

    def __post_init__(self) -> None:
        rotation.regular_hadamard(self.rotation_size)  # It checks the size.
        if self.bits not in (3, 4, 5, 6):
            raise GizquantError(f"W4 and its relatives have 3 to 6 bits, not {self.bits!r}")
        if self.group_size not in (4, 8, *range(16, 4097, 16)):
            raise GizquantError(
                f"group_size is 4, 8 or a multiple of 16 up to 4096, not {self.group_size!r}"
            )
        if self.group_dtype not in (E4M3.name, "float32"):
            raise GizquantError(
                f"group_dtype is float8_e4m3fn or float32, not {self.group_dtype!r}"
            )
        if self.correction_dtype not in (None, *FLOAT_DTYPES):
            raise GizquantError(f"correction_dtype is None or one of {FLOAT_DTYPES}")

    @property
    def name(self) -> str:
        return f"w{self.bits}"

    @property
    def file_multiple(self) -> int:
        # Each plane of a row fills whole 8-byte words.
        narrowest_plane = packing.planes(self.bits)[-1].width
        return math.lcm(64 // narrowest_plane, self.group_size, self.rotation_size)

    @property
    def scale_specs(self) -> dict[str, ScaleSpec]:
        groups = self.superblock_size // self.group_size
        specs = {
            "groups": ScaleSpec(jnp.dtype(self.group_dtype), groups),
            ROW_SCALES: ScaleSpec(jnp.float32, 0),
        }
        if self.correction_dtype:
            specs["correction"] = ScaleSpec(jnp.dtype(self.correction_dtype), groups)
        return specs

    @property
    def codebook_spec(self) -> ShapeDtypeStruct | None:
        return ShapeDtypeStruct((1 << self.bits,), jnp.float32) if self.has_codebook else None

    @property
    def level_kind(self) -> IntegerLevels | TableLevels:
        return TableLevels(mirrored=self.mirrored) if self.has_codebook else IntegerLevels("biased")

    @property
    def factor_form(self) -> Factors:
        offsets = "correction" if self.correction_dtype else None
        return Factors(scales=ROW_SCALES, offsets=offsets, int8_grid=True, multipliers="groups")

    def with_codebook(self, codebook: ArrayLike | None) -> tuple[Format, Array | None]:
        if codebook is None and not self.has_codebook:
            return self, None
        if codebook is None and self.bits == 4:
            codebook = np.array(DEFAULT_CODEBOOK)
        elif codebook is None:
            codebook = gaussian(self.bits) / gaussian(self.bits)[-1]
        return dataclasses.replace(self, has_codebook=True), checked_codebook(codebook, self.bits)

    def _sorted_levels(self, codebook: Array | None) -> Array:
        half = 1 << (self.bits - 1)
        return jnp.arange(-half, half, dtype=jnp.float32) if codebook is None else codebook

    def nearest_codes(
        self, values: Array, factors: Sequence[Array], codebook: Any, threshold: Array | None
    ) -> Array:
        if self.correction_dtype:
            values = values - factors[2]
        targets = scale_search.divide(values, factors[1])
        # Levels are rounded to INT8 after scaling, so each group has its own decision thresholds.
        grid = [self.factor_form.grid(level, *factors) for level in self._sorted_levels(codebook)]
        fraction = 0.5 if threshold is None else threshold
        edges = (low + fraction * (high - low) for low, high in itertools.pairwise(grid))
        return sum(((targets > edge).astype(jnp.uint32) for edge in edges), jnp.uint32(0))

    def _centred(self, values: Array) -> tuple[Array, dict[str, Array]]:
        """The groups less their corrections, and those corrections if the format has them."""
        groups = values.reshape(-1, self.group_size)
        if not self.correction_dtype:
            return groups, {}
        middle = (groups.max(axis=-1, keepdims=True) + groups.min(axis=-1, keepdims=True)) / 2
        middle = scale_search.stored_as(middle, self.correction_dtype)
        return groups - middle.astype(jnp.float32), {"correction": middle.reshape(len(values), -1)}

    def fit_scales(
        self, values: Array, fixed_leaves: Mapping[str, Array], importance: Array | None
    ) -> dict[str, Array]:
        groups, corrections = self._centred(values)
        levels = self._sorted_levels(fixed_leaves.get("codebook"))
        largest_level = jnp.abs(levels).max()
        rounding = functools.partial(lookup.nearest_value, table=levels)
        error_weights = scale_search.error_weights_for(importance, groups)
        unclipped = jnp.abs(groups).max(axis=-1, keepdims=True) / largest_level
        trials = unclipped[None] * scale_search.trials([0.95, 1.06], groups)
        scales = scale_search.best_scale(groups, trials, rounding, error_weights)
        scales = scales.reshape(len(values), -1)
        # The row's largest group just fills the INT8 grid.
        row_scales = scales.max(axis=1, keepdims=True) * largest_level / INT8_MAX
        row_scales = fixed_leaves.get(ROW_SCALES, row_scales)
        group_scales = jnp.minimum(scale_search.divide(scales, row_scales), E4M3_MAX)
        group_scales = scale_search.stored_as(group_scales, self.group_dtype)
        return {**corrections, "groups": group_scales, ROW_SCALES: row_scales}

    def covering_scales(self, values: Array, codebook: Array | None) -> dict[str, Array]:
        groups, corrections = self._centred(values)
        groups = groups.reshape(len(values), -1, self.group_size)
        levels = self._sorted_levels(codebook)
        # A row's largest value has to lie on the grid, with its group's scale within E4M3's range.
        reach = jnp.minimum(-levels[0], levels[-1])
        steps = jnp.clip(jnp.floor(E4M3_MAX * reach), 1, INT8_MAX)
        row_scales = jnp.abs(groups).max(axis=(1, 2), keepdims=True) / steps
        targets = scale_search.divide(groups, row_scales)
        outwards = jnp.sign(targets) * jnp.minimum(jnp.ceil(jnp.abs(targets)), steps)
        group_scales = scale_search.covering_scale(outwards, levels[0], levels[-1])[..., 0]
        group_scales = jnp.minimum(group_scales, E4M3_MAX)
        group_scales = scale_search.rounded_up(group_scales, self.group_dtype)
        return {**corrections, "groups": group_scales, ROW_SCALES: row_scales[..., 0]}


@dataclasses.dataclass(frozen=True)
class Int8Tensorwise(Int8Grid):
    """ComfyUI's int8_tensorwise: the INT8 grid itself, with a scale for each row.

    Args:
        rotation_size: The inputs that are rotated together: a power of 4 from 4 to 4096, or None.

    Raises:
        GizquantError: For another size.

    Example:
        >>> gq.formats.Int8Tensorwise(rotation_size=None).bits
        8
    """

    rotation_size: int | None = rotation.ROTATED

    name = "int8_tensorwise"
    bits = 8
    weight_type = Int8Weight
    level_kind = IntegerLevels("signed")
    factor_form = Factors(scales=ROW_SCALES, int8_grid=True)

    def __post_init__(self) -> None:
        if self.rotation_size is not None:
            rotation.regular_hadamard(self.rotation_size)  # It checks the size.

    @property
    def scale_specs(self) -> dict[str, ScaleSpec]:
        return {ROW_SCALES: ScaleSpec(jnp.float32, 0)}

    def nearest_codes(
        self, values: Array, factors: Sequence[Array], codebook: None, threshold: Array | None
    ) -> Array:
        levels = scale_search.divide(values, factors[0])
        levels = scale_search.round_within(levels, -INT8_MAX, INT8_MAX, threshold)
        return scale_search.as_codes(levels, self.bits)

    def fit_scales(
        self, values: Array, fixed_leaves: Mapping[str, Array], importance: Array | None
    ) -> dict[str, Array]:
        row_scales = jnp.abs(values).max(axis=1, keepdims=True) / INT8_MAX
        return {ROW_SCALES: fixed_leaves.get(ROW_SCALES, row_scales)}

    def covering_scales(self, values: Array, codebook: None) -> dict[str, Array]:
        return self.fit_scales(values, {}, None)
