"""Calling a model of transformers with some of its parameters, and some of its modules replaced."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from gizquant_jax.errors import GizquantError
from gizquant_jax.models import _lora
from gizquant_jax.torch._binding import bound
from gizquant_jax.torch._environment import dtype_of, is_in_jax, running, to_jax, to_torch
from gizquant_jax.torch._weights import Weights


class Finished(Exception):
    """It ends the model's `forward` early, and carries a result out of it."""


@contextlib.contextmanager
def _attending_by(module: Any, implementation: str) -> Iterator[None]:
    configs = {id(m.config): m.config for m in module.modules() if hasattr(m, "config")}.values()
    try:
        for config in configs:
            config._attn_implementation = implementation
        yield
    finally:
        for config in configs:
            config._attn_implementation = "eager"


def _adapted(module: Any, down: Array, up: Array) -> Callable[..., Any]:
    """As PEFT wraps a layer."""
    forward = module.forward

    def adapted(x: Any, *args: Any, **kwargs: Any) -> Any:
        y = forward(x, *args, **kwargs)
        if isinstance(module, torch.nn.Embedding):
            update = to_torch(_lora.of_tokens(down, up, to_jax(x)))
            return y + update * getattr(module, "embed_scale", 1)
        return y + to_torch(_lora.of_inputs(down, up, to_jax(x)))

    return adapted


@contextlib.contextmanager
def calling(weights: Weights, params: Mapping[str, Array], attention: str) -> Iterator[None]:
    """Within it the model computes in JAX, with these parameters and the adapters among them."""
    module = weights.module
    with running(type(module).__name__):
        tensors = weights.tensors(params)
        tensors |= {
            alias: to_torch(params[alias].astype(jnp.float32))
            for alias in weights.ties
            if alias in params
        }
        with bound(module, tensors), _attending_by(module, attention):
            for path, factors in _lora.factors_in(params).items():
                layer = module.get_submodule(path)
                layer.forward = _adapted(layer, *factors)
            yield


def logits_of(module: Any, tokens: Array, inputs: Mapping[str, Any]) -> Array:
    return to_jax(module(input_ids=to_torch(tokens), **{"use_cache": False, **inputs}).logits)


def _arrays_held_by(root: Any) -> list[Array]:
    """A rotary embedding's are left out, since those follow from the positions."""
    modules = (module for module in root.modules() if not hasattr(module, "rope_type"))
    values = (value for module in modules for value in (vars(module) | module._buffers).values())
    return [value.jax() for value in values if is_in_jax(value)]


def run(
    weights: Weights,
    params: Mapping[str, Array],
    tokens: Array,
    replace: Callable[[], None],
    skipped: str | None = None,
    attention: str = "eager",
    inputs: Mapping[str, Any] | None = None,
) -> Array:
    """The logits, or what ends the call early, once `replace` has given modules other `forward`s.

    Tensors that the `params` do not make are NaN, but for those within the path `skipped`. Only
    dead code reads them. If that were ever wrong, the logits would show it.
    """
    module, inputs = weights.module, inputs or {}
    with calling(weights, params, attention):
        stand_ins = {
            name: to_torch(jnp.full(slot.shape, jnp.nan).astype(dtype_of(slot)))
            for name, slot in module.state_dict(keep_vars=True).items()
            if not is_in_jax(slot) and not name.startswith(f"{skipped}.")
        }
        with bound(module, stand_ins):
            replace()
            held = _arrays_held_by(module)
            try:
                result = logits_of(module, tokens, inputs)
            except Finished as finished:
                [result] = finished.args
            is_unchanged = list(map(id, _arrays_held_by(module))) == list(map(id, held))
        if inputs.get("use_cache") and not is_unchanged:
            raise GizquantError("its layers keep their state outside the cache")
    return result
