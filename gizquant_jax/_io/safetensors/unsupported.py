"""Refusing quantized checkpoints that no importer reads. Their raw codes would pass for weights."""

import collections
import re
from collections.abc import Iterator, Mapping

import jax.numpy as jnp

from gizquant_jax._io.checkpoint import ANNOUNCEMENT, Entry, Spec
from gizquant_jax._io.compressed_tensors import reader as compressed_tensors
from gizquant_jax._io.safetensors.methods import modelopt
from gizquant_jax._io.safetensors.methods.settings import Settings, disagreement
from gizquant_jax.errors import GizquantError

_OURS = ANNOUNCEMENT["quant_method"]
IMPORTED_METHODS = (
    *("gptq", "awq", "auto-round", "compressed-tensors", "fp8", "mxfp4", "modelopt"),
    *("bitsandbytes", "MLX", "exl3"),
)
"""The values of a config's `quant_method` that are understood."""

_TELLTALES = {
    "weight_packed": "compressed-tensors",
    "weight_scale_inv": "block FP8",
    "weight_scale_2": "ModelOpt's NVFP4",
    "SCB": "bitsandbytes",
    "quant_map": "bitsandbytes",
    "bitsandbytes__nf4": "bitsandbytes",
    "bitsandbytes__fp4": "bitsandbytes",
    "trellis": "EXL3",
}
"""Last parts of names that only one method's checkpoints have."""

_CODE_NAMES = {
    "weight": "scaled FP8 or integers, as from compressed-tensors or ModelOpt",
    "kernel": "scaled FP8 or integers",
    "blocks": "MXFP4",
    "q_weight": "EXL2",
    "W_q": "HQQ",
    "_data": "quanto",
    "_weight_qdata": "torchao",
    "codes": "AQLM, or gizquant without its description",
}
"""Last parts of names under which codes lie beside their scales."""

_SCALE_NAMES = re.compile(
    r"(.*_)?weight_(scales?|scale_2|global_scale|zero_point|g_idx|shape)|.*_scale_inv"
    r"|qzeros|g_idx|pre_quant_scale|scale_weight|(nested_)?absmax"
)
"""Last parts of names that mean something only together with a weight's codes."""

_UNREADABLE = ("EXL2", "HQQ", "quanto", "torchao", _CODE_NAMES["codes"])
_USE_FLOATS = "use the float checkpoint that it was made from"


def refuse_method(settings: Settings) -> None:
    if settings.method not in (None, _OURS, *IMPORTED_METHODS):
        raise GizquantError(
            f"its config says that it is already quantized with {settings.method}, which cannot "
            f"be read yet; {_USE_FLOATS}"
        )


def refuse_leftovers(settings: Settings, entries: Mapping[str, Entry]) -> None:
    """Raise if the importers have left codes or scales, or found none of what was announced."""
    announced = None if settings.method == _OURS else settings.method
    has_packed = any(entry.packed for entry in entries.values())
    layers: dict[str, dict[str, Spec]] = collections.defaultdict(dict)
    for name, entry in entries.items():
        if not entry.packed:
            layer, _, part = name.rpartition(".")
            layers[layer][part] = entry.spec
    for layer, parts in layers.items():
        prefix = f"{layer}." if layer else ""
        for part, method in _evidence(parts):
            raise GizquantError(
                f"{prefix + part!r} shows that it is already quantized with {method}, "
                f"{_why_unread(method, announced)}"
            )
        for part, spec in parts.items():
            if announced and part == "weight" and _could_be_codes(spec):
                raise disagreement(f"{prefix + part!r} is {spec.dtype}, but has no scales")
            if (announced or has_packed) and _is_scale(part, parts):
                raise GizquantError(
                    f"{prefix + part!r} belongs to no quantized weight, and its layer may be "
                    f"wrong without it; {_USE_FLOATS}"
                )
    if announced and not has_packed and not _quantizes_no_weights(settings):
        raise disagreement(
            f"its config says that it is already quantized with {announced}, but no tensor is"
        )


def _why_unread(method: str, announced: str | None) -> str:
    if method in _UNREADABLE:
        return f"which cannot be read yet; {_USE_FLOATS}"
    if announced:
        return f"but not as the config's {announced} has it; mend the config, or {_USE_FLOATS}"
    return f"but no config says how; name the folder that has its config.json, or {_USE_FLOATS}"


def _quantizes_no_weights(settings: Settings) -> bool:
    if settings.method == "compressed-tensors":
        return not compressed_tensors.weight_groups(settings)
    return settings.method == "modelopt" and modelopt.quantizes_only_the_cache(settings)


def _is_scale(part: str, parts: Mapping[str, Spec]) -> bool:
    # Models have vectors of these names too. So has AWQ, to divide some activations by.
    is_beside_weight = part in ("scale", "biases") and "weight" in parts
    is_matrix_of_scales = (part.endswith("scales") or is_beside_weight) and parts[part].ndim > 1
    return is_matrix_of_scales or bool(_SCALE_NAMES.fullmatch(part))


def _evidence(parts: Mapping[str, Spec]) -> Iterator[tuple[str, str]]:
    """The tensors of one layer that point to a method, each with that method, surest first."""
    yield from ((part, method) for part, method in _TELLTALES.items() if part in parts)
    has_scales = any("scale" in part for part in parts)
    for part in parts:
        if method := _method_of_codes(part, parts, has_scales):
            yield part, method


def _could_be_codes(spec: Spec) -> bool:
    """Whether it is a matrix of integers or narrow floats. 64-bit integers are indices."""
    if jnp.issubdtype(spec.dtype, jnp.integer):
        return spec.ndim > 1 and spec.dtype.itemsize < 8
    return spec.ndim > 1 and spec.dtype.name.startswith("float8")


def _method_of_codes(part: str, parts: Mapping[str, Spec], has_scales: bool) -> str | None:
    """The method whose codes one tensor of a layer holds, if any."""
    codes = parts[part]
    if not _could_be_codes(codes):
        return None
    if part == "qweight":  # AWQ packs along the outputs, so it has fewer columns than its scales.
        is_awq = "scales" in parts and parts["scales"].shape[-1:] > codes.shape[-1:]
        return "AWQ" if is_awq else "GPTQ"
    if not has_scales:
        return None
    if part == "weight" and codes.dtype == jnp.uint32 and "scales" in parts:
        return "MLX"
    if part.endswith("_blocks") and part.removesuffix("blocks") + "scales" in parts:
        return "MXFP4"
    if any(f"{part}_{suffix}" in parts for suffix in ("scale", "scales", "scale_inv")):
        return _CODE_NAMES["weight"]
    return _CODE_NAMES.get(part)
