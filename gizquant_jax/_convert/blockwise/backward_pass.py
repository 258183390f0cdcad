"""The sensitivities of a decoder's weights, with one block in memory at a time.

A forward pass keeps the residual stream at the start of each block. The backward pass then carries
a cotangent for each window from the head down to the embeddings.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from gizquant_jax._convert import recode
from gizquant_jax._convert.blockwise.calibrate import head_hessian
from gizquant_jax._convert.blockwise.disk_model import DiskModel, block_input_axes
from gizquant_jax._encoding.hessian import OuterProducts
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._transforms import sensitivity, shrinkage
from gizquant_jax._transforms.batches import Repeats
from gizquant_jax._transforms.calibrate import calibrate_named
from gizquant_jax._transforms.linears import inputs_seen
from gizquant_jax.models import _decoder
from gizquant_jax.models._config import Config, Params
from gizquant_jax.models._tensor_names import is_stack

_UNCORRECTED_SHARE = 0.65
"""Later layers correct part of the error of a sublayer's `reads`. On gpt2, this share remains."""

_ByPart = Mapping[str, Array]
_StepResult = tuple[dict[str, Array], Array]
"""The sensitivity of each part, and the cotangent of the step's input."""


@jax.jit(static_argnums=0)
def _head_step(
    config: Config, params: Params, errors: _ByPart, x: Array, key: Array
) -> _StepResult:
    def loss(params: Params, x: Array) -> Array:
        return sensitivity.random_loss(_decoder.head(config, params, x), key, "kl")

    return sensitivity.backpropagate(loss, params, x, errors, dict.fromkeys(errors, (1,)))


@jax.jit(static_argnums=0)
def _block_step(
    config: Config, params: Params, errors: _ByPart, x: Array, cotangent: Array
) -> _StepResult:
    block = functools.partial(_decoder.block, config)
    input_axes = {part: block_input_axes(config, part) for part in errors}
    return sensitivity.backpropagate(block, params, x, errors, input_axes, cotangent)


@jax.jit(static_argnums=0)
def _embedding_step(
    config: Config, params: Params, errors: _ByPart, tokens: Array, cotangent: Array
) -> _StepResult:
    def embed(params: Params, _: None) -> Array:
        return _decoder.embed(config, params, tokens)

    input_axes = dict.fromkeys(errors, (1,))
    return sensitivity.backpropagate(embed, params, None, errors, input_axes, cotangent)


@jax.jit(static_argnums=0)
def _block_sums(config: Config, params: Params, residual_stream: Array) -> dict[str, OuterProducts]:
    inputs = inputs_seen(functools.partial(_decoder.block, config), params, residual_stream)
    return {part: OuterProducts.of(rows) for part, rows in inputs.items()}


def _block_hessians(
    config: Config, params: Params, residual_stream: Array, repeats: Repeats
) -> dict[str, Any]:
    """The hessians of a block's matrices, damped as calibration will damp them."""
    hessians: dict[str, Any] = {
        part: shrinkage.shrunk(sums.mean(), sums.tokens * repeats.distinct_share)
        for part, sums in _block_sums(config, params, residual_stream).items()
    }
    if config.experts:
        block, windows = functools.partial(_decoder.block, config), list(residual_stream[:, None])
        experts = calibrate_named(block, params, windows, list(filter(is_stack, params)))
        for part, linear in experts.items():
            hessians[part] = repeats.discounted(linear).statistics["hessian"]
    return hessians


@jax.jit(static_argnums=0)
def _advance(config: Config, params: Params, residual_stream: Array) -> Array:
    """The residual stream after a block. One window at a time spares memory."""
    return lax.map(lambda window: _decoder.block(config, params, window[None])[0], residual_stream)


def _residual_streams(model: DiskModel, tokens: np.ndarray) -> list[Array]:
    """The input of each block, and then of the head."""
    streams = [model.embedded(tokens)]
    for layer in model.progress.over(range(model.config.layers), "running"):
        streams.append(_advance(model.config, model.params(layer), streams[-1]))
    return streams


class _BackwardPass:
    """Adds up the sensitivities from the head down. Layer None is embeddings and head."""

    def __init__(
        self, model: DiskModel, probes: Mapping[str, Quantized], calibrated: bool, windows: int
    ) -> None:
        self.model = model
        self.probes = probes
        self.windows = windows
        self.sensitivities = dict.fromkeys(probes, 0.0)
        sublayers = model.config.family.sublayers if calibrated else ()
        self.corrected_parts = {
            part for sublayer in sublayers for part in sublayer.reads if not is_stack(part)
        }

    def rounding_errors(self, layer: int | None, params: Params, hessians: _ByPart) -> _ByPart:
        errors = {}
        for part, name in self.model.roles.of_block(layer).items():
            if name in self.probes:
                q = recode.pack(name, params[part], self.probes[name], hessian=hessians.get(part))
                errors[part] = sensitivity.rounding_error(q, params[part])
        return errors

    def take_step(
        self,
        step: Callable[..., _StepResult],
        layer: int | None,
        params: Params,
        errors: _ByPart,
        inputs: Array | np.ndarray,
        seeds: Sequence[Array] | Array,
    ) -> list[Array]:
        """The cotangents of the last windows' inputs. A seed is a cotangent, or the head's key."""
        results = [
            step(self.model.config, params, errors, window[None], seed)
            for window, seed in zip(inputs[-self.windows :], seeds, strict=False)
        ]
        names = self.model.roles.of_block(layer)
        for part in errors:
            total = sum(float(by_part[part]) for by_part, _ in results)
            share = _UNCORRECTED_SHARE if part in self.corrected_parts else 1
            self.sensitivities[names[part]] += share * total
        return [cotangent for _, cotangent in results]


def measure_sensitivities(
    model: DiskModel,
    tokens: np.ndarray,
    probes: Mapping[str, Quantized],
    calibrated: bool,
    windows: int,
) -> dict[str, float]:
    """The sensitivity of each tensor to being rounded as its abstract probe says.

    Gradients come from the last `windows` of `tokens`. If the conversion is `calibrated`, hessians
    come from the others, so that error feedback is not judged on what it was fitted to.
    """
    config = model.config
    if not calibrated:
        tokens = tokens[-windows:]
    hessian_windows = max(len(tokens) - windows, 1)
    repeats = Repeats([tokens[:hessian_windows]])
    streams = _residual_streams(model, tokens)
    backward = _BackwardPass(model, probes, calibrated, windows)

    outer_params = model.params(None)
    stream = streams.pop()
    hessians = {}
    if calibrated:
        head_inputs = [stream[:hessian_windows]]
        hessians[model.head_part] = head_hessian(config, outer_params, head_inputs, repeats)
    outer_errors = backward.rounding_errors(None, outer_params, hessians)
    keys = jax.random.split(jax.random.key(0), windows)
    cotangents = backward.take_step(_head_step, None, outer_params, outer_errors, stream, keys)

    for layer in model.progress.over(range(config.layers)[::-1], "measuring"):
        params = model.params(layer)
        stream = streams.pop()
        if calibrated:
            hessians = _block_hessians(config, params, stream[:hessian_windows], repeats)
        errors = backward.rounding_errors(layer, params, hessians)
        cotangents = backward.take_step(_block_step, layer, params, errors, stream, cotangents)
        del errors  # Before the next block's are made.

    backward.take_step(_embedding_step, None, outer_params, outer_errors, tokens, cotangents)
    return backward.sensitivities
