"""QLoRA: low-rank adapters that are trained beside packed weights."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gizquant_jax import _trees
from gizquant_jax._backends import dispatch
from gizquant_jax._backends.dispatch import Implementation
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._ops import api as ops
from gizquant_jax._tracing import trace
from gizquant_jax._tracing.explicit_axes import reshape
from gizquant_jax._tracing.lazy_weight import Adapter, LazyWeight
from gizquant_jax._transforms.fuse import Fuser
from gizquant_jax.errors import GizquantError

Adapters = dict[str, Array]
"""`NAME.down` of `[*stack, inputs, rank]` and `NAME.up` of `[*stack, rank, outputs]`, by weight."""

_FACTORS = ("down", "up")


def _packed_weights(params: Any) -> dict[str, Quantized]:
    return {
        name: leaf for name, leaf in _trees.flatten(params)[0].items() if _trees.is_packed(leaf)
    }


def init_adapters(
    params: Any,
    key: Array,
    rank: int = 8,
    *,
    names: Collection[str] | None = None,
    dtype: DTypeLike = jnp.float32,
) -> Adapters:
    """New adapters for the packed weights of a tree. A weight acts as itself plus `down @ up`.

    Args:
        params: A pytree or a module, as `quantize` or `load` gives it.
        key: A PRNG key for each `down`. Each `up` is zero, so that the model starts unchanged.
        rank: The width between the two.
        names: The weights to adapt. By default, all that are packed.
        dtype: Of the adapters.

    Returns:
        A flat dict with `NAME.down` of `[*stack, inputs, rank]` and `NAME.up` of
        `[*stack, rank, outputs]` for each weight. `save` and `load` keep it as it is.

    Raises:
        GizquantError: If a name is no packed weight, none is chosen, or the rank is below 1.

    Example:
        >>> packed = {"w": gq.encode(jnp.ones((16, 128)))}
        >>> jax.tree.map(jnp.shape, gq.training.init_adapters(packed, jax.random.key(0), rank=4))
        {'w.down': (128, 4), 'w.up': (4, 16)}
    """
    weights = _packed_weights(params)
    chosen = sorted(weights if names is None else names)
    if unknown := [name for name in chosen if name not in weights]:
        raise GizquantError(f"{unknown[0]!r} is no packed weight of `params`; `quantize` it first")
    if not chosen or rank < 1:
        raise GizquantError("adapters need a packed weight, and a rank of 1 or more")
    adapters = {}
    for name, its_key in zip(chosen, jax.random.split(key, len(chosen)), strict=True):
        stack, view = weights[name].stack, weights[name].view
        down = jax.random.normal(its_key, (*stack, view.inputs, rank), dtype)
        adapters[f"{name}.down"] = down * view.inputs**-0.5
        adapters[f"{name}.up"] = jnp.zeros((*stack, rank, view.outputs), dtype)
    return adapters


def by_weight(params: Any, adapters: Mapping[str, Array]) -> dict[str, Adapter]:
    """Each weight's adapter with the weight's own axes, once all are seen to fit."""
    weights, adapter_of = _packed_weights(params), {}
    for key in adapters:
        name, _, factor = key.rpartition(".")
        if name not in weights or factor not in _FACTORS:
            raise GizquantError(
                f"the adapter {key!r} belongs to no packed weight of `params`; pass the tree that "
                "`init_adapters` was given"
            )
        stack, view = weights[name].stack, weights[name].view
        down, up = (jnp.asarray(adapters.get(f"{name}.{each}", 0.0)) for each in _FACTORS)
        rank = down.shape[-1] if down.ndim else 0
        if (down.shape, up.shape) != ((*stack, view.inputs, rank), (*stack, rank, view.outputs)):
            raise GizquantError(
                f"{name!r} needs a `down` of {[*stack, view.inputs, 'rank']} and an `up` of "
                f"{[*stack, 'rank', view.outputs]}, not {list(down.shape)} and {list(up.shape)}"
            )
        adapter_of[name] = Adapter(
            reshape(down, [*stack, *view.input_shape, rank]),
            reshape(up.mT, [*stack, *view.output_shape, rank]),
        )
    return adapter_of


class _AdaptingFuser(Fuser):
    def __init__(self, adapters: Mapping[str, Adapter], *options: Any) -> None:
        super().__init__(*options)
        self.adapters = adapters

    def lazy(self, name: str, leaf: Any, in_first_argument: bool) -> LazyWeight:
        adapter = self.adapters.get(name) if in_first_argument else None
        return LazyWeight.of(name, leaf).replace(adapter=adapter)


def with_adapters(
    apply: Callable[..., Any],
    *,
    strict: bool = False,
    implementation: Implementation = None,
    activations: Literal["int8"] | None = None,
) -> Callable[..., Any]:
    """`fuse`, with an adapter added to each packed weight that has one.

    Differentiate the result by the adapters. The base stays packed in the backward pass too.

    Args:
        apply: The model, called as `apply(params, *args, **kwargs)`.
        strict: As for `fuse`.
        implementation: As for `fuse`.
        activations: As for `fuse`.

    Returns:
        A function `adapted(params, adapters, *args, **kwargs)`.

    Raises:
        GizquantError: As `fuse` does. The returned function also raises it for an adapter that
            fits no packed weight.

    Example:
        >>> packed = {"w": gq.encode(jnp.ones((16, 128)))}
        >>> adapters = gq.training.init_adapters(packed, jax.random.key(0))
        >>> adapted = gq.training.with_adapters(lambda p, x: (p["w"] @ x).sum())
        >>> jax.grad(adapted, argnums=1)(packed, adapters, jnp.ones(128))["w.up"].shape
        (8, 16)
    """
    dispatch.choose(implementation)
    ops.check_activations(activations)

    @functools.wraps(apply, assigned=("__name__",), updated=())
    def adapted(params: Any, adapters: Mapping[str, Array], /, *args: Any, **kwargs: Any) -> Any:
        fuser = _AdaptingFuser(by_weight(params, adapters), strict, implementation, activations)
        call = trace.Call(apply, (params, *args), kwargs)
        result = trace.run(fuser, call, lambda _, leaf: _trees.is_packed(leaf))
        fuser.finish()
        return result

    del adapted.__wrapped__  # Its signature is not that of `apply`.
    return adapted
