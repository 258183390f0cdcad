"""The kinds of value that options take, and the options that commands share."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from gizquant_jax.errors import GizquantError

MAX_TEXT = 1 << 24
"""The characters that are read from the start of a text."""


def size(text: Any) -> int:
    """Bytes, from "60MB", "1.5 GiB" or a plain number."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(text).strip().lower())
    if not match:
        raise click.BadParameter(f"{text!r} is no size; write it like 60MB or 1.5GiB")
    power = " kmgt".index(match[2] or " ")
    return int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)


def rule(text: str) -> tuple[str, str]:
    """A pattern and its value. A format's options may hold further equals signs."""
    pattern, equals, value = text.partition("=")
    if not (pattern.strip() and equals and value):
        raise click.BadParameter(f"{text!r} is not PATTERN=VALUE")
    return pattern.strip(), value


def axes(text: str) -> tuple[str, tuple[int, ...]]:
    pattern, value = rule(text)
    return pattern, tuple(int(axis) for axis in value.split(","))


def read_text(name: str) -> str:
    path = Path(name).expanduser()
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text or not text.strip():
        raise GizquantError(f"{path} is empty, or is not UTF-8 text; save the text as UTF-8")
    return text


tokenizer_option = click.option(
    "--tokenizer", metavar="FILE", help="A tokenizer.json to use in place of the model's own."
)


activations_option = click.option(
    "--activations",
    type=click.Choice(["int8"], case_sensitive=False),
    help="Round the inputs of packed products, which is faster on a CPU.",
)
