"""Catching an in-place change that torch would show through a view, and that torchax would lose.

torchax gives `x.view(-1)` an array of its own, so `x.view(-1).add_(1)` would leave `x` as it was.
"""

from collections.abc import Iterable
from typing import Any

from torchax.view import View

from gizquant_jax.errors import GizquantError

_BASES, _SEEN = "_gizquant_bases", "_gizquant_seen"


def _holder(tensor: Any) -> Any:
    """The tensor that holds the array. torchax's slices do write through to it."""
    while isinstance(tensor, View):
        tensor = tensor.parent
    return tensor


def link(base: Any, views: Iterable[Any]) -> None:
    """Let each view and all that it was made from remember the other's present array."""
    base = _holder(base)
    bases = [base, *vars(base).get(_BASES, ())]
    for view in map(_holder, views):
        if view is base:
            continue
        vars(view)[_BASES] = bases
        for each in bases:
            vars(view).setdefault(_SEEN, []).append((each, each.jax()))
            vars(each).setdefault(_SEEN, []).append((view, view.jax()))


def check_current(tensor: Any) -> None:
    if any(other.jax() is not array for other, array in vars(_holder(tensor)).get(_SEEN, ())):
        raise GizquantError(
            "it reads a tensor after changing another view of it in place, which torchax cannot "
            "follow; assign the result of an operation that is not in place"
        )
