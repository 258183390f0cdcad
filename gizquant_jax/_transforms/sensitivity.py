"""How much rounding a weight changes a model's output. Budgets choose formats by this.

A rounding error `E` changes the output by about `(g . E)^2 / 2`, where `g` is the gradient along a
random direction of the output. That is the weight's *sensitivity*. Rows are rounded independently,
so each row gives a sample of its own, and one backward pass measures every weight.

It is measured in one format, the *probe*, and scaled to the others by their errors on normal data.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax._formats.base import Format
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._ops import api as ops

Metric = Literal["kl", "mse"]


def probe_format(schemes: Iterable[Format]) -> Format:
    """The candidate format that is nearest to 4 bits."""
    return min(schemes, key=lambda scheme: abs(scheme.bits - 4))


def rounding_error(probe: Quantized, weight: Array) -> Array:
    return ops.decode(probe, jnp.float32) - weight


def random_loss(outputs: Array, key: Array, metric: Metric) -> Array:
    """A scalar whose gradient's outer product is on average the metric's curvature.

    For "kl" it is the log-likelihood of labels sampled from the logits, which gives the Fisher
    information. For "mse" it is a sum with random signs, as in Hutchinson's estimator.
    """
    outputs = outputs.astype(jnp.float32)
    if metric == "mse":
        return (outputs * jax.random.rademacher(key, outputs.shape, jnp.float32)).sum()
    labels = jax.random.categorical(key, lax.stop_gradient(outputs))
    return jnp.take_along_axis(jax.nn.log_softmax(outputs), labels[..., None], axis=-1).sum()


def backpropagate(
    function: Callable[[Any, Any], Array],
    weights: Mapping[str, Array],
    x: Array | None,
    errors: Mapping[str, Array],
    input_axes: Mapping[str, tuple[int, ...]],
    cotangent: Array | None = None,
) -> tuple[dict[str, Array], Array]:
    """One backward pass through `function(weights, x)`, which is a model or a part of one.

    Args:
        function: The part that ends in `random_loss`, or an earlier one.
        weights: Its weights by name.
        x: Its input, or None if no earlier part needs a cotangent.
        errors: The `rounding_error` of each weight to measure.
        input_axes: Those weights' input axes.
        cotangent: The cotangent of the function's result, or None if that result is the loss.

    Returns:
        The sensitivity of each weight in `errors`, and the cotangent of `x`.
    """
    result, pullback = jax.vjp(function, weights, x)
    gradients, x_cotangent = pullback(jnp.ones_like(result) if cotangent is None else cotangent)
    sensitivities = {}
    for name, error in errors.items():
        change_by_row = (gradients[name] * error).sum(axis=input_axes[name], dtype=jnp.float32)
        sensitivities[name] = jnp.square(change_by_row).sum() / 2
    return sensitivities, x_cotangent
