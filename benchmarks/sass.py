"""Instructions per weight in the main loop of the H100's fused product, at 16 tokens."""

import os
import re
import tempfile
from pathlib import Path

import jax

import gizquant_jax as gq
from benchmarks import chips
from benchmarks.common import verdict

TARGETS = {"q4": 4, "k4": 6, "w4": 6}
WEIGHTS_PER_WGMMA = 64 * 16 // 128
"""What each of a warpgroup's threads brings to one product."""


def main_loop(listing: str) -> list[str]:
    """The shortest stretch that a conditional branch repeats and that feeds the matrix cores."""
    instructions = []
    label_positions = {}
    loops = []
    for label, instruction in re.findall(r"(?m)^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/ +(.*)", listing):
        if label:
            label_positions[label] = len(instructions)
            continue
        instructions.append(instruction)
        branch = re.match(r"@\S+ BRA.*?(\.L_x_\d+)", instruction)
        if branch and branch[1] in label_positions:
            loops.append(instructions[label_positions[branch[1]] :])
    return min(filter(count_wgmma, loops), key=len)


def count_wgmma(instructions: list[str]) -> int:
    return sum("GMMA" in instruction for instruction in instructions)


def report(format: str, dump: Path) -> None:
    x = jax.ShapeDtypeStruct((16, 28672), "bfloat16")
    chips.compile_for("h100", gq.linear, x, chips.abstract_weight(format, 8192, 28672, "h100"))
    listings = [path.read_text() for path in dump.glob("*.sass*")]
    [listing] = (text for text in listings if "gizquant_matmul" in text)
    ptxas_output = "".join(path.read_text() for path in dump.glob("*.ptxas"))
    spilled = max(map(int, re.findall(r"(\d+) bytes spill", ptxas_output)))
    loop = main_loop(listing)
    products = count_wgmma(loop)
    rate = len(loop) / (products * WEIGHTS_PER_WGMMA)
    print(
        f"{format:6} {rate:5.2f} instructions a weight, {products} wgmma a trip, "
        f"{spilled} bytes spilled",
        verdict(rate, most=TARGETS.get(format)),
        flush=True,
    )


def main(arguments):
    print("Counted in the compiler's output, not timed.")
    with tempfile.TemporaryDirectory() as dump:
        os.environ.update(
            MOSAIC_GPU_DUMP_TO=dump, MOSAIC_GPU_DUMP_PTXAS="1", MOSAIC_GPU_DUMP_SASS="1"
        )
        for format in arguments.only or gq.formats.FORMATS:
            report(format, Path(dump))
            for path in Path(dump).iterdir():
                path.unlink()
