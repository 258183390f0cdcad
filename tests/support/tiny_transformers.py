"""Any causal model of transformers, shrunk and with random weights, and our way beside its own."""

import contextlib
import dataclasses
import inspect
import io
import warnings

import numpy as np
import torch
import transformers

import gizquant_jax as gq
from tests.support import tiny
from tests.support.helpers import distance

MODEL_TYPES = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LAYERS, WIDTH, WINDOW, CONTEXT = 3, 128, 6, 128
PROMPTS = ["Permission is hereby granted, free of charge, to", "the Software"]
_MOST_WEIGHTS = 30_000_000

# Each size, with the names that configs have for it.
_SIZES = {
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    WIDTH: "hidden_size n_embd d_model embedding_size word_embed_proj_dim emb_dim embedding_dim "
    "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner dff ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size lru_width "
    "intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size mamba_d_ssm "
    "moe_shared_expert_intermediate_size prefix_dense_intermediate_size",
    4: "num_attention_heads n_head n_heads decoder_attention_heads encoder_attention_heads "
    "num_heads attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads linear_num_heads swa_num_attention_heads index_n_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts linear_num_key_heads "
    "swa_num_key_value_heads num_experts_per_token",
    1: "n_group topk_group first_k_dense_replace num_dense_layers n_groups mamba_n_groups",
    32: "head_dim v_head_dim kv_channels linear_key_head_dim linear_value_head_dim "
    "linear_head_dim global_head_dim swa_head_dim index_head_dim mamba_d_head mamba_head_dim",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size "
    "mamba_chunk_size chunk_size",
    8: "mamba_n_heads mamba_num_heads",
    64: "kv_lora_rank q_lora_rank",
    WINDOW: "sliding_window sliding_window_size window_size attention_chunk_size "
    "attention_window_size local_attention",
    tiny.VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_SIZE_OF |= dict.fromkeys(("max_position_embeddings", "n_positions", "max_seq_len"), CONTEXT)
_SIZE_OF |= {"original_max_position_embeddings": CONTEXT // 2}

# What the rules above get wrong or leave out.
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
SHARED_KEYS = {
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "num_kv_shared_layers": 1,
}
# With few heads, the scores by which an indexer picks tokens would often tie at 0.
_QWEN4 = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 32}
_QWEN4 |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
_SETTINGS = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": WIDTH, "hidden_size": WIDTH, "moe_top_k": 2},
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_n_heads": 4},
    "gemma3n_text": SHARED_KEYS | {"activation_sparsity_pattern": [0.9, 0.0, 0.0]},
    "gemma4": SHARED_KEYS,
    "gemma4_unified_text": SHARED_KEYS,
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]]},
    **{name: {"head_dim": 32} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{name: {"unpadded_vocab_size": 316} for name in ("inkling2_text", "inkling2_loop_text")},
    "kolibri1": {"num_experts": 4},
    "kolibri1_1": {
        "num_experts": 4,
        "kv_source_layers": None,
        "index_layers": None,
        "index_num_heads": 2,
    },
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    "longcat_flash": {"head_dim": 16, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    **dict.fromkeys(("qwen4_exp", "qwen4_exp_text"), _QWEN4),
    "dots3_note_text": {"n_routed_experts": 4, "swa_kv_lora_rank": 64, "swa_q_lora_rank": 64},
    "xmod": {"default_language": "en_XX"},
    "youtu": {"pad_token_id": None},  # transformers zeroes that row of the table as it loads.
    "zamba": {"layers_block_type": ["hybrid", "linear_attention", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk_list(values):
    """One of each kind of layer, as far as there is room."""
    kinds = [value for index, value in enumerate(values) if value not in values[:index]]
    return ([kinds[0]] * LAYERS + kinds)[-LAYERS:]


def _shrunk(config_class):
    config = config_class()
    layers, values = getattr(config, "num_hidden_layers", None), {}
    for name in inspect.signature(config_class.__init__).parameters:
        value = vars(config).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            values[name] = _shrunk(type(value)) | {"model_type": value.model_type}
        elif name in _SIZE_OF and name in vars(config) and (value or "expert" in name):
            values[name] = _SIZE_OF[name]
        elif name.endswith("_token_id") and name[:3] in ("bos", "eos", "pad"):
            values[name] = 0
        elif isinstance(value, list | tuple) and len(value) == layers:
            values[name] = _shrunk_list(list(value))
        elif name == "is_decoder":
            values[name] = True
    if "kv_lora_rank" in values:
        values["num_key_value_heads"] = 4
        values.pop("head_dim", None)
    return values


def build(model_type, **settings):
    """Every tensor is random, and large enough that any mistake shows in the logits."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    values = _shrunk(config_class)
    values.get("text_config", values).update(_SETTINGS.get(model_type, {}) | settings)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(
            config_class(**values)
        ).num_parameters()
    assert size < _MOST_WEIGHTS, f"it still has {size:,} weights"
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config_class(**values)).eval()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim > 1 and "A_log" not in name:
            tensor.normal_(0, 0.1)
        elif tensor.is_floating_point() and tensor.ndim:
            tensor += 0.1 * torch.randn_like(tensor)
    return model


def save(model, folder):
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return folder


def write(folder, model_type, **settings):
    return save(build(model_type, **settings), folder)


def from_pretrained(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@torch.no_grad()
def logits(model, tokens):
    return model(input_ids=torch.tensor(tokens), use_cache=False).logits.numpy()


def convert(*args, **kwargs):
    """Returns the notes."""
    with contextlib.redirect_stderr(io.StringIO()) as notes:
        gq.convert(*args, quiet=True, **kwargs)
    return notes.getvalue()


def check_logits(model, reference):
    tokens = np.random.default_rng(0).integers(1, 300, (2, 4 * WINDOW))
    assert distance(model.logits(tokens), logits(reference, tokens)) < 1e-3


def check_greedy_tokens(model, reference, count=2 * WINDOW):
    """Of two prompts in one batch. transformers runs each whole, so no cache of its own counts."""
    model = dataclasses.replace(model, tokenizer=dataclasses.replace(model.tokenizer, ends=()))
    exact = {"cache": "float32", "activations": "float"}
    generations = gq.models.generate(model, PROMPTS, max_tokens=count, **exact)
    for prompt, generation in zip(PROMPTS, generations, strict=True):
        list(generation)
        tokens = model.tokenizer.encode(prompt) + generation.tokens
        wanted = torch.tensor(logits(reference, [tokens[:-1]])[0, -count:]).log_softmax(-1).numpy()
        assert generation.tokens == wanted.argmax(-1).tolist()
        np.testing.assert_allclose(generation.log_probabilities, wanted.max(-1), atol=2e-3)


def converted(source, folder):
    """The model as `convert` packs it by default, and transformers' with the very same values."""
    notes = convert(source, folder / "packed")
    with warnings.catch_warnings():
        warnings.simplefilter("error", gq.DenseWarning)
        model = gq.models.load(folder / "packed")
    assert "rounding plainly" not in notes, notes
    convert(folder / "packed", folder / "dense", "dense:float32")
    return model, from_pretrained(folder / "dense")
