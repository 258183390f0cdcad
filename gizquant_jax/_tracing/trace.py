"""Calling a function of any pytrees under an interpreter."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from gizquant_jax import _trees
from gizquant_jax._ops import api as ops
from gizquant_jax._tracing.interpreter import Interpreter
from gizquant_jax._tracing.lazy_weight import Lazy
from gizquant_jax.errors import GizquantError


def _stand_in(weight: Any) -> Any:
    return jax.eval_shape(ops.decode if _trees.is_packed(weight) else lambda array: array, weight)


def _name(path: Sequence[Any]) -> str:
    """A leaf's name within the argument, or the function, that holds it."""
    return _trees.name_of(path[1:] if path[0].idx == 0 else path[2:]) or "the weight"


def call(
    interpreter: Interpreter,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    is_weight: Callable[[Sequence[Any], Any], bool],
) -> Any:
    """`function(*args, **kwargs)`, with the leaves of all three lazy where `is_weight(path, leaf)`.

    Only those leaves are traced, so the others may be anything, and stay as static as they were.
    """
    pairs, structure = jax.tree.flatten_with_path(
        (function, args, kwargs), is_leaf=_trees.is_packed
    )
    lazy = {
        at: Lazy.of(_name(path), leaf)
        for at, (path, leaf) in enumerate(pairs)
        if is_weight(path, leaf)
    }
    seen: dict[str, Any] = {}

    def traced(*dense: Any) -> tuple[list[Any], list[Any]]:
        stand_ins = dict(zip(lazy, dense, strict=True))
        given = [stand_ins.get(at, leaf) for at, (_, leaf) in enumerate(pairs)]
        copy = jax.tree.unflatten(structure, given)
        results, seen["structure"] = jax.tree.flatten(copy[0](*copy[1], **copy[2]))
        seen["static"] = {
            at: y for at, y in enumerate(results) if not isinstance(y, jax.core.Tracer)
        }
        # An NNX module changes in place, and here that is a copy which the caller never sees.
        returned, after = {id(y) for y in results}, jax.tree.flatten_with_path(copy)[0]
        before = {jax.tree_util.keystr(path): at for at, (path, _) in enumerate(pairs)}
        places = [(path, before.get(jax.tree_util.keystr(path)), leaf) for path, leaf in after]
        touched = [place for place in places if place[1] is None or given[place[1]] is not place[2]]
        lost = [
            place
            for place in touched
            if id(place[2]) not in returned and _trees.is_tensor(place[2])
        ]
        seen["lost"] = [(path, at) for path, at, _ in lost]
        return [y for y in results if isinstance(y, jax.core.Tracer)], [place[2] for place in lost]

    jaxpr = jax.make_jaxpr(traced)(*(_stand_in(weight.source) for weight in lazy.values()))
    values = iter(interpreter.run(jaxpr, list(lazy.values())))
    count, static = seen["structure"].num_leaves, seen["static"]
    results = [static[at] if at in static else next(values) for at in range(count)]
    for (path, at), value in zip(seen["lost"], values, strict=True):
        if interpreter.faithful and (at is None or value is not lazy.get(at, pairs[at][1])):
            raise GizquantError(
                f"the function changes {_name(path)!r} in place, and that change would be lost; "
                "have it return the changed module or state too, or put the model in eval mode"
            )
    whole = {id(weight): weight.source for weight in lazy.values()}
    arrays = [whole[id(y)] if id(y) in whole else interpreter.array(y, "a result") for y in results]
    return seen["structure"].unflatten(arrays)
