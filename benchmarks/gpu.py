"""The whole check and benchmark on a Hopper GPU."""

import functools
import sys
import time

import jax
import jax.numpy as jnp

import gizquant_jax as gq
from benchmarks.common import medians, verdict
from gizquant_jax._ops import selftest

OUTPUTS, INPUTS = 8192, 28672
COPIES = 8
"""Each call goes through this many weights, so that none is left in the L2 cache for the next."""
SECONDS = 420


def in_turn(function, operands, *shared):
    """One program that calls the function on each operand, so as not to time Python."""
    program = jax.jit(
        lambda operands, *shared: [function(*shared, operand) for operand in operands]
    )
    return functools.partial(program, operands, *shared)


def copies(tree):
    return [jax.tree.map(jnp.copy, tree) for _ in range(COPIES)]


def size(tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def products(w, format, counts):
    q = gq.encode(w, format)
    weights, packed, turned = copies(w), copies(q), copies(w.T)
    for tokens in counts:
        x = jax.random.normal(jax.random.key(1), (tokens, INPUTS), jnp.bfloat16)
        calls = {
            "ours": in_turn(functools.partial(gq.linear, implementation="pallas"), packed, x),
            "rows": in_turn(lambda x, w: x @ w.T, weights, x),
            "columns": in_turn(jnp.matmul, turned, x),
        }
        times = medians(calls, 15)
        ratio = min(times["rows"], times["columns"]) / times["ours"]
        target = None if format != "q4" else 3 if tokens <= 16 else 0.8
        print(
            f"{format:6} {tokens:4} tokens: {1e6 * times['ours'] / COPIES:7.1f} us, "
            f"{ratio:.2f}x bf16 (memory allows {16 / q.bits_per_weight:.2f}x)",
            verdict(ratio, least=target),
            flush=True,
        )


def bandwidths(w):
    q = gq.encode(w, "w4")
    jobs = {
        "rotation of 128": (functools.partial(gq.rotate, format="q4"), w),
        "rotation of 256": (functools.partial(gq.rotate, format="w4"), w),
        "INT8 decode": (gq.decode_int8, q),
        "relayout": (lambda codes: gq.relayout(q.replace(codes=codes), "tpu").codes, q.codes),
    }
    for name, (function, operand) in jobs.items():
        times = medians(
            {"ours": in_turn(function, copies(operand)), "copy": in_turn(jnp.negative, copies(w))},
            15,
        )
        share = (
            size((operand, jax.eval_shape(function, operand)))
            / times["ours"]
            / (2 * w.nbytes / times["copy"])
        )
        print(f"{name}: {share:.0%} of a copy's bandwidth", verdict(share, least=0.8), flush=True)


def main(arguments):
    if jax.default_backend() != "gpu":
        sys.exit("JAX sees no GPU; `python -m benchmarks sass` needs none")
    print(f"Timed on {jax.devices()[0].device_kind}, with jax {jax.__version__}.")
    deadline, failures = time.monotonic() + SECONDS, 0
    w = jax.random.normal(jax.random.key(0), (OUTPUTS, INPUTS), jnp.bfloat16)
    formats = arguments.only or sorted(
        selftest.FORMATS, key=lambda name: (name != "q4", name[-1] != "4")
    )
    for place, format in enumerate(formats):
        if time.monotonic() > deadline:
            sys.exit(f"out of time; name the rest to go on: {' '.join(formats[place:])}")
        for outcome in selftest.run([format]):
            failures += not outcome.passed
            print(outcome, flush=True)
        products(w, format, (1, 4, 16, 2048) if format == "q4" else (16,))
        if format == "q4":
            bandwidths(w)
    sys.exit(f"{failures} checks failed" if failures else 0)
