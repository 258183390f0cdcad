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
TIME_LIMIT_SECONDS = 420


def over_operands(function, operands, *shared):
    """One program that calls the function on each operand, so as not to time Python."""
    program = jax.jit(
        lambda operands, *shared: [function(*shared, operand) for operand in operands]
    )
    return functools.partial(program, operands, *shared)


def copies(tree):
    return [jax.tree.map(jnp.copy, tree) for _ in range(COPIES)]


def nbytes(tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def time_products(w, format, token_counts):
    q = gq.encode(w, format)
    dense = copies(w)
    packed = copies(q)
    transposed = copies(w.T)
    for tokens in token_counts:
        x = jax.random.normal(jax.random.key(1), (tokens, INPUTS), jnp.bfloat16)
        calls = {
            "ours": over_operands(functools.partial(gq.linear, implementation="pallas"), packed, x),
            "rows": over_operands(lambda x, w: x @ w.T, dense, x),
            "columns": over_operands(jnp.matmul, transposed, x),
        }
        times = medians(calls, 15)
        ratio = min(times["rows"], times["columns"]) / times["ours"]
        target = None
        if format == "q4":
            target = 3 if tokens <= 16 else 0.8
        print(
            f"{format:6} {tokens:4} tokens: {1e6 * times['ours'] / COPIES:7.1f} us, "
            f"{ratio:.2f}x bf16 (memory allows {16 / q.bits_per_weight:.2f}x)",
            verdict(ratio, least=target),
            flush=True,
        )


def time_bandwidths(w):
    q = gq.encode(w, "w4")
    jobs = {
        "rotation of 128": (functools.partial(gq.rotate, format="q4"), w),
        "rotation of 256": (functools.partial(gq.rotate, format="w4"), w),
        "INT8 decode": (gq.decode_int8, q),
        "relayout": (lambda codes: gq.relayout(q.replace(codes=codes), "tpu").codes, q.codes),
    }
    for name, (function, operand) in jobs.items():
        calls = {
            "ours": over_operands(function, copies(operand)),
            "copy": over_operands(jnp.negative, copies(w)),
        }
        times = medians(calls, 15)
        moved_bytes = nbytes(operand) + nbytes(jax.eval_shape(function, operand))
        copy_bandwidth = 2 * w.nbytes / times["copy"]
        share = moved_bytes / times["ours"] / copy_bandwidth
        print(f"{name}: {share:.0%} of a copy's bandwidth", verdict(share, least=0.8), flush=True)


def priority(format: str) -> tuple[bool, bool]:
    """Time may run out, so q4 comes first, and then the other formats of 4 bits."""
    return format != "q4", gq.formats.FORMATS[format].bits != 4


def main(arguments):
    if jax.default_backend() != "gpu":
        sys.exit("JAX sees no GPU; `python -m benchmarks sass` needs none")
    print(f"Timed on {jax.devices()[0].device_kind}, with jax {jax.__version__}.")
    deadline = time.monotonic() + TIME_LIMIT_SECONDS
    failures = 0
    w = jax.random.normal(jax.random.key(0), (OUTPUTS, INPUTS), jnp.bfloat16)
    formats = arguments.only or sorted(gq.formats.FORMATS, key=priority)
    for index, format in enumerate(formats):
        if time.monotonic() > deadline:
            sys.exit(f"out of time; name the rest to go on: {' '.join(formats[index:])}")
        for outcome in selftest.run([format]):
            print(outcome, flush=True)
            if not outcome.passed:
                failures += 1
        time_products(w, format, (1, 4, 16, 2048) if format == "q4" else (16,))
        if format == "q4":
            time_bandwidths(w)
    sys.exit(f"{failures} checks failed" if failures else 0)
