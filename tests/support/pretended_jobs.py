"""Jobs for `benchmarks.workers`. This imports no JAX, so that a worker starts quickly."""

import dataclasses
import os
import tempfile
import time
from pathlib import Path

from benchmarks.workers import Report


@dataclasses.dataclass(frozen=True)
class Pretend:
    action: str
    folder: Path | None = None
    """It has a file for each job at work."""

    def __str__(self):
        return self.action

    def _work_alone(self):
        with tempfile.NamedTemporaryFile(dir=self.folder) as own:
            time.sleep(0.02)
            return len(list(Path(own.name).parent.iterdir())) == 1

    def __call__(self):
        if self.action == "raise":
            raise ValueError("on purpose")
        if self.action == "die":
            os._exit(1)
        if self.action == "hang":
            time.sleep(600)
        if self.folder:
            self._work_alone()
        if self.action == "time":
            return lambda: Report(self.action, passed=self._work_alone())
        return Report(self.action)
