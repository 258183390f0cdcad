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

    def __init__(
        self, model: Model, prompt: Sequence[int], steps: Iterator[np.ndarray], ends: set[int]
    ) -> None:
        self.prompt_tokens = len(prompt)
        self.prompt_seconds = 0.0
        """Until the first token."""
        self.answer_tokens = 0
        """After the first, which comes with the prompt. An end token counts."""
        self.answer_seconds = 0.0
        self._pieces = model.tokenizer.stream(prompt, self._until_end(steps, ends))

    def __next__(self) -> str:
        return next(self._pieces)

    def _until_end(self, steps: Iterator[np.ndarray], ends: set[int]) -> Iterator[int]:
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


def _prompt_and_ends(model: Model, prompt: str, chat: bool) -> tuple[list[int], set[int]]:
    tokenizer = model.tokenizer
    if not chat:
        only_begin = [] if tokenizer.begin is None else [tokenizer.begin]
        return tokenizer.encode(prompt) or only_begin, set(tokenizer.ends)
    if model.chat_template is None:
        raise GizquantError("this model has no chat template; open it with `models.load`")
    template = model.chat_template()
    named_ends = map(tokenizer.inner.token_to_id, template.end_tokens)
    ends = {*tokenizer.ends, *(token for token in named_ends if token is not None)}
    # A template spells out the first token itself.
    return tokenizer.encode(template.render(prompt), begin=False), ends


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
    """The text that follows a prompt, piece by piece. A temperature of 0 takes the likeliest token.

    Above 0, tokens are drawn from the likeliest ones whose probabilities add up to `top_p`. With
    `chat`, the prompt is a user's message in the model's own template. `activations` is as for
    `linear`.

        print("".join(generate(load("gpt2-q4"), "The capital of France is")))
    """
    tokens, ends = _prompt_and_ends(model, prompt, chat)
    if not tokens or not temperature >= 0:
        raise GizquantError("generating needs a prompt, and a temperature of 0 or more")
    if not 0 < top_p <= 1:
        raise GizquantError(f"top_p is above 0 and at most 1, not {top_p}")
    context = model.config.context
    if len(tokens) + max_tokens > context:
        raise GizquantError(
            f"the prompt's {len(tokens)} tokens and {max_tokens} more pass the model's {context}; "
            "shorten the prompt, or ask for fewer"
        )
    prompts = checked_tokens(model.config, model.params["token_embd.weight"].shape[0], [tokens])
    decoder = _sampling.CachedDecoder(model.config, model.outer, model.params["blk"], activations)
    steps = _sampling.sample(decoder, prompts, max_tokens, temperature, top_p, seed)
    return Generation(model, tokens, steps, ends)
