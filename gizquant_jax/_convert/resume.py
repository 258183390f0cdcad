"""Finished tensors on disk, from which a killed run resumes and through which processes share."""

import hashlib
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gizquant_jax._convert.recode import Result
from gizquant_jax._io.checkpoint import Checkpoint, Entry
from gizquant_jax._io.safetensors import shards as safetensors_shards
from gizquant_jax.errors import GizquantError

_POLL_SECONDS = 0.05
_VALUE = "value"


def _digest(anything: Any) -> str:
    return hashlib.sha256(ascii(anything).encode()).hexdigest()[:32]


class ResumeStore:
    """A folder in an output's workshop. Its name stands for everything that decides the result."""

    def __init__(self, staging_dir: Path, fingerprint: Any) -> None:
        self.folder = staging_dir / f"work-{_digest(fingerprint)}"

    def _path(self, name: str) -> Path:
        return self.folder / f"{_digest(name)}.safetensors"

    def __contains__(self, name: str) -> bool:
        return self._path(name).exists()

    def put(self, name: str, result: Result) -> None:
        sums = {"error": repr(result.error), "energy": repr(result.energy)}
        draft = self._path(name).with_suffix(".draft")
        safetensors_shards.write(draft, Checkpoint({_VALUE: Entry.of(result.value)}, metadata=sums))
        draft.replace(self._path(name))

    def get(self, name: str) -> Result:
        found = safetensors_shards.read(self._path(name))
        sums = (float(found.metadata[key]) for key in ("error", "energy"))
        return Result(found.entries[_VALUE].read(), *sums)

    def cached(self, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        name = f"\0{key}"  # No tensor's name.
        if name not in self:
            self.put(name, Result(compute(), 0.0, 0.0))
        return self.get(name).value

    @contextmanager
    def led(self, helpers: int) -> Iterator[None]:
        """Open the store in the process that writes the output."""
        for other in self.folder.parent.glob("work-*"):
            if other != self.folder:
                shutil.rmtree(other)
        self.folder.mkdir(exist_ok=True)
        for word in self.folder.glob("helper-*"):
            word.unlink()
        try:
            yield
            self._wait(lambda: len(list(self.folder.glob("helper-*"))) == helpers)
        finally:
            if helpers:  # In one step, so that no helper can put its word back.
                self.folder.rename(self.folder.with_name("work-closed"))

    def _wait(self, done: Callable[[], bool]) -> None:
        while not done():
            for word in self.folder.glob("helper-*"):
                if complaint := word.read_text(encoding="utf-8"):
                    raise GizquantError(complaint)
            time.sleep(_POLL_SECONDS)

    def awaited(self, name: str) -> Result:
        self._wait(lambda: name in self)
        return self.get(name)

    def help(self, process: int, work: Callable[[], None]) -> None:
        """Work once the store is open, and say how it went until the store is closed."""
        while not self.folder.exists():
            time.sleep(_POLL_SECONDS)
        complaint = ""
        try:
            work()
        except (GizquantError, OSError) as error:
            complaint = str(error)
        draft = self.folder / f"draft-{process}"
        try:
            while True:
                draft.write_text(complaint, encoding="utf-8")
                draft.replace(self.folder / f"helper-{process}")
                time.sleep(_POLL_SECONDS)
        except FileNotFoundError:
            if complaint:
                raise GizquantError(complaint) from None
