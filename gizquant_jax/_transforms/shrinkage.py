"""Trusting calibration statistics only as far as their number of tokens allows.

Error feedback moves errors into the directions that a hessian calls unimportant. With few tokens,
most such directions are merely unsampled, and the result is worse than plain rounding. So we
estimate the loss on unseen tokens by generalized cross-validation, which needs only the hessian and
its number of tokens, and raise the damping for as long as that estimate falls. If it never gets
below that of plain rounding, the statistics are dropped.

That estimate takes tokens for independent, but those of one text share its words and its topic. So
it is too hopeful, and the damping starts at a level that was chosen on held-out text.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from gizquant_jax._core import blas
from gizquant_jax._encoding import ldl
from gizquant_jax._formats.scale_search import divide

_CONTEXT_TOKENS = 64
"""Samples up to about this size tend to come from one context, and their tokens are much alike."""
_PRIOR_TOKENS = 16
"""A diagonal from this many tokens is trusted as much as the guess that all inputs are alike."""
_DAMPING_AT_ONE_TOKEN_AN_INPUT = 0.6
"""The least damping, relative to the diagonal. It falls with the root of the number of tokens."""
_STEP = 4.0
"""Each damping that is tried is this many times the one before."""
_STRONGEST = _STEP**7
_PROBES = 32
"""The random vectors that estimate a trace, as in Hutchinson's method."""
_LEAST_GAIN = 0.02
"""A hessian must promise to remove this share of the loss, beyond the noise of that promise."""


def independent_tokens(tokens: Array) -> Array:
    """How many independent samples some tokens are worth. A large number stays about the same."""
    return jnp.square(tokens) / (tokens + _CONTEXT_TOKENS)


def typical_entry(diagonal: Array) -> Array:
    """A few inputs can be thousands of times larger than the rest, and would decide a mean."""
    inputs = (diagonal > 0).sum(axis=-1).astype(jnp.float32)  # Padding does not count.
    return jnp.square(divide(jnp.sqrt(diagonal).sum(axis=-1), inputs))


def degrees_of_freedom(cholesky: Array, ridge: Array) -> Array:
    """`trace(H @ inv(H + diag(ridge)))`, given the lower Cholesky factor of that sum."""
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (len(ridge), _PROBES))
    probes = jnp.sqrt(ridge)[:, None] * signs
    solved = jax.scipy.linalg.solve_triangular(cholesky, probes, lower=True)
    return len(ridge) - jnp.square(solved).sum() / _PROBES


class Trial(NamedTuple):
    loss: Array
    """The estimated loss on unseen tokens, relative to that without any statistics."""
    result: Any


def best_trial(trial_at: Callable[[Array], Trial], untried: Any) -> Trial:
    """Try dampings of 1, 4, 16... times the usual one, until the loss stops falling.

    A trial whose loss is infinite or NaN is skipped. If all are, the result is `untried`.
    """

    def try_next(state: tuple[Array, Trial]) -> tuple[Array, Trial]:
        strength, best = state
        trial = trial_at(strength)
        is_better = trial.loss < best.loss
        goes_on = is_better | jnp.isinf(best.loss)
        best = jax.tree.map(lambda new, old: jnp.where(is_better, new, old), trial, best)
        return jnp.where(goes_on, strength * _STEP, jnp.inf), best

    start = jnp.float32(1), Trial(jnp.float32(jnp.inf), untried)
    return lax.while_loop(lambda state: state[0] <= _STRONGEST, try_next, start)[1]


def _shrunk_matrix(hessian: Array, tokens: Array, relative_damping: float) -> Array:
    samples, size = independent_tokens(tokens), len(hessian)
    sampled = ldl.normalized(hessian)
    diagonal = jnp.diagonal(sampled)
    prior = jnp.maximum(_PRIOR_TOKENS / samples - ldl.DAMPING, 0)
    least_share = _DAMPING_AT_ONE_TOKEN_AN_INPUT * jnp.sqrt(size / samples)
    least = jnp.maximum(least_share - relative_damping, 0) * (diagonal + typical_entry(diagonal))

    def trial_at(strength: Array) -> Trial:
        extra = prior + least + (strength - 1) * relative_damping * (diagonal + prior)
        # The encoder adds its own damping to ours.
        ridge = extra + relative_damping * (diagonal + extra) + ldl.DAMPING * (1 + extra.mean())
        cholesky = ldl.cholesky(sampled + jnp.diag(ridge))
        # Feedback by a matrix M leaves errors whose covariance is `inv(M)` times the geometric mean
        # of M's eigenvalues. An unseen token's `x.T @ inv(M) @ x` is estimated by leaving one out.
        geometric_mean = jnp.exp(2 * jnp.log(jnp.diagonal(cholesky)).mean())
        fitted = degrees_of_freedom(cholesky, ridge)
        unseen = jnp.where(fitted < samples, fitted / (1 - fitted / samples), jnp.inf)
        return Trial(geometric_mean * unseen / size, extra)

    loss, extra = best_trial(trial_at, jnp.zeros_like(diagonal))
    helps = loss < 1 - _LEAST_GAIN - 2 / samples
    is_for_encode_to_refuse = ~jnp.isfinite(hessian).all()
    damped = hessian + jnp.diag(extra * jnp.diagonal(hessian).mean())
    return jnp.where(helps | is_for_encode_to_refuse, damped, 0)


@blas.single_threaded
@jax.jit(static_argnums=2)
def shrunk(
    hessian: ArrayLike, tokens: ArrayLike, relative_damping: float = ldl.RELATIVE_DAMPING
) -> Array:
    """Hessians `[*stack, n, n]` with the damping that their `tokens` call for, or zeros.

    `relative_damping` is what the encoder will add. With ample tokens, that is all they get.
    """
    hessian = jnp.asarray(hessian, jnp.float32)
    counts = jnp.broadcast_to(jnp.asarray(tokens, jnp.float32), hessian.shape[:-2])
    each = hessian.reshape(-1, *hessian.shape[-2:]), counts.ravel()
    matrices = lax.map(lambda pair: _shrunk_matrix(pair[0], pair[1], relative_damping), each)
    return matrices.reshape(hessian.shape)
