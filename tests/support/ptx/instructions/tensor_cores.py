"""`mma` and `wgmma`. One instruction's products are summed in float32, which is exact for INT8.

Both give a warp 16 rows. Lane `4 * g + t` has rows `g` and `g + 8`, and of each 16 bytes along a
row the `t`th four. Of each 8 columns of the result, it has `2 * t` and `2 * t + 1`.
"""

import numpy as np

from tests.support.ptx.faults import NotModelled, forbid, require
from tests.support.ptx.instructions.copies import swizzled
from tests.support.ptx.instructions.integers import saturated
from tests.support.ptx.instructions.table import instruction
from tests.support.ptx.threads import DTYPES, PREDICATE, S32, U32, UNSIGNED, WARP, WARPGROUP

_OPERAND = r"b?f16|[su]8|e4m3|e5m2"
_TYPES = rf"(?P<total>f32|s32)\.(?P<left>{_OPERAND})\.(?P<right>{_OPERAND})"
_SATURATE = r"(?P<saturate>\.satfinite)?"
_SWIZZLES = {1: 128, 2: 64, 3: 32}


def _numbers(data, kind):
    return np.ascontiguousarray(data).view(DTYPES[kind]).astype(np.float32)


def _left_operand(threads, names, kind):
    """`[warps, 16, k]`."""
    # The axes are: warp, g, t, 16 bytes along k, upper or lower rows, byte.
    data = threads.read_bytes(names).reshape(-1, 8, 4, len(names) // 2, 2, 4)
    return _numbers(data.transpose(0, 4, 1, 3, 2, 5).reshape(len(data), 16, -1), kind)


def _right_operand(threads, names, kind):
    """`[warps, 8, k]`. Lane `4 * g + t` has column `g`."""
    data = threads.read_bytes(names).reshape(-1, 8, 4, len(names), 4)
    return _numbers(data.swapaxes(2, 3).reshape(len(data), 8, -1), kind)


def _as_registers(product):
    """`[warps, 16, n]` as `[registers, threads]`."""
    warps, _, columns = product.shape
    parts = product.reshape(warps, 2, 8, columns // 8, 4, 2)
    return parts.transpose(3, 1, 5, 0, 2, 4).reshape(-1, warps * WARP)


def _accumulated(before, product, saturate):
    if before.dtype == np.float32:
        return before + product
    sums = before + product.astype(np.int64)
    return saturated(sums, S32) if saturate else sums.astype(S32)


@instruction(
    rf"mma\.sync\.aligned\.m16n8k(?P<depth>8|16|32)\.row\.col{_SATURATE}\.{_TYPES}\.(?P=total)",
    together=WARP,
)
def mma(threads, out, a, b, addends, *, depth, saturate, total, left, right):
    a, b = _left_operand(threads, a, left), _right_operand(threads, b, right)
    require(a.shape[2] == b.shape[2] == int(depth), "operands of another shape")
    before = np.stack([threads.read(name, DTYPES[total]) for name in addends])
    sums = _accumulated(before, _as_registers(a @ b.swapaxes(1, 2)), saturate)
    for name, values in zip(out, sums, strict=True):
        threads.write(name, values)


def _shared_operand(threads, descriptor, rows, kind, transposed):
    """Starts to read `[warpgroups, rows, k]` for the active warpgroups. Also gives its pieces."""
    descriptors = threads.active(threads.read(descriptor, UNSIGNED[8])).reshape(-1, WARPGROUP)
    require(descriptors == descriptors[:, :1], "a descriptor differs within a warpgroup")
    form = int(descriptors[0, 0]) >> 16
    span = _SWIZZLES.get(form >> 46)
    if span is None or (form >> 33) & 7 or (descriptors[:, 0] >> 16 != form).any():
        raise NotModelled("a descriptor without a swizzle or with a base offset")
    leading, stride = (form & 0x3FFF) << 4, ((form >> 16) & 0x3FFF) << 4
    if transposed:  # Only 16-bit types can be, so k is 16.
        k, across = np.ogrid[:16, 0 : 2 * rows : 16]
        offsets = across // span * leading + across % span + k // 8 * stride + k % 8 * span
    else:
        row, along = np.ogrid[:rows, 0:32:16]
        offsets = row // 8 * stride + row % 8 * span + along
    starts = (descriptors[:, :1, None] & 0x3FFF).astype(np.int64) << 4
    warps = threads.active(threads.warp)[::WARP].reshape(-1, 4, 1, 1)
    pieces = threads.shared.locate(swizzled(starts + offsets, span)[:, None], 16, warps[:, :1])
    data = threads.shared.start_reading(pieces, warps)
    numbers = _numbers(data.reshape(len(starts), len(offsets), -1), kind)
    return numbers.swapaxes(1, 2) if transposed else numbers, pieces


def _count_uses(uses, names, change):
    for name in names:
        if name not in uses:
            uses[name] = change
        elif np.count_nonzero(count := uses.pop(name) + change):
            uses[name] = count


def _keep_in_flight(threads, inputs, accumulators, shared_operands):
    """Until the wait, nothing may touch a `wgmma`'s registers or overwrite its shared memory."""
    owners = threads.active(threads.index)
    warps = threads.warp[owners][::WARP].reshape(-1, 4, 1, 1)

    def finish(due):
        change = np.zeros(threads.count, np.int16)
        change[owners[due]] = -1
        _count_uses(threads.wgmma_inputs, inputs, change)
        _count_uses(threads.wgmma_accumulators, accumulators, change)
        groups = due[::WARPGROUP]
        for pieces in shared_operands:
            threads.shared.finish_reading(pieces.only(groups), warps[groups])

    _count_uses(threads.wgmma_inputs, inputs, threads.mask.astype(np.int16))
    _count_uses(threads.wgmma_accumulators, accumulators, threads.mask.astype(np.int16))
    threads.wgmmas.add(owners, finish)


@instruction(
    rf"wgmma\.mma_async\.sync\.aligned\.m64n(?P<columns>\d+)k(?:16|32){_SATURATE}\.{_TYPES}",
    together=WARPGROUP,
)
def wgmma(threads, out, a, b, accumulate, *flags, columns, saturate, total, left, right):
    """The flags are two signs and, for 16-bit types, whether each shared operand is transposed."""
    if flags[:2] not in ((), ("1", "1")):
        raise NotModelled("a negated operand")
    transposed = [flag == "1" for flag in flags[2:]] or [False, False]
    inputs = a if isinstance(a, list) else []
    changed = threads.written_since_wgmma_fence.intersection(inputs + out)
    forbid(bool(changed), "no wgmma.fence since a register changed")

    b, *shared_operands = _shared_operand(threads, b, int(columns), right, transposed[-1])
    if inputs:
        a = _left_operand(threads, inputs, left)[threads.mask[::WARP]].reshape(len(b), 64, -1)
    else:
        a, pieces = _shared_operand(threads, a, 64, left, transposed[0])
        shared_operands.append(pieces)
    product = _as_registers((a @ b.swapaxes(1, 2)).reshape(-1, 16, int(columns)))

    # Another `wgmma` may go on from accumulators that are in flight.
    undefined = threads.read("-1", U32)
    before = np.stack([threads.registers.get(name, undefined) for name in out]).view(DTYPES[total])
    before = np.where(threads.read(accumulate, PREDICATE), before, 0)
    sums = _accumulated(before, threads.scattered(product.T).T, saturate)
    for name, values in zip(out, np.ascontiguousarray(sums), strict=True):
        threads.assign(name, values)
    _keep_in_flight(threads, inputs, out, shared_operands)


@instruction(r"wgmma\.fence\.sync\.aligned", together=WARPGROUP)
def fence(threads):
    threads.written_since_wgmma_fence.clear()


@instruction(r"wgmma\.commit_group\.sync\.aligned", together=WARPGROUP)
def commit(threads):
    threads.wgmmas.commit(threads.mask)


@instruction(r"wgmma\.wait_group\.sync\.aligned", together=WARPGROUP)
def wait(threads, allowed):
    threads.wgmmas.wait(threads.mask, int(allowed))
