"""The user's formats and patterns, as they apply to the tensors of one checkpoint."""

import dataclasses
import fnmatch
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from gizquant_jax._core.numbers import FLOAT_DTYPES
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.registry import FormatLike, parse_format
from gizquant_jax.errors import GizquantError

_Value = TypeVar("_Value")
_WILDCARDS = re.compile(r"[*?]|\[.*\]", re.DOTALL)
_GRAM_LENGTH = 5
"""Long enough to hold a layer's or an expert's number together with the dots around it."""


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


def _grams(text: str) -> set[str]:
    """The substrings of one fixed length."""
    return {text[start : start + _GRAM_LENGTH] for start in range(len(text) - _GRAM_LENGTH + 1)}


class NameIndex:
    """Finds the names that match a shell pattern, without trying each of them.

    A name can match only if it has every substring of the pattern's literal parts. So only the
    names with the rarest of those are tried, and a rule for each tensor takes linear time.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)

    @functools.cached_property
    def _names_by_gram(self) -> dict[str, list[str]]:
        names_by_gram = defaultdict(list)
        for name in self._names:
            for gram in _grams(f"\0{name}\0"):
                names_by_gram[gram].append(name)
        return dict(names_by_gram)

    def matching(self, pattern: str) -> list[str]:
        """A name that has brackets in it also matches itself."""
        itself = [pattern] if pattern in self._names else []
        literals = _WILDCARDS.split(f"\0{pattern}\0")  # These marks stand for a name's two ends.
        if len(literals) == 1:
            return itself
        groups = [self._names_by_gram.get(gram, []) for text in literals for gram in _grams(text)]
        candidates = min(groups, key=len) if groups else self._names
        return list(dict.fromkeys([*itself, *fnmatch.filter(candidates, pattern)]))


def first_matches(
    patterns: Sequence[tuple[str, _Value]], tensor_of: Mapping[str, str]
) -> dict[str, Match[_Value]]:
    """For each tensor, the first pattern that matches one of its names, which `tensor_of` lists."""
    index = NameIndex(tensor_of)
    matches: dict[str, Match[_Value]] = {}
    for pattern, value in patterns:
        matching = index.matching(pattern)
        if not matching:
            raise GizquantError(
                f"the pattern {pattern!r} matches no tensor; it has to match a whole name, as in "
                "'*.mlp.*', and `gizquant inspect` lists the names"
            )
        for name in matching:
            matches.setdefault(tensor_of[name], Match(pattern, value))
    return matches
