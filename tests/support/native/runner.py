"""Builds of `runner.cc` for CPUs and checks that this machine does not have by itself."""

import io
import math
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from gizquant_jax._backends.native import sources
from gizquant_jax._backends.native.library import named_arrays

WARNINGS = ["-Wall", "-Wextra", "-Werror"]
_DTYPES = [
    "float32",
    "bfloat16",
    "float16",
    "float8_e4m3fn",
    "int8",
    "uint8",
    "uint16",
    "uint32",
    "int32",
]
"""In the order of `DType`."""
_UNITS = [*(p for p in sources.UNITS if p.name != "ffi.cc"), Path(__file__).with_suffix(".cc")]


def build(folder, compiler, *flags, rest_from=None):
    """The path of the program. A warning fails the build.

    Given another build for Arm, this compiles only neon.cc and takes the other objects from there.
    """
    command = [compiler, *sources.FLAGS, *WARNINGS, *flags, "-pthread"]
    command += [f"-I{sources.FOLDER}", f"-I{Path(__file__).parent}"]

    def compile_unit(unit):
        output = folder / f"{unit.stem}.o"
        if rest_from and unit.name != "neon.cc":
            return rest_from.with_name(output.name)
        # Only the kernels are worth the time that optimizing takes.
        level = [] if unit.parent.name == "isa" else ["-O0"]
        subprocess.run([*command, *level, "-c", unit, "-o", output], check=True)
        return output

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_unit, _UNITS))
    subprocess.run([*command, *objects, "-o", folder / "runner"], check=True)
    return folder / "runner"


def instruction_sets(command):
    return subprocess.check_output(command, text=True).split()


def _request(call, instruction_set):
    """The options, the number of arrays, and a line for each array, then any operand's bytes."""

    def line(*words):
        return " ".join(map(str, words)).encode() + b"\n"

    def record(name, array):
        *stack, height, width = array.shape
        roles = int(name in call.operands), int(name in call.results)
        header = line(
            name, _DTYPES.index(array.dtype.name), math.prod(stack), height, width, *roles
        )
        return header + (np.asarray(array).tobytes() if name in call.operands else b"")

    # A result with an operand's name is that operand.
    arrays = named_arrays(call.operands | call.results | call.operands)
    records = [record(name, array) for name, array in arrays]
    return b"".join([line(call.options_text(instruction_set)), line(len(arrays)), *records])


def run(command, instruction_set, calls):
    """The results of each call."""
    requests = b"".join(_request(call, instruction_set) for call in calls)
    answers = io.BytesIO(subprocess.check_output([*command, "answer"], input=requests))

    def read(result):
        data = answers.read(math.prod(result.shape) * result.dtype.itemsize)
        return np.frombuffer(data, result.dtype).reshape(result.shape)

    return [[read(result) for _, result in named_arrays(call.results)] for call in calls]
