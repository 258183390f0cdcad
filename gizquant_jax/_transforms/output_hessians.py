"""How much a model minds an error in each output of a matrix, with one block in memory at a time.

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
"""A matrix with more, such as a head, would have a hessian of over a gigabyte, and gets none."""

Cotangents = list[Array]
"""Those of the floating-point leaves of one batch."""


class GradientStatistics(NamedTuple):
    output_hessians: dict[str, Array]
    """`[outputs, outputs]` for each matrix."""
    token_weights: Sequence[Array | None]
    """For each batch, how much each token's error counts: the norm of its gradient.

    The square would be exact, but one draw of the loss tells that too unevenly.
    """


class Shelf(Protocol):
    """Keeps a list of batches for each block, as a dict does."""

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

    A pass forward puts each block's inputs into `kept`, which may be on disk. A pass backward
    replaces them with the cotangents of the same shape.
    """

    def __init__(
        self,
        block_at: Callable[[int], Block],
        count: int,
        batches: Sequence[Any],
        metric: Metric,
        kept: Shelf,
    ) -> None:
        self.block_at = block_at
        self.count = count
        self.metric = metric
        self.kept = kept
        kept[0] = batches

    def run(self, progress: Callable[[range, str], Iterable[int]]) -> None:
        for index in progress(range(self.count - 1), "running"):
            outputs = advance(self.block_at(index), self.kept[index])
            self.kept[index + 1] = jax.device_get(outputs)
        for index in progress(range(self.count - 1, 0, -1), "taking gradients"):
            block, inputs = self.block_at(index), self.kept[index]
            pairs = zip(inputs, self._cotangents(index, block, inputs), strict=True)
            self.kept[index] = jax.device_get([_pulled_back(block, *pair) for pair in pairs])

    def _cotangents(self, index: int, block: Block, inputs: Sequence[Any]) -> Any:
        if index + 1 < self.count:
            return self.kept[index + 1]
        # Logits are large, so those of each batch are made when they are needed.
        return (
            _loss_gradient(advance(block, [x])[0], jax.random.key(number), self.metric)
            for number, x in enumerate(inputs)
        )

    def statistics(
        self, index: int, block: Block, names: tuple[str, ...], inputs: Sequence[Any]
    ) -> GradientStatistics:
        """For some tapped matrices of a block that share their inputs, given its float inputs."""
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
    """The outer products of the gradients, and each token's norm of them all."""
    _, taps = run_tapped(block, x)
    nudges = {name: jnp.zeros_like(taps[name].result) for name in names}
    _, pull_back = jax.vjp(lambda nudges: _floats(run_tapped(block, x, nudges)[0]), nudges)
    [gradients] = pull_back(cotangents)
    rows = {name: taps[name].product.result_rows(gradients[name]) for name in names}
    squares = sum(jnp.square(each.astype(jnp.float32)).sum(axis=1) for each in rows.values())
    return {name: OuterProducts.of(rows[name]) for name in names}, jnp.sqrt(squares)
