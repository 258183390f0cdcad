"""Each family with its config keys varied, and the logits of transformers and llama.cpp.

`python -m tests.support.architectures` stores transformers' logits for the default suite.
"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks import peers
from tests.support import tiny
from tests.support.helpers import ROOT, run

STORED = ROOT / "tests/data/transformers_logits.json"
TOKENS = list(range(100, 132))
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LINEAR = {"type": "linear", "factor": 2.0}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
OWN_RAMP = YARN | {"beta_fast": 2, "beta_slow": 0.25, "truncate": False}
FULL, SLIDING = ["full_attention"] * 2, ["sliding_attention"] * 2
CASES = {
    "gpt2": ("gpt2", {}),
    "llama": ("llama", {"rope_scaling": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "llama with two heads": ("llama", {"tie_word_embeddings": True, "rope_scaling": OWN_RAMP}),
    "mistral": ("mistral", {"sliding_window": 8, "head_dim": 32}),
    "mistral without its window": ("mistral", {"sliding_window": 8, "layer_types": FULL}),
    "qwen2": ("qwen2", {"rope_theta": 1e6, "rope_scaling": YARN | {"attention_factor": 1.5}}),
    "qwen3": ("qwen3", {"rope_parameters": LINEAR | {"rope_theta": 500}}),
    "mixtral": ("mixtral", {"num_experts_per_tok": 3}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3_moe with raw shares": ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 8}),
}


def logits_by_transformers(source, tokens):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return model(torch.tensor([tokens]), use_cache=False).logits.detach().numpy()


def to_gguf(folder):
    run("convert", folder, "-o", path := folder.with_suffix(".gguf"), "-f", "keep")
    return path


def log_probabilities_by_llama_cpp(path, text, length):
    """Those of a window's second half, which llama-perplexity saves in 16 bits."""
    saved = path.with_suffix(".logits")
    window = "-f", text, "-c", length, "--chunks", 1
    exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1
    peers.llama("perplexity", "-m", path, *window, *exact, "--kl-divergence-base", saved)
    row = np.dtype([("step", "f4"), ("least", "f4"), ("steps", "u2", tiny.VOCABULARY)])
    rows = np.fromfile(saved, row, offset=20 + 4 * length)
    return rows["least"][:, None] + rows["step"][:, None] * rows["steps"]


if __name__ == "__main__":
    lines = []
    for case, (model_type, options) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            logits = logits_by_transformers(tiny.model(Path(folder), model_type, **options), TOKENS)
        lines.append(f'  "{case}": {[round(logit, 6) for logit in logits[0, -1, :8].tolist()]}')
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
