"""Each family with its config keys varied, against transformers and llama.cpp."""

import json
import random
import re
import shutil

import gguf
import jax
import numpy as np
import pytest

import gizquant_jax as gq
from gizquant_jax import models
from gizquant_jax.models import _hf_config
from gizquant_jax.models._config import FAMILIES
from gizquant_jax.models._settings import Settings
from tests.support import tiny
from tests.support.architectures import (
    CASES,
    FULL,
    LINEAR,
    LLAMA3,
    OWN_RAMP,
    SLIDING,
    STORED,
    TOKENS,
    YARN,
    log_probabilities_by_llama_cpp,
    logits_by_transformers,
    to_gguf,
)
from tests.support.helpers import distance, refusal


def test_every_model_type_has_a_case():
    assert {model_type for model_type, _ in CASES.values()} == set(FAMILIES)


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_those_stored_from_transformers(case, tmp_path):
    model_type, options = CASES[case]
    folder = tiny.model(tmp_path / "m", model_type, **options)
    expected = json.loads(STORED.read_text())[case]
    model = models.load(folder)
    assert distance(model.logits([TOKENS])[0, -1, :8], expected) < 1e-4
    if not model.config.window:
        # Its own keys describe the GGUF, though a config.json lies beside it.
        path = shutil.move(to_gguf(folder), folder)
        assert distance(models.load(path).logits([TOKENS])[0, -1, :8], expected) < 1e-4


def random_options(model_type, seed):
    """A config with some of the keys that change the maths."""
    choices = {"tie_word_embeddings": [True, False], "is_causal": [True]}
    if model_type == "gpt2":
        choices |= {
            "layer_norm_epsilon": [1e-2, 1e-6],
            "activation_function": ["gelu_pytorch_tanh", "gelu_fast"],
            "reorder_and_upcast_attn": [True],
        }
    else:
        mscales = YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}
        choices |= {
            "rms_norm_eps": [1e-2, 1e-6],
            "rope_theta": [100, 1e6],
            "head_dim": [32, 64, 64],
            "num_key_value_heads": [1, 4],
            "rope_scaling": [LINEAR, LLAMA3, YARN, OWN_RAMP, mscales],
            "original_max_position_embeddings": [32],
        }
    if model_type in ("llama", "qwen3", "qwen3_moe"):
        choices["attention_bias"] = [True, False]
    if model_type == "llama":
        choices["mlp_bias"] = [True, False]
    if model_type == "mistral":
        choices |= {"sliding_window": [8, 40], "layer_types": [FULL, SLIDING]}
    if model_type == "mixtral":
        choices |= {"sliding_window": [8, 40], "num_experts_per_tok": [1, 4]}
    rng = random.Random(f"{model_type} {seed}")
    options = {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.7}
    if model_type == "qwen3_moe":
        options["norm_topk_prob"] = seed > 0
    if model_type.startswith("qwen") and rng.random() < 0.5:
        options |= {"use_sliding_window": True, "sliding_window": 8}
        options["max_window_layers"] = rng.choice([0, 2])
    return options


@pytest.mark.peers
@pytest.mark.parametrize(
    ("model_type", "options"),
    [*CASES.values(), *((name, random_options(name, n)) for name in FAMILIES for n in range(3))],
)
@pytest.mark.sample(12)
def test_varied_models_equal_transformers_and_llama_cpp(model_type, options, text, tmp_path):
    folder = tiny.model(tmp_path / "m", model_type, **options)
    model = models.load(folder)
    tokens = model.tokenizer.encode(tiny.TEXT)[:32]
    expected = logits_by_transformers(folder, tokens)
    assert distance(model.logits([tokens]), expected) < 1e-4

    qwen_rejects = options.get("attention_bias") or options.get("rope_scaling") in (
        LLAMA3,
        OWN_RAMP,
    )
    own_head_size = model_type == "qwen2" and options.get("head_dim") == 32
    if (
        own_head_size
        or not model.config.normalizes_router_weights
        or (model_type.startswith("qwen") and qwen_rejects)
    ):
        assert "llama.cpp's qwen" in refusal("convert", folder, "-o", tmp_path / "m.gguf")
        return
    exported = models.load(path := to_gguf(folder))
    length = min(32, exported.config.context)
    assert distance(exported.logits([tokens[:length]]), expected[:, :length]) < 1e-4
    second_half = jax.nn.log_softmax(expected[0, length // 2 : length - 1])
    assert np.abs(log_probabilities_by_llama_cpp(path, text, length) - second_half).max() < 5e-3


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gpt2", {"is_causal": False}),
        ("gpt2", {"scale_attn_weights": None}),
        ("gpt2", {"activation_function": "relu"}),
        ("gpt2", {"n_head": "4"}),
        ("llama", {"model_type": "gemma"}),
        ("llama", {"hidden_act": ["silu"]}),
        ("llama", {"rope_theta": "n/a"}),
        ("llama", {"rope_theta": float("nan")}),
        ("llama", {"rms_norm_eps": -1}),
        ("llama", {"tie_word_embeddings": "false"}),
        ("llama", {"rope_scaling": "yarn"}),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}),
        ("llama", {"rope_scaling": LINEAR | {"factor": 0}}),
        ("llama", {"rope_parameters": {"full_attention": LINEAR}, "layer_types": FULL}),
        ("llama", {"partial_rotary_factor": 0.5, "rope_scaling": LINEAR}),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "modeling.Bidirectional"}}),
        ("gpt2", {"add_cross_attention": True}),
        ("llama", {"per_layer_config": {"0": {"rms_norm_eps": 1}}}),
        ("llama", {"eos_token_id": "2"}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("mistral", {"sliding_window": 0}),
        ("qwen3_moe", {"mlp_only_layers": [0]}),
        ("qwen3_moe", {"decoder_sparse_step": 2}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
    ],
    ids=str,
)
def test_a_key_that_is_not_understood_is_named(model_type, options, tmp_path):
    key = next(iter(options))
    folder = tiny.model(tmp_path, model_type)
    tiny.update_json(folder / "config.json", **options)
    with pytest.raises(gq.GizquantError, match=rf": {key}\S* = .* is not"):
        models.load(folder)


FOREIGN_KEYS = {
    **{"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 64},
    **{"final_logit_softcapping": 30, "position_embedding_type": "alibi", "logits_scaling": 8},
    **{"rope_interleaved": True, "use_mrope": True, "partial_rotary_factor": 0.5},
    **{"rope_parameters": {"rope_type": "default", "mrope_section": [8, 24]}},
    **{"head_size": 16, "num_heads": 4, "attention_multiplier": 2},
    **{"trained_on": "poems", "auto_map": {"AutoModelForTokenClassification": "heads.Tagger"}},
}
"""No model type of ours reads these in transformers. Qwen3-Coder has the first three."""
KEYS_OF_SOME = {
    "attention_bias": (True, "llama qwen3 qwen3_moe"),
    "head_dim": (16, "llama mistral mixtral qwen2 qwen3 qwen3_moe"),
    "mlp_bias": (True, "llama"),
    "add_cross_attention": (True, "gpt2"),
    "activation_function": ("relu", "gpt2"),
    "norm_topk_prob": (False, "qwen3_moe"),
    "sliding_window": (8, "mistral mixtral qwen2 qwen3 qwen3_moe"),
    "use_sliding_window": (True, "qwen2 qwen3 qwen3_moe"),
    "layer_types": (SLIDING, "mistral qwen2 qwen3"),
}
"""A value for each, and the model types whose logits it would change."""


def ignored_keys(model_type):
    others = KEYS_OF_SOME.items()
    keys = {key: value for key, (value, readers) in others if model_type not in readers.split()}
    return FOREIGN_KEYS | keys


@pytest.mark.parametrize("model_type", FAMILIES)
def test_keys_that_transformers_ignores_change_nothing(model_type, tmp_path):
    config = json.loads((tiny.model(tmp_path, model_type) / "config.json").read_text())
    assert _hf_config.read(config | ignored_keys(model_type)) == _hf_config.read(config)


@pytest.mark.peers
@pytest.mark.parametrize("model_type", FAMILIES)
def test_transformers_does_ignore_them(model_type, tmp_path):
    plain = logits_by_transformers(tiny.model(tmp_path, model_type), TOKENS)
    tiny.update_json(tmp_path / "config.json", **ignored_keys(model_type))
    assert np.array_equal(logits_by_transformers(tmp_path, TOKENS), plain)
    assert distance(models.load(tmp_path).logits([TOKENS]), plain) < 1e-4


INERT = re.compile(
    r"""
    # How the model is found, stored and run.
    _.* | model_type | architectures | name_or_path | transformers_\w+ | dtype | quantization_config
    | base_model_\w+_plan | fusion_config | chunk_size_feed_forward | pretraining_tp | return_dict
    | reorder_and_upcast_attn | output_\w+ | \w+_token_id | vocab_size | use_cache
    # Training, and heads for other tasks.
    | \w+_(dropout|pdrop) | initializer_range | gradient_checkpointing | router_\w+ | summary_\w+
    | id2label | label2id | num_labels | problem_type | vision_\w+
    # The config class's own constants, and what only its checks read.
    | sub_configs\w* | default_(rope_type|theta) | ignore_keys_\w+ | is_heterogeneous
    | num_heads | m[lt]p_layer_types
    """,
    re.VERBOSE,
)
"""What transformers asks a config for, though no logit depends on it."""


@pytest.mark.peers
@pytest.mark.parametrize("model_type", FAMILIES)
def test_we_read_every_key_that_transformers_does(model_type, tmp_path, monkeypatch):
    import torch
    from transformers import AutoModelForCausalLM, PreTrainedConfig

    def traced(owner, method):
        keys, original = set(), getattr(owner, method)

        def recording(self, key, *rest):
            keys.add(key)
            return original(self, key, *rest)

        monkeypatch.setattr(owner, method, recording)
        return keys

    window = {"use_sliding_window": True, "sliding_window": 8} if "qwen" in model_type else {}
    folder = tiny.model(tmp_path, model_type, **window)
    theirs, ours = traced(PreTrainedConfig, "__getattribute__"), traced(Settings, "get")
    model = AutoModelForCausalLM.from_pretrained(folder)
    model(torch.tensor([TOKENS]), use_cache=False)
    models.load(folder)
    keys = {key for key in theirs if not callable(getattr(type(model.config), key, None))}
    assert "num_hidden_layers" in keys
    # Shared code reads these for all models. The test above shows where they have no effect.
    unread = keys - ours - {"layer_types", "partial_rotary_factor", "head_dim", "rope_parameters"}
    assert sorted(key for key in unread if not INERT.fullmatch(key)) == []


@pytest.mark.parametrize("key", ["attention_bias", "mlp_bias"])
@pytest.mark.parametrize("in_tensors", [True, False])
def test_biases_must_agree_with_the_config(key, in_tensors, tmp_path):
    tiny.llama(tmp_path, **{key: in_tensors})
    tiny.update_json(tmp_path / "config.json", **{key: not in_tensors})
    with pytest.raises(gq.GizquantError, match=rf"\.bias.*{key}"):
        models.load(tmp_path)


def test_a_tied_head_may_repeat_or_replace_the_embeddings(tmp_path):
    embeddings = "model.embed_tokens.weight"
    tiny.llama(tmp_path, tie_word_embeddings=True)
    tiny.edit_tensors(tmp_path, lambda tensors: tensors | {embeddings: tensors["lm_head.weight"]})
    repeated = models.load(tmp_path)
    tiny.edit_tensors(
        tmp_path, lambda tensors: {k: tensors[k] for k in tensors.keys() - {embeddings}}
    )
    replaced = models.load(tmp_path)
    assert repeated.config.tied and replaced.config.tied
    assert np.array_equal(*(model.params["token_embd.weight"] for model in (repeated, replaced)))


@pytest.mark.parametrize("name", ["layers.0.attention.wq.weight", "blk.0.attn_q.weight"])
def test_names_that_go_with_another_rotary_order_are_refused(name, tmp_path):
    def rename(tensors):
        tensors[name] = tensors.pop("model.layers.0.self_attn.q_proj.weight")
        return tensors

    tiny.edit_tensors(tiny.llama(tmp_path), rename)
    with pytest.raises(gq.GizquantError, match=f"'{name}' has no place"):
        models.load(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("qwen3", {"rope_scaling": LLAMA3}, "rope_scaling"),
        ("qwen2", {"rope_scaling": OWN_RAMP}, "rope_scaling"),
    ],
)
def test_what_llama_cpp_cannot_run_is_not_written(model_type, options, cause, tmp_path):
    folder = tiny.llama(tmp_path / "m", model_type, **options)
    assert cause in refusal("convert", folder, "-o", tmp_path / "m.gguf")
    assert not (tmp_path / "m.gguf").exists()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.attention.sliding_window", 8),
        ("llama.rope.dimension_count", 32),
        ("llama.rope.scaling.type", "longrope"),
        ("llama.rope.freq_base", "n/a"),
        ("llama.attention.causal", False),
        ("llama.attention.head_count_kv", [2, 1]),
    ],
)
def test_a_gguf_key_that_is_not_understood_is_named(key, value, tmp_path):
    sizes = {"embedding_length": 256, "block_count": 2, "feed_forward_length": 320}
    sizes |= {"attention.head_count": 4, "context_length": 64}
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    for name, size in sizes.items():
        writer.add_uint32(f"llama.{name}", size)
    writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.add_tensor("token_embd.weight", np.zeros((8, 256), "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(gq.GizquantError, match=f"{key} = .* is not"):
        models.load(path)
