"""Rules for calls, checkpoints, branches and loops.

The bodies of the loops and branches that these build close over lazy weights. Only the arrays of a
stack of layers are operands of a `scan`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, primitives

from gizquant_jax import _trees
from gizquant_jax._core import jax_compat
from gizquant_jax._tracing import sharding_rules
from gizquant_jax._tracing.interpreter import Interpreter, Rule, Rules, Values, is_lazy
from gizquant_jax._tracing.lazy_weight import AxisFactor, LazyWeight, NeedsDense


class _CarryChanged(Exception):
    """A loop's body changed a weight in its carry."""


def _split_off_weights(values: Values) -> tuple[list[Any], Callable[[Values], list[Any]]]:
    """The arrays, with None for each weight, and a function that fills the weights in again."""
    return _trees.partition(values, lambda value: not is_lazy(value))


class _Forwarding:
    """Keeps the operands that a body returns unchanged out of its results."""

    def __init__(self) -> None:
        self._operand_of_result: dict[int, int] = {}

    def remove(self, results: Values, operands: Values) -> list[Any]:
        """Inside the body: the results, with None for each that is an operand."""
        positions = {id(operand): position for position, operand in enumerate(operands)}
        self._operand_of_result = {
            index: positions[id(result)]
            for index, result in enumerate(results)
            if id(result) in positions
        }
        return [None if id(result) in positions else result for result in results]

    def restore(self, results: Values, operands: Values) -> list[Any]:
        """Outside the body: the results, with those operands in their places."""
        restored = list(results)
        for index, position in self._operand_of_result.items():
            restored[index] = operands[position]
        return restored


def _jit(interpreter: Interpreter, equation: JaxprEqn, *operands: Any) -> Values:
    def constrained(values: Values, shardings: Sequence[Any]) -> Values:
        pairs = zip(values, shardings, strict=True)
        return [sharding_rules.at_jit_boundary(interpreter, *pair) for pair in pairs]

    params = equation.params
    results = interpreter.run(params["jaxpr"], constrained(operands, params["in_shardings"]))
    return constrained(results, params["out_shardings"])


def _closed_call(interpreter: Interpreter, equation: JaxprEqn, *operands: Any) -> Values:
    return interpreter.run(equation.params["call_jaxpr"], operands)


def _checkpoint(interpreter: Interpreter, equation: JaxprEqn, *operands: Any) -> Values:
    params = jax_compat.params_of(equation)
    if not interpreter.computes_result:
        return interpreter.run(params["jaxpr"], operands)
    arrays, with_weights = _split_off_weights(operands)
    forwarding = _Forwarding()

    def body(arrays: Values) -> list[Any]:
        inner_operands = with_weights(arrays)
        return forwarding.remove(interpreter.run(params["jaxpr"], inner_operands), inner_operands)

    prevent_cse = bool(np.any(params.get("prevent_cse", True)))
    results = jax.checkpoint(body, prevent_cse=prevent_cse, policy=params["policy"])(arrays)
    return forwarding.restore(results, operands)


def _cond(interpreter: Interpreter, equation: JaxprEqn, index: Array, *operands: Any) -> Values:
    branches = [
        functools.partial(interpreter.run_to_arrays, jaxpr, operands, "a result of cond")
        for jaxpr in equation.params["branches"]
    ]
    branch_platforms = equation.params.get("branches_platforms")
    if branch_platforms is None:
        return lax.switch(index, branches)
    branch_by_platform = {
        platform: branch
        for branch, platforms in zip(branches, branch_platforms, strict=True)
        for platform in platforms or ["default"]
    }
    return lax.platform_dependent(**branch_by_platform)


def _next_carry(interpreter: Interpreter, carry: Values, results: Values) -> list[Any]:
    """The arrays for the next step, with None for each weight."""
    pairs = list(zip(carry, results, strict=True))
    if any(is_lazy(old) and old is not new for old, new in pairs):
        raise _CarryChanged
    return [
        None if is_lazy(old) else interpreter.as_array(new, "a loop's carry") for old, new in pairs
    ]


def _run_loop(interpreter: Interpreter, loop: Callable[[Values], Values], carry: Values) -> Values:
    """Run a loop with the weights in its carry lazy or, if it changes one, dense."""
    try:
        return loop(carry)
    except _CarryChanged:
        return loop([interpreter.as_array(value, "a loop that changes it") for value in carry])


def _while(interpreter: Interpreter, equation: JaxprEqn, *operands: Any) -> Values:
    params = equation.params
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]
    cond_constants, body_constants = operands[:body_start], operands[body_start:carry_start]
    # Under `vmap`, each example has its own predicate, on the leading axes of the whole carry.
    is_batched = params["cond_jaxpr"].out_avals[0].ndim > 0

    def loop(carry: Values) -> Values:
        initial_arrays, with_weights = _split_off_weights(carry)

        def predicate(arrays: Values) -> Array:
            return interpreter.run(params["cond_jaxpr"], [*cond_constants, *with_weights(arrays)])[
                0
            ]

        def body(arrays: Values) -> list[Any]:
            results = interpreter.run(
                params["body_jaxpr"], [*body_constants, *with_weights(arrays)]
            )
            stepped = _next_carry(interpreter, carry, results)
            if not is_batched:
                return stepped
            return jax.tree.map(functools.partial(_select, predicate(arrays)), stepped, arrays)

        last = lax.while_loop(lambda arrays: jnp.any(predicate(arrays)), body, initial_arrays)
        return with_weights(last)

    return _run_loop(interpreter, loop, operands[carry_start:])


def _select(running: Array, stepped: Array, finished: Array) -> Array:
    """Advance only the examples whose loop is still running."""
    trailing_axes = range(running.ndim, jnp.ndim(stepped))
    return jnp.where(jnp.expand_dims(running, tuple(trailing_axes)), stepped, finished)


def _scanned_source(stacked: LazyWeight) -> Any:
    """The source as `[steps, 1, ...]`, if the `scan` runs along its first axis, or else None.

    A backward pass reads such an operand in place, where it would keep a copy of each slice that
    the body took for itself.
    """
    source = stacked.source
    runs_along_first_axis = stacked.dims[0] == (AxisFactor(0, 1, source.shape[0]),)
    if not runs_along_first_axis or (stacked.packed and not source.stack):
        return None
    return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 1), source)


def _layer(
    interpreter: Interpreter, stacked: LazyWeight, step: Array, sliced_source: Any
) -> LazyWeight | Array:
    """What a `scan` over a weight gives its body at one step."""
    try:
        layer = stacked
        if stacked.shape[0] != 1:
            layer = stacked.take(0, step[None], sliced_source=sliced_source)
        return layer.reshape(stacked.shape[1:])
    except NeedsDense:
        return interpreter.densify(stacked, "a scan over an axis that is no stack axis")[step]


def _scan(interpreter: Interpreter, equation: JaxprEqn, *operands: Any) -> Values:
    params = equation.params
    num_constants, num_carried = jax_compat.scan_operand_counts(equation)
    constants, xs = operands[:num_constants], operands[num_constants + num_carried :]
    scanned_arrays = [_scanned_source(x) if is_lazy(x) else x for x in xs]

    def loop(carry: Values) -> Values:
        initial_arrays, with_weights = _split_off_weights(carry)
        forwarding = _Forwarding()

        def body(arrays: Values, scanned: tuple[Array, Values]) -> tuple[list[Any], list[Any]]:
            step, array_slices = scanned
            slices = [
                _layer(interpreter, x, step, own) if is_lazy(x) else own
                for x, own in zip(xs, array_slices, strict=True)
            ]
            results = interpreter.run(params["jaxpr"], [*constants, *with_weights(arrays), *slices])
            ys = forwarding.remove(results[num_carried:], slices)
            ys = [interpreter.as_array(y, "a result of scan") for y in ys]
            return _next_carry(interpreter, carry, results[:num_carried]), ys

        scanned = (jnp.arange(params["length"]), scanned_arrays)
        last, ys = lax.scan(
            body, initial_arrays, scanned, reverse=params["reverse"], unroll=params["unroll"]
        )
        return with_weights(last) + forwarding.restore(ys, xs)

    return _run_loop(interpreter, loop, operands[num_constants : num_constants + num_carried])


RULES: Rules = {
    primitives.jit_p: Rule(
        _jit,
        "jaxpr in_shardings out_shardings in_layouts out_layouts donated_invars ctx_mesh name "
        "keep_unused inline compiler_options_kvs",
    ),
    primitives.closed_call_p: Rule(_closed_call, "call_jaxpr"),
    primitives.remat_p: Rule(_checkpoint, "jaxpr policy prevent_cse differentiated"),
    jax_compat.REMAT3: Rule(_checkpoint, "jaxpr policy prevent_cse"),
    lax.cond_p: Rule(_cond, "branches branches_platforms"),
    lax.while_p: Rule(_while, "cond_jaxpr cond_nconsts body_jaxpr body_nconsts"),
    lax.scan_p: Rule(_scan, f"jaxpr length reverse unroll {jax_compat.SCAN_OPERAND_PARAMS}"),
}
