"""Packing the weights of a whole tree."""

from collections.abc import Callable, Mapping
from typing import Any

from gizquant_jax import _trees
from gizquant_jax._formats.registry import FormatLike, parse_format
from gizquant_jax._transforms.find_linears import Linear
from gizquant_jax.errors import GizquantError, error_context

Rule = FormatLike | Mapping[str, FormatLike | None] | Callable[[str, Any], FormatLike | None]


def formats_by_name(
    format: Rule, matrices: Mapping[str, Any], linears: Mapping[str, Linear] | None
) -> dict[str, FormatLike | None]:
    if isinstance(format, Mapping):
        return dict(format)
    if callable(format):
        return {name: format(name, matrix) for name, matrix in matrices.items()}
    if linears is None:
        raise GizquantError(
            "shapes do not tell which way round a weight is multiplied; pass "
            "`find_linears(apply, params, x)` as `linears`, or a rule as the format"
        )
    return dict.fromkeys(linears, parse_format(format))


def quantize(params: Any, format: Rule = "q4", linears: Mapping[str, Linear] | None = None) -> Any:
    """Pack the weights of a pytree or a module.

    Args:
        params: The pytree. Its leaves are named by their paths, as in `layers.0.weight`.
        format: One format, for just the `linears`. Or a dict by name, or a rule
            `(name, leaf) -> format or None`: these may choose any floating-point matrix.
        linears: How each weight is multiplied, from `find_linears` or `calibrate`. A weight that is
            not among them is taken as `[..., outputs, inputs]`, which also suits embeddings.

    Returns:
        The same tree, with a `Quantized` for each chosen weight.

    Raises:
        GizquantError: If one format comes without `linears`, if a name is no dense matrix of
            `params`, if nothing is chosen, or if a format cannot hold a weight.

    Example:
        >>> params = {"w": jnp.ones((128, 16)), "bias": jnp.ones(16)}
        >>> linears = gq.find_linears(lambda p, x: x @ p["w"] + p["bias"], params, jnp.ones(128))
        >>> gq.quantize(params, "q4", linears)["w"].format
        'q4'
    """
    leaves, structure = _trees.flatten(params)
    matrices = {name: leaf for name, leaf in leaves.items() if _trees.is_matrix(leaf)}
    formats = formats_by_name(format, matrices, linears)
    linears = linears or {}
    if unknown := sorted({*formats, *linears} - set(matrices)):
        raise GizquantError(f"{unknown[0]!r} is no dense floating-point matrix of `params`")
    chosen = {name: choice for name, choice in formats.items() if choice is not None}
    if not chosen:
        raise GizquantError("no weight was chosen, so nothing would be packed; check the rule")
    for name, choice in chosen.items():
        inputs_last = Linear.inputs_last(matrices[name])
        with error_context(repr(name)):
            leaves[name] = linears.get(name, inputs_last).encode(matrices[name], choice)
    return structure.unflatten(leaves.values())
