"""One record for each family of decoders. All other code asks the record, never the name."""

import dataclasses

from gizquant_jax.models import _decoder
from gizquant_jax.models._config import Architecture, Sublayer

GPT2 = Architecture(
    name="gpt2",
    sublayers=(
        Sublayer(("attn_qkv.weight",), ("attn_output.weight",), _decoder.self_attention),
        Sublayer(("ffn_up.weight",), ("ffn_down.weight",), _decoder.feed_forward),
    ),
    hf_modules=r"wte|wpe|ln_f|lm_head|h\.\d+\.(ln_[12]|(attn|mlp)\.c_\w+)",
    rms_norm=False,
    rope=False,
    fused_qkv=True,
    gated=False,
    hf_inputs_first=True,
    gguf_biases=("attn_qkv", "attn_output", "ffn_up", "ffn_down"),
)

LLAMA = Architecture(
    name="llama",
    sublayers=(
        Sublayer(
            ("attn_q.weight", "attn_k.weight", "attn_v.weight"),
            ("attn_output.weight",),
            _decoder.self_attention,
        ),
        Sublayer(("ffn_gate.weight", "ffn_up.weight"), ("ffn_down.weight",), _decoder.feed_forward),
    ),
    hf_modules=(
        r"embed_tokens|norm|lm_head|layers\.\d+\."
        r"((input|post_attention)_layernorm|self_attn\.([qkvo]_proj|[qk]_norm)|mlp\.\w+_proj)"
    ),
    gguf_biases=("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"),
    gguf_rope_pairs=True,
    gguf_rope_divisors=True,
    gguf_free_head_size=True,
)

QWEN2 = Architecture(
    "qwen2", LLAMA.sublayers, LLAMA.hf_modules, gguf_biases=("attn_q", "attn_k", "attn_v")
)

QWEN3 = dataclasses.replace(
    QWEN2, name="qwen3", qk_norm=True, gguf_biases=(), gguf_free_head_size=True
)

_WITH_EXPERTS = (
    LLAMA.sublayers[0],
    Sublayer(
        ("ffn_gate_inp.weight", "ffn_gate_exps.weight", "ffn_up_exps.weight"),
        ("ffn_down_exps.weight",),
        _decoder.mixture_of_experts,
    ),
)

MIXTRAL = dataclasses.replace(LLAMA, sublayers=_WITH_EXPERTS, gguf_biases=LLAMA.gguf_biases[:4])
"""In GGUF it is a llama that has experts."""

QWEN3_MOE = dataclasses.replace(QWEN3, name="qwen3moe", sublayers=_WITH_EXPERTS)

ARCHITECTURES = {family.name: family for family in (GPT2, LLAMA, QWEN2, QWEN3, QWEN3_MOE)}
