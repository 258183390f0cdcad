"""Running an operation along automatic mesh axes, whose splits only the compiler knows.

On CPU and GPU it asks us through `custom_partitioning`. The TPU's compiler cannot call back, so it
gets a program that it can split by itself.
"""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, NamedSharding, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType

from gizquant_jax._ops.sharding import Axes, Local, mesh_axes, spec_for


def devices_for(leaves: Sequence[Array], devices: int) -> int:
    """Among how many the compiler may split these. `in_shardings` leave no mesh in their types."""
    mesh, automatic = mesh_axes(leaves, AxisType.Auto)
    return devices if mesh.empty else math.prod(mesh.shape[name] for name in automatic)


@functools.cache
def device_request() -> Any:
    """A jaxpr to carry as a parameter, so that lowering is told the devices.

    `custom_partitioning` needs them, and JAX only provides them to a program in which it sees one.
    """
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(None, sharding_rule="i -> i")
    return jax.make_jaxpr(identity)(jax.ShapeDtypeStruct((1,), "float32"))


def by_callback(local: Local, axes: Axes, leaves: Sequence[Array]) -> Sequence[Array]:
    """`local(*leaves)` on each shard."""

    def partition(mesh: Any, operands: Any, _: Any) -> Any:
        split = axes.split([operand.sharding.spec for operand in operands], mesh, strict=False)
        operand_shardings, results = (
            [NamedSharding(mesh, spec_for(labels, split)) for labels in arrays]
            for arrays in (axes.operands, axes.results)
        )
        return mesh, jax.jit(axes.summed(local, split)), results, tuple(operand_shardings)

    rule, sizes = _rule(axes, leaves, jax.eval_shape(local, *leaves))
    # It takes no function with constants, so `jit` keeps those inside.
    partitioned = custom_partitioning(lambda *leaves: list(jax.jit(local)(*leaves)))
    partitioned.def_partition(partition, sharding_rule=rule, **sizes)
    return partitioned(*leaves)


def _rule(
    axes: Axes, operands: Sequence[Any], results: Sequence[Any]
) -> tuple[str, dict[str, int]]:
    """Shardy's einsum-like rule: an axis is its label's common factor times one of its own."""
    arrays = list(zip(axes.operands + axes.results, [*operands, *results], strict=True))
    common: dict[str, int] = {}
    for labels, array in arrays:
        for label, size in zip(labels, array.shape, strict=True):
            common[label] = math.gcd(common.get(label, 0), size)
    for label in axes.sizes:
        common[label] = math.gcd(common[label], axes.blocks(label))
    sizes: dict[str, int] = {}

    def axis(label: str, size: int, private_factor: str) -> str:
        if label == "-" or common[label] == 1:
            return private_factor
        if size == common[label]:
            return label
        sizes.update({label: common[label], private_factor: size // common[label]})
        return f"({label} {private_factor})"

    terms = [
        " ".join(
            axis(*pair, f"a{number}_{place}")
            for place, pair in enumerate(zip(labels, array.shape, strict=True))
        )
        for number, (labels, array) in enumerate(arrays)
    ]
    alone = {word for term in terms for word in re.sub(r"\(.*?\)", "", term).split()}
    rule = f"{', '.join(terms[: len(operands)])} -> {', '.join(terms[len(operands) :])}"
    return rule, {name: size for name, size in sizes.items() if name not in alone}


def vmap_over_shards(
    single: Local, axes: Axes, devices: int, leaves: Sequence[Array]
) -> Sequence[Array]:
    """`single` mapped over stacks, and over as many parts of the matrix as there are devices.

    Its loops then slice only within a part, and any split of the weight is one of a mapped axis.
    """
    function = single
    for label in axes.sizes:
        function = _mapped(function, axes, label, math.gcd(devices, axes.blocks(label)))
    for _ in range(axes.stack_dims):
        function = jax.vmap(function)
    return function(*leaves)


def _mapped(function: Local, axes: Axes, label: str, parts: int) -> Local:
    def places(arrays: list[list[str]]) -> list[Any]:
        return [
            labels.index(label) - axes.stack_dims if label in labels else None for labels in arrays
        ]

    def mapped(*leaves: Array) -> list[Array]:
        cut = [
            leaf if at is None else leaf.reshape(*leaf.shape[:at], parts, -1, *leaf.shape[at + 1 :])
            for leaf, at in zip(leaves, places(axes.operands), strict=True)
        ]
        homes = places(axes.results)
        results = jax.vmap(function, places(axes.operands), [at or 0 for at in homes])(*cut)
        return [
            y.sum(axis=0) if at is None else lax.collapse(y, at, at + 2)
            for y, at in zip(results, homes, strict=True)
        ]

    return mapped if any(label in labels for labels in axes.operands) else function
