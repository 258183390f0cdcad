"""Checkpoints on the Hugging Face hub. huggingface_hub is slow to import, so that is put off."""

import atexit
import contextlib
import dataclasses
import glob
import os
import re
import shutil
import tempfile
import urllib.parse
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from gizquant_jax._io import file_names
from gizquant_jax._io.checkpoint import CONFIG, MAX_HEADER, is_relative_name, read_config
from gizquant_jax._io.safetensors import container as safetensors_file
from gizquant_jax._io.safetensors import importers
from gizquant_jax._io.safetensors import shards as safetensors_shards
from gizquant_jax.errors import GizquantError

_ID = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+))?"
    r"(?:/(?P<path>.*))?"
)
_FILE_SUFFIXES = (".safetensors", ".sft", ".gguf", ".onnx", ".json", ".bin", ".pt", ".pth", ".ckpt")
_FIRST_REQUEST_BYTES = 1 << 16
_PARALLEL_REQUESTS = 8


@dataclasses.dataclass(frozen=True)
class HubId:
    repository: str
    revision: str | None
    path: PurePosixPath
    """A file or a folder in the repository."""


@dataclasses.dataclass(frozen=True)
class Download:
    weights: Path
    """The file that holds or lists the tensors."""
    sidecar_files: list[Path]
    complete: bool
    """If not, the weights' files are stand-ins: their headers, then holes."""


def parse_id(text: str) -> HubId | None:
    """Read `owner/name[@revision][/path]`, unless it rather looks like a mistyped local path."""
    match = _ID.fullmatch(text)
    if not match or not is_relative_name(match["path"] or ""):
        return None
    repository, revision, path = match.groups()
    owner = repository.partition("/")[0]
    is_local_file = Path(owner).is_dir() and repository.lower().endswith(_FILE_SUFFIXES)
    if not revision and (is_local_file or Path(repository).exists()):
        return None
    return HubId(repository, revision and urllib.parse.unquote(revision), PurePosixPath(path or ""))


@contextlib.contextmanager
def _hub_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's errors and its HTTP library's share no other base.
        reason = " ".join(str(error).split())
        if server_message := getattr(error.__cause__, "server_message", None):
            reason += "" if server_message in reason else f" {server_message}"
        raise GizquantError(f"no such file or folder, and the hub says: {reason}") from None


class _Repository:
    """One revision of a repository."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        self.revision = revision
        self.files = self._list_files()

    def _list_files(self) -> set[PurePosixPath]:
        import huggingface_hub

        try:
            names = huggingface_hub.list_repo_files(self.name, revision=self.revision)
        except Exception:  # Offline, what is cached counts. Else, `fetch` raises the hub's reason.
            snapshot = self.fetch([])
            cached = (file for file in snapshot.rglob("*") if file.is_file())
            names = [file.relative_to(snapshot).as_posix() for file in cached]
        return {PurePosixPath(name) for name in names}

    def fetch(self, files: Iterable[PurePosixPath]) -> Path:
        """Download some files into the cache, and return the snapshot's folder."""
        import huggingface_hub

        patterns = [glob.escape(str(file)) for file in files]
        with _hub_errors():
            folder = huggingface_hub.snapshot_download(
                self.name, revision=self.revision, allow_patterns=patterns
            )
        snapshot = Path(str(folder))
        self.revision = snapshot.name  # The commit, so that all files come from the same one.
        return snapshot

    def _url(self, file: PurePosixPath) -> str:
        import huggingface_hub

        return huggingface_hub.hf_hub_url(self.name, str(file), revision=self.revision)

    def size(self, file: PurePosixPath) -> int:
        import huggingface_hub

        with _hub_errors():
            return huggingface_hub.get_hf_file_metadata(self._url(file)).size or 0

    def copy_range(self, file: PurePosixPath, target: Path, start: int, stop: int) -> None:
        """Download some bytes of a file to the same place in `target`."""
        import huggingface_hub
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        if start >= stop:
            return
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
        session = huggingface_hub.get_session()
        request = session.stream("GET", self._url(file), headers=headers, follow_redirects=True)
        with _hub_errors(), request as response, target.open("rb+") as output:
            hf_raise_for_status(response)
            output.seek(start if response.status_code == 206 else 0)  # A mirror may ignore ranges.
            for chunk in response.iter_bytes():
                output.write(chunk)
                if output.tell() >= stop:
                    break


def download(hub_id: HubId, headers_only: bool) -> Download:
    """Bring the files of the checkpoint that an id means, and no others, into the cache."""
    repository = _Repository(hub_id.repository, hub_id.revision)
    is_file = hub_id.path in repository.files
    folder = hub_id.path.parent if is_file else hub_id.path
    names = {file.name for file in repository.files if file.parent == folder}
    if hub_id.path.name and not is_file and not names:
        raise GizquantError(f"{hub_id.repository} has no file or folder {str(hub_id.path)!r}")

    has_sidecars = not is_file or file_names.has_sidecars(hub_id.path.name)
    sidecars = [folder / name for name in file_names.sidecars(names)] if has_sidecars else []
    snapshot = repository.fetch(sidecars)
    if is_file:
        weights = hub_id.path
    else:
        config = read_config([snapshot / folder / CONFIG] if CONFIG in names else [])
        weights = folder / file_names.choose_weights("it", names, config)

    data_files = _data_files(repository, weights, names)
    is_cached = all((snapshot / file).is_file() for file in data_files)
    # An ONNX model has no header: its tensors lie all over its graph.
    complete = not headers_only or is_cached or weights.suffix.lower() == ".onnx"
    if complete:
        root = repository.fetch(data_files)
    else:
        root = Path(tempfile.mkdtemp(prefix="gizquant-headers-"))
        atexit.register(shutil.rmtree, root, ignore_errors=True)
        for file in data_files:
            _write_stand_in(repository, file, root / file)
        if file_names.is_index(weights.name):
            shutil.copyfile(snapshot / weights, root / weights)
    return Download(root / weights, [snapshot / file for file in sidecars], complete)


def _data_files(
    repository: _Repository, weights: PurePosixPath, neighbours: Collection[str]
) -> list[PurePosixPath]:
    """The files that hold the tensors of `weights`."""
    if file_names.is_index(weights.name):
        index = repository.fetch([weights]) / weights
        names, _ = safetensors_shards.shards_of(index, neighbours)
    elif weights.suffix.lower() == ".onnx":
        external_data = [f"{glob.escape(stem)}?data*" for stem in (weights.name, weights.stem)]
        names = [weights.name]
        names += [name for name in neighbours if file_names.matches(name, external_data)]
    else:
        names = file_names.gguf_parts(weights.name)
    for name in names:
        if weights.parent / name not in repository.files:
            raise GizquantError(f"{name!r}, a part of {weights}, is missing; download it too")
    return [weights.parent / name for name in names]


def _write_stand_in(repository: _Repository, file: PurePosixPath, target: Path) -> None:
    """Write a sparse file with the size and the header of `file`, for the usual readers."""
    size = repository.size(file)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.touch()
    fetched = min(size, _FIRST_REQUEST_BYTES)
    repository.copy_range(file, target, 0, fetched)
    start = target.read_bytes()[:9]
    if start.startswith(b"GGUF"):
        from gizquant_jax._io.gguf import container as gguf_container

        while fetched < size and not gguf_container.holds_header(target):  # Its length is unstated.
            stop = min(size, 4 * fetched)
            repository.copy_range(file, target, fetched, stop)
            fetched = stop
        os.truncate(target, size)
    elif start[8:] == b"{":
        header_end = 8 + min(int.from_bytes(start[:8], "little"), MAX_HEADER)
        repository.copy_range(file, target, fetched, min(size, header_end))
        os.truncate(target, size)
        ranges = safetensors_file.byte_ranges(target)
        needed = _joined(ranges[name] for name in ranges if importers.is_read_for_listing(name))
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            list(pool.map(lambda limits: repository.copy_range(file, target, *limits), needed))


def _joined(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """The same bytes, with ranges that touch as one."""
    joined: list[tuple[int, int]] = []
    for begin, end in sorted(ranges):
        if joined and joined[-1][1] == begin:
            begin, _ = joined.pop()
        joined.append((begin, end))
    return joined
