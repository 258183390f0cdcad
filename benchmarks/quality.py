"""KL against bits for our formats and the peers'. Each row goes to docs/quality.json."""

import argparse
import functools
import inspect
import json
import os
import re
import tempfile
from pathlib import Path

import numpy as np

import gizquant_jax as gq
from benchmarks import peers
from benchmarks.common import GPT2, LARGE_SMOL, SMOL, gizquant, verdict
from benchmarks.plot import plot
from gizquant_jax import models
from gizquant_jax.models._evaluation import windows_of

DOCS = Path(__file__).parent.parent / "docs"
MODELS = {"gpt2": GPT2, "SmolLM2-135M": SMOL, "SmolLM2-1.7B": LARGE_SMOL}

LLAMA_CPP = ("llama.cpp", "llama.cpp, imatrix")
LIBRARIES = {
    "comfy-kitchen": peers.comfy_round_trip,
    "qwix": peers.qwix_round_trip,
    "qwix, GPTQ": peers.qwix_gptq_round_trip,
}

# For each model and family, the settings, with the most KL that is aimed for.
ROWS = {
    "gpt2": {
        "quick": {"q3": None, "q4": 0.045, "q5": None},
        "no gradients": {"q4": 0.0156},
        "calibrated": {"q3": 0.085, "q4": 0.02, "k4": 0.019, "w4": 0.025},
        "trellis": {"t2": None, "t3": 0.035, "t4": 0.0095},
        "budget": {"3.25": 0.027, "4.125": None},
        "plain budget": {"4.125": None},
        "with embeddings": {"q4": None},
        "own samples": {"q4": 0.033, "t4": 0.015},
        "plain": dict.fromkeys(("q3", "q4", "q5")) | {"t4": 0.05},
        **dict.fromkeys(LLAMA_CPP, dict.fromkeys(("Q3_K", "IQ4_XS", "Q4_K", "Q5_K"))),
        "our imatrix": {"k4": None},
        "comfy-kitchen": {"W4": None},
        "qwix": {"int4": None},
        "qwix, GPTQ": {"int4": None},
    },
    "SmolLM2-135M": {
        "quick": {"q4": 0.085},
        "calibrated": {"q4": 0.048},
        "trellis": {"t4": 0.03},
        "own samples": {"q4": 0.065},
        "plain": {"q4": None},
        **dict.fromkeys(LLAMA_CPP, dict.fromkeys(("IQ4_XS", "Q4_K"))),
    },
    "SmolLM2-1.7B": {
        "no gradients": {"q4": None},
        "8 windows": {"t4": None},
        "quick": {"t3": None},
        "llama.cpp, imatrix": dict.fromkeys(("Q3_K", "Q4_K")),
    },
}


def cpu_seconds_of_children():
    times = os.times()
    return times.children_user + times.children_system


class Remembered(models.Model):
    """The original, which every row asks about the same windows."""

    @functools.cached_property
    def _logits(self):
        return functools.cache(lambda window: models.Model.logits(self, [window]))

    def logits(self, tokens, *, activations=None):
        assert activations is None
        return self._logits(tuple(tokens[0].tolist()))


class Trials:
    """One model in many formats. Embeddings and head stay in float unless a family says so."""

    def __init__(self, source, arguments, folder):
        self.source, self.calibration, self.folder = source, arguments.calibration, folder
        self.original, self.test = Remembered(**vars(models.load(source))), arguments.test
        self.texts = {
            "kl": arguments.test.read_text(encoding="utf-8"),
            "kl_code": inspect.getsource(argparse),
        }

    @functools.cached_property
    def float_gguf(self):
        path, dtype = (
            self.folder / "float.gguf",
            "float16" if self.source == LARGE_SMOL else "float32",
        )
        gizquant("convert", self.source, "-o", path, "-f", f"dense:{dtype}", "-q")
        return path

    @functools.cached_property
    def imatrix(self):
        path = self.folder / "imatrix.gguf"
        windows = "-f", self.calibration, "-c", 512, "--chunks", 16
        peers.llama("imatrix", "-m", self.float_gguf, *windows, "-o", path)
        return path

    def by_llama_cpp(self, kind, *options):
        path = self.folder / "theirs.gguf"
        floats = "--token-embedding-type", "f32", "--output-tensor-type", "f32"
        blocks = "--tensor-type", f"blk={kind}"  # Unlike --pure, this lets odd widths fall back.
        peers.llama("quantize", *blocks, *floats, *options, self.float_gguf, path, kind)
        return path

    def by_us(self, source, *options):
        path = self.folder / ("ours.gguf" if "k4" in options else "ours")
        tables = [] if "--embeddings" in options else ["--no-embeddings"]
        gizquant("convert", source, "-o", path, "--overwrite", "-q", *tables, *options)
        return path

    def hessians(self):
        """Of the blocks' inputs in the float model, which is what qwix's calibration collects."""
        text = self.calibration.read_text(encoding="utf-8")
        windows = windows_of(self.original.tokenizer, text, 16, 512)[:, None]
        linears = gq.calibrate(self.original.apply, self.original.params, list(windows))
        return {name: linear.hessian for name, linear in linears.items() if name.startswith("blk")}

    def by_library(self, round_trip):
        """The model and its bits, for a function from gpt2's matrix to its values and bytes."""
        hessians = self.hessians() if round_trip is peers.qwix_gptq_round_trip else {}
        blocks, size, count = [dict(block) for block in self.original.params["blk"]], 0, 0
        for layer, block in enumerate(blocks):
            for name in [name for name, w in block.items() if w.ndim == 2]:
                statistics = [hessians.pop(f"blk.{layer}.{name}")] if hessians else []
                values, nbytes = round_trip(np.asarray(block[name]).T, *statistics)
                block[name], size, count = values.T, size + nbytes, count + values.size
        return self.original.with_params(self.original.params | {"blk": blocks}), 8 * size / count

    def file(self, family, setting):
        no_gradients = "--calibrate", self.calibration, "--no-gradients"
        on_text = "--calibrate", self.calibration, "--gradients"
        return {
            "quick": lambda: self.by_us(self.source, "-f", setting),
            "plain": lambda: self.by_us(self.source, "-f", setting, "--plain"),
            "no gradients": lambda: self.by_us(self.source, "-f", setting, *no_gradients),
            "8 windows": lambda: self.by_us(
                self.source, "-f", setting, *no_gradients, "--windows", 8
            ),
            "calibrated": lambda: self.by_us(self.source, "-f", setting, *on_text),
            "trellis": lambda: self.by_us(self.source, "-f", setting, *on_text),
            "own samples": lambda: self.by_us(
                self.source, "-f", setting, "--gradients", "--calibrate"
            ),
            "budget": lambda: self.by_us(self.source, "--bits", setting, *on_text),
            "plain budget": lambda: self.by_us(
                self.source, "--bits", setting, "-f", "q4", "--plain"
            ),
            "with embeddings": lambda: self.by_us(
                self.source, "-f", setting, "--embeddings", *on_text
            ),
            "our imatrix": lambda: self.by_us(
                self.float_gguf, "-f", setting, "--imatrix", self.imatrix
            ),
            "llama.cpp": lambda: self.by_llama_cpp(setting),
            "llama.cpp, imatrix": lambda: self.by_llama_cpp(setting, "--imatrix", self.imatrix),
        }[family]()

    def kl_by_llama_cpp(self, path):
        """Stock llama-perplexity's own figure, which scores the second half of each window."""
        base = self.folder / "logits"
        common = "-f", self.test, "-c", 512, "--chunks", 8, "--kl-divergence-base", base
        if not base.exists():
            peers.llama("perplexity", "-m", self.float_gguf, *common)
        said = peers.llama("perplexity", "-m", path, *common, "--kl-divergence")
        return float(re.search(r"Mean\s+KLD:\s+([\d.]+)", said.stdout + said.stderr)[1])

    def measure(self, family, setting):
        start, row = cpu_seconds_of_children(), {}
        if family in LIBRARIES:
            model, row["bits"] = self.by_library(LIBRARIES[family])
        else:
            path = self.file(family, setting)
            row["cpu_seconds"] = round(cpu_seconds_of_children() - start)
            tensors = json.loads(gizquant("inspect", path, "--json"))["tensors"]
            quantized = [t for t in tensors if t["bits"] < 16 and len(t["shape"]) == 2]
            row["bits"] = (
                8 * sum(t["bytes"] for t in quantized) / sum(t["weights"] for t in quantized)
            )
            if self.source == GPT2 and setting in ("k4", "Q4_K"):
                row |= {"kl_llama_cpp": self.kl_by_llama_cpp(path), "bytes": path.stat().st_size}
            model = models.load(path)
        options = {"activations": "float", "windows": 3 if self.source == LARGE_SMOL else 8}
        return row | {
            key: models.evaluate(model, text, self.original, **options).kl
            for key, text in self.texts.items()
        }


def main(arguments):
    results = DOCS / "quality.json"
    rows = json.loads(results.read_text()) if results.exists() else {}
    for name, source in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            trials = Trials(source, arguments, Path(folder))
            settings = ((family, *row) for family, of in ROWS[name].items() for row in of.items())
            for family, setting, most in settings:
                key = f"{name}/{family}/{setting}"
                if not arguments.only or any(word in key for word in arguments.only):
                    rows[key] = {k: round(v, 5) for k, v in trials.measure(family, setting).items()}
                    print(f"{key:40} {rows[key]}", verdict(rows[key]["kl"], most=most), flush=True)
                    results.write_text(json.dumps(rows, indent=1, sort_keys=True) + "\n")
    plot(rows, DOCS / "quality.png")
