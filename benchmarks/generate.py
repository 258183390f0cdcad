"""Whole models on this CPU, as `convert` and `generate` give them with no flags, beside llama.cpp.

`llama-bench` has to be built for this CPU. A packaged one may lack even AVX.
"""

import dataclasses
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import huggingface_hub.constants
import jax

from benchmarks import peers
from benchmarks.common import (
    COMMAND,
    LARGE_SMOL,
    SMOL,
    converted,
    is_chosen,
    one_thread,
    verdict,
    work_folder,
)
from gizquant_jax import models

MODELS = {"135M": SMOL, "1.7B": LARGE_SMOL}
QUESTION = "Why is the sky blue?"
ANSWER_TOKENS = 64
LONG_PROMPT = 1000
"""From here on, a row takes so long that it gets one turn."""


class Row(NamedTuple):
    model: str
    part: str
    """"prompt" or "answer": which of them is timed."""
    prompt_tokens: int
    least: float
    """The target, as a multiple of llama.cpp's speed."""
    shared_type: str | None = None
    """That of a GGUF which both programs run. Otherwise llama.cpp runs Q4_0."""

    @property
    def name(self):
        length = f"{'after' if self.part == 'answer' else 'of'} {self.prompt_tokens}"
        return f"{self.model} {self.shared_type or 'default'} {self.part} {length},"


ROWS = [
    Row("135M", "answer", 1, 1),
    Row("135M", "prompt", 200, 1.2),
    Row("135M", "prompt", 2000, 1.2),
    Row("135M", "answer", 2000, 2),
    Row("135M", "answer", 8000, 2),
    Row("1.7B", "answer", 1, 1.15),
    Row("1.7B", "prompt", 200, 1.2),
    Row("1.7B", "prompt", 2000, 1.2),
    Row("1.7B", "answer", 1, 1, "Q4_K_M"),
]


def float_gguf(folder, model):
    return converted(MODELS[model], folder / f"{model}-f16.gguf", "-f", "dense:float16")


def _by_llama_cpp(folder, model, kind):
    path = folder / f"{model}-{kind}.gguf"
    if not path.exists():
        pure = ["--pure"] if kind == "Q4_0" else []
        peers.llama("quantize", *pure, float_gguf(folder, model), path, kind)
    return path


@functools.lru_cache(maxsize=1)
def _endless(path):
    model = models.load(path)
    return dataclasses.replace(model, tokenizer=dataclasses.replace(model.tokenizer, ends=()))


def _our_speed(model, row):
    count = ANSWER_TOKENS + 1 if row.part == "answer" else 1
    generation = models.generate(model, " the" * row.prompt_tokens, max_tokens=count)
    list(generation)
    assert (generation.prompt_tokens, len(generation.tokens)) == (row.prompt_tokens, count)
    if row.part == "answer":
        return generation.answer_tokens / generation.answer_seconds
    return generation.prompt_tokens / generation.prompt_seconds


def _their_speed(path, row):
    if row.part == "answer":
        test = "-p", 0, "-n", ANSWER_TOKENS, "-d", row.prompt_tokens
    else:
        test = "-p", row.prompt_tokens, "-n", 0
    if row.part == "prompt" and row.prompt_tokens >= LONG_PROMPT:
        test += ("--no-warmup",)
    threads = len(os.sched_getaffinity(0))
    said = peers.llama("bench", "-m", path, "-t", threads, "-r", 1, "-o", "json", *test)
    [result] = json.loads(said.stdout)
    return result["avg_ts"]


def _compare(folder, row):
    theirs = _by_llama_cpp(folder, row.model, row.shared_type or "Q4_0")
    model = _endless(
        theirs if row.shared_type else converted(MODELS[row.model], folder / row.model)
    )
    _our_speed(model, row)  # This compiles.
    turns = range(1 if row.prompt_tokens >= LONG_PROMPT else 5)
    speeds = [(_our_speed(model, row), _their_speed(theirs, row)) for _ in turns]
    ours, llama_cpp = map(statistics.median, zip(*speeds, strict=True))
    print(
        f"{row.name} tokens a second: {ours:.1f}, llama.cpp {llama_cpp:.1f},",
        f"{ours / llama_cpp:.2f}x",
        verdict(ours / llama_cpp, least=row.least),
        flush=True,
    )


def _time_on_a_busy_machine(folder):
    model, row = _endless(converted(SMOL, folder / "135M")), ROWS[0]
    _our_speed(model, row)

    def turn():
        with_helpers = _our_speed(model, row)
        with one_thread():
            return with_helpers, _our_speed(model, row)

    cores = len(os.sched_getaffinity(0))
    for count in (cores // 2, cores, 2 * cores):
        others = [
            subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)
        ]
        try:
            speeds = [turn() for _ in range(15)]
        finally:
            for process in others:
                process.kill()
                process.wait()
        ours, alone = map(statistics.harmonic_mean, zip(*speeds, strict=True))
        print(
            f"busy, with {count} other processes on {cores} cores, tokens a second: {ours:.1f},",
            f"with one thread {alone:.1f}, {ours / alone:.2f}x",
            verdict(ours / alone, least=1),
            flush=True,
        )


def _seconds_to_first_byte(command):
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.read(1), f"{command} printed nothing"
        seconds = time.perf_counter() - start
        process.communicate()
    return seconds


def _time_the_start(folder):
    commands = [
        [*COMMAND, "generate", folder, "--chat", "-p", QUESTION, "-n", "1"],
        [sys.executable, "-u", "-c", "import jax.numpy as jnp; print(jnp.add(1, 2))"],
    ]
    first_run, *later_runs = [list(map(_seconds_to_first_byte, commands)) for _ in range(8)]
    ours, bare = map(statistics.median, zip(*later_runs, strict=True))
    print(
        f"start, seconds to the first token: {ours:.2f} (first run {first_run[0]:.2f}),",
        f"JAX's start and one sum {bare:.2f},",
        f"{ours / bare:.2f}x",
        verdict(ours / bare, most=2),
    )


def main(arguments):
    print(f"Timed on this CPU, with jax {jax.__version__}.")
    with work_folder(arguments) as folder, tempfile.TemporaryDirectory() as scratch:
        for row in ROWS:
            if is_chosen(arguments, row.name):
                _compare(folder, row)
        if is_chosen(arguments, "busy"):
            _time_on_a_busy_machine(folder)
        if is_chosen(arguments, "start"):
            os.environ["XDG_CACHE_HOME"] = scratch  # So that the first run compiles.
            os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)
            _time_the_start(converted(SMOL, folder / "135M"))
