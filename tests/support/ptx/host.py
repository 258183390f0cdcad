"""How a kernel is launched, found by following the straight-line LLVM of Mosaic's host function."""

import itertools
import re

from tests.support.ptx.faults import NotModelled
from tests.support.ptx.instructions.copies import TensorMap
from tests.support.ptx.launching import Launch
from tests.support.ptx.memory import BUFFER_BITS

_ITEMSIZES = {1: 1, 2: 2, 3: 4, 4: 8, 5: 2, 6: 4, 7: 2, 9: 4, 10: 8}
"""By the numbers that Mosaic gives to types."""

_MAX_BUFFERS = 64
_STATEMENT = re.compile(r"\s*(?:(%\d+) = )?(\w+) (.*)")
_NOISE = re.compile(r"{.*?}|, align \d+|inbounds |nuw |nsw | to \w+|\w+ @\w+\(|\)")


def _size_of(kind):
    if array := re.fullmatch(r"\[(\d+) x (.*)]", kind):
        return int(array[1]) * _size_of(array[2])
    return 8 if kind == "ptr" else int(kind[1:]) // 8


class _Host:
    """A structure is a dictionary, and memory holds whole values by their addresses."""

    def __init__(self):
        # One of the function's arguments points to the buffers' addresses.
        self.values = {"%0": 0, "%1": 0, "%2": 0}
        self.memory = {8 * index: (index + 1) << BUFFER_BITS for index in range(_MAX_BUFFERS)}
        self.tensor_maps = {}

    def operand(self, field):
        word = field.split()[-1] if field else ""
        return int(word) if re.fullmatch(r"-?\d+", word) else self.values.get(word, {})

    def array(self, address, length, itemsize=8):
        return [self.memory[address + itemsize * index] for index in range(length)]

    def evaluate(self, name, kind, operands):
        match name, operands:
            case "alloca", _:
                return len(self.values) << 16
            case "getelementptr", [_, base, index, *fields]:
                # A structure's fields only need addresses of their own.
                return base + index * (_size_of(kind) if kind else 0) + 8 * sum(fields)
            case "insertvalue", [structure, value, *path]:
                return structure | {tuple(path): value}
            case "extractvalue", [structure, *path]:
                return structure[tuple(path)]
            case "load", [_, address] if kind.endswith("x i8]"):
                return address  # Tensor maps are known by their address, wherever they are copied.
            case "load", [_, address]:
                return self.memory.get(address)
            case "add", [a, b]:
                return a + b
            case "mul", [a, b]:
                return a * b
            case "ptrtoint" | "inttoptr", [value]:
                return value
        raise NotModelled(f"the host's {name}")

    def add_tensor_map(self, address, base, kind, rank, sizes, strides, swizzle, box):
        sizes, strides, box = (self.array(at, rank) for at in (sizes, strides, box))
        self.tensor_maps[address] = TensorMap(base, _ITEMSIZES[kind], sizes, strides, swizzle, box)
        self.tensor_maps[address].check()

    def parameters(self, count, addresses, sizes):
        """One with a size of its own holds tensor maps."""
        pairs = zip(self.array(addresses, count), self.array(sizes, count, 4), strict=True)
        return [address if size else self.memory[address] for address, size in pairs]

    def parameters_before_jax_0_12(self, addresses):
        places = itertools.takewhile(self.memory.__contains__, itertools.count(addresses, 8))
        return [self.memory[self.memory[place]] for place in places]

    def launch(self, operands, parameters):
        grid, cluster, block, shared_bytes = (
            operands[1:4],
            operands[4:7],
            operands[7:10],
            operands[10],
        )
        if max(*cluster, *block[1:]) > 1:
            raise NotModelled("clusters, or blocks with several axes")
        return Launch(tuple(grid), block[0], shared_bytes, parameters, self.tensor_maps)


def launch_of(llvm):
    host = _Host()
    body = re.search(r"(?s)define \w+ @.*?{\n(.*?)\n  ret", llvm)[1]
    for line in body.splitlines():
        out, name, rest = _STATEMENT.match(line).groups()
        fields = [field.strip() for field in _NOISE.sub("", rest).split(",")]
        operands = [host.operand(field) for field in fields]
        if "@mosaic_gpu_build_kernel_spec" in line:
            return host.launch(operands, host.parameters(*operands[12:15]))
        if "@mosaic_gpu_launch_kernel" in line:
            return host.launch(operands, host.parameters_before_jax_0_12(operands[13]))
        if "@mosaic_gpu_init_tma_desc" in line:
            host.add_tensor_map(*operands)
        elif name == "store":
            host.memory[operands[1]] = operands[0]
        else:
            host.values[out] = host.evaluate(name, fields[0], operands)
    raise NotModelled("a host function that launches nothing")
