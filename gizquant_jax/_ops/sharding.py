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
from jax.sharding import AxisType, PartitionSpec

from gizquant_jax import tiles
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._ops.definitions import labels_of
from gizquant_jax.errors import GizquantError

Split = dict[str, tuple[str, ...]]
"""The mesh axes that split each label."""

Local = Callable[..., Sequence[Array]]


def names_in(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def spec_for(labels: Sequence[str], split: Split) -> PartitionSpec:
    return P(*(split.get(label) or None for label in labels))


def _block(scheme: Format, label: str) -> int:
    return tiles.ROWS if label == "out" else scheme.input_multiple


def check_split(scheme: Format, label: str, size: int, parts: int) -> None:
    """Refuse to cut `size` padded rows or columns anywhere but between blocks."""
    what, block = "outputs" if label == "out" else "inputs", _block(scheme, label)
    if size % (parts * block):
        raise GizquantError(
            f"splitting the {size} {what} of a {scheme.name} weight over {parts} devices would cut "
            f"a block of {block}; split another axis, or pad to a multiple of {parts * block}"
        )


@dataclasses.dataclass(frozen=True)
class Axes:
    """The label of each axis of a call's arrays, and the weight's size."""

    scheme: Format
    operands: list[list[str]]
    results: list[list[str]]
    sizes: dict[str, int]
    """The rows under "out" and the columns under "in"."""
    lead: int
    """The operand whose split wins: the codes, so that they stay where they are."""
    stack_dims: int

    def blocks(self, label: str) -> int:
        """Into how many equal parts the rows or columns can be cut."""
        count, rest = divmod(self.sizes[label], _block(self.scheme, label))
        return 1 if rest else count

    def split(self, specs: Sequence[PartitionSpec], mesh: Any, strict: bool) -> Split:
        """How the lead operand is split. The activations add the split of their tokens."""
        split: Split = {}
        for index in (self.lead, 0):
            for label, entry in zip(self.operands[index], specs[index], strict=False):
                taken = {name for names in split.values() for name in names}
                names = tuple(name for name in names_in(entry) if name not in taken)
                if label != "-" and (index == self.lead or label == "token") and names:
                    split.setdefault(label, names)
        for label in set(self.sizes) & set(split):
            try:
                parts = math.prod(mesh.shape[name] for name in split[label])
                check_split(self.scheme, label, self.sizes[label], parts)
            except GizquantError:
                if strict:
                    raise
                del split[label]  # The compiler's own idea, not the user's.
        return split

    def summed(self, local: Local, split: Split) -> Local:
        """`local`, followed by the sum over a split axis that the results lack."""
        kept = {label for labels in self.results for label in labels}
        names = tuple(name for label in split if label not in kept for name in split[label])
        return lambda *leaves: [lax.psum(y, names) if names else y for y in local(*leaves)]


def _varying(leaf: Array) -> frozenset[str]:
    return jax.typeof(leaf).manual_axis_type.varying


def _equally_varying(leaves: Sequence[Array]) -> list[Array]:
    every = frozenset().union(*map(_varying, leaves))
    return [lax.pcast(leaf, tuple(sorted(every - _varying(leaf))), to="varying") for leaf in leaves]


def mesh_axes(leaves: Sequence[Array], kind: AxisType) -> tuple[Any, set[str]]:
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in leaves]
    mesh = max([jax.sharding.get_abstract_mesh(), *meshes], key=lambda mesh: mesh.size)
    return mesh, {
        name
        for name, axis_type in zip(mesh.axis_names, mesh.axis_types, strict=True)
        if axis_type == kind
    }


def over_explicit_axes(
    local: Local, axes_of: Callable[..., Axes], leaves: Sequence[Array]
) -> Sequence[Array]:
    """`local(*leaves)` on each shard along the explicit mesh axes."""
    mesh, explicit = mesh_axes(leaves, AxisType.Explicit)
    if not explicit:
        return local(*_equally_varying(leaves))
    axes = axes_of(leaves)
    split = axes.split([jax.typeof(leaf).sharding.spec for leaf in leaves], mesh, strict=True)
    in_specs = tuple(spec_for(labels, split) for labels in axes.operands)
    out_specs = [spec_for(labels, split) for labels in axes.results]
    body = axes.summed(lambda *shards: local(*_equally_varying(shards)), split)
    with jax.sharding.use_abstract_mesh(mesh):
        placed = [jax.sharding.reshard(*pair) for pair in zip(leaves, in_specs, strict=True)]
        return jax.shard_map(body, in_specs=in_specs, out_specs=out_specs, axis_names=explicit)(
            *placed
        )


def partition_specs(q: Any, spec: PartitionSpec | NamedSharding) -> Any:
    """How to split each leaf of a packed weight, given how its dense form would be split.

    The result is a pytree like `q`, of `PartitionSpec`s or `NamedSharding`s as `spec` is one. For
    an array it is `spec` itself. Stack axes, the first output axis and the first input axis can be
    split. A `NamedSharding` that would cut a block is refused.

        q = jax.device_put(q, partition_specs(q, NamedSharding(mesh, P("model", None))))
    """
    if not isinstance(q, Quantized):
        return spec
    mesh = spec.mesh if isinstance(spec, NamedSharding) else None
    entries = tuple(spec.spec if isinstance(spec, NamedSharding) else spec)
    if len(entries) > q.ndim:
        raise GizquantError(f"{spec} has more axes than a weight of shape {q.shape}")
    stack, view = [f"stack{number}" for number in range(len(q.stack))], q.view
    labels = dict(enumerate(stack))
    for label, axes in (("out", view.output_axes), ("in", view.input_axes)):
        labels |= {len(stack) + axis: label for axis in axes[:1]}
    split: Split = {}
    for axis, entry in enumerate(entries):
        if entry and axis not in labels:
            raise GizquantError(
                f"splitting axis {axis} of a weight of shape {q.shape} would cut its blocks; "
                f"the axes {sorted(labels)} can be split"
            )
        split |= {labels[axis]: names_in(entry)} if entry else {}
    for label, size in zip(("out", "in"), q.padded, strict=True):
        if mesh is not None and label in split:
            check_split(q.scheme, label, size, math.prod(mesh.shape[n] for n in split[label]))
    specs = jax.tree.map(lambda labels: spec_for(stack + labels.split(), split), labels_of(q))
    return (
        specs
        if mesh is None
        else jax.tree.map(lambda leaf_spec: NamedSharding(mesh, leaf_spec), specs)
    )
