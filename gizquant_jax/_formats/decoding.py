"""The one description of how a format decodes: its kind of levels, its factors, its transforms.

A weight is `transforms(factors(level(code)))`. A format's decoding methods are derived from this
record, and each backend matches on it to choose its instructions.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from gizquant_jax import rotation
from gizquant_jax._core import narrow_floats, packing
from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._formats.ggml_types import SubScales
from gizquant_jax._formats.levels import Levels, ScalarLevels, TrellisLevels

INT8_MAX = 127
NIBBLE_BITS = 4


class ScaleSpec(NamedTuple):
    """A scale array: a leaf `[values, rows]` of scales, offsets or zero points.

    Args:
        dtype: The type in which it is held.
        values_per_superblock: For each row. 0 means that one value serves the whole row.

    Example:
        >>> gq.formats.parse_format("int4").scale_specs["scales"].values_per_superblock
        4
    """

    dtype: DTypeLike
    values_per_superblock: int = 1


class ScaleReader(Protocol):
    def __call__(self, name: str, index: Any = 0, /) -> Array:
        """Value `index` of a scale array in the superblock at hand, as float32 or uint32."""


def round_to_int8(values: Array) -> Array:
    """The nearest whole numbers from -127 to 127, as floats."""
    return jnp.clip(lax.round(values, lax.RoundingMethod.TO_NEAREST_EVEN), -INT8_MAX, INT8_MAX)


@jax.custom_jvp
def _round_to_int8(values: Array) -> Array:
    return round_to_int8(values)


# A straight-through gradient, so that scales can be trained.
_round_to_int8.defjvps(lambda tangent, *_: tangent)


@dataclasses.dataclass(frozen=True)
class Factors:
    """A weight is `(level - zero point) * scale + offset`. Each string names a leaf.

    The factors of a group come in this order: its multiplier, its scale, and its zero point or
    offset. Those that the format lacks are left out.
    """

    scales: str | None = None
    offsets: str | None = None
    zero_points: str | None = None
    """A format has these or offsets, and never both."""
    centre: int = 0
    """The zero point where no leaf holds one. Levels less this should fit in an int8."""
    int8_grid: bool = False
    """Whether `scales` has one value for each row, and what it multiplies is an INT8 number."""
    multipliers: str | None = None
    """On an INT8 grid, a level is first multiplied by these and rounded."""
    sub_scales: SubScales | None = None
    """GGUF's, in the leaf "subs". With them, offsets are subtracted."""
    row_scales: str | None = None
    """A second scale, for each row, which multiplies the first."""
    e8m0_scales: bool = False
    """Whether the scales are bytes that hold E8M0."""
    packed_zero_points: bool = False
    """Whether a byte holds two zero points, the even group's in its low half."""

    def of_group(
        self, specs: Mapping[str, ScaleSpec], read: ScaleReader, group: Any
    ) -> tuple[Array, ...]:
        """The float32 factors of a group, counted from the start of its superblock."""

        def read_group(name: str) -> Array:
            return read(name, group if specs[name].values_per_superblock else 0)

        if self.scales is None:
            return ()
        if subs := self.sub_scales:
            scale = read(self.scales) * subs.value(subs.scales[group], read)
            if not self.offsets:
                return (scale,)
            return scale, -(read(self.offsets) * subs.value(subs.mins[group], read))
        if self.zero_points and self.packed_zero_points:
            byte, half = divmod(group, 2)
            nibble = (read(self.zero_points, byte) >> (NIBBLE_BITS * half)) & 0xF
            return read_group(self.scales), _as_float(nibble)
        multipliers = [read_group(self.multipliers)] if self.multipliers else []
        scale = read_group(self.scales)
        if self.e8m0_scales:
            scale = narrow_floats.widen_e8m0(scale)
        if self.row_scales:
            scale *= read(self.row_scales)
        shifts = [_as_float(read_group(name)) for name in (self.zero_points, self.offsets) if name]
        return *multipliers, scale, *shifts

    def grid(
        self, level: Array, *factors: Array, rounding: Callable[[Array], Array] = _round_to_int8
    ) -> Array:
        """The first step: on an INT8 grid, the INT8 number of each level, as a float32."""
        return rounding(level * factors[0]) if self.multipliers else level

    def from_grid(self, number: Array, *factors: Array) -> Array:
        """The second step: the value that a result of `grid` stands for."""
        if self.scales is None:
            return number
        scale, *shifts = factors[1:] if self.multipliers else factors
        if self.zero_points or self.centre:
            number -= shifts[0] if self.zero_points else self.centre
        return number * scale + shifts[0] if self.offsets else number * scale


def _as_float(values: Array) -> Array:
    """A `ScaleReader` gives integers of either sign as uint32."""
    return packing.as_signed(values).astype(jnp.float32) if values.dtype == jnp.uint32 else values


SCALES = Factors(scales="scales")
"""The commonest factors: a weight is its level times its group's scale."""


class Rotation(NamedTuple):
    """Which matrix `Format.rotation` is. The kernels have fast forms of the first three kinds."""

    kind: Literal["signed", "regular", "sylvester", "other"]
    size: int

    @classmethod
    def of(cls, matrix: np.ndarray) -> "Rotation":
        size = len(matrix)
        if np.array_equal(matrix, rotation.signed_hadamard()):
            return cls("signed", size)
        regular = rotation.regular_hadamard(size) if size in rotation.REGULAR_SIZES else ()
        if matrix is regular or np.array_equal(matrix, regular):  # It may have 16 M entries.
            return cls("regular", size)
        if size.bit_count() == 1 and np.array_equal(matrix, rotation.hadamard(size)):
            return cls("sylvester", size)
        return cls("other", size)


SIGNED = Rotation("signed", BLOCK_SIZE)
"""The rotation of q2 to q8, f8, bf16 and f16."""


@dataclasses.dataclass(frozen=True)
class Decoding:
    """How a format's leaves become a weight. `Format.decoding` gives it."""

    levels: Levels
    factors: Factors | None
    """None if only the format's own methods know what its scale arrays do."""
    group_size: int
    rotation: Rotation | None
    """Of each block of inputs."""
    two_sided: bool = False
    """Whether the leaves "row_scales" and "column_scales" scale the matrix once it is unrotated."""
    maps_inputs: bool = False
    """Whether the inputs are permuted or scaled, around a weight that has a record of its own."""

    @property
    def is_scalar(self) -> bool:
        """Whether each weight has a code of its own, so that the format is a `ScalarFormat`."""
        return isinstance(self.levels, ScalarLevels)

    @property
    def is_trellis(self) -> bool:
        """Whether the codes are rings. The rotation then applies to each block of outputs too."""
        return isinstance(self.levels, TrellisLevels)

    @property
    def has_separate_rows(self) -> bool:
        """Whether each row has codes of its own, so that any rows can be taken or reordered."""
        return not self.is_trellis

    @property
    def scaled(self) -> bool:
        """Whether each block of the signed rotation has one scale, and no other factor."""
        return self.rotation == SIGNED and self.factors == SCALES and self.group_size == BLOCK_SIZE

    @property
    def on_int8_grid(self) -> bool:
        """Whether weights are INT8 numbers times a scale for each row, plus any offsets."""
        return self.factors is not None and self.factors.int8_grid

    @property
    def multiplies_as_int8(self) -> bool:
        """Whether a product may take the INT8 grid as its weights, and scale the rows later."""
        return self.factors is not None and self.factors.int8_grid and not self.factors.offsets
