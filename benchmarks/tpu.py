"""Weights per bundle in the v5e compiler's schedule of the fused product, at 16 tokens."""

import os
import re
import tempfile
from collections import Counter
from pathlib import Path

import jax

import gizquant_jax as gq
from benchmarks import chips
from benchmarks.common import verdict
from gizquant_jax.pallas import common

SIZE, LANES, TRIPS = 8192, 512, 4
"""A grid step takes all inputs of `LANES` rows, in `TRIPS` trips of its loop."""
BYTES_PER_BUNDLE = 819e9 / 1.5e9
"""The v5e's memory bandwidth over its clock."""
BF16_RATE = BYTES_PER_BUNDLE / 2
"""The dense weights that memory delivers in the time of one bundle."""
TARGETS = {"q4": 700, "k4": 450, "w4": 450, "int4": 450}


_BUNDLE = re.compile(r"(?m)^\s*(?:0x[0-9a-f]+|\d+)\s+(?:\w+)?\s*:\s*(>*)\s*\{")


def bundles_per_step(listing: str) -> int:
    """A listing marks each bundle with a `>` for every loop around it; the grid is the first."""
    bundles_by_depth = Counter(len(marks) for marks in _BUNDLE.findall(listing))
    deepest = max(bundles_by_depth)
    # W4 has a loop between the grid and the trips, which runs once unless a scale is negative.
    assert deepest in (2, 3), "the kernel's loops are no longer as this takes them to be"
    once_per_step = sum(bundles_by_depth[depth] for depth in range(1, deepest))
    return once_per_step + TRIPS * bundles_by_depth[deepest]


def report(format: str, dump: Path) -> None:
    q = chips.abstract_weight(format, SIZE, SIZE, "v5e")
    chips.compile_for("v5e", gq.linear, jax.ShapeDtypeStruct((16, SIZE), "bfloat16"), q)
    listings = dump.glob(f"*matmul_{format}*-final_bundles.txt")
    [listing] = (path for path in listings if "analysis" not in path.name)
    rate = SIZE * LANES / bundles_per_step(listing.read_text())
    memory_limit = 8 * BYTES_PER_BUNDLE / q.bits_per_weight
    print(
        f"{format:6} {rate:5.0f} weights a bundle, memory limit {memory_limit:4.0f}, "
        f"{min(rate, memory_limit) / BF16_RATE:.2f}x bf16",
        verdict(rate, least=TARGETS.get(format)),
        flush=True,
    )


def main(arguments):
    print(f"Estimated from the schedule, not timed. Memory holds bf16 to {BF16_RATE:.0f}.")
    formats = gq.formats.FORMATS
    with_kernels = [name for name, scheme in formats.items() if not common.unsupported(scheme)]
    with tempfile.TemporaryDirectory() as dump:
        os.environ["LIBTPU_INIT_ARGS"] = f"--xla_jf_dump_to={dump} --xla_jf_dump_llo_text=true"
        for format in arguments.only or with_kernels:
            report(format, Path(dump))
            for path in Path(dump).iterdir():
                path.unlink()
