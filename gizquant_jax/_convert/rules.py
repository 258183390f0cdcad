"""The user's formats and patterns, as they apply to the tensors of one checkpoint."""

import dataclasses
import fnmatch
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from gizquant_jax._core.numbers import FLOAT_DTYPES
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.registry import FormatLike, parse_format
from gizquant_jax.errors import GizquantError

_Value = TypeVar("_Value")


@dataclasses.dataclass(frozen=True)
class Keep:
    """Copy a tensor as it is."""


@dataclasses.dataclass(frozen=True)
class Dense:
    """Decode a tensor, and cast it if there is a dtype."""

    dtype: str | None


Target = Format | Dense | Keep


class Match(NamedTuple, Generic[_Value]):
    pattern: str
    value: _Value


def parse_target(given: FormatLike, default_options: Mapping[str, str]) -> Target:
    """`default_options` has, by a format's name, options that a text may leave unsaid."""
    name, _, rest = str(given).strip().lower().partition(":")
    if name == "keep":
        return Keep()
    if name != "dense":
        if name in default_options:
            given = ":".join(filter(None, [name, default_options[name], rest]))
        scheme = parse_format(given)
        scheme.check_encodes()
        return scheme
    if rest and rest not in FLOAT_DTYPES:
        raise GizquantError(f"dense takes one of {', '.join(FLOAT_DTYPES)}, not {rest!r}")
    return Dense(rest or None)


def first_matches(
    patterns: Sequence[tuple[str, _Value]], spellings: Mapping[str, Sequence[str]]
) -> dict[str, Match[_Value]]:
    """For each tensor, the first pattern that matches one of the spellings of its name."""
    matches: dict[str, Match[_Value]] = {}
    for pattern, value in patterns:
        matching = [
            name
            for name, its_spellings in spellings.items()
            if pattern in its_spellings or fnmatch.filter(its_spellings, pattern)
        ]
        if not matching:
            raise GizquantError(
                f"the pattern {pattern!r} matches no tensor; it has to match a whole name, as in "
                "'*.mlp.*', and `gizquant inspect` lists the names"
            )
        for name in matching:
            matches.setdefault(name, Match(pattern, value))
    return matches
