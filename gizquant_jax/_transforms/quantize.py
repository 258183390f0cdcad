"""Packing the weights of a whole tree."""

from collections.abc import Callable, Mapping
from typing import Any

from gizquant_jax import _trees
from gizquant_jax._formats.registry import FormatLike, parse_format
from gizquant_jax._transforms.linears import Linear
from gizquant_jax.errors import GizquantError, error_context

Rule = FormatLike | Mapping[str, FormatLike | None] | Callable[[str, Any], FormatLike | None]


def quantize(params: Any, format: Rule = "q4", linears: Mapping[str, Linear] | None = None) -> Any:
    """The same tree with weights packed.

    One format packs just the `linears`, which `find_linears` or `calibrate` gives. A dict by name,
    or a rule `(name, leaf) -> format or None`, may choose any floating-point matrix. One that is
    not among the `linears` is taken as `[..., outputs, inputs]`, which also suits embeddings.

        qparams = quantize(params, "q4", find_linears(apply, params, x))
    """
    leaves, structure = _trees.flatten(params)
    matrices = {name: leaf for name, leaf in leaves.items() if _trees.is_matrix(leaf)}
    if isinstance(format, Mapping):
        chosen = dict(format)
    elif callable(format):
        chosen = {name: format(name, leaf) for name, leaf in matrices.items()}
    elif linears is None:
        raise GizquantError(
            "shapes do not tell which way round a weight is multiplied; pass "
            "`find_linears(apply, params, x)` as `linears`, or a rule as the format"
        )
    else:
        chosen = dict.fromkeys(linears, parse_format(format))
    if unknown := sorted({*chosen, *(linears or ())} - set(matrices)):
        raise GizquantError(f"{unknown[0]!r} is no dense floating-point matrix of `params`")
    if all(choice is None for choice in chosen.values()):
        raise GizquantError("no weight was chosen, so nothing would be packed; check the rule")
    for name, choice in chosen.items():
        if choice is not None:
            linear = (linears or {}).get(name, Linear((-1,), leaves[name].ndim - 2))
            with error_context(repr(name)):
                leaves[name] = linear.encode(leaves[name], choice)
    return structure.unflatten(leaves.values())
