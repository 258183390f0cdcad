"""A real model on this CPU: SmolLM2-135M-Instruct in q4, embeddings included."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time

import huggingface_hub.constants
import jax

from benchmarks.common import COMMAND, SMOL, gizquant, verdict
from gizquant_jax import models

QUESTION = "Why is the sky blue?"


def speed(folder):
    """Tokens a second for the question and 64 tokens of its answer"""
    packed = models.load(folder)
    runs = {
        "float32": functools.partial(models.generate, models.load(SMOL)),
        "q4": functools.partial(models.generate, packed),
        "q4, INT8 activations": functools.partial(models.generate, packed, activations="int8"),
    }
    prompt_rates, answer_rates = ({name: [] for name in runs} for _ in range(2))
    for _ in range(7):
        for name, run in runs.items():
            generation = run(QUESTION, chat=True, max_tokens=64)
            list(generation)
            prompt_rates[name].append(generation.prompt_tokens / generation.prompt_seconds)
            answer_rates[name].append(generation.answer_tokens / generation.answer_seconds)
    for name in runs:
        prompt, answer = (statistics.median(rates[name]) for rates in (prompt_rates, answer_rates))
        ratio = answer / statistics.median(answer_rates["float32"])
        print(
            f"  {name}: prompt {prompt:.0f}, answer {answer:.1f}, {ratio:.2f}x",
            verdict(ratio, least=2.5 if name == "q4" else None),
        )


def _seconds_to_first_byte(command):
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.read(1), f"{command} printed nothing"
        seconds = time.perf_counter() - start
        process.communicate()
    return seconds


def start(folder):
    """Seconds until the command prints its first token, from its second run on"""
    commands = [
        [*COMMAND, "generate", folder, "--chat", "-p", QUESTION, "-n", "1"],
        [sys.executable, "-u", "-c", "import jax.numpy as jnp; print(jnp.add(1, 2))"],
    ]
    first_run, *later_runs = [list(map(_seconds_to_first_byte, commands)) for _ in range(8)]
    ours, bare = map(statistics.median, zip(*later_runs, strict=True))
    print(
        f"  {ours:.2f} (first run {first_run[0]:.2f}), JAX's start and one sum {bare:.2f},",
        f"{ours / bare:.2f}x",
        verdict(ours / bare, most=2),
    )


def main(arguments):
    print(f"Timed on this CPU, with jax {jax.__version__}.")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch  # So that the first run compiles.
        os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)
        folder = f"{scratch}/smol"
        gizquant("convert", SMOL, "-o", folder, "--plain", "--embeddings", "--quiet")
        for section in (speed, start):
            if not arguments.only or section.__name__ in arguments.only:
                print(f"{section.__doc__}:", flush=True)
                section(folder)
