"""Running a kernel's trial once, and keeping its verdict on disk.

A verdict is a small JSON file in a folder for the chip, jax and this library. Before a kernel runs,
its file says that the trial never ended. If the kernel aborts the process, the next one reads that.
"""

import contextlib
import functools
import hashlib
import json
import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import filelock
import jax
import jaxlib

from gizquant_jax import pallas

TRIAL_SECONDS = 180.0
"""A kernel that takes longer to compile and run on a small case counts as hung."""

_GRACE_SECONDS = 10.0
_UNFINISHED = "an earlier process died or was stopped during its trial"

_Result = TypeVar("_Result")


class Verdict(NamedTuple):
    failure: str | None = None
    """What went wrong, or None if the kernel passed."""
    lasting: bool = True
    """Whether it holds for later processes too. A lack of memory, for one, does not."""


Trial = Callable[[], Verdict]
"""Compiles and runs a kernel, and judges its result."""


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


@functools.cache
def _library_digest() -> str:
    """Checkouts with the same version may differ, so the source identifies the library."""
    package, kernels = Path(__file__).parents[1], Path(pallas.__file__).parent
    paths = [*sorted(package.glob("_*/**/*.py")), *sorted(package.glob("*.py"))]
    return _digest(*(path.read_bytes() for path in [*paths, *sorted(kernels.rglob("*.py"))]))


def folder(device: Any) -> Path:
    """Where the verdicts for a device are kept."""
    # Unlike `Path.home`, this does not raise for a user without a home.
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    runtime = device.client.platform_version  # It names the build of CUDA or libtpu.
    setup = device.device_kind, runtime, jax.__version__, jaxlib.__version__, _library_digest()
    return Path(cache, "gizquant", "verdicts", _digest(*setup))


def forget(device: Any) -> None:
    """Delete a device's verdicts, so that later processes try each kernel again."""
    for path in folder(device).glob("*.json"):
        with _optional_cache():
            path.unlink(missing_ok=True)


def reach(device: Any, kernel: str, prepare: Callable[[], Trial]) -> Verdict:
    """The verdict on disk for the kernel of this description, or else that of a new trial.

    `prepare` makes the trial's operands and the expected result, and runs no kernel.
    """
    path = folder(device) / f"{_digest(kernel)}.json"
    stored = _read(path, kernel)
    if stored and stored.failure != _UNFINISHED:
        return stored
    # A process holds the lock during its trial, so a trial that is still unfinished here is dead.
    with _locked(path):
        return _read(path, kernel) or _run_trial(path, kernel, prepare)


def _run_trial(path: Path, kernel: str, prepare: Callable[[], Trial]) -> Verdict:
    try:
        trial = _in_thread(prepare).result(TRIAL_SECONDS)
    except Exception as error:
        return Verdict(f"XLA's side of the trial failed with {summary(error)}", lasting=False)

    def recorded_trial() -> Verdict:
        _write(path, kernel, Verdict(_UNFINISHED))
        verdict = trial()
        _write(path, kernel, verdict)
        return verdict

    running = _in_thread(recorded_trial)
    try:
        return running.result(TRIAL_SECONDS)
    except TimeoutError:
        return Verdict(f"it did not finish in {TRIAL_SECONDS:.0f} s")
    except KeyboardInterrupt:
        wait([running], _GRACE_SECONDS)  # A sound kernel finishes, and so is not blamed.
        raise


def _in_thread(function: Callable[[], _Result]) -> Future[_Result]:
    """A new thread is outside the caller's trace, mesh and contexts, and can be abandoned.

    An executor's thread would not do, since Python waits for it at exit.
    """
    future: Future[_Result] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="gizquant kernel trial", daemon=True).start()
    return future


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]


def _read(path: Path, kernel: str) -> Verdict | None:
    """None if the file is missing or corrupt."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    match record:
        case {"kernel": named, "failure": str() | None as failure} if named == kernel:
            return Verdict(failure) if failure != "" else None
    return None


def _write(path: Path, kernel: str, verdict: Verdict) -> None:
    with _optional_cache():
        if verdict.lasting:
            path.write_text(json.dumps({"kernel": kernel, "failure": verdict.failure}))
        else:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with _optional_cache():
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock"), 2 * TRIAL_SECONDS))
        yield


@contextlib.contextmanager
def _optional_cache() -> Iterator[None]:
    """Trials work without the disk. They are then repeated by each process."""
    try:
        yield
    except (OSError, NotImplementedError) as error:  # Some file systems have no locks.
        _log_once(getattr(error, "strerror", None) or str(error))


@functools.cache
def _log_once(cause: str) -> None:
    logging.getLogger("gizquant_jax").warning(
        "the kernels' verdicts cannot be kept (%s), so each process repeats their trials; "
        "set XDG_CACHE_HOME to a folder that you can write to",
        cause,
    )
