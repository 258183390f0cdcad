"""Packing and unpacking the weights of a whole tree."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.typing import DTypeLike
from tqdm import tqdm

from gizquant_jax import _trees
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.registry import FormatLike, parse_format
from gizquant_jax._ops import api as ops
from gizquant_jax._transforms.find_linears import Linear, is_packed_by_default
from gizquant_jax.errors import DenseWarning, GizquantError, error_context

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
    scheme = parse_format(format)
    formats: dict[str, FormatLike | None] = dict.fromkeys(linears, scheme)
    for name in linears.keys() & matrices.keys():
        with error_context(repr(name)):
            if not is_packed_by_default(matrices[name], linears[name], scheme):
                formats[name] = None
    return formats


def report_nothing_packed(format: Rule, has_linears: bool, stacklevel: int) -> None:
    """A rule that chooses nothing is a mistake. A model may be too small to gain, though."""
    if isinstance(format, Mapping) or callable(format) or not has_linears:
        raise GizquantError("no weight was chosen, so nothing would be packed; check the rule")
    warnings.warn(
        "nothing was packed: each weight is a router, or is so small that padding would make it "
        "grow; to pack one all the same, name it in a dict of formats",
        DenseWarning,
        stacklevel=stacklevel + 1,
    )


def quantize(
    params: Any,
    format: Rule = "q4",
    linears: Mapping[str, Linear] | None = None,
    *,
    progress: bool = False,
) -> Any:
    """Pack the weights of a pytree or a module.

    Args:
        params: The pytree. Its leaves are named by their paths, as in `layers.0.weight`.
        format: One format, for the `linears` except routers and weights that padding would make
            grow. Or a dict by name, or a rule `(name, leaf) -> format or None`: these may choose
            any floating-point matrix.
        linears: How each weight is multiplied, from `find_linears` or `calibrate`. A weight that is
            not among them is taken as `[..., outputs, inputs]`, which also suits embeddings.
        progress: Whether to show a progress bar on stderr. With hessians, this can take minutes.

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
    packed = packed_by_name(leaves, format, linears, progress)
    return structure.unflatten((leaves | packed).values())


def packed_by_name(
    leaves: Mapping[str, Any],
    format: Rule,
    linears: Mapping[str, Linear] | None,
    progress: bool = False,
) -> dict[str, Quantized]:
    """The weights that `quantize` chooses among a tree's leaves, as it packs them."""
    matrices = {name: leaf for name, leaf in leaves.items() if _trees.is_matrix(leaf)}
    formats = formats_by_name(format, matrices, linears)
    linears = linears or {}
    if unknown := sorted({*formats, *linears} - set(matrices)):
        raise GizquantError(f"{unknown[0]!r} is no dense floating-point matrix of `params`")
    chosen = {name: choice for name, choice in formats.items() if choice is not None}
    if not chosen:
        report_nothing_packed(format, bool(linears), stacklevel=3)
    packed = {}
    for name, choice in tqdm(chosen.items(), "packing", disable=not progress):
        inputs_last = Linear.inputs_last(matrices[name])
        with error_context(repr(name)):
            packed[name] = linears.get(name, inputs_last).encode(matrices[name], choice)
    return packed


def dequantize(tree: Any, *, dtype: DTypeLike | None = None) -> Any:
    """Decode every packed weight of a pytree or a module. This is the inverse of `quantize`.

    Args:
        tree: The pytree. Its other leaves stay as they are.
        dtype: A float type. By default, each weight has the one that it was encoded from.

    Returns:
        The same tree, with an array for each `Quantized`.

    Raises:
        GizquantError: As `decode` does.

    Example:
        >>> packed = {"w": gq.encode(jnp.ones((16, 128))), "bias": jnp.ones(16)}
        >>> gq.dequantize(packed)["w"].shape
        (16, 128)
    """

    def decoded(path: Sequence[object], leaf: Any) -> Any:
        with error_context(repr(_trees.name_of(path))):
            return ops.decode(leaf, dtype) if _trees.is_packed(leaf) else leaf

    return jax.tree.map_with_path(decoded, tree, is_leaf=_trees.is_packed)
