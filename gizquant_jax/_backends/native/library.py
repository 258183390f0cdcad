"""Loading the compiled library, and calling its handlers."""

import ctypes
import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax import Array

from gizquant_jax._backends.native import sources
from gizquant_jax._backends.native.cpu_quota import cpu_quota

_HANDLERS = (
    "linear",
    "dense_linear",
    "encode",
    "viterbi",
    "trellis_linear",
    "append_to_cache",
    "attention",
)
_FILE = "gizquant_jax/_backends/native/_kernels*.so"
_IS_CHECKOUT = bool(sources.UNITS)
"""An installed package has no C++, so its library cannot be stale."""


class Library(NamedTuple):
    instruction_sets: tuple[str, ...] = ()
    """Those that this CPU runs, slowest first."""
    unsupported_reason: str | None = None
    """Why there are none, if so."""
    limit_threads: Callable[[int], None] = lambda _: None
    """Sets the most threads in a call."""

    @property
    def has_int8_products(self) -> bool:
        return bool(set(self.instruction_sets) - {"portable"})


class Call(NamedTuple):
    """A call of a handler, with its arguments by name. Each array is a stack of matrices."""

    handler: str
    operands: Mapping[str, Any]
    """Arrays, or lists of them. Those that are None are left out."""
    results: Mapping[str, Any]
    """Their shapes, likewise. A result with the name of an operand is that operand, changed."""
    options: Mapping[str, int | str]

    def run(self, instruction_set: str | None = None) -> list[Array]:
        """The results in their order, by default from the fastest instruction set."""
        operands, results = named_arrays(self.operands), named_arrays(self.results)
        # XLA passes arrays by position, so an option gives the first position of each name.
        operand_at, result_at = _first_positions(operands), _first_positions(results)
        positions = operand_at | {name: len(operands) + at for name, at in result_at.items()}
        options = self.options_text(instruction_set or load().instruction_sets[-1], **positions)
        handler = jax.ffi.ffi_call(
            f"gizquant_{self.handler}",
            [result for _, result in results],
            input_output_aliases={
                operand_at[name]: at for name, at in result_at.items() if name in operand_at
            },
        )
        return list(handler(*(operand for _, operand in operands), options=options))

    def options_text(self, instruction_set: str, **more: int) -> str:
        """As `cpp/options.h` reads them."""
        chosen = {"handler": self.handler, "instruction_set": instruction_set}
        return " ".join(
            f"{name}={value if isinstance(value, str) else int(value)}"
            for name, value in {**chosen, **more, **self.options}.items()
        )


def named_arrays(arguments: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Each array of a call's operands or results, in order, with its name."""
    return [(name, array) for name, each in arguments.items() for array in jax.tree.leaves(each)]


def _first_positions(arrays: list[tuple[str, Any]]) -> dict[str, int]:
    names = [name for name, _ in arrays]
    return {name: names.index(name) for name in names}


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
    limit_threads = library.gizquant_limit_threads
    limit_threads.argtypes, limit_threads.restype = [ctypes.c_int64], None
    if threads := cpu_quota():
        limit_threads(threads)
    name_of = library.gizquant_instruction_set
    name_of.argtypes, name_of.restype = [ctypes.c_size_t], ctypes.c_char_p
    names = itertools.takewhile(bool, map(name_of, itertools.count()))
    return Library(tuple(name.decode() for name in names), limit_threads=limit_threads)
