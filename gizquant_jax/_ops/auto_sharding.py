"""Running an operation along automatic mesh axes, whose splits only the compiler knows.

On a CPU or GPU, `custom_partitioning` lets the compiler call back with the shardings that it chose.
The TPU's compiler cannot call back, so it gets XLA's path in a form that it can partition itself.
"""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, NamedSharding, ShapeDtypeStruct, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, Mesh

from gizquant_jax._ops.sharding import UNSPLIT, Axes, OnShards, mesh_axes, spec_for


def device_count(leaves: Sequence[Array], without_mesh: int) -> int:
    """The number of devices over which the compiler may shard these arrays.

    Arrays placed by `in_shardings` have no mesh in their types. The count is then `without_mesh`.
    """
    mesh, automatic = mesh_axes(leaves, AxisType.Auto)
    return without_mesh if mesh.empty else math.prod(mesh.shape[name] for name in automatic)


def within_shard_map(leaves: Sequence[Array]) -> bool:
    """Within `shard_map`, `custom_partitioning` is not told of the remaining automatic axes."""
    return bool(mesh_axes(leaves, AxisType.Manual)[1])


@functools.cache
def device_request() -> Any:
    """A jaxpr to carry as a parameter, so that lowering is told the devices.

    `custom_partitioning` needs them, and JAX only provides them to a program in which it sees one.
    """
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(None, sharding_rule="i -> i")
    return jax.make_jaxpr(identity)(ShapeDtypeStruct((1,), "float32"))


def by_custom_partitioning(
    function: OnShards, axes: Axes, leaves: Sequence[Array]
) -> Sequence[Array]:
    """`function(*leaves)` on each shard."""

    def partition(mesh: Mesh, operands: Sequence[Any], _: Any) -> Any:
        given = tuple(operand.sharding for operand in operands)
        if mesh.empty and all(sharding.is_fully_replicated for sharding in given):
            # No operand was ever placed, so the compiler knows no mesh.
            return mesh, jax.jit(function), [given[0]] * len(axes.results), given
        split = axes.split([sharding.spec for sharding in given], mesh, strict=False)
        operand_shardings, result_shardings = (
            [NamedSharding(mesh, spec_for(labels, split)) for labels in arrays]
            for arrays in (axes.operands, axes.results)
        )
        on_shards = jax.jit(axes.with_reduction(function, split))
        return mesh, on_shards, result_shardings, tuple(operand_shardings)

    rule, factor_sizes = _sharding_rule(axes, leaves, jax.eval_shape(function, *leaves))
    # `custom_partitioning` refuses a function that closes over constants, and `jit` hides them.
    partitioned = custom_partitioning(lambda *leaves: list(jax.jit(function)(*leaves)))
    partitioned.def_partition(partition, sharding_rule=rule, **factor_sizes)
    return partitioned(*leaves)


def _sharding_rule(
    axes: Axes, operands: Sequence[Array], results: Sequence[ShapeDtypeStruct]
) -> tuple[str, dict[str, int]]:
    """Shardy's einsum-like rule, and the sizes of the factors that it cannot infer.

    Axes with one label differ in size, as words and scales do. So each is written as the factor
    that all of them have in common, times a factor of its own that is never split.
    """
    shapes = [operand.shape for operand in operands] + [result.shape for result in results]
    labelled = [
        list(zip(labels, shape, strict=True))
        for labels, shape in zip(axes.operands + axes.results, shapes, strict=True)
    ]
    common: dict[str, int] = {}
    for label, size in (axis for array in labelled for axis in array):
        common[label] = math.gcd(common.get(label, 0), size)
    for label in axes.sizes:
        common[label] = math.gcd(common[label], axes.most_parts(label))
    sizes: dict[str, int] = {}

    def factors(label: str, size: int, private_factor: str) -> str:
        if label == UNSPLIT or common[label] == 1:
            return private_factor
        if size == common[label]:
            return label
        sizes.update({label: common[label], private_factor: size // common[label]})
        return f"({label} {private_factor})"

    terms = [
        " ".join(factors(*axis, f"a{array_index}_{index}") for index, axis in enumerate(array))
        for array_index, array in enumerate(labelled)
    ]
    # Shardy refuses a size for a factor that is a whole axis somewhere.
    whole_axes = {word for term in terms for word in re.sub(r"\(.*?\)", "", term).split()}
    rule = f"{', '.join(terms[: len(operands)])} -> {', '.join(terms[len(operands) :])}"
    return rule, {name: size for name, size in sizes.items() if name not in whole_axes}


def vmap_over_shards(
    one_matrix: OnShards, axes: Axes, devices: int, leaves: Sequence[Array]
) -> Sequence[Array]:
    """`one_matrix` mapped over stacks, and over as many parts of the matrix as there are devices.

    XLA's path then loops only within a part, so the compiler can shard the mapped axes freely.
    """
    function = one_matrix
    for label in axes.sizes:
        parts = math.gcd(devices, axes.most_parts(label))
        function = _vmap_over_parts(function, axes, label, parts)
    for _ in range(axes.stack_dims):
        function = jax.vmap(function)
    return function(*leaves)


def _vmap_over_parts(function: OnShards, axes: Axes, label: str, parts: int) -> OnShards:
    def axis_of(labels: list[str]) -> int | None:
        return labels.index(label) - axes.stack_dims if label in labels else None

    def in_parts(leaf: Array, axis: int | None) -> Array:
        if axis is None:
            return leaf
        return leaf.reshape(*leaf.shape[:axis], parts, -1, *leaf.shape[axis + 1 :])

    def joined(result: Array, axis: int | None) -> Array:
        """A result without the label holds partial sums."""
        return result.sum(axis=0) if axis is None else lax.collapse(result, axis, axis + 2)

    in_axes, out_axes = list(map(axis_of, axes.operands)), list(map(axis_of, axes.results))
    if all(axis is None for axis in in_axes):
        return function

    def mapped(*leaves: Array) -> list[Array]:
        over_parts = jax.vmap(function, in_axes, [axis or 0 for axis in out_axes])
        return list(map(joined, over_parts(*map(in_parts, leaves, in_axes)), out_axes))

    return mapped
