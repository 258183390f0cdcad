"""A float32 product with a dense 16-bit matrix, which XLA's CPU would convert at every call."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from gizquant_jax._backends import dispatch
from gizquant_jax._backends.dispatch import Chip, Kind
from gizquant_jax._backends.native import linear as native_linear
from gizquant_jax._ops import primitive
from gizquant_jax._ops.definitions import Operation


@dataclasses.dataclass(frozen=True, kw_only=True)
class DenseMatmulOp(Operation):
    takes_tokens = True
    anchor = 1

    def labels(self, x: Array, weight: Array) -> tuple[Any, Any]:
        return ("token in", "out in"), "token out"

    def result(self, x: Array, weight: Array) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((x.shape[0], weight.shape[0]), jnp.float32)

    def unsupported(self) -> dict[Kind, str | None]:
        return super().unsupported() | {"native": None}

    def by_xla(self, chip: Chip, x: Array, weight: Array) -> Array:
        return x @ weight.astype(jnp.float32).T

    def by_native(self, x: Array, weight: Array) -> Array:
        return native_linear.dense_call(x, weight).run()[0]


def multiply_dense(x: Array, weight: Array) -> Array:
    """float32 `[tokens, inputs]` by a bfloat16 or float16 `[outputs, inputs]`."""
    return primitive.apply(DenseMatmulOp(implementation=dispatch.choose(None)), 0, x, weight)
