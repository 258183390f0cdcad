"""Showing what a tree holds."""

from typing import Any

from gizquant_jax import _trees
from gizquant_jax._core import display
from gizquant_jax._formats.registry import spell


def record(name: str, tensor: Any, size: int | None = None) -> dict[str, Any]:
    """What there is to say of an array or a packed weight, of `size` bytes if it is in a file."""
    packed = _trees.is_packed(tensor)
    if size is None:
        size = tensor.nbytes if packed else tensor.size * tensor.dtype.itemsize
    return {
        "name": name,
        "format": spell(tensor.scheme) if packed else tensor.dtype.name,
        "packed": packed,
        "shape": list(tensor.shape),
        "weights": tensor.size,
        "bits": 8 * size / max(tensor.size, 1),
        "bytes": size,
    }


def summary(tree: Any) -> str:
    """A table of the tree's tensors, with format, shape, bits a weight and size."""
    leaves = _trees.flatten(tree)[0].items()
    return display.tensor_table(
        [record(name, leaf) for name, leaf in leaves if _trees.is_tensor(leaf)]
    )
