"""A language model that stays on disk, for passes that need one block at a time."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gizquant_jax._convert import recode
from gizquant_jax._convert.blockwise import built_in_text
from gizquant_jax._convert.progress import Progress
from gizquant_jax._core import memory
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._io.checkpoint import Checkpoint
from gizquant_jax._transforms.find_linears import Finder, Linear, run_finder
from gizquant_jax._transforms.taps import Block
from gizquant_jax.errors import GizquantError
from gizquant_jax.models import _chat, _routes
from gizquant_jax.models import _tokenizer as tokenizers
from gizquant_jax.models._cached_decoder import CachedDecoder
from gizquant_jax.models._evaluation import WINDOW, windows_of
from gizquant_jax.models._model import checked_tokens, tensor_of
from gizquant_jax.models._protocol import Decoder, without_cache
from gizquant_jax.models._sampling import NOT_FINITE, Sampler
from gizquant_jax.models._tensor_names import Roles

_SAMPLING_BATCH_SIZE = 16
_SAMPLING_FORMAT = "int8:block_size=128"
_FEWEST_PACKED = 1 << 18
"""A smaller matrix is sampled from as it is, since packing it would save nothing."""
_WINDOWS_FOR_EACH_OF_CODE = 8
_BYTES_PER_WEIGHT = 12
"""A pass holds a block in float32, the one before it, and the temporaries of its products."""


class DiskModel:
    """The model as a sequence of `Block`s: its embedding, each of its sublayers, and its head.

    A tensor has a *name* in the checkpoint, and a *part*: its key in a block's parameters.
    """

    def __init__(
        self, checkpoint: Checkpoint, roles: Roles, decoder: Decoder, progress: Progress
    ) -> None:
        self.checkpoint = checkpoint
        self.roles = roles
        self.decoder = decoder
        self.progress = progress
        sublayers = [
            (layer, without_cache(sublayer))
            for layer, block in enumerate(decoder.blocks)
            for sublayer in block
        ]
        self._steps = [(None, decoder.embed), *sublayers, (None, decoder.head)]
        self.head_index = len(self._steps) - 1
        # Caching a method would make a cycle, and keep the head in memory after the last pass.
        self._latest: dict[int | None, dict[str, Array]] = {}

    @classmethod
    def of(cls, checkpoint: Checkpoint, progress: Progress) -> "DiskModel":
        """Raises a `GizquantError` that says why, if the checkpoint is no model that we can run."""
        roles = _routes.roles_of(checkpoint)
        return cls(checkpoint, roles, _routes.decoder_of(roles.config), progress)

    def check_blocks_fit(self) -> None:
        for index in range(self.head_index):
            entries = (self.checkpoint.entries[name] for name in self.names_at(index).values())
            nbytes = _BYTES_PER_WEIGHT * sum(entry.spec.size for entry in entries)
            memory.check_fits(nbytes, "running a block", "use a machine with more")

    def check_input_axes(self, specs: Mapping[str, Quantized]) -> None:
        for index, finder in enumerate(self.finders):
            for part, linear in finder.linears.items():
                name = self.names_at(index)[part]
                if name in specs and specs[name].input_axes != linear.input_axes:
                    raise GizquantError(
                        f"the model sums {name!r} over its other axis; leave --input-axis out"
                    )

    def block_at(self, index: int) -> Block:
        layer, function = self._steps[index]
        if layer not in self._latest:
            self._latest.clear()
            self._latest[layer] = self._read_params(layer)
        return Block.of(function, self._latest[layer])

    def names_at(self, index: int) -> dict[str, str]:
        """The checkpoint's name for each part of that block's parameters."""
        return self._names_in(self._steps[index][0])

    def _names_in(self, layer: int | None) -> dict[str, str]:
        names = self.roles.of_block(layer)
        return {part: name for part, name in names.items() if part not in self.roles.idle_parts}

    @property
    def measurable_names(self) -> set[str]:
        """The tensors whose sensitivity text can tell: the tables, and the blocks' matrices."""
        outer = self._names_in(None).values()
        return {*outer, *self._linears, *self.roles.copies_of_embeddings}

    @functools.cached_property
    def finders(self) -> Sequence[Finder]:
        """What each block multiplies by. No tensor is read for this."""
        finders = []
        x = jax.ShapeDtypeStruct((2, 2), jnp.int32)  # A size of 1 would hide a broadcast.
        for index, (_, function) in enumerate(self._steps):
            params = {
                part: jax.ShapeDtypeStruct(self.checkpoint.entries[name].spec.shape, jnp.float32)
                for part, name in self.names_at(index).items()
            }
            finder, x = _traced(function, tuple(params.items()), x)
            finders.append(finder)
        return finders

    def _read_params(self, layer: int | None) -> dict[str, Array]:
        """A layer's parameters, or for None those outside all layers, in float32."""
        params = {}
        for part, name in self._names_in(layer).items():
            params[part] = recode.to_float32(self.checkpoint.entries[name].read())
            if not jnp.isfinite(params[part]).all():
                raise GizquantError(f"{name!r} has NaN or infinite values; mend the checkpoint")
        return params

    def windows(self, text: str | None, count: int) -> np.ndarray:
        """Up to `count` windows of tokens, from a text or, without one, from the model itself."""
        length = min(WINDOW, self.decoder.context)
        if text is None:
            return self._sampled(count, length)
        return self._windows_of(text, count, length)

    def built_in_windows(self, chat: bool = True) -> np.ndarray:
        """The built-in text. With `chat`, its dialogue is in the model's template, if any."""
        tokenizer = tokenizers.of_checkpoint(self.checkpoint)
        length = min(WINDOW, self.decoder.context)
        tokens = built_in_text.windows(tokenizer, None, length)
        try:
            if chat and _chat.has_template(self.checkpoint):
                tokens = built_in_text.windows(
                    tokenizer, _chat.template_of(self.checkpoint), length
                )
        except GizquantError as error:
            self.progress.note(f"dialogue is calibrated as plain text, since {error}")
        return checked_tokens(self.decoder, self.roles.vocabulary, tokens)

    def _windows_of(self, text: str, count: int, length: int) -> np.ndarray:
        tokens = windows_of(tokenizers.of_checkpoint(self.checkpoint), text, count, length)
        return checked_tokens(self.decoder, self.roles.vocabulary, tokens)

    def with_code_sample(self, windows: np.ndarray) -> np.ndarray:
        """A text's windows, and before them one of built-in code and markup for every eight.

        GPTQ pushes error into input directions that the calibration text never uses. Code uses
        directions that prose does not, so we mix some in.
        """
        count, length = windows.shape
        if count < _WINDOWS_FOR_EACH_OF_CODE:
            return windows
        sample = Path(__file__).with_name("code_sample.txt").read_text(encoding="utf-8")
        code = self._windows_of(sample, count // _WINDOWS_FOR_EACH_OF_CODE, length)
        if code.shape[1] < length:  # A tokenizer without signs for code may drop most of it.
            return windows
        return np.concatenate([code, windows])

    def _sampled(self, count: int, length: int) -> np.ndarray:
        # Each token needs every weight, so sampling holds the whole model, in 8 bits.
        read = functools.cache(self._for_sampling)
        outer, *blocks = (
            {part: read(name) for part, name in self._names_in(layer).items()}
            for layer in (None, *range(len(self.decoder.blocks)))
        )
        # Random first tokens spread the samples over many subjects.
        all_first_tokens = np.random.default_rng(0).integers(self.roles.vocabulary, size=(count, 1))
        batches = []
        for start in range(0, count, _SAMPLING_BATCH_SIZE):
            first_tokens = all_first_tokens[start : start + _SAMPLING_BATCH_SIZE]
            model = CachedDecoder(self.decoder, outer, blocks)
            sampler = Sampler.of(temperature=1.0, seed=start)
            steps = model.sample(first_tokens.tolist(), sampler, length - 1)
            picks = list(self.progress.over(steps, "sampling", length - 1))
            if any(np.isnan(picked.log_probabilities).any() for picked in picks):
                raise GizquantError(NOT_FINITE)
            batches.append(np.column_stack([first_tokens, *(picked.tokens for picked in picks)]))
        return np.concatenate(batches).astype(np.int32)

    def _for_sampling(self, name: str) -> Array | Quantized:
        tensor = tensor_of(name, self.checkpoint.entries[name])
        linear = self._linears.get(name)
        if linear is None or linear.is_router or isinstance(tensor, Quantized):
            return tensor
        return linear.encode(tensor, _SAMPLING_FORMAT) if tensor.size >= _FEWEST_PACKED else tensor

    @property
    def traced(self) -> dict[str, Linear | None]:
        """How each tensor within the blocks is multiplied, by its name. None if it is not."""
        names = (
            name for index in range(1, self.head_index) for name in self.names_at(index).values()
        )
        return {name: self._linears.get(name) for name in names}

    @functools.cached_property
    def _linears(self) -> dict[str, Linear]:
        """How each matrix is multiplied, by its name."""
        return {
            self.names_at(index)[part]: linear
            for index, finder in enumerate(self.finders)
            for part, linear in finder.linears.items()
        }


@functools.lru_cache(maxsize=16)
def _traced(
    function: Callable[..., Array],
    params: tuple[tuple[str, jax.ShapeDtypeStruct], ...],
    x: jax.ShapeDtypeStruct,
) -> tuple[Finder, jax.ShapeDtypeStruct]:
    """A block's products and its output. Alike blocks are traced once."""
    arguments = dict(params), x
    return run_finder(function, arguments, {}), jax.eval_shape(function, *arguments)
