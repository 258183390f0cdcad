"""Array operations for values whose types may carry a sharding over explicit mesh axes.

There JAX refuses a reshape, gather or product whose result's sharding is ambiguous. The user's
program has settled that for its own operations, but not for those that replace them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, NamedSharding, P, lax
from jax.sharding import AbstractMesh, Mesh

from gizquant_jax._ops.sharding import replicated as replicated


def is_sharded(tree: Any) -> bool:
    """Whether any leaf is split along an explicit mesh axis."""
    return any(any(jax.typeof(leaf).sharding.spec) for leaf in jax.tree.leaves(tree))


def axis_names(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    if entry is None or entry is P.UNCONSTRAINED:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def shard_count(mesh: Mesh | AbstractMesh, entry: Any) -> int:
    """Into how many shards one entry of a `PartitionSpec` splits its axis."""
    return math.prod(mesh.shape[name] for name in axis_names(entry))


def with_sharding(array: Array, sharding: NamedSharding) -> Array:
    """The array, resharded if its type says something else."""
    if jax.typeof(array).sharding.spec == sharding.spec:
        return array
    return jax.sharding.reshard(array, sharding)


def reshape(array: Array, shape: Sequence[int]) -> Array:
    """A reshape that keeps each split whose shards stay contiguous, and gathers the others."""
    if not is_sharded(array):
        return array.reshape(shape)
    sharding = jax.typeof(array).sharding
    entry_by_offset = {
        math.prod(array.shape[:axis]): entry for axis, entry in enumerate(sharding.spec) if entry
    }
    entries = []
    for axis, size in enumerate(shape):
        entry = entry_by_offset.get(math.prod(shape[:axis]))
        fits = size > 1 and size % shard_count(sharding.mesh, entry) == 0
        entries.append(entry if fits else None)
    return lax.reshape(array, tuple(shape), out_sharding=sharding.update(spec=P(*entries)))


def partitioned_by_compiler(function: Callable[..., Any], out_specs: Any, *operands: Any) -> Any:
    """`function(*operands)` with the explicit axes taken as automatic, if an operand has any."""
    sharded = [leaf for leaf in jax.tree.leaves(operands) if is_sharded(leaf)]
    if not sharded:
        return function(*operands)
    mesh = jax.typeof(sharded[0]).sharding.mesh
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=out_specs
        )
        return automatic(*operands)
