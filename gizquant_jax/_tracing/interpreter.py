"""The one module that reads jaxprs. It runs them with some operands lazy.

Lazy weights are never operands of the loops and branches that it builds: the bodies close over
them, and index a stack of layers where a `scan` would have sliced it.
"""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal

from gizquant_jax._tracing.dot_general import Product
from gizquant_jax._tracing.lazy_weight import Lazy

Values = Sequence[Any]

_UNCHANGED = ("copy", "copy_p", "name", "sharding_constraint", "reshard", "pvary", "device_put")


class _Changes(Exception):
    """A loop's body changed a weight in its carry."""


class Interpreter(abc.ABC):
    faithful = True
    """Whether the caller wants the function's results and gradients, or only watches it run."""

    @abc.abstractmethod
    def multiply(self, product: Product) -> Array | None:
        """The product, or None to leave it to the dense weight."""

    def densify(self, weight: Lazy, cause: str) -> Array:
        return weight.dense()

    def array(self, value: Any, cause: str) -> Any:
        return self.densify(value, cause) if isinstance(value, Lazy) else value

    def run(self, closed: Any, values: Values) -> list[Any]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
        known.update(zip(jaxpr.invars, values, strict=True))
        last_use = {id(var): eqn for eqn in jaxpr.eqns for var in eqn.invars}
        last_use.update({id(var): None for var in jaxpr.outvars})

        def read(var: Any) -> Any:
            return var.val if isinstance(var, Literal) else known[var]

        for eqn in jaxpr.eqns:
            with eqn.ctx.manager:
                results = self._equation(eqn, [read(var) for var in eqn.invars])
            known.update(zip(eqn.outvars, results, strict=True))
            for var in eqn.invars:  # Outside `jit`, this is what frees activations.
                if last_use[id(var)] is eqn and not isinstance(var, Literal):
                    known.pop(var, None)
        return [read(var) for var in jaxpr.outvars]

    def _equation(self, eqn: JaxprEqn, values: Values) -> Values:
        name = eqn.primitive.name
        if any(isinstance(value, Lazy) for value in values):
            if name in _UNCHANGED:
                return values
            if name in _RULES and (results := _RULES[name](self, eqn, *values)) is not None:
                return results if eqn.primitive.multiple_results else [results]
            values = [self.array(value, name) for value in values]
        results = eqn.primitive.bind(*values, **eqn.primitive.get_bind_params(eqn.params))
        return results if eqn.primitive.multiple_results else [results]


def _dot(self: Interpreter, eqn: JaxprEqn, left: Any, right: Any) -> Array | None:
    summed, batch = eqn.params["dimension_numbers"]
    first = isinstance(left, Lazy) and not (
        isinstance(right, Lazy) and not right.looked_up and (right.packed or not left.packed)
    )
    if first:
        left, right, summed, batch = right, left, summed[::-1], batch[::-1]
    x, wanted = self.array(left, "a product with another weight"), _result(eqn)
    y = self.multiply(Product(x, right, summed, batch, first, eqn.params["precision"]))
    if y is not None and wanted.sharding.spec != jax.typeof(y).sharding.spec:
        y = jax.sharding.reshard(y, wanted.sharding)
    return None if y is None else y.astype(wanted.dtype)


def _result(eqn: JaxprEqn, number: int = 0) -> Any:
    return eqn.outvars[number].aval


def _cast(_: Interpreter, eqn: JaxprEqn, weight: Lazy) -> Lazy | None:
    dtype = eqn.params["new_dtype"]
    return (
        weight.replace(dtype=dtype)
        if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1
        else None
    )


def _reshape(_: Interpreter, eqn: JaxprEqn, weight: Lazy) -> Lazy | None:
    if eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is not None:
        weight = weight.transpose(eqn.params["dimensions"])
    return weight.reshape(_result(eqn).shape)


def _take_each(weight: Any, places: dict[int, Any]) -> Lazy | None:
    for dim, indices in places.items():
        weight = weight and weight.take(dim, indices)
    return weight


def _slice(_: Interpreter, eqn: JaxprEqn, weight: Lazy) -> Lazy | None:
    steps = eqn.params["strides"] or [1] * len(weight.shape)
    places = enumerate(
        map(np.arange, eqn.params["start_indices"], eqn.params["limit_indices"], steps)
    )
    return _take_each(
        weight, {dim: indices for dim, indices in places if len(indices) < weight.shape[dim]}
    )


def _dynamic_slice(_: Interpreter, eqn: JaxprEqn, weight: Lazy, *starts: Array) -> Lazy | None:
    axes = enumerate(zip(starts, eqn.params["slice_sizes"], weight.shape, strict=True))
    places = {
        dim: jnp.clip(start, 0, size - count).astype(int) + np.arange(count)
        for dim, (start, count, size) in axes
        if count < size
    }
    return _take_each(weight, places)


def _split(_: Interpreter, eqn: JaxprEqn, weight: Lazy) -> list[Lazy] | None:
    axis, shapes = eqn.params["axis"], [_result(eqn, n).shape for n in range(len(eqn.outvars))]
    edges = np.cumsum([0, *eqn.params.get("sizes", [1] * len(shapes))])
    parts: list[Any] = []
    for (start, stop), shape in zip(itertools.pairwise(edges), shapes, strict=True):
        part = weight if len(shapes) == 1 else weight.take(axis, np.arange(start, stop))
        parts.append(part and part.replace(looked_up=weight.looked_up).reshape(shape))
    return parts if all(parts) else None


def _gather(self: Interpreter, eqn: JaxprEqn, weight: Lazy, indices: Array) -> Any:
    """Gather from the numbers of one axis' places, and then take those places."""
    numbers, counts = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    cut = [dim for dim, size in enumerate(weight.shape) if counts[dim] < size]
    if len(cut) != 1 or numbers.operand_batching_dims:
        return None
    [dim], shape = cut, _result(eqn).shape
    fills = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    alone = [weight.shape[dim] if axis == dim else 1 for axis in range(len(counts))]
    places = lax.gather(
        jnp.arange(weight.shape[dim]).reshape(alone),
        indices,
        numbers,
        [min(pair) for pair in zip(alone, counts, strict=True)],
        mode="fill" if fills else "clip",
        fill_value=-1,
    )
    if not places.size:
        return jnp.zeros(shape, weight.dtype)
    sliced = [axis for axis in range(len(counts)) if axis not in numbers.collapsed_slice_dims]
    whole = [at for axis, at in zip(sliced, numbers.offset_dims, strict=True) if axis != dim]
    order = [at for at in range(len(shape)) if at not in whole] + whole
    taken = weight.take(dim, places.reshape(-1))
    taken = taken and taken.transpose([dim, *(axis for axis in range(len(counts)) if axis != dim)])
    taken = taken and taken.reshape([shape[at] for at in order])
    taken = taken and taken.transpose(np.argsort(order).tolist())
    if not (taken and fills and taken.looked_up):
        return taken
    fill = eqn.params["fill_value"]
    fill = jnp.array(math.nan if fill is None else fill, weight.dtype)
    return jnp.where(places < 0, fill, self.densify(taken, "gather"))


def _stop_gradient(_: Interpreter, eqn: JaxprEqn, weight: Lazy) -> Lazy:
    return weight.replace(source=lax.stop_gradient(weight.source))


def _call(self: Interpreter, eqn: JaxprEqn, *values: Any) -> Values:
    return self.run(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], values)


def _without_forwarded(
    self: Interpreter, results: Values, given: Values, found: dict[int, int]
) -> list[Any]:
    """Arrays, with None for each result that is one of `given`. `found` learns which."""
    places = {id(value): place for place, value in enumerate(given)}
    found.update({at: places[id(y)] for at, y in enumerate(results) if id(y) in places})
    cause = "a result of a loop or of remat"
    return [None if at in found else self.array(y, cause) for at, y in enumerate(results)]


def _remat(self: Interpreter, eqn: JaxprEqn, *values: Any) -> Values:
    if not self.faithful:
        return _call(self, eqn, *values)
    found: dict[int, int] = {}

    def body(*arrays: Any) -> list[Any]:
        given = _merged(values, arrays)
        return _without_forwarded(self, self.run(eqn.params["jaxpr"], given), given, found)

    prevent_cse = bool(np.any(eqn.params["prevent_cse"]))
    results = jax.checkpoint(body, prevent_cse=prevent_cse, policy=eqn.params["policy"])(
        *_arrays(values)
    )
    return [values[found[at]] if at in found else y for at, y in enumerate(results)]


def _arrays(values: Values) -> list[Any]:
    return [None if isinstance(value, Lazy) else value for value in values]


def _merged(values: Values, arrays: Values) -> list[Any]:
    """The inverse of `_arrays`."""
    return [value if array is None else array for value, array in zip(values, arrays, strict=True)]


def _cond(self: Interpreter, eqn: JaxprEqn, index: Array, *values: Any) -> Values:
    def branch(jaxpr: Any) -> list[Array]:
        return [self.array(y, "a result of cond") for y in self.run(jaxpr, values)]

    return lax.switch(index, [functools.partial(branch, jaxpr) for jaxpr in eqn.params["branches"]])


def _next_carry(self: Interpreter, carry: Values, results: Values) -> list[Any]:
    if any(
        isinstance(old, Lazy) and old is not new for old, new in zip(carry, results, strict=True)
    ):
        raise _Changes
    pairs = zip(carry, results, strict=True)
    return [
        None if isinstance(old, Lazy) else self.array(new, "a loop's carry") for old, new in pairs
    ]


def _looped(self: Interpreter, loop: Callable[[Values], Values], carry: Values) -> Values:
    try:
        return loop(carry)
    except _Changes:
        return loop([self.array(value, "a loop that changes it") for value in carry])


def _while(self: Interpreter, eqn: JaxprEqn, *values: Any) -> Values:
    params = eqn.params
    cond_end, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def loop(carry: Values) -> Values:
        def test(arrays: Values) -> Array:
            return self.run(params["cond_jaxpr"], [*values[:cond_end], *_merged(carry, arrays)])[0]

        def body(arrays: Values) -> list[Any]:
            results = self.run(
                params["body_jaxpr"], [*values[cond_end:end], *_merged(carry, arrays)]
            )
            return _next_carry(self, carry, results)

        return _merged(carry, lax.while_loop(test, body, _arrays(carry)))

    return _looped(self, loop, values[end:])


def _scan(self: Interpreter, eqn: JaxprEqn, *values: Any) -> Values:
    params = eqn.params
    if "ft_in" in params:
        consts, carried = (len(part.vals) for part in params["ft_in"].unpack()[:2])
    else:
        consts, carried = params["num_consts"], params["num_carry"]
    xs = values[consts + carried :]

    def layer(stacked: Lazy, step: Array) -> Any:
        taken = stacked if stacked.shape[0] == 1 else stacked.take(0, step)
        if taken is None:
            return self.densify(stacked, "a scan over its inputs")[step[0]]
        return taken.reshape(stacked.shape[1:])

    def loop(carry: Values) -> Values:
        found: dict[int, int] = {}

        def body(arrays: Values, sliced: Any) -> tuple[list[Any], list[Any]]:
            step, slices = sliced
            slices = [
                layer(x, step) if isinstance(x, Lazy) else y
                for x, y in zip(xs, slices, strict=True)
            ]
            results = self.run(
                params["jaxpr"], [*values[:consts], *_merged(carry, arrays), *slices]
            )
            ys = _without_forwarded(self, results[carried:], slices, found)
            return _next_carry(self, carry, results[:carried]), ys

        steps = jnp.arange(params["length"])[:, None]
        options = {"reverse": params["reverse"], "unroll": params["unroll"]}
        last, ys = lax.scan(body, _arrays(carry), (steps, _arrays(xs)), **options)
        return _merged(carry, last) + [
            xs[found[at]] if at in found else y for at, y in enumerate(ys)
        ]

    return _looped(self, loop, values[consts : consts + carried])


_RULES: dict[str, Callable[..., Any]] = {
    "dot_general": _dot,
    "convert_element_type": _cast,
    "transpose": lambda _, eqn, weight: weight.transpose(eqn.params["permutation"]),
    **dict.fromkeys(("reshape", "squeeze", "broadcast_in_dim"), _reshape),
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    **dict.fromkeys(("split", "unstack"), _split),
    "gather": _gather,
    "stop_gradient": _stop_gradient,
    **dict.fromkeys(("jit", "closed_call"), _call),
    **dict.fromkeys(("remat2", "checkpoint"), _remat),
    "cond": _cond,
    "while": _while,
    "scan": _scan,
}
