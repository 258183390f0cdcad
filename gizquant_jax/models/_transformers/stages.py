"""A model of transformers in stages: its embedding, its blocks and its head.

Each stage is a call of the whole `forward`, which starts from a given stream and ends early. So the
model's own code makes all else that a layer takes, such as masks and rotary angles. What a stage
does not need is dead code, which XLA drops.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from gizquant_jax.models._transformers import calling
from gizquant_jax.models._transformers.calling import Finished
from gizquant_jax.torch._environment import to_jax, to_torch
from gizquant_jax.torch._weights import Weights

Params = Mapping[str, Array]

_STREAM = "hidden_states"
_DIGIT_SHIFTS = np.array([0, 8, 16], np.int32)


def stream_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Array:
    """The residual stream among a layer's arguments."""
    return to_jax(args[0] if args else kwargs[_STREAM])


def first_of(output: Any) -> Array:
    return to_jax(output if isinstance(output, torch.Tensor) else output[0])


def _finish_with_input(*args: Any, **kwargs: Any) -> NoReturn:
    raise Finished(stream_of(args, kwargs))


def _as_sequences(x: Array) -> Array:
    return x if x.ndim == 3 else x.reshape(-1, 1, x.shape[-1])


def _any_tokens(x: Array) -> Array:
    return jnp.zeros(x.shape[:2], jnp.int32)


@dataclasses.dataclass(frozen=True, eq=False)
class LayerStages:
    """Each layer is a block."""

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

    def prefix(self, index: int) -> str:
        """What the names of a block's parameters start with."""
        return f"{self.path}.{index}."

    def embed(self, params: Params, tokens: Array, **options: Any) -> Array:
        x = self._run(params, tokens, 0, _finish_with_input, **options)
        return x.reshape(*tokens.shape, -1)

    def block(self, index: int, params: Params, x: Array, **options: Any) -> Array:
        layer = self.layers[index]

        def finish(*args: Any, **kwargs: Any) -> NoReturn:
            if args:
                args = (self._unflattened(x), *args[1:])
            else:
                kwargs[_STREAM] = self._unflattened(x)
            raise Finished(first_of(type(layer).forward(layer, *args, **kwargs)))

        y = self._run(params, _any_tokens(x), index, finish, **options)
        return y.reshape(x.shape).astype(x.dtype)

    def head(self, params: Params, x: Array) -> Array:
        last, sequences = len(self.layers) - 1, _as_sequences(x)

        def give_stream(*args: Any, **kwargs: Any) -> Any:
            return self._as_output(last, self._unflattened(sequences))

        logits = self._run(params, _any_tokens(sequences), last, give_stream)
        return logits.reshape(*x.shape[:-1], -1)

    def _unflattened(self, x: Array) -> Any:
        return to_torch(x.astype(jnp.float32).reshape(*x.shape[:2], *self.token_shape))

    def _as_output(self, index: int, stream: Any) -> Any:
        length = self.output_lengths[index]
        return stream if length is None else (stream, *[None] * (length - 1))

    def _skip(self, index: int, *args: Any, **kwargs: Any) -> Any:
        return self._as_output(index, args[0] if args else kwargs[_STREAM])

    def _run(
        self, params: Params, tokens: Array, index: int, forward: Callable[..., Any], **options: Any
    ) -> Array:
        """With `forward` in place of one layer, and without the layers before it."""

        def replace() -> None:
            for earlier in range(index):
                self.layers[earlier].forward = functools.partial(self._skip, earlier)
            self.layers[index].forward = forward

        return calling.run(self.weights, params, tokens, replace, self.path, **options)


@dataclasses.dataclass(frozen=True, eq=False)
class WholeStages:
    """One block has all but the head, for layers that share more than a residual stream.

    That block takes the tokens themselves, as digits that even bfloat16 holds exactly.
    """

    weights: Weights
    token_shape = _DIGIT_SHIFTS.shape

    def prefix(self, index: int) -> str:
        return ""

    def embed(self, params: Params, tokens: Array, **options: Any) -> Array:
        return ((tokens[..., None] >> _DIGIT_SHIFTS[None, None]) & 255).astype(jnp.float32)

    def block(self, index: int, params: Params, x: Array, **options: Any) -> Array:
        tokens = (x.astype(jnp.int32) << _DIGIT_SHIFTS[None, None]).sum(axis=-1)

        def replace() -> None:
            self.weights.module.get_output_embeddings().forward = _finish_with_input

        return calling.run(self.weights, params, tokens, replace, **options).astype(x.dtype)

    def head(self, params: Params, x: Array) -> Array:
        sequences = _as_sequences(x).astype(jnp.float32)

        def replace() -> None:
            head = self.weights.module.get_output_embeddings()
            forward = head.forward
            head.forward = lambda _: forward(to_torch(sequences))

        logits = calling.run(self.weights, params, _any_tokens(sequences), replace)
        return logits.reshape(*x.shape[:-1], -1)


Stages = LayerStages | WholeStages
