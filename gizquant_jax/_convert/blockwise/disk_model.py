"""A decoder that stays on disk, for passes that need one block at a time."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gizquant_jax._convert import recode
from gizquant_jax._convert.progress import Progress
from gizquant_jax._io.checkpoint import Checkpoint
from gizquant_jax.errors import GizquantError
from gizquant_jax.models import _decoder, _sampling
from gizquant_jax.models import _tokenizer as tokenizers
from gizquant_jax.models._config import Config
from gizquant_jax.models._evaluation import WINDOW, windows_of
from gizquant_jax.models._model import checked_tokens, tensor_of
from gizquant_jax.models._tensor_names import Roles, is_stack

_SAMPLING_BATCH_SIZE = 16
_WINDOWS_FOR_EACH_OF_CODE = 8


def block_input_axes(config: Config, part: str) -> tuple[int]:
    """The axis that a block's matrix is summed over."""
    if is_stack(part):
        return (2,)
    return (0,) if config.inputs_first else (1,)


@dataclasses.dataclass(frozen=True)
class DiskModel:
    """A tensor has a *name* in the checkpoint, and a *part*: its key in the decoder's params."""

    checkpoint: Checkpoint
    roles: Roles
    progress: Progress

    @property
    def config(self) -> Config:
        return self.roles.config

    @property
    def head_part(self) -> str:
        return "token_embd.weight" if self.config.tied else "output.weight"

    def params(self, layer: int | None) -> dict[str, Array]:
        """A block's parameters, or for None the outer ones (embeddings and head), in float32."""
        params = {}
        for part, name in self.roles.of_block(layer).items():
            params[part] = recode.to_float32(self.checkpoint.entries[name].read())
            if not jnp.isfinite(params[part]).all():
                raise GizquantError(f"{name!r} has NaN or infinite values; mend the checkpoint")
        return params

    def embedded(self, tokens: np.ndarray) -> Array:
        """The residual stream before the first block: `[windows, tokens, width]`."""
        return _decoder.embed(self.config, self.params(None), jnp.asarray(tokens))

    def windows(self, text: str | None, count: int) -> np.ndarray:
        """Up to `count` windows of tokens, from a text or, without one, from the model itself."""
        length = min(WINDOW, self.config.context)
        if text is None:
            return self._sampled(count, length)
        tokens = windows_of(tokenizers.of_checkpoint(self.checkpoint), text, count, length)
        return checked_tokens(self.config, self.roles.vocabulary, tokens)

    def with_code_sample(self, windows: np.ndarray) -> np.ndarray:
        """A text's windows, with one of code, markup and formulae in front for every eight.

        GPTQ pushes error into input directions that the calibration text never uses. Code uses
        directions that prose does not, so we mix some in.
        """
        count, length = windows.shape
        if count < _WINDOWS_FOR_EACH_OF_CODE:
            return windows
        sample = Path(__file__).with_name("code_sample.txt").read_text(encoding="utf-8")
        tokenizer = tokenizers.of_checkpoint(self.checkpoint)
        code = windows_of(tokenizer, sample, count // _WINDOWS_FOR_EACH_OF_CODE, length)
        if code.shape[1] < length:  # A tokenizer that lacks code's symbols may drop most of it.
            return windows
        return np.concatenate([checked_tokens(self.config, self.roles.vocabulary, code), windows])

    def _sampled(self, count: int, length: int) -> np.ndarray:
        # Each sampled token needs every weight, so this is the one pass that loads the whole model.
        params = self.roles.params(
            functools.cache(lambda name: tensor_of(name, self.checkpoint.entries[name]))
        )
        blocks: Any = params.pop("blk")
        # Random first tokens spread the samples over many subjects.
        all_first_tokens = np.random.default_rng(0).integers(self.roles.vocabulary, size=(count, 1))
        batches = []
        for start in range(0, count, _SAMPLING_BATCH_SIZE):
            first_tokens = all_first_tokens[start : start + _SAMPLING_BATCH_SIZE]
            model = _sampling.CachedDecoder(self.config, params, blocks)
            steps = _sampling.sample(model, first_tokens, length - 1, temperature=1.0, seed=start)
            later_tokens = self.progress.over(steps, "sampling", length - 1)
            batches.append(np.column_stack([first_tokens, *later_tokens]))
        return np.concatenate(batches).astype(np.int32)
