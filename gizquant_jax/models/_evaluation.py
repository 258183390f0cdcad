"""How far one model's predictions are from another's."""

import dataclasses
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gizquant_jax._attention.pages import CacheFormat
from gizquant_jax._io.reading import Source
from gizquant_jax.errors import GizquantError
from gizquant_jax.models._compiling import Activations
from gizquant_jax.models._model import Model, on_disk
from gizquant_jax.models._sampling import NOT_FINITE
from gizquant_jax.models._tokenizer import Tokenizer

WINDOW = 512
_CHARACTERS_PER_TOKEN = 16
"""A generous guess, by which only the start of a long text is tokenized."""


@dataclasses.dataclass(frozen=True)
class Scores:
    """What `evaluate` measured. The last three are `None` without an original.

    Args:
        tokens: How many tokens the windows held.
        perplexity: The model's. It is `inf` if it is too large for a float.
        original_perplexity: The original's.
        kl: The mean KL(original || model) in nats.
        top1_agreement: The share of positions at which both find the same token likeliest.

    Example:
        >>> gq.models.Scores(tokens=512, perplexity=30.0).kl is None
        True
    """

    tokens: int
    perplexity: float
    original_perplexity: float | None = None
    kl: float | None = None
    top1_agreement: float | None = None


def windows_of(tokenizer: Tokenizer, text: str, count: int, length: int) -> np.ndarray:
    """Up to `count` full windows from the start of a text, or all of a shorter text as one."""
    begin = tokenizer.encode("")
    tokens = tokenizer.encode(text[: _CHARACTERS_PER_TOKEN * count * length], begin=False)
    if len(tokens) < 2 * count * length:
        tokens = tokenizer.encode(text, begin=False)
    stride = min(length - len(begin), len(tokens))
    if stride < 2:
        raise GizquantError(f"the text gives windows of {stride} tokens; it needs at least 2")
    starts = range(0, len(tokens) - stride + 1, stride)[:count]
    return np.array([begin + tokens[start : start + stride] for start in starts], np.int32)


@jax.jit
def _window_means(logits: Array, original_logits: Array, tokens: Array) -> Array:
    """The model's loss, the original's loss, KL and top-1 agreement."""

    def loss(log_probs: Array) -> Array:
        return -jnp.take_along_axis(log_probs[:-1], tokens[1:, None], axis=1).mean()

    log_probs = jax.nn.log_softmax(logits[0])
    original = jax.nn.log_softmax(original_logits[0])
    kl = (jnp.exp(original) * (original - log_probs)).sum(axis=-1).mean()
    agreement = (log_probs.argmax(axis=-1) == original.argmax(axis=-1)).mean()
    return jnp.stack([loss(log_probs), loss(original), kl, agreement])


def _perplexity(loss: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(loss))


def evaluate(
    model: Model,
    text: str,
    against: Model | Source | None = None,
    *,
    windows: int = 8,
    length: int = WINDOW,
    progress: Callable[[np.ndarray], Iterable[np.ndarray]] = iter,
    activations: Activations = None,
    cache: CacheFormat | None = None,
) -> Scores:
    """Perplexity on the first windows of a text and, `against` an original, KL and agreement.

    Args:
        model: As `load` gives it.
        text: What to predict.
        against: The model to compare with, usually the one that was quantized. Given as a path or
            a hub id, it is read a block at a time.
        windows: The most windows to take from the start of the text.
        length: Tokens in a window. It is cut to the model's context.
        progress: Wraps the windows, as `tqdm` does.
        activations: As for `generate`. The original's stay floats.
        cache: The format of a KV cache, which each token then sees as it would in `generate`. By
            default, and in the original, keys and values are exact.

    Returns:
        The means over all windows.

    Raises:
        GizquantError: If the text is too short, the two models have different tokens, or the
            logits are not finite.

    Example:
        >>> model = gq.models.load("openai-community/gpt2")
        >>> gq.models.evaluate(model, "Paris is a city.", against=model).top1_agreement
        1.0
    """
    if windows < 1:
        raise GizquantError(f"windows is 1 or more, not {windows}")
    if against is not None and not isinstance(against, Model):
        against = on_disk(against)
    length = min(length, model.decoder.context)
    if against is not None:
        length = min(length, against.decoder.context)
    token_windows = windows_of(model.tokenizer, text, windows, length)
    if against is not None:
        original_windows = windows_of(against.tokenizer, text, windows, length)
        same_tokens = np.array_equal(original_windows, token_windows)
        if against.vocabulary != model.vocabulary or not same_tokens:
            raise GizquantError("the two models have different tokens; compare with the original")
    means = []
    for tokens in progress(token_windows):
        logits = model.logits_as_generated(tokens[None], activations, cache)
        original_logits = logits if against is None else against.logits(tokens[None])
        means.append(np.asarray(_window_means(logits, original_logits, tokens)))
        del logits, original_logits
        if np.isnan(means[-1]).any():
            raise GizquantError(NOT_FINITE)
    loss, original_loss, kl, agreement = np.mean(means, axis=0, dtype=float).tolist()
    if against is None:
        return Scores(token_windows.size, _perplexity(loss))
    return Scores(token_windows.size, _perplexity(loss), _perplexity(original_loss), kl, agreement)
