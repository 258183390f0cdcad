"""A checksum for each tensor of a file. docs/formats.md specifies it.

A writer puts `to_text({name: record(type_name, data)})` under the metadata key `KEY`. A reader
takes that key out of the metadata, gives it to `parse`, and wraps each entry with `verified`.
"""

import dataclasses
import json
import zlib
from collections.abc import Mapping

import numpy as np

from gizquant_jax._io.checkpoint import Entry, parse_json, require
from gizquant_jax.errors import GizquantError

KEY = "gizquant.checksums"

_PAGE_WORDS = 512
_PAGE_BYTES = 8 * _PAGE_WORDS
# Odd, so that no change of one word is lost, and distinct, so that the words' order counts.
_MULTIPLIERS = np.cumprod(np.full(_PAGE_WORDS, 0x9E3779B97F4A7C15, np.uint64))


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

    def read() -> np.ndarray:
        data = entry.read()
        if record(type_name, data) != expected:
            raise GizquantError(
                f"{subject} does not match its checksum. The file is damaged; download or write "
                f"it again. If you edited it on purpose, remove its metadata key {KEY}"
            )
        return data

    return dataclasses.replace(entry, read=read)
