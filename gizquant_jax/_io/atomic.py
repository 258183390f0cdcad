"""Writing output so that it appears whole or not at all, and spoils nothing that was there."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from gizquant_jax._io import model_folder
from gizquant_jax.errors import GizquantError


def _destination(path: Path) -> Path:
    """What an output replaces: the target of a link, unless that is named as another container."""
    target = Path(os.path.realpath(path))
    if path.suffix and not target.is_dir() and target.suffix.lower() != path.suffix.lower():
        return Path(os.path.realpath(path.parent)) / path.name
    return target


def staging_dir(path: Path) -> Path:
    """The hidden folder beside an output, in which it is made."""
    destination = _destination(path)
    return destination.parent / f".{destination.name}.partial"


def _file_id(path: Path) -> tuple[int, int] | None:
    """What all names and links of one file share."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _check_not_source(files: Sequence[Path], sources: Sequence[Path]) -> None:
    source_of = {_file_id(source): source for source in sources}
    source_of.pop(None, None)
    for file in files:
        if source := source_of.get(_file_id(file)):
            alias = "" if source == file else f", as {source}"
            raise GizquantError(f"{file} is the source itself{alias}; choose another output")


def check_target(path: Path, folder: bool, overwrite: bool, sources: Sequence[Path] = ()) -> None:
    """Refuse an output before any work is done for it."""
    if any(Path(os.path.realpath(step)).is_symlink() for step in (path, *path.parents)):
        raise GizquantError(f"{path} leads into a loop of links; choose another output")
    if not path.exists():
        return
    contents = sorted(path.iterdir()) if path.is_dir() else []
    _check_not_source([path, *contents], sources)
    if path.is_dir() and not folder:
        raise GizquantError(f"{path} is a folder; choose another output")
    if folder and not path.is_dir():
        raise GizquantError(
            f"{path} is a file, and a name without a known suffix is a folder; "
            "choose another output"
        )
    if folder and not os.access(path, os.W_OK):
        raise GizquantError(f"{path} is read-only; choose another output")
    is_empty_folder = folder and not contents
    if not overwrite and not is_empty_folder:
        raise GizquantError(f"{path} exists; choose another output, or ask to overwrite it")


def _flush(folder: Path) -> None:
    for file in folder.rglob("*"):
        if file.is_file():
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())


def _inherit_permissions(new: Path, replaced: Path) -> None:
    if not replaced.exists():
        return
    if hasattr(os, "chown"):
        with contextlib.suppress(PermissionError):  # Only a group's members may give to it.
            os.chown(new, -1, replaced.stat().st_gid)
    shutil.copymode(replaced, new)


def _publish_folder(stage: Path, destination: Path, previous: Path, whole_model: bool) -> None:
    """Swap the folders. `_finish_swap` then brings back the user's other files."""
    if destination.exists():
        model_folder.prepare_to_replace(destination, stage, whole_model)
    for file in stage.iterdir():
        if (destination / file.name).is_dir():
            raise GizquantError(f"{destination / file.name} is a folder; choose another output")
    _inherit_permissions(stage, destination)
    if destination.exists():
        destination.rename(previous)
    stage.rename(destination)


def _finish_swap(destination: Path, previous: Path) -> None:
    """Finish or undo the swap of two folders, wherever it stopped."""
    if not previous.exists():
        return
    if not destination.exists():
        previous.rename(destination)
        return
    for file in model_folder.model_files(previous):
        file.unlink()
    for file in previous.iterdir():
        if not os.path.lexists(destination / file.name):
            file.rename(destination / file.name)
    shutil.rmtree(previous)


def _publish_file(stage: Path, destination: Path, overwrite: bool, sources: Sequence[Path]) -> None:
    """Move a file into place, after any that were written beside it, such as ONNX's data."""
    companions = [file for file in stage.parent.iterdir() if file != stage]
    for file in companions:
        check_target(destination.parent / file.name, False, overwrite, sources)
    if config := model_folder.restate_config_beside(destination, stage):
        companions.append(config)
    for file in (*companions, stage):
        _inherit_permissions(file, destination.parent / file.name)
        file.replace(destination.parent / file.name)


@contextlib.contextmanager
def _locked(lock_file: Path, output: Path) -> Iterator[None]:
    lock = filelock.FileLock(lock_file, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise GizquantError(f"another run is writing {output}; wait for it to end") from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def staged(
    path: Path,
    folder: bool,
    overwrite: bool,
    sources: Sequence[Path] = (),
    *,
    whole_model: bool = False,
) -> Iterator[Path]:
    """A path to write in place of `path`, which it replaces at the end. Files beside it go along.

    Weights that bring no config or tokenizer keep those of the folder that they go into, unless
    they are declared a `whole_model`. After any failure, what else was put into the staging folder
    stays there, for the next run to resume from.
    """
    destination = _destination(path)
    staging = staging_dir(path)
    new = staging / "new"
    previous = staging / "old"
    # The stage's name chooses the container, and a link may lead to a folder of any name.
    stage = new / ("folder" if folder else destination.name)
    if not previous.exists():
        check_target(path, folder, overwrite, sources)
    if folder and Path.cwd().is_relative_to(destination):
        raise GizquantError(f"{path} holds the working directory; name a new folder in it")
    staging.mkdir(parents=True, exist_ok=True)
    published = False
    with _locked(staging / "lock", path):
        try:
            _finish_swap(destination, previous)
            check_target(path, folder, overwrite, sources)
            shutil.rmtree(new, ignore_errors=True)
            (stage if folder else new).mkdir(parents=True)
            yield stage
            _flush(new)
            if folder:
                _publish_folder(stage, destination, previous, whole_model)
            else:
                _publish_file(stage, destination, overwrite, sources)
            published = True
        except OSError as error:
            if error.filename is None:  # As when the disk is full.
                raise OSError(error.errno, error.strerror or str(error), str(path)) from None
            raise
        finally:
            _finish_swap(destination, previous)
            has_work = any(child.name not in ("lock", "new") for child in staging.iterdir())
            shutil.rmtree(new if has_work and not published else staging, ignore_errors=True)
