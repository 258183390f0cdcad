"""Runs jobs on one GPU, in several processes and up to a deadline.

Compiling is most of the work, so jobs prepare side by side, but each is timed alone. A kernel that
faults spoils its whole process, and one that hangs never returns, so after any failure a worker is
replaced.
"""

import collections
import contextlib
import multiprocessing
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol


class Report(NamedTuple):
    text: str
    passed: bool = True


class Job(Protocol):
    """It is pickled, and `str` names it."""

    def __call__(self) -> Report | Callable[[], Report]:
        """A report, or the rest of the job, which has to have the GPU to itself."""


class Summary(NamedTuple):
    passed: list[Job]
    failed: list[Job]
    left_out: list[Job]


def _serve(connection) -> None:
    """Answers each job with a report, or first with None to ask for the GPU."""
    while True:
        job = connection.recv()
        try:
            result = job()
            if callable(result):
                connection.send(None)
                connection.recv()
                result = result()
        except Exception as error:
            result = Report(f"{job}: FAILED {type(error).__name__}: {str(error)[:500]}", False)
        connection.send(result)


class Worker:
    """A process, which starts when it is first asked something."""

    def __init__(self):
        self._process = None

    def ask(self, message, seconds: float):
        """Raises TimeoutError if no answer comes, and EOFError or OSError if the process dies."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
            self._connection, other_end = context.Pipe()
            self._process = context.Process(target=_serve, args=(other_end,), daemon=True)
            self._process.start()
            other_end.close()
        self._connection.send(message)
        if not self._connection.poll(max(seconds, 0)):
            raise TimeoutError
        return self._connection.recv()

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None


class _Turns:
    """A lock that many may share, or one may hold alone. Those who want it alone go first."""

    def __init__(self):
        self._changed = threading.Condition()
        self._sharing = self._wanting_it_alone = 0

    @contextlib.contextmanager
    def shared(self):
        with self._changed:
            self._changed.wait_for(lambda: not self._wanting_it_alone)
            self._sharing += 1
        try:
            yield
        finally:
            with self._changed:
                self._sharing -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def alone(self):
        with self._changed:
            self._wanting_it_alone += 1
            self._changed.wait_for(lambda: not self._sharing)
            try:
                yield
            finally:
                self._wanting_it_alone -= 1
                self._changed.notify_all()


def run(jobs: Sequence[Job], workers: int, deadline: float, job_seconds: float) -> Summary:
    """Starts the jobs in order, and prints each report. `deadline` is a `time.monotonic()`."""
    waiting, turns, summary = collections.deque(jobs), _Turns(), Summary([], [], [])

    def ask(worker: Worker, job: Job, turn) -> Report | None:
        with turn():
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                raise TimeoutError
            try:
                report = worker.ask(job, min(seconds_left, job_seconds))
            except TimeoutError:
                if seconds_left < job_seconds:
                    raise
                report = Report(f"{job}: FAILED, with no answer in {job_seconds:g} s", False)
            except (EOFError, OSError):
                report = Report(f"{job}: FAILED, and its process died", False)
            if report is not None and not report.passed:
                worker.stop()  # Within the turn, or a hung kernel would slow the next timing.
            return report

    def work(_: int) -> None:
        worker = Worker()
        try:
            while True:
                try:
                    job = waiting.popleft()
                except IndexError:
                    return
                report = ask(worker, job, turns.shared) or ask(worker, job, turns.alone)
                print(f"{report.text}\n", end="", flush=True)  # One write, so lines do not mix.
                (summary.passed if report.passed else summary.failed).append(job)
        except TimeoutError:
            summary.left_out.append(job)
        finally:
            worker.stop()

    with ThreadPoolExecutor(workers) as threads:
        list(threads.map(work, range(workers)))
    summary.left_out.extend(waiting)
    return summary
