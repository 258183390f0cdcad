"""Running an operation on the shards of its operands, without gathering the weight.

Explicit mesh axes are in the operands' types, so `shard_map` serves. `auto_sharding` does the
automatic ones. Both follow the same `Axes`.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, NamedSharding, P, lax
from jax.sharding import AbstractMesh, AxisType, Mesh, PartitionSpec

from gizquant_jax._core.jax_compat import varying_like
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._ops.definitions import Blocks, labels_of
from gizquant_jax.errors import GizquantError

UNSPLIT = "-"
"""The label of an axis that is never split."""

Split = dict[str, tuple[str, ...]]
"""The mesh axes that split each label."""

OnShards = Callable[..., Sequence[Array]]
"""A function from the shards of a call's operands to those of its results."""


def stack_labels(stack_dims: int) -> list[str]:
    return [f"stack{axis}" for axis in range(stack_dims)]


def _names_in(entry: str | Sequence[str] | None) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    if entry is None:
        return ()
    return tuple(entry) if isinstance(entry, tuple | list) else (entry,)  # type: ignore[return-value]


def spec_for(labels: Sequence[str], split: Split) -> PartitionSpec:
    return P(*(split.get(label) or None for label in labels))


def _check_split(
    blocks: Blocks, label: str, size: int, split: Split, mesh: Mesh | AbstractMesh
) -> None:
    """Refuse to cut an axis of `size` anywhere but between blocks."""
    parts, block = math.prod(mesh.shape[name] for name in split[label]), blocks.sizes.get(label, 1)
    if size % (parts * block):
        what = {"out": "outputs", "in": "inputs"}.get(label, f"{label}s")
        raise GizquantError(
            f"splitting the {size} {what} of {blocks.owner} over {parts} devices would cut "
            f"a block of {block}; split another axis, or pad to a multiple of {parts * block}"
        )


@dataclasses.dataclass(frozen=True)
class Axes:
    """The label of each axis of a call's arrays, and where those axes can be cut."""

    blocks: Blocks
    operands: list[list[str]]
    results: list[list[str]]
    sizes: dict[str, int]
    """See `Operation.sizes`."""
    anchor: int
    """The operand whose split the others follow."""
    stack_dims: int

    def most_parts(self, label: str) -> int:
        """Into how many equal parts the axes with this label can be cut."""
        count, remainder = divmod(self.sizes[label], self.blocks.sizes.get(label, 1))
        return 1 if remainder else count

    def split(
        self, specs: Sequence[PartitionSpec], mesh: Mesh | AbstractMesh, strict: bool
    ) -> Split:
        """The anchor's split, and that of the activations' tokens along mesh axes left over.

        A split that would cut a block is refused if `strict`. Otherwise the compiler proposed it,
        and it is dropped.
        """
        requests = list(zip(self.operands[self.anchor], specs[self.anchor], strict=False))
        of_activations = zip(self.operands[0], specs[0], strict=False)
        requests += [(label, entry) for label, entry in of_activations if label == "token"]
        split: Split = {}
        for label, entry in requests:
            taken = {name for names in split.values() for name in names}
            names = tuple(name for name in _names_in(entry) if name not in taken)
            if label != UNSPLIT and names:
                split.setdefault(label, names)
        for label in self.sizes.keys() & split.keys():
            try:
                _check_split(self.blocks, label, self.sizes[label], split, mesh)
            except GizquantError:
                if strict:
                    raise
                del split[label]
        return split

    def with_reduction(self, function: OnShards, split: Split) -> OnShards:
        """`function`, followed by the sum over any split axis that the results lack."""
        kept = {label for labels in self.results for label in labels}
        names = tuple(name for label in split if label not in kept for name in split[label])
        if not names:
            return function
        return lambda *shards: [lax.psum(y, names) for y in function(*shards)]


def _equally_varying(leaves: Sequence[Array]) -> list[Array]:
    """Within `shard_map`, a primitive's operands must all vary along the same mesh axes."""
    return [varying_like(leaf, leaves) for leaf in leaves]


def replicated(array: Any) -> Any:
    """The array, gathered along any explicit mesh axis that splits it."""
    sharding = jax.typeof(array).sharding
    return jax.sharding.reshard(array, sharding.update(spec=P())) if any(sharding.spec) else array


def mesh_axes(leaves: Sequence[Array], axis_type: AxisType) -> tuple[AbstractMesh, set[str]]:
    """The mesh of the leaves or of the context, and the names of its axes of one type."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in leaves]
    mesh = max([jax.sharding.get_abstract_mesh(), *meshes], key=lambda mesh: mesh.size)
    types = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
    return mesh, {name for name in types if types[name] == axis_type}


def over_explicit_axes(
    function: OnShards, axes_of: Callable[[Sequence[Array]], Axes], leaves: Sequence[Array]
) -> Sequence[Array]:
    """`function(*leaves)` on each shard along the explicit mesh axes."""

    def on_shards(*shards: Array) -> Sequence[Array]:
        return function(*_equally_varying(shards))

    mesh, explicit = mesh_axes(leaves, AxisType.Explicit)
    if not explicit:
        return on_shards(*leaves)
    axes = axes_of(leaves)
    split = axes.split([jax.typeof(leaf).sharding.spec for leaf in leaves], mesh, strict=True)
    in_specs = tuple(spec_for(labels, split) for labels in axes.operands)
    out_specs = [spec_for(labels, split) for labels in axes.results]
    with jax.sharding.use_abstract_mesh(mesh):
        mapped = jax.shard_map(
            axes.with_reduction(on_shards, split),
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=explicit,
        )
        return mapped(*map(jax.sharding.reshard, leaves, in_specs))


def partition_specs(q: Any, spec: PartitionSpec | NamedSharding) -> Any:
    """How to split each leaf of a packed weight, given how its dense form would be split.

    Args:
        q: A packed weight, or an array.
        spec: For an array of `q.shape`. It may split the stack axes, the first output axis and
            the first input axis.

    Returns:
        A pytree like `q`, for `jax.device_put` or `shard_map`. Its leaves are of the type of
        `spec`. For an array, it is `spec` itself.

    Raises:
        GizquantError: For a split of another axis, or a `NamedSharding` that would cut a block.

    Example:
        >>> specs = gq.partition_specs(gq.encode(jnp.ones((64, 256))), jax.P("model", None))
        >>> specs.scales == jax.P(None, "model")
        True
    """
    if not isinstance(q, Quantized):
        return spec
    entries = tuple(spec.spec if isinstance(spec, NamedSharding) else spec)
    if len(entries) > q.ndim:
        raise GizquantError(f"{spec} has more axes than a weight of shape {q.shape}")
    split, stack = _split_of(q, entries), stack_labels(len(q.stack))
    leaf_labels = labels_of(q)
    if q.scheme.decoding.maps_inputs:
        # Any stored column may belong to any input, so every shard needs the whole order.
        label = UNSPLIT if "input_order" in q.leaves else "in"
        input_leaves = q.leaves.keys() & {"input_order", "input_scales"}
        leaf_labels = leaf_labels.replace(**dict.fromkeys(input_leaves, label))
    specs = jax.tree.map(lambda labels: spec_for(stack + labels.split(), split), leaf_labels)
    if not isinstance(spec, NamedSharding):
        return specs
    for label, size in zip(("out", "in"), q.padded, strict=True):
        if label in split:
            _check_split(Blocks.of(q.scheme), label, size, split, spec.mesh)
    return jax.tree.map(lambda leaf_spec: NamedSharding(spec.mesh, leaf_spec), specs)


def _split_of(q: Quantized, entries: Sequence[Any]) -> Split:
    """The split that the entries of a dense weight's `PartitionSpec` stand for."""
    label_of_axis = dict(enumerate(stack_labels(len(q.stack))))
    for label, axes in (("out", q.view.output_axes), ("in", q.view.input_axes)):
        if axes:
            label_of_axis[len(q.stack) + axes[0]] = label
    split: Split = {}
    for axis, entry in enumerate(entries):
        if not entry:
            continue
        if axis not in label_of_axis:
            raise GizquantError(
                f"splitting axis {axis} of a weight of shape {q.shape} would cut its blocks; "
                f"the axes {sorted(label_of_axis)} can be split"
            )
        split[label_of_axis[axis]] = _names_in(entry)
    return split
