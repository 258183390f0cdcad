"""Costs that must grow no faster than the job, each at a usual size and at ten times it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import COMMAND, SMOL, gizquant, peak_memory
from benchmarks.scaling_notes import notes
from benchmarks.scaling_onnx import convolution

_COMPILE = """import sys, jax, gizquant_jax as gq
q = jax.eval_shape(gq.encode, jax.ShapeDtypeStruct((1024, 1024), "float32"))
weights = [q] * int(sys.argv[1])
def apply(weights, x):
    for w in weights:
        x = jax.nn.relu(x @ w.T)
    return x
x = jax.ShapeDtypeStruct((1, 1024), "float32")
jax.jit(gq.fuse(apply, implementation=sys.argv[2])).lower(weights, x).compile()"""


def prompt():
    """Peak memory of `generate` with SmolLM2 in q4"""
    with tempfile.TemporaryDirectory() as scratch:
        gizquant(
            "convert", SMOL, "-o", folder := f"{scratch}/smol", "--plain", "--embeddings", "--quiet"
        )
        for tokens in (800, 8000):
            peak = peak_memory([*COMMAND, "generate", folder, "-p", " the" * tokens, "-n", 1])
            print(f"  {tokens} tokens: {peak / 1e6:.0f} MB")


def compiling():
    """Compiling a fused model for one token"""
    for implementation in ("native", "xla"):
        for matrices in (20, 200):
            start = time.perf_counter()
            peak = peak_memory([sys.executable, "-c", _COMPILE, matrices, implementation])
            seconds = time.perf_counter() - start
            print(f"  {implementation}, {matrices} matrices: {peak / 1e6:.0f} MB, {seconds:.0f} s")


def inspecting():
    """What `inspect` of a hub id leaves in an empty cache"""
    for model in ("sentence-transformers/all-MiniLM-L6-v2", "google/flan-t5-base"):
        with tempfile.TemporaryDirectory() as cache:
            start = time.perf_counter()
            command, environment = [*COMMAND, "inspect", model, "--json"], {"HF_HUB_CACHE": cache}
            listed = json.loads(subprocess.check_output(command, env=os.environ | environment))
            seconds = time.perf_counter() - start
            kept = sum(path.lstat().st_size for path in Path(cache).rglob("*"))
        print(f"  {listed['bytes'] / 1e6:.0f} MB of weights: {kept / 1e6:.1f} MB, {seconds:.1f} s")


def main(arguments):
    for section in (prompt, compiling, convolution, inspecting, notes):
        if not arguments.only or section.__name__ in arguments.only:
            print(f"{section.__doc__.splitlines()[0].rstrip('.')}:", flush=True)
            section()
