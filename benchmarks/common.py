import contextlib
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

from gizquant_jax._backends.native import library
from gizquant_jax._backends.native.cpu_quota import cpu_quota

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_SMOL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
COMMAND = [sys.executable, "-m", "gizquant_jax"]
# A small process does the starting, since a child's peak memory counts from its parent's.
_PEAK = """import resource, subprocess, sys
subprocess.check_output(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def peak_memory(command) -> int:
    """In bytes."""
    return 1024 * int(subprocess.check_output([sys.executable, "-c", _PEAK, *map(str, command)]))


def gizquant(*words) -> str:
    return subprocess.check_output([*COMMAND, *map(str, words)], text=True)


@contextlib.contextmanager
def work_folder(arguments):
    """Where converted models go: the folder of --keep, or else a temporary one."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        yield folder


def converted(source, path, *options):
    if not path.exists():
        gizquant("convert", source, "-o", path, "--quiet", *options)
    return path


def weights_gigabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1e9


def is_chosen(arguments, name) -> bool:
    return not arguments.only or any(word in name for word in arguments.only)


def seconds(call) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def medians(calls: dict, rounds: int) -> dict:
    """Seconds for each call. They take turns, so that a slow spell hits them all.

    The order changes, since a call is slower after one that has swept the caches.
    """
    orders = [random.Random(seed).sample(list(calls), len(calls)) for seed in range(rounds + 1)]
    times = [{name: seconds(calls[name]) for name in order} for order in orders]
    return {name: statistics.median(turn[name] for turn in times[1:]) for name in calls}


@contextlib.contextmanager
def one_thread():
    """Within this, the native library uses none of its helper threads."""
    limit_threads = library.load().limit_threads
    limit_threads(1)
    try:
        yield
    finally:
        limit_threads(cpu_quota() or sys.maxsize)


def verdict(value: float, *, least: float | None = None, most: float | None = None) -> str:
    if least is None and most is None:
        return ""
    met = value >= least if most is None else value <= most
    return f"target {least or most:g}: {'met' if met else 'MISSED'}"
