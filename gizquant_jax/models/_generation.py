"""From a prompt to the text that follows it."""

import time
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from gizquant_jax.errors import GizquantError
from gizquant_jax.models import _sampling
from gizquant_jax.models._model import Model, checked_tokens


class Generation(Iterator[str]):
    """The text, piece by piece, and how long its tokens have taken so far, compiling included."""

    def __init__(self, model: Model, prompt: Sequence[int], steps: Iterator[np.ndarray]) -> None:
        self.prompt_tokens = len(prompt)
        self.prompt_seconds = 0.0
        """Until the first token."""
        self.answer_tokens = 0
        """After the first, which comes with the prompt. An end token counts."""
        self.answer_seconds = 0.0
        self._pieces = model.tokenizer.stream(prompt, self._until_end(steps, model.tokenizer.ends))

    def __next__(self) -> str:
        return next(self._pieces)

    def _until_end(self, steps: Iterator[np.ndarray], ends: Sequence[int]) -> Iterator[int]:
        resumed = time.perf_counter()
        for index, [token] in enumerate(steps):
            seconds = time.perf_counter() - resumed
            if index == 0:
                self.prompt_seconds = seconds
            else:
                self.answer_tokens += 1
                self.answer_seconds += seconds
            if token in ends:
                return
            yield int(token)
            resumed = time.perf_counter()


def _prompt_tokens(model: Model, prompt: str, chat: bool) -> list[int]:
    tokenizer = model.tokenizer
    if prompt != prompt.encode(errors="replace").decode():
        raise GizquantError("the prompt is not UTF-8; check the terminal's encoding")
    if not chat:
        only_begin = [] if tokenizer.begin is None else [tokenizer.begin]
        return tokenizer.encode(prompt) or only_begin
    if model.chat_template is None:
        raise GizquantError("this model has no chat template; open it with `models.load`")
    # A template spells out the first token itself.
    return tokenizer.encode(model.chat_template().render(prompt), begin=False)


def generate(
    model: Model,
    prompt: str,
    *,
    max_tokens: int = 64,
    temperature: float = 0.0,
    seed: int = 0,
    top_p: float = 1.0,
    chat: bool = False,
    activations: Literal["int8"] | None = None,
) -> Generation:
    """The text that follows a prompt, piece by piece, up to any of the model's end tokens.

    Args:
        model: As `load` gives it.
        prompt: The text to go on from.
        max_tokens: The most tokens to add.
        temperature: 0 takes the likeliest token. Above 0, tokens are drawn at random.
        seed: For those draws.
        top_p: Draw only from the likeliest tokens whose probabilities add up to this.
        chat: Take the prompt as a user's message, in the model's own chat template.
        activations: `"int8"` rounds the inputs of packed products, as in `linear`.

    Returns:
        An iterator of strings, which runs the model as it is read. It counts `prompt_tokens`,
        `prompt_seconds`, `answer_tokens` and `answer_seconds`.

    Raises:
        GizquantError: If the prompt and `max_tokens` pass the model's context, the chat template
            is missing or fails, or the logits are not finite.

    Example:
        >>> model = gq.models.load("openai-community/gpt2")
        >>> pieces = gq.models.generate(model, "The capital of France is", max_tokens=1)
        >>> text = "".join(pieces)
    """
    tokens = _prompt_tokens(model, prompt, chat)
    if not tokens or not temperature >= 0:
        raise GizquantError("generating needs a prompt, and a temperature of 0 or more")
    if not 0 < top_p <= 1:
        raise GizquantError(f"top_p is above 0 and at most 1, not {top_p}")
    context = model.decoder.context
    if len(tokens) + max_tokens > context:
        raise GizquantError(
            f"the prompt's {len(tokens)} tokens and {max_tokens} more pass the model's {context}; "
            "shorten the prompt, or ask for fewer"
        )
    prompts = checked_tokens(model.decoder, model.vocabulary, [tokens])
    decoder = _sampling.CachedDecoder(model.decoder, model.outer, model.params["blk"], activations)
    steps = _sampling.sample(decoder, prompts, max_tokens, temperature, top_p, seed)
    return Generation(model, tokens, steps)
