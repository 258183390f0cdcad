"""Timing some work apart from the compiling that it sets off."""

import threading
import time
from typing import Any

import jax

_COMPILING = "/jax/core/compile/"
"""What the names of JAX's events for tracing, lowering and compiling start with."""


class Stopwatch:
    """A context manager. Its two times are known once it has ended."""

    def __init__(self) -> None:
        self.running_seconds = self.compiling_seconds = 0.0
        self._spans: list[tuple[float, float]] = []

    def __enter__(self) -> "Stopwatch":
        self._thread, self._start = threading.get_ident(), time.perf_counter()
        jax.monitoring.register_event_time_span_listener(self._record)
        return self

    def __exit__(self, *_: Any) -> None:
        seconds = time.perf_counter() - self._start
        jax.monitoring.unregister_event_time_span_listener(self._record)
        self.compiling_seconds = sum(end - start for start, end in self._spans)
        self.running_seconds = seconds - self.compiling_seconds

    def _record(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith(_COMPILING) and threading.get_ident() == self._thread:
            # A span is reported after those that lie within it, and takes their place.
            while self._spans and self._spans[-1][0] >= start_time:
                self._spans.pop()
            self._spans.append((start_time, end_time))
