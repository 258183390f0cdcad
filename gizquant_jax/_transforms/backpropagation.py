"""How much a model's output changes with an error in a weight, with one block in memory at a time.

One backward pass takes the gradient of `_random_loss` through the float model. It gives two things:

- A matrix's *output hessian* is the mean of `g g.T`, where `g` is the gradient by its outputs. With
  the hessian of its inputs, that approximates the model's own hessian, as in YAQA.
- A weight's *sensitivity* is how much its rounding error `E` changes the output: `(G . E)^2 / 2`,
  where `G` is the gradient by that weight. Rows are rounded independently, so each row gives a
  sample of its own.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax import _trees
from gizquant_jax._encoding.hessian import OuterProducts
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._ops import api as ops
from gizquant_jax._transforms.batches import joined
from gizquant_jax._transforms.taps import Block, Passage, advance, run_tapped
from gizquant_jax._trees import sum_over
from gizquant_jax.errors import GizquantError

Metric = Literal["kl", "mse"]

MOST_OUTPUTS = 1 << 14
"""A matrix with more outputs, such as a head, gets no output hessian: it would exceed 1 GB."""

Cotangents = list[Array]
"""The cotangents of one batch's floating-point leaves."""


class GradientStatistics(NamedTuple):
    output_hessians: dict[str, Array]
    """`[outputs, outputs]` for each matrix."""
    squared_norms: Sequence[Mapping[str, Array]]
    """For each batch and matrix, the squared norm of each token's gradient."""

    def token_weights(self, names: Sequence[str]) -> list[Array]:
        """For each batch, how much each token's error counts in matrices that share an input.

        Theory asks for the gradient's squared norm, but with one sampled label that is too noisy.
        """
        return [jnp.sqrt(sum(batch[name] for name in names)) for batch in self.squared_norms]


class ActivationStore(Protocol):
    """Holds the batches of each block by its index. A dict will do, or files on disk."""

    def __setitem__(self, index: int, batches: Sequence[Any], /) -> None: ...

    def __getitem__(self, index: int, /) -> Sequence[Any]: ...


def _floats(tree: Any) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]


def _sampled_labels(logits: Array, key: Array) -> Array:
    """A group of labels is drawn, and then one of its members. That takes few random numbers."""
    size = math.isqrt(logits.shape[-1])
    padding = [(0, 0)] * (logits.ndim - 1) + [(0, -logits.shape[-1] % size)]
    groups = jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(
        *logits.shape[:-1], -1, size
    )
    group_key, member_key = jax.random.split(key)
    group = jax.random.categorical(group_key, jax.nn.logsumexp(groups, axis=-1))
    members = jnp.take_along_axis(groups, group[..., None, None], axis=-2)[..., 0, :]
    return group * size + jax.random.categorical(member_key, members)


def _random_loss(outputs: Array, key: Array, metric: Metric) -> Array:
    """A scalar whose gradient's outer product is on average the metric's curvature.

    For "kl" it is the log-likelihood of labels sampled from the logits, which gives the Fisher
    information. For "mse" it is a sum with random signs, as in Hutchinson's estimator.
    """
    outputs = outputs.astype(jnp.float32)
    if metric == "mse":
        return (outputs * jax.random.rademacher(key, outputs.shape, jnp.float32)).sum()
    labels = _sampled_labels(lax.stop_gradient(outputs), key)
    return jnp.take_along_axis(jax.nn.log_softmax(outputs), labels[..., None], axis=-1).sum()


@jax.jit(static_argnums=2)
def _loss_gradient(output: Any, key: Array, metric: Metric) -> Cotangents:
    if not isinstance(output, Array) or not _floats(output):
        raise GizquantError("for a metric, the model must return one float array")
    return [jax.grad(_random_loss)(output, key, metric)]


@jax.jit
def _pulled_back(block: Block, x: Any, cotangents: Cotangents) -> Cotangents:
    _, pull_back = jax.vjp(lambda x: _floats(run_tapped(block, x)[0]), x)
    return _floats(pull_back(cotangents))


class Backpropagation:
    """The cotangents of each block's output.

    The forward pass puts each block's inputs into `activations`, which may be on disk. The
    backward pass replaces them with the cotangents of the same shape.
    """

    def __init__(
        self,
        block_at: Callable[[int], Block],
        count: int,
        metric: Metric,
        activations: ActivationStore,
        keys: Array | None = None,
    ) -> None:
        """`keys` draw each batch's random loss. By default, a batch's number is its seed."""
        self.block_at = block_at
        self.count = count
        self.metric = metric
        self.activations = activations
        self.keys = keys

    def run(self, batches: Sequence[Any], progress: Callable[[range, str], Iterable[int]]) -> None:
        self.activations[0] = batches
        for index in progress(range(self.count - 1), "running"):
            outputs = advance(self.block_at(index), self.activations[index])
            self.activations[index + 1] = jax.device_get(outputs)
        for index in progress(range(self.count - 1, 0, -1), "taking gradients"):
            block, inputs = self.block_at(index), self.activations[index]
            pairs = zip(inputs, self._cotangents(index, block, inputs), strict=True)
            self.activations[index] = jax.device_get([_pulled_back(block, *pair) for pair in pairs])

    def _cotangents(self, index: int, block: Block, inputs: Sequence[Any]) -> Any:
        if index + 1 < self.count:
            return self.activations[index + 1]
        # Logits are large, so those of each batch are made when they are needed.
        return (
            _loss_gradient(advance(block, [x])[0], self._key(number), self.metric)
            for number, x in enumerate(inputs)
        )

    def _key(self, number: int) -> Array:
        return jax.random.key(number) if self.keys is None else self.keys[number]

    def sensitivities(
        self, index: int, block: Block, probes: Mapping[str, Quantized], inputs: Sequence[Any]
    ) -> dict[str, float]:
        """Summed over the block's inputs, for the weights that `probes` has as they are rounded."""
        pairs = zip(inputs, self._cotangents(index, block, inputs), strict=True)
        samples = [_sensitivities(block, probes, *pair) for pair in pairs]
        return {name: sum(float(sample[name]) for sample in samples) for name in probes}

    def statistics(
        self, index: int, block: Block, names: tuple[str, ...], passages: Sequence[Passage]
    ) -> GradientStatistics:
        """The statistics of some tapped matrices, given the float model's `passages`."""
        norms = []

        def rows_of(passage: Passage, cotangents: Cotangents) -> dict[str, Array]:
            rows, squared_norms = _gradient_rows(names, block, passage, cotangents)
            norms.append(squared_norms)
            return rows

        cotangents = self._cotangents(index, block, [passage.x for passage in passages])
        sums = sum_over(map(_outer_products, joined(map(rows_of, passages, cotangents))))
        return GradientStatistics({name: sums[name].mean() for name in sums}, norms)


@jax.jit
def _sensitivities(
    block: Block, probes: Mapping[str, Quantized], x: Any, cotangents: Cotangents
) -> dict[str, Array]:
    leaves, _ = _trees.flatten(block.params)
    weights = {name: leaves[name] for name in probes}
    _, pull_back = jax.vjp(lambda w: _floats(block.apply(block.with_weights(w).params, x)), weights)
    [gradients] = pull_back(cotangents)
    sensitivities = {}
    for name, probe in probes.items():
        error = ops.decode(probe, jnp.float32) - weights[name]
        change_by_row = (gradients[name] * error).sum(axis=probe.input_axes, dtype=jnp.float32)
        sensitivities[name] = jnp.square(change_by_row).sum() / 2
    return sensitivities


@jax.jit(static_argnums=0)
def _gradient_rows(
    names: tuple[str, ...], block: Block, passage: Passage, cotangents: Cotangents
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The gradients by each matrix's outputs, `[tokens, outputs]`, and their squared norms."""
    _, taps = passage.run(block)
    perturbations = {name: jnp.zeros_like(taps[name].result) for name in names}
    _, pull_back = jax.vjp(lambda added: _floats(passage.run(block, added)[0]), perturbations)
    [gradients] = pull_back(cotangents)
    rows = {name: taps[name].product.result_rows(gradients[name]) for name in names}
    return rows, {name: jnp.square(rows[name].astype(jnp.float32)).sum(axis=1) for name in names}


@jax.jit
def _outer_products(rows: dict[str, Array]) -> dict[str, OuterProducts]:
    return {name: OuterProducts.of(each) for name, each in rows.items()}
