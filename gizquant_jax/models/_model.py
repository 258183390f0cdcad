"""A decoder with its weights and its tokenizer."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gizquant_jax import _trees
from gizquant_jax._backends import dispatch
from gizquant_jax._backends.dispatch import Choice
from gizquant_jax._io import reading
from gizquant_jax._io.checkpoint import Checkpoint
from gizquant_jax._io.save_load import placed
from gizquant_jax._transforms.fuse import fuse
from gizquant_jax.errors import GizquantError, error_context
from gizquant_jax.models import _chat, _decoder
from gizquant_jax.models import _tokenizer as tokenizers
from gizquant_jax.models._config import Config
from gizquant_jax.models._tensor_names import roles_of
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
    fused = fuse(functools.partial(part, config), activations=activations)
    return jax.jit(fused, donate_argnums=donate, compiler_options=options)


@dataclasses.dataclass(frozen=True)
class Model:
    config: Config
    params: dict[str, Any] = dataclasses.field(repr=False)
    """Arrays and packed weights, by their names in GGUF. `params["blk"]` lists the blocks."""
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    chat_template: Callable[[], _chat.ChatTemplate] | None = dataclasses.field(
        default=None, repr=False
    )
    """Reads it only when it is needed, so that a broken one spoils nothing else."""

    def apply(self, params: Any, tokens: Array) -> Array:
        """The plain, dense function from `[batch, tokens]` to logits, to `fuse` or to calibrate."""
        return _decoder.logits(self.config, params, tokens)

    def with_params(self, params: dict[str, Any]) -> "Model":
        return dataclasses.replace(self, params=params)

    @property
    def outer(self) -> dict[str, Any]:
        """The parameters outside the blocks."""
        return {name: leaf for name, leaf in self.params.items() if name != "blk"}

    def logits(self, tokens: ArrayLike, *, activations: Literal["int8"] | None = None) -> Array:
        """`[batch, tokens, vocabulary]`, compiled and run a block at a time."""
        tokens = checked_tokens(self.config, self.params["token_embd.weight"].shape[0], tokens)
        x = compiled(_decoder.embed, self.config)(self.outer, tokens)
        for block in self.params["blk"]:
            x = compiled(_decoder.block, self.config, activations)(block, x)
        return compiled(_decoder.head, self.config, activations)(self.outer, x)


def checked_tokens(config: Config, vocabulary: int, tokens: Any) -> np.ndarray:
    tokens = np.asarray(tokens, np.int32)
    if tokens.shape[-1] > config.context:
        raise GizquantError(
            f"{tokens.shape[-1]} tokens pass the model's {config.context}; use fewer"
        )
    if tokens.size and not 0 <= tokens.min() <= tokens.max() < vocabulary:
        raise GizquantError(f"a token is not among the model's {vocabulary}; check the tokenizer")
    return tokens


def tensor_of(checkpoint: Checkpoint, name: str) -> Any:
    """A tensor on the default device. A CPU gets float32, which it would make at every step."""
    tensor = checkpoint.entries[name].read()
    widen = not _trees.is_packed(tensor) and jax.default_backend() == "cpu"
    return placed(np.asarray(tensor, np.float32) if widen else tensor)


def load(source: reading.Source, *, tokenizer: reading.Source | None = None) -> Model:
    """The model in a folder, a GGUF file or a hub repository. Packed weights stay packed.

    `tokenizer` names a tokenizer.json to use in place of the model's own.
    """
    checkpoint = reading.read(source)
    with error_context(str(source)):
        roles = roles_of(checkpoint)
        model_tokenizer = tokenizers.of_checkpoint(checkpoint) if tokenizer is None else None
    if tokenizer is not None:
        keys = {k.rpartition(".")[2]: value for k, (_, value) in checkpoint.gguf_keys.items()}
        model_tokenizer = tokenizers.from_file(
            Path(tokenizer).expanduser(), checkpoint.config or keys
        )
    assert model_tokenizer is not None
    params = roles.params(functools.cache(functools.partial(tensor_of, checkpoint)))
    return Model(
        roles.config, params, model_tokenizer, functools.partial(_chat.template_of, checkpoint)
    )
