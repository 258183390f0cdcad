"""The kinds of value that options take, and the options that commands share."""

import errno
import re
from decimal import Decimal
from pathlib import Path

import click

from gizquant_jax._convert import text as text_file
from gizquant_jax.errors import GizquantError


def size(text: str | int) -> int:
    """Bytes, from "60MB", "1.5 GiB" or a plain number."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(text).strip().lower())
    if not match:
        raise click.BadParameter(f"{text!r} is no size; write it like 60MB or 1.5GiB")
    number, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Decimal(number) * base**power)


def rule(text: str) -> tuple[str, str]:
    """A pattern and its value. A format's options may hold further equals signs."""
    pattern, equals, value = text.partition("=")
    if not (pattern.strip() and equals and value):
        raise click.BadParameter(f"{text!r} is not PATTERN=VALUE")
    return pattern.strip(), value


def axes(text: str) -> tuple[str, tuple[int, ...]]:
    """A pattern and the axes after it, as in "*.out=0,1"."""
    pattern, value = rule(text)
    return pattern, tuple(int(axis) for axis in value.split(","))


def path(name: str | Path) -> Path:
    """A path with its `~` expanded. It need not exist, but it has to lead somewhere."""
    try:
        expanded = Path(name).expanduser()
    except RuntimeError:
        raise GizquantError(f"{name}: there is no such home folder; write the whole path") from None
    try:
        expanded.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise GizquantError(f"{name}: its links form a loop; mend or remove them") from None
    return expanded


def source(name: str) -> str:
    """A path or a hub id, as it was given."""
    path(name)
    return name


def read_text(name: str) -> str:
    return text_file.read(path(name))


adapters_option = click.option(
    "--adapters", metavar="FOLDER", help="A LoRA adapter of PEFT's to apply."
)
tokenizer_option = click.option(
    "--tokenizer",
    type=source,
    metavar="FILE",
    help="A tokenizer.json to use in place of the model's own.",
)


activations_option = click.option(
    "--activations",
    type=click.Choice(["int8", "float"], case_sensitive=False),
    help="What packed weights multiply. [default: on a CPU, int8 where it costs little]",
)

cache_format = click.Choice(["q8", "q4", "bfloat16", "float32"], case_sensitive=False)
