"""Measuring the hessian of each weight's inputs on a model's own batches."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax

from gizquant_jax import _trees
from gizquant_jax._encoding.hessian import OuterProducts
from gizquant_jax._tracing import explicit_axes
from gizquant_jax._tracing.interpreter import Values, is_lazy
from gizquant_jax._tracing.lazy_weight import AxisFactor, Indices
from gizquant_jax._tracing.product import Product
from gizquant_jax._tracing.ragged_dot import RaggedDot
from gizquant_jax._transforms.batches import Repeats, checked_batches
from gizquant_jax._transforms.find_linears import Finder, Linear, run_finder
from gizquant_jax._transforms.watcher import Watcher, split_off_static
from gizquant_jax.errors import GizquantError

Sums = dict[str, OuterProducts]


class _Accumulator(Watcher):
    """Adds each product's inputs to its weight's sums. Those are refs, which loops can update."""

    def __init__(self, linears: Mapping[str, Linear], sums: Sums, block_size: int | None) -> None:
        super().__init__()
        self.linears = linears
        self.block_size = block_size
        self.refs = jax.tree.map(jax.new_ref, sums)
        self.mesh = jax.sharding.get_abstract_mesh()

    def sums(self) -> Sums:
        return jax.tree.map(lambda ref: ref[...], self.refs)

    def see(self, product: Product) -> None:
        weight = product.weight
        if weight.name not in self.refs:
            return
        linear = self.linears[weight.name]
        inputs_sliced = set(linear.input_axes) & weight.indexed_axes
        if inputs_sliced or not product.contracts(linear.stack_dims, linear.input_axes):
            return
        rows = _rows_of_all_inputs(product, linear)
        if isinstance(product, RaggedDot):
            of_groups = functools.partial(OuterProducts.of_groups, block_size=self.block_size)
            of_experts = explicit_axes.partitioned_by_compiler(
                of_groups, P(), rows, product.sizes_by_sequence
            )
            update = jax.tree.map(
                lambda sums: product.by_source(sums, linear.stack_dims), of_experts
            )
        else:
            of_rows = functools.partial(OuterProducts.of_blocks, size=self.block_size)
            update = explicit_axes.partitioned_by_compiler(of_rows, P(), rows)
        self._add(weight.name, update, weight.indices)

    def _add(self, name: str, update: OuterProducts, indices: Mapping[int, Indices]) -> None:
        """Add to the matrices of the stack at `indices`, by default all along each axis."""
        stack_indices = [
            jnp.asarray(indices.get(axis, np.arange(size)))
            for axis, size in enumerate(update.tokens.shape)
        ]
        # Within `auto_axes` the mesh has other axis types than the one on which the refs live.
        with jax.sharding.use_abstract_mesh(self.mesh):
            if self.mesh.explicit_axes:
                update, stack_indices = jax.sharding.reshard((update, stack_indices), P())
            for ref, term in zip(self.refs[name], update, strict=True):
                ref[...] = ref[...].at[jnp.ix_(*stack_indices)].add(term, mode="drop")

    def run_on_shard(
        self, jaxpr: Any, operands: Values, manual_axes: tuple[str, ...]
    ) -> tuple[list[Array], Sums]:
        """Each shard starts sums of its own, and those are added up over the mesh."""
        all_manual_axes = jax.sharding.get_abstract_mesh().manual_axes

        def zeros(ref: Any) -> Array:
            return lax.pcast(jnp.zeros(ref.shape, ref.dtype), all_manual_axes, to="varying")

        names = {operand.name for operand in operands if is_lazy(operand)}
        refs = {name: self.refs[name] for name in names & set(self.refs)}
        local = _Accumulator(self.linears, jax.tree.map(zeros, refs), self.block_size)
        results = local.run_to_arrays(jaxpr, operands, "a result of shard_map")
        return results, lax.psum(local.sums(), manual_axes)

    def after_shard_map(self, collected: Sums) -> None:
        for name, update in collected.items():
            self._add(name, update, {})


def _rows_of_all_inputs(product: Product, linear: Linear) -> Array:
    """`[*stack, tokens, inputs]`, with the inputs that `shard_map` gave to other shards."""
    rows = product.rows(linear.stack_dims, linear.input_axes)
    splits = dict(product.weight.manual_splits)
    if not set(splits) & set(linear.input_axes):
        return rows
    leading_shape = rows.shape[:-1]
    input_shape = [product.weight.source.shape[axis] for axis in linear.input_axes]
    rows = rows.reshape(*leading_shape, *input_shape)
    for dim, axis in enumerate(linear.input_axes, start=len(leading_shape)):
        if axis in splits:
            rows = lax.all_gather(rows, splits[axis], axis=dim, tiled=True)
    return rows.reshape(*leading_shape, -1)


def _input_key(product: Product, linear: Linear) -> Hashable:
    """A key that is equal for products with the same inputs, whose weights can share a hessian."""
    weight = product.weight
    roles = [*range(linear.stack_dims), *linear.input_axes]

    def by_role(factors: Sequence[AxisFactor]) -> Hashable:
        return tuple(factor._replace(axis=roles.index(factor.axis)) for factor in factors)

    def indices_key(axis: int) -> Hashable:
        indices = weight.indices.get(axis)
        return indices.tobytes() if isinstance(indices, np.ndarray) else id(indices)

    return (
        id(product.x_operand),
        product.input_key,
        by_role(product.batch_factors),
        by_role(product.contracted_factors),
        tuple(indices_key(axis) for axis in range(linear.stack_dims)),
        tuple(dict(weight.manual_splits).get(axis) for axis in linear.input_axes),
    )


def hessian_owners(finder: Finder, weights: Mapping[str, Any]) -> dict[str, str]:
    """For each weight, the first weight with the same inputs, whose hessian it shares.

    In attention, for example, the key and value projections share that of the queries.
    """
    first_with_key: dict[Hashable, str] = {}
    owners = {}
    for name, linear in finder.linears.items():
        stack = weights[name].shape[: linear.stack_dims]
        input_keys = tuple(_input_key(product, linear) for product in finder.products[name])
        owners[name] = first_with_key.setdefault((stack, input_keys), name)
    return owners


def _zero_sums(shape: Sequence[int], linear: Linear, block_size: int | None) -> OuterProducts:
    inputs = math.prod(shape[axis] for axis in linear.input_axes)
    return OuterProducts.zeros(shape[: linear.stack_dims], inputs, block_size)


def calibrate(
    apply: Callable[..., Any], params: Any, batches: Iterable[Any], *, block_size: int | None = None
) -> dict[str, Linear]:
    """Do as `find_linears` does, and measure each weight's hessian over some batches.

    Every position of a batch counts, so leave padding out.

    Args:
        apply: The model, called as `apply(params, batch)`.
        params: A pytree of weights, or a module.
        batches: One or more batches, each an array or a pytree of arrays.
        block_size: Measure only the hessian's diagonal blocks of this many inputs. They take far
            less memory and time, and give most of the gain. 256 suits every built-in format, and
            q2 to q8 need only 128.

    Returns:
        A `Linear` for each weight by name, with a float32 `hessian` of `[*stack, inputs, inputs]`,
        or of `[*stack, blocks, block_size, block_size]`. Weights with the same input share one
        array. Its `tokens` count the distinct tokens behind it, which for an expert are its own.
        `quantize` damps a hessian of few tokens, and rounds as without calibration where they are
        too few to help.

    Raises:
        GizquantError: If `batches` is empty or is one array, if a batch holds Python lists, or
            if `block_size` is no positive integer.

    Example:
        >>> params = {"w": jnp.ones((2, 16))}
        >>> linears = gq.calibrate(lambda p, x: x @ p["w"], params, [jnp.array([[1.0, 2.0]])])
        >>> linears["w"].hessian.tolist()
        [[1.0, 2.0], [2.0, 4.0]]
    """
    if block_size is not None and not (isinstance(block_size, int) and block_size > 0):
        raise GizquantError(f"`block_size` is a positive integer, such as 256, not {block_size!r}")
    remaining = checked_batches(batches)
    first = next(remaining)
    finder = run_finder(apply, (params, first), {})
    finder.warn_of_unfollowed()
    repeats = Repeats()
    counted_batches = map(repeats.add, itertools.chain([first], remaining))
    linears = _measured(apply, params, counted_batches, finder, finder.linears, block_size)
    return {name: repeats.discounted(linear) for name, linear in linears.items()}


def calibrate_named(
    apply: Callable[..., Any], params: Any, batches: Sequence[Any], names: Collection[str]
) -> dict[str, Linear]:
    """`calibrate`, for just some of the weights."""
    return _measured(apply, params, batches, run_finder(apply, (params, batches[0]), {}), names)


def run_measured(
    apply: Callable[..., Any], params: Any, batch: Any, names: Collection[str], block_size: int
) -> tuple[Any, Sums]:
    """The output for one batch, and the sums for the diagonal blocks of some weights' hessians."""
    linears = run_finder(apply, (params, batch), {}).linears
    weights, _ = _trees.flatten(params)
    zeros = {name: _zero_sums(weights[name].shape, linears[name], block_size) for name in names}
    accumulator = _Accumulator(linears, zeros, block_size)
    return accumulator.watch(apply, (params, batch), {}), accumulator.sums()


def _measured(
    apply: Callable[..., Any],
    params: Any,
    batches: Iterable[Any],
    finder: Finder,
    names: Collection[str],
    block_size: int | None = None,
) -> dict[str, Linear]:
    linears = finder.linears
    weights, _ = _trees.flatten(params)
    owners = {
        name: owner for name, owner in hessian_owners(finder, weights).items() if name in names
    }
    arrays, rebuild_params = split_off_static(params)

    @jax.jit(donate_argnames="sums")
    def add_batch(arrays: Sequence[Any], batch: Any, sums: Sums) -> Sums:
        accumulator = _Accumulator(linears, sums, block_size)
        accumulator.watch(apply, (rebuild_params(arrays), batch), {})
        return accumulator.sums()

    sums = {
        name: _zero_sums(weights[name].shape, linears[name], block_size)
        for name in set(owners.values())
    }
    for batch in batches:
        sums = add_batch(arrays, batch, sums)
    hessians = {name: outer_products.mean() for name, outer_products in sums.items()}
    return {
        name: dataclasses.replace(linears[name], hessian=hessians[owner], tokens=sums[owner].tokens)
        for name, owner in owners.items()
    }
