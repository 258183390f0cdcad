"""Refusing quantized checkpoints that no importer reads. Their raw codes would pass for weights."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp

from gizquant_jax._io.checkpoint import ANNOUNCEMENT, Entry, Spec
from gizquant_jax.errors import GizquantError

IMPORTED_METHODS = (ANNOUNCEMENT["quant_method"],)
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

_REMEDY = "which cannot be read yet; use the float checkpoint that it was made from"


def refuse_quantized(config: Mapping[str, Any], entries: Mapping[str, Entry]) -> None:
    """Raise if the config, or the tensors that the importers have left, tell of quantization."""
    if method := _configured_method(config):
        raise GizquantError(
            f"its config.json says that it is already quantized with {method}, {_REMEDY}"
        )
    layers: dict[str, dict[str, Spec]] = collections.defaultdict(dict)
    for name, entry in entries.items():
        if not entry.packed:
            layer, _, part = name.rpartition(".")
            layers[layer][part] = entry.spec
    for layer, parts in layers.items():
        for part, method in _evidence(parts):
            name = f"{layer}.{part}".removeprefix(".")
            raise GizquantError(
                f"{name!r} shows that it is already quantized with {method}, {_REMEDY}"
            )


def _evidence(parts: Mapping[str, Spec]) -> Iterator[tuple[str, str]]:
    """The tensors of one layer that point to a method, each with that method, surest first."""
    yield from ((part, method) for part, method in _TELLTALES.items() if part in parts)
    has_scales = any("scale" in part for part in parts)
    for part in parts:
        if method := _method_of_codes(part, parts, has_scales):
            yield part, method


def _configured_method(config: Mapping[str, Any]) -> str | None:
    if isinstance(config.get("quantization"), dict) and "bits" in config["quantization"]:
        return "MLX"
    sections = [config, *(value for value in config.values() if isinstance(value, dict))]
    for section in sections:  # A multimodal model has a section for each of its parts.
        settings = section.get("quantization_config") or section.get("compression_config")
        if not settings:
            continue
        if not isinstance(settings, dict):
            return repr(settings)
        if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
            return "bitsandbytes"
        method = settings.get("quant_method") or "the unnamed method of its quantization_config"
        if method not in IMPORTED_METHODS:
            return str(method)
    return None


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
