"""XLA's GPU compiler, in a process for each chip.

Mosaic keeps assembling for the first chip that it met, and prints its PTX from C++. So each chip
has a process of its own, which answers a module with all that the compiler printed.
"""

import atexit
import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from jax.extend.backend import get_compile_options
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jaxlib import xla_client

from benchmarks import chips

_END = "End of the compiler's output: "
_DUMPS = {f"MOSAIC_GPU_DUMP_{name}": "1" for name in ("PTX", "PTXAS", "HOST_LLVM")}

_processes = {}


class CompileError(Exception):
    pass


def _process_for(chip):
    if chip not in _processes:
        _processes[chip] = subprocess.Popen(
            [sys.executable, "-c", f"import {__name__} as it; it.serve({chip!r})"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parents[3],
            env=os.environ | _DUMPS | {"XLA_FLAGS": ""},  # The tests' flags lower optimization.
        )
    return _processes[chip]


@atexit.register
def _stop():
    for process in _processes.values():
        process.communicate()


def compile_module(chip, module):
    """The optimized HLO of a StableHLO module, and the dumps of kernels not compiled before."""
    process = _process_for(chip)
    print(json.dumps(module), file=process.stdin, flush=True)
    printed = []
    for line in process.stdout:
        if line.startswith(_END):
            answer = json.loads(line.removeprefix(_END))
            if "error" in answer:
                raise CompileError(answer["error"])
            return answer["hlo"], "".join(printed)
        printed.append(line)
    _processes.pop(chip).communicate()
    raise CompileError(f"the compiler crashed with status {process.returncode}")


def compile_options():
    return get_compile_options(1, 1, np.zeros((1, 1), int))


def serve(chip):
    [device] = chips.devices(chip)
    devices = xla_client.DeviceList((device,))
    context = mlir.make_ir_context()
    for line in sys.stdin:
        module = ir.Module.parse(json.loads(line), context)
        try:
            executable = device.client.compile(module, devices, compile_options())
            answer = {"hlo": executable.hlo_modules()[0].to_string()}
        except jax.errors.JaxRuntimeError as error:
            answer = {"error": str(error)}
        ctypes.CDLL(None).fflush(None)
        print(f"\n{_END}{json.dumps(answer)}", flush=True)
