"""Calling a function of any pytrees under an interpreter."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from gizquant_jax import _trees
from gizquant_jax._core import jax_compat
from gizquant_jax._ops import api as ops
from gizquant_jax._tracing import mutations
from gizquant_jax._tracing.interpreter import Interpreter, is_lazy
from gizquant_jax._tracing.mutations import Path


class Call(NamedTuple):
    """The function is a pytree too, since a module holds its weights."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class _Outputs:
    """What a traced call returned, apart from the arrays that its jaxpr computes."""

    structure: PyTreeDef
    static_leaves: dict[int, Any]
    changed_paths: list[Path]
    """The state that the function assigned in place."""
    lost_paths: list[Path]
    """Those that it did not return. The jaxpr's last results are their new values."""


def in_first_argument(path: Path) -> bool:
    return path[:2] == (jax.tree_util.GetAttrKey("args"), jax.tree_util.SequenceKey(0))


def name_of(path: Path) -> str:
    """A leaf's name within the argument, or the function, that holds it."""
    within_holder = path[1:] if path[0].name == "function" else path[2:]
    return _trees.name_of(within_holder) or "the weight"


def _dense_type(weight: Any) -> jax.ShapeDtypeStruct:
    return jax.eval_shape(ops.decode if _trees.is_packed(weight) else lambda array: array, weight)


def _trace(
    structure: PyTreeDef, leaves: Mapping[Path, Any], weight_paths: Sequence[Path]
) -> tuple[Any, _Outputs]:
    """The jaxpr of a flattened `Call`, as a function of its weights in dense form."""
    outputs = []

    def function_of_weights(*dense_weights: Any) -> list[Any]:
        traced_leaves = {**leaves, **dict(zip(weight_paths, dense_weights, strict=True))}
        copy = jax.tree.unflatten(structure, traced_leaves.values())
        snapshot = mutations.Snapshot(copy)
        result = copy.function(*copy.args, **copy.kwargs)
        results, result_structure = jax.tree.flatten(result)
        static_leaves = {
            index: leaf for index, leaf in enumerate(results) if not jax_compat.is_traced(leaf)
        }
        changes = snapshot.changes()
        lost = mutations.unreturned(changes, result)
        outputs.append(_Outputs(result_structure, static_leaves, list(changes), list(lost)))
        return [*filter(jax_compat.is_traced, results), *lost.values()]

    jaxpr = jax.make_jaxpr(function_of_weights)(*(_dense_type(leaves[p]) for p in weight_paths))
    return jaxpr, outputs[0]


def run(interpreter: Interpreter, call: Call, is_weight: Callable[[Path, Any], bool]) -> Any:
    """The result of a call whose leaves are lazy where `is_weight(path, leaf)`.

    Only those leaves are traced, so the others may be anything, and stay as static as they were.
    """
    paths_and_leaves, structure = jax.tree.flatten_with_path(call, is_leaf=_trees.is_packed)
    leaves = dict(paths_and_leaves)
    weight_paths = [path for path, leaf in leaves.items() if is_weight(path, leaf)]
    jaxpr, outputs = _trace(structure, leaves, weight_paths)

    weights = {}
    for path, aval in zip(weight_paths, jaxpr.in_avals, strict=True):
        weight = interpreter.lazy(name_of(path), leaves[path], in_first_argument(path))
        weights[path] = weight.with_sharding_of(aval)
    computed = iter(interpreter.run(jaxpr, list(weights.values())))
    interpreter.after_run(jaxpr, {name_of(path) for path in outputs.changed_paths})
    results = [
        outputs.static_leaves[index] if index in outputs.static_leaves else next(computed)
        for index in range(outputs.structure.num_leaves)
    ]

    # The function changed a copy of its arguments, which the caller never sees.
    for path, value in zip(outputs.lost_paths, computed, strict=True):
        if interpreter.computes_result and value is not weights.get(path, leaves.get(path)):
            raise mutations.lost_change_error(name_of(path))

    given_ids = {id(weight) for weight in weights.values()}

    def finished(result: Any) -> Any:
        if is_lazy(result) and id(result) in given_ids:
            return result.source
        return interpreter.as_array(result, "a result")

    return outputs.structure.unflatten(map(finished, results))
