"""Turning a stream of picked tokens into each sequence's text."""

import collections
from collections.abc import Iterator, Sequence

import numpy as np

from gizquant_jax.errors import GizquantError
from gizquant_jax.models._sampling import NOT_FINITE, Picked
from gizquant_jax.models._stopwatch import Stopwatch
from gizquant_jax.models._tokenizer import Tokenizer


class Generation(Iterator[str]):
    """The text that follows one prompt, piece by piece. The model runs as it is read.

    Its attributes describe what has been generated so far.

    Attributes:
        text: All of the answer's text.
        tokens: The answer's tokens, including an end token and those of a stop string.
        log_probabilities: The model's own for each of them, before any temperature or penalty.
        prompt_tokens: How many tokens were read.
        prompt_seconds: The time until the first token, without compiling.
        answer_tokens: How many tokens came after the first.
        answer_seconds: The time that those took, likewise.
        compiling_seconds: The time for compiling, or for loading compiled programs.

    Example:
        >>> model = gq.models.load("openai-community/gpt2")
        >>> generation = gq.models.generate(model, "Paris is", max_tokens=1)
        >>> "".join(generation) == generation.text, len(generation.log_probabilities)
        (True, 1)
    """

    def __init__(
        self, batch: "_Batch", tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str]
    ) -> None:
        self.text = ""
        self.tokens: list[int] = []
        self.log_probabilities: list[float] = []
        self.prompt_tokens = len(prompt)
        self.prompt_seconds = self.answer_seconds = self.compiling_seconds = 0.0
        self.answer_tokens = 0
        self._batch, self._ends, self._stop = batch, tokenizer.ends, stop
        self._decode = tokenizer.decoder_after(prompt)
        self._held_back = ""
        self._unread: collections.deque[str] = collections.deque()
        self._is_finished = False

    def __next__(self) -> str:
        while not self._unread and not self._is_finished:
            self._batch.step()
        if not self._unread:
            raise StopIteration
        return self._unread.popleft()

    def _add(self, token: int, log_probability: float, watch: Stopwatch) -> None:
        if np.isnan(log_probability):
            raise GizquantError(NOT_FINITE)
        self.compiling_seconds += watch.compiling_seconds
        if self.tokens:
            self.answer_tokens += 1
            self.answer_seconds += watch.running_seconds
        else:
            self.prompt_seconds = watch.running_seconds
        self.tokens.append(token)
        self.log_probabilities.append(log_probability)
        if token in self._ends:
            return self._finish()
        text = self._held_back + self._decode(token)
        if stops := [text.index(each) for each in self._stop if each in text]:
            self._held_back = text[: min(stops)]
            return self._finish()
        # Text that may be the start of a stop string waits for the next tokens.
        starts = (
            at for at in range(len(text)) if any(each.startswith(text[at:]) for each in self._stop)
        )
        safe = next(starts, len(text))
        self._held_back = text[safe:]
        return self._release(text[:safe])

    def _release(self, piece: str) -> None:
        if piece:
            self.text += piece
            self._unread.append(piece)

    def _finish(self) -> None:
        self._release(self._held_back)
        self._held_back, self._is_finished = "", True


class _Batch:
    """Reading any of its generations advances them all."""

    def __init__(self, picks: Iterator[Picked]) -> None:
        self.picks = picks
        self.generations: list[Generation] = []

    def step(self) -> None:
        with Stopwatch() as watch:
            picked = next(self.picks, None)
        for row, generation in enumerate(self.generations):
            if picked is None:
                generation._finish()
            elif not generation._is_finished:
                generation._add(
                    int(picked.tokens[row]), float(picked.log_probabilities[row]), watch
                )
        if all(generation._is_finished for generation in self.generations):
            self.picks = iter(())  # This frees the cache.


def generations_of(
    picks: Iterator[Picked],
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]],
    stop: Sequence[str],
) -> list[Generation]:
    batch = _Batch(picks)
    batch.generations = [Generation(batch, tokenizer, prompt, stop) for prompt in prompts]
    return list(batch.generations)
