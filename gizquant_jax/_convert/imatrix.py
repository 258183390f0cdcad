"""llama.cpp's importance matrix: the mean square of each input of each weight."""

import math
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gizquant_jax._io import gguf
from gizquant_jax._io.checkpoint import check_count, require
from gizquant_jax.errors import GizquantError, error_context


def _from_gguf(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    entries = gguf.read(path).entries
    for name, entry in entries.items():
        if name.endswith(".in_sum2") and not entry.packed:
            # Only ratios within a matrix matter, so the counts of tokens are not needed.
            yield name.removesuffix(".in_sum2"), entry.read()


def _from_legacy(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    size = path.stat().st_size
    with path.open("rb") as file, error_context(str(path)):

        def take(count: int) -> bytes:
            require(file.tell() + count <= size, "it is cut off, or is no importance matrix")
            return file.read(count)

        def number() -> int:
            return struct.unpack("<I", take(4))[0]

        check_count(count := number())
        for _ in range(count):
            name, _calls = take(number()).decode(errors="replace"), number()
            yield name, np.frombuffer(take(4 * number()), "<f4")


def read(path: Path, specs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The importance of the inputs of those packed weights that the file knows."""
    with path.open("rb") as file:
        found = dict(_from_gguf(path) if file.read(4) == b"GGUF" else _from_legacy(path))
    importance = {}
    for name in specs.keys() & found.keys():
        shape, values = (*specs[name].stack, specs[name].view.inputs), found[name]
        if values.size != math.prod(shape) or not (values >= 0).all():
            raise GizquantError(f"{path} does not fit {name!r}; make it from this very model")
        importance[name] = values.reshape(shape)
    if not importance:
        raise GizquantError(f"{path} knows none of the weights; make it from this model's GGUF")
    return importance
