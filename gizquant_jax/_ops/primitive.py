"""One JAX primitive that carries every `Operation` through `jit`, `vmap` and `grad`.

A primitive can defer the choice of a backend until lowering, when the platform is known. A CPU
then never traces a kernel, and a program exported on a CPU still gets one for a TPU.

All operands share the same leading stack axes. The primitive sees them as a flat list of leaves.
"""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from gizquant_jax._backends.dispatch import AUTOMATIC_AXES, Chip, Native
from gizquant_jax._core import jax_compat
from gizquant_jax._ops import auto_sharding, sharding, trials
from gizquant_jax._ops.definitions import Kernels, MatmulOp, Operation, SharedInputOp

_operation_p = Primitive("gizquant")
_operation_p.multiple_results = True
_interpreter_lock = threading.Lock()  # Pallas's simulated memory is global.


def _has_static_shapes(leaves: Sequence[Array]) -> bool:
    return all(isinstance(size, int) for leaf in leaves for size in leaf.shape)


@dataclasses.dataclass(frozen=True)
class _Call:
    """The primitive's static parameter."""

    operation: Operation
    operand_structure: PyTreeDef
    stack_dims: int

    def abstract_operands(self, leaves: Sequence[Any]) -> Any:
        """The operands for one matrix, as shapes and dtypes."""
        specs = [ShapeDtypeStruct(leaf.shape[self.stack_dims :], leaf.dtype) for leaf in leaves]
        return self.operand_structure.unflatten(specs)

    def abstract_result(self, leaves: Sequence[Any]) -> Any:
        stack = leaves[0].shape[: self.stack_dims]
        single = self.operation.result(*self.abstract_operands(leaves))
        return jax.tree.map(lambda leaf: ShapeDtypeStruct(stack + leaf.shape, leaf.dtype), single)

    def axes(self, leaves: Sequence[Any]) -> sharding.Axes:
        operation, operands = self.operation, self.abstract_operands(leaves)
        stack = sharding.stack_labels(self.stack_dims)
        operand_labels, result_labels = (
            [stack + labels.split() for labels in jax.tree.leaves(tree)]
            for tree in operation.labels(*operands)
        )
        return sharding.Axes(
            blocks=operation.blocks(),
            operands=operand_labels,
            results=result_labels,
            sizes=operation.sizes(*operands),
            anchor=operation.anchor,
            stack_dims=self.stack_dims,
        )

    def _with_one_stack_axis(
        self, function: Callable[[list[Array]], list[Array]], leaves: Sequence[Array]
    ) -> list[Array]:
        stack = leaves[0].shape[: self.stack_dims]
        results = function([leaf.reshape(-1, *leaf.shape[self.stack_dims :]) for leaf in leaves])
        return [result.reshape(stack + result.shape[1:]) for result in results]

    def _on_leaves(self, function: Callable[..., Any]) -> Callable[[Sequence[Array]], list[Array]]:
        return lambda leaves: jax.tree.leaves(function(*self.operand_structure.unflatten(leaves)))

    def _for_each_matrix(
        self, function: Callable[..., Any], leaves: Sequence[Array], batch_size: int | None = None
    ) -> list[Array]:
        single = self._on_leaves(function)
        if not self.stack_dims:
            return single(leaves)
        mapped = functools.partial(lax.map, single, batch_size=batch_size)
        return self._with_one_stack_axis(mapped, leaves)

    def by_xla(self, chip: Chip, *leaves: Array) -> list[Array]:
        batch_size = None
        sizes = [math.prod(leaf.shape[self.stack_dims :]) for leaf in leaves]
        if all(isinstance(size, int) for size in sizes) and 2 * max(sizes) <= chip.encode_budget:
            batch_size = chip.encode_budget // max(sizes)  # Batch small matrices.
        by_xla = functools.partial(self.operation.by_xla, chip)
        return self._for_each_matrix(by_xla, leaves, batch_size)

    def by_pallas(self, module: ModuleType, target: Any, *leaves: Array) -> list[Array]:
        kernels = Kernels(module, target)
        if not target.interpret:
            return self.by_kernels(kernels, *leaves)
        results = jax.tree.leaves(self.abstract_result(leaves))
        return jax.pure_callback(functools.partial(_interpret, self, kernels), results, *leaves)

    def by_kernels(self, kernels: Kernels, *leaves: Array) -> list[Array]:
        return self._for_each_matrix(functools.partial(self.operation.by_pallas, kernels), leaves)

    def by_native(self, *leaves: Array) -> list[Array]:
        # The library loops over the stack itself, where `lax.map` would copy out each matrix.
        return self._with_one_stack_axis(self._on_leaves(self.operation.by_native), leaves)

    def products(self) -> list[tuple["_Call", list[int]]]:
        """The products of a `SharedInputOp`, each with the indices of its leaves."""
        assert isinstance(self.operation, SharedInputOp)
        x, *weights = self.operand_structure.unflatten(range(self.operand_structure.num_leaves))
        flattened = [jax.tree.flatten((x, q, None)) for q in weights]
        product = self.operation.product
        return [(_Call(product, tree, self.stack_dims), indices) for indices, tree in flattened]

    def on_one_device(self, chip: Chip, *leaves: Array) -> Sequence[Array]:
        static = _has_static_shapes(leaves)
        backend = self.operation.backend(chip, None if static else "a size is symbolic")
        if static and not all(leaf.size for leaf in leaves):
            results = jax.tree.leaves(self.abstract_result(leaves))
            return [jnp.zeros(result.shape, result.dtype) for result in results]
        if isinstance(self.operation, SharedInputOp) and not isinstance(backend, Native):
            return [
                call.on_one_device(chip, *(leaves[index] for index in indices))[0]
                for call, indices in self.products()
            ]
        backend, _ = trials.proved(backend, self.operation, self.abstract_operands(leaves))
        return backend.run(self, *leaves)


_pallas_program = jax.jit(_Call.by_kernels, static_argnums=(0, 1))


def _interpret(call: _Call, kernels: Kernels, *leaves: Array) -> list[np.ndarray]:
    """The interpreters have side effects, which a callback keeps out of the user's program."""
    with _interpreter_lock:
        return jax.device_get(_pallas_program(call, kernels, *leaves))


def _bind(*leaves: Array, call: _Call) -> list[Array]:
    may_be_split = auto_sharding.device_count(leaves, without_mesh=jax.device_count()) > 1
    device_request = auto_sharding.device_request() if may_be_split else None
    return _operation_p.bind(*leaves, call=call, device_request=device_request)


def apply(operation: Operation, stack_dims: int, *operands: Any) -> Any:
    """Run an operation on operands with `stack_dims` stack axes."""
    leaves, structure = jax.tree.flatten(operands)
    call = _Call(operation, structure, stack_dims)
    results = sharding.over_explicit_axes(functools.partial(_bind, call=call), call.axes, leaves)
    return jax.tree.unflatten(jax.tree.structure(call.abstract_result(leaves)), results)


@jax.jit(static_argnames="call")
def _compiled(*leaves: Array, call: _Call) -> list[Array]:
    return _bind(*leaves, call=call)


@_operation_p.def_impl
def _eagerly(*leaves: Array, call: _Call, **_: Any) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(*leaves, call=call)


@_operation_p.def_abstract_eval
def _result_types(*avals: Any, call: _Call, **_: Any) -> list[Any]:
    results = jax.tree.leaves(call.abstract_result(avals))
    return [jax_compat.unsharded_like(avals[0], result) for result in results]


def _lower(platform: str, context: Any, *values: Any, call: _Call, device_request: Any) -> Any:
    lowering = jax_compat.Lowering(context)
    operand_mesh = context.avals_in[0].sharding.mesh
    mesh_device = operand_mesh.abstract_device or jax.sharding.get_abstract_mesh().abstract_device
    chip = Chip.lowering_for(platform, mesh_device, lowering.for_export)
    on_one_device = functools.partial(call.on_one_device, chip)

    def on_all_devices(*leaves: Array) -> Sequence[Array]:
        devices = 1
        if device_request is not None:
            devices = auto_sharding.device_count(leaves, without_mesh=lowering.device_count)
        if devices == 1 or not all(leaf.size for leaf in leaves):
            return on_one_device(*leaves)
        if chip.supports_custom_partitioning and not auto_sharding.within_shard_map(leaves):
            return auto_sharding.by_custom_partitioning(on_one_device, call.axes(leaves), leaves)
        xla = call.operation.backend(chip, AUTOMATIC_AXES)  # Raises if a kernel was asked for.
        one_matrix = functools.partial(xla.run, dataclasses.replace(call, stack_dims=0))
        return auto_sharding.vmap_over_shards(one_matrix, call.axes(leaves), devices, leaves)

    # Kernels do not track along which mesh axes a value varies. `shard_map` has already checked
    # that while tracing, so the rule drops it from the types.
    rule = mlir.lower_fun(on_all_devices, multiple_results=True)
    return rule(lowering.with_unvarying_types(), *values)


mlir.register_lowering(_operation_p, functools.partial(_lower, "other accelerators"))
for _platform in ("cpu", "tpu", "cuda"):
    mlir.register_lowering(_operation_p, functools.partial(_lower, _platform), platform=_platform)


def _loop_over_batch(
    leaves: Sequence[Array], axes: Sequence[int | None], call: _Call
) -> tuple[list[Array], list[int]]:
    """One call for each example, so that the operands which they share are not copied."""
    mapped = {
        index: sharding.replicated(jnp.moveaxis(leaves[index], axis, 0))
        for index, axis in enumerate(axes)
        if axis is not None
    }

    def one_example(own: dict[int, Array]) -> list[Array]:
        return _bind(*(own.get(index, leaf) for index, leaf in enumerate(leaves)), call=call)

    results = lax.map(one_example, mapped)
    return results, [0] * len(results)


def _batch(
    leaves: Sequence[Array], axes: Sequence[int | None], call: _Call, **_: Any
) -> tuple[list[Array], list[Any]]:
    stack_dims, (first_axis, *other_axes) = call.stack_dims, axes
    same_weight = all(axis is None for axis in other_axes)
    if call.operation.takes_tokens and first_axis is not None and same_weight:
        # More tokens for the same weight: they join the rows of one call.
        x = jnp.moveaxis(leaves[0], first_axis, stack_dims)
        *stack, batch, tokens, inputs = x.shape
        results = _bind(x.reshape(*stack, batch * tokens, inputs), *leaves[1:], call=call)
        results = [y.reshape(*stack, batch, tokens, y.shape[-1]) for y in results]
        return results, [stack_dims] * len(results)
    if call.operation.loops_over_batches and all(axis is None for axis in axes[1:-1]):
        return _loop_over_batch(leaves, axes, call)
    if isinstance(call.operation, SharedInputOp):  # So that no unmapped weight is copied.
        outputs: list[tuple[list[Array], list[Any]]] = []
        for product, own in call.products():
            own_leaves, own_axes = [leaves[index] for index in own], [axes[index] for index in own]
            if all(axis is None for axis in own_axes):
                outputs.append((_bind(*own_leaves, call=product), [None]))
            else:
                outputs.append(_batch(own_leaves, own_axes, product))
        return [y for [y], _ in outputs], [axis for _, [axis] in outputs]
    # Otherwise the mapped axis becomes one more stack axis.
    pairs = list(zip(leaves, axes, strict=True))
    size = next(leaf.shape[axis] for leaf, axis in pairs if axis is not None)
    stacked = [
        jnp.broadcast_to(leaf, (size, *leaf.shape)) if axis is None else jnp.moveaxis(leaf, axis, 0)
        for leaf, axis in pairs
    ]
    results = _bind(*stacked, call=dataclasses.replace(call, stack_dims=stack_dims + 1))
    return results, [0] * len(results)


batching.primitive_batchers[_operation_p] = _batch


def _jvp(
    leaves: Sequence[Array], tangents: Sequence[Any], call: _Call, **_: Any
) -> tuple[list[Array], list[Array]]:
    if isinstance(call.operation, SharedInputOp):
        pairs = [
            _jvp([leaves[index] for index in own], [tangents[index] for index in own], product)
            for product, own in call.products()
        ]
        results = [y for [y], _ in pairs]
        return results, [dy[0] if dy else jnp.zeros_like(y) for [y], dy in pairs]
    results = _bind(*leaves, call=call)
    perturbed = [index for index, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    contributions = []
    if isinstance(call.operation, MatmulOp):
        # Gradients pass straight through the rounding of activations to INT8.
        call = dataclasses.replace(call, operation=dataclasses.replace(call.operation, int8=False))
        if 0 in perturbed:  # The product is linear in `x`, so its tangent takes the same path.
            perturbed.remove(0)
            contributions.append(_bind(tangents[0], *leaves[1:], call=call))
    if perturbed:  # Everything else is differentiated through XLA's form.

        def reference(*primals: Array) -> list[Array]:
            changed = dict(zip(perturbed, primals, strict=True))
            operands = (changed.get(index, leaf) for index, leaf in enumerate(leaves))
            return call.by_xla(Chip("any"), *operands)

        primals = [leaves[index] for index in perturbed]
        _, contribution = jax.jvp(reference, primals, [tangents[index] for index in perturbed])
        contributions.append(contribution)
    return results, [functools.reduce(jnp.add, terms) for terms in zip(*contributions, strict=True)]


ad.primitive_jvps[_operation_p] = _jvp


def _transpose(
    cotangents: Sequence[Any], x: Any, *weight_leaves: Array, call: _Call, **_: Any
) -> list[Array | None]:
    assert isinstance(call.operation, MatmulOp)
    backward = dataclasses.replace(call.operation, transposed=not call.operation.transposed)
    cotangent = ad.instantiate_zeros(cotangents[0]).astype(x.aval.dtype)
    [result] = _bind(cotangent, *weight_leaves, call=dataclasses.replace(call, operation=backward))
    return [result.astype(x.aval.dtype), *[None] * len(weight_leaves)]


ad.primitive_transposes[_operation_p] = _transpose
