"""Every read of JAX whose spelling or meaning depends on its version.

None has a fallback: if JAX renames one, it fails here and loudly.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive

VERSION: tuple[int, ...] = jax.version.__version_info__


def option(name: str) -> Any:
    """The present value of one of JAX's options, such as "jax_default_device"."""
    return getattr(jax.config, name)


def is_traced(value: object) -> bool:
    """Whether a value is abstract, as under `jit`, and so cannot be inspected."""
    return isinstance(value, jax.core.Tracer)


def varying_axes(array: Array) -> frozenset[str]:
    """Within `shard_map`, the mesh axes along which an array differs between shards."""
    return jax.typeof(array).manual_axis_type.varying


def varying_like(array: Array, *others: Any) -> Array:
    """Within `shard_map`, the array as one that also varies wherever any of some others does."""
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves(others))) - varying_axes(array)
    return lax.pcast(array, tuple(sorted(axes)), to="varying")


def as_unvarying(aval: Any) -> Any:
    """An array's type without `varying_axes`."""
    return aval.update(manual_axis_type=jax.sharding.ManualAxisType())


def unsharded_like(aval: Any, spec: jax.ShapeDtypeStruct) -> Any:
    """The type of a replicated array of this shape and dtype, on the mesh of `aval`."""
    sharding = aval.sharding.update(spec=jax.P())
    return aval.update(shape=spec.shape, dtype=spec.dtype, weak_type=False, sharding=sharding)


class Lowering:
    """What a lowering rule may ask of its context."""

    def __init__(self, context: Any) -> None:
        self._context = context

    @property
    def for_export(self) -> bool:
        return self._context.module_context.lowering_parameters.for_export

    @property
    def device_count(self) -> int:
        """Of the whole program. Within `shard_map`, the operands' own mesh tells instead."""
        axis_context = self._context.module_context.axis_context
        return 1 if hasattr(axis_context, "manual_axes") else axis_context.num_devices

    def with_unvarying_types(self) -> Any:
        """The context, as if no operand or result had `varying_axes`."""
        return self._context.replace(
            avals_in=[as_unvarying(aval) for aval in self._context.avals_in],
            avals_out=[as_unvarying(aval) for aval in self._context.avals_out],
        )


def bind(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """The results of a jaxpr's equation on other operands."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. Older versions have one class with constants and one without."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def scan_operand_counts(equation: JaxprEqn) -> tuple[int, int]:
    """How many of a `scan`'s operands are constants, and how many are carried."""
    params = equation.params
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants.vals), len(carry.vals)


# JAX does not export these primitives, so their names stand for them. A test traces each one.
SHARD_MAP = "shard_map"
RESHARD = "reshard"
PVARY = "pvary"
RAGGED_DOT = "ragged_dot_general"
FFI_CALL = "ffi_call"
PURE_CALLBACK = "pure_callback"
# With `jax_remat3`, these two are classes whose instances ride on one shared primitive.
REMAT3 = "RematTraced"
REMAT3_NAME = "CheckpointName"

_UNEXPORTED = (SHARD_MAP, RESHARD, PVARY, RAGGED_DOT, FFI_CALL, PURE_CALLBACK)


def is_high_level(equation: JaxprEqn) -> bool:
    """Whether an equation applies a `hijax` primitive, which may expand to anything."""
    return "_prim" in equation.params


def primitive_of(equation: JaxprEqn) -> Primitive | str:
    """An equation's primitive, or its name if JAX does not export it."""
    if is_high_level(equation):
        return type(equation.params["_prim"]).__name__
    name = equation.primitive.name
    return name if name in _UNEXPORTED else equation.primitive


def params_of(equation: JaxprEqn) -> dict[str, Any]:
    """The parameters of `primitive_of(equation)`."""
    return equation.params["_prim"].params if is_high_level(equation) else equation.params


SCAN_OPERAND_PARAMS = "num_consts num_carry ft_in ft_out"
"""The parameters, in one version or another, that `scan_operand_counts` accounts for."""
