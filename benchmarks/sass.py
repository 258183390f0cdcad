"""Instructions a weight in the main loop of the H100's fused product, at 16 tokens."""

import os
import re
import tempfile
from pathlib import Path

import jax

import gizquant_jax as gq
from benchmarks import chips
from benchmarks.common import verdict
from gizquant_jax._ops import selftest

TARGETS = {"q4": 4, "k4": 6, "w4": 6}
WEIGHTS_A_WGMMA = 64 * 16 // 128
"""What each of a warpgroup's threads brings to one product."""


def main_loop(listing: str) -> list[str]:
    """The shortest stretch that a conditional branch repeats and that feeds the matrix cores."""
    code, labels, loops = [], {}, []
    for label, text in re.findall(r"(?m)^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/ +(.*)", listing):
        if label:
            labels[label] = len(code)
            continue
        code.append(text)
        jump = re.match(r"@\S+ BRA.*?(\.L_x_\d+)", text)
        if jump and jump[1] in labels:
            loops.append(code[labels[jump[1]] :])
    return min((loop for loop in loops if any("GMMA" in text for text in loop)), key=len)


def main(arguments):
    print("Counted in the compiler's output, not timed.")
    with tempfile.TemporaryDirectory() as dump:
        os.environ.update(
            MOSAIC_GPU_DUMP_TO=dump, MOSAIC_GPU_DUMP_PTXAS="1", MOSAIC_GPU_DUMP_SASS="1"
        )
        for format in arguments.only or selftest.FORMATS:
            x = jax.ShapeDtypeStruct((16, 28672), "bfloat16")
            chips.compile_for("h100", gq.linear, x, chips.outline(format, 8192, 28672, "h100"))
            [listing] = (
                text
                for path in Path(dump).glob("*.sass*")
                if "gizquant_matmul" in (text := path.read_text())
            )
            reports = "".join(path.read_text() for path in Path(dump).glob("*.ptxas"))
            spilled = max(map(int, re.findall(r"(\d+) bytes spill", reports)))
            loop = main_loop(listing)
            products = sum("GMMA" in text for text in loop)
            rate = len(loop) / (products * WEIGHTS_A_WGMMA)
            print(
                f"{format:6} {rate:5.2f} instructions a weight, {products} wgmma a trip, "
                f"{spilled} bytes spilled",
                verdict(rate, most=TARGETS.get(format)),
                flush=True,
            )
            for path in Path(dump).iterdir():
                path.unlink()
