"""Rules for casts, reshapes and indexing."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax
from jax.extend.core import JaxprEqn, primitives

from gizquant_jax._core import jax_compat
from gizquant_jax._core.numbers import FLOAT_DTYPES
from gizquant_jax._tracing import explicit_axes
from gizquant_jax._tracing.interpreter import Interpreter, Rule, Rules, Values
from gizquant_jax._tracing.lazy_weight import LazyWeight, NeedsDense

_Mode = lax.GatherScatterMode


def _result_type(equation: JaxprEqn) -> Any:
    return equation.outvars[0].aval


def _cast(_: Interpreter, equation: JaxprEqn, weight: LazyWeight) -> LazyWeight:
    dtype = equation.params["new_dtype"]
    if dtype.name not in (*FLOAT_DTYPES, "float64"):
        raise NeedsDense(f"a cast to {dtype}")
    if weight.is_rounded and dtype != weight.dtype:
        raise NeedsDense(f"a cast through {weight.dtype} to {dtype}")
    fill = weight.fill
    if fill is not None:
        fill = fill._replace(values=fill.values.astype(dtype).astype(jnp.float32))
    return weight.replace(dtype=dtype, fill=fill)


def _transpose(_: Interpreter, equation: JaxprEqn, weight: LazyWeight) -> LazyWeight:
    return weight.transpose(equation.params["permutation"])


def _reshape(_: Interpreter, equation: JaxprEqn, weight: LazyWeight) -> LazyWeight:
    if equation.params["dimensions"] is not None:
        weight = weight.transpose(equation.params["dimensions"])
    return weight.reshape(_result_type(equation).shape)


def _squeeze(_: Interpreter, equation: JaxprEqn, weight: LazyWeight) -> LazyWeight:
    return weight.reshape(_result_type(equation).shape)


def _broadcast(_: Interpreter, equation: JaxprEqn, weight: LazyWeight) -> LazyWeight:
    """Only a broadcast that repeats nothing: `reshape` refuses the others."""
    order = np.argsort(equation.params["broadcast_dimensions"]).tolist()
    return weight.transpose(order).reshape(_result_type(equation).shape)


def _slice(_: Interpreter, equation: JaxprEqn, weight: LazyWeight) -> LazyWeight:
    params = equation.params
    strides = params["strides"] or [1] * len(weight.shape)
    bounds = zip(params["start_indices"], params["limit_indices"], strides, strict=True)
    for dim, (start, limit, stride) in enumerate(bounds):
        indices = np.arange(start, limit, stride)
        if len(indices) < weight.shape[dim]:
            weight = weight.take(dim, indices)
    return weight


def _dynamic_slice(
    _: Interpreter, equation: JaxprEqn, weight: LazyWeight, *starts: Array
) -> LazyWeight:
    for dim, (start, count) in enumerate(zip(starts, equation.params["slice_sizes"], strict=True)):
        if count < weight.shape[dim]:
            # Slicing the indices themselves clamps the start just as the equation would.
            every_index = jnp.arange(weight.shape[dim])
            indices = lax.dynamic_slice(every_index, [start], [count], allow_negative_indices=False)
            weight = weight.take(dim, indices)
    return weight


def _split(_: Interpreter, equation: JaxprEqn, weight: LazyWeight) -> list[LazyWeight]:
    """For `split`, and for `unstack`, whose parts have the size 1."""
    shapes = [var.aval.shape for var in equation.outvars]  # type: ignore[attr-defined]
    if len(shapes) == 1:
        return [weight.reshape(shapes[0])]
    edges = np.cumsum([0, *equation.params.get("sizes", [1] * len(shapes))])
    parts = []
    for (start, stop), shape in zip(itertools.pairwise(edges), shapes, strict=True):
        part = weight.take(equation.params["axis"], np.arange(start, stop))
        # Together the parts are the whole weight, so decoding them is no lookup.
        parts.append(part.replace(rows_selected=weight.rows_selected).reshape(shape))
    return parts


def _gather(
    _: Interpreter, equation: JaxprEqn, weight: LazyWeight, starts: Array
) -> LazyWeight | Array:
    params, result_type = equation.params, _result_type(equation)
    if params["mode"] not in (_Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS):
        raise NeedsDense(f"a gather in the mode {params['mode']}")
    sliced_dims = [
        dim for dim, size in enumerate(weight.shape) if params["slice_sizes"][dim] < size
    ]
    if len(sliced_dims) != 1 or params["dimension_numbers"].operand_batching_dims:
        raise NeedsDense("a gather along more or less than one axis")
    [dim] = sliced_dims
    if not math.prod(result_type.shape):
        return lax.full_like(starts, 0, weight.dtype, result_type.shape)
    return _gather_along(equation, weight, dim, explicit_axes.replicated(starts))


def _gather_along(equation: JaxprEqn, weight: LazyWeight, dim: int, starts: Array) -> LazyWeight:
    """Apply the gather to the indices of one dim, and then take the slices at those indices."""
    params, result_shape = equation.params, _result_type(equation).shape
    numbers, rank = params["dimension_numbers"], len(weight.shape)
    other_dims = [other for other in range(rank) if other != dim]
    fills = params["mode"] == _Mode.FILL_OR_DROP
    indices = lax.gather(
        jnp.expand_dims(jnp.arange(weight.shape[dim]), other_dims),
        starts,
        numbers,
        [params["slice_sizes"][dim] if other == dim else 1 for other in range(rank)],
        mode="fill" if fills else "clip",
        fill_value=-1,
    )
    fill_value = math.nan if params["fill_value"] is None else params["fill_value"]
    fill = jnp.array(fill_value, weight.dtype) if fills else None
    indices = indices.reshape(-1)
    sharding = _result_type(equation).sharding
    if 0 not in numbers.offset_dims and any(sharding.spec[:1]):
        # The batch is split, and each device need only take its own part.
        indices = explicit_axes.with_sharding(indices, sharding.update(spec=P(sharding.spec[0])))
    taken = weight.take(dim, indices, fill)
    if not taken.packed and taken.source.ndim - len(taken.indexed_axes) < 2:
        taken = taken.replace(rows_selected=True)

    # The taken dim unfolds into those dims of the result that are no dims of the weight.
    uncollapsed = [other for other in range(rank) if other not in numbers.collapsed_slice_dims]
    offset_dims = zip(uncollapsed, numbers.offset_dims, strict=True)
    weight_dims = [result_dim for other, result_dim in offset_dims if other != dim]
    index_dims = [other for other in range(len(result_shape)) if other not in weight_dims]
    order = index_dims + weight_dims
    taken = taken.transpose([dim, *other_dims]).reshape([result_shape[other] for other in order])
    return taken.transpose(np.argsort(order).tolist())


def _stop_gradient(_: Interpreter, equation: JaxprEqn, weight: LazyWeight) -> LazyWeight:
    return weight.replace(
        source=lax.stop_gradient(weight.source), adapter=lax.stop_gradient(weight.adapter)
    )


def _optimization_barrier(_: Interpreter, equation: JaxprEqn, *operands: Any) -> Values:
    return lax.optimization_barrier(operands)


def _unchanged(_: Interpreter, equation: JaxprEqn, *operands: Any) -> Any:
    return operands if equation.primitive.multiple_results else operands[0]


# A `sharding` or `out_sharding` shows in the result's type, which the interpreter follows.
RULES: Rules = {
    lax.convert_element_type_p: Rule(_cast, "new_dtype weak_type sharding"),
    lax.transpose_p: Rule(_transpose, "permutation"),
    lax.reshape_p: Rule(_reshape, "new_sizes dimensions sharding"),
    lax.squeeze_p: Rule(_squeeze, "dimensions"),
    lax.broadcast_in_dim_p: Rule(_broadcast, "shape broadcast_dimensions sharding"),
    lax.slice_p: Rule(_slice, "start_indices limit_indices strides"),
    lax.dynamic_slice_p: Rule(_dynamic_slice, "slice_sizes"),
    lax.split_p: Rule(_split, "axis sizes"),
    lax.unstack_p: Rule(_split, "axis"),
    lax.gather_p: Rule(
        _gather,
        "dimension_numbers slice_sizes mode fill_value unique_indices indices_are_sorted "
        "out_sharding",
    ),
    lax.stop_gradient_p: Rule(_stop_gradient),
    lax.optimization_barrier_p: Rule(_optimization_barrier),
    lax.copy_p: Rule(_unchanged),
    primitives.name_p: Rule(_unchanged, "name"),
    jax_compat.REMAT3_NAME: Rule(_unchanged, "name"),
}
