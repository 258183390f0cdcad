"""Finished tensors on disk, from which a failed run resumes and through which processes share."""

import hashlib
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from gizquant_jax._convert.progress import Progress
from gizquant_jax._convert.recode import Result
from gizquant_jax._io.checkpoint import Checkpoint, Entry
from gizquant_jax._io.safetensors import shards as safetensors_shards
from gizquant_jax.errors import GizquantError

_POLL_SECONDS = 0.05
_TENSOR_NAME = "value"
_SUFFIX = ".safetensors"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


class ResumeStore:
    """Finished tensors in `.NAME.partial/work-<hash of the inputs and options>/`.

    One process, the leader, writes the output. Any others are workers, which put their tensors here
    and then report in a status file: empty for success, or else the error's message.
    """

    def __init__(self, staging_dir: Path, fingerprint: object) -> None:
        self.folder = staging_dir / f"work-{_digest(fingerprint)}"
        self._status_folder = self.folder / "status"
        self._verified: set[str] = set()

    def _path(self, name: str) -> Path:
        return self.folder / f"{_digest(name)}{_SUFFIX}"

    def _status_files(self) -> list[Path]:
        return list(self._status_folder.glob("status-*"))

    def __contains__(self, name: str) -> bool:
        """A damaged file, such as a power cut leaves, counts as missing and is made again."""
        if name not in self._verified:
            try:
                self.get(name)
            except (FileNotFoundError, GizquantError):
                return False
            self._verified.add(name)
        return True

    def put(self, name: str, result: Result) -> None:
        sums = {"error": repr(result.error), "energy": repr(result.energy)}
        checkpoint = Checkpoint({_TENSOR_NAME: Entry.of(result.value)}, metadata=sums)
        draft = self._path(name).with_suffix(".draft")
        safetensors_shards.write(draft, checkpoint)
        draft.replace(self._path(name))
        self._verified.add(name)

    def get(self, name: str) -> Result:
        checkpoint = safetensors_shards.read(self._path(name))
        return Result(
            checkpoint.entries[_TENSOR_NAME].read(),
            error=float(checkpoint.metadata["error"]),
            energy=float(checkpoint.metadata["energy"]),
        )

    def wait_for(self, name: str) -> Result:
        """A tensor that a worker is making."""
        self._wait_until(lambda: name in self)
        return self.get(name)

    def cached(self, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """An intermediate array, which a resumed run need not compute again."""
        name = f"\0{key}"  # No tensor has such a name.
        if name not in self:
            self.put(name, Result(compute(), 0.0, 0.0))
        return self.get(name).value

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        """Raises the error of a worker that fails meanwhile."""
        while not is_done():
            for status_file in self._status_files():
                if message := status_file.read_text(encoding="utf-8"):
                    raise GizquantError(message)
            time.sleep(_POLL_SECONDS)

    @contextmanager
    def as_leader(self, num_workers: int, progress: Progress) -> Iterator[None]:
        """Create the folder, and on exit wait for every worker's status file.

        The work of runs with other inputs or options stays too, until an output is whole.
        """
        self._status_folder.mkdir(parents=True, exist_ok=True)
        for status_file in self._status_files():
            status_file.unlink()
        try:
            yield
            self._wait_until(lambda: len(self._status_files()) == num_workers)
        except BaseException:
            if any(self.folder.glob(f"*{_SUFFIX}")):
                progress.note(f"the finished work stays in {self.folder.parent}, to resume from")
            raise
        finally:
            self._remove_all_but_tensors()

    def _remove_all_but_tensors(self) -> None:
        closed = self.folder / "closed"
        shutil.rmtree(closed, ignore_errors=True)
        # Renaming is atomic, so a worker cannot recreate its status file afterwards.
        self._status_folder.rename(closed)
        for path in self.folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.suffix != _SUFFIX:
                path.unlink(missing_ok=True)
        with suppress(OSError):  # Unless it is empty, it stays.
            self.folder.rmdir()

    def as_worker(self, process_id: int, work: Callable[[], None]) -> None:
        """Wait for the leader, run `work`, and report until the status folder is taken away."""
        while not self._status_folder.exists():
            time.sleep(_POLL_SECONDS)
        message = ""
        try:
            work()
        except (GizquantError, OSError) as error:
            message = str(error)
        draft = self._status_folder / f"draft-{process_id}"
        try:
            while True:  # Again and again, since a leader that starts late clears old status files.
                draft.write_text(message, encoding="utf-8")
                draft.replace(self._status_folder / f"status-{process_id}")
                time.sleep(_POLL_SECONDS)
        except FileNotFoundError:
            if message:
                raise GizquantError(message) from None
