"""Rounding with error feedback (GPTQ, LDLQ), for every format, in the format's own basis.

It lowers `e H e.T` for each row's error `e`, where `H` is the second moment of the inputs. Inputs
are rounded one by one, and each error moves the targets of the inputs still to come. Matrices
here are `[inputs, rows]`, and the inputs of one span stay together, since they share their sides.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax._backends import xla
from gizquant_jax._core import packing
from gizquant_jax._core.matrix_view import View
from gizquant_jax._encoding import nearest
from gizquant_jax._formats import scale_search
from gizquant_jax._formats.base import Format

_DAMPING = 0.002
"""Added to the moments' diagonal, whose mean is 1."""
_OWN_DAMPING = 0.1
"""Added too, as a share of each input's own moment: a sample overstates correlations."""

_dot = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


class _Moments(NamedTuple):
    """All but the first two are in the order of rounding."""

    spans: Array
    """The order of the spans."""
    inputs: Array
    """`[spans, span]`: the order within each, for spans in their order."""
    carry: Array
    """`carry[k, j]` is how much of input `j`'s error moves the target of the later input `k`."""
    costs: Array
    """What a squared miss of each input's target adds to the loss."""


def _in_basis(matrix: Array, scheme: Format, columns: int) -> Array:
    return xla.to_basis(xla.to_basis(matrix, scheme, columns).T, scheme, columns)


def _damped(hessian: Array, scheme: Format, columns: int) -> Array:
    """Moments that are positive definite, and that trust the sample less where it says little."""
    diagonal = jnp.diagonal(hessian)
    hessian += jnp.diag(_OWN_DAMPING * diagonal + _DAMPING)
    # Padding is never multiplied, so it takes errors almost for free.
    return _in_basis(hessian, scheme, columns) + _DAMPING / 10 * jnp.eye(columns)


def _cheapest_last(block: Array) -> Array:
    """An order in which the input that the later ones can make up for least comes first."""

    def pick(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        rest, done = state
        at = jnp.argmin(jnp.where(done, jnp.inf, jnp.diagonal(rest)))
        return (rest - jnp.outer(rest[at], rest[at]) / rest[at, at], done.at[at].set(True)), at

    return lax.scan(pick, (block, jnp.zeros(len(block), bool)), length=len(block))[1][::-1]


def _factored(damped: Array, order: Array) -> Array:
    """The upper triangle `U` for which the reordered moments are `U U.T`."""
    backwards = order[::-1]
    return jnp.linalg.cholesky(damped[backwards][:, backwards])[::-1, ::-1]


def _moments(damped: Array, span: int) -> _Moments:
    count = len(damped) // span
    spans = jnp.argsort(-jnp.diagonal(damped).reshape(count, span).sum(axis=1))
    inputs = jnp.broadcast_to(jnp.arange(span), (count, span))
    upper = _factored(damped, (spans[:, None] * span + inputs).reshape(-1))
    blocks = jnp.einsum("aiaj->aij", upper.reshape(count, span, count, span))
    inputs = lax.map(_cheapest_last, _dot(blocks, blocks.mT))
    order = (spans[:, None] * span + inputs).reshape(-1)
    upper = _factored(damped, order)
    pivots = jnp.diagonal(upper)
    return _Moments(spans, inputs, jnp.tril((upper / pivots).T, -1), pivots**2)


class _Rounder(NamedTuple):
    scheme: Format
    held: Mapping[str, Array]

    def rounded(self, targets: Array, *factors: Array) -> tuple[Array, Array]:
        scheme, book = self.scheme, self.held.get("codebook")
        codes = scheme.nearest_codes(targets, factors, book, None)
        return codes, scheme.apply_factors(
            scheme.levels(book, codes << (32 - scheme.bits)), *factors
        )

    def one_by_one(
        self, sides: Mapping[str, Array], inputs: Array, w: Array, pull: Array, carry: Array
    ) -> tuple[Array, Array]:
        """A span's codes and errors. The targets are `w + pull + carry @ errors`."""
        factors, groups = (
            xla.factors(self.scheme, sides, len(inputs)),
            inputs // self.scheme.group_size,
        )
        run = 16  # Within a run errors are carried singly, and between runs by one product.

        def whole_run(errors: Array, start: Array) -> tuple[Array, Array]:
            cut = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=run)
            rows = cut(carry)

            def one(pending: Array, step: Any) -> tuple[Array, tuple[Array, Array]]:
                at, group, old, shares = step
                codes, values = self.rounded(pending[at], *(factor[group] for factor in factors))
                return pending + shares[:, None] * (old - values), (codes, old - values)

            steps = (jnp.arange(run), cut(groups), cut(w), cut(rows, axis=1).T)
            codes, run_errors = lax.scan(one, cut(w) + cut(pull) + _dot(rows, errors), steps)[1]
            return lax.dynamic_update_slice_in_dim(errors, run_errors, start, 0), codes

        errors, codes = lax.scan(whole_run, jnp.zeros_like(w), jnp.arange(0, len(inputs), run))
        return codes.reshape(w.shape), errors


def _rounded(rounder: _Rounder, w: Array, moments: _Moments) -> tuple[Array, dict[str, Array]]:
    """The codes and sides of each span."""
    span = rounder.scheme.superblock_size

    def one_span(errors: Array, step: tuple[Array, Array]) -> tuple[Array, Any]:
        start, inputs = step
        cut = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=span)
        span_weights, carry = cut(w), cut(cut(moments.carry), axis=1)
        pull, places = _dot(cut(moments.carry), errors), jnp.argsort(inputs)
        # Where the span's values would rest, were they free: its sides are fitted to those.
        free = span_weights + lax.linalg.triangular_solve(
            carry, pull, left_side=True, lower=True, unit_diagonal=True
        )
        fitted = rounder.scheme.fit_scales(free[places].T, rounder.held, cut(moments.costs)[places])
        sides = {name: side.T for name, side in fitted.items()}
        codes, new = rounder.one_by_one(sides, inputs, span_weights, pull, carry)
        return lax.dynamic_update_slice_in_dim(errors, new, start, 0), (codes, sides)

    return lax.scan(one_span, jnp.zeros_like(w), (jnp.arange(0, len(w), span), moments.inputs))[1]


def improve(
    plain: Mapping[str, Array], w: Array, hessian: Array, scheme: Format, view: View, budget: int
) -> dict[str, Array]:
    """The leaves of plain rounding, with each row replaced where feedback has the lower loss."""
    rows, columns = scheme.padded(view)
    hessian = scale_search.divide(hessian, jnp.diagonal(hessian).mean())
    moments = _moments(_damped(hessian, scheme, columns), scheme.superblock_size)
    order = (moments.spans[:, None] * scheme.superblock_size + moments.inputs).reshape(-1)
    measure = _in_basis(hessian + 1e-6 * jnp.eye(len(hessian)), scheme, columns)
    book = {name: leaf for name, leaf in plain.items() if name == "codebook"}
    whole_rows = [
        name for name, side in scheme.scale_specs.items() if not side.values_per_superblock
    ]

    def piece(start: Array, count: int) -> dict[str, Array]:
        cut = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=count)
        old = {name: cut(leaf, axis=1) for name, leaf in plain.items() if name not in book}
        rotated = xla.to_basis(cut(w, axis=1).T if view.inputs_first else cut(w), scheme, columns).T
        rounder = _Rounder(scheme, {**book, **{name: old[name].T for name in whole_rows}})
        codes, sides = _rounded(rounder, rotated[order], moments)
        new = {
            name: side[jnp.argsort(moments.spans)].reshape(-1, count)
            for name, side in sides.items()
        }
        new |= {name: old[name] for name in whole_rows}
        new["codes"] = packing.pack(codes.reshape(columns, count)[jnp.argsort(order)], scheme.bits)

        def loss(leaves: Mapping[str, Array]) -> Array:
            q = scheme.from_leaves(
                {**leaves, **book}, View((count, columns), (1,)), jnp.float32, "cpu"
            )
            misses = scale_search.divide(rotated - xla.values(q), jnp.abs(rotated).max(axis=0))
            return (misses * _dot(measure, misses)).sum(axis=0)

        better = loss(new) < loss(old)
        return {name: jnp.where(better, new[name], old[name]) for name in old}

    count = xla.rows_at_once(scheme.superblock_size, budget, 8)
    count = -(-view.outputs // -(-view.outputs // count))  # Even pieces overlap least.
    return {**nearest.by_rows(piece, view.outputs, count, rows), **book}
