"""Finding the state that a function changes in place, as an NNX module does.

We call a model on a copy of its arguments, with other weights. The caller never sees that copy, so
a change to it is lost unless the function returns the changed module or state. Returning only the
new value, as a recurrent cell does, is not enough: the next call would start from the old state.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from gizquant_jax import _trees
from gizquant_jax.errors import GizquantError

Path = tuple[Any, ...]
"""JAX's keys that lead to a node of a pytree."""


class _Slot(NamedTuple):
    """A place in a pytree that holds state."""

    value: Any
    label: tuple[object, str]
    """The holder's type and the key. A copy of the holder, as `nnx.state` makes, has the same."""


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _slots(node: Any, path: Path = ()) -> Iterator[tuple[Path, _Slot]]:
    """Each leaf, and each number that a module keeps as a static attribute, such as a counter."""
    for name, value in getattr(node, "__dict__", {}).items():
        if _is_number(value):
            yield (*path, jax.tree_util.GetAttrKey(name)), _Slot(value, (type(node), name))
    # An NNX variable stands in for its array, so its own name tells it apart, not that of its leaf.
    is_variable = hasattr(type(node), "__jax_array__")
    for keys, child in _children(node):
        if _trees.is_tensor(child) or jax.tree_util.all_leaves([child]):
            key = _trees.name_of(path[-1:] if is_variable else keys)
            # An index says too little to tell a list of states from a list of results.
            holder = id(node) if type(node) is list else type(node)
            yield path + keys, _Slot(child, (holder, key))
        else:
            yield from _slots(child, path + keys)


def _children(node: Any) -> list[tuple[Path, Any]]:
    return jax.tree.leaves_with_path(node, lambda path, _: bool(path), is_leaf_takes_path=True)


def _has_changed(old: Any, new: Any) -> bool:
    if _is_number(new):  # A number in a new place is a default or a cached size, and no state.
        return _trees.is_tensor(old) or (_is_number(old) and old is not new and old != new)
    return _trees.is_tensor(new) and old is not new


class Snapshot:
    """The state of a pytree before a call."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree
        self.before = {path: slot.value for path, slot in _slots(tree)}

    def changes(self) -> dict[Path, _Slot]:
        """The arrays that have been assigned since, and the numbers that have changed."""
        return {
            path: slot
            for path, slot in _slots(self.tree)
            if _has_changed(self.before.get(path), slot.value)
        }


def unreturned(changes: Mapping[Path, _Slot], *outlets: Any) -> dict[Path, Any]:
    """The new value of each change that none of the `outlets` holds as state."""
    if not changes:
        return {}
    held = {(id(slot.value), slot.label) for _, slot in _slots(dict(enumerate(outlets)))}
    return {
        path: slot.value
        for path, slot in changes.items()
        if (id(slot.value), slot.label) not in held
    }


def lost_change_error(name: str) -> GizquantError:
    return GizquantError(
        f"the function changes {name!r} in place, and that change would be lost; "
        "have it return the changed module or state too, or put the model in eval mode"
    )


def call_with_leaves(
    function: Callable[[Any], Any], params: Any, replacements: Mapping[str, Any]
) -> Any:
    """`function(params)` with some leaves replaced, which raises if that loses a change of state.

    Only the branches that lead to a replacement are copied, so changes to others reach `params`.
    """
    snapshot = Snapshot(_trees.with_leaves(params, replacements))
    result = function(snapshot.tree)
    for path in unreturned(snapshot.changes(), result, params):
        raise lost_change_error(_trees.name_of(path))
    return result
