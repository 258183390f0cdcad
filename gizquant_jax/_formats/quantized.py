"""The pytree that holds a packed weight."""

from __future__ import annotations

import dataclasses
import math
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Literal,
    NoReturn,
    Self,
    TypeVar,
    cast,
    dataclass_transform,
)

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gizquant_jax import tiles
from gizquant_jax._core import display
from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.packing import SLAB
from gizquant_jax.errors import GizquantError

if TYPE_CHECKING:
    from gizquant_jax._formats.base import Format

Layout = Literal["cpu", "tpu", "gpu"]
TILE_LAYOUT: Layout = "gpu"
"""The layout in tile order, which files hold. The others have outputs as their last axis."""

_Weight = TypeVar("_Weight")


class _NotAnArrayError(GizquantError, TypeError):
    """A `TypeError` too, which is what libraries expect of something that is no array."""


class _NoArrayAttributeError(GizquantError, AttributeError):
    """An `AttributeError` too, so that `hasattr` still answers."""


@dataclass_transform(frozen_default=True, kw_only_default=True)
def weight_class(cls: type[_Weight]) -> type[_Weight]:
    """Make a subclass of `Quantized` a frozen dataclass and a pytree."""
    as_dataclass = dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
    return jax.tree_util.register_dataclass(as_dataclass(cls))


@weight_class
class Quantized:
    """A packed weight: a pytree whose leaves are its codes, its scales and any codebook.

    `encode` and `load` make one. Stack axes (layers, experts) lead on every leaf, so `vmap` and
    `lax.scan` take them apart. `x @ q.T` is `linear(x, q)`. It never turns into an array unasked.

    Example:
        >>> q = gq.encode(jnp.ones((64, 256)), "q4")
        >>> q
        Quantized(q4, float32[64, 256], 4.133 bits a weight, 8,464 bytes)
        >>> list(q.leaves)
        ['codes', 'scales', 'codebook']
    """

    codes: Array
    scheme: Format = jax.tree.static()
    """The format with all its options. `encode` accepts it in place of a name."""
    static_view: View = jax.tree.static()
    """The view without the sizes that follow from the leaves, so shards share one treedef."""
    dtype: np.dtype = jax.tree.static()
    """The dtype of the weight that was encoded."""
    layout: Layout = jax.tree.static()
    """The order of the codes: "cpu", "tpu" or "gpu"."""

    serialized_name: ClassVar[str]
    """A subclass's name in exported programs. It stays as it is if the class is renamed."""

    # Not a field here, but one in the subclasses of the formats that have a codebook.
    codebook = cast(Any, None)

    __array_ufunc__ = None  # So that NumPy leaves `x @ q` to us.

    if TYPE_CHECKING:  # `_ops.operators` adds these, since they run operations.

        def __matmul__(self, x: ArrayLike) -> Array: ...

        def __rmatmul__(self, x: ArrayLike) -> Array: ...

    @property
    def view(self) -> View:
        return self.static_view.restore_sizes(*self.padded)

    @property
    def format(self) -> str:
        """The name of its format, without options."""
        return self.scheme.name

    @property
    def stack(self) -> tuple[int, ...]:
        """The sizes of the leading axes that count separate weights."""
        matrix_axes = 3 if self.layout == TILE_LAYOUT else 2
        return self.codes.shape[:-matrix_axes]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight that was encoded."""
        return self.stack + self.view.shape

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The product of `shape`."""
        return math.prod(self.shape)

    @property
    def input_axes(self) -> tuple[int, ...]:
        """The axes of `shape` that `linear` sums over."""
        return tuple(len(self.stack) + axis for axis in self.view.input_axes)

    @property
    def nbytes(self) -> int:
        """The bytes really held, with scales, codebook and padding."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def bits_per_weight(self) -> float:
        """`8 * nbytes / size`."""
        return display.bits_per_weight(self.nbytes, self.size)

    @property
    def padded(self) -> tuple[int, int]:
        """The rows and columns that the codes hold."""
        if self.layout == TILE_LAYOUT:
            row_blocks, slabs, _ = self.codes.shape[-3:]
            words, rows = slabs * SLAB, row_blocks * tiles.ROWS
        else:
            words, rows = self.codes.shape[-2:]
        rows_in_word = self.scheme.rows_in_word
        return rows * rows_in_word, words * 32 // (self.scheme.bits * rows_in_word)

    @property
    def words(self) -> Array:
        """The codes with outputs as their last axis, whatever the layout."""
        return tiles.from_tiles(self.codes) if self.layout == TILE_LAYOUT else self.codes

    @classmethod
    def leaf_names(cls) -> list[str]:
        """Those that a weight of this class may have."""
        return [field.name for field in dataclasses.fields(cls) if "static" not in field.metadata]

    @property
    def leaves(self) -> dict[str, Any]:
        """The arrays that the weight holds, by name."""
        leaves = {name: getattr(self, name) for name in self.leaf_names()}
        return {name: leaf for name, leaf in leaves.items() if leaf is not None}

    @property
    def scale_arrays(self) -> dict[str, Array]:
        """The leaves other than codes and codebook, each `[..., values, rows]`."""
        return {name: getattr(self, name) for name in self.scheme.scale_specs}

    def replace(self, **changes: Any) -> Self:
        """A copy with some leaves replaced.

        Args:
            **changes: Arrays, by their names in `leaves`.

        Returns:
            A weight of the same format and shape.

        Example:
            >>> q = gq.encode(jnp.ones((16, 128)), "int8")
            >>> round(float(gq.decode(q.replace(scales=2 * q.scales))[0, 0]), 3)
            2.0
        """
        return dataclasses.replace(self, **changes)

    def with_view(self, view: View) -> Self:
        """The same matrix, seen as another tensor."""
        return self.replace(static_view=view.erase_sizes(*self.scheme.padded(view)))

    @property
    def mT(self) -> Self:
        """The same leaves with the last two axes swapped. The input axis moves along."""
        view = self.view
        if len(view.shape) != 2 or len(view.input_axes) != 1:
            raise GizquantError(f"only a matrix can be transposed, not {view}; use `fuse`")
        return self.with_view(View(view.shape[::-1], view.output_axes))

    @property
    def T(self) -> Self:
        """The transpose of a matrix without stack axes."""
        if self.stack:
            raise GizquantError("`T` would move this weight's stack axes; use `mT`")
        return self.mT

    def check(self) -> None:
        """Refuse leaves that no longer fit together, as after a careless split or slice."""
        rows, columns = self.scheme.padded(self.view)
        specs = self.scheme.leaf_specs(rows, columns)
        expected = {name: self.stack + spec.shape for name, spec in specs.items()}
        if self.layout != TILE_LAYOUT:
            row_blocks, slabs, _ = specs["codes"].shape
            expected["codes"] = (*self.stack, slabs * SLAB, row_blocks * tiles.ROWS)
        actual = {name: leaf.shape for name, leaf in self.leaves.items()}
        if actual != expected or self.view.erase_sizes(rows, columns) != self.static_view:
            raise GizquantError(
                f"the leaves of a {self.format} weight do not fit together: {actual}, where "
                f"{expected} belong. Slice leaves only along their stack axes, and split them "
                "with `partition_specs`"
            )

    def _no_array_message(self) -> str:
        return (
            f"a packed {self.format} weight is no array; run the model that holds it through "
            "`gizquant_jax.fuse`, or use `linear` or `decode`"
        )

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise _NotAnArrayError(self._no_array_message())

    __array__ = __getitem__ = __neg__ = __pow__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __iter__ = None  # Or else `__getitem__` would make it look like a sequence.

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            if not name.startswith("_") and hasattr(Array, name):
                raise _NoArrayAttributeError(f"`{name}`: {self._no_array_message()}")
            return object.__getattribute__(self, name)  # It raises the usual error.

    def __repr__(self) -> str:
        try:
            self.check()
        except (GizquantError, AttributeError, ValueError):
            # A tree like this one may hold anything for leaves, such as None or shardings.
            return f"Quantized({self.format}, {self.leaves})"
        return (
            f"Quantized({self.format}, {self.dtype.name}{list(self.shape)}, "
            f"{self.bits_per_weight:.3f} bits a weight, {self.nbytes:,} bytes)"
        )


@weight_class
class GroupedWeight(Quantized):
    """A weight in a format that brings no class of its own, such as a user's."""

    serialized_name = "gizquant_jax.GroupedWeight"

    scales: Array | None = None
    zero_points: Array | None = None
    offsets: Array | None = None
    tensor_scale: Array | None = None
    codebook: Array | None = None
