"""Reading a text to calibrate or to evaluate on."""

from pathlib import Path

from gizquant_jax.errors import GizquantError

MAX_TEXT = 1 << 24
"""The characters that are read from the start of a text."""


def read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text or not text.strip():
        raise GizquantError(f"{path} is empty, or is not UTF-8 text; save the text as UTF-8")
    return text
