"""Builds of `runner.cc` for CPUs and checks that this machine does not have by itself."""

import io
import math
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from gizquant_jax._backends.native import linear, sources

WARNINGS = ["-Wall", "-Wextra", "-Werror"]
_HANDLERS = ["linear", "encode", "viterbi", "trellis_linear"]
"""In the order of `runner.cc`."""
_DTYPES = [*linear.DTYPES, "int32"]
_UNITS = [Path(__file__).with_suffix(".cc"), *(p for p in sources.UNITS if p.name != "ffi.cc")]


def build(folder, compiler, *flags):
    """The path of the program. A warning fails the build."""
    command = [compiler, *sources.FLAGS, *WARNINGS, *flags, "-pthread"]
    command += [f"-I{sources.FOLDER}", f"-I{Path(__file__).parent}"]

    def compile_unit(unit):
        output = folder / f"{unit.stem}.o"
        subprocess.run([*command, "-c", unit, "-o", output], check=True)
        return output

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_unit, _UNITS))
    subprocess.run([*command, *objects, "-o", folder / "runner"], check=True)
    return folder / "runner"


def instruction_sets(command):
    return subprocess.check_output(command, text=True).split()


def _request(call):
    numbers = [_HANDLERS.index(call.handler)]
    for arrays in (call.operands, call.results):
        numbers.append(len(arrays))
        for array in arrays:
            numbers += [_DTYPES.index(array.dtype.name), *array.shape]
    numbers += [len(call.options), *call.options]
    parts = [np.array(numbers, np.int64), *call.operands]
    return b"".join(np.asarray(part).tobytes() for part in parts)


def run(command, instruction_set, calls):
    """The results of each call."""
    requests = b"".join(map(_request, calls))
    answers = io.BytesIO(subprocess.check_output([*command, instruction_set], input=requests))

    def read(result):
        data = answers.read(math.prod(result.shape) * result.dtype.itemsize)
        return np.frombuffer(data, result.dtype).reshape(result.shape)

    return [[read(result) for result in call.results] for call in calls]
