"""Moves between registers, between lanes, and to and from memory."""

import numpy as np

from tests.support.ptx.faults import NotModelled
from tests.support.ptx.instructions.table import SHARED, instruction
from tests.support.ptx.threads import DTYPES, U32, UNSIGNED, WARP

_KIND = r"(?P<kind>[bsu](?:8|16|32|64)|f32|f64)"
_SPACE = rf"(?:\.(?P<space>global|{SHARED}))?"
_CACHE_HINTS = r"(?:\.(?:nc|ca|cg|cs|wb|L[12]::\w+))*"
_VECTOR = r"(?:\.v[248])?"
_ORDER = r"(?:\.(?P<order>relaxed|acquire|release|acq_rel))?(?:\.(?:gpu|sys))?"
_MATRICES = rf"sync\.aligned(?:\.m8n8|\.x[124]){{2}}(?P<transposed>\.trans)?\.{SHARED}\.b16"

_REDUCTIONS = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "min.NaN": np.minimum,
    "max.NaN": np.maximum,
}
_ATOMICS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "exch": lambda old, new: new,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
}


def _names(operand):
    return operand if isinstance(operand, list) else [operand]


@instruction(r"mov\.(?P<kind>[bsu](?:16|32|64)|f32|f64|pred)")
@instruction(r"cvta(?:\.to)?\.(?:global|shared|param)\.(?P<kind>u64)")
def move(threads, out, source, *, kind):
    """The spaces do not overlap here, so an address is also a generic one."""
    dtype = DTYPES[kind]
    if isinstance(source, list):
        joined = threads.read_bytes(source, dtype.itemsize // len(source))
        threads.write(out, joined.view(dtype)[:, 0])
    elif isinstance(out, list):
        parts = UNSIGNED[dtype.itemsize // len(out)]
        threads.write_bytes(out, threads.read_bytes([source], dtype.itemsize), parts)
    else:
        threads.write(out, threads.read(source, dtype))


def _require_whole_warp(threads, members):
    if (threads.active(threads.read(members, U32)) != 0xFFFFFFFF).any():
        raise NotModelled("a part of a warp")


@instruction(r"elect\.sync", together=WARP)
def elect(threads, out, members):
    _require_whole_warp(threads, members)
    lane, is_elected = out.split("|")
    threads.write(lane, np.zeros(threads.count, U32))
    threads.write(is_elected, threads.lane == 0)


@instruction(r"shfl\.sync\.(?P<mode>idx|bfly|up|down)\.b32", together=WARP)
def shuffle(threads, out, source, operand, bounds, members, *, mode):
    _require_whole_warp(threads, members)
    lane = threads.lane
    operand, bounds = threads.read(operand, U32) & 31, threads.read(bounds, U32)
    segment = (bounds >> 8) & 31
    first = lane & segment
    limit = first | (bounds & 31 & ~segment)
    chosen = {
        "idx": first | (operand & ~segment),
        "bfly": lane ^ operand,
        "up": lane - operand,
        "down": lane + operand,
    }[mode]
    in_range = chosen >= limit if mode == "up" else chosen <= limit
    values = threads.read(source, U32)[threads.warp * WARP + np.where(in_range, chosen, lane)]
    for name, result in zip(out.split("|"), [values, in_range], strict=False):
        threads.write(name, result)


@instruction(r"redux\.sync\.(?P<name>add|min|max)\.(?P<kind>[su]32)", together=WARP)
@instruction(r"redux\.sync\.(?P<name>(?:min|max)(?:\.NaN)?)\.(?P<kind>f32)", together=WARP)
def reduce_lanes(threads, out, source, members, *, name, kind):
    _require_whole_warp(threads, members)
    by_warp = threads.read(source, DTYPES[kind]).reshape(-1, WARP)
    threads.write(out, _REDUCTIONS[name].reduce(by_warp, axis=1, dtype=by_warp.dtype).repeat(WARP))


@instruction(rf"ld\.param(?:::entry)?\.{_KIND}")
def load_parameter(threads, out, address, *, kind):
    if address.offset or "_param_" not in address.base:
        raise NotModelled("a load from within a parameter")
    threads.write(out, threads.read(address.base, DTYPES[kind]))


@instruction(rf"ld(?:\.volatile)?{_SPACE}{_CACHE_HINTS}{_VECTOR}\.{_KIND}")
def load(threads, out, address, *, space, kind):
    names, dtype = _names(out), DTYPES[kind.replace("f", "b")]
    data = threads.load(space, threads.address(address), dtype.itemsize * len(names))
    threads.write_bytes(names, data, dtype)


@instruction(rf"st(?:\.volatile)?{_SPACE}{_CACHE_HINTS}{_VECTOR}\.{_KIND}")
def store(threads, address, source, *, space, kind):
    data = threads.read_bytes(_names(source), DTYPES[kind].itemsize)
    threads.store(space, threads.address(address), data)


@instruction(rf"(?:atom|red){_ORDER}(?:\.global)?\.(?P<name>{'|'.join(_ATOMICS)})\.{_KIND}")
def atomic(threads, *operands, order, name, kind):
    """Threads that name one address take turns."""
    *out, address, operand = operands
    dtype, memory = DTYPES[kind], threads.global_memory
    addresses, operand = threads.address(address), threads.read(operand, dtype)
    memory.fence(
        threads.active(threads.block_in_grid),
        release=order in ("release", "acq_rel"),
        acquire=order in ("acquire", "acq_rel"),
    )
    before = np.zeros(threads.count, dtype)
    waiting = threads.active(threads.index)
    while len(waiting):
        _, first = np.unique(addresses[waiting], return_index=True)
        turn, waiting = waiting[first], np.delete(waiting, first)
        blocks = threads.block_in_grid[turn]
        before[turn] = memory.read(addresses[turn], dtype.itemsize, blocks).view(dtype)[:, 0]
        after = _ATOMICS[name](before[turn], operand[turn])
        memory.write(addresses[turn], after[:, None].view(np.uint8), blocks, atomic=True)
    if out:
        threads.write(out[0], before)


# Lane `8 * m + r` names row `r` of matrix `m`. Of each matrix, lane `4 * r + c` has pair `c` of
# row `r` in a register.


@instruction(rf"ldmatrix\.{_MATRICES}", together=WARP)
def load_matrices(threads, out, address, *, transposed):
    names, everyone = _names(out), threads.mask
    threads.activate(everyone & (threads.lane < 8 * len(names)))
    rows = threads.load("shared", threads.address(address), 16)
    threads.activate(everyone)
    matrices = rows.view(np.uint16).reshape(-1, 4, 8, 8)
    matrices = matrices.swapaxes(2, 3) if transposed else matrices
    for index, name in enumerate(names):
        threads.write(name, matrices[:, index].flatten().view(U32))


@instruction(rf"stmatrix\.{_MATRICES}", together=WARP)
def store_matrices(threads, address, source, *, transposed):
    names, everyone = _names(source), threads.mask
    matrices = np.zeros((threads.count // WARP, 4, 8, 8), np.uint16)
    for index, name in enumerate(names):
        matrices[:, index] = threads.read(name, U32).view(np.uint16).reshape(-1, 8, 8)
    matrices = matrices.swapaxes(2, 3) if transposed else matrices
    threads.activate(everyone & (threads.lane < 8 * len(names)))
    threads.store("shared", threads.address(address), matrices.reshape(-1, 8).view(np.uint8))
    threads.activate(everyone)


@instruction(r"prefetch\.(?:tensormap|global\.L2)")
@instruction(r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32")
def hint(threads, operand):
    """These change only how fast a kernel runs."""
