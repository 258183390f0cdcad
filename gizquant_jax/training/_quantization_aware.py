"""A model that sees its weights as they will be once they are packed."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from jax import lax

from gizquant_jax import _trees
from gizquant_jax._formats.registry import parse_format
from gizquant_jax._ops import api as ops
from gizquant_jax._ops.coding import straight_through
from gizquant_jax._tracing import mutations
from gizquant_jax._transforms.find_linears import Linear
from gizquant_jax._transforms.quantize import Rule, packed_by_name


def quantization_aware(
    apply: Callable[..., Any], format: Rule = "q4", linears: Mapping[str, Linear] | None = None
) -> Callable[..., Any]:
    """Make a model see `dequantize(quantize(params, format, linears))` in place of its weights.

    Gradients pass straight through to the float weights. Each call encodes them all, so a hessian
    or a trellis makes every step as slow as that `quantize`.

    Args:
        apply: The model, called as `apply(params, *args, **kwargs)`.
        format: As for `quantize`.
        linears: As for `quantize`.

    Returns:
        A function like `apply`. What that changes in place, as an NNX module does with its
        dropout and batch statistics, is changed in the caller's module.

    Raises:
        GizquantError: If the format cannot be encoded. The returned function raises as `quantize`,
            and if `apply` rebinds an attribute beside a rounded weight, which would be lost.

    Example:
        >>> def apply(params, x):
        ...     return x @ params["w"]
        >>> params, x = {"w": jax.random.normal(jax.random.key(0), (128, 16))}, jnp.ones(128)
        >>> linears = gq.find_linears(apply, params, x)
        >>> seen = gq.training.quantization_aware(apply, "q2", linears)(params, x)
        >>> bool((seen == apply(gq.dequantize(gq.quantize(params, "q2", linears)), x)).all())
        True
    """
    if not isinstance(format, Mapping) and not callable(format):
        parse_format(format).check_encodes()

    @functools.wraps(apply, updated=())
    def with_rounded_weights(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        leaves, _ = _trees.flatten(params)
        matrices = {name: leaf for name, leaf in leaves.items() if _trees.is_matrix(leaf)}
        packed = packed_by_name(lax.stop_gradient(matrices), format, linears)
        rounded = {
            name: straight_through(leaves[name], ops.decode(q)) for name, q in packed.items()
        }
        return mutations.call_with_leaves(
            lambda seen: apply(seen, *args, **kwargs), params, rounded
        )

    return with_rounded_weights
