"""The gguf package's reader and writer, made safe for damaged files and exact for odd values.

That takes overriding private methods. tests/io/test_gguf.py fails if the package renames one.
"""

import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType

from gizquant_jax._io.checkpoint import GGUFKeys, check_count, require
from gizquant_jax.errors import GizquantError

MAX_VALUES = 2_000_000
"""Numbers and strings in all of a file's keys. A tokenizer takes up to a million."""

_START = struct.Struct("<4sIQQ")
_ARRAY_START = struct.Struct("<IIQ")


class _CutOff(GizquantError):
    """The file ends before something that it announces."""


class Reader(gguf.GGUFReader):
    """The package's reader trusts every count, and so runs on for ever past the end of a file."""

    _value_count = 0

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        end = int(offset) + int(count) * np.dtype(dtype).itemsize
        if end > len(self.data):
            raise _CutOff(f"it is cut off at {len(self.data):,} bytes; download or write it again")
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == int(GGUFValueType.ARRAY):
            item_type = self._get(orig_offs, np.uint32)[0]
            require(item_type != raw_type, "an array holds arrays")
            self._value_count += int(self._get(orig_offs + 4, np.uint64)[0])
            if self._value_count > MAX_VALUES:
                raise GizquantError(f"its keys hold more than the limit of {MAX_VALUES:,} values")
        return super()._get_field_parts(orig_offs, raw_type)


class HeaderReader(Reader):
    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """Leave the tensors' data alone."""


class Writer(gguf.GGUFWriter):
    def _pack_val(self, val: Any, vtype: Any, add_vtype: bool, sub_type: Any = None) -> bytes:
        if isinstance(val, str):
            val = val.encode(errors="surrogateescape")
        if sub_type is None:
            return super()._pack_val(val, vtype, add_vtype)
        # The package would refuse an empty array, which its reader and llama.cpp accept.
        items = b"".join(self._pack_val(item, sub_type, False) for item in val)
        return _ARRAY_START.pack(vtype, sub_type, len(val)) + items


def open_file(path: Path, reader_type: type[Reader] = Reader) -> Reader:
    with path.open("rb") as file:
        start = file.read(_START.size)
    require(len(start) == _START.size and start.startswith(b"GGUF"), "it has no GGUF header")
    _, version, tensor_count, key_count = _START.unpack(start)
    if version not in (2, 3):
        raise GizquantError(f"it has GGUF version {version}; little-endian 2 and 3 can be read")
    check_count(max(tensor_count, key_count))
    try:
        with np.errstate(over="raise"):
            return reader_type(path)
    except GizquantError:
        raise
    except (ValueError, LookupError, ArithmeticError) as error:
        raise GizquantError(f"it is damaged, or newer than the gguf package ({error})") from None


def holds_header(path: Path) -> bool:
    """Whether the start of a file reaches past its keys and its list of tensors."""
    try:
        open_file(path, HeaderReader)
    except _CutOff:
        return False
    return True


def _typed_value(field: gguf.ReaderField) -> tuple[list[int], Any]:
    types = [int(field.types[0])]
    is_array = types[0] == GGUFValueType.ARRAY
    if is_array:  # An empty array's `types` lack that of its items, which follows its own.
        types.append(int(field.parts[3][0]))
    parts = [field.parts[index] for index in field.data]
    if types[-1] == GGUFValueType.STRING:
        # A token may be part of a character, and has to come back out as it went in.
        items = [part.tobytes().decode(errors="surrogateescape") for part in parts]
    else:
        items = [part.item() for part in parts]
    return types, items if is_array else items[0]


def keys_of(reader: Reader) -> GGUFKeys:
    """A file's keys in their order, without those that the package makes up."""
    fields = reader.fields.items()
    return {key: _typed_value(field) for key, field in fields if not key.startswith("GGUF.")}
