"""Peak memory and time of whole commands, up to a model of 8 billion weights."""

import json
import shutil
import time
from pathlib import Path

import huggingface_hub
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.common import (
    COMMAND,
    LARGE_SMOL,
    converted,
    is_chosen,
    peak_memory,
    verdict,
    weights_gigabytes,
    work_folder,
)

LLAMA_3_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
}
_POOL_VALUES = 50_000_017
"""Matrices repeat this many random values from different starts, since drawing all is slow."""


def _shards(config):
    """The shapes of each shard's tensors, by name."""
    width, hidden = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    table = config["vocab_size"], width
    yield {"model.embed_tokens.weight": table}
    for layer in range(config["num_hidden_layers"]):
        yield {f"model.layers.{layer}.{name}.weight": shape for name, shape in block.items()}
    yield {"model.norm.weight": (width,), "lm_head.weight": table}


def write_random_llama(folder: Path, config: dict) -> None:
    """In bfloat16, a shard at a time, with SmolLM2's tokenizer."""
    rng = np.random.default_rng(0)
    pool = (0.02 * rng.standard_normal(_POOL_VALUES, np.float32)).astype(ml_dtypes.bfloat16)

    def tensor(shape):
        if len(shape) == 1:
            return np.ones(shape, pool.dtype)
        return np.resize(np.roll(pool, rng.integers(len(pool))), shape)

    folder.mkdir()
    shards, files = list(_shards(config)), {}
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: tensor(shape) for name, shape in shapes.items()}, folder / file)
        files |= dict.fromkeys(shapes, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(huggingface_hub.hf_hub_download(LARGE_SMOL, name), folder / name)


def _measure(name: str, most_gigabytes: float, *words) -> None:
    start = time.perf_counter()
    gigabytes = peak_memory([*COMMAND, *words]) / 1e9
    seconds = time.perf_counter() - start
    print(
        f"{name}: {gigabytes:.2f} GB, {seconds:.0f} s,",
        verdict(gigabytes, most=most_gigabytes),
        flush=True,
    )


def _smol(folder: Path, text: Path) -> None:
    packed = converted(LARGE_SMOL, folder / "1.7B")
    against = "--against", LARGE_SMOL, "--text", text, "--windows", 1
    _measure("1.7B eval, 1 window", 2.5, "eval", packed, *against)
    long_prompt = "-p", " the" * 8000, "-n", 16, "--cache", "q4"
    _measure("1.7B generate after 8,000 tokens in q4", 2, "generate", packed, *long_prompt)


def _large(folder: Path, text: Path) -> None:
    source, packed = folder / "8B-source", folder / "8B"
    if not source.exists():
        write_random_llama(source, LLAMA_3_8B)
    _measure("8B convert", 10, "convert", source, "-o", packed, "--quiet", "--overwrite")
    print(f"8B weights: {weights_gigabytes(source):.2f} GB to {weights_gigabytes(packed):.2f} GB")
    against = "--against", source, "--text", text, "--windows", 1
    _measure("8B eval, 1 window", 10, "eval", packed, *against)
    _measure("8B generate, 32 tokens", 10, "generate", packed, "-p", "The sky", "-n", 32)


def main(arguments):
    with work_folder(arguments) as folder:
        for name, section in {"1.7B": _smol, "8B": _large}.items():
            if is_chosen(arguments, name):
                section(folder, arguments.test)
