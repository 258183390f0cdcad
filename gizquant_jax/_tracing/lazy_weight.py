"""A weight on its way to a product: cast, reshaped, transposed and indexed, but not decoded.

Reshapes and transposes move no data. They only regroup the factors of the source's axes: a
`[32, 8]` source that is reshaped to `[4, 64]` has the dims `((4 of axis 0), (8 of axis 0, 8 of
axis 1))`. Indexing does slice the source, which stays packed.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, NamedSharding, P, lax

from gizquant_jax import tiles
from gizquant_jax._backends.dispatch import Implementation
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.unpacked import take_rows
from gizquant_jax._ops import api as ops
from gizquant_jax._ops.operands import over_stack
from gizquant_jax._ops.sharding import partition_specs
from gizquant_jax._tracing import explicit_axes

Indices = Array | np.ndarray
"""A vector of indices. NumPy's are known while tracing."""

NO_INDEX = np.iinfo(np.int32).max
"""The index recorded for a slice that a gather filled in. A scatter drops it."""


class NeedsDense(Exception):
    """Only the dense weight can serve. The message, if any, describes the operation."""


class AxisFactor(NamedTuple):
    """An axis of the source, or a part of one. Sorted factors are in the source's own order."""

    axis: int
    outer_size: int
    """The product of the sizes of the axis' more significant factors."""
    size: int


class Fill(NamedTuple):
    """The slices that a gather read out of range. Both arrays broadcast against the source."""

    mask: Array
    values: Array


class Adapter(NamedTuple):
    """A low-rank term that is added to a packed weight. Indexing the weight leaves it whole."""

    down: Array
    """`[*stack, *inputs, rank]`."""
    up: Array
    """`[*stack, *outputs, rank]`."""


Dims = tuple[tuple[AxisFactor, ...], ...]


def sizes(factors: Iterable[AxisFactor]) -> list[int]:
    return [factor.size for factor in factors]


def _whole_axis(axis: int, size: int) -> tuple[AxisFactor, ...]:
    """An axis of size 1 has no factor, so it can come and go freely."""
    return () if size == 1 else (AxisFactor(axis, 1, size),)


def _regrouped(factors: Sequence[AxisFactor], shape: Sequence[int]) -> Dims:
    """Deal the factors out to the dims of `shape`, splitting those that straddle two."""
    remaining = list(factors)
    dims = []
    for size in shape:
        dim: list[AxisFactor] = []
        while size > 1:
            factor = remaining.pop(0)
            if size % factor.size:
                if factor.size % size:
                    raise NeedsDense("a reshape that mixes its axes")
                inner = AxisFactor(factor.axis, factor.outer_size * size, factor.size // size)
                remaining.insert(0, inner)
                factor = factor._replace(size=size)
            size //= factor.size
            if dim and _are_adjacent(dim[-1], factor):
                dim[-1] = dim[-1]._replace(size=dim[-1].size * factor.size)
            else:
                dim.append(factor)
        dims.append(tuple(dim))
    return tuple(dims)


def _are_adjacent(outer: AxisFactor, inner: AxisFactor) -> bool:
    return outer.axis == inner.axis and outer.outer_size * outer.size == inner.outer_size


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class LazyWeight:
    """Stands for an array of the traced program. Its methods may raise `NeedsDense`."""

    source: Any
    """A packed weight or, when only its use is studied, an array."""
    indices: dict[int, Indices] = dataclasses.field(default_factory=dict)
    """For each sliced axis of the source, the indices in the weight as it was given."""
    fill: Fill | None = None
    adapter: Adapter | None = None
    name: str = jax.tree.static()
    dims: Dims = jax.tree.static()  # noqa: RUF009
    """The factors of each axis of the array that this stands for."""
    dtype: np.dtype = jax.tree.static()  # noqa: RUF009
    sharding: NamedSharding | None = jax.tree.static(default=None)  # noqa: RUF009
    """That array's sharding over explicit mesh axes, or None if it is not split along any."""
    rows_selected: bool = jax.tree.static(default=False)
    """Whether only some rows are left, as after a lookup, so that decoding them is no loss."""
    manual_splits: tuple[tuple[int, tuple[str, ...]], ...] = jax.tree.static(default=())
    """Each axis of the source that only `shard_map` has sliced, with the mesh axes that did."""
    derived_from: tuple[tuple[str, str], ...] = jax.tree.static(default=())
    """If the source was computed from weights: their names, each with the first operation."""

    @classmethod
    def of(cls, name: str, source: Any) -> Self:
        dims = tuple(_whole_axis(axis, size) for axis, size in enumerate(source.shape))
        dtype = jax.dtypes.canonicalize_dtype(source.dtype)
        return cls(name=name, source=source, dims=dims, dtype=dtype)

    @property
    def packed(self) -> bool:
        return isinstance(self.source, Quantized)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(sizes(dim)) for dim in self.dims)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def indexed_axes(self) -> set[int]:
        """The axes of the source of which the program, over all its shards, takes only a part."""
        return set(self.indices) - set(dict(self.manual_splits))

    @property
    def is_rounded(self) -> bool:
        """Whether `dtype` cannot hold every value of the source's dtype."""
        original = jnp.finfo(jax.dtypes.canonicalize_dtype(self.source.dtype))
        present = jnp.finfo(self.dtype)
        return present.nmant < original.nmant or present.nexp < original.nexp

    def factors(self, dims: Iterable[int] | None = None) -> list[AxisFactor]:
        """The factors of some dims, or of all."""
        dims = range(len(self.dims)) if dims is None else dims
        return [factor for dim in dims for factor in self.dims[dim]]

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_sharding_of(self, aval: Any) -> Self:
        """The weight with a type's explicit sharding: the same object, if that is no change."""
        sharding = aval.sharding if any(aval.sharding.spec) else None
        return self if self.sharding == sharding else self.replace(sharding=sharding)

    def adapter_matrices(self, transposed: bool = False) -> tuple[Array, Array] | None:
        """Those that lead from the source's inputs to its outputs, or if `transposed` back.

        They are `[*stack, inputs, rank]` and `[*stack, rank, outputs]`, for the indices taken.
        """
        if self.adapter is None:
            return None
        q = self.source
        output_axes = [len(q.stack) + axis for axis in q.view.output_axes]

        def matrices(factor: Array, axes: Sequence[int]) -> Array:
            for position, axis in enumerate([*range(len(q.stack)), *axes]):
                if axis in self.indices:
                    factor = _take_slices(factor, position, self.indices[axis])
            width = math.prod(q.shape[axis] for axis in axes)
            return explicit_axes.reshape(factor, [*q.stack, width, factor.shape[-1]])

        down, up = matrices(self.adapter.down, q.input_axes), matrices(self.adapter.up, output_axes)
        return (up, down.mT) if transposed else (down, up.mT)

    def dense(self, implementation: Implementation = None) -> Array:
        """The array that this stands for."""
        values = ops.decode(self.source, None, implementation) if self.packed else self.source
        if adapter := self.adapter_matrices():
            update = jnp.matmul(*adapter, precision=lax.Precision.HIGHEST).mT
            values += over_stack(self.source.view.from_matrix, len(self.source.stack))(update)
        values = jnp.asarray(values, self.dtype)
        if self.fill is not None:
            values = jnp.where(self.fill.mask, self.fill.values.astype(self.dtype), values)
        factors = self.factors()
        source_order = sorted(factors)
        values = explicit_axes.reshape(values, sizes(source_order))
        values = values.transpose([source_order.index(factor) for factor in factors])
        values = explicit_axes.reshape(values, self.shape)
        if self.sharding is None:
            return explicit_axes.replicated(values)
        return explicit_axes.with_sharding(values, self.sharding)

    def transpose(self, order: Sequence[int]) -> Self:
        return self.replace(dims=tuple(self.dims[dim] for dim in order), sharding=None)

    def reshape(self, shape: Sequence[int]) -> Self:
        if self.size == 0 or math.prod(shape) != self.size:
            raise NeedsDense
        return self.replace(dims=_regrouped(self.factors(), shape), sharding=None)

    def _source_axis(self, dim: int) -> int:
        """The axis of the source that `take` would slice for a dim."""
        factors = self.dims[dim]
        if len(factors) != 1 or factors[0].size != self.source.shape[factors[0].axis]:
            raise NeedsDense("an index into a reshaped axis")
        if self.packed and factors[0].axis in self.source.input_axes:
            raise NeedsDense("an index into its `input_axes`")
        return factors[0].axis

    def take(
        self, dim: int, indices: Indices, fill_value: Array | None = None, sliced_source: Any = None
    ) -> Self:
        """The slices at some indices of one dim. With a `fill_value`, the index -1 gives that.

        `sliced_source` is those slices of the source, if the caller has them already.
        """
        axis = self._source_axis(dim)
        if not len(indices):
            raise NeedsDense("an empty slice")
        takes_rows = self.packed and axis >= len(self.source.stack)
        source = sliced_source
        if source is None:  # For the index -1 these take some other slice, which `fill` then masks.
            source = (_take_rows if takes_rows else _take_slices)(self.source, axis, indices)
        indices = explicit_axes.replicated(indices)
        original_indices = indices
        if axis in self.indices:
            original_indices = jnp.asarray(self.indices[axis])[indices]
        fill = self.fill
        if fill is not None and fill.mask.shape[axis] > 1:
            fill = _take_slices(fill, axis, indices)
        if fill_value is not None:
            out_of_range = indices < 0
            original_indices = jnp.where(out_of_range, NO_INDEX, original_indices)
            other_axes = [other for other in range(self.source.ndim) if other != axis]
            fill = _with_fill(fill, jnp.expand_dims(out_of_range, other_axes), fill_value)
        return self.replace(
            source=source,
            indices={**self.indices, axis: original_indices},
            fill=fill,
            dims=(*self.dims[:dim], _whole_axis(axis, len(indices)), *self.dims[dim + 1 :]),
            sharding=None,
            rows_selected=self.rows_selected or takes_rows,
            manual_splits=tuple(split for split in self.manual_splits if split[0] != axis),
        )


def _with_fill(earlier: Fill | None, mask: Array, value: Array) -> Fill:
    value = value.astype(jnp.float32)
    if earlier is None:
        return Fill(mask, jnp.broadcast_to(value, mask.shape))
    return Fill(mask | earlier.mask, jnp.where(mask, value, earlier.values))


def _take_slices(tree: Any, axis: int, indices: Indices) -> Any:
    """Index one axis of every leaf."""

    def take(leaf: Array, indices: Array) -> Array:
        if len(indices) == 1:  # XLA can often read a slice in place, but copies for a gather.
            return lax.dynamic_slice_in_dim(leaf, indices[0], 1, axis)
        return jnp.take(leaf, indices, axis, mode="clip")

    def take_keeping_splits(leaf: Array) -> Array:
        entries = list(jax.typeof(leaf).sharding.spec)
        entries[axis] = None
        return explicit_axes.partitioned_by_compiler(take, P(*entries), leaf, indices)

    return jax.tree.map(take_keeping_splits, tree)


def _take_rows(q: Quantized, axis: int, indices: Indices) -> Quantized:
    """Index one output axis of a packed weight. The rows are split as the indices are."""
    view = q.view
    view_axis = axis - len(q.stack)
    shape = (*view.shape[:view_axis], len(indices), *view.shape[view_axis + 1 :])
    taken_view = View(shape, view.input_axes)

    def take(q: Quantized, traced_indices: Array) -> Quantized:
        # A trellis stays packed only if it can tell which rows are taken.
        numpy, chosen = (np, indices) if isinstance(indices, np.ndarray) else (jnp, traced_indices)
        rows = numpy.arange(view.outputs).reshape(view.output_shape)
        rows = numpy.take(rows, chosen, view.output_axes.index(view_axis), mode="clip")
        return take_rows(q, rows.reshape(-1), taken_view)

    specs = P()
    if explicit_axes.is_sharded(indices) and len(view.output_axes) == 1:
        sharding = jax.typeof(indices).sharding
        [split] = sharding.spec
        if len(indices) % (tiles.ROWS * explicit_axes.shard_count(sharding.mesh, split)) == 0:
            unsplit = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (q, indices))
            taken = jax.eval_shape(take, *unsplit)
            specs = partition_specs(taken, P(*[None] * axis, split))
    return explicit_axes.partitioned_by_compiler(take, specs, q, indices)
