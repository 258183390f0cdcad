"""A chat that keeps its KV cache from turn to turn."""

import itertools
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gizquant_jax._attention.pages import CacheFormat
from gizquant_jax.errors import GizquantError
from gizquant_jax.models._answers import Generation, generations_of
from gizquant_jax.models._cached_decoder import PIECE_SIZES, CachedDecoder, Snapshot
from gizquant_jax.models._compiling import Activations
from gizquant_jax.models._generation import rendered
from gizquant_jax.models._generation_config import Choices
from gizquant_jax.models._model import Model, checked_tokens
from gizquant_jax.models._sampling import Picked

_PIECE_SIZES = PIECE_SIZES[1:]
"""Each is run once at the start, which for the largest would take long."""
_MAX_TOKENS = 1024


def _goes_on_from(tokens: list[int], start: list[int]) -> bool:
    return len(tokens) > len(start) and tokens[: len(start)] == start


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
        self._model, self._choices = model, choices
        self._options, self._seed = template_options, seed
        self._context = min(context, model.decoder.context)
        self._max_tokens = min(choices.max_tokens or _MAX_TOKENS, self._context // 2)
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[tuple[str, Generation]] = []
        self._render("Hello")  # A model without a template is refused before any compiling.
        self._decoder = CachedDecoder(
            model.decoder, model.outer, model.params["blk"], activations, cache, _PIECE_SIZES
        )
        self._rewrites_turns = False
        """Whether the template was seen to give a turn otherwise than the model had it."""
        self._kept: Snapshot | None = None
        """If so, the cache as it was before the part that the template will change."""
        self._warm_up()

    def _warm_up(self) -> None:
        """Run each size of piece, both as a prompt's first and as a later one."""
        self._forget()
        self._decoder.restore(self._decoder.snapshot())
        no_ends = [-1] * len(self._model.tokenizer.ends)
        for length in (1, _PIECE_SIZES[0] + 1, 2 * _PIECE_SIZES[0]):
            if length + 2 <= self._context:
                list(self._picks([0] * length, 2, no_ends))
                self._forget()

    def _forget(self) -> None:
        self._decoder.clear()
        self._decoder.reserve(1, self._context)

    @property
    def _cached(self) -> list[int]:
        return self._decoder.sequences[0]

    def _render(self, *following: str) -> str:
        """The turns so far, and then these messages, of the user and the assistant in turn."""
        earlier = [text for question, answer in self._turns for text in (question, answer.text)]
        messages = [
            {"role": role, "content": text}
            for role, text in zip(itertools.cycle(("user", "assistant")), [*earlier, *following])
        ]
        return rendered(self._model, [*self._opening, *messages], self._options)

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

    def _lasting_length(self, message: str, tokens: list[int]) -> int:
        """How many of a turn's first tokens the template will still give in the next turn."""
        later = self._model.tokenizer.encode(self._render(message, "Yes", "Why?"), begin=False)
        are_equal = map(operator.eq, tokens[:-1], later)
        return sum(itertools.takewhile(bool, are_equal))

    def _rewind_for(self, tokens: list[int]) -> None:
        """Leave in the cache only tokens that these go on from."""
        if not _goes_on_from(tokens, self._cached):
            self._rewrites_turns = True
            self._forget()
        kept = self._kept.sequences[0] if self._kept else []
        if self._kept and len(kept) > len(self._cached) and _goes_on_from(tokens, kept):
            self._decoder.restore(self._kept)

    def _picks(
        self, tokens: list[int], count: int, ends: Sequence[int], lasting: int = 0
    ) -> Iterator[Picked]:
        """The cache is also kept as it is after the first `lasting` tokens."""
        self._seed += 1
        sampler = self._choices.sampler([tokens], self._model.vocabulary, self._seed)
        try:
            if lasting > len(self._cached):
                self._kept = None  # Its memory is needed for the next one.
                self._decoder.read([tokens[len(self._cached) : lasting]])
                self._kept = self._decoder.snapshot()
            yield from self._decoder.sample([tokens[len(self._cached) :]], sampler, count, ends)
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
            self._forget()
        checked_tokens(self._model.decoder, self._model.vocabulary, [tokens])
        self._rewind_for(tokens)
        lasting = self._lasting_length(message, tokens) if self._rewrites_turns else 0
        picks = self._picks(tokens, self._max_tokens, self._model.tokenizer.ends, lasting)
        [generation] = generations_of(picks, self._model.tokenizer, [tokens], self._choices.stop)
        generation.prompt_tokens -= len(self._cached)
        self._turns.append((message, generation))
        return generation
