"""W4 (ComfyUI's asym_w4a8_int8) and int8_tensorwise: weights that decode to an INT8 grid."""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.typing import ArrayLike

from gizquant_jax import codebook, rotation
from gizquant_jax._core import packing
from gizquant_jax._formats import scale_search
from gizquant_jax._formats.base import AffineForm, Format, Quantized, Side, weight_class
from gizquant_jax.errors import GizquantError

DEFAULT_BOOK = (
    *(-0.980602, -0.794529, -0.638165, -0.500986, -0.377321, -0.263187, -0.155210, -0.050720),
    *(0.052541, 0.156985, 0.265284, 0.379533, 0.502636, 0.638953, 0.794876, 0.980671),
)
"""The table that ComfyUI's own encoder writes."""

_FLOATS = ("float32", "float16", "bfloat16")


class Int8Grid(Format):
    """A format whose weights are INT8 numbers times a float32 scale for each row."""

    rotation_size: int | None

    @property
    def rotation(self) -> np.ndarray | None:
        return rotation.regular_hadamard(self.rotation_size) if self.rotation_size else None

    @abc.abstractmethod
    def grid(self, level: Array, *factors: Array) -> Array:
        """The INT8 number of each level, as a float32."""

    def fallback(self, inputs: int) -> Format | None:
        if inputs % self.file_multiple == 0:
            return self
        if not self.rotation_size or self.rotation_size <= 16:
            return None
        smaller = dataclasses.replace(self, rotation_size=self.rotation_size // 4)  # type: ignore[type-var]
        return smaller.fallback(inputs)

    @property
    def file_multiple(self) -> int:
        """ComfyUI's files hold no padding, so their inputs are a multiple of this."""
        return self.rotation_size or 1


@weight_class
class W4Weight(Quantized):
    """A weight in W4, or in one of its other widths."""

    groups: Array
    """The scale of each group, E4M3 or float32: `[..., groups, rows]`."""
    scale: Array
    """float32 `[..., 1, rows]`."""
    codebook: Array | None = None
    """float32 `[..., values]`. Without it, levels are whole numbers centred on 0."""
    correction: Array | None = None
    """Added to each group, in the rotated basis: `[..., groups, rows]`."""


@jax.custom_jvp
def _to_grid(values: Array) -> Array:
    return jnp.clip(lax.round(values, lax.RoundingMethod.TO_NEAREST_EVEN), -127, 127)


_to_grid.defjvps(lambda tangent, *_: tangent)  # Straight through, so that scales can be trained.


@dataclasses.dataclass(frozen=True)
class W4(Int8Grid):
    """A level times its group's scale, rounded to INT8, times its row's scale."""

    bits: int = 4
    group_size: int = 16
    rotation_size: int = rotation.ROTATED
    has_codebook: bool = True
    group_dtype: str = "float8_e4m3fn"
    correction_dtype: str | None = None

    weight_type = W4Weight

    def __post_init__(self) -> None:
        rotation.regular_hadamard(self.rotation_size)
        if self.bits not in (3, 4, 5, 6):
            raise GizquantError(f"W4 and its relatives have 3 to 6 bits, not {self.bits!r}")
        if self.group_size not in (4, 8, *range(16, 4097, 16)):
            raise GizquantError(
                f"group_size is 4, 8 or a multiple of 16 up to 4096, not {self.group_size!r}"
            )
        if self.group_dtype not in ("float8_e4m3fn", "float32"):
            raise GizquantError(
                f"group_dtype is float8_e4m3fn or float32, not {self.group_dtype!r}"
            )
        if self.correction_dtype not in (None, *_FLOATS):
            raise GizquantError(f"correction_dtype is None or one of {_FLOATS}")

    @property
    def name(self) -> str:
        return f"w{self.bits}"

    @property
    def grain(self) -> int:
        return self.group_size

    @property
    def file_multiple(self) -> int:
        planes = {4: 16, 6: 32}.get(self.bits, 64)
        return int(np.lcm.reduce([planes, self.group_size, self.rotation_size]))

    @property
    def sides(self) -> dict[str, Side]:
        count = self.span // self.grain
        sides = {"groups": Side(jnp.dtype(self.group_dtype), count), "scale": Side(jnp.float32, 0)}
        if self.correction_dtype:
            sides["correction"] = Side(jnp.dtype(self.correction_dtype), count)
        return sides

    @property
    def book(self) -> ShapeDtypeStruct | None:
        return ShapeDtypeStruct((1 << self.bits,), jnp.float32) if self.has_codebook else None

    @property
    def affine_form(self) -> AffineForm:
        offsets = "correction" if self.correction_dtype else None
        return AffineForm("regular", scales="scale", offsets=offsets, multipliers="groups")

    def with_book(self, book: ArrayLike | None) -> tuple[Format, Array | None]:
        if book is None and not self.has_codebook:
            return self, None
        if book is None:
            gaussian = codebook.gaussian(self.bits)
            book = np.array(DEFAULT_BOOK) if self.bits == 4 else gaussian / gaussian[-1]
        return dataclasses.replace(self, has_codebook=True), codebook.checked(book, self.bits)

    def level(self, leading: Array) -> Array:
        return packing.signed_level(leading ^ np.uint32(1 << 31), self.bits)

    def grid(self, level: Array, *factors: Array) -> Array:
        return _to_grid(level * factors[0])

    def apply(self, level: Array, *factors: Array) -> Array:
        return self.from_grid(self.grid(level, *factors), *factors)

    def from_grid(self, number: Array, *factors: Array) -> Array:
        """The value that an INT8 number stands for."""
        value = number * factors[1]
        return value + factors[2] if self.correction_dtype else value

    def _sorted_levels(self, book: Array | None) -> Array:
        half = 1 << (self.bits - 1)
        return jnp.arange(-half, half, dtype=jnp.float32) if book is None else book

    def nearest(self, book: Any, values: Array, cut: Array | None, *factors: Array) -> Array:
        values = scale_search.divide(
            values - factors[2] if self.correction_dtype else values, factors[1]
        )
        # It is the rounded INT8 numbers that count, so each group has edges of its own.
        grid = [self.grid(level, *factors) for level in self._sorted_levels(book)]
        share = 0.5 if cut is None else cut
        above = (values > low + share * (high - low) for low, high in itertools.pairwise(grid))
        return sum((step.astype(jnp.uint32) for step in above), jnp.uint32(0))

    def fit(
        self, values: Array, held: Mapping[str, Array], importance: Array | None
    ) -> dict[str, Array]:
        rows, groups = len(values), values.reshape(-1, self.group_size)
        levels, sides = self._sorted_levels(held.get("codebook")), {}
        if self.correction_dtype:
            middle = (groups.max(axis=-1, keepdims=True) + groups.min(axis=-1, keepdims=True)) / 2
            middle = scale_search.stored(middle, self.correction_dtype)
            groups, sides = (
                groups - middle.astype(jnp.float32),
                {"correction": middle.reshape(rows, -1)},
            )
        reach = jnp.abs(levels).max()
        rounding = functools.partial(codebook.nearest_value, book=levels)
        largest = jnp.abs(groups).max(axis=-1, keepdims=True)
        trials = (largest / reach)[None] * scale_search.starts([0.95, 1.06], groups)
        scales = scale_search.scale(
            groups, trials, rounding, scale_search.shares_of(importance, groups)
        ).reshape(rows, -1)
        scale = held.get("scale", scales.max(axis=1, keepdims=True) * reach / 127)
        relative = jnp.minimum(scale_search.divide(scales, scale), 448)
        return {**sides, "groups": scale_search.stored(relative, self.group_dtype), "scale": scale}


@weight_class
class Int8Weight(Quantized):
    """A weight in int8_tensorwise."""

    scale: Array
    """float32 `[..., 1, rows]`."""


@dataclasses.dataclass(frozen=True)
class Int8Tensorwise(Int8Grid):
    """The INT8 grid itself, with a scale for each row."""

    rotation_size: int | None = rotation.ROTATED

    name = "int8_tensorwise"
    bits = 8
    signed = True
    weight_type = Int8Weight

    def __post_init__(self) -> None:
        if self.rotation_size is not None:
            rotation.regular_hadamard(self.rotation_size)

    @property
    def sides(self) -> dict[str, Side]:
        return {"scale": Side(jnp.float32, 0)}

    @property
    def affine_form(self) -> AffineForm:
        return AffineForm("regular" if self.rotation_size else None, scales="scale")

    def grid(self, level: Array, *factors: Array) -> Array:
        return level

    def nearest(self, book: None, values: Array, cut: Array | None, *factors: Array) -> Array:
        levels = scale_search.round_within(scale_search.divide(values, factors[0]), -127, 127, cut)
        return scale_search.as_codes(levels, 0xFF)

    def fit(
        self, values: Array, held: Mapping[str, Array], importance: Array | None
    ) -> dict[str, Array]:
        return {"scale": held.get("scale", jnp.abs(values).max(axis=1, keepdims=True) / 127)}
