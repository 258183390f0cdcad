"""`quantized_state`: any optax optimizer, with its moments packed between steps."""

import itertools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gizquant_jax import _trees
from gizquant_jax.errors import DenseWarning, GizquantError
from gizquant_jax.training._moments import Scales, pack, unpack
from gizquant_jax.training._stochastic import mixed

if TYPE_CHECKING:
    import optax

_IS_SIGNED = {
    **dict.fromkeys(("mu", "trace", "exp_avg"), True),
    **dict.fromkeys(("nu", "sum_of_squares", "exp_avg_sq"), False),
}
"""The fields of optax's states that are moments. Others, such as a copy of the parameters or a sum
of gradients, need all their precision."""
_CENTRED = "ScaleByRStdDevState"
"""It takes the root of `nu - mu ** 2`, which rounding could make negative."""

_SMALLEST_PACKED = 1024


class QuantizedState(NamedTuple):
    steps: Array
    """The number of updates, which seeds their rounding."""
    inner: Any
    """The optimizer's own state, with uint8 codes in place of each large moment."""
    scales: Any
    """A tuple with the `Scales` of those moments, in order. They stand apart so that each moment
    is still one array, with its parameter's name and whatever a framework notes about it."""


def _is_large(leaf: Any) -> bool:
    is_float = _trees.is_tensor(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)
    return is_float and leaf.size >= _SMALLEST_PACKED


def _holds_moments(node: Any) -> bool:
    fields = getattr(node, "_fields", ()) if isinstance(node, tuple) else ()
    return not _IS_SIGNED.keys().isdisjoint(fields) and type(node).__name__ != _CENTRED


def _map_moments(function: Callable[[Array, bool], Any], state: Any) -> Any:
    """The state with `function(moment, is_signed)` for each array of its moments."""

    def of_tree(moments: Any, signed: bool) -> Any:
        return jax.tree.map(lambda moment: function(moment, signed), moments)

    def of_node(node: Any) -> Any:
        if not _holds_moments(node):
            return node
        names = [name for name in node._fields if name in _IS_SIGNED]
        return node._replace(
            **{name: of_tree(getattr(node, name), _IS_SIGNED[name]) for name in names}
        )

    return jax.tree.map(of_node, state, is_leaf=_holds_moments)


def _packed(inner: Any, bits: int, steps: Array) -> QuantizedState:
    step_seed = mixed(steps.astype(jnp.uint32))
    scales: list[Scales] = []

    def pack_if_large(moment: Any, signed: bool) -> Any:
        if not _is_large(moment):
            return moment
        codes, its_scales = pack(moment, bits, signed, mixed(step_seed + len(scales) + 1))
        scales.append(its_scales)
        return codes

    with_codes = _map_moments(pack_if_large, inner)
    # `optax.tree_map_params` takes the state of no parameters as a prefix of the real one.
    return QuantizedState(steps, with_codes, tuple(scales) or jnp.zeros(()))


def _unpacked(state: QuantizedState) -> Any:
    numbers = itertools.count()

    def unpack_if_codes(moment: Array, _: bool) -> Array:
        return unpack(moment, state.scales[next(numbers)]) if moment.dtype == jnp.uint8 else moment

    return _map_moments(unpack_if_codes, state.inner)


def _warn_if_nothing_is_packed(state: QuantizedState) -> None:
    if not isinstance(state.scales, tuple) and any(map(_is_large, jax.tree.leaves(state))):
        warnings.warn(
            "this optimizer's state stays in float: only the moments named "
            f"{', '.join(_IS_SIGNED)} are packed, and not those of centred RMSProp",
            DenseWarning,
            stacklevel=3,
        )


def quantized_state(
    optimizer: "optax.GradientTransformation", bits: Literal[4, 8] = 8
) -> "optax.GradientTransformationExtraArgs":
    """Keep an optax optimizer's moments in 8 or 4 bits. Each update is computed in float.

    That serves Adam and its relatives, Lion, momentum, RMSProp and Adagrad, also within `chain`,
    `partition` or `MultiSteps`. Moments of fewer than 1024 values stay in float.

    Args:
        optimizer: The transformation to wrap.
        bits: 8 or 4. A moment whose last axis is odd gets 8.

    Returns:
        A transformation like `optimizer`. Its state is a pytree of arrays, in which a moment's
        uint8 codes take its place, and are split like its parameter.

    Raises:
        GizquantError: For other bits.

    Example:
        >>> import optax
        >>> state = gq.training.quantized_state(optax.adamw(1e-3)).init(jnp.ones((256, 256)))
        >>> round(sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / 256**2, 2)
        2.03
    """
    import optax

    if bits not in (4, 8):
        raise GizquantError(f"a moment has 4 or 8 bits, not {bits!r}")
    optimizer = optax.with_extra_args_support(optimizer)

    def init(params: Any) -> QuantizedState:
        state = _packed(optimizer.init(params), bits, jnp.zeros((), jnp.int32))
        _warn_if_nothing_is_packed(state)
        return state

    def update(
        gradients: Any, state: QuantizedState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, QuantizedState]:
        updates, inner = optimizer.update(gradients, _unpacked(state), params, **extra_args)
        return updates, _packed(inner, bits, state.steps + 1)

    return optax.GradientTransformationExtraArgs(init, update)
