"""A chat that keeps its KV cache from turn to turn."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gizquant_jax._attention.pages import CacheFormat
from gizquant_jax.errors import GizquantError
from gizquant_jax.models._answers import Generation, generations_of
from gizquant_jax.models._cached_decoder import PIECE_SIZES, CachedDecoder
from gizquant_jax.models._compiling import Activations
from gizquant_jax.models._generation import rendered
from gizquant_jax.models._generation_config import Choices
from gizquant_jax.models._model import Model, checked_tokens
from gizquant_jax.models._sampling import Picked

_PIECE_SIZES = PIECE_SIZES[1:]
"""Each is run once at the start, which for the largest would take long."""
_MAX_TOKENS = 1024


class Conversation:
    """It compiles all that it needs when it is made, so that no turn has to."""

    def __init__(
        self,
        model: Model,
        choices: Choices,
        *,
        context: int,
        system: str | None = None,
        template_options: Mapping[str, Any] | None = None,
        seed: int = 0,
        activations: Activations = None,
        cache: CacheFormat = "q8",
    ) -> None:
        self._model, self._choices, self._options, self._seed = (
            model,
            choices,
            template_options,
            seed,
        )
        self._context = min(context, model.decoder.context)
        self._max_tokens = min(choices.max_tokens or _MAX_TOKENS, self._context // 2)
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[tuple[str, Generation]] = []
        self._render("Hello")  # A model without a template is refused before any compiling.
        self._decoder = CachedDecoder(
            model.decoder, model.outer, model.params["blk"], activations, cache, _PIECE_SIZES
        )
        self._forget()
        for length in (
            1,
            _PIECE_SIZES[0] + 1,
            2 * _PIECE_SIZES[0],
        ):  # As a first piece or a later one.
            if length + 2 <= self._context:
                list(self._picks([0] * length, 2, [-1] * len(model.tokenizer.ends)))
                self._forget()

    def _forget(self) -> None:
        self._decoder.clear()
        self._decoder.reserve(1, self._context)

    @property
    def _cached(self) -> list[int]:
        return self._decoder.sequences[0]

    def _render(self, message: str) -> str:
        messages = list(self._opening)
        for question, answer in self._turns:
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": answer.text})
        return rendered(
            self._model, [*messages, {"role": "user", "content": message}], self._options
        )

    def _tokens(self, message: str) -> list[int]:
        """Those of the whole conversation. They start with the cached ones if their text allows."""
        text, tokenizer = self._render(message), self._model.tokenizer
        tokens = tokenizer.encode(text, begin=False)
        # A model may spell its answer in other tokens than the tokenizer would.
        cached_text = tokenizer.inner.decode(self._cached, skip_special_tokens=False)
        if tokens[: len(self._cached)] != self._cached and text.startswith(cached_text):
            joined = self._cached + tokenizer.encode(text[len(cached_text) :], begin=False)
            if tokenizer.inner.decode(joined, skip_special_tokens=False) == text:
                return joined
        return tokens

    def _picks(self, tokens: list[int], count: int, ends: Sequence[int]) -> Iterator[Picked]:
        new_tokens, self._seed = tokens[len(self._cached) :], self._seed + 1
        sampler = self._choices.sampler([tokens], self._model.vocabulary, self._seed)
        try:
            yield from self._decoder.sample([new_tokens], sampler, count, ends)
        except KeyboardInterrupt:  # Only some blocks may have the last token.
            self._forget()
            raise

    def answer(self, message: str) -> Generation:
        """The answer to the user's next message. As much as is read joins the conversation."""
        turns, room = self._turns, self._context - self._max_tokens
        tokens = self._tokens(message)
        while len(tokens) > room and self._turns:
            # Dropping half at once makes it rare that everything has to be read again.
            self._turns = self._turns[len(self._turns) // 2 + 1 :]
            tokens = self._tokens(message)
        if len(tokens) > room:
            self._turns = turns
            raise GizquantError(
                f"this message makes {len(tokens)} tokens, and there is room for {room}; shorten "
                "it, raise --context or lower --max-tokens"
            )
        if dropped := len(turns) - len(self._turns):
            warnings.warn(
                f"the context is full, so the first {dropped} turns are forgotten", stacklevel=1
            )
        checked_tokens(self._model.decoder, self._model.vocabulary, [tokens])
        if (
            tokens[:-1][: len(self._cached)] != self._cached
        ):  # A template may rewrite earlier turns.
            self._forget()
        picks = self._picks(tokens, self._max_tokens, self._model.tokenizer.ends)
        [generation] = generations_of(picks, self._model.tokenizer, [tokens], self._choices.stop)
        generation.prompt_tokens -= len(self._cached)
        self._turns.append((message, generation))
        return generation
