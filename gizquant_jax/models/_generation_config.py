"""The settings of generation: the caller's, and for the rest those of the model's files."""

import json
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gizquant_jax._io.checkpoint import GGUFKeys
from gizquant_jax.errors import GizquantError
from gizquant_jax.models._model import Model
from gizquant_jax.models._sampling import Sampler
from gizquant_jax.models._settings import Settings

_FILE = "generation_config.json"
_TRANSFORMERS_TOP_K = 50
_OF_SAMPLING = ("top_k", "top_p", "min_p")
_GGUF_PREFIX = "general.sampling."
_GGUF_SPELLINGS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_LLAMA_CPP_PENALTY_TOKENS = 64

# For each key that would change the tokens and that we do not follow, the value that does nothing.
_UNFOLLOWED = {
    **dict.fromkeys(("min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("num_beams", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "constraints", "sequence_bias"), ()),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "dola_layers", "max_time")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
    "token_healing": False,
    "penalty_last_n": -1,  # GGUF's. Our penalty counts all earlier tokens.
}
_UNFOLLOWED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_UNFOLLOWED_IN_SAMPLING |= {"sequence": None, "xtc_probability": 0, "mirostat": 0}  # GGUF's.


class Choices(NamedTuple):
    """How tokens are picked, and when an answer ends."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    stop: tuple[str, ...]
    max_tokens: int | None
    max_length: int | None
    """Of prompt and answer together. It counts only without `max_tokens`."""

    def sampler(self, sequences: Sequence[Sequence[int]], vocabulary: int, seed: int) -> Sampler:
        seen = np.zeros((len(sequences), vocabulary), bool)
        for row, tokens in zip(seen, sequences, strict=True):
            row[list(tokens)] = True
        limits = {"top_k": self.top_k, "top_p": self.top_p, "min_p": self.min_p}
        penalty = {"repetition_penalty": self.repetition_penalty, "seen": seen}
        return Sampler.of(self.temperature, seed, **limits, **penalty)  # type: ignore[arg-type]


def _of_gguf(keys: GGUFKeys) -> dict[str, Any]:
    """Its sampling keys, as a generation_config.json would have them."""
    own = {key: value for key, (_, value) in keys.items() if key.startswith(_GGUF_PREFIX)}
    names = {_GGUF_PREFIX + spelling: name for name, spelling in _GGUF_SPELLINGS.items()}
    values = {names.get(key, key.removeprefix(_GGUF_PREFIX)): own[key] for key in own}
    if values.keys() & {"temperature", *_OF_SAMPLING}:
        values = {"do_sample": True, "top_k": 0} | values
    if values.get("penalty_last_n") == 0:
        values.pop("repetition_penalty", None)
    if values.get("repetition_penalty", 1) == 1:
        values.pop("penalty_last_n", None)
    else:
        values.setdefault("penalty_last_n", _LLAMA_CPP_PENALTY_TOKENS)
    return values


def _of_model(model: Model) -> tuple[dict[str, Any], str, dict[str, str]]:
    """Its settings, and how to name them. A GGUF's own keys rule, whatever lies beside it."""
    origin = model.origin
    if origin is not None and origin.gguf_keys:
        return _of_gguf(origin.gguf_keys), _GGUF_PREFIX, _GGUF_SPELLINGS
    text = b"{}" if origin is None else origin.sidecars.get(_FILE, b"{}")
    return json.loads(text), f"{_FILE}'s ", {}  # `load` has read it once, for the end tokens.


def _refuse_unfollowed(settings: Settings, neutral_values: dict[str, Any]) -> None:
    for key, neutral in neutral_values.items():
        if settings.get(key) not in (None, neutral, []):
            raise GizquantError(
                f"{settings.describe(key)} is not supported; remove it, or ignore the model's "
                "settings with --no-generation-config or `generation_config=False`"
            )


def choices_of(model: Model, follows_config: bool, **chosen: Any) -> Choices:
    """`chosen` has fields of `Choices`, with None for each that the caller has left open."""
    values, prefix, spellings = _of_model(model) if follows_config else ({}, "", {})
    if chosen.get("repetition_penalty") is not None:
        values.pop("penalty_last_n", None)
    settings = Settings(values, prefix, spellings)

    def number(
        name: str, default: Any, kind: type, is_valid: Any, expected: str, key: str = ""
    ) -> Any:
        is_chosen = chosen.get(name) is not None
        value = chosen[name] if is_chosen else settings.get(key or name, default)
        if value is None or (isinstance(value, kind) and is_valid(value)):
            return value
        if is_chosen:
            raise GizquantError(f"{name} is {expected}, not {value!r}")
        raise settings.invalid(key or name, expected)

    def count(name: str, default: int | None, key: str = "") -> Any:
        return number(
            name, default, numbers.Integral, lambda n: n >= 0, "a whole number from 0 up", key
        )

    samples = settings.flag("do_sample", False)
    temperature = 0.0
    if samples or chosen.get("temperature") is not None:
        temperature = number("temperature", 1.0, numbers.Real, lambda t: t >= 0, "0 or more")
    _refuse_unfollowed(settings, _UNFOLLOWED | (_UNFOLLOWED_IN_SAMPLING if temperature else {}))
    if not temperature:  # As in transformers, these then mean nothing, whatever their values.
        values = {key: value for key, value in values.items() if key not in _OF_SAMPLING}
        settings = Settings(values, prefix, spellings)
    stop = chosen.get("stop") or settings.get("stop_strings", ())
    stop = [stop] if isinstance(stop, str) else stop
    if not isinstance(stop, list | tuple) or not all(
        isinstance(each, str) and each for each in stop
    ):
        raise GizquantError(
            f"stop strings are one or more texts, none of them empty, not {stop!r:.200}"
        )
    return Choices(
        temperature=temperature,
        top_k=count("top_k", _TRANSFORMERS_TOP_K if samples else 0),
        top_p=number("top_p", 1.0, numbers.Real, lambda p: 0 < p <= 1, "above 0 and at most 1"),
        min_p=number("min_p", 0.0, numbers.Real, lambda p: 0 <= p <= 1, "from 0 to 1"),
        repetition_penalty=number(
            "repetition_penalty", 1.0, numbers.Real, lambda p: 0 < p < math.inf, "above 0"
        ),
        stop=tuple(stop),
        max_tokens=count("max_tokens", None, "max_new_tokens"),
        max_length=count("max_length", None),
    )
