"""Running one stage of a model of transformers: up to its layers, one of them, or after them.

Each stage is a call of the whole `forward`, with the other layers left out. So the model's own code
makes all that a layer takes besides the residual stream, such as masks and rotary angles. What a
stage does not need is dead code, which XLA drops.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from gizquant_jax.errors import GizquantError
from gizquant_jax.models import _lora
from gizquant_jax.torch._binding import bound
from gizquant_jax.torch._environment import dtype_of, is_in_jax, running, to_jax, to_torch
from gizquant_jax.torch._weights import Weights

_STREAM = "hidden_states"


class _Finished(Exception):
    """It carries a stage's result out of the model's `forward`."""


def stream_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Array:
    """The residual stream among a layer's arguments."""
    return to_jax(args[0] if args else kwargs[_STREAM])


def first_of(output: Any) -> Array:
    return to_jax(output if isinstance(output, torch.Tensor) else output[0])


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


def _tensor_attributes(layer: Any) -> dict[tuple[int, str], int]:
    return {
        (id(module), name): id(value.jax())
        for module in layer.modules()
        for name, value in (vars(module) | module._buffers).items()
        if is_in_jax(value)
    }


@dataclasses.dataclass(frozen=True, eq=False)
class Stages:
    weights: Weights
    path: str
    """Of the list of layers."""
    output_lengths: tuple[int | None, ...]
    """The length of the tuple that each layer returns, or None if it returns only the stream."""
    token_shape: tuple[int, ...]
    """Of one token's residual stream. To other code it is flat."""

    @property
    def layers(self) -> Sequence[Any]:
        return self.weights.module.get_submodule(self.path)

    @functools.cached_property
    def keywords(self) -> frozenset[str]:
        """Those that the model's `forward` names."""
        return frozenset(inspect.signature(self.weights.module.forward).parameters)

    @functools.cached_property
    def _outer_slots(self) -> dict[str, Any]:
        slots = self.weights.module.state_dict()
        return {name: slot for name, slot in slots.items() if not name.startswith(f"{self.path}.")}

    def embed(self, params: Mapping[str, Array], tokens: Array, **options: Any) -> Array:
        def finish(*args: Any, **kwargs: Any) -> None:
            raise _Finished(stream_of(args, kwargs))

        return self._run(params, tokens, 0, finish, **options).reshape(*tokens.shape, -1)

    def block(
        self,
        index: int,
        params: Mapping[str, Array],
        x: Array,
        *,
        is_cached: bool = False,
        **options: Any,
    ) -> Array:
        layer = self.layers[index]

        def finish(*args: Any, **kwargs: Any) -> None:
            stream, before = self._unflattened(x), _tensor_attributes(layer)
            args, kwargs = (
                ((stream, *args[1:]), kwargs) if args else ((), kwargs | {_STREAM: stream})
            )
            output = first_of(type(layer).forward(layer, *args, **kwargs))
            if is_cached and _tensor_attributes(layer) != before:
                raise GizquantError("its layers keep their state outside the cache")
            raise _Finished(output)

        tokens = jnp.zeros(x.shape[:2], jnp.int32)
        return self._run(params, tokens, index, finish, **options).reshape(x.shape).astype(x.dtype)

    def head(self, params: Mapping[str, Array], x: Array) -> Array:
        last, rows = len(self.layers) - 1, x if x.ndim == 3 else x.reshape(-1, 1, x.shape[-1])

        def give_stream(*args: Any, **kwargs: Any) -> Any:
            return self._as_output(last, self._unflattened(rows))

        logits = self._run(params, jnp.zeros(rows.shape[:2], jnp.int32), last, give_stream)
        return logits.reshape(*x.shape[:-1], -1)

    def _unflattened(self, x: Array) -> Any:
        return to_torch(x.astype(jnp.float32).reshape(*x.shape[:2], *self.token_shape))

    def _as_output(self, index: int, stream: Any) -> Any:
        length = self.output_lengths[index]
        return stream if length is None else (stream, *[None] * (length - 1))

    def _skip(self, index: int, *args: Any, **kwargs: Any) -> Any:
        return self._as_output(index, args[0] if args else kwargs[_STREAM])

    def _run(
        self,
        params: Mapping[str, Array],
        tokens: Array,
        index: int,
        in_place_of_layer: Callable[..., Any],
        attention: str = "eager",
        inputs: Mapping[str, Any] | None = None,
    ) -> Array:
        module = self.weights.module
        with calling(self.weights, params, attention):
            # Only dead code reads these. If that were ever wrong, the logits would show it.
            unused = {
                name: to_torch(jnp.full(slot.shape, jnp.nan).astype(dtype_of(slot)))
                for name, slot in module.state_dict(keep_vars=True).items()
                if name in self._outer_slots and not is_in_jax(slot)
            }
            with bound(module, unused):
                for earlier in range(index):
                    self.layers[earlier].forward = functools.partial(self._skip, earlier)
                self.layers[index].forward = in_place_of_layer
                try:
                    return logits_of(module, tokens, inputs or {})
                except _Finished as finished:
                    return finished.args[0]
