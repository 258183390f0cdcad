"""Calling a function of any pytrees under an interpreter."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from gizquant_jax import _trees
from gizquant_jax._core import jax_compat
from gizquant_jax._ops import api as ops
from gizquant_jax._tracing.interpreter import Interpreter, is_lazy
from gizquant_jax.errors import GizquantError

Path = tuple[Any, ...]
"""JAX's keys that lead to a leaf of a `Call`."""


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
    mutated_paths: list[Path]
    """The jaxpr's last results are the new values of these leaves."""


def in_first_argument(path: Path) -> bool:
    return path[:2] == (jax.tree_util.GetAttrKey("args"), jax.tree_util.SequenceKey(0))


def name_of(path: Path) -> str:
    """A leaf's name within the argument, or the function, that holds it."""
    within_holder = path[1:] if path[0].name == "function" else path[2:]
    return _trees.name_of(within_holder) or "the weight"


def _dense_type(weight: Any) -> jax.ShapeDtypeStruct:
    return jax.eval_shape(ops.decode if _trees.is_packed(weight) else lambda array: array, weight)


def _unreturned_mutations(
    leaves_before: Mapping[Path, Any], call_after: Call, results: Sequence[Any]
) -> Iterator[tuple[Path, Any]]:
    """The arrays that the function assigned in place, as NNX does, and did not return."""
    returned_ids = {id(result) for result in results}
    for path, leaf in jax.tree.leaves_with_path(call_after):
        changed = leaves_before.get(path) is not leaf
        if changed and _trees.is_tensor(leaf) and id(leaf) not in returned_ids:
            yield path, leaf


def _trace(
    structure: PyTreeDef, leaves: Mapping[Path, Any], weight_paths: Sequence[Path]
) -> tuple[Any, _Outputs]:
    """The jaxpr of a flattened `Call`, as a function of its weights in dense form."""
    outputs = []

    def function_of_weights(*dense_weights: Any) -> list[Any]:
        traced_leaves = {**leaves, **dict(zip(weight_paths, dense_weights, strict=True))}
        copy = jax.tree.unflatten(structure, traced_leaves.values())
        results, result_structure = jax.tree.flatten(copy.function(*copy.args, **copy.kwargs))
        static_leaves = {
            index: leaf for index, leaf in enumerate(results) if not jax_compat.is_traced(leaf)
        }
        mutations = dict(_unreturned_mutations(traced_leaves, copy, results))
        outputs.append(_Outputs(result_structure, static_leaves, list(mutations)))
        return [*filter(jax_compat.is_traced, results), *mutations.values()]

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
    results = [
        outputs.static_leaves[index] if index in outputs.static_leaves else next(computed)
        for index in range(outputs.structure.num_leaves)
    ]

    # The function changed a copy of its arguments, which the caller never sees.
    for path, value in zip(outputs.mutated_paths, computed, strict=True):
        if interpreter.computes_result and value is not weights.get(path, leaves.get(path)):
            raise GizquantError(
                f"the function changes {name_of(path)!r} in place, and that change would be lost; "
                "have it return the changed module or state too, or put the model in eval mode"
            )

    given_ids = {id(weight) for weight in weights.values()}

    def finished(result: Any) -> Any:
        if is_lazy(result) and id(result) in given_ids:
            return result.source
        return interpreter.as_array(result, "a result")

    return outputs.structure.unflatten(map(finished, results))
