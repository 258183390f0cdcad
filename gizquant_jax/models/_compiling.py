"""Compiling a decoder's functions of dense weights for the weights that a model really has."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from gizquant_jax import _trees
from gizquant_jax._backends import dispatch
from gizquant_jax._backends.dispatch import Chip
from gizquant_jax._backends.native import library
from gizquant_jax._backends.native.linear import suits_int8
from gizquant_jax._formats.activations import has_int8_codebook, keeps_codebook_in_int8
from gizquant_jax._formats.input_map import without_input_map
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._ops import api as ops
from gizquant_jax._tracing import trace
from gizquant_jax._tracing.dot_general import DotGeneral
from gizquant_jax._tracing.lazy_weight import LazyWeight
from gizquant_jax._tracing.product import Product
from gizquant_jax._transforms.fuse import Fuser
from gizquant_jax.errors import error_context

Activations = Literal["int8", "float"] | None
"""What packed products multiply by. None is INT8 wherever that is faster and costs little."""


def rounding_of(activations: Activations) -> Literal["int8"] | None:
    """What the caller has asked for, as `linear` takes it. Anything else is refused."""
    rounding = None if activations == "float" else activations
    with error_context('besides "float"'):
        ops.check_activations(rounding)
    return rounding


def of_head(activations: Activations, outer: Mapping[str, Any]) -> Activations:
    """A few of the head's inputs are huge, and they magnify any rounding of its codebook.

    Of the `outer` weights, only a calibrated head has a codebook that needs none.
    """
    if activations is not None:
        return activations
    weights = [q for q in outer.values() if _trees.is_packed(q) and has_int8_codebook(q.scheme)]
    return None if not weights or any(map(keeps_codebook_in_int8, weights)) else "float"


class _DecoderFuser(Fuser):
    """It also serves dense weights where XLA's CPU would read or convert more than it needs."""

    def __init__(self, activations: Activations) -> None:
        super().__init__(False, None, rounding_of(activations))
        self.chooses_activations = activations is None

    def activations_for(self, q: Quantized) -> Literal["int8"] | None:
        if not self.chooses_activations:
            return self.activations
        is_cheap = ops.runs_natively(ops.matmul_op(q)) and suits_int8(without_input_map(q))
        return "int8" if is_cheap and library.load().has_int8_products else None

    def multiply(self, product: Product) -> Array:
        if product.weight.packed:
            return super().multiply(product)
        return product.narrow_dense() if isinstance(product, DotGeneral) else product.dense()

    def densify(self, weight: LazyWeight, cause: str) -> Array:
        return super().densify(weight, cause) if weight.packed else weight.dense()


def _is_followed(path: trace.Path, leaf: Any) -> bool:
    if _trees.is_packed(leaf):
        return True
    if not (trace.in_first_argument(path) and _trees.is_matrix(leaf)):
        return False
    is_narrow = leaf.dtype in (jnp.bfloat16, jnp.float16)
    return leaf.ndim == 3 or (is_narrow and Chip.default().platform == "cpu")


def fused(function: Callable[..., Any], activations: Activations) -> Callable[..., Any]:
    """`fuse`, for a function whose first argument has a decoder's weights."""

    def with_any_weights(*args: Any) -> Any:
        fuser = _DecoderFuser(activations)
        result = trace.run(fuser, trace.Call(function, args, {}), _is_followed)
        fuser.finish()
        return result

    return with_any_weights


def compiled(
    function: Callable[..., Any], activations: Activations = "float"
) -> Callable[..., Any]:
    """`jit` of `fused`."""
    return _compiled(function, activations, dispatch.choose(None))


@functools.cache
def _compiled(
    function: Callable[..., Any],
    activations: Activations,
    choice: dispatch.Choice,  # Only a key of the cache: a trace reads the environment once.
) -> Callable[..., Any]:
    return jax.jit(fused(function, activations))
