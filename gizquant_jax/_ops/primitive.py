"""One JAX primitive that carries every `Operation` through `jit`, `vmap` and `grad`.

Being a primitive puts off the choice of a path until lowering, when the platform is known. A CPU
then never traces a kernel, and a program exported on a CPU still gets one for a TPU.

All operands share the same leading stack axes.
"""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gizquant_jax._backends.dispatch import AUTOMATIC_AXES, Chip, Plan
from gizquant_jax._ops import auto_sharding, sharding
from gizquant_jax._ops.definitions import Operation, Product, Rotate

_operation_p = Primitive("gizquant")
_operation_p.multiple_results = True
_interpreter = threading.Lock()  # Its simulated memory is global.


@dataclasses.dataclass(frozen=True)
class _Call:
    operation: Operation
    tree: Any
    stack_dims: int

    def outlines(self, leaves: Sequence[Any]) -> Any:
        """The operands for one matrix, as shapes and dtypes."""
        single = [ShapeDtypeStruct(leaf.shape[self.stack_dims :], leaf.dtype) for leaf in leaves]
        return self.tree.unflatten(single)

    def result(self, leaves: Sequence[Any]) -> Any:
        stack, single = (
            leaves[0].shape[: self.stack_dims],
            self.operation.result(*self.outlines(leaves)),
        )
        return jax.tree.map(lambda leaf: ShapeDtypeStruct(stack + leaf.shape, leaf.dtype), single)

    def axes(self, leaves: Sequence[Any]) -> sharding.Axes:
        stack = [f"stack{number}" for number in range(self.stack_dims)]
        operands, results = (
            [stack + labels.split() for labels in jax.tree.leaves(tree)]
            for tree in self.operation.labels(*self.outlines(leaves))
        )
        sizes = self.operation.sizes(*self.outlines(leaves))
        lead = int(isinstance(self.operation, Product))
        return sharding.Axes(self.operation.scheme, operands, results, sizes, lead, self.stack_dims)

    def over_stack(self, function: Callable[..., Any], at_once: int, *leaves: Array) -> list[Array]:
        """`function(*operands)` for each matrix, `at_once` of them side by side."""

        def single(leaves: Sequence[Array]) -> list[Array]:
            return jax.tree.leaves(function(*self.tree.unflatten(leaves)))

        if not self.stack_dims:
            return single(leaves)
        stack = leaves[0].shape[: self.stack_dims]
        flat = [leaf.reshape(-1, *leaf.shape[self.stack_dims :]) for leaf in leaves]
        results = lax.map(single, flat, batch_size=at_once if at_once > 1 else None)
        return [result.reshape(stack + result.shape[1:]) for result in results]

    def by_xla(self, chip: Chip, *leaves: Array) -> list[Array]:
        sizes = [math.prod(leaf.shape[self.stack_dims :]) for leaf in leaves]
        known = all(isinstance(size, int) for size in sizes)
        at_once = chip.encode_budget // max(sizes) if known else 1
        return self.over_stack(functools.partial(self.operation.by_xla, chip), at_once, *leaves)

    def by_kernel(self, plan: Plan, *leaves: Array) -> list[Array]:
        return self.over_stack(functools.partial(self.operation.by_kernel, plan), 1, *leaves)

    def by_native(self, *leaves: Array) -> list[Array]:
        # The library loops over the stack itself, where `lax.map` would copy out each matrix.
        stack = leaves[0].shape[: self.stack_dims]
        flat = [leaf.reshape(-1, *leaf.shape[self.stack_dims :]) for leaf in leaves]
        results = jax.tree.leaves(self.operation.by_native(*self.tree.unflatten(flat)))
        return [result.reshape(stack + result.shape[1:]) for result in results]

    def on_one_device(self, chip: Chip, *leaves: Array) -> list[Array]:
        symbolic = not all(isinstance(size, int) for leaf in leaves for size in leaf.shape)
        plan = self.operation.plan(chip, "a size is symbolic" if symbolic else None)
        results = jax.tree.leaves(self.result(leaves))
        if not symbolic and not all(leaf.size for leaf in leaves):
            return [jnp.zeros(result.shape, result.dtype) for result in results]
        if plan.implementation == "xla":
            return self.by_xla(chip, *leaves)
        if plan.implementation == "native":
            return self.by_native(*leaves)
        if plan.interpreted:
            return jax.pure_callback(functools.partial(_interpret, self, plan), results, *leaves)
        return self.by_kernel(plan, *leaves)


_kernel_program = jax.jit(_Call.by_kernel, static_argnums=(0, 1))


def _interpret(call: _Call, plan: Plan, *leaves: Array) -> list[np.ndarray]:
    """The interpreters have side effects, which a callback keeps out of the user's program."""
    with _interpreter:
        return jax.device_get(_kernel_program(call, plan, *leaves))


def _bind(*leaves: Array, call: _Call) -> Any:
    automatic = auto_sharding.devices_for(leaves, jax.device_count()) > 1
    request = auto_sharding.device_request() if automatic else None
    return _operation_p.bind(*leaves, call=call, request=request)


def apply(operation: Operation, stack_dims: int, *operands: Any) -> Any:
    """Run an operation on operands with `stack_dims` stack axes."""
    leaves, tree = jax.tree.flatten(operands)
    call = _Call(operation, tree, stack_dims)
    results = sharding.over_explicit_axes(functools.partial(_bind, call=call), call.axes, leaves)
    return jax.tree.unflatten(jax.tree.structure(call.result(leaves)), results)


@_operation_p.def_impl
def _eagerly(*leaves: Array, call: _Call, **_: Any) -> Any:
    with jax.disable_jit(False):
        return _compiled(*leaves, call=call)


@functools.partial(jax.jit, static_argnames="call")
def _compiled(*leaves: Array, call: _Call) -> Any:
    return _bind(*leaves, call=call)


@_operation_p.def_abstract_eval
def _types(*leaves: Any, call: _Call, **_: Any) -> list[Any]:
    unsplit = leaves[0].sharding.update(spec=jax.P())
    return [
        leaves[0].update(shape=result.shape, dtype=result.dtype, weak_type=False, sharding=unsplit)
        for result in jax.tree.leaves(call.result(leaves))
    ]


def _lower(platform: str, context: Any, *leaves: Any, call: _Call, request: Any) -> Any:
    exported = context.module_context.lowering_parameters.for_export
    chip = Chip.lowering_for(platform, context.avals_in[0], exported)
    local = functools.partial(call.on_one_device, chip)
    devices = getattr(context.module_context.axis_context, "num_devices", 1)

    def whole(*leaves: Array) -> Sequence[Array]:
        count = 1 if request is None else auto_sharding.devices_for(leaves, devices)
        if count == 1 or not all(leaf.size for leaf in leaves):
            return local(*leaves)
        if chip.supports_custom_partitioning:
            return auto_sharding.by_callback(local, call.axes(leaves), leaves)
        call.operation.plan(chip, AUTOMATIC_AXES)  # Raises if a kernel was asked for.
        single = functools.partial(dataclasses.replace(call, stack_dims=0).by_xla, chip)
        return auto_sharding.vmap_over_shards(single, call.axes(leaves), count, leaves)

    # Within `shard_map` the types are checked by now, and kernels could not keep track of them.
    ins, outs = (
        [aval.update(manual_axis_type=jax.sharding.ManualAxisType()) for aval in types]
        for types in (context.avals_in, context.avals_out)
    )
    unvarying = context.replace(avals_in=ins, avals_out=outs)
    return mlir.lower_fun(whole, multiple_results=True)(unvarying, *leaves)


mlir.register_lowering(_operation_p, functools.partial(_lower, "other accelerators"))
for _platform in ("cpu", "tpu", "cuda"):
    mlir.register_lowering(_operation_p, functools.partial(_lower, _platform), platform=_platform)


def _batch(leaves: Sequence[Array], axes: Sequence[Any], call: _Call, **_: Any) -> tuple[Any, Any]:
    at = call.stack_dims
    if isinstance(call.operation, Product | Rotate) and all(axis is None for axis in axes[1:]):
        # More tokens for the same weight: fold them into the rows of one call.
        x = jnp.moveaxis(leaves[0], axes[0], at)
        folded = x.reshape(*x.shape[:at], x.shape[at] * x.shape[at + 1], x.shape[-1])
        results = _bind(folded, *leaves[1:], call=call)
        return [y.reshape(*x.shape[:-1], y.shape[-1]) for y in results], [at] * len(results)
    size = next(
        leaf.shape[axis] for leaf, axis in zip(leaves, axes, strict=True) if axis is not None
    )
    stacked = [
        jnp.broadcast_to(leaf, (size, *leaf.shape)) if axis is None else jnp.moveaxis(leaf, axis, 0)
        for leaf, axis in zip(leaves, axes, strict=True)
    ]
    results = _bind(*stacked, call=dataclasses.replace(call, stack_dims=at + 1))
    return results, [0] * len(results)


batching.primitive_batchers[_operation_p] = _batch


def _jvp(
    leaves: Sequence[Array], tangents: Sequence[Any], call: _Call, **_: Any
) -> tuple[Any, Any]:
    results = _bind(*leaves, call=call)
    moving = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    parts = []
    if isinstance(call.operation, Product):
        # Gradients pass straight through the rounding of activations to INT8.
        call = dataclasses.replace(call, operation=dataclasses.replace(call.operation, int8=False))
        if 0 in moving:
            moving.remove(0)
            parts.append(_bind(tangents[0], *leaves[1:], call=call))
    if moving:

        def reference(*moved: Array) -> list[Array]:
            changed = dict(zip(moving, moved, strict=True))
            return call.by_xla(
                Chip("any"), *(changed.get(i, leaf) for i, leaf in enumerate(leaves))
            )

        primals, changes = ([arrays[i] for i in moving] for arrays in (leaves, tangents))
        parts.append(jax.jvp(reference, primals, changes)[1])
    return results, [functools.reduce(jnp.add, terms) for terms in zip(*parts, strict=True)]


ad.primitive_jvps[_operation_p] = _jvp


def _transpose(
    cotangents: Sequence[Any], x: Any, *leaves: Array, call: _Call, **_: Any
) -> list[Any]:
    assert isinstance(call.operation, Product)
    other = dataclasses.replace(call.operation, transposed=not call.operation.transposed)
    cotangent = ad.instantiate_zeros(cotangents[0]).astype(x.aval.dtype)
    [result] = _bind(cotangent, *leaves, call=dataclasses.replace(call, operation=other))
    return [result.astype(x.aval.dtype), *[None] * len(leaves)]


ad.primitive_transposes[_operation_p] = _transpose
