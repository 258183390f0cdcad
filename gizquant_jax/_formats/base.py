"""What every format has in common: the format object and the pytree that holds a weight."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike, DTypeLike

from gizquant_jax import codebook, tiles
from gizquant_jax._core import packing
from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.packing import GROUP, SLAB
from gizquant_jax._formats.ggml_types import Subs
from gizquant_jax.errors import GizquantError

Layout = Literal["cpu", "tpu", "gpu"]
STORED: Layout = "gpu"
"""The layout in tile order, which files hold. The others have outputs as their last axis."""


class Side(NamedTuple):
    """A leaf `[values, rows]` beside the codes."""

    dtype: DTypeLike
    per_span: int = 1
    """Its values for each span of a row, or 0 if one value serves the whole row."""


class AffineForm(NamedTuple):
    """A promise that each weight is `level * scale + offset`, and the sides that hold those.

    It is all that the native kernels need to know about a format.
    """

    rotation: Literal["signed", "regular"] | None = None
    """Which Hadamard matrix `Format.rotation` is."""
    scales: str | None = None
    offsets: str | None = None
    zero_points: str | None = None
    """In place of offsets: they are subtracted from the level before it is scaled."""
    centre: int = 0
    """The zero point where none is held. Levels less this should fit in an int8."""
    multipliers: str | None = None
    """A level is first multiplied by these, and rounded to INT8."""
    subs: Subs | None = None
    """GGUF's sub-scales, in the side "subs". With them, offsets are subtracted."""


class SideReader(Protocol):
    def __call__(self, name: str, index: Any = 0, /) -> Array:
        """Value `index` of a side in the span at hand, widened to float32 or uint32."""


class Format(abc.ABC):
    """How weights become codes and back. Subclasses are frozen dataclasses of options.

    A code has a *level*. The sides give *factors* for each group of `grain` inputs, and those turn
    a level into a value. The steps are elementwise, so XLA and the kernels share them; packing,
    layouts, stacking, padding and rotating are done for them.
    """

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    bits: int
    """Bits in a code, without scales or padding."""

    code_dtype: ClassVar[str] = "U32"
    """The safetensors dtype of the packed codes."""

    mirrored: bool = False
    """Whether the table holds magnitudes, and a code's top bit is its sign."""

    signed: bool | None = None
    """If a level is its code: whether that is two's complement, rather than counted from 0."""

    float_type: np.dtype | None = None
    """If codes are floating-point numbers, their type."""

    @property
    def id(self) -> int | None:
        """The format's number in gizml:quant, if it has one."""
        return None

    @property
    def scaled(self) -> bool:
        """Whether the only factor is a multiplier for each row of each block of 128."""
        return False

    @property
    def smallest(self) -> float:
        """A tensor with nothing above this magnitude loses its precision in this format."""
        return 2.0**-112  # Below it, scales are no longer normal float32 numbers.

    @property
    def rotation(self) -> np.ndarray | None:
        """The orthogonal matrix that takes each block of inputs to the format's basis."""
        return None

    @property
    def grain(self) -> int:
        """The neighbouring inputs that share all their factors."""
        return GROUP

    @property
    def span(self) -> int:
        """The inputs after which the pattern of codes and sides repeats."""
        return math.lcm(GROUP, self.grain)

    @property
    def input_multiple(self) -> int:
        """Inputs are padded with zeros to a multiple of this."""
        return math.lcm(self.span, 1 if self.rotation is None else len(self.rotation))

    @property
    @abc.abstractmethod
    def weight_type(self) -> type[Quantized]:
        """The pytree that holds a weight in this format."""

    @property
    def sides(self) -> dict[str, Side]:
        return {}

    @property
    def book(self) -> ShapeDtypeStruct | None:
        """The `codebook` leaf, if there is one."""
        return None

    @property
    def affine_form(self) -> AffineForm | None:
        """What `factors` and `apply` come to, if the native kernels may rely on it."""
        return None

    def with_book(self, codebook: ArrayLike | None) -> tuple[Format, Array | None]:
        """The format and `codebook` leaf that stand for a user's sorted book, or the default."""
        if codebook is not None:
            raise GizquantError(f"{self.name} has no codebook; leave `codebook` out")
        return self, None

    def fallback(self, inputs: int) -> Format | None:
        """What other programs can read at this width: this format, a relative, or nothing."""
        return self

    def check_view(self, view: View) -> None:  # noqa: B027
        """Refuse a shape that the format cannot hold."""

    def fit(
        self, values: Array, held: Mapping[str, Array], importance: Array | None
    ) -> dict[str, Array]:
        """The sides, as `[rows, values]`, for float32 `[rows, columns]` in the format's basis.

        `held` has the codebook and, if they are already decided, the sides that serve whole rows.
        `importance` is how much each column's squared error counts.
        """
        return {}

    def factors(self, side: SideReader, group: Any) -> tuple[Array, ...]:
        """The float32 factors of a group, counted from the start of its span."""
        return tuple(side(name, group if s.per_span else 0) for name, s in self.sides.items())

    @abc.abstractmethod
    def nearest(self, book: Any, values: Array, cut: Array | None, *factors: Array) -> Array:
        """The uint32 code of each value.

        A value takes the upper of its two neighbours if it lies more than `cut` of the way there.
        None means half way, and uniform noise gives stochastic rounding.
        """

    def table(self, book: Any) -> Array | None:
        """The levels, if codes look them up."""
        return book

    def level(self, leading: Array) -> Array:
        """Without a table, the float32 level of each code in the top bits of a uint32."""
        return (packing.signed_level if self.signed else packing.unsigned_level)(leading, self.bits)

    def apply(self, level: Array, *factors: Array) -> Array:
        """The value that a level stands for."""
        return level * factors[0]

    def levels(self, book: Any, leading: Array) -> Array:
        """The level of each code, with or without a table."""
        table = self.table(book)
        if table is None:
            return self.level(leading)
        return codebook.lookup_leading(table, leading, self.mirrored)

    def every_level(self, book: Array | None) -> Array:
        """The float32 levels of the codes from 0 to `2 ** bits - 1`."""
        table = self.table(book)
        if table is None:
            return self.level(jnp.arange(1 << self.bits, dtype=jnp.uint32) << (32 - self.bits))
        table = table.astype(jnp.float32)
        return jnp.concatenate([table, -table]) if self.mirrored else table

    def is_finite(self, q: Quantized) -> Array:
        """Whether the weight decodes to finite numbers."""
        floats = [side for side in q.sides.values() if jnp.issubdtype(side.dtype, jnp.floating)]
        return jnp.stack([jnp.isfinite(side).all() for side in floats]).all()

    def padded(self, view: View) -> tuple[int, int]:
        """The rows and columns that are really held for a view."""
        rows = tiles.round_up(view.outputs, tiles.ROWS)
        return rows, tiles.round_up(view.inputs, self.input_multiple)

    def leaves(self, rows: int, columns: int) -> dict[str, ShapeDtypeStruct]:
        """The shape and dtype of each leaf in the stored layout, for padded sizes."""
        tiled = (rows // tiles.ROWS, columns // GROUP * self.bits, tiles.ROWS * SLAB)
        leaves = {"codes": ShapeDtypeStruct(tiled, jnp.uint32)}
        for name, side in self.sides.items():
            count = columns // self.span * side.per_span if side.per_span else 1
            leaves[name] = ShapeDtypeStruct((count, rows), side.dtype)
        return leaves if self.book is None else {**leaves, "codebook": self.book}

    def outline(self, view: View, dtype: DTypeLike, stack: tuple[int, ...] = ()) -> Quantized:
        """A weight in the stored layout whose leaves are only shapes and dtypes."""
        leaves = self.leaves(*self.padded(view)).items()
        stacked = {name: leaf.update(shape=stack + leaf.shape) for name, leaf in leaves}
        return self.weight(stacked, view, dtype, STORED)

    def weight(
        self, leaves: Mapping[str, Any], view: View, dtype: DTypeLike, layout: Layout
    ) -> Quantized:
        """The pytree of these leaves."""
        frame = view.framed(*self.padded(view))
        return self.weight_type(
            **leaves, scheme=self, frame=frame, dtype=np.dtype(dtype), layout=layout
        )


_T = TypeVar("_T")


@dataclass_transform(frozen_default=True, kw_only_default=True)
def weight_class(cls: type[_T]) -> type[_T]:
    """Make a subclass of `Quantized` a frozen dataclass and a pytree."""
    decorate = dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
    return jax.tree_util.register_dataclass(decorate(cls))


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


@weight_class
class Quantized:
    """A packed weight: a pytree whose leaves are its codes and its format's side arrays.

    Stack axes (layers, experts) lead on every leaf, so `vmap` and `lax.scan` take them apart.
    """

    codes: Array
    scheme: Format = _static()
    """The format with its options; `encode` accepts it in place of a name."""
    frame: View = _static()
    """The view, less the sizes that the leaves tell. A shard then has the whole's structure."""
    dtype: np.dtype = _static()
    """The dtype of the weight that was encoded."""
    layout: Layout = _static()

    __array_ufunc__ = None  # So that NumPy leaves `x @ q` to us.

    @property
    def view(self) -> View:
        return self.frame.filled(*self.padded)

    @property
    def format(self) -> str:
        return self.scheme.name

    @property
    def stack(self) -> tuple[int, ...]:
        """The leading axes that count separate weights."""
        return self.codes.shape[: -3 if self.layout == STORED else -2]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight that was encoded."""
        return self.stack + self.view.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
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
        return 8 * self.nbytes / max(self.size, 1)

    @property
    def padded(self) -> tuple[int, int]:
        """The rows and columns that the codes hold."""
        if self.layout == STORED:
            row_blocks, slabs, _ = self.codes.shape[-3:]
            return row_blocks * tiles.ROWS, slabs * GROUP // self.scheme.bits
        words, rows = self.codes.shape[-2:]
        return rows, words * 32 // self.scheme.bits

    @property
    def words(self) -> Array:
        """The codes with outputs as their last axis, whatever the layout."""
        return tiles.from_tiles(self.codes) if self.layout == STORED else self.codes

    @property
    def leaves(self) -> dict[str, Any]:
        """The arrays that the weight holds, by name."""
        names = [field.name for field in dataclasses.fields(self) if not field.metadata]
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @property
    def sides(self) -> dict[str, Array]:
        """The leaves other than codes and codebook, each `[..., values, rows]`."""
        return {name: getattr(self, name) for name in self.scheme.sides}

    @property
    def book(self) -> Any:
        """The `codebook` leaf, or None."""
        return getattr(self, "codebook", None)

    def replace(self, **changes: Any) -> Self:
        """A copy with some leaves replaced."""
        return dataclasses.replace(self, **changes)

    def with_view(self, view: View) -> Self:
        """The same matrix, seen as another tensor."""
        return self.replace(frame=view.framed(*self.scheme.padded(view)))

    @property
    def mT(self) -> Self:
        """The same leaves with the last two axes swapped. The input axis moves along."""
        view = self.view
        if len(view.shape) != 2 or len(view.input_axes) != 1:
            raise GizquantError(f"only a matrix can be transposed, not {view}; use `fuse`")
        return self.with_view(View(view.shape[::-1], (1 - view.input_axes[0],)))

    @property
    def T(self) -> Self:
        """The transpose of a matrix."""
        if self.stack:
            raise GizquantError("`T` would move this weight's stack axes; use `mT`")
        return self.mT

    def __matmul__(self, x: ArrayLike) -> Array:
        from gizquant_jax._ops.api import (
            matmul,  # The operators are the one import against the grain.
        )

        return matmul(self, x)

    def __rmatmul__(self, x: ArrayLike) -> Array:
        from gizquant_jax._ops.api import matmul

        return matmul(x, self)

    def check(self) -> None:
        """Refuse leaves that no longer fit together, as after a careless split or slice."""
        wanted = self.scheme.padded(self.view)
        expected = {k: self.stack + v.shape for k, v in self.scheme.leaves(*wanted).items()}
        if self.layout != STORED:
            expected["codes"] = (*self.stack, wanted[1] * self.scheme.bits // 32, wanted[0])
        found = {name: leaf.shape for name, leaf in self.leaves.items()}
        if found != expected or self.view.framed(*wanted) != self.frame:
            raise GizquantError(
                f"the leaves of a {self.format} weight do not fit together: {found}, where "
                f"{expected} belong. Slice leaves only along their stack axes, and split them "
                "with `partition_specs`"
            )

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        if not leaves or not all(hasattr(leaf, "dtype") for leaf in leaves):
            return f"Quantized({self.format}, {self.leaves})"
        return (
            f"Quantized({self.format}, {self.dtype.name}{list(self.shape)}, "
            f"{self.bits_per_weight:.3f} bits a weight, {self.nbytes:,} bytes)"
        )
