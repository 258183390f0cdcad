"""A language model through transformers' code, beside the built-in decoder: speed and memory."""

import dataclasses
import statistics
import sys
import time
from unittest import mock

from benchmarks.common import (
    LARGE_SMOL,
    SMOL,
    converted,
    peak_memory,
    verdict,
    weights_gigabytes,
    work_folder,
)
from gizquant_jax import models
from gizquant_jax.models import _routes
from gizquant_jax.models._settings import NotBuiltInError

PROMPT = " the" * 200
ANSWER_TOKENS, ROUNDS = 64, 5


def through_transformers(source):
    """A model that the built-in decoder could run too."""
    with mock.patch.object(_routes, "_not_built_in", return_value=NotBuiltInError("")):
        return models.load(source)


def answer(model):
    endless = dataclasses.replace(model, tokenizer=dataclasses.replace(model.tokenizer, ends=()))
    generation = models.generate(endless, PROMPT, max_tokens=ANSWER_TOKENS)
    list(generation)
    return generation


def compare_speeds(folder):
    loaded, rates = {}, {}
    for name, load in (("built in", models.load), ("transformers", through_transformers)):
        start = time.perf_counter()
        loaded[name] = load(folder)
        seconds, first = time.perf_counter() - start, answer(loaded[name])
        print(f"{name}: loads in {seconds:.1f} s, and compiles in {first.compiling_seconds:.1f} s")
    turns = [{name: answer(model) for name, model in loaded.items()} for _ in range(ROUNDS)]
    for name, model in loaded.items():
        answers = [turn[name] for turn in turns]
        prompt = statistics.median(each.prompt_tokens / each.prompt_seconds for each in answers)
        rates[name] = statistics.median(
            each.answer_tokens / each.answer_seconds for each in answers
        )
        print(
            f"{name}: prompt {prompt:.0f} and answer {rates[name]:.0f} tokens/s, "
            f"{len(set(model.decoder.blocks))} kind of block"
        )
    ratio = rates["transformers"] / rates["built in"]
    print(f"answer: {ratio:.2f}x, {verdict(ratio, least=0.7)}")


def measure_memory(folder):
    size = weights_gigabytes(folder)
    code = "import sys, benchmarks.pytorch as b; b.answer(b.through_transformers(sys.argv[1]))"
    peak = peak_memory([sys.executable, "-c", code, folder]) / 1e9
    print(f"{folder.name}: peak {peak:.2f} GB for {size:.2f} GB, {verdict(peak - size, most=1)}")


def main(arguments):
    with work_folder(arguments) as folder:
        small = converted(SMOL, folder / "135M")
        compare_speeds(small)
        measure_memory(small)
        measure_memory(converted(LARGE_SMOL, folder / "1.7B-plain", "--plain"))
