"""Running a traced function in stages, so that only a few of its large values exist at a time.

XLA's CPU scheduler starts each operation as soon as its operands are ready. Left to itself, it
unpacks every moment of an optimizer before it packs the first one again.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

from gizquant_jax._core import jax_compat


def in_stages(
    function: Callable[[list[Array]], tuple[list[Array], Any]],
    specs: Sequence[Any],
    make_input: Callable[[int], Array],
) -> Iterator[Any]:
    """The results of `function(inputs)` one by one, each computed only when it is asked for.

    Args:
        function: Takes a list of arrays, and returns a list of arrays and a pytree.
        specs: The types of its inputs.
        make_input: Gives the input of an index. It is called when a result first needs that input.

    Yields:
        Each array of the list, and then the pytree.
    """
    traced, (listed, rest) = jax.make_jaxpr(function, return_shape=True)(list(specs))
    jaxpr, constants = jax_compat.open_jaxpr(traced)
    values = dict(zip(jaxpr.constvars, constants, strict=True))
    input_indices = {variable: index for index, variable in enumerate(jaxpr.invars)}

    def read(variable: Var | Literal) -> Any:
        if isinstance(variable, Literal):
            return variable.val
        if variable not in values:
            values[variable] = make_input(input_indices[variable])
        return values[variable]

    def run(equations: list[JaxprEqn]) -> None:
        for equation in equations:
            operands = [read(variable) for variable in equation.invars]
            traceback = equation.source_info.traceback
            name_stack = source_info_util.current_name_stack() + equation.source_info.name_stack
            with (
                source_info_util.user_context(traceback, name_stack=name_stack),
                equation.ctx.manager,
            ):
                results = jax_compat.bind(equation, operands)
            values.update(zip(equation.outvars, results, strict=True))

    listed_results, other_results = jaxpr.outvars[: len(listed)], jaxpr.outvars[len(listed) :]
    *stages, last_stage = _by_stage(jaxpr.eqns, listed_results)
    for stage, result in zip(stages, listed_results, strict=True):
        run(stage)
        yield read(result)
    run(last_stage)
    yield jax.tree.unflatten(jax.tree.structure(rest), map(read, other_results))


def _by_stage(equations: Sequence[JaxprEqn], results: Sequence[Any]) -> list[list[JaxprEqn]]:
    """For each result, the equations that it is the first to need. Then all that are left."""
    last = len(results)
    first_need: dict[Var, int] = {}

    def need(variable: Var | Literal, stage: int) -> None:
        if not isinstance(variable, Literal):
            first_need[variable] = min(stage, first_need.get(variable, last))

    for stage, variable in enumerate(results):
        need(variable, stage)
    stages: list[list[JaxprEqn]] = [[] for _ in range(last + 1)]
    for equation in reversed(equations):
        needs = [first_need.get(variable, last) for variable in equation.outvars]
        stage = 0 if equation.effects else min(needs, default=last)  # Effects keep their order.
        stages[stage].append(equation)
        for variable in equation.invars:
            need(variable, stage)
    return [stage[::-1] for stage in stages]


@jax.jit(static_argnums=1)
def after(scales: Array, function: Callable[..., Array], *operands: Any) -> Array:
    """`function(*operands)`, which on a CPU starts only once an earlier stage has its scales.

    XLA drops an `optimization_barrier` before it schedules, so this takes a branch instead. No
    scale is negative, which XLA cannot know. Other chips' schedulers look after memory themselves.
    """

    def never(*operands: Any) -> Array:
        return jnp.zeros_like(function(*operands))

    def in_a_branch(*operands: Any) -> Array:
        return lax.cond((scales < 0).any(), never, function, *operands)

    return lax.platform_dependent(*operands, cpu=in_a_branch, default=function)
