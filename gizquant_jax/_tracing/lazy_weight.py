"""A weight on its way to a product: cast, reshaped, transposed and indexed, but not decoded."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gizquant_jax._backends.dispatch import Implementation
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.unpacked import take_rows
from gizquant_jax._ops import api as ops


class Atom(NamedTuple):
    """An axis of the source, or a part of one. Sorted atoms are in the source's own order."""

    axis: int
    before: int
    """The product of the sizes of the parts before this one."""
    size: int


Dims = tuple[tuple[Atom, ...], ...]


def sizes(atoms: Sequence[Atom]) -> list[int]:
    return [atom.size for atom in atoms]


def _regrouped(atoms: Sequence[Atom], shape: Sequence[int]) -> Dims | None:
    left, dims = list(atoms), []
    for size in shape:
        dim: list[Atom] = []
        while size > 1:
            atom = left.pop(0)
            if size % atom.size:
                if atom.size % size:
                    return None
                left.insert(0, Atom(atom.axis, atom.before * size, atom.size // size))
                atom = atom._replace(size=size)
            size //= atom.size
            if dim and dim[-1].axis == atom.axis and dim[-1].before * dim[-1].size == atom.before:
                atom = dim[-1]._replace(size=dim.pop().size * atom.size)
            dim.append(atom)
        dims.append(tuple(dim))
    return tuple(dims)


@dataclasses.dataclass(frozen=True, eq=False)
class Lazy:
    """Methods give None for what only the dense weight could do."""

    name: str
    source: Any
    """A packed weight or, when only its use is studied, an array."""
    dims: Dims
    """The atoms of each axis of the array that this stands for."""
    dtype: np.dtype
    picks: dict[int, Any] = dataclasses.field(default_factory=dict)
    """For each indexed axis of the source, its places in the weight as it was given."""
    looked_up: bool = False
    """Whether only some rows are left, so that decoding them is no loss."""

    @classmethod
    def of(cls, name: str, source: Any) -> "Lazy":
        dims = tuple((Atom(axis, 1, n),) if n != 1 else () for axis, n in enumerate(source.shape))
        return cls(name, source, dims, jax.dtypes.canonicalize_dtype(source.dtype))

    @property
    def packed(self) -> bool:
        return isinstance(self.source, Quantized)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(sizes(dim)) for dim in self.dims)

    def atoms(self, dims: Sequence[int] | None = None) -> list[Atom]:
        return [
            atom
            for dim in (range(len(self.dims)) if dims is None else dims)
            for atom in self.dims[dim]
        ]

    def replace(self, **changes: Any) -> "Lazy":
        return dataclasses.replace(self, **changes)

    def dense(self, implementation: Implementation = None) -> Array:
        values = ops.decode(self.source, None, implementation) if self.packed else self.source
        atoms = self.atoms()
        in_order = sorted(atoms)
        ordered = values.reshape(sizes(in_order)).transpose(
            [in_order.index(atom) for atom in atoms]
        )
        return ordered.reshape(self.shape).astype(self.dtype)

    def transpose(self, order: Sequence[int]) -> "Lazy":
        return self.replace(dims=tuple(self.dims[dim] for dim in order))

    def reshape(self, shape: Sequence[int]) -> "Lazy | None":
        if not math.prod(shape) == math.prod(self.shape) > 0:
            return None
        dims = _regrouped(self.atoms(), shape)
        return None if dims is None else self.replace(dims=dims)

    def take(self, dim: int, places: Any) -> "Lazy | None":
        """The slices at a vector of places along one axis."""
        if len(self.dims[dim]) != 1 or not len(places):
            return None
        axis, _, size = self.dims[dim][0]
        if size != self.source.shape[axis] or (self.packed and axis in self.source.input_axes):
            return None
        new_atoms = (Atom(axis, 1, len(places)),) if len(places) > 1 else ()
        picks = jnp.asarray(self.picks[axis])[places] if axis in self.picks else places
        rows = self.packed and axis >= len(self.source.stack)
        return self.replace(
            source=_rows(self.source, axis, places) if rows else _slices(self.source, axis, places),
            dims=(*self.dims[:dim], new_atoms, *self.dims[dim + 1 :]),
            picks={**self.picks, axis: picks},
            looked_up=self.looked_up or rows,
        )


def _slices(source: Any, axis: int, places: Any) -> Any:
    def take(leaf: Array) -> Array:
        if len(places) == 1:
            return jax.lax.dynamic_slice_in_dim(leaf, places[0], 1, axis)
        return jnp.take(leaf, places, axis, mode="clip")

    return jax.tree.map(take, source)


def _rows(q: Quantized, axis: int, places: Any) -> Quantized:
    view, axis = q.view, axis - len(q.stack)
    rows = jnp.arange(view.outputs).reshape(view.output_shape)
    rows = jnp.take(rows, places, view.output_axes.index(axis), mode="clip").reshape(-1)
    shape = (*view.shape[:axis], len(places), *view.shape[axis + 1 :])
    return take_rows(q, rows, View(shape, view.input_axes))
