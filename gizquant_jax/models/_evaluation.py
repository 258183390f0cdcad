"""How far one model's predictions are from another's."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gizquant_jax.errors import GizquantError
from gizquant_jax.models._model import Model
from gizquant_jax.models._tokenizer import Tokenizer

WINDOW = 512
_CHARACTERS = 16
"""Those that a token is first taken to have, so that only the start of a long text is tokenized."""


@dataclasses.dataclass(frozen=True)
class Scores:
    tokens: int
    perplexity: float
    original_perplexity: float | None = None
    kl: float | None = None
    """The mean KL(original || model) in nats."""
    top1_agreement: float | None = None


def windows_of(tokenizer: Tokenizer, text: str, count: int, length: int) -> np.ndarray:
    """Up to `count` whole windows from the start of a text, or all of a shorter text as one."""
    first = tokenizer.encode("")
    room = length - len(first)
    tokens = tokenizer.encode(text[: _CHARACTERS * count * length], begin=False)
    if len(tokens) < 2 * count * length:
        tokens = tokenizer.encode(text, begin=False)
    room = min(room, len(tokens))
    if room < 2:
        raise GizquantError(f"the text gives windows of {room} tokens; it needs at least 2")
    starts = range(0, len(tokens) - room + 1, room)[:count]
    return np.array([first + tokens[start : start + room] for start in starts], np.int32)


@jax.jit
def _means(logits: Array, original: Array, tokens: Array) -> Array:
    log_probs, other = jax.nn.log_softmax(logits), jax.nn.log_softmax(original)
    losses = [
        -jnp.take_along_axis(logs[:-1], tokens[1:, None], 1).mean() for logs in (log_probs, other)
    ]
    kl = (jnp.exp(other) * (other - log_probs)).sum(axis=-1).mean()
    return jnp.stack([*losses, kl, (log_probs.argmax(axis=-1) == other.argmax(axis=-1)).mean()])


def evaluate(
    model: Model,
    text: str,
    against: Model | None = None,
    *,
    windows: int = 8,
    length: int = WINDOW,
    progress: Callable[[Any], Iterable[Any]] = iter,
    activations: Literal["int8"] | None = None,
) -> Scores:
    """Perplexity on the first windows of a text and, `against` an original, KL and agreement.

    `progress` wraps the windows, as `tqdm` does. `activations` is as for `linear`, and leaves
    the original alone.
    """
    settings = text, windows, min(length, model.config.context)
    batches, means = windows_of(model.tokenizer, *settings), []
    if against is not None:
        sizes = {either.params["token_embd.weight"].shape[0] for either in (model, against)}
        if len(sizes) > 1 or not np.array_equal(windows_of(against.tokenizer, *settings), batches):
            raise GizquantError("the two models have different tokens; compare with the original")
    for tokens in progress(batches):
        logits = model.logits(tokens[None], activations=activations)[0]
        original = logits if against is None else against.logits(tokens[None])[0]
        means.append(np.asarray(_means(logits, original, tokens)))
    loss, other, kl, agreement = np.mean(means, axis=0, dtype=float).tolist()
    compared = () if against is None else (math.exp(other), kl, agreement)
    return Scores(batches.size, math.exp(loss), *compared)
