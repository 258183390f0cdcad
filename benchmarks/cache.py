"""What each KV cache costs in KL, for models with float weights, beside llama.cpp's caches.

As in `llama-perplexity`, the KL is over the second half of each window, and each program is
compared with its own most exact cache.
"""

import re

import jax
import numpy as np

from benchmarks import peers
from benchmarks.common import is_chosen, verdict, work_folder
from benchmarks.generate import MODELS, float_gguf
from gizquant_jax import models
from gizquant_jax.models._evaluation import windows_of

WINDOWS, LENGTH = 2, 1024
TARGETS = {("135M", "q8"): 0.0002, ("135M", "q4"): 0.008}


@jax.jit
def _kl(original_logits, logits):
    original, changed = (
        jax.nn.log_softmax(each[0, LENGTH // 2 :]) for each in (original_logits, logits)
    )
    return (jax.numpy.exp(original) * (original - changed)).sum(axis=-1).mean()


def _ours(name, text):
    model, losses = models.load(MODELS[name]), {"q8": [], "q4": []}
    for window in windows_of(model.tokenizer, text, WINDOWS, LENGTH)[:, None]:
        original = model.logits(window)
        for format, of_windows in losses.items():
            of_windows.append(_kl(original, model.logits(window, cache=format)))
    for format, of_windows in losses.items():
        kl = float(np.mean(of_windows))
        print(
            f"{name} {format}: {kl:.2g}", verdict(kl, most=TARGETS.get((name, format))), flush=True
        )


def _theirs(name, text_file, folder):
    common = "-m", float_gguf(folder, name), "-f", text_file, "-c", LENGTH, "--chunks", WINDOWS
    common += "-fa", "on", "--kl-divergence-base", folder / "logits"
    peers.llama("perplexity", *common)
    for kind in ("q8_0", "q4_0"):
        said = peers.llama("perplexity", *common, "--kl-divergence", "-ctk", kind, "-ctv", kind)
        kl = float(re.search(r"Mean\s+KLD:\s+([\d.]+)", said.stdout + said.stderr)[1])
        print(f"{name} llama.cpp {kind}: {kl:.2g}", flush=True)


def main(arguments):
    with work_folder(arguments) as folder:
        for name in MODELS:
            if is_chosen(arguments, name):
                _ours(name, arguments.test.read_text(encoding="utf-8"))
                _theirs(name, arguments.test, folder)
