"""Writing output so that it appears whole or not at all, and spoils nothing that was there."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from gizquant_jax.errors import GizquantError

_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def staging_dir(path: Path) -> Path:
    """The hidden folder beside an output, in which it is made."""
    path = path.resolve()
    return path.parent / f".{path.name}.partial"


def check_target(path: Path, folder: bool, overwrite: bool, sources: Sequence[Path] = ()) -> None:
    """Refuse an output before any work is done for it."""
    if not path.exists():
        return
    if any(path.samefile(source.parent if folder else source) for source in sources):
        raise GizquantError(f"{path} is the source itself; choose another output")
    if path.is_dir() != folder:
        kind = (
            "a folder" if path.is_dir() else "a file, and a name without a known suffix is a folder"
        )
        raise GizquantError(f"{path} is {kind}; choose another output")
    if not overwrite and not (folder and not any(path.iterdir())):
        raise GizquantError(f"{path} exists; choose another output, or ask to overwrite it")


def _flush(folder: Path) -> None:
    for file in folder.rglob("*"):
        if file.is_file():
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())


def _settle(path: Path, old: Path) -> None:
    """Finish or undo the swap of two folders, wherever it stopped."""
    if not old.exists():
        return
    if not path.exists():
        old.rename(path)
        return
    for file in old.iterdir():  # Whatever else the user kept there stays.
        if not _WEIGHTS.fullmatch(file.name) and not os.path.lexists(path / file.name):
            file.rename(path / file.name)
    shutil.rmtree(old)


@contextlib.contextmanager
def staged(
    path: Path, folder: bool, overwrite: bool, sources: Sequence[Path] = ()
) -> Iterator[Path]:
    """A path to write in place of `path`, which it replaces at the end. Files beside it go along.

    After an interruption, the rest of the workshop stays for the next run to resume from.
    """
    shown, path, home = path, path.resolve(), staging_dir(path)
    new, old = home / "new", home / "old"
    if not old.exists():
        check_target(shown, folder, overwrite, sources)
    if folder and Path.cwd().is_relative_to(path):
        raise GizquantError(f"{shown} holds the working directory; name a new folder in it")
    home.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(home / "lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise GizquantError(f"another run is writing {shown}; wait for it to end") from None
    resumable = False
    try:
        _settle(path, old)
        check_target(shown, folder, overwrite, sources)
        shutil.rmtree(new, ignore_errors=True)
        (new / path.name if folder else new).mkdir(parents=True)
        yield new / path.name
        _flush(new)
        if folder and path.exists():
            path.rename(old)
        for file in sorted(new.iterdir(), key=lambda file: file.name == path.name):
            file.replace(path.parent / file.name)
    except KeyboardInterrupt:
        resumable = any(child.name not in ("lock", "new") for child in home.iterdir())
        raise
    except OSError as error:
        if error.filename is None:  # As when the disk is full.
            raise OSError(error.errno, error.strerror or str(error), str(shown)) from None
        raise
    finally:
        _settle(path, old)
        shutil.rmtree(new if resumable else home, ignore_errors=True)
        lock.release()
