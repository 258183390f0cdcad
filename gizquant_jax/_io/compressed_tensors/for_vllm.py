"""The choices that make a compressed-tensors output one that vLLM's kernels take."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import jax.numpy as jnp

from gizquant_jax import _trees
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.registry import with_options
from gizquant_jax._formats.scaled import NVFP4
from gizquant_jax._io.checkpoint import Checkpoint, Spec
from gizquant_jax._io.compressed_tensors.tensors import INTEGERS, settings_of
from gizquant_jax._ops import api as ops

VLLM_GROUP_SIZES = (128, 64, 32)
"""What its kernels for integers take, besides a scale for each row."""
_CALIBRATION_HEADROOM = 4
"""Calibration moves weights, perhaps beyond their peak. Block scales have range to spare."""
_FUSED_BY_VLLM = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up_proj"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "fused_qkv_a_proj"),
}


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


def default_options(checkpoint: Checkpoint) -> dict[str, str]:
    """By a format's name, the options that it has unless the user gives others."""
    # A float32 model is served in 16 bits, and both such types hold usual bfloat16 scales exactly.
    is_float16 = model_dtype(checkpoint) == "float16"
    scales = f"scale_dtype={'float16' if is_float16 else 'bfloat16'}"
    integers = f"block_size={VLLM_GROUP_SIZES[0]}:{scales}"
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
