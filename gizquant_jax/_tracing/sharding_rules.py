"""Rules for sharding constraints and `shard_map`: a split of a weight is a split of its leaves."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import NamedSharding, P, lax
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractMesh, Mesh, PartitionSpec, Sharding

from gizquant_jax._core import jax_compat
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._ops.sharding import partition_specs
from gizquant_jax._tracing.explicit_axes import axis_names, shard_count
from gizquant_jax._tracing.interpreter import Interpreter, Rule, Rules, Values, is_lazy
from gizquant_jax._tracing.lazy_weight import AxisFactor, LazyWeight, NeedsDense
from gizquant_jax.errors import GizquantError

Splits = dict[int, tuple[str, ...]]
"""The mesh axes that split each axis of a weight's source."""


def _source_splits(weight: LazyWeight, mesh: Mesh | AbstractMesh, spec: PartitionSpec) -> Splits:
    splits = {}
    for factors, entry in zip(weight.dims, spec, strict=False):
        count = shard_count(mesh, entry)
        if count == 1:
            continue
        if not factors or factors[0].outer_size != 1 or factors[0].size % count:
            raise NeedsDense(f"the split {spec} of a reshaped axis")
        splits[factors[0].axis] = axis_names(entry)
    return splits


def _leaf_specs(source: Any, mesh: Mesh | AbstractMesh, splits: Splits) -> Any:
    """A `PartitionSpec` for each leaf of a weight's source."""
    spec = P(*(splits.get(axis) for axis in range(source.ndim)))
    if not isinstance(source, Quantized):
        return spec
    rows, columns = source.padded
    split_axes = {axis - len(source.stack) for axis in splits}
    view = source.view
    if (rows != view.outputs and split_axes & set(view.output_axes)) or (
        columns != view.inputs and split_axes & set(view.input_axes)
    ):
        raise NeedsDense(f"the split {spec} of an axis that is padded to whole blocks")
    try:
        shardings = partition_specs(source, NamedSharding(mesh, spec))
    except GizquantError:
        raise NeedsDense(f"the split {spec}, which would cut its blocks") from None
    return jax.tree.map(lambda sharding: sharding.spec, shardings)


def _placed(
    interpreter: Interpreter, weight: LazyWeight, target: Any, place: Callable[[Any, Any], Any]
) -> Any:
    """The weight with `place(leaf, sharding)` for each leaf, given the dense array's `target`."""
    if weight.rows_selected:  # The result of a lookup is an activation.
        return place(interpreter.densify(weight, "a sharding constraint"), target)
    if not isinstance(target, NamedSharding):  # One device, or a kind of memory.
        return weight.replace(source=jax.tree.map(lambda leaf: place(leaf, target), weight.source))
    try:
        splits = _source_splits(weight, target.mesh, target.spec)
        specs = _leaf_specs(weight.source, target.mesh, splits)
    except NeedsDense as obstacle:
        interpreter.warn(
            f"{weight.name!r} stays packed and cannot follow {obstacle}; split another axis"
        )
        return weight
    unsplit = P.UNCONSTRAINED if P.UNCONSTRAINED in tuple(target.spec) else None

    def place_leaf(leaf: Any, spec: PartitionSpec) -> Any:
        return place(leaf, target.update(spec=P(*(entry or unsplit for entry in spec))))

    return weight.replace(source=jax.tree.map(place_leaf, weight.source, specs))


def at_jit_boundary(interpreter: Interpreter, value: Any, sharding: Any) -> Any:
    """An operand or result of an inlined `jit`, with the sharding that was asked for, if any."""

    def place(array: Any, sharding: Sharding) -> Any:
        return jax.jit(lambda array: array, out_shardings=sharding)(array)

    if not isinstance(sharding, Sharding):
        return value
    return (
        _placed(interpreter, value, sharding, place) if is_lazy(value) else place(value, sharding)
    )


def _constraint(interpreter: Interpreter, equation: JaxprEqn, weight: LazyWeight) -> Any:
    return _placed(interpreter, weight, equation.params["sharding"], lax.with_sharding_constraint)


def _reshard(interpreter: Interpreter, equation: JaxprEqn, weight: LazyWeight) -> Any:
    sharding = equation.params["dst_sharding"]
    if sharding.spec.unreduced or sharding.spec.reduced:
        raise NeedsDense(f"a reshard to {sharding.spec}")
    # A reshard also leads into and out of `auto_axes`, where the mesh has other axis types.
    mesh_before = equation.invars[0].aval.sharding.mesh  # type: ignore[attr-defined]
    if weight.rows_selected:
        with jax.sharding.use_abstract_mesh(sharding.mesh if mesh_before.empty else mesh_before):
            rows = interpreter.densify(weight, "a reshard")
        return jax.sharding.reshard(rows, sharding)

    def onto_mesh(leaf: Any) -> Any:
        on_mesh = isinstance(leaf, np.ndarray) or jax.typeof(leaf).sharding.mesh == sharding.mesh
        return leaf if on_mesh else jax.sharding.reshard(leaf, sharding.update(spec=P()))

    return jax.tree.map(onto_mesh, _placed(interpreter, weight, sharding, jax.sharding.reshard))


def _device_put(interpreter: Interpreter, equation: JaxprEqn, *operands: Any) -> Values:
    def put(value: Any, target: Any) -> Any:
        if not is_lazy(value):
            return jax.device_put(value, target)
        return value if target is None else _placed(interpreter, value, target, jax.device_put)

    return [put(*pair) for pair in zip(operands, equation.params["devices"], strict=True)]


def _pvary(_: Interpreter, equation: JaxprEqn, weight: LazyWeight) -> LazyWeight:
    def vary(leaf: Any) -> Any:
        missing = set(equation.params["axes"]) - jax_compat.varying_axes(leaf)
        return lax.pcast(leaf, tuple(sorted(missing)), to="varying")

    return weight.replace(source=jax.tree.map(vary, weight.source))


def _local_weight(weight: LazyWeight, splits: Splits) -> LazyWeight:
    """Within `shard_map`, bring a weight's description in line with its source, now a shard."""
    counts = {axis: lax.axis_size(names) for axis, names in splits.items()}

    def local_factor(factor: AxisFactor) -> AxisFactor:
        count = counts.get(factor.axis, 1)
        if factor.outer_size == 1:
            return factor._replace(size=factor.size // count)
        return factor._replace(outer_size=factor.outer_size // count)

    dims = tuple(
        tuple(factor for factor in map(local_factor, dim) if factor.size != 1)
        for dim in weight.dims
    )
    indices, manual_splits = dict(weight.indices), dict(weight.manual_splits)
    for axis, names in splits.items():
        size = weight.source.shape[axis]
        shard_indices = lax.axis_index(names) * size + jnp.arange(size)
        indices[axis] = indices[axis][shard_indices] if axis in indices else shard_indices
        if axis not in weight.indexed_axes:
            manual_splits[axis] = manual_splits.get(axis, ()) + names
    return weight.replace(dims=dims, indices=indices, manual_splits=tuple(manual_splits.items()))


def _shard_map_operand(
    interpreter: Interpreter, equation: JaxprEqn, value: Any, spec: PartitionSpec
) -> tuple[Any, Any, Splits]:
    """An operand as `shard_map` can take it, the specs of its leaves, and a weight's splits."""
    if not is_lazy(value):
        return value, spec, {}
    mesh, manual_axes = equation.params["mesh"], equation.params["newly_manual_axes"]
    try:
        splits = _source_splits(value, mesh, spec)
        if value.fill is not None and any(value.fill.mask.shape[axis] > 1 for axis in splits):
            raise NeedsDense(f"the split {spec} of a gathered axis")
        is_permuted = value.packed and "input_order" in value.source.leaves
        if is_permuted and splits.keys() & set(value.source.input_axes):
            raise NeedsDense(f"the split {spec} of inputs that are stored in activation order")
        source_specs = _leaf_specs(value.source, mesh, splits)
    except NeedsDense as obstacle:
        return interpreter.densify(value, f"shard_map with {obstacle}"), spec, {}
    specs = jax.tree.map(lambda _: P(), value).replace(source=source_specs)
    if mesh.explicit_axes and set(mesh.explicit_axes) <= manual_axes:
        # Along explicit axes, `shard_map` does not move its operands.
        shardings = jax.tree.map(lambda spec: NamedSharding(mesh.abstract_mesh, spec), specs)
        value = jax.sharding.reshard(value, shardings)
    return value, specs, splits


def _shard_map(interpreter: Interpreter, equation: JaxprEqn, *operands: Any) -> Values:
    params = equation.params
    manual_axes = params["newly_manual_axes"]
    prepared = [
        _shard_map_operand(interpreter, equation, value, spec)
        for value, spec in zip(operands, params["in_specs"], strict=True)
    ]
    values, in_specs, operand_splits = zip(*prepared, strict=True)

    def body(*shards: Any) -> tuple[Values, Any]:
        local_operands = [
            _local_weight(shard, splits) if is_lazy(shard) else shard
            for shard, splits in zip(shards, operand_splits, strict=True)
        ]
        return interpreter.run_on_shard(params["jaxpr"], local_operands, tuple(sorted(manual_axes)))

    mapped = jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=in_specs,
        out_specs=(list(params["out_specs"]), P()),
        axis_names=manual_axes,
        check_vma=params["check_vma"],
    )
    # Without `jit`, each operation of the body would be compiled by itself.
    results, collected = jax.jit(mapped)(*values)
    interpreter.after_shard_map(collected)
    return results


RULES: Rules = {
    lax.sharding_constraint_p: Rule(_constraint, "sharding context_mesh unconstrained_dims"),
    lax.device_put_p: Rule(_device_put, "devices srcs copy_semantics"),
    jax_compat.RESHARD: Rule(_reshard, "dst_sharding concrete_mesh"),
    jax_compat.PVARY: Rule(_pvary, "axes"),
    jax_compat.SHARD_MAP: Rule(
        _shard_map, "jaxpr mesh in_specs out_specs newly_manual_axes check_vma"
    ),
}
