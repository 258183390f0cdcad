"""Finding *siblings*: products that multiply one input by different weights, such as q, k and v."""

from collections.abc import Collection, Hashable, Sequence
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Literal

_MOST_SIBLINGS = 4
"""Every layer of a decoder may multiply the encoder's output, and each result takes memory."""
_KEEP_ORDER = (lax.convert_element_type_p, lax.reshape_p)
_VIEWS = (*_KEEP_ORDER, lax.transpose_p)


def schedule(equations: Sequence[JaxprEqn], weights: Collection[int]) -> list[list[JaxprEqn]]:
    """The equations in steps, each of which is one equation or some siblings.

    A later sibling moves up to the first, along with the casts and views of its operands. `weights`
    has the `id` of each variable that is a packed weight from the start.
    """
    producers = {id(var): equation for equation in equations for var in equation.outvars}

    def origin(var: Any, through: Sequence[Any]) -> tuple[Any, list[JaxprEqn]]:
        """The variable that this one is a view of, and the equations in between."""
        chain: list[JaxprEqn] = []
        while (step := producers.get(id(var))) and step.primitive in through:
            if len(step.invars) > 1 or step.params.get("dimensions"):
                break
            chain.insert(0, step)
            [var] = step.invars
        return var, chain

    groups: dict[int, list[JaxprEqn]] = {}
    preparations: dict[int, list[JaxprEqn]] = {}
    open_groups: dict[Hashable, list[JaxprEqn]] = {}
    for equation in equations:
        if equation.primitive is not lax.dot_general_p:
            continue
        for x, weight in (equation.invars, equation.invars[::-1]):
            (source, views), (root, casts) = origin(weight, _VIEWS), origin(x, _KEEP_ORDER)
            if id(source) in weights and not isinstance(root, Literal):
                key = id(root), *(cast.outvars[0].aval for cast in casts)
                if len(open_groups.setdefault(key, [])) == _MOST_SIBLINGS:
                    open_groups[key] = []
                open_groups[key].append(equation)
                groups[id(equation)], preparations[id(equation)] = open_groups[key], views + casts
                break

    steps, done = [], set()
    for equation in equations:
        group = groups.get(id(equation), [equation])
        early = [[each] for sibling in group for each in preparations.get(id(sibling), [])]
        for step in (*early, group):
            if id(step[0]) not in done:
                done.add(id(step[0]))
                steps.append(step)
    return steps
