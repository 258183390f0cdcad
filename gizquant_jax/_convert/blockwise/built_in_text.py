"""The built-in calibration text, as a model's tokens."""

import dataclasses
import tomllib
from pathlib import Path

import numpy as np

from gizquant_jax.errors import GizquantError
from gizquant_jax.models._chat import ChatTemplate
from gizquant_jax.models._tokenizer import Tokenizer

TOKENS = 2048

_FIXED_DATE = "{% macro strftime_now(pattern) %}2025-01-15{% endmacro %}"
"""Some templates quote today's date, which would give another result on every day."""


def _dialogue(
    question: str, answer: str, tokenizer: Tokenizer, template: ChatTemplate | None
) -> list[int]:
    if template is None:
        return tokenizer.encode(f"Q: {question}\nA: {answer}\n\n", begin=False)
    template = dataclasses.replace(template, source=_FIXED_DATE + template.source)
    tokens = tokenizer.encode(template.render(question) + answer, begin=False)
    return [*tokens, *tokenizer.ends[:1]]


def windows(tokenizer: Tokenizer, template: ChatTemplate | None, length: int) -> np.ndarray:
    """About `TOKENS` tokens, as `[windows, length]`. Dialogue is put in the chat template."""
    passages = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    tokens = []
    for passage in passages["passages"]:
        if "question" in passage:
            whole = _dialogue(passage["question"], passage["text"], tokenizer, template)
        else:
            whole = tokenizer.encode(passage["text"] + "\n\n", begin=False)
        tokens += whole[: passage["tokens"]]
    begin = tokenizer.encode("")
    if tokens[: len(begin)] == begin:  # The template has put it there.
        del tokens[: len(begin)]
    stride = length - len(begin)
    if not 0 < stride <= len(tokens):
        raise GizquantError(f"its tokenizer makes only {len(tokens)} tokens of the built-in text")
    starts = range(0, len(tokens) - stride + 1, stride)[: TOKENS // length]
    return np.array([begin + tokens[start : start + stride] for start in starts], np.int32)
