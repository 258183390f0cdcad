"""llama.cpp's importance matrix: the mean square of each input of each weight."""

import math
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._io.checkpoint import check_count, require
from gizquant_jax._io.gguf import files as gguf
from gizquant_jax.errors import GizquantError, error_context


def _from_gguf(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    entries = gguf.read(path).entries
    for name, entry in entries.items():
        if name.endswith(".in_sum2") and not entry.packed:
            # Only ratios within a matrix matter, so the counts of tokens are not needed.
            yield name.removesuffix(".in_sum2"), entry.read()


def _from_legacy(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """The older form: a count, then for each weight its name, a count of calls and its values."""
    file_size = path.stat().st_size
    with path.open("rb") as file, error_context(str(path)):

        def read_bytes(count: int) -> bytes:
            require(file.tell() + count <= file_size, "it is cut off, or is no importance matrix")
            return file.read(count)

        def read_uint32() -> int:
            return struct.unpack("<I", read_bytes(4))[0]

        num_weights = read_uint32()
        check_count(num_weights)
        for _ in range(num_weights):
            name = read_bytes(read_uint32()).decode(errors="replace")
            read_uint32()  # The count of calls, which scales all values alike.
            num_values = read_uint32()
            yield name, np.frombuffer(read_bytes(4 * num_values), "<f4")


def read(path: Path, specs: Mapping[str, Quantized]) -> dict[str, np.ndarray]:
    """The importance `[*stack, inputs]` of those packed weights that the file knows."""
    with path.open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
    stored = dict(_from_gguf(path) if is_gguf else _from_legacy(path))
    importance = {}
    for name, spec in specs.items():
        if name not in stored:
            continue
        values = stored[name]
        shape = (*spec.stack, spec.view.inputs)
        is_sound = np.isfinite(values).all() and (values >= 0).all()
        if values.size != math.prod(shape) or not is_sound:
            raise GizquantError(f"{path} does not fit {name!r}; make it from this very model")
        importance[name] = values.reshape(shape)
    if not importance:
        raise GizquantError(f"{path} knows none of the weights; make it from this model's GGUF")
    return importance
