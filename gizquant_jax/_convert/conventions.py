"""What the makers and the readers of checkpoints take for granted about their tensors."""

import fnmatch
import re

from gizquant_jax import _trees
from gizquant_jax._io import experts, manifest, nvfp4_scales
from gizquant_jax._io.checkpoint import Checkpoint
from gizquant_jax.errors import GizquantError

_CONV1D_WEIGHT = re.compile(r"(c_attn|q_attn|c_proj|c_fc)\.weight$")
# What `llama-quantize` never touches. llama.cpp reads several of these as raw floats, whatever
# their type says.
_KEPT_BY_LLAMA_CPP = (
    *("*_norm.weight", "*ffn_gate_inp.weight", "*ffn_gate_tid2eid.weight"),
    *("position_embd.weight", "token_types.weight", "*attn_rel_b.weight"),
    # Gemma 3n and MiniMax.
    *("*altup*", "*laurel*", "*per_layer_model_proj*", "*indexer.[kq]_proj.weight"),
    # Mamba, LFM2 and RWKV.
    *("*ssm_conv1d*", "*shortconv.conv.weight", "*time_mix_first.weight"),
    *("*time_mix_[wva][012].weight", "*time_mix_g[12].weight", "*time_mix_decay_w[12].weight"),
    "*time_mix_lerp_fused.weight",
    # Encoders of images and sound.
    *("*.position_embd*", "*.rel_pos*", "*.patch_embd*", "*.patch_merger*"),
    *("*sam.pos_embd*", "*sam.neck.*", "*sam.net_*", "*a.rvq.codebook*", "*mm.a.code_embd*"),
)
_KEPT_NAME = re.compile("|".join(map(fnmatch.translate, _KEPT_BY_LLAMA_CPP)))


def check_nvfp4_for_llama_cpp(checkpoint: Checkpoint, name: str) -> None:
    """Refuse to encode a tensor whose scale llama.cpp might leave out."""
    from gizquant_jax._io.gguf import files as gguf

    architecture = manifest.gguf_architecture(checkpoint)
    is_unscaled = architecture and not gguf.applies_tensor_scale(architecture, name)
    if is_unscaled or name == nvfp4_scales.UNSCALED:
        raise GizquantError(
            "llama.cpp is known to apply nvfp4's tensor scale only in the linear layers of "
            f"{' and '.join(gguf.APPLY_TENSOR_SCALES)}; give it another format, such as k4"
        )


def kept_by_llama_cpp(checkpoint: Checkpoint) -> set[str]:
    """The tensors that must stay as they are, if this is a model for llama.cpp."""
    if manifest.gguf_architecture(checkpoint) is None:
        return set()
    return {
        name
        for name in checkpoint.entries
        if _KEPT_NAME.match(name) or ("." in name and not name.endswith("weight"))
    }


def _has_conv1d_layers(checkpoint: Checkpoint) -> bool:
    """Whether this has GPT-2's `[inputs, outputs]` layers, whose names other models use too."""
    shapes = (
        entry.spec.shape
        for name, entry in checkpoint.entries.items()
        if name.endswith("c_attn.weight")
    )
    return any(len(shape) == 2 and shape[1] == 3 * shape[0] for shape in shapes)


def input_axes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    """The axes that each weight is summed over, where the checkpoint's conventions tell."""
    has_conv1d_layers = _has_conv1d_layers(checkpoint)
    stacks = set(experts.stacks_in(checkpoint))
    axes: dict[str, tuple[int, ...]] = {}
    for name, entry in checkpoint.entries.items():
        spec = entry.spec
        if _trees.is_packed(spec):
            axes[name] = spec.input_axes
        elif checkpoint.graph is not None and name in checkpoint.graph.input_axes:
            axes[name] = (checkpoint.graph.input_axes[name],)
        elif spec.ndim == 3 and (name in stacks or (checkpoint.gguf_keys and "_exps." in name)):
            axes[name] = (-1,)
        elif spec.ndim == 2:
            is_conv1d = has_conv1d_layers and _CONV1D_WEIGHT.search(name)
            is_flax = name.endswith(("kernel", "kernel.value"))
            axes[name] = (0,) if is_conv1d or is_flax else (1,)
    return axes
