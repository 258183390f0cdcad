"""How errors in a matrix's outputs change the loss, measured with one block in memory at a time.

The *output hessian* is the mean of `g g.T`, where `g` is the gradient of `random_loss` by those
outputs in the float model. With the inputs' hessian it approximates the model's own, as in YAQA.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from gizquant_jax._encoding.hessian import OuterProducts
from gizquant_jax._transforms.sensitivity import Metric, random_loss
from gizquant_jax._transforms.taps import Block, advance, run_tapped
from gizquant_jax._trees import sum_over
from gizquant_jax.errors import GizquantError

MOST_OUTPUTS = 1 << 14
"""A matrix with more outputs, such as a head, gets no output hessian: it would exceed 1 GB."""

Cotangents = list[Array]
"""The cotangents of one batch's floating-point leaves."""


class GradientStatistics(NamedTuple):
    output_hessians: dict[str, Array]
    """`[outputs, outputs]` for each matrix."""
    token_weights: Sequence[Array | None]
    """For each batch, how much each token's error counts: the norm of its gradient.

    Theory asks for the squared norm, but with one sampled label that is too noisy.
    """


class ActivationStore(Protocol):
    """Holds the batches of each block by its index. A dict will do, or files on disk."""

    def __setitem__(self, index: int, batches: Sequence[Any], /) -> None: ...

    def __getitem__(self, index: int, /) -> Sequence[Any]: ...


def _floats(tree: Any) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]


@jax.jit(static_argnums=2)
def _loss_gradient(output: Any, key: Array, metric: Metric) -> Cotangents:
    if not isinstance(output, Array) or not _floats(output):
        raise GizquantError("for a metric, the last block must return one float array")
    return [jax.grad(random_loss)(output, key, metric)]


@jax.jit
def _pulled_back(block: Block, x: Any, cotangents: Cotangents) -> Cotangents:
    _, pull_back = jax.vjp(lambda x: _floats(run_tapped(block, x)[0]), x)
    return _floats(pull_back(cotangents))


class Backpropagation:
    """The cotangents of each block's output.

    The forward pass puts each block's inputs into `store`, which may be on disk. The backward pass
    replaces them with the cotangents of the same shape.
    """

    def __init__(
        self,
        block_at: Callable[[int], Block],
        count: int,
        batches: Sequence[Any],
        metric: Metric,
        store: ActivationStore,
    ) -> None:
        self.block_at = block_at
        self.count = count
        self.metric = metric
        self.store = store
        store[0] = batches

    def run(self, progress: Callable[[range, str], Iterable[int]]) -> None:
        for index in progress(range(self.count - 1), "running"):
            outputs = advance(self.block_at(index), self.store[index])
            self.store[index + 1] = jax.device_get(outputs)
        for index in progress(range(self.count - 1, 0, -1), "taking gradients"):
            block, inputs = self.block_at(index), self.store[index]
            pairs = zip(inputs, self._cotangents(index, block, inputs), strict=True)
            self.store[index] = jax.device_get([_pulled_back(block, *pair) for pair in pairs])

    def _cotangents(self, index: int, block: Block, inputs: Sequence[Any]) -> Any:
        if index + 1 < self.count:
            return self.store[index + 1]
        # Logits are large, so those of each batch are made when they are needed.
        return (
            _loss_gradient(advance(block, [x])[0], jax.random.key(number), self.metric)
            for number, x in enumerate(inputs)
        )

    def statistics(
        self, index: int, block: Block, names: tuple[str, ...], inputs: Sequence[Any]
    ) -> GradientStatistics:
        """The statistics of tapped matrices that share an input. `inputs` are the float model's."""
        token_weights = []

        def sums_of(x: Any, cotangents: Cotangents) -> dict[str, OuterProducts]:
            sums, norms = _gradient_sums(names, block, x, cotangents)
            token_weights.append(norms)
            return sums

        sums = sum_over(map(sums_of, inputs, self._cotangents(index, block, inputs)))
        return GradientStatistics({name: sums[name].mean() for name in names}, token_weights)


@jax.jit(static_argnums=0)
def _gradient_sums(
    names: tuple[str, ...], block: Block, x: Any, cotangents: Cotangents
) -> tuple[dict[str, OuterProducts], Array]:
    """The outer products of each matrix's output gradients, and each token's gradient norm."""
    _, taps = run_tapped(block, x)
    perturbations = {name: jnp.zeros_like(taps[name].result) for name in names}
    _, pull_back = jax.vjp(
        lambda perturbations: _floats(run_tapped(block, x, perturbations)[0]), perturbations
    )
    [gradients] = pull_back(cotangents)
    rows = {name: taps[name].product.result_rows(gradients[name]) for name in names}
    squares = sum(jnp.square(each.astype(jnp.float32)).sum(axis=1) for each in rows.values())
    return {name: OuterProducts.of(rows[name]) for name in names}, jnp.sqrt(squares)
