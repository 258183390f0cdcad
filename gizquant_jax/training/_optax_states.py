"""Where an optimizer's state has moments, and how coarsely each may be stored."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from gizquant_jax.training._moments import Storage

_IS_SIGNED = {
    **dict.fromkeys(("mu", "trace", "exp_avg"), True),
    **dict.fromkeys(("nu", "sum_of_squares", "exp_avg_sq"), False),
}
"""The fields that have an entry in a state's scales, and whether their codes have a sign. This is
part of the layout of saved states. It says nothing of what may be rounded."""
_WITHOUT_SCALES = "ScaleByRStdDevState"
"""The one class that has such fields, but no entries for them in that layout."""

_CODES, _BFLOAT16 = Storage.CODES, Storage.BFLOAT16
_STORAGE = {
    "DAdaptAdamWState": {"exp_avg": _CODES, "exp_avg_sq": _CODES},
    "MomoAdamState": {"exp_avg": _CODES, "exp_avg_sq": _CODES},
    "MomoState": {"exp_avg": _CODES},
    "MuonState": {"mu": _CODES},
    "ProdigyState": {"exp_avg": _CODES, "exp_avg_sq": _CODES},
    "ScaleByAdamState": {"mu": _CODES, "nu": _CODES},
    "ScaleByAdemamixState": {"nu": _CODES},
    "ScaleByAmsgradState": {"mu": _CODES, "nu": _CODES},
    "ScaleByBeliefState": {"mu": _CODES, "nu": _CODES},
    "ScaleByLionState": {"mu": _CODES},
    "ScaleByNovogradState": {"mu": _CODES},
    "ScaleByRmsState": {"nu": _CODES},
    "ScaleByRmsWithCountState": {"nu": _CODES},
    "ScaleByRssState": {"sum_of_squares": _CODES},
    "TraceState": {"trace": _CODES},
    # In these two, `nu` has a sign, which its codes would lack.
    "ScaleBySM3State": {"nu": _BFLOAT16},
    "SophiaState": {"mu": _CODES, "nu": _BFLOAT16},
}
"""The fields of optax's own classes that may be rounded. All others are kept exactly. Centred
RMSProp is absent because it takes the root of `nu - mu ** 2`, which could round below zero."""


class Place(NamedTuple):
    """Where a moment is. In sorted order, the moments of one parameter are neighbours."""

    leaf: int
    """Its index among the leaves of its field."""
    field: int
    """That field's index among those that `map_moments` visits."""


class Field(NamedTuple):
    description: str
    signed: bool
    storage: Storage


def _holds_moments(node: Any) -> bool:
    fields = getattr(node, "_fields", ()) if isinstance(node, tuple) else ()
    return not _IS_SIGNED.keys().isdisjoint(fields) and type(node).__name__ != _WITHOUT_SCALES


def is_moment_name(name: str) -> bool:
    return name in _IS_SIGNED


def _field(owner: type, name: str) -> Field:
    is_optax = owner.__module__.partition(".")[0] == "optax"
    rounded_fields = _STORAGE.get(owner.__name__, {}) if is_optax else {}
    storage = rounded_fields.get(name, Storage.EXACT)
    return Field(f"{owner.__name__}.{name}", _IS_SIGNED[name], storage)


def map_moments(function: Callable[[Any, Place, Field], Any], state: Any) -> Any:
    """The state with `function(leaf, place, field)` for each leaf of a moment's field."""
    field_indices = itertools.count()

    def of_field(node: Any, name: str) -> Any:
        field, field_index = _field(type(node), name), next(field_indices)
        leaves, structure = jax.tree.flatten(getattr(node, name))
        mapped = [
            function(leaf, Place(index, field_index), field) for index, leaf in enumerate(leaves)
        ]
        return jax.tree.unflatten(structure, mapped)

    def of_node(node: Any) -> Any:
        if not _holds_moments(node):
            return node
        names = filter(is_moment_name, node._fields)
        return node._replace(**{name: of_field(node, name) for name in names})

    return jax.tree.map(of_node, state, is_leaf=_holds_moments)


def moments_in(state: Any) -> dict[Place, tuple[Any, Field]]:
    """What `map_moments` visits, in its order."""
    found: dict[Place, tuple[Any, Field]] = {}

    def note(leaf: Any, place: Place, field: Field) -> Any:
        found[place] = leaf, field
        return leaf

    map_moments(note, state)
    return found


def with_moments(state: Any, moments: dict[Place, Any]) -> Any:
    return map_moments(lambda leaf, place, _: moments.get(place, leaf), state)
