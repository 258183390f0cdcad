"""Loading the compiled library, and calling its handlers."""

import ctypes
import functools
import itertools
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from gizquant_jax._backends.native import sources
from gizquant_jax._backends.native.cpu_quota import cpu_quota

_HANDLERS = ("linear", "encode", "viterbi", "trellis_linear")
_FILE = "gizquant_jax/_backends/native/_kernels*.so"
_IS_CHECKOUT = bool(sources.UNITS)
"""An installed package has no C++, so its library cannot be stale."""


class Library(NamedTuple):
    instruction_sets: tuple[str, ...] = ()
    """Those that this CPU runs, slowest first."""
    unsupported_reason: str | None = None
    """Why there are none, if so."""


class Call(NamedTuple):
    """A call of a handler, with its arguments by name. An array has three axes, stack first."""

    handler: str
    operands: Mapping[str, Array | np.ndarray | None]
    """Those that are None are left out."""
    results: Mapping[str, ShapeDtypeStruct]
    options: Mapping[str, int | str]

    def run(self, instruction_set: str | None = None) -> list[Array]:
        """The results in their order, by default from the fastest instruction set."""
        operands = {name: array for name, array in self.operands.items() if array is not None}
        # XLA passes arrays by position, so an attribute gives the position of each name.
        positions = {name: index for index, name in enumerate([*operands, *self.results])}
        attributes: dict[str, Any] = {
            name: value if isinstance(value, str) else np.int64(value)
            for name, value in {**positions, **self.options, "handler": self.handler}.items()
        }
        attributes["instruction_set"] = instruction_set or load().instruction_sets[-1]
        handler = jax.ffi.ffi_call(f"gizquant_{self.handler}", list(self.results.values()))
        return list(handler(*operands.values(), **attributes))


@functools.cache
def load() -> Library:
    """Register the handlers with XLA, or else warn. Either happens once."""
    roots = [Path(__file__).parents[3]]
    if _IS_CHECKOUT:  # Python imports a clone that it starts in, but pip put the library elsewhere.
        roots += map(Path, sys.path)
    unsupported_reason = "the native library was not built; reinstall with a C++17 compiler at hand"
    for path in itertools.chain.from_iterable(root.glob(_FILE) for root in roots):
        try:
            return _register(ctypes.CDLL(str(path)))
        except (OSError, jax.errors.JaxRuntimeError) as error:
            unsupported_reason = (
                f"the native library {path} does not load ({error}); reinstall to rebuild it"
            )
    warnings.warn(
        f"XLA's slower path serves packed weights on this CPU, because {unsupported_reason}, or "
        "set GIZQUANT_IMPLEMENTATION=xla to do without it",
        stacklevel=1,
    )
    return Library(unsupported_reason=unsupported_reason)


def _register(library: ctypes.CDLL) -> Library:
    library.gizquant_source_digest.restype = ctypes.c_uint64
    if _IS_CHECKOUT and library.gizquant_source_digest() != sources.digest():
        raise OSError("it was built from other sources")
    capsule = jax.ffi.pycapsule(library.gizquant_call)
    for handler in _HANDLERS:  # A name for each tells them apart in programs and profiles.
        jax.ffi.register_ffi_target(f"gizquant_{handler}", capsule, platform="cpu")
    if threads := cpu_quota():
        library.gizquant_limit_threads(ctypes.c_int64(threads))
    name_of = library.gizquant_instruction_set
    name_of.argtypes, name_of.restype = [ctypes.c_size_t], ctypes.c_char_p
    names = itertools.takewhile(bool, map(name_of, itertools.count()))
    return Library(tuple(name.decode() for name in names))
