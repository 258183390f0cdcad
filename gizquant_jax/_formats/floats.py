"""f8, bf16 and f16: rotated blocks of 128 whose codes are floating-point numbers."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from gizquant_jax import rotation
from gizquant_jax._core.narrow_floats import E4M3, E4M3_MAX, narrow
from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._formats import scale_search
from gizquant_jax._formats.decoding import SCALES, Factors, ScaleSpec
from gizquant_jax._formats.levels import FloatLevels
from gizquant_jax._formats.scalar import ScalarFormat
from gizquant_jax._formats.weight_types import F8Weight, HalfWeight
from gizquant_jax.errors import GizquantError

BF16, F16, F8 = 16, 17, 18
"""The formats' numbers in gizml:quant."""


@dataclasses.dataclass(frozen=True)
class Float8(ScalarFormat):
    """f8: rotated blocks of 128 in E4M3, each scaled so that its largest magnitude is 448.

    Example:
        >>> gq.formats.Float8().name
        'f8'
    """

    name = "f8"
    id = F8
    bits = 8
    weight_type = F8Weight
    level_kind = FloatLevels("float8_e4m3fn", full_range=True)
    factor_form = SCALES

    @property
    def rotation(self) -> np.ndarray:
        return rotation.signed_hadamard()

    @property
    def scale_specs(self) -> dict[str, ScaleSpec]:
        return {"scales": ScaleSpec(jnp.bfloat16)}

    def fit_scales(
        self, values: Array, fixed_leaves: Mapping[str, Array], importance: Array | None
    ) -> dict[str, Array]:
        largest = jnp.abs(values.reshape(len(values), -1, BLOCK_SIZE)).max(axis=-1)
        return {"scales": scale_search.stored_as(largest / E4M3_MAX, jnp.bfloat16)}

    def covering_scales(self, values: Array, codebook: None) -> dict[str, Array]:
        largest = jnp.abs(values.reshape(len(values), -1, BLOCK_SIZE)).max(axis=-1)
        return {"scales": scale_search.rounded_up(largest / E4M3_MAX, jnp.bfloat16)}

    def nearest_codes(
        self, values: Array, factors: Sequence[Array], codebook: None, threshold: Array | None
    ) -> Array:
        levels = jnp.clip(scale_search.divide(values, factors[0]), -E4M3_MAX, E4M3_MAX)
        return narrow(levels, E4M3, threshold)


@dataclasses.dataclass(frozen=True)
class Half(ScalarFormat):
    """bf16 and f16: rotated blocks of 128 in 16-bit floats, without scales.

    Args:
        kind: "bf16" or "f16".

    Raises:
        GizquantError: For another kind.

    Example:
        >>> gq.formats.Half("bf16").bits
        16
    """

    kind: str

    bits = 16
    weight_type = HalfWeight
    factor_form = Factors()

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
    def level_kind(self) -> FloatLevels:
        return FloatLevels("bfloat16" if self.kind == "bf16" else "float16")

    @property
    def smallest_magnitude(self) -> float:
        return float(jnp.finfo(self.level_kind.dtype).tiny)

    @property
    def rotation(self) -> np.ndarray:
        return rotation.signed_hadamard()

    def nearest_codes(
        self, values: Array, factors: Sequence[Array], codebook: None, threshold: Array | None
    ) -> Array:
        return narrow(values, jnp.dtype(self.level_kind.dtype), threshold)
