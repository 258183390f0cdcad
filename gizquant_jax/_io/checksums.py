"""A checksum for each tensor of a file. docs/formats.md specifies it.

A writer puts `to_text({name: record(type_name, data)})` under the metadata key `KEY`. A reader
takes that key out of the metadata, gives it to `parse`, and wraps each entry with `verified`.
"""

import contextlib
import contextvars
import dataclasses
import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from gizquant_jax._io.checkpoint import Entry, parse_json, require
from gizquant_jax.errors import GizquantError

KEY = "gizquant.checksums"

_PAGE_WORDS = 512
_PAGE_BYTES = 8 * _PAGE_WORDS
# Odd, so that no change of one word is lost, and distinct, so that the words' order counts.
_MULTIPLIERS = np.cumprod(np.full(_PAGE_WORDS, 0x9E3779B97F4A7C15, np.uint64))

_MIN_BACKGROUND_BYTES = 1 << 20
_MAX_PENDING = 2
_defer: contextvars.ContextVar[Callable[[Callable[[], None]], None] | None] = (
    contextvars.ContextVar("defer", default=None)
)


def checksum(data: np.ndarray | bytes) -> int:
    """The CRC-32 of a polynomial hash of each full page, and then of the bytes left over.

    A CRC of all the bytes would take a third as long as the whole of loading does.
    """
    if isinstance(data, bytes):
        data = np.frombuffer(data, np.uint8)
    raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    paged_bytes = raw.size - raw.size % _PAGE_BYTES
    pages = raw[:paged_bytes].view("<u8").reshape(-1, _PAGE_WORDS)
    page_hashes = np.einsum("pw,w->p", pages, _MULTIPLIERS)  # Faster than `dot` on integers.
    return zlib.crc32(raw[paged_bytes:].data, zlib.crc32(page_hashes.data))


def record(type_name: str, data: np.ndarray | bytes = b"") -> str:
    """What a file says of one tensor. Without `data`, a placeholder of the same length."""
    return f"{type_name}:{checksum(data):08x}"


def to_text(records: Mapping[str, str]) -> str:
    return json.dumps(dict(records), separators=(",", ":"))


def parse(text: object) -> dict[str, str]:
    """The records by tensor name. A file without the key, whose `text` is None, has none."""
    if text is None:
        return {}
    records = parse_json(str(text), KEY)
    require(all(isinstance(value, str) for value in records.values()), f"{KEY} is malformed")
    return records


def verified(entry: Entry, type_name: str, expected: str | None, subject: str) -> Entry:
    """An entry of stored bytes, whose `read` fails unless they match the record `expected`.

    A record for another type is stale: a tool converted the tensor, and copied the metadata.
    `subject` names the file and the tensor in the error.
    """
    if expected is None or expected.rpartition(":")[0] != type_name:
        return entry

    def verify(data: np.ndarray) -> None:
        if record(type_name, data) != expected:
            raise GizquantError(
                f"{subject} does not match its checksum. The file is damaged; download or write "
                f"it again. If you edited it on purpose, remove its metadata key {KEY}"
            )

    def read() -> np.ndarray:
        data = entry.read()
        defer = _defer.get()
        if defer and data.nbytes >= _MIN_BACKGROUND_BYTES:
            defer(lambda: verify(data))
        else:
            verify(data)
        return data

    return dataclasses.replace(entry, read=read)


@contextlib.contextmanager
def in_background() -> Iterator[None]:
    """Verify large tensors in another thread while the next are read, and raise by the end.

    Until the block has ended, what was read in it may be damaged.
    """
    pending: list[Future[None]] = []

    def defer(verify: Callable[[], None]) -> None:
        while pending and pending[0].done():
            pending.pop(0).result()
        if len(pending) < _MAX_PENDING:
            pending.append(pool.submit(verify))
        else:  # No core is free for the thread, and each waiting tensor holds memory.
            verify()

    with ThreadPoolExecutor(1) as pool:
        token = _defer.set(defer)
        try:
            yield
        finally:
            _defer.reset(token)
        for future in pending:
            future.result()
