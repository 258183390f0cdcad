"""Which tensor of a checkpoint plays which part in a decoder. A part is named as in GGUF."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gizquant_jax._io import manifest
from gizquant_jax._io.checkpoint import Checkpoint, Entry
from gizquant_jax._io.safetensors.methods.layers import is_for_activations
from gizquant_jax.errors import GizquantError
from gizquant_jax.models import _gguf_config, _hf_config
from gizquant_jax.models._architectures import GPT2, MIXTRAL
from gizquant_jax.models._config import Config, TransformersConfig
from gizquant_jax.models._settings import Settings, gguf_values

EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"

_BASE_MODEL = re.compile(r"^(transformer|model)\.")
_BUFFER = re.compile(r"(.*\.)?(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")
"""Constants that some checkpoints carry, and that transformers too computes for itself."""
_GPT2_MODULES = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    "blk": "transformer.h",
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_LLAMA_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
    **{f"ffn_{each}_exps": f"mlp.experts.{each}_proj" for each in ("gate", "up", "down")},
}
_MIXTRAL_MODULES = _LLAMA_MODULES | {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps": "block_sparse_moe.experts.w1",
    "ffn_down_exps": "block_sparse_moe.experts.w2",
    "ffn_up_exps": "block_sparse_moe.experts.w3",
}

Shape = tuple[int, ...]
AnyConfig = TypeVar("AnyConfig", bound=Config | TransformersConfig, covariant=True)


@dataclasses.dataclass(frozen=True)
class Roles(Generic[AnyConfig]):
    config: AnyConfig
    names: dict[str, str]
    """The checkpoint's tensor for each part."""
    vocabulary: int
    copies_of_embeddings: tuple[str, ...] = ()
    """The entry of a tied head that is stored too, with the very same values."""
    activation_scales: tuple[str, ...] = ()
    """The tensors that say how to quantize activations or the KV cache, which we keep as floats."""
    idle_parts: frozenset[str] = frozenset()
    """Those that text does not pass through, such as an encoder of images."""
    ignored: tuple[str, ...] = ()
    """The tensors that transformers, too, leaves in the file, such as a layer for drafting."""

    def of_block(self, layer: int | None) -> dict[str, str]:
        """The names of one block's parts, or of those outside all blocks."""
        if layer is None:
            return {part: name for part, name in self.names.items() if not part.startswith("blk.")}
        prefix = f"blk.{layer}."
        parts = (part for part in self.names if part.startswith(prefix))
        return {part.removeprefix(prefix): self.names[part] for part in parts}


def roles_of(checkpoint: Checkpoint) -> Roles[Config]:
    """The decoder that a checkpoint holds, once every tensor is seen to fit.

    Any experts must be stacked.
    """
    entry_names = {name: name for name in checkpoint.entries} | checkpoint.ties
    # A GGUF file that describes a model rules over any config.json beside it.
    described_by_gguf = manifest.gguf_architecture(checkpoint) is not None
    if described_by_gguf:
        divisors_name = entry_names.pop(_gguf_config.ROPE_DIVISORS, None)
        divisors = np.asarray(checkpoint.entries[divisors_name].read()) if divisors_name else None
        config = _gguf_config.read(gguf_values(checkpoint), entry_names, divisors)
    else:
        config = _hf_config.read(checkpoint.config)
        if checkpoint.metadata.get("format") == "mlx":  # mlx-lm reads a key of its own.
            Settings(checkpoint.config).require("rope_traditional", False)
    if config.layers > len(entry_names):
        raise GizquantError(
            f"its {len(entry_names)} tensors are too few for {config.layers} layers; "
            "download it again"
        )
    activation_scales = tuple(filter(is_for_activations, entry_names))
    for name in activation_scales:
        del entry_names[name]
    names = entry_names if described_by_gguf else _hf_parts(config, entry_names)
    copies_of_embeddings: tuple[str, ...] = ()
    if config.tied and HEAD in names:
        # As in transformers, either tensor stands in for the other, and two that differ both stay.
        embeddings = names.setdefault(EMBEDDINGS, names[HEAD])
        if are_equal(checkpoint.entries[embeddings], checkpoint.entries[names[HEAD]]):
            copies_of_embeddings = (names.pop(HEAD),)
        else:
            config = dataclasses.replace(config, tied=False)
    specs = {part: checkpoint.entries[name].spec for part, name in names.items()}
    has_embeddings = EMBEDDINGS in specs and specs[EMBEDDINGS].ndim
    vocabulary = specs[EMBEDDINGS].shape[0] if has_embeddings else 0
    shapes = _shapes(config, vocabulary)
    for part in specs.keys() - shapes.keys():
        if _is_idle_bias(checkpoint, names, part):
            del specs[part], names[part]
    _check(config, shapes, specs, names)
    return Roles(config, names, vocabulary, copies_of_embeddings, activation_scales)


def _is_idle_bias(checkpoint: Checkpoint, names: Mapping[str, str], part: str) -> bool:
    """AutoGPTQ gives a bias of zeros to the layers that had none."""
    is_bias = part.endswith(".bias") and not checkpoint.entries[names[part]].packed
    has_weight = part.removesuffix("bias") + "weight" in names
    return is_bias and has_weight and not checkpoint.entries[names[part]].read().any()


def hf_name(config: Config, part: str) -> str:
    """What transformers calls a part."""
    modules = {GPT2: _GPT2_MODULES, MIXTRAL: _MIXTRAL_MODULES}.get(config.family, _LLAMA_MODULES)
    return ".".join(modules.get(word, word) for word in part.split("."))


def _hf_parts(config: Config, entry_names: Mapping[str, str]) -> dict[str, str]:
    """The entry for each part, among tensors that are named as in transformers."""
    modules = (name.rpartition(".")[0] for name in (*_shapes(config, 0), HEAD))
    module_of = {_BASE_MODEL.sub("", hf_name(config, module)): module for module in modules}
    names: dict[str, str] = {}
    for name, entry_name in entry_names.items():
        if _BUFFER.fullmatch(name):
            continue
        module, _, kind = _BASE_MODEL.sub("", name).rpartition(".")
        if config.family is MIXTRAL:  # Newer checkpoints name its parts as Qwen's are named.
            module = module.replace(".mlp.", ".block_sparse_moe.")
            module = module.replace("gate_proj", "w1").replace("down_proj", "w2")
            module = module.replace("up_proj", "w3")
        if module not in module_of:
            raise GizquantError(
                f"{name!r} has no place in transformers' {config.architecture} decoder of "
                f"{config.layers} layers; take the weights that go with this config.json"
            )
        part = f"{module_of[module]}.{kind}"
        if names.setdefault(part, entry_name) != entry_name:
            raise GizquantError(f"{name!r} and {names[part]!r} are both {part}; remove one")
    return names


def are_equal(first: Entry, second: Entry) -> bool:
    if first is second:
        return True
    structures = {jax.tree.structure(entry.spec) for entry in (first, second)}
    if len(structures) > 1:
        return False
    leaves = (jax.tree.leaves(entry.read()) for entry in (first, second))
    return all(map(np.array_equal, *leaves))


def is_stack(part: str) -> bool:
    """Whether a part is `[experts, outputs, inputs]`."""
    return part.endswith("_exps.weight")


def _block_shapes(config: Config) -> dict[str, Shape]:
    width, hidden = config.width, config.hidden
    queries = config.heads * config.head_size
    keys = config.kv_heads * config.head_size
    outputs_and_inputs = {
        "attn_qkv": (queries + 2 * keys, width),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "ffn_gate": (hidden, width),
        "ffn_up": (hidden, width),
        "ffn_down": (width, hidden),
        "ffn_gate_inp": (config.experts, width),
    }
    shapes = _norm_shapes(config, "attn_norm", width) | _norm_shapes(config, "ffn_norm", width)
    if config.family.qk_norm:
        shapes |= _norm_shapes(config, "attn_q_norm", config.head_size)
        shapes |= _norm_shapes(config, "attn_k_norm", config.head_size)
    for matrix in config.family.matrices:
        stack = (config.experts,) if is_stack(f"{matrix}.weight") else ()
        outputs, inputs = outputs_and_inputs[matrix.removesuffix("_exps")]
        sides = (inputs, outputs) if config.inputs_first else (outputs, inputs)
        shapes[f"{matrix}.weight"] = stack + sides
        if matrix in config.biases:
            shapes[f"{matrix}.bias"] = (outputs,)
    return shapes


def _norm_shapes(config: Config, name: str, size: int) -> dict[str, Shape]:
    kinds = ("weight",) if config.family.rms_norm else ("weight", "bias")
    return {f"{name}.{kind}": (size,) for kind in kinds}


def _shapes(config: Config, vocabulary: int) -> dict[str, Shape]:
    """The shape of every part that the config calls for."""
    shapes: dict[str, Shape] = {EMBEDDINGS: (vocabulary, config.width)}
    shapes |= _norm_shapes(config, "output_norm", config.width)
    if not config.family.rope:
        shapes["position_embd.weight"] = (config.context, config.width)
    if not config.tied:
        shapes[HEAD] = (vocabulary, config.width)
    for part, shape in _block_shapes(config).items():
        shapes |= {f"blk.{layer}.{part}": shape for layer in range(config.layers)}
    return shapes


def _check(
    config: Config, shapes: Mapping[str, Shape], specs: Mapping[str, Any], names: Mapping[str, str]
) -> None:
    def remedy(part: str) -> str:
        if part.endswith(".bias") and config.family.rms_norm:
            return "make attention_bias and mlp_bias in the config agree with the tensors"
        return "take the weights that go with this config"

    for part, spec in specs.items():
        name = names[part]
        if part not in shapes:
            raise GizquantError(
                f"{name!r} has no place in this {config.architecture} decoder; {remedy(part)}"
            )
        if spec.shape != shapes[part]:
            raise GizquantError(
                f"{name!r} is {list(spec.shape)}, where the config says {list(shapes[part])}; "
                f"{remedy(part)}"
            )
        if not jnp.issubdtype(spec.dtype, jnp.floating):
            raise GizquantError(f"{name!r} is {spec.dtype}; take the model's float weights")
    for part in shapes:
        if part not in specs:
            raise GizquantError(f"it lacks the tensor for {part}; {remedy(part)}")
