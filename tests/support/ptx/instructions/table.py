"""Which function executes which opcode. An opcode must match a pattern whole, or it is refused."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from tests.support.ptx.faults import NotModelled

SHARED = r"shared(?:::cta)?"

_PATTERNS = []


class Operation(NamedTuple):
    run: Callable
    """Takes the `Threads` and the operands. It may give a mask of threads that must try again."""
    together: int
    """How many neighbouring threads must arrive before any of them goes on."""


def instruction(pattern, together=1):
    """The pattern's named groups become the function's keyword arguments."""

    def register(function):
        _PATTERNS.append((re.compile(pattern), function, together))
        return function

    return register


@functools.cache
def decode(opcode):
    for pattern, function, together in _PATTERNS:
        if match := pattern.fullmatch(opcode):
            return Operation(functools.partial(function, **match.groupdict()), together)
    raise NotModelled(f"the instruction {opcode}")
