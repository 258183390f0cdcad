"""`fuse`: an unmodified model on packed weights."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Literal

from jax import Array

from gizquant_jax import _trees
from gizquant_jax._backends import dispatch
from gizquant_jax._backends.dispatch import Implementation
from gizquant_jax._ops import api as ops
from gizquant_jax._tracing import trace
from gizquant_jax._tracing.dot_general import Product
from gizquant_jax._tracing.interpreter import Interpreter
from gizquant_jax._tracing.lazy_weight import Lazy
from gizquant_jax.errors import DenseWarning, GizquantError


class _Fuser(Interpreter):
    def __init__(
        self, strict: bool, implementation: Implementation, activations: Literal["int8"] | None
    ) -> None:
        self.strict = strict
        self.implementation = implementation
        self.activations = activations
        self.complaints: dict[str, None] = {}

    def multiply(self, product: Product) -> Array | None:
        return product.packed(self.implementation, self.activations)

    def densify(self, weight: Lazy, cause: str) -> Array:
        if not weight.looked_up:
            other_axes = f"a product that does not sum over its axes {weight.source.input_axes}"
            complaint = (
                f"{weight.name!r} is needed whole and dense by "
                f"{other_axes if cause == 'dot_general' else cause}; leave it unpacked"
                f"{', or encode it with other `input_axes`' if cause == 'dot_general' else ''}"
            )
            if self.strict:
                raise GizquantError(complaint)
            self.complaints[complaint] = None
        # The native library does not decode, which should not stop a model with a lookup.
        return weight.dense(None if self.implementation == "native" else self.implementation)


def fuse(
    apply: Callable[..., Any],
    *,
    strict: bool = False,
    implementation: Implementation = None,
    activations: Literal["int8"] | None = None,
) -> Callable[..., Any]:
    """`apply`, for arguments in which any weight may be packed. `apply` may be a module too.

    Products with a packed weight go through `linear`, and a lookup decodes only its rows. Any other
    use decodes the weight and gives a `DenseWarning`, or with `strict` an error. The function is
    traced at each call, so put `jax.jit` around the result. `implementation` and `activations`
    are as for `linear`, and hold for every packed product.

        y = jax.jit(fuse(model.apply))(quantize(params, "q4", linears), x)
    """
    dispatch.choose(implementation)
    ops.check_activations(activations)

    @functools.wraps(apply, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        fuser = _Fuser(strict, implementation, activations)
        result = trace.call(fuser, apply, args, kwargs, lambda _, leaf: _trees.is_packed(leaf))
        for complaint in fuser.complaints:
            warnings.warn(complaint, DenseWarning, stacklevel=2)
        return result

    return fused
