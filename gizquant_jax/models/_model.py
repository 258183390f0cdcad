"""A decoder with its weights and its tokenizer."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gizquant_jax import _trees
from gizquant_jax._backends import dispatch
from gizquant_jax._backends.dispatch import Choice
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._io import experts, reading
from gizquant_jax._io.checkpoint import Checkpoint
from gizquant_jax._io.placement import placed
from gizquant_jax._transforms.fuse import fuse_with_experts
from gizquant_jax.errors import GizquantError, error_context
from gizquant_jax.models import _chat, _decoder, _tokenizer
from gizquant_jax.models._config import Config, Params
from gizquant_jax.models._tensor_names import EMBEDDINGS, roles_of
from gizquant_jax.models._tokenizer import Tokenizer


def compiled(
    part: Callable[..., Any],
    config: Config,
    activations: Literal["int8"] | None = None,
    donate: tuple[int, ...] = (),
) -> Callable[..., Any]:
    """A part of the decoder, for packed weights too. Alike blocks share one compilation."""
    return _compiled(part, config, activations, donate, dispatch.choose(None))


@functools.cache
def _compiled(
    part: Callable[..., Any],
    config: Config,
    activations: Literal["int8"] | None,
    donate: tuple[int, ...],
    choice: Choice,  # Only a key of the cache: a trace reads the environment once.
) -> Callable[..., Any]:
    # By default XLA leaves half of a CPU's widest registers unused. Only a `jit` that no other
    # encloses may have options, and one that donates is such.
    outermost_on_cpu = donate and jax.default_backend() == "cpu"
    options = {"xla_cpu_prefer_vector_width": 512} if outermost_on_cpu else None
    fused = fuse_with_experts(functools.partial(part, config), activations)
    return jax.jit(fused, donate_argnums=donate, compiler_options=options)


@dataclasses.dataclass(frozen=True)
class Model:
    """A decoder with its weights and its tokenizer, as `load` gives it.

    Args:
        config: Its family and sizes, such as `config.architecture` and `config.context`.
        params: Arrays and packed weights, by their names in GGUF. `params["blk"]` lists the blocks.
        tokenizer: Its `encode(text)` gives a list of tokens.
        chat_template: Reads the chat template. It is called only when one is needed, so that a
            broken one spoils nothing else.

    Example:
        >>> model = gq.models.load("openai-community/gpt2")
        >>> model.config.architecture, model.params["blk"][0]["ffn_up.weight"].ndim
        ('gpt2', 2)
    """

    config: Config
    params: dict[str, Any] = dataclasses.field(repr=False)
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    chat_template: Callable[[], _chat.ChatTemplate] | None = dataclasses.field(
        default=None, repr=False
    )

    def apply(self, params: Params, tokens: Array) -> Array:
        """The model as a plain function of dense weights, to `fuse`, calibrate or differentiate.

        Args:
            params: A tree like `self.params`.
            tokens: Integers `[batch, tokens]`.

        Returns:
            float32 logits `[batch, tokens, vocabulary]`.

        Example:
            >>> model = gq.models.load("openai-community/gpt2")
            >>> jax.eval_shape(model.apply, model.params, jnp.zeros((1, 4), int)).shape[:2]
            (1, 4)
        """
        return _decoder.logits(self.config, params, tokens)

    def with_params(self, params: dict[str, Any]) -> "Model":
        """The same model with other weights, such as packed ones.

        Args:
            params: A tree like `self.params`.

        Returns:
            A new model. This one stays as it is.

        Example:
            >>> model = gq.models.load("openai-community/gpt2")
            >>> model.with_params(dict(model.params)).config == model.config
            True
        """
        return dataclasses.replace(self, params=params)

    @property
    def outer(self) -> dict[str, Any]:
        """The parameters outside the blocks."""
        return {name: leaf for name, leaf in self.params.items() if name != "blk"}

    @property
    def vocabulary(self) -> int:
        """How many tokens have an embedding."""
        return self.params[EMBEDDINGS].shape[0]

    def logits(self, tokens: ArrayLike, *, activations: Literal["int8"] | None = None) -> Array:
        """Run the model, compiled a block at a time. Packed weights stay packed.

        Args:
            tokens: Integers `[batch, tokens]`.
            activations: `"int8"` rounds the inputs of packed products, as in `linear`.

        Returns:
            float32 `[batch, tokens, vocabulary]`.

        Raises:
            GizquantError: If the tokens pass the model's context, or one is not in its vocabulary.

        Example:
            >>> model = gq.models.load("openai-community/gpt2")
            >>> model.logits([[1, 2, 3]]).shape[:2]
            (1, 3)
        """
        tokens = checked_tokens(self.config, self.vocabulary, tokens)
        x = compiled(_decoder.embed, self.config)(self.outer, tokens)
        for block in self.params["blk"]:
            x = compiled(_decoder.block, self.config, activations)(block, x)
        return compiled(_decoder.head, self.config, activations)(self.outer, x)


def checked_tokens(
    config: Config, vocabulary: int, tokens: ArrayLike | list[list[int]]
) -> np.ndarray:
    """Tokens as int32 `[batch, tokens]`, once they are seen to fit the model."""
    tokens = np.asarray(tokens)
    if tokens.ndim != 2:
        raise GizquantError(f"tokens are [batch, tokens], not {list(tokens.shape)}; reshape them")
    if tokens.shape[-1] > config.context:
        raise GizquantError(
            f"{tokens.shape[-1]} tokens pass the model's {config.context}; use fewer"
        )
    if tokens.size and not 0 <= tokens.min() <= tokens.max() < vocabulary:
        raise GizquantError(f"a token is not among the model's {vocabulary}; check the tokenizer")
    return tokens.astype(np.int32)


@jax.jit
def _is_finite(weight: Quantized) -> Array:
    return weight.scheme.is_finite(weight)


def check_finite(name: str, tensor: Any) -> None:
    """Refuse an array or a packed weight with a NaN or an infinity."""
    if not (_is_finite(tensor) if _trees.is_packed(tensor) else np.isfinite(tensor).all()):
        raise GizquantError(f"{name!r} has NaN or infinite values; mend the checkpoint")


def tensor_of(checkpoint: Checkpoint, name: str) -> Any:
    """A tensor on the default device. A CPU gets float32, which it would make at every step."""
    tensor = checkpoint.entries[name].read()
    if _trees.is_packed(tensor):
        weight = placed(tensor)
        check_finite(name, weight)
        return weight
    if jax.default_backend() == "cpu":
        tensor = np.asarray(tensor, np.float32)
    check_finite(name, tensor)
    return placed(tensor)


def load(source: reading.Source, *, tokenizer: reading.Source | None = None) -> Model:
    """Open a GPT-2 or Llama-family model. Packed weights stay packed, and experts are stacked.

    Args:
        source: A folder, a GGUF file or a hub id. A GGUF's own keys rule over files beside it.
            If it has scales for activations or the KV cache, a warning says that those stay floats.
        tokenizer: A tokenizer.json to use in place of the model's own.

    Returns:
        The model, with its weights on the default device.

    Raises:
        GizquantError: If a setting is not supported, the tensors disagree with the config, or a
            tensor is not finite. The message names the setting or the tensor.

    Example:
        >>> gq.models.load("openai-community/gpt2").config.architecture
        'gpt2'
    """
    checkpoint = reading.read(source)
    replacement = None if tokenizer is None else reading.expanded(tokenizer)
    with error_context(str(source)):
        checkpoint = experts.stacked(checkpoint)
        roles = roles_of(checkpoint)
        model_tokenizer = _tokenizer.of_checkpoint(checkpoint, replacement)
        params = roles.params(functools.cache(functools.partial(tensor_of, checkpoint)))
    if unused := roles.activation_scales:
        warnings.warn(
            f"{source}: activations and the KV cache stay floats, so {len(unused)} tensors for "
            f"quantizing them go unused, such as {unused[0]!r}",
            stacklevel=2,
        )
    read_template = functools.partial(_chat.template_of, checkpoint)
    return Model(roles.config, params, model_tokenizer, read_template)
