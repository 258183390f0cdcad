"""`quantized_state`: any optax optimizer, with its moments packed between steps."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from gizquant_jax import _trees
from gizquant_jax._core import jax_compat
from gizquant_jax.errors import DenseWarning, GizquantError
from gizquant_jax.training import _moments
from gizquant_jax.training._moments import Packed, Storage
from gizquant_jax.training._optax_states import Place, is_moment_name, moments_in, with_moments
from gizquant_jax.training._staging import after, in_stages
from gizquant_jax.training._stochastic import mixed

if TYPE_CHECKING:
    import optax

_SMALLEST_PACKED = 1024

FloatUpdate = Callable[[Any], tuple[Any, Any]]
"""From an optimizer's own state to its updates and its next state."""


class QuantizedState(NamedTuple):
    steps: Array
    """The number of updates, which seeds their rounding."""
    inner: Any
    """The optimizer's own state, with each large moment in its stored form."""
    scales: Any
    """A tuple with the `Scales` of those moments, in order. They stand apart so that each moment
    is still one array, with its parameter's name and whatever a framework notes about it."""

    def __getattr__(self, name: str) -> Any:
        """The optimizer's own fields, which the likes of `schedule_free_eval_params` read."""
        if is_moment_name(name) or name not in getattr(self.inner, "_fields", ()):
            raise AttributeError(f"a QuantizedState has no attribute {name!r}")
        return getattr(self.inner, name)


def _is_large(leaf: Any) -> bool:
    is_float = _trees.is_tensor(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)
    return is_float and leaf.size >= _SMALLEST_PACKED


@jax.jit
def _seed(steps: Array, moment_index: int) -> Array:
    return mixed(mixed(steps.astype(jnp.uint32)) + jnp.uint32(moment_index + 1))


def _assembled(steps: Array, inner: Any, packed: dict[Place, Packed]) -> QuantizedState:
    stored = {place: array for place, (array, _) in packed.items()}
    scales = tuple(
        dataclasses.replace(scales, place=place) for place, (_, scales) in packed.items()
    )
    # `optax.tree_map_params` takes the state of no parameters as a prefix of the real one.
    return QuantizedState(steps, with_moments(inner, stored), scales or jnp.zeros(()))


def _packed_in(state: QuantizedState) -> dict[Place, Packed]:
    moments = moments_in(state.inner)
    packed = {}
    for scales in state.scales if isinstance(state.scales, tuple) else ():
        stored, field = moments[scales.place]
        if stored.dtype == jnp.uint8 and field.storage is not Storage.CODES:
            warnings.warn(
                f"the restored state holds {field.description} as codes, which are too coarse for "
                "it; widen them with `optax.tree.cast_like(state, optimizer.init(params))`",
                stacklevel=4,
            )
        # Without its place, one moment shares its traced programs with the others of its shape.
        packed[scales.place] = stored, dataclasses.replace(scales, place=None)
    return packed


def _constant_moments(init: Callable[[], Any]) -> dict[Place, float]:
    """The moments that `init` fills with one number that is not negative, as optax's own do."""

    def large_moments() -> dict[Place, Array]:
        return {place: leaf for place, (leaf, _) in moments_in(init()).items() if _is_large(leaf)}

    traced, moments = jax.make_jaxpr(large_moments, return_shape=True)()
    jaxpr, _ = jax_compat.open_jaxpr(traced)
    producers = {result: equation for equation in jaxpr.eqns for result in equation.outvars}
    constants = {}
    for place, result in zip(moments, jaxpr.outvars, strict=True):
        if result in producers and producers[result].primitive is lax.broadcast_in_dim_p:
            fill = producers[result].invars[0]
            if isinstance(fill, core.Literal) and float(fill.val) >= 0:
                constants[place] = float(fill.val)
    return constants


def _first_state(init: Callable[[], Any], bits: int) -> QuantizedState:
    inner, steps = init(), jnp.zeros((), jnp.int32)
    large = {place: found for place, found in moments_in(inner).items() if _is_large(found[0])}
    is_traced = any(jax_compat.is_traced(moment) for moment, _ in large.values())
    constants = _constant_moments(init) if is_traced else {}
    packed = {}
    for index, (place, (moment, field)) in enumerate(large.items()):
        storage = field.storage
        if storage is Storage.CODES and not _moments.has_scales_for_every_axis(moment.shape):
            storage = Storage.BFLOAT16
        # Without the barrier XLA would pack a constant while it compiles, which takes minutes.
        moment = lax.optimization_barrier(moment)
        packed[place] = _moments.pack(moment, bits, field.signed, storage, _seed(steps, index))
        if storage is Storage.CODES and place in constants:
            # This uses only the types of that result, so nothing of `pack` is compiled.
            packed[place] = _moments.filled(packed[place], constants[place])
    return _assembled(steps, inner, packed)


def _stepped(update: FloatUpdate, state: QuantizedState) -> tuple[Any, QuantizedState]:
    """Unpack the moments, `update` the optimizer's own state, and pack them again."""
    steps, packed = state.steps + 1, _packed_in(state)
    seeds = {place: _seed(steps, index) for index, place in enumerate(packed)}
    places = sorted(packed)
    latest_scales = None

    @functools.cache
    def unpacked(index: int) -> Array:
        stored, scales = packed[places[index]]
        if latest_scales is None or stored.dtype != jnp.uint8:
            return _moments.unpack(stored, scales)
        return after(latest_scales, _moments.unpack, stored, scales)

    def in_float(moments: list[Array]) -> tuple[list[Array], Any]:
        updates, inner = update(with_moments(state.inner, dict(zip(places, moments, strict=True))))
        found = moments_in(inner)
        return [found[place][0] for place in places], (updates, inner)

    results: Iterator[Any]
    if jax_compat.is_traced(steps):
        specs = [jax.eval_shape(_moments.unpack, *packed[place]) for place in places]
        results = in_stages(in_float, specs, unpacked)
    else:
        moments, rest = in_float([unpacked(index) for index in range(len(places))])
        results = iter([*moments, rest])

    repacked = dict(packed)
    for index, place in enumerate(places):
        stored, scales = _moments.repack(
            next(results), unpacked(index), packed[place], seeds[place]
        )
        repacked[place] = stored, scales
        if stored.dtype == jnp.uint8:
            latest_scales = scales.by_axis[-1]
    updates, inner = next(results)
    return updates, _assembled(steps, inner, repacked)


def _warn_if_nothing_is_packed(state: QuantizedState) -> None:
    storages = {scales.storage for _, scales in _packed_in(state).values()}
    if storages == {Storage.EXACT} or (
        not storages and any(map(_is_large, jax.tree.leaves(state)))
    ):
        warnings.warn(
            "this optimizer's state stays in float, since it has no moments that are known to bear "
            "rounding; the manual's page on training lists the optimizers that have",
            DenseWarning,
            stacklevel=3,
        )


def quantized_state(
    optimizer: "optax.GradientTransformation", bits: Literal[4, 8] = 8
) -> "optax.GradientTransformationExtraArgs":
    """Keep an optax optimizer's moments in 8 or 4 bits. Each update is computed in float.

    That serves Adam and its relatives, Lion, momentum, RMSProp and Adagrad, also within `chain`,
    `partition` or `MultiSteps`. Moments of fewer than 1024 values stay in float, as does all state
    of a class that is not optax's. The moments of vectors and thin matrices get bfloat16.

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
        state = _first_state(lambda: optimizer.init(params), bits)
        _warn_if_nothing_is_packed(state)
        return state

    def update(
        gradients: Any, state: QuantizedState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, QuantizedState]:
        return _stepped(
            lambda inner: optimizer.update(gradients, inner, params, **extra_args), state
        )

    return optax.GradientTransformationExtraArgs(init, update)
