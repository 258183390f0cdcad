"""Whole programs: lowered for a GPU, then run on the CPU with each kernel replaced by its PTX."""

import functools
import hashlib
import math
import re
from pathlib import Path
from typing import NamedTuple

import filelock
import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jaxlib import xla_client

from benchmarks import chips
from tests.support.ptx import compiling, host, launching, parsing
from tests.support.ptx.faults import require
from tests.support.ptx.memory import Buffer, Garbage
from tests.support.ptx.threads import DTYPES

_MLIR_TYPES = {"i": "s", "ui": "u", "f": "f", "bf": "bf"}
_FLOAT8_TYPES = {"f8E4M3FN": "e4m3", "f8E5M2": "e5m2"}

_dumps = {}


class CompiledKernel(NamedTuple):
    """What the compiler printed: the PTX, the report of `ptxas`, and the host function."""

    dump: str

    @property
    def name(self):
        return re.search(r"\.entry (\w+?)_mosaic_gpu_kernel", self.dump)[1]

    @property
    def spilled_bytes(self):
        return max(map(int, re.findall(r"(\d+) bytes spill", self.dump)))


def _kernel_calls(module):
    calls = []

    def visit(operation):
        is_call = operation.name == "stablehlo.custom_call"
        if is_call and operation.attributes["call_target_name"].value.startswith("mosaic_gpu"):
            calls.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return calls


def _alone(call):
    """A module of this one call, so that XLA has nothing else to compile."""
    with call.context, ir.Location.unknown():
        module = ir.Module.create()
        inputs = [operand.type for operand in call.operands]
        outputs = [result.type for result in call.results]
        with ir.InsertionPoint(module.body):
            main = func.FuncOp("main", (inputs, outputs))
        with ir.InsertionPoint(main.add_entry_block()):
            attributes = {name: call.attributes[name] for name in call.attributes}
            copy = ir.Operation.create(call.name, outputs, list(main.arguments), attributes)
            func.ReturnOp(list(copy.results))
        return str(module)


def _dump_of(module, chip):
    """The dumps are kept beside JAX's own compiled programs."""
    key = hashlib.sha256(f"{jax.__version__} {chip} {module}".encode()).hexdigest()
    folder = jax.config.jax_compilation_cache_dir
    path = Path(folder, f"ptx-{key}") if folder else None
    if key not in _dumps and path:
        with filelock.FileLock(Path(folder, "ptx.lock")):
            if path.exists():
                _dumps[key] = path.read_text()
    if key not in _dumps:
        _, dump = compiling.compile_module(chip, module)
        assert dump.count(".entry") == 1, "expected the dump of one kernel"
        _dumps[key] = dump
        if path:
            with filelock.FileLock(Path(folder, "ptx.lock")):
                path.write_text(dump)
    return _dumps[key]


def _compiled(call, chip):
    dump = _dump_of(_alone(call), chip)
    launch = host.launch_of(dump)
    require(max(launch.grid[1:]) < 1 << 16, f"CUDA refuses the grid {launch.grid}")
    fits = launch.shared_bytes <= chips.GPUS[chip].shared_bytes
    require(fits, f"more shared memory than the {chip} has")
    return CompiledKernel(dump)


def _shape_and_dtype(value):
    name = str(value.type.element_type)
    if name in _FLOAT8_TYPES:
        return value.type.shape, DTYPES[_FLOAT8_TYPES[name]]
    letters, bits = re.fullmatch(r"(\D+)(\d+)", name).groups()
    return value.type.shape, DTYPES[_MLIR_TYPES[letters] + bits]


class _Callback:
    """Stands in for one kernel. XLA would turn an exception into text, so it is kept for later."""

    def __init__(self, call, dump, garbage):
        self.garbage = garbage
        self.kernel = parsing.parse(dump)
        self.results = [_shape_and_dtype(result) for result in call.results]
        self.launch = host.launch_of(dump)
        aliases = re.findall(
            r"output_tuple_indices = \[(\d*)],\s+operand_index = (\d+)",
            str(call.attributes.get("output_operand_aliases", "")),
        )
        self.aliases = {int(result or 0): int(operand) for result, operand in aliases}
        self.error = None

    def __call__(self, *arrays):
        contents = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
        inputs = [
            Buffer(data.size, self.garbage, data, writable=index in self.aliases.values())
            for index, data in enumerate(contents)
        ]
        outputs = [
            Buffer(math.prod(shape) * dtype.itemsize, self.garbage) for shape, dtype in self.results
        ]
        for result, operand in self.aliases.items():
            outputs[result] = inputs[operand]
        try:
            launching.run(self.kernel, self.launch, inputs + outputs, self.garbage)
        except Exception as error:
            error.add_note(f"in {self.kernel.name}")
            self.error = self.error or error
        if not all(buffer.defined[: buffer.size].all() for buffer in outputs):
            self.garbage.sightings.add(f"{self.kernel.name} leaves some of its result unwritten")
        return tuple(
            buffer.data[: buffer.size].view(dtype).reshape(shape)
            for buffer, (shape, dtype) in zip(outputs, self.results, strict=True)
        )


def _redirect(call, index):
    """Make a kernel's call one of the Python callback with this index."""
    with call.context:
        number = ir.IntegerAttr.get(ir.IntegerType.get_unsigned(64), index)
        call.attributes["call_target_name"] = ir.StringAttr.get("xla_ffi_python_cpu_callback")
        call.attributes["mhlo.backend_config"] = ir.DictAttr.get({"index": number})
        call.attributes["output_operand_aliases"] = ir.ArrayAttr.get([])


def execute(function, *args, chip, edit=None, vary_garbage=True):
    """`function(*args)` as a GPU of `benchmarks.chips.GPUS` would compute it, in NumPy arrays.

    The function is lowered for that chip, so it makes the choices that it would make there. What
    lies between its kernels runs on XLA's CPU backend. `edit` may rewrite each kernel's PTX.

    Uninitialised memory holds NaN. If any was used, `vary_garbage` runs the program again with
    zeros there, and the results must be the same.
    """
    # A wrapper is new to JAX's caches, so the module is ours to change.
    lowered = chips.lower_for(chip, functools.partial(function), *args)
    module = lowered.compiler_ir()
    garbage = Garbage(0xFF)  # NaN in every float type.
    callbacks = []
    for index, call in enumerate(_kernel_calls(module)):
        dump = _compiled(call, chip).dump
        callbacks.append(_Callback(call, edit(dump) if edit else dump, garbage))
        _redirect(call, index)
    assert callbacks, f"the program has no kernel for the {chip}"

    cpu = jax.devices("cpu")[0]
    executable = cpu.client.compile_and_load(
        module, xla_client.DeviceList((cpu,)), compiling.compile_options(), callbacks
    )
    constants = lowered._lowering.const_args  # JAX passes the large ones as arguments.
    leaves = [jax.device_put(leaf, cpu) for leaf in jax.tree.leaves((constants, args))]

    def run():
        outputs = [np.asarray(output) for output in executable.execute(leaves)]
        for callback in callbacks:
            if callback.error:
                raise callback.error
        return outputs

    outputs = run()
    if garbage.sightings and vary_garbage:
        garbage.byte = 0
        same = [a.tobytes() == b.tobytes() for a, b in zip(outputs, run(), strict=True)]
        require(same, f"the result depends on uninitialised memory: {sorted(garbage.sightings)}")
    return jax.tree.unflatten(jax.tree.structure(lowered.out_info), outputs)


def kernels(function, *args, chip):
    """Compiles a program's Mosaic kernels, and nothing else. The arguments may be abstract."""
    module = chips.lower_for(chip, function, *args).compiler_ir()
    return [_compiled(call, chip) for call in _kernel_calls(module)]


def launches(function, *args, chip):
    """The operations of the compiled program that start work on the GPU, as lines of HLO."""
    module = chips.lower_for(chip, function, *args).compiler_ir()
    for call in _kernel_calls(module):
        _compiled(call, chip)  # Only a kernel's first compilation prints it.
    hlo, _ = compiling.compile_module(chip, str(module))
    return chips.launches(hlo)
