"""int4, uint4, int2, uint2, int8 and uint8: ONNX's `(code - zero point) * scale`, in blocks."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from gizquant_jax._core import packing
from gizquant_jax._formats import scale_search
from gizquant_jax._formats.base import AffineForm, Format, Quantized, Side, SideReader, weight_class
from gizquant_jax.errors import GizquantError

_FLOATS = ("float32", "float16", "bfloat16")


@weight_class
class IntegerWeight(Quantized):
    """A weight in one of ONNX's integer types."""

    scales: Array
    """`[..., blocks, rows]`."""
    zero_points: Array | None = None
    """`[..., blocks, rows]`. Without them, 0 if codes are signed and the middle code if not."""


@dataclasses.dataclass(frozen=True)
class Integer(Format):
    """Whole-number codes with a scale for each `block_size` inputs, or for each row if None."""

    bits: int = 4
    signed: bool = True
    block_size: int | None = 32
    zero_points: str | None = None
    """None, "integer", or "float" for the fractional ones that MatMulNBits allows."""
    scale_dtype: str = "float32"

    weight_type = IntegerWeight

    def __post_init__(self) -> None:
        if self.bits not in (2, 4, 8):
            raise GizquantError(f"integer codes have 2, 4 or 8 bits, not {self.bits!r}")
        if self.block_size is not None and not 0 < self.block_size <= 1 << 16:
            raise GizquantError(f"block_size is None or from 1 to 65536, not {self.block_size!r}")
        if self.zero_points not in (None, "integer", "float"):
            raise GizquantError(f"zero_points is None, integer or float, not {self.zero_points!r}")
        if self.scale_dtype not in _FLOATS:
            raise GizquantError(f"scale_dtype is one of {_FLOATS}, not {self.scale_dtype!r}")

    @property
    def name(self) -> str:
        return f"{'' if self.signed else 'u'}int{self.bits}"

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest level."""
        half = 1 << (self.bits - 1)
        return (-half, half - 1) if self.signed else (0, 2 * half - 1)

    @property
    def middle(self) -> int:
        """The zero point where none is held."""
        return 0 if self.signed else 1 << (self.bits - 1)

    @property
    def smallest(self) -> float:
        return 2.0 ** (self.bits - 21) if self.scale_dtype == "float16" else super().smallest

    @property
    def grain(self) -> int:
        return self.block_size or packing.GROUP

    @property
    def sides(self) -> dict[str, Side]:
        count = self.span // self.grain if self.block_size else 0
        sides = {"scales": Side(jnp.dtype(self.scale_dtype), count)}
        if self.zero_points == "float":
            sides["zero_points"] = sides["scales"]
        elif self.zero_points:
            sides["zero_points"] = Side(jnp.int8 if self.signed else jnp.uint8, count)
        return sides

    @property
    def affine_form(self) -> AffineForm:
        zero_points = "zero_points" if self.zero_points else None
        return AffineForm(scales="scales", zero_points=zero_points, centre=self.middle)

    def factors(self, side: SideReader, group: Any) -> tuple[Array, ...]:
        scale, *zero = super().factors(side, group)
        if self.zero_points == "integer":
            return scale, packing.as_signed(zero[0]).astype(jnp.float32)
        return scale, *zero

    def _zero(self, factors: tuple[Array, ...]) -> Array | int:
        return factors[1] if self.zero_points else self.middle

    def apply(self, level: Array, *factors: Array) -> Array:
        if self.signed and not self.zero_points:
            return level * factors[0]
        return (level - self._zero(factors)) * factors[0]

    def nearest(self, book: None, values: Array, cut: Array | None, *factors: Array) -> Array:
        levels = scale_search.divide(values, factors[0]) + self._zero(factors)
        return scale_search.as_codes(
            scale_search.round_within(levels, *self.limits, cut), 2**self.bits - 1
        )

    def fit(
        self, values: Array, held: Mapping[str, Array], importance: Array | None
    ) -> dict[str, Array]:
        if "scales" in held:
            return {name: held[name] for name in self.sides}
        groups = values.reshape(-1, self.block_size or values.shape[1])
        shares = scale_search.shares_of(importance, groups)
        if self.zero_points is None:
            found = {"scales": scale_search.centred_scale(groups, 1 << (self.bits - 1), shares)}
        else:
            found = self._scale_and_zero_point(groups, shares)
        return {
            name: scale_search.stored(found[name].reshape(len(values), -1), side.dtype)
            for name, side in self.sides.items()
        }

    def _scale_and_zero_point(self, groups: Array, shares: Array | None) -> dict[str, Array]:
        lowest, highest = self.limits
        low = jnp.minimum(groups.min(axis=-1, keepdims=True), 0)[None]
        high = jnp.maximum(groups.max(axis=-1, keepdims=True), 0)[None]
        steps = highest - lowest + scale_search.starts([-0.4, 0.0, 0.4, 0.8, 1.2, 1.6], groups)
        trials = (high - low) / steps
        zero = (highest + lowest - scale_search.divide(high + low, trials)) / 2
        zero = scale_search.round_within(zero, lowest, highest)

        def rounding(values: Array) -> Array:
            return jnp.clip(jnp.round(values), lowest - zero, highest - zero)

        scales, explained = scale_search.refit(groups, trials, rounding, shares)
        scales, zero = scale_search.best(explained, scales, zero)
        return {"scales": scales, "zero_points": zero}
