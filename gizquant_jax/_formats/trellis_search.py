"""Viterbi's search for the codes of a ring, in plain XLA. `cpp/simd/viterbi.h` finds the same.

A *state* is the part of a window that the next one shares. So a window is a state followed by a
new code, and also an old code followed by the next state.
"""

import functools
import operator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gizquant_jax._core.numbers import ceil_div

SEAM = 32
"""The places on each side of a ring's start that decide the state in which it closes."""


def windows_of(codes: Array, bits: int, window: int) -> Array:
    """The uint32 window at each place of rings of codes `[..., places]`."""
    codes = codes.astype(jnp.uint32)
    ages = range(ceil_div(window, bits))
    parts = (jnp.roll(codes, age, axis=-1) << (age * bits) for age in ages)
    return functools.reduce(operator.or_, parts) & np.uint32((1 << window) - 1)


def _advance(costs: Array, targets: Array, levels: Array) -> tuple[Array, Array]:
    """The least cost `[states, rings]` of each state after all targets, and before each."""
    oldest_codes, middles, _ = levels.shape

    def step(before: Array, target: Array) -> tuple[Array, Array]:
        miss = target[None, None, None] - levels[..., None]
        arrivals = miss * miss + before.reshape(oldest_codes, middles, 1, -1)
        return arrivals.min(axis=0).reshape(before.shape), before

    return lax.scan(step, costs, targets)


def _walk_back(states: Array, history: Array, targets: Array, levels: Array) -> tuple[Array, Array]:
    """The states before all targets and the codes `[places, rings]` of the paths into `states`.

    Making one state's choice again is cheaper than recording those of all states.
    """
    code_count, middles, _ = levels.shape
    rings = jnp.arange(len(states))[None]
    first_with_oldest = jnp.arange(code_count, dtype=jnp.int32)[:, None] * middles

    def step(states: Array, place: Array) -> tuple[Array, Array]:
        middle, newest = jnp.divmod(states, code_count)
        miss = targets[place][None] - levels[:, middle, newest]
        arrivals = miss * miss + history[place, first_with_oldest + middle[None], rings]
        return lax.argmin(arrivals, 0, np.int32) * middles + middle, newest

    return lax.scan(step, states, jnp.arange(len(targets)), reverse=True)


def search(targets: Array, levels: Array, bits: int, seam: int = SEAM) -> Array:
    """int32 codes for rings of float32 `targets`, `[rings, places]`, given each window's level.

    A free path across the seam picks the state in which a ring closes. Of all rings that close
    there, the result has the least squared error. Ties go to the lowest code. With whole numbers
    up to 2048 in magnitude each square is exact, so that every chip finds the same codes.
    """
    targets, levels = targets.T, levels.reshape(1 << bits, -1, 1 << bits)
    states = jnp.arange(levels.size >> bits)[:, None]

    across = jnp.concatenate([targets[-seam:], targets[:seam]])
    costs, history = _advance(
        jnp.zeros_like(targets, shape=(len(states), targets.shape[1])), across, levels
    )
    cheapest = lax.argmin(costs, 0, np.int32)
    closing, _ = _walk_back(cheapest, history[seam:], across[seam:], levels)

    pinned = jnp.where(states == closing[None], np.float32(0), np.float32(np.inf))
    _, history = _advance(pinned, targets, levels)
    return _walk_back(closing, history, targets, levels)[1].T
