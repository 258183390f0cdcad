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
from gizquant_jax._tracing.interpreter import Interpreter
from gizquant_jax._tracing.lazy_weight import LazyWeight
from gizquant_jax._tracing.product import Product
from gizquant_jax._tracing.rules import RULES
from gizquant_jax.errors import DenseWarning, GizquantError


class Fuser(Interpreter):
    def __init__(
        self, strict: bool, implementation: Implementation, activations: Literal["int8"] | None
    ) -> None:
        super().__init__(RULES)
        self.strict = strict
        self.implementation = implementation
        self.activations = activations
        self.messages: list[str] = []
        self.finished = False
        self.used_as_packed: set[str] = set()
        """The weights that were summed over their input axes, or whose rows were looked up."""
        self.transposed_axes: dict[str, tuple[int, ...]] = {}
        """The weights that were summed over their output axes, with those axes."""

    def multiply(self, product: Product) -> Array:
        y = product.packed(self.implementation, self.activations)
        weight = product.weight
        decoding = weight.source.scheme.decoding
        if decoding.two_sided and not decoding.is_trellis:  # `take_rows` has decoded them.
            self._report_dense(
                f"the rows that a product takes of {weight.name!r} are decoded, since a trellis "
                "stays packed only in whole blocks of outputs at fixed places; slice the result"
            )
        if not product.is_transposed:
            self.used_as_packed.add(weight.name)
        elif not weight.rows_selected:
            self.transposed_axes[weight.name] = product.contracted_axes
        return y

    def densify(self, weight: LazyWeight, cause: str) -> Array:
        if weight.rows_selected:
            self.used_as_packed.add(weight.name)
        else:
            axes_at_fault = "`input_axes`" in cause
            remedy = ", or encode it with other `input_axes`" if axes_at_fault else ""
            self._report_dense(
                f"{weight.name!r} is needed whole and dense by {cause}; leave it unpacked{remedy}"
            )
        # The native library does not decode, which should not stop a model with a lookup.
        return weight.dense(None if self.implementation == "native" else self.implementation)

    def _report_dense(self, message: str) -> None:
        if self.strict:
            raise GizquantError(message)
        self.warn(message)

    def warn(self, message: str) -> None:
        if message in self.messages:
            return
        self.messages.append(message)
        if self.finished:  # JAX may trace a custom derivative after the call has returned.
            warnings.warn(message, DenseWarning, stacklevel=2)

    def finish(self) -> None:
        """Give the warnings, at the line that called the fused function."""
        for name, axes in self.transposed_axes.items():
            if name not in self.used_as_packed:  # A tied weight has to serve both directions.
                self.warn(
                    f"{name!r} is only summed over the axes {axes}, which were packed as its "
                    "outputs, so it takes a slow path; pass `find_linears(apply, params, x)` to "
                    f"`quantize` as `linears`, or encode it with `input_axes={axes}`"
                )
        self.finished = True
        for message in self.messages:
            warnings.warn(message, DenseWarning, stacklevel=3)


def fuse(
    apply: Callable[..., Any],
    *,
    strict: bool = False,
    implementation: Implementation = None,
    activations: Literal["int8"] | None = None,
) -> Callable[..., Any]:
    """Make a function of dense weights accept packed ones.

    Products with a packed weight go through `linear` or `ragged_linear`. A lookup decodes only its
    rows, and a convolution its own kernel. Any other use decodes the weight and gives a
    `DenseWarning`. So does a weight that was packed along the wrong axes. The function is traced at
    each call, so put `jax.jit` around the result.

    Args:
        apply: Any function that JAX can trace, or a module that holds packed weights.
        strict: Whether decoding a whole weight is an error, in place of a warning.
        implementation: As for `linear`, for every packed product.
        activations: As for `linear`, for every packed product.

    Returns:
        A function like `apply`, in whose arguments any weight may be packed.

    Raises:
        GizquantError: If an option is unknown. The returned function raises it if `strict` forbids
            a use, or if `apply` changes a module in place and does not return it.

    Example:
        >>> def apply(params, x):
        ...     return jnp.tanh(x @ params["w"])
        >>> packed = {"w": gq.encode(jnp.ones((128, 16)), "q4", input_axes=0)}
        >>> jax.jit(gq.fuse(apply, strict=True))(packed, jnp.ones((2, 128))).shape
        (2, 16)
    """
    dispatch.choose(implementation)
    ops.check_activations(activations)

    @functools.wraps(apply, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        fuser = Fuser(strict, implementation, activations)
        call = trace.Call(apply, args, kwargs)
        result = trace.run(fuser, call, lambda _, leaf: _trees.is_packed(leaf))
        fuser.finish()
        return result

    return fused


class _ExpertFuser(Fuser):
    def multiply(self, product: Product) -> Array:
        return super().multiply(product) if product.weight.packed else product.dense()

    def densify(self, weight: LazyWeight, cause: str) -> Array:
        return super().densify(weight, cause) if weight.packed else weight.dense()


def fuse_with_experts(
    apply: Callable[..., Any], activations: Literal["int8"] | None
) -> Callable[..., Any]:
    """`fuse`, which also spares a CPU the unused ones of the dense experts in a first argument."""
    ops.check_activations(activations)

    def is_weight(path: trace.Path, leaf: Any) -> bool:
        is_stack = trace.in_first_argument(path) and _trees.is_matrix(leaf) and leaf.ndim == 3
        return is_stack or _trees.is_packed(leaf)

    def fused(*args: Any) -> Any:
        fuser = _ExpertFuser(False, None, activations)
        result = trace.run(fuser, trace.Call(apply, args, {}), is_weight)
        fuser.finish()
        return result

    return fused
