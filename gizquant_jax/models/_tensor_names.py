"""Which tensor of a checkpoint plays which part in a decoder. A part is named as in GGUF."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from gizquant_jax._io.checkpoint import Checkpoint
from gizquant_jax.errors import GizquantError
from gizquant_jax.models import _hf_config as configs
from gizquant_jax.models._config import Config

_PARTS = {
    **{"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm", "lm_head": "output"},
    **{"ln_1": "attn_norm", "attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output"},
    **{"ln_2": "ffn_norm", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"},
    **{"embed_tokens": "token_embd", "norm": "output_norm", "self_attn.o_proj": "attn_output"},
    **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"},
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("up", "gate", "down")},
}
_NAME = re.compile(r"(?:transformer\.|model\.)?(?:(?:h|layers|blk)\.(\d+)\.)?(.+)\.(weight|bias)")
_BUFFER = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")
"""Constants that some checkpoints carry, and that the decoder computes for itself."""
ROPE_DIVISORS = "rope_freqs.weight"


def _shapes(config: Config, vocabulary: int) -> dict[str, tuple[int, ...]]:
    """The shape of every weight, with matrices as `[outputs, inputs]`."""
    width, hidden, gpt2 = config.width, config.hidden, config.architecture == "gpt2"
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    block: dict[str, tuple[int, ...]] = {"attn_norm": (width,), "attn_output": (width, queries)}
    block |= {"ffn_norm": (width,), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    if gpt2:
        block["attn_qkv"] = (3 * width, width)
    else:
        block |= {"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
        block["ffn_gate"] = (hidden, width)
    if config.architecture == "qwen3":
        block |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (config.head_size,))
    shapes = {"token_embd": (vocabulary, width), "output_norm": (width,)}
    shapes |= {"position_embd": (config.context, width)} if gpt2 else {}
    shapes |= {} if config.tied else {"output": (vocabulary, width)}
    return shapes | {f"blk.{n}.{k}": v for n in range(config.layers) for k, v in block.items()}


@dataclasses.dataclass(frozen=True)
class Roles:
    config: Config
    names: dict[str, str]
    """The checkpoint's tensor for each part."""
    vocabulary: int

    def of_block(self, layer: int | None) -> dict[str, str]:
        """The names of one block's parts, or of those outside all blocks."""
        if layer is None:
            return {k: name for k, name in self.names.items() if not k.startswith("blk.")}
        prefix = f"blk.{layer}."
        return {k.removeprefix(prefix): v for k, v in self.names.items() if k.startswith(prefix)}

    def params(self, tensor: Callable[[str], Any]) -> dict[str, Any]:
        """The decoder's parameters, from a function that reads a tensor."""

        def read(layer: int | None) -> dict[str, Any]:
            return {part: tensor(name) for part, name in self.of_block(layer).items()}

        return {**read(None), "blk": [read(layer) for layer in range(self.config.layers)]}


def roles_of(checkpoint: Checkpoint) -> Roles:
    """The decoder that a checkpoint holds, once every tensor is seen to fit."""
    tensors = {**{name: name for name in checkpoint.entries}, **checkpoint.ties}
    if "general.architecture" in checkpoint.gguf_keys and not checkpoint.config:
        keys = {key: value for key, (_, value) in checkpoint.gguf_keys.items()}
        config = configs.from_gguf(keys, tied="output.weight" not in tensors)
        if tensors.pop(ROPE_DIVISORS, None):
            divisors = tuple(checkpoint.entries[ROPE_DIVISORS].read().tolist())
            config = dataclasses.replace(config, rope_divisors=divisors)
    else:
        config = configs.from_json(checkpoint.config)
    if config.layers > len(tensors):
        raise GizquantError(f"its {len(tensors)} tensors are too few for {config.layers} layers")
    names = {_part(name): tensor for name, tensor in tensors.items() if not _BUFFER.fullmatch(name)}
    if config.tied:
        names.pop("output.weight", None)
    specs = {part: checkpoint.entries[name].spec for part, name in names.items()}
    vocabulary = next(iter(getattr(specs.get("token_embd.weight"), "shape", ())), 0)
    _check(config, _shapes(config, vocabulary), specs, names)
    return Roles(config, names, vocabulary)


def _part(name: str) -> str:
    if not (match := _NAME.fullmatch(name)):
        return name
    layer, module, kind = match.groups()
    return f"{f'blk.{layer}.' if layer else ''}{_PARTS.get(module, module)}.{kind}"


def _check(
    config: Config,
    shapes: Mapping[str, tuple[int, ...]],
    specs: Mapping[str, Any],
    names: Mapping[str, str],
) -> None:
    if missing := [part for part in shapes if f"{part}.weight" not in specs]:
        raise GizquantError(f"it lacks the tensor for {missing[0]}, so it is no whole decoder")
    for role, spec in specs.items():
        part, _, kind = role.rpartition(".")
        biased = part.startswith("blk.") or part == "output_norm"
        if part not in shapes or kind not in (("weight", "bias") if biased else ("weight",)):
            raise GizquantError(f"{names[role]!r} has no place in a {config.architecture} decoder")
        wanted = shapes[part][:1] if kind == "bias" else shapes[part]
        wanted = wanted[::-1] if config.inputs_first and part.startswith("blk.") else wanted
        if spec.shape != wanted:
            raise GizquantError(
                f"{names[role]!r} is {list(spec.shape)}, where the config says {list(wanted)}"
            )
