"""Choosing each weight's format so that a size is kept and the output changes least.

A rounding error `E` changes the output by about `(g . E)^2 / 2`, where `g` is the gradient along a
random direction of the output. Rows are rounded apart, so each row gives a sample of its own, and
one backward pass measures every weight.
"""

import functools
import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gizquant_jax import _trees
from gizquant_jax._core import display
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.registry import FormatLike, parse_format
from gizquant_jax._ops import api as ops
from gizquant_jax._transforms.linears import Linear, find_linears
from gizquant_jax.errors import GizquantError, error_context

CODEBOOKS = tuple(f"q{bits}" for bits in range(2, 9))
Metric = Literal["kl", "mse"]


class Option(NamedTuple):
    scheme: Format
    nbytes: int
    error: float
    """Relative to the error of the weight's probe."""


@functools.cache
def _gaussian_error(scheme: Format) -> float:
    w = np.random.default_rng(0).standard_normal((32, 1024), np.float32)
    return float(np.mean((ops.decode(ops.encode(w, scheme)) - w) ** 2))


def probe_of(schemes: Iterable[Format]) -> Format:
    """The format at which a weight's effect is measured."""
    return min(schemes, key=lambda scheme: abs(scheme.bits - 4))


def options_for(schemes: Sequence[Format], view: View, stack: tuple[int, ...]) -> list[Option]:
    unit = _gaussian_error(probe_of(schemes))
    return [
        Option(
            scheme, scheme.abstract(view, np.float32, stack).nbytes, _gaussian_error(scheme) / unit
        )
        for scheme in schemes
    ]


def random_loss(outputs: Array, key: Array, metric: Metric) -> Array:
    """A number whose gradient, squared, is on average the metric's curvature."""
    outputs = outputs.astype(jnp.float32)
    if metric == "mse":
        return (outputs * jax.random.rademacher(key, outputs.shape, jnp.float32)).sum()
    labels = jax.random.categorical(key, lax.stop_gradient(outputs))
    return jnp.take_along_axis(jax.nn.log_softmax(outputs), labels[..., None], -1).sum()


@functools.partial(jax.jit, static_argnums=2)
def effect(gradient: Array, error: Array, input_axes: tuple[int, ...]) -> Array:
    return jnp.square((gradient * error).sum(axis=input_axes, dtype=jnp.float32)).sum() / 2


def check_fits(options: Mapping[str, Sequence[Option]], nbytes: int, weights: int) -> None:
    least = sum(min(option.nbytes for option in choices) for choices in options.values())
    if least > nbytes:
        raise GizquantError(
            f"the budget is {display.size(least - nbytes)} short of the narrowest formats, "
            f"which take {8 * least / weights:.3f} bits a weight; raise it, or let more tensors "
            "be packed"
        )


def allocate(
    options: Mapping[str, Sequence[Option]], effects: Mapping[str, float], nbytes: int
) -> dict[str, Format]:
    """Start narrow, and keep widening the weight that gains most for each byte and still fits."""
    chosen = {
        name: min(choices, key=lambda o: (o.nbytes, o.error)) for name, choices in options.items()
    }
    spare = nbytes - sum(option.nbytes for option in chosen.values())

    def moves(name: str) -> Iterable[tuple[float, str, int, int]]:
        now = chosen[name]
        for place, wider in enumerate(options[name]):
            if wider.nbytes > now.nbytes and wider.error < now.error:
                gain = effects[name] * (now.error - wider.error) / (wider.nbytes - now.nbytes)
                yield -gain, name, place, now.nbytes

    queue = sorted(move for name in options for move in moves(name))
    while queue:
        _, name, place, start = heapq.heappop(queue)
        if start == chosen[name].nbytes and options[name][place].nbytes - start <= spare:
            chosen[name] = options[name][place]
            spare -= chosen[name].nbytes - start
            for move in moves(name):
                heapq.heappush(queue, move)
    return {name: option.scheme for name, option in chosen.items()}


def choose_formats(
    apply: Callable[..., Any],
    params: Any,
    batches: Iterable[Any],
    linears: Mapping[str, Linear] | None = None,
    *,
    bits: float | None = None,
    nbytes: int | None = None,
    formats: Sequence[FormatLike] = CODEBOOKS,
    metric: Metric = "kl",
) -> dict[str, Format]:
    """A format for each of the `linears`, which together take at most `bits` a weight or `nbytes`.

    `apply(params, batch)` returns logits for the metric "kl", or any array for "mse". `linears` are
    by default all that it multiplies by; add `Linear((1,))` for a table of embeddings.

        qparams = quantize(params, choose_formats(apply, params, batches, bits=3.5), linears)
    """
    if (bits is None) == (nbytes is None) or metric not in ("kl", "mse"):
        raise GizquantError('give either `bits` or `nbytes`, and the metric "kl" or "mse"')
    if _trees.is_tensor(batches) or not (batches := list(batches)):
        raise GizquantError("`batches` is a list of one or more batches, such as `[x]`")
    linears = find_linears(apply, params, batches[0]) if linears is None else linears
    leaves, structure = _trees.flatten(params)
    if not linears or not all(_trees.is_matrix(leaves.get(name)) for name in linears):
        raise GizquantError("`linears` must name one or more dense matrices of `params`")
    weights = {name: leaves[name] for name in linears}
    options = {}
    for name, linear in linears.items():
        view = View.of(weights[name].shape, linear.input_axes, linear.stack_dims)
        schemes = [
            parse_format(format).fallback(view.inputs) or parse_format(format) for format in formats
        ]
        options[name] = options_for(schemes, view, weights[name].shape[: linear.stack_dims])
    count = sum(weight.size for weight in weights.values())
    nbytes = int(bits * count / 8) if nbytes is None else nbytes  # type: ignore[operator]
    check_fits(options, nbytes, count)
    probes = {}
    for name, linear in linears.items():
        with error_context(repr(name)):
            probe = probe_of(option.scheme for option in options[name])
            probes[name] = linear.encode(weights[name], probe)

    @jax.jit
    def measure(arrays: Any, probes: Any, batch: Any, key: Array) -> dict[str, Array]:
        def loss(moved: Any) -> Array:
            perturbed = structure.unflatten({**leaves, **arrays, **moved}.values())
            return random_loss(apply(perturbed, batch), key, metric)

        gradients = jax.grad(loss)({name: arrays[name] for name in probes})
        return {
            name: effect(gradients[name], ops.decode(q, jnp.float32) - arrays[name], q.input_axes)
            for name, q in probes.items()
        }

    arrays = {name: leaf for name, leaf in leaves.items() if _trees.is_tensor(leaf)}
    samples = [measure(arrays, probes, batch, jax.random.key(n)) for n, batch in enumerate(batches)]
    effects = {name: sum(float(sample[name]) for sample in samples) for name in linears}
    return allocate(options, checked_effects(effects), nbytes)


def checked_effects(effects: dict[str, float]) -> dict[str, float]:
    if wild := [name for name, effect in effects.items() if not np.isfinite(effect)]:
        raise GizquantError(f"the gradient of {wild[0]!r} is not finite; check the model's weights")
    return effects
