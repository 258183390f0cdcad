"""Generating several tokens in one call of one compiled program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax._backends import dispatch
from gizquant_jax.models._compiling import Activations, compiled
from gizquant_jax.models._protocol import Cache, Decoder, Params, Span, chained
from gizquant_jax.models._sampling import Picked, Sampler

MOST_TOKENS_IN_A_CALL = 32

WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
"""By default XLA leaves half of a CPU's widest registers unused."""

_ON_ONE_THREAD = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,dot-library-rewriter",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
"""Between native products, a token leaves XLA only microseconds of work. If XLA shared that out,
its threads would wake, and take cores from the library's."""


class Runner(NamedTuple):
    """A decoder's functions as generation runs them. It is a key of compiled programs."""

    decoder: Decoder
    activations: Activations
    head_activations: Activations
    choice: dispatch.Choice
    """Never read. A trace reads the backend from the environment, so another needs a new one."""
    on_cpu: bool

    def embed(self, outer: Params, tokens: Array, span: Span) -> Array:
        x = compiled(self.decoder.embed)(outer, tokens, span)
        return x if self.on_cpu else x.astype(jnp.bfloat16)

    def block(self, layer: int) -> Callable[..., tuple[Array, Cache]]:
        return compiled(chained(self.decoder.blocks[layer]), self.activations)

    def pick(self, outer: Params, sampler: Sampler, x: Array) -> tuple[Picked, Sampler]:
        return sampler.pick(compiled(self.decoder.head, self.head_activations)(outer, x))


class State(NamedTuple):
    """What passes from one token to the next."""

    caches: list[Cache]
    sampler: Sampler
    tokens: Array
    """`[batch]`: the latest, which the caches do not have yet."""
    positions: Array
    """Theirs."""
    has_ended: Array
    """Whether a sequence has had an end token before those."""


def step(
    runner: Runner, outer: Params, blocks: Sequence[Params], state: State
) -> tuple[State, Picked]:
    """One token through the whole model."""
    span = Span(state.positions, jnp.ones_like(state.positions))
    x, caches = runner.embed(outer, state.tokens[:, None], span), list(state.caches)
    for layer, params in enumerate(blocks):
        x, caches[layer] = runner.block(layer)(params, x, span, caches[layer])
    picked, sampler = runner.pick(outer, state.sampler, x[:, 0])
    return State(caches, sampler, picked.tokens, state.positions + 1, state.has_ended), picked


def _loop(
    runner: Runner, outer: Params, blocks: Sequence[Params], state: State, most: Array, ends: Array
) -> tuple[State, Array, Picked]:
    """Up to `most` steps, until all sequences have ended. Returns their number, and their picks."""

    def has_ended(state: State) -> Array:
        return state.has_ended | (state.tokens[:, None] == ends[None]).any(axis=1)

    def goes_on(carry: tuple[State, Array, Picked]) -> Array:
        state, count, _ = carry
        return (count < most) & ~has_ended(state).all()

    def advance(carry: tuple[State, Array, Picked]) -> tuple[State, Array, Picked]:
        state, count, picks = carry
        state, picked = step(runner, outer, blocks, state._replace(has_ended=has_ended(state)))
        return (
            state,
            count + 1,
            jax.tree.map(lambda all, one: all.at[count].set(one), picks, picked),
        )

    shape = MOST_TOKENS_IN_A_CALL, len(state.tokens)
    picks = Picked(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))
    return lax.while_loop(goes_on, advance, (state, jnp.int32(0), picks))


@functools.cache
def _program(runner: Runner, structure: Any, has_native_products: bool) -> Callable[..., Any]:
    def loop_with_leaves(leaves: list[Array], state: State, most: Array, ends: Array) -> Any:
        outer, blocks = jax.tree.unflatten(structure, leaves)
        return _loop(runner, outer, blocks, state, most, ends)

    for_cpu = WIDE_VECTORS | (_ON_ONE_THREAD if has_native_products else {})
    options = for_cpu if runner.on_cpu else None
    return jax.jit(loop_with_leaves, donate_argnums=1, compiler_options=options)


def token_loop(
    runner: Runner, outer: Params, blocks: Sequence[Params], has_native_products: bool
) -> Callable[[State, Any, Any], tuple[State, Array, Picked]]:
    """`_loop`, compiled and with these weights. It takes over the memory of its state.

    The weights are flattened only once, since that takes as long as a small model's token.
    """
    leaves, structure = jax.tree.flatten((dict(outer), list(map(dict, blocks))))
    return functools.partial(_program(runner, structure, has_native_products), leaves)
