"""Launches, and instructions per weight in the main loop, of each GPU's product at 16 tokens."""

import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax

import gizquant_jax as gq
from benchmarks import chips
from benchmarks.common import verdict
from gizquant_jax.models._architectures import LLAMA
from gizquant_jax.models._compiling import compiled
from gizquant_jax.models._config import Config
from gizquant_jax.models._decoder import built_in
from gizquant_jax.models._protocol import Span, chained
from gizquant_jax.pallas.gpu import assembly, matmul, schedule
from gizquant_jax.pallas.gpu_target import GpuTarget

TOKENS, OUTPUTS, INPUTS = 16, 8192, 28672
BLOCK = "block"
"""In place of a format, this counts the launches of a decoder's whole block."""
FORMATS = ("q4", "k4", "w4", "uint4:block_size=128", "nf4", "mxfp4", "nvfp4", "t4", BLOCK)
"""Unless others are named."""

MOST_INSTRUCTIONS = {"q4": 3.5, "k4": 4.68, "w4": 5.54}
MOST_ON_H100 = MOST_INSTRUCTIONS | {"q4": 3.2, "t4": 5.5}
MOST_LAUNCHES = {"q4": 2, "k4": 2}


def main_loop(listing: str) -> list[str]:
    """The shortest stretch that a branch repeats and that has all the matrix instructions."""
    instructions = []
    label_positions = {}
    loops = []
    for label, instruction in re.findall(r"(?m)^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/ +(.*)", listing):
        if label:
            label_positions[label] = len(instructions)
            continue
        instructions.append(instruction)
        branch = re.match(r"(?:@\S+ )?BRA.*?(\.L_x_\d+)", instruction)
        if branch and branch[1] in label_positions:
            loops.append(instructions[label_positions[branch[1]] :])
    products = count_products(instructions)
    return min((loop for loop in loops if count_products(loop) == products), key=len)


def count_products(instructions: list[str]) -> int:
    return sum(bool(re.search(r"\bHG?MMA", instruction)) for instruction in instructions)


def weights_per_trip(chip: str, q: gq.Quantized) -> int:
    """What each thread decodes in one trip round the main loop."""
    target = GpuTarget(chips.GPUS[chip].capability, chips.GPUS[chip].cores)
    dtype = matmul.operand_dtype(q, "bfloat16")
    operands = jax.eval_shape(lambda q: matmul.weight_operands(q, dtype), q)
    pipeline = schedule.choose(q, operands, TOKENS, dtype, target).pipeline
    return pipeline.threads.rows * pipeline.chunk_inputs // assembly.THREADS


def report(chip: str, format: str, dump: Path) -> None:
    x = jax.ShapeDtypeStruct((TOKENS, INPUTS), "bfloat16")
    q = chips.abstract_weight(format, OUTPUTS, INPUTS, chip)
    launch_count = len(chips.launches(chips.compile_for(chip, gq.linear, x, q).as_text()))
    listing, ptxas_output = (
        next(text for path in dump.glob(pattern) if "gizquant_matmul" in (text := path.read_text()))
        for pattern in ("*.sass*", "*.ptxas")
    )
    spilled = max(map(int, re.findall(r"(\d+) bytes spill", ptxas_output)))
    registers = re.search(r"Used (\d+) registers", ptxas_output)[1]
    rate = len(main_loop(listing)) / weights_per_trip(chip, q)
    most = (MOST_ON_H100 if chip == "h100" else MOST_INSTRUCTIONS).get(format)
    findings = [
        f"{rate:.2f} instructions a weight {verdict(rate, most=most)}",
        f"{launch_count} launches {verdict(launch_count, most=MOST_LAUNCHES.get(format))}",
        f"{registers} registers, {spilled} bytes spilled",
    ]
    print(f"{chip} {format}:", "; ".join(map(str.strip, findings)), flush=True)


def report_block(chip: str) -> None:
    """One token through a block of SmolLM2-1.7B in q4, with a q8 cache."""
    width, hidden, heads = 2048, 8192, 32
    config = Config(LLAMA, 1, width, hidden, heads, heads, width // heads, 8192, 1e-5)
    shapes = {f"attn_{name}": (width, width) for name in ("q", "k", "v", "output")}
    shapes |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    params = {
        f"{name}.weight": chips.abstract_weight("q4", *shape, chip)
        for name, shape in shapes.items()
    }
    norm = jax.ShapeDtypeStruct((width,), "bfloat16")
    params |= {"attn_norm.weight": norm, "ffn_norm.weight": norm}
    decoder, one = built_in(config), jax.ShapeDtypeStruct((1,), "int32")
    cache = jax.eval_shape(lambda: decoder.cache(0, 1, 1024, "q8"))
    x = jax.ShapeDtypeStruct((1, 1, width), "bfloat16")
    block = compiled(chained(decoder.blocks[0]))
    hlo = chips.compile_for(chip, block, params, x, Span(one, one), cache).as_text()
    # `generate` donates the cache, and so has none of these copies.
    launches = [launch for launch in chips.launches(hlo) if not launch.endswith(" copy")]
    products = sum(launch.endswith("custom-call") for launch in launches)
    print(f"{chip} block: {len(launches)} launches, of which {products} are products", flush=True)


def report_chip(chip: str, formats: list[str]) -> None:
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program dumps nothing.
    with tempfile.TemporaryDirectory() as dump:
        os.environ.update(
            MOSAIC_GPU_DUMP_TO=dump, MOSAIC_GPU_DUMP_PTXAS="1", MOSAIC_GPU_DUMP_SASS="1"
        )
        for format in formats:
            if format == BLOCK:
                report_block(chip)
            else:
                report(chip, format, Path(dump))
            for path in Path(dump).iterdir():
                path.unlink()


def main(arguments):
    print(f"{OUTPUTS} x {INPUTS}. Counted in the compiler's output, not timed.", flush=True)
    named_chips = [word for word in arguments.only if word in chips.GPUS]
    formats = [word for word in arguments.only if word not in chips.GPUS]
    # Mosaic keeps assembling for the first chip that it met, so each gets a new process.
    spawning = multiprocessing.get_context("spawn")
    for chip in named_chips or chips.GPUS:
        with ProcessPoolExecutor(1, spawning) as process:
            process.submit(report_chip, chip, formats or FORMATS).result()
