"""Weights a bundle in the v5e compiler's schedule of the fused product, at 16 tokens."""

import os
import re
import tempfile
from collections import Counter
from pathlib import Path

import jax

import gizquant_jax as gq
from benchmarks import chips
from benchmarks.common import verdict
from gizquant_jax._ops import selftest

SIZE, LANES, TRIPS = 8192, 512, 4
"""A grid step takes all inputs of `LANES` rows, in `TRIPS` trips of its loop."""
BYTES_A_BUNDLE = 819e9 / 1.5e9
"""The v5e's memory bandwidth over its clock."""
TARGETS = {"q4": 700, "k4": 450, "w4": 450, "int4": 450}


def bundles_a_step(listing: str) -> int:
    """A listing marks each bundle with a `>` for every loop around it; the grid is the first."""
    depths = Counter(
        map(len, re.findall(r"(?m)^\s*(?:0x[0-9a-f]+|\d+)\s+(?:\w+)?\s*:\s*(>*)\s*\{", listing))
    )
    # W4 has a loop between the grid and the trips, which runs once unless a scale is negative.
    assert max(depths) in (2, 3), "the kernel's loops are no longer as this takes them to be"
    innermost = depths.pop(max(depths))
    return depths.total() - depths[0] + TRIPS * innermost


def main(arguments):
    print(f"Estimated from the schedule, not timed. Memory holds bf16 to {BYTES_A_BUNDLE / 2:.0f}.")
    with tempfile.TemporaryDirectory() as dump:
        os.environ["LIBTPU_INIT_ARGS"] = f"--xla_jf_dump_to={dump} --xla_jf_dump_llo_text=true"
        for format in arguments.only or selftest.FORMATS:
            q = chips.outline(format, SIZE, SIZE, "v5e")
            chips.compile_for("v5e", gq.linear, jax.ShapeDtypeStruct((16, SIZE), "bfloat16"), q)
            [listing] = (
                p
                for p in Path(dump).glob(f"*matmul_{format}*-final_bundles.txt")
                if "analysis" not in p.name
            )
            rate, limit = (
                SIZE * LANES / bundles_a_step(listing.read_text()),
                8 * BYTES_A_BUNDLE / q.bits_per_weight,
            )
            print(
                f"{format:6} {rate:5.0f} weights a bundle, memory limit {limit:4.0f}, "
                f"{min(rate, limit) / (BYTES_A_BUNDLE / 2):.2f}x bf16",
                verdict(rate, least=TARGETS.get(format)),
                flush=True,
            )
            for path in Path(dump).iterdir():
                path.unlink()
