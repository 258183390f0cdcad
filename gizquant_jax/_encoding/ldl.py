"""From a hessian to the matrix that feeds each rounding error forward."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from gizquant_jax._formats.scale_search import divide

DAMPING = 0.002
"""The ridge that is added to a hessian's diagonal, whose mean is 1."""
RELATIVE_DAMPING = 0.1
"""Each diagonal entry also grows by this share of itself, as a sample overstates correlations."""

dot = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def normalized(hessian: Array) -> Array:
    """The hessian, scaled so that its diagonal has the mean of 1 that `damped` assumes."""
    return divide(hessian, jnp.diagonal(hessian).mean())


def damped(hessian: Array, relative_damping: float = RELATIVE_DAMPING) -> Array:
    """The hessian with a larger diagonal, which makes it positive definite and weakens feedback."""
    return hessian + jnp.diag(relative_damping * jnp.diagonal(hessian) + DAMPING)


def with_ridge(padded_hessian: Array) -> Array:
    """The hessian with a tiny ridge, which makes the zero rows of its padding factorable.

    Padded inputs never meet an activation, so the ridge is small: errors there cost nothing.
    """
    return padded_hessian + DAMPING / 10 * jnp.eye(len(padded_hessian))


def block_order(hessian: Array, size: int) -> Array:
    """The blocks of `size` inputs, by falling sum of their diagonal entries.

    Important blocks are rounded first, when most inputs are still free to absorb their errors.
    """
    return jnp.argsort(-jnp.diagonal(hessian).reshape(-1, size).sum(axis=1))


def spread(order: Array, size: int) -> Array:
    """The order of all inputs, given the order of their blocks of `size`."""
    return (order[:, None] * size + jnp.arange(size)[None]).ravel()


def cholesky(symmetric: Array) -> Array:
    """The lower Cholesky factor. LAPACK is column-major, so the transpose spares XLA a copy."""
    return lax.linalg.cholesky(symmetric.T, symmetrize_input=False)


def upper_cholesky(hessian: Array, order: Array) -> Array:
    """The upper triangle `U` for which the reordered hessian is `U U.T`."""
    backwards = order[::-1]
    return cholesky(hessian[backwards][:, backwards])[::-1, ::-1]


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
    # One solve at a time: two batched LAPACK calls can each wait for the other's thread for ever.
    inverses = lax.map(
        lambda block: solve_triangular(block, jnp.eye(size, dtype=block.dtype)), blocks
    )
    unit_upper = dot(block_columns, inverses).swapaxes(0, 1).reshape(upper.shape)
    vector = jnp.arange(len(upper)) // size
    feedback_matrix = jnp.where(vector[:, None] > vector[None], unit_upper.T, 0)
    return feedback_matrix, (blocks**2).sum(axis=-1).reshape(-1)


def feedback_matrix(hessian: Array, order: Array, size: int) -> Array:
    """The feedback matrix of `block_ldl`, or zeros if the hessian is not positive definite."""
    matrix, _ = block_ldl(upper_cholesky(hessian, order), size)
    return jnp.where(jnp.isfinite(matrix).all(), matrix, 0).astype(jnp.float32)
