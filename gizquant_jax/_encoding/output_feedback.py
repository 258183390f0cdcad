"""Error feedback across outputs, around any encoder of rows (YAQA).

With feedback across inputs within it, it lowers `trace(E.T G E H)` for the error `E`, the outputs'
hessian `G` and the inputs' hessian `H`. Rows are encoded in batches, and the errors of each batch
move the targets of those still to come. Matrices here are `[inputs, rows]`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax import tiles
from gizquant_jax._backends import xla
from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.numbers import ceil_div
from gizquant_jax._encoding import ldl
from gizquant_jax._encoding.nearest import Leaves
from gizquant_jax._formats.base import Format

RELATIVE_DAMPING = 0.3
"""This is larger than for inputs, since sampled gradients are noisier than activations."""
_SCALAR_BATCHES = 16
"""A scalar format takes few batches of rows, since each needs a slow loop over all inputs."""


class Schedule(NamedTuple):
    """The order in which rows are encoded. They are padded to whole batches."""

    unit_order: Array
    """The order of the *units*, which are runs of rows that must stay together."""
    feedback_matrix: Array
    """`[batches, rows of a batch, rows]`: how much of each row's error moves a later target."""

    @classmethod
    def of(cls, hessian: Array, unit_size: int, batches: int) -> "Schedule":
        """The schedule for a damped output hessian, given in the basis of the encoded rows.

        The rows fall into about `batches` batches. No error is fed back within a batch.
        """
        height = tiles.round_up(ceil_div(len(hessian), batches), tiles.ROWS)
        hessian = ldl.with_ridge(jnp.pad(hessian, (0, -len(hessian) % height)))
        unit_order = ldl.block_order(hessian, unit_size)
        matrix = ldl.feedback_matrix(hessian, ldl.spread(unit_order, unit_size), height)
        return cls(unit_order, matrix.reshape(-1, height, len(matrix)))

    def run(self, w: Array, encode: Callable[[Array], tuple[Leaves, Array]], rows: int) -> Leaves:
        """The leaves of `rows` rows. `encode` gives a batch's leaves, and what they decode to."""
        _, height, padded_rows = self.feedback_matrix.shape
        unit_size = padded_rows // len(self.unit_order)
        w = jnp.pad(w, ((0, 0), (0, padded_rows - w.shape[1])))
        w = w[:, ldl.spread(self.unit_order, unit_size)]

        def step(errors: Array, batch: tuple[Array, Array]) -> tuple[Array, Leaves]:
            start, feedback = batch
            originals = lax.dynamic_slice_in_dim(w, start, height, axis=1)
            leaves, values = encode(originals + ldl.dot(errors, feedback.T))
            return lax.dynamic_update_slice_in_dim(errors, originals - values, start, 1), leaves

        def in_natural_order(batches: Array) -> Array:
            by_unit = batches.swapaxes(0, 1).reshape(batches.shape[1], len(self.unit_order), -1)
            kept = jnp.argsort(self.unit_order)[: rows // unit_size]
            return lax.collapse(by_unit[:, kept], 1)

        starts = jnp.arange(0, padded_rows, height)
        _, leaves = lax.scan(step, jnp.zeros_like(w), (starts, self.feedback_matrix))
        return {name: in_natural_order(leaf) for name, leaf in leaves.items()}


def damped(hessian: Array) -> Array:
    return ldl.damped(ldl.normalized(hessian), RELATIVE_DAMPING)


def round_rows(
    w: Array, hessian: Array, scheme: Format, view: View, encode: Callable[[Array, View], Leaves]
) -> Leaves:
    """All leaves except the codebook, for a format in which `encode` codes each row by itself."""
    rows, columns = scheme.padded(view)

    def encode_batch(targets: Array) -> tuple[Leaves, Array]:
        leaves = encode(targets, View(targets.shape, (0,)))
        codebook = leaves.pop("codebook", None)
        factors = xla.factors(scheme, leaves, columns)
        values = scheme.decode_block(leaves["codes"], factors, codebook)
        return leaves, xla.from_basis(values.T, scheme, view.inputs).T

    matrix = (w if view.inputs_first else w.T).astype(jnp.float32)
    schedule = Schedule.of(damped(hessian), unit_size=1, batches=_SCALAR_BATCHES)
    return schedule.run(matrix, encode_batch, rows)
