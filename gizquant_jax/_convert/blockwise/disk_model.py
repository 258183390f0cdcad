"""A decoder that stays on disk, for passes that need one block at a time."""

import dataclasses
import functools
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
from gizquant_jax.models._tensor_names import Roles

_SAMPLED_AT_ONCE = 16


@dataclasses.dataclass(frozen=True)
class DiskModel:
    checkpoint: Checkpoint
    roles: Roles
    progress: Progress

    @property
    def config(self) -> Config:
        return self.roles.config

    def params(self, layer: int | None) -> dict[str, Array]:
        """A block's parameters, or those outside the blocks, in float32."""
        params = {}
        for part, name in self.roles.of_block(layer).items():
            params[part] = recode.to_float32(self.checkpoint.entries[name].read())
            if not jnp.isfinite(params[part]).all():
                raise GizquantError(f"{name!r} has NaN or infinite values; mend the checkpoint")
        return params

    def embedded(self, tokens: np.ndarray) -> Array:
        return _decoder.embed(self.config, self.params(None), jnp.asarray(tokens))

    def windows(self, text: str | None, count: int) -> np.ndarray:
        """Tokens from a text or, without one, from the model itself."""
        length = min(WINDOW, self.config.context)
        if text is None:
            return self._sampled(count, length)
        tokens = windows_of(tokenizers.of_checkpoint(self.checkpoint), text, count, length)
        return checked_tokens(self.config, self.roles.vocabulary, tokens)

    def _sampled(self, count: int, length: int) -> np.ndarray:
        # Each step needs every weight, so this alone holds the whole model.
        params = self.roles.params(functools.cache(functools.partial(tensor_of, self.checkpoint)))
        blocks: Any = params.pop("blk")
        # Random first tokens spread the samples over many subjects.
        firsts = np.random.default_rng(0).integers(self.roles.vocabulary, size=(count, 1))
        batches = []
        for start in range(0, count, _SAMPLED_AT_ONCE):
            first_tokens = firsts[start : start + _SAMPLED_AT_ONCE]
            model = _sampling.CachedDecoder(self.config, params, blocks)
            steps = _sampling.sample(model, first_tokens, length - 1, temperature=1.0, seed=start)
            batches.append(
                np.column_stack([first_tokens, *self.progress.over(steps, "sampling", length - 1)])
            )
        return np.concatenate(batches).astype(np.int32)
