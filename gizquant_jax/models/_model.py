"""A decoder with its weights and its tokenizer."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gizquant_jax import _trees
from gizquant_jax._attention.pages import CacheFormat
from gizquant_jax._io import atomic, peft, reading, writing
from gizquant_jax._io.checkpoint import Entry
from gizquant_jax._io.placement import placed
from gizquant_jax.errors import GizquantError, error_context
from gizquant_jax.models import (
    _adapter_sites,
    _adapting,
    _chat,
    _orientation,
    _routes,
    _saving,
    _tokenizer,
)
from gizquant_jax.models._compiling import Activations, compiled, of_head
from gizquant_jax.models._config import Config, TransformersConfig
from gizquant_jax.models._finite import check_finite
from gizquant_jax.models._origin import Origin
from gizquant_jax.models._protocol import Decoder, Params, Span, chained, without_cache
from gizquant_jax.models._tensor_names import EMBEDDINGS
from gizquant_jax.models._tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Model:
    """A decoder with its weights and its tokenizer, as `load` gives it.

    Args:
        config: Its family and sizes, such as `config.architecture` and `config.context`.
        params: Arrays and packed weights, by their names in GGUF. `params["blk"]` lists the blocks.
            Their axes and rows are in transformers' order, whatever the container was. A model
            that runs through transformers has that library's names, also within the blocks.
        tokenizer: Its `encode(text)` gives a list of tokens.
        chat_template: Reads the chat template. It is called only when one is needed, so that a
            broken one spoils nothing else.
        origin: The config and tokenizer files, or the GGUF keys, that `save` writes again.

    Example:
        >>> model = gq.models.load("openai-community/gpt2")
        >>> model.config.architecture, model.params["blk"][0]["ffn_up.weight"].ndim
        ('gpt2', 2)
    """

    config: Config | TransformersConfig
    params: dict[str, Any] = dataclasses.field(repr=False)
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    chat_template: Callable[[], _chat.ChatTemplate] | None = dataclasses.field(
        default=None, repr=False
    )
    origin: Origin | None = dataclasses.field(default=None, repr=False, kw_only=True)

    def apply(self, params: Params, tokens: Array) -> Array:
        """The model as a plain function of dense weights, to `fuse`, calibrate or differentiate.

        Args:
            params: A tree like `self.params`.
            tokens: Integers `[batch, tokens]`.

        Returns:
            float32 logits `[batch, tokens, vocabulary]`.

        Raises:
            GizquantError: If a weight is packed, or the tokens pass the model's context.

        Example:
            >>> model = gq.models.load("openai-community/gpt2")
            >>> jax.eval_shape(model.apply, model.params, jnp.zeros((1, 4), int)).shape[:2]
            (1, 4)
        """
        if any(map(_trees.is_packed, _trees.flatten(params)[0].values())):
            raise GizquantError(
                "`model.apply` takes dense weights; for packed ones, call `gq.fuse(model.apply)` "
                "or `model.logits`"
            )
        if not isinstance(tokens, Array):
            tokens = jnp.asarray(checked_tokens(self.decoder, self._vocabulary_of(params), tokens))
        _check_token_array(self.decoder, tokens)
        x = self.decoder.embed(params, tokens)
        for sublayers, block in zip(self.decoder.blocks, params["blk"], strict=True):
            x, _ = chained(sublayers)(block, x)
        return self.decoder.head(params, x)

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

    def save(self, path: reading.Source, *, overwrite: bool = False) -> None:
        """Write the model with its config and tokenizer. No weight is quantized again.

        Args:
            path: A .gguf for llama.cpp, or else a folder, which transformers loads if it is dense.
                Weights that llama.cpp cannot run packed go into a GGUF as floats, with a warning.
            overwrite: Whether to replace the model that is there.

        Raises:
            GizquantError: If the output exists, if the parameters do not fit the config, or if
                the container has no setting for something that the model does.

        Example:
            >>> model = gq.models.load("openai-community/gpt2")
            >>> model.save("gpt2.gguf")
            >>> gq.models.load("gpt2.gguf").config.width == model.config.width
            True
        """
        origin = self.origin
        if origin is None or (origin.config, origin.tokenizer) != (self.config, self.tokenizer):
            raise GizquantError(
                "only a model from `models.load` can be saved, with its own config and tokenizer; "
                "give that one other weights with `with_params`"
            )
        output = reading.expanded(path)
        with (
            _saving.checkpoint_for(output, self.params, origin) as checkpoint,
            atomic.staged(output, writing.is_folder(output), overwrite, whole_model=True) as stage,
            error_context(str(output)),
        ):
            writing.write(stage, checkpoint)

    @property
    def decoder(self) -> Decoder:
        """Its computation, without its weights."""
        return _routes.decoder_of(self.config)

    @property
    def outer(self) -> dict[str, Any]:
        """The parameters outside the blocks."""
        return {name: leaf for name, leaf in self.params.items() if name != "blk"}

    @property
    def vocabulary(self) -> int:
        """How many tokens have an embedding."""
        return self._vocabulary_of(self.params)

    def _vocabulary_of(self, params: Params) -> int:
        if isinstance(self.config, TransformersConfig):
            return self.config.vocabulary
        return params[EMBEDDINGS].shape[0]

    def logits(
        self,
        tokens: ArrayLike,
        *,
        activations: Activations = None,
        cache: CacheFormat | None = None,
    ) -> Array:
        """Run the model, compiled a block at a time. Packed weights stay packed.

        Args:
            tokens: Integers `[batch, tokens]`.
            activations: `"int8"` rounds the inputs of packed products, as in `linear`. By default
                they stay floats.
            cache: The format of a KV cache, which each token then sees as it would in `generate`.

        Returns:
            float32 `[batch, tokens, vocabulary]`.

        Raises:
            GizquantError: If the tokens pass the model's context, or one is not in its vocabulary.

        Example:
            >>> model = gq.models.load("openai-community/gpt2")
            >>> model.logits([[1, 2, 3]]).shape[:2]
            (1, 3)
        """
        return self.logits_as_generated(tokens, activations or "float", cache)

    def logits_as_generated(
        self, tokens: ArrayLike, activations: Activations, cache: CacheFormat | None
    ) -> Array:
        """`logits`, where `activations` means what it does to `generate`."""
        tokens = checked_tokens(self.decoder, self.vocabulary, tokens)
        x = compiled(self.decoder.embed)(self.outer, tokens)
        batch, count = tokens.shape
        span = Span(np.zeros(batch, np.int32), np.full(batch, count, np.int32), one_by_one=True)
        blocks = self.params["blk"]
        if len(blocks) != len(self.decoder.blocks):
            raise GizquantError(
                f"`params` has {len(blocks)} blocks, and the model {len(self.decoder.blocks)}; "
                "give it its own"
            )
        for layer, sublayers in enumerate(self.decoder.blocks):
            block = blocks[layer]
            if cache is None:
                x = compiled(without_cache(chained(sublayers)), activations)(block, x)
            else:
                empty = self.decoder.cache(layer, batch, count, cache)
                x, _ = compiled(chained(sublayers), activations)(block, x, span, empty)
            if isinstance(blocks, _BlocksOnDisk):
                x.block_until_ready()  # So that this block is freed before the next is read.
            del block
        return compiled(self.decoder.head, of_head(activations, self.outer))(self.outer, x)


@dataclasses.dataclass(frozen=True)
class _BlocksOnDisk:
    """In place of `params["blk"]`. A block is read whenever it is indexed."""

    source: str
    readers: list[dict[str, Callable[[], Any]]]

    def __len__(self) -> int:
        return len(self.readers)

    def __getitem__(self, layer: int) -> dict[str, Any]:
        with error_context(self.source):
            return {name: read() for name, read in self.readers[layer].items()}


def _check_token_array(decoder: Decoder, tokens: Array | np.ndarray) -> None:
    """What can be checked under `jit` too."""
    if tokens.ndim != 2 or not tokens.size:
        raise GizquantError(f"tokens are [batch, tokens], not {list(tokens.shape)}; reshape them")
    if not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise GizquantError(f"tokens are integers, not {tokens.dtype}; use `tokenizer.encode`")
    if tokens.shape[-1] > decoder.context:
        raise GizquantError(
            f"{tokens.shape[-1]} tokens pass the model's {decoder.context}; use fewer"
        )


def checked_tokens(
    decoder: Decoder, vocabulary: int, tokens: ArrayLike | list[list[int]]
) -> np.ndarray:
    """Tokens as int32 `[batch, tokens]`, once they are seen to fit the model."""
    try:
        tokens = np.asarray(tokens)
    except ValueError:
        raise GizquantError(
            "the lists of tokens differ in length; pad them at their ends, or run each by itself"
        ) from None
    _check_token_array(decoder, tokens)
    if not 0 <= tokens.min() <= tokens.max() < vocabulary:
        raise GizquantError(f"a token is not among the model's {vocabulary}; check the tokenizer")
    return tokens.astype(np.int32)


def tensor_of(name: str, entry: Entry) -> Any:
    """A tensor on the default device, in its stored dtype."""
    tensor = entry.read()
    if _trees.is_packed(tensor):
        weight = placed(tensor)
        check_finite(name, weight)
        return weight
    if tensor.dtype not in (jnp.bfloat16, jnp.float16):
        tensor = np.asarray(tensor, np.float32)
    check_finite(name, tensor)
    return placed(tensor)


def load(
    source: reading.Source,
    *,
    tokenizer: reading.Source | None = None,
    adapters: reading.Source | None = None,
) -> Model:
    """Open a causal language model. Packed weights stay packed, and experts are stacked.

    GPT-2 and the Llama family have a built-in decoder. Any other model runs through transformers'
    own code, which needs the extra `torch`.

    Args:
        source: A folder, a GGUF file or a hub id. A GGUF's own keys rule over files beside it.
            If it has scales for activations or the KV cache, a warning says that those stay floats.
        tokenizer: A tokenizer.json to use in place of the model's own.
        adapters: The folder of a LoRA adapter of PEFT's. It is not merged: each layer that it
            targets gets a `lora_A` and a `lora_B` among the parameters.

    Returns:
        The model, with its weights on the default device.

    Raises:
        GizquantError: If a setting is not supported, the tensors disagree with the config, or a
            tensor is not finite. The message names the setting or the tensor.

    Example:
        >>> gq.models.load("openai-community/gpt2").config.architecture
        'gpt2'
    """
    if adapters is None:
        return _opened(source, tokenizer, holds_blocks=True)
    with error_context(str(adapters)):
        adapter = peft.read(reading.expanded(adapters))  # A wrong one is refused before the wait.
    model = _opened(source, tokenizer, holds_blocks=True)
    with error_context(str(adapters)):
        parts = _trees.flatten(model.params)[0]
        sites = _adapter_sites.of_model(model.config, parts)
        return model.with_params(_nested(_adapting.adapted(parts, adapter, sites, tensor_of)))


def _nested(parts: dict[str, Any]) -> dict[str, Any]:
    return _trees.nest(parts, {part: _orientation.path_of(part) for part in parts})


def on_disk(source: reading.Source, *, tokenizer: reading.Source | None = None) -> Model:
    """As `load`, for a model that only gives `logits`, and for those reads a block at a time."""
    return _opened(source, tokenizer, holds_blocks=False)


def _opened(source: reading.Source, tokenizer: reading.Source | None, holds_blocks: bool) -> Model:
    checkpoint = reading.read(source)
    replacement = None if tokenizer is None else reading.expanded(tokenizer)
    with error_context(str(source)):
        checkpoint = _routes.stacked(checkpoint)
        roles = _routes.roles_of(checkpoint)
        model_tokenizer = _tokenizer.of_checkpoint(checkpoint, replacement)
        config, parts = _orientation.parts_of(checkpoint, roles)
        read = functools.cache(tensor_of)  # Two parts may be one tensor.
        tensors = {
            part: functools.partial(tensor_of, roles.names.get(part, part), entry)
            if part.startswith("blk.") and not holds_blocks
            else read(roles.names.get(part, part), entry)
            for part, entry in parts.items()
        }
        origin = Origin.of(checkpoint, roles, config, model_tokenizer, replacement)
    if unused := roles.activation_scales:
        warnings.warn(
            f"{source}: activations and the KV cache stay floats, so {len(unused)} tensors for "
            f"quantizing them go unused, such as {unused[0]!r}",
            stacklevel=3,
        )
    read_template = functools.partial(_chat.template_of, checkpoint)
    params = _nested(tensors)
    if not holds_blocks:
        params["blk"] = _BlocksOnDisk(str(source), params["blk"])
    return Model(config, params, model_tokenizer, read_template, origin=origin)
