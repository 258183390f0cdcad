"""Regular expressions from a config, matched against layers' names in bounded time."""

import math
import time
from collections.abc import Iterable, Iterator

import regex

from gizquant_jax.errors import GizquantError

_SPARE_SECONDS = 1.0
_SECONDS_PER_MATCH = 1e-4
"""A usual match takes a twentieth of this."""
_MAX_UNROLLED_LENGTH = 1_000_000
_CHOICE = regex.compile(r"[*+?{|]")
"""Without one of these, a match cannot backtrack."""
_REPEAT = regex.compile(r"(\)\s*)?(?:\+|\{\s*(\d{1,9}))")


def _unrolled_length(pattern: str) -> float:
    """A bound on its compiled size. What `{n}` or `+` repeats is copied, and groups may nest."""
    repeats = [(group_end, float(count or 1) + 1) for group_end, count in _REPEAT.findall(pattern)]
    of_groups = math.prod(copies for group_end, copies in repeats if group_end)
    of_characters = max((copies for group_end, copies in repeats if not group_end), default=1)
    return len(pattern) * of_groups * of_characters


def _compiled(pattern: str) -> regex.Pattern[str]:
    if _unrolled_length(pattern) > _MAX_UNROLLED_LENGTH:  # Compiling has no timeout.
        raise GizquantError(f"the config's pattern {pattern!r:.200} repeats too much; simplify it")
    try:
        return regex.compile(pattern)
    except (regex.error, ValueError, RecursionError) as error:
        raise GizquantError(
            f"the config's pattern {pattern!r:.200} is invalid ({error}); mend it"
        ) from None


class Patterns:
    """A config's patterns, which share one allowance of CPU time for all of its layers."""

    def __init__(self, keys: Iterable[str], prefix: str) -> None:
        """Each key is a pattern, perhaps after `prefix`."""
        self._compiled = {key: _compiled(key.removeprefix(prefix)) for key in keys}
        self._timed = {key for key in self._compiled if _CHOICE.search(key.removeprefix(prefix))}
        self._seconds_left = _SPARE_SECONDS

    def matching(self, layer: str) -> Iterator[str]:
        """The keys whose patterns match the start of a layer's name, in their order."""
        for key, pattern in self._compiled.items():
            # A mixture may have a plain name for each expert, and a clock costs more than those do.
            if self._timed_match(key, layer) if key in self._timed else pattern.match(layer):
                yield key

    def _timed_match(self, key: str, layer: str) -> bool:
        start = time.thread_time()
        try:
            match = self._compiled[key].match(layer, timeout=_SPARE_SECONDS)
            self._seconds_left += _SECONDS_PER_MATCH - (time.thread_time() - start)
        except (TimeoutError, MemoryError):
            self._seconds_left = -math.inf
        if self._seconds_left < 0:
            raise GizquantError(
                f"the config's pattern {key!r:.200} takes too long to match; simplify it"
            )
        return match is not None
