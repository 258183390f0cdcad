"""Showing what a tree holds."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gizquant_jax import _trees
from gizquant_jax._core import display
from gizquant_jax._core.display import TensorRecord
from gizquant_jax._core.tensor_kinds import Kind, kinds_of
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.registry import spell

_Tensor = Quantized | jax.Array | np.ndarray | jax.ShapeDtypeStruct


def record_of(name: str, tensor: _Tensor, nbytes: int | None = None) -> TensorRecord:
    """The facts about a tensor. `nbytes` is its size in a file, in place of that in memory."""
    if isinstance(tensor, Quantized):
        format, bytes_in_memory = spell(tensor.scheme), tensor.nbytes
    else:
        format, bytes_in_memory = tensor.dtype.name, tensor.size * tensor.dtype.itemsize
    nbytes = bytes_in_memory if nbytes is None else nbytes
    return {
        "name": name,
        "format": format,
        "packed": isinstance(tensor, Quantized),
        "shape": list(tensor.shape),
        "weights": tensor.size,
        "bits": display.bits_per_weight(nbytes, tensor.size),
        "bytes": nbytes,
    }


def _why_dense(tensor: _Tensor, kind: Kind) -> str:
    if not jnp.issubdtype(tensor.dtype, jnp.floating):
        return "not a float matrix"
    return "matrix that was not chosen" if kind is Kind.LINEAR else kind.value


def summary(tree: Any) -> str:
    """A table of a tree's tensors, with the format, shape, bits a weight and size of each.

    The last row is the total. The rows before it add up what is dense, by what the names and shapes
    suggest that it is. A large "matrix that was not chosen" is worth a look.

    Args:
        tree: Any pytree of arrays and packed weights. Other leaves are left out.

    Returns:
        The table, as lines of text.

    Raises:
        GizquantError: If two leaves have the same name.

    Example:
        >>> tree = {"up": gq.encode(jnp.ones((64, 256)), "q4"), "embed": jnp.ones((100, 256))}
        >>> print(gq.summary(tree))
        name                        format   shape         bits      size
        embed                       float32  [100, 256]  32.000  102.4 kB
        up                          q4       [64, 256]    4.133    8.5 kB
        1 dense: embedding or head           25,600      32.000  102.4 kB
        2 tensors                            41,984      21.125  110.9 kB
    """
    leaves, _ = _trees.flatten(tree)
    tensors = {name: leaf for name, leaf in leaves.items() if _trees.is_tensor(leaf)}
    kinds = kinds_of({name: tuple(tensor.shape) for name, tensor in tensors.items()})
    reasons = {
        name: _why_dense(tensor, kinds[name])
        for name, tensor in tensors.items()
        if not _trees.is_packed(tensor)
    }
    records = [record_of(name, tensor) for name, tensor in tensors.items()]
    return display.tensor_table(records, reasons)
