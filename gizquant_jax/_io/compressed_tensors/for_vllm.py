"""The choices that make a compressed-tensors output one that vLLM's kernels take."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import jax.numpy as jnp

from gizquant_jax import _trees
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.registry import spell, with_options
from gizquant_jax._formats.scaled import NVFP4
from gizquant_jax._io.checkpoint import Checkpoint, Entry, Spec
from gizquant_jax._io.compressed_tensors.tensors import FP8, INTEGERS, Settings, settings_of
from gizquant_jax._ops import api as ops
from gizquant_jax.errors import GizquantError

VLLM_GROUP_SIZES = (128, 64, 32)
"""What its kernels for integers take, besides a scale for each row."""
_CALIBRATION_HEADROOM = 4
"""Calibration moves weights, perhaps beyond their peak. Block scales have range to spare."""
_FUSED_BY_VLLM = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up_proj"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "fused_qkv_a_proj"),
}
_EXPERT = re.compile(r"(.*\.experts)\.(?:\d+\.)?(gate_proj|up_proj|down_proj|w[123])\.weight")
_USUAL_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def fused_groups(names: Iterable[str]) -> list[list[str]]:
    """The names, with the weights that vLLM joins into one matrix in one list."""
    groups = defaultdict(list)
    for name in names:
        parent, _, layer = name.removesuffix(".weight").rpartition(".")
        is_fused = name.endswith(".weight") and layer in _FUSED_BY_VLLM
        groups[(parent, _FUSED_BY_VLLM[layer]) if is_fused else name].append(name)
    return list(groups.values())


def model_dtype(checkpoint: Checkpoint) -> str:
    """Loaders cast scales to this."""
    config = checkpoint.config
    return str(config.get("dtype") or config.get("torch_dtype") or "float32")


def target_names(name: str) -> list[str]:
    """The names under which loaders look for a weight's layer in the config.

    Older releases of vLLM look for every expert's `gate_proj`, though Mixtral's tensors say `w1`.
    """
    layer = name.removesuffix(".weight")
    parent, _, projection = layer.rpartition(".")
    if _EXPERT.fullmatch(name) and projection in _USUAL_PROJECTIONS:
        return [layer, f"{parent}.{_USUAL_PROJECTIONS[projection]}"]
    return [layer]


def check_experts(entries: Mapping[str, Entry]) -> None:
    """Refuse the experts that vLLM would. One kernel runs all projections of a layer's experts."""

    def settings(name: str) -> Settings | None:
        return settings_of(entries[name].packed_spec.scheme) if entries[name].packed else None

    def described(name: str) -> str:
        return spell(entries[name].packed_spec.scheme) if entries[name].packed else "dense"

    first_of_layer: dict[str, str] = {}
    for match in filter(None, map(_EXPERT.fullmatch, entries)):
        name = match[0]
        first, own = first_of_layer.setdefault(match[1], name), settings(name)
        if own and own.format == FP8:
            raise GizquantError(
                f"vLLM runs experts in fp8, such as {name!r}, only with quantized activations; "
                "give them another format, as with --rule '*.experts.*=int8'"
            )
        if own != settings(first):
            raise GizquantError(
                f"vLLM needs one format for a layer's experts, but {first!r} would be "
                f"{described(first)} and {name!r} {described(name)}; give them all one, with a "
                "block_size that divides the inputs of each"
            )


def _default_group_size(entries: Mapping[str, Entry]) -> int:
    """The largest size that suits all projections of any experts, as they need one format."""
    experts = filter(_EXPERT.fullmatch, entries)
    common = math.gcd(*(size for name in experts for size in entries[name].spec.shape[-2:]))
    return next((size for size in VLLM_GROUP_SIZES if common % size == 0), VLLM_GROUP_SIZES[0])


def default_options(checkpoint: Checkpoint) -> dict[str, str]:
    """By a format's name, the options that it has unless the user gives others."""
    # A float32 model is served in 16 bits, and both such types hold usual bfloat16 scales exactly.
    is_float16 = model_dtype(checkpoint) == "float16"
    scales = f"scale_dtype={'float16' if is_float16 else 'bfloat16'}"
    integers = f"block_size={_default_group_size(checkpoint.entries)}:{scales}"
    return {
        **dict.fromkeys(("int4", "uint4", "int8", "uint8"), integers),
        "fp8": f"block_size=none:{scales}",
    }


def fallback(scheme: Format, inputs: int) -> Format | None:
    """The format, with smaller blocks if only those divide the inputs."""
    settings = settings_of(scheme)
    if settings is None or settings.group_size is None or inputs % settings.group_size == 0:
        return scheme
    if settings.format == INTEGERS:
        for size in VLLM_GROUP_SIZES:
            if size < settings.group_size and inputs % size == 0:
                return with_options(scheme, {"block_size": size})
    return None


def shared_peaks(
    checkpoint: Checkpoint, specs: Mapping[str, Spec], calibrated: bool
) -> dict[str, float]:
    """For the nvfp4 weights that vLLM fuses, the `peak` that gives them one tensor scale."""
    in_nvfp4 = [
        name for name, spec in specs.items() if _trees.is_packed(spec) and spec.scheme == NVFP4
    ]

    def peak_of(name: str) -> float:
        entry = checkpoint.entries[name]
        weight = ops.decode(entry.read(), jnp.float32) if entry.packed else entry.read()
        magnitudes = jnp.abs(jnp.asarray(weight, jnp.float32))
        # Encoding refuses what is not finite, and names the right tensor.
        return float(magnitudes.max(initial=0, where=jnp.isfinite(magnitudes)))

    peaks: dict[str, float] = {}
    for group in fused_groups(in_nvfp4):
        if len(group) > 1:
            headroom = _CALIBRATION_HEADROOM if calibrated else 1
            peaks |= dict.fromkeys(group, headroom * max(map(peak_of, group)))
    return peaks
