"""f8, bf16 and f16: rotated blocks of 128 whose codes are floating-point numbers."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from gizquant_jax import rotation
from gizquant_jax._core.packing import GROUP, as_signed
from gizquant_jax._formats import scale_search
from gizquant_jax._formats.base import AffineForm, Format, Quantized, Side, weight_class
from gizquant_jax.errors import GizquantError

BF16, F16, F8 = 16, 17, 18
"""The formats' numbers in gizml:quant."""

E4M3_MAX = 448.0


def widen(leading: Array, dtype: DTypeLike) -> Array:
    """The float32 value of a narrow float in the top bits of a uint32.

    It takes only 32-bit operations, which every backend vectorizes, and meets no subnormal.
    """
    info = jnp.finfo(dtype)
    kept = leading & np.uint32(0xFFFFFFFF << (32 - info.bits) & 0xFFFFFFFF)
    if info.nexp == 8:
        return lax.bitcast_convert_type(kept, jnp.float32)
    magnitude = as_signed(kept & np.uint32(0x7FFFFFFF))
    raw = (magnitude >> (8 - info.nexp)) + ((126 + info.minexp) << 23)
    value = lax.bitcast_convert_type(raw, jnp.float32)
    value = jnp.where(magnitude < 1 << (31 - info.nexp), 2 * value - float(info.tiny), value)
    beyond = jnp.nan
    if dtype == jnp.float16:
        beyond = jnp.where(magnitude == 0x7C000000, jnp.inf, jnp.nan)  # type: ignore[assignment]
    value = jnp.where(value > float(info.max), beyond, value)
    signed = lax.bitcast_convert_type(value, jnp.uint32) | leading & np.uint32(1 << 31)
    return lax.bitcast_convert_type(signed, jnp.float32)


def _narrow(values: Array, dtype: DTypeLike, cut: Array | None) -> Array:
    """The bit patterns of the values in a narrow float type."""
    info = jnp.finfo(dtype)
    if cut is not None:
        power = lax.bitcast_convert_type(values, jnp.int32) & 0x7F800000
        step = jnp.maximum(lax.bitcast_convert_type(power, jnp.float32), float(info.tiny))
        step = step * float(info.eps)
        values = jnp.where(step == 0, values, jnp.ceil(values / step - cut) * step)
    return lax.bitcast_convert_type(values.astype(dtype), f"uint{info.bits}").astype(jnp.uint32)


@weight_class
class F8Weight(Quantized):
    """A weight in f8."""

    scales: Array
    """bfloat16 `[..., blocks, rows]`."""


@weight_class
class HalfWeight(Quantized):
    """A weight in bf16 or f16, which has nothing but its codes."""


@dataclasses.dataclass(frozen=True)
class Float8(Format):
    """E4M3 codes, with each row of each block scaled so that its largest magnitude is 448."""

    name = "f8"
    id = F8
    bits = 8
    scaled = True
    float_type = np.dtype(jnp.float8_e4m3fn)
    weight_type = F8Weight
    affine_form = AffineForm("signed", scales="scales")

    @property
    def rotation(self) -> np.ndarray:
        return rotation.signed_hadamard()

    @property
    def sides(self) -> dict[str, Side]:
        return {"scales": Side(jnp.bfloat16)}

    def fit(
        self, values: Array, held: Mapping[str, Array], importance: Array | None
    ) -> dict[str, Array]:
        largest = jnp.abs(values.reshape(len(values), -1, GROUP)).max(axis=-1)
        return {"scales": scale_search.stored(largest / E4M3_MAX, jnp.bfloat16)}

    def nearest(self, book: None, values: Array, cut: Array | None, *factors: Array) -> Array:
        scaled = jnp.clip(scale_search.divide(values, factors[0]), -E4M3_MAX, E4M3_MAX)
        return _narrow(scaled, jnp.float8_e4m3fn, cut)

    def level(self, leading: Array) -> Array:
        return widen(leading, jnp.float8_e4m3fn)


@dataclasses.dataclass(frozen=True)
class Half(Format):
    """16-bit codes without scales: `Half("bf16")` or `Half("f16")`."""

    kind: str

    bits = 16
    weight_type = HalfWeight
    affine_form = AffineForm("signed")

    def __post_init__(self) -> None:
        if self.kind not in ("bf16", "f16"):
            raise GizquantError(f"a 16-bit format is 'bf16' or 'f16', not {self.kind!r}")

    @property
    def name(self) -> str:
        return self.kind

    @property
    def id(self) -> int:
        return BF16 if self.kind == "bf16" else F16

    @property
    def float_type(self) -> np.dtype:  # type: ignore[override]
        return np.dtype(jnp.bfloat16 if self.kind == "bf16" else jnp.float16)

    @property
    def smallest(self) -> float:
        return float(jnp.finfo(self.float_type).tiny)

    @property
    def rotation(self) -> np.ndarray:
        return rotation.signed_hadamard()

    def nearest(self, book: None, values: Array, cut: Array | None, *factors: Array) -> Array:
        return _narrow(values, self.float_type, cut)

    def level(self, leading: Array) -> Array:
        return widen(leading, self.float_type)

    def apply(self, level: Array, *factors: Array) -> Array:
        return level

    def is_finite(self, q: Quantized) -> Array:
        return jnp.isfinite(lax.bitcast_convert_type(q.codes, self.float_type)).all()
