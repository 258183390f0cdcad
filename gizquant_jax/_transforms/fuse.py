"""`fuse`: an unmodified model on packed weights."""

import collections
import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

import jax
from jax import Array
from jax.extend.core import JaxprEqn

from gizquant_jax import _trees
from gizquant_jax._backends import dispatch
from gizquant_jax._backends.dispatch import Implementation
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._ops import api as ops
from gizquant_jax._tracing import siblings, trace
from gizquant_jax._tracing.interpreter import Interpreter, Values, is_lazy
from gizquant_jax._tracing.lazy_weight import LazyWeight, NeedsDense
from gizquant_jax._tracing.product import Product
from gizquant_jax._tracing.product_rules import dot_product
from gizquant_jax._tracing.rules import RULES
from gizquant_jax.errors import DenseWarning, GizquantError


def _identity(product: Product) -> Hashable:
    return id(product.weight), id(product.x_operand), product.input_key, *product.contracted_factors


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
        self._ready: dict[Hashable, Array] = {}
        """The results of siblings that were multiplied together, by `_identity`."""

    def activations_for(self, q: Quantized) -> Literal["int8"] | None:
        return self.activations

    def schedule(self, jaxpr: Any, operands: Values) -> list[list[JaxprEqn]]:
        pairs = zip(jaxpr.invars, operands, strict=True)
        weights = {id(var) for var, value in pairs if is_lazy(value) and self._can_share(value)}
        return siblings.schedule(jaxpr.eqns, weights)

    def _can_share(self, weight: LazyWeight) -> bool:
        """Whether one native call could serve this weight along with others."""
        q = weight.source
        if not weight.packed or q.stack or q.scheme.decoding.maps_inputs:
            return False
        is_on_one_device = jax.typeof(q.codes).sharding.mesh.empty
        may_be_native = self.implementation in (None, "native")
        return is_on_one_device and may_be_native and ops.runs_natively(ops.matmul_op(q))

    def before_siblings(self, siblings: Sequence[tuple[JaxprEqn, Values]]) -> None:
        alike = collections.defaultdict(list)
        for equation, operands in siblings:
            with contextlib.suppress(NeedsDense):  # The product's own turn will tell.
                if sum(map(is_lazy, operands)) > 1:
                    continue
                product = dot_product(self, equation, *operands)
                if product.weight.packed and not product.is_transposed:
                    q = product.weight.source
                    options = self.implementation, self.activations_for(q), product.precision
                    alike[ops.matmul_op(q, *options), product.rows_key].append(product)
        self._ready = {}
        for (operation, _), products in alike.items():
            if len(products) > 1:
                rows, weights = products[0].packed_rows(), [each.weight.source for each in products]
                results = ops.multiply_together(rows, weights, operation)
                for product, y in zip(products, results, strict=True):
                    self._ready[_identity(product)] = product.packed_result(rows, y)

    def multiply(self, product: Product) -> Array:
        weight = product.weight
        y = self._ready.pop(_identity(product), None) if self._ready else None
        if y is None:
            y = product.packed(self.implementation, self.activations_for(weight.source))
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
