"""Small random models, laid out as the hub has them."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file

from tests.helpers import ROOT

TEXT = (ROOT / "LICENSE").read_text() * 4
WIDTH, VOCABULARY, CONTEXT = 256, 320, 64


def write_tokenizer(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 4,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))


def _write(folder, config, shapes):
    rng = np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    tensors = {
        name: 0.05 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()
    }
    tensors |= {k: v + 1 for k, v in tensors.items() if v.ndim == 1 and k.endswith("weight")}
    save_file(tensors, folder / "model.safetensors")
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    (folder / "config.json").write_text(json.dumps(config | tokens))
    write_tokenizer(folder)
    return folder


def gpt2(folder):
    config = {
        "model_type": "gpt2",
        "n_embd": WIDTH,
        "n_head": 4,
        "n_layer": 2,
        "n_positions": CONTEXT,
        "n_inner": WIDTH,
    }
    block = {"ln_1": (WIDTH,), "ln_2": (WIDTH,), "attn.c_attn": (WIDTH, 3 * WIDTH)}
    block |= dict.fromkeys(("attn.c_proj", "mlp.c_fc", "mlp.c_proj"), (WIDTH, WIDTH))
    parts = {f"h.{n}.{k}": v for n in range(2) for k, v in block.items()} | {"ln_f": (WIDTH,)}
    shapes = {f"{k}.weight": v for k, v in parts.items()} | {
        f"{k}.bias": v[-1:] for k, v in parts.items()
    }
    return _write(
        folder, config, shapes | {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (CONTEXT, WIDTH)}
    )


def llama(folder, family="llama", **options):
    config = {
        **{"model_type": family, "hidden_size": WIDTH, "intermediate_size": 320, "head_dim": 64},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2},
        **{"max_position_embeddings": CONTEXT, "rms_norm_eps": 1e-5, **options},
    }
    block = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (WIDTH,))
    block |= {f"self_attn.{k}_proj": (WIDTH // (1 + (k in "kv")), WIDTH) for k in "qkvo"}
    block |= {
        "mlp.gate_proj": (320, WIDTH),
        "mlp.up_proj": (320, WIDTH),
        "mlp.down_proj": (WIDTH, 320),
    }
    block |= {f"self_attn.{k}_norm": (64,) for k in "qk" if family == "qwen3"}
    parts = {f"{k}.weight": v for k, v in block.items()}
    parts |= {
        f"self_attn.{k}_proj.bias": block[f"self_attn.{k}_proj"][:1]
        for k in "qkv"
        if family == "qwen2"
    }
    shapes = {f"model.layers.{n}.{k}": v for n in range(2) for k, v in parts.items()}
    shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (VOCABULARY, WIDTH))
    return _write(folder, config, shapes | {"model.norm.weight": (WIDTH,)})
