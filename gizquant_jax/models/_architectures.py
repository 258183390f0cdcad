"""One record for each family of decoders. All other code asks the record, never the name."""

import dataclasses

from gizquant_jax.models._config import Architecture

_ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")

GPT2 = Architecture(
    name="gpt2",
    matrices=("attn_qkv", "attn_output", "ffn_up", "ffn_down"),
    rms_norm=False,
    rope=False,
    fused_qkv=True,
    gated=False,
    hf_inputs_first=True,
    gguf_biases=("attn_qkv", "attn_output", "ffn_up", "ffn_down"),
)

LLAMA = Architecture(
    name="llama",
    matrices=(*_ATTENTION, "ffn_gate", "ffn_up", "ffn_down"),
    gguf_biases=("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"),
    gguf_rope_pairs=True,
    gguf_rope_divisors=True,
    gguf_free_head_size=True,
)

QWEN2 = Architecture("qwen2", LLAMA.matrices, gguf_biases=("attn_q", "attn_k", "attn_v"))

QWEN3 = dataclasses.replace(
    QWEN2, name="qwen3", qk_norm=True, gguf_biases=(), gguf_free_head_size=True
)

_WITH_EXPERTS = (*_ATTENTION, "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")

MIXTRAL = dataclasses.replace(LLAMA, matrices=_WITH_EXPERTS, gguf_biases=_ATTENTION)
"""In GGUF it is a llama that has experts."""

QWEN3_MOE = dataclasses.replace(QWEN3, name="qwen3moe", matrices=_WITH_EXPERTS)

ARCHITECTURES = {family.name: family for family in (GPT2, LLAMA, QWEN2, QWEN3, QWEN3_MOE)}
