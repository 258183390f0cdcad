"""From a hessian to the matrix that feeds each rounding error forward."""

import functools

import jax.numpy as jnp
from jax import Array, lax

_DAMPING = 0.002
"""Added to the hessian's diagonal, whose mean is 1."""
_RELATIVE_DAMPING = 0.1
"""Added too, as a share of each diagonal entry: a sample overstates correlations."""

dot = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def damped(hessian: Array) -> Array:
    """A hessian that is positive definite, and that trusts the sample less where it says little."""
    return hessian + jnp.diag(_RELATIVE_DAMPING * jnp.diagonal(hessian) + _DAMPING)


def with_ridge(padded_hessian: Array) -> Array:
    """Padding is never multiplied, so it takes errors almost for free."""
    return padded_hessian + _DAMPING / 10 * jnp.eye(len(padded_hessian))


def block_order(hessian: Array, size: int) -> Array:
    """The blocks that matter most come first, while most is left to absorb their errors."""
    return jnp.argsort(-jnp.diagonal(hessian).reshape(-1, size).sum(axis=1))


def upper_cholesky(hessian: Array, order: Array) -> Array:
    """The upper triangle `U` for which the reordered hessian is `U U.T`."""
    backwards = order[::-1]
    return jnp.linalg.cholesky(hessian[backwards][:, backwards])[::-1, ::-1]


def diagonal_blocks(matrix: Array, size: int) -> Array:
    count = len(matrix) // size
    return jnp.einsum("aiaj->aij", matrix.reshape(count, size, count, size))


def block_ldl(upper: Array, size: int) -> tuple[Array, Array]:
    """The feedback matrix and error weights, with no feedback within `size` neighbouring inputs."""
    if size == 1:
        pivots = jnp.diagonal(upper)
        return jnp.tril((upper / pivots).T, -1), pivots**2
    blocks = diagonal_blocks(upper, size)
    block_columns = upper.reshape(len(upper), -1, size).swapaxes(0, 1)
    unit_upper = dot(block_columns, jnp.linalg.inv(blocks)).swapaxes(0, 1).reshape(upper.shape)
    vector = jnp.arange(len(upper)) // size
    feedback_matrix = jnp.where(vector[:, None] > vector, unit_upper.T, 0)
    return feedback_matrix, (blocks**2).sum(axis=-1).reshape(-1)
