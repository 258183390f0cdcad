"""Integers, bits and predicates."""

import numpy as np

from tests.support.ptx.instructions.table import instruction
from tests.support.ptx.threads import DTYPES, PREDICATE, S32, U32, UNSIGNED

_INTEGER = r"(?P<kind>[su](?:16|32|64))"
_BITS = r"(?P<kind>b(?:16|32|64)|pred)"
_U64 = UNSIGNED[8]

_FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # Towards zero.
    "rem": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
COMPARISONS = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),  # False for NaN.
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
COMBINED = r"(?:\.(?P<combine>and|or|xor))?"

_NIBBLES = (np.arange(1 << 16)[:, None] >> [0, 4, 8, 12] & 15).astype(np.uint8)


@instruction(rf"(?P<name>add|sub|neg|abs|min|max|div|rem)\.{_INTEGER}")
@instruction(rf"(?P<name>and|or|xor|not)\.{_BITS}")
def elementwise(threads, out, *sources, name, kind):
    dtype = DTYPES[kind]
    threads.write(out, _FUNCTIONS[name](*[threads.read(source, dtype) for source in sources]))


@instruction(rf"(?:mul|mad)\.(?P<part>lo|hi|wide)\.{_INTEGER}")
def multiply(threads, out, a, b, addend=None, *, part, kind):
    dtype = DTYPES[kind]
    a, b = threads.read(a, dtype), threads.read(b, dtype)
    if part == "lo":
        product = a * b
    else:
        wide = object if dtype.itemsize == 8 else f"{dtype.kind}{2 * dtype.itemsize}"
        product = a.astype(wide) * b.astype(wide)
    if part == "hi":
        product = (product >> 8 * dtype.itemsize).astype(dtype)
    threads.write(out, product + threads.read(addend, product.dtype) if addend else product)


@instruction(r"dp4a\.(?P<left>[su])32\.(?P<right>[su])32")
def dot_of_bytes(threads, out, a, b, addend, *, left, right):
    a = threads.read_bytes([a]).view(DTYPES[f"{left}8"]).astype(S32)
    b = threads.read_bytes([b]).view(DTYPES[f"{right}8"])
    threads.write(out, np.einsum("tb,tb->t", a, b) + threads.read(addend, S32))


@instruction(r"(?P<name>shl)\.(?P<kind>b(?:16|32|64))")
@instruction(r"(?P<name>shr)\.(?P<kind>[bsu](?:16|32|64))")
def shift(threads, out, source, count, *, name, kind):
    """Like PTX, NumPy shifts every bit out if the count is too large."""
    dtype = DTYPES[kind]
    values = threads.read(source, dtype)
    if count.isdecimal():
        count = min(int(count), 64)
    else:
        count = np.minimum(threads.read(count, U32), 64).astype(dtype)
    threads.write(out, values << count if name == "shl" else values >> count)


@instruction(r"shf\.(?P<direction>[lr])\.(?P<mode>wrap|clamp)\.b32")
def funnel_shift(threads, out, low, high, count, *, direction, mode):
    both = threads.read_bytes([low, high]).view(_U64)[:, 0]
    count = threads.read(count, U32)
    count = count % 32 if mode == "wrap" else np.minimum(count, 32)
    shifted = (both << count) >> 32 if direction == "l" else both >> count
    threads.write(out, shifted.astype(U32))


def _field(threads, start, length, dtype):
    """The start and the length of a bit field, cut off at the register's end."""
    bits = 8 * dtype.itemsize
    start = np.minimum(threads.read(start, U32) & 255, bits)
    length = np.minimum(threads.read(length, U32) & 255, bits - start)
    return start.astype(dtype), length.astype(dtype)


@instruction(r"bfe\.(?P<kind>[su](?:32|64))")
def extract_field(threads, out, source, start, length, *, kind):
    dtype = DTYPES[kind]
    is_empty = threads.read(length, U32) & 255 == 0
    start, length = _field(threads, start, length, dtype)
    spare = 8 * dtype.itemsize - np.maximum(length, 1)
    field = (threads.read(source, dtype) >> start) << spare >> spare
    threads.write(out, np.where(is_empty, 0, field))


@instruction(r"bfi\.(?P<kind>b32|b64)")
def insert_field(threads, out, field, base, start, length, *, kind):
    dtype = DTYPES[kind]
    start, length = _field(threads, start, length, dtype)
    mask = ((1 << length) - 1) << start
    inserted = (threads.read(field, dtype) << start) & mask
    threads.write(out, inserted | (threads.read(base, dtype) & ~mask))


@instruction(r"lop3\.b32")
def truth_table(threads, out, a, b, c, table):
    a, b, c = (threads.read(source, U32) for source in (a, b, c))
    result = np.zeros_like(a)
    for row in range(8):
        if int(table, 0) >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    threads.write(out, result)


@instruction(r"prmt\.b32")
def permute(threads, out, low, high, selector):
    """Each nibble picks one of eight bytes. Its top bit asks for that byte's sign instead."""
    nibbles = _NIBBLES.take(threads.read(selector, UNSIGNED[2]), axis=0)
    picked = threads.read_bytes([low, high]).take((nibbles & 7) + 8 * threads.index[:, None])
    if nibbles.max() >= 8:
        picked = np.where(nibbles >= 8, (picked >> 7) * 255, picked)
    threads.write(out, picked.view(U32)[:, 0])


@instruction(r"selp\.(?P<kind>[bsu]16|[bsuf](?:32|64))")
def select(threads, out, a, b, choice, *, kind):
    dtype = DTYPES[kind]
    chosen = threads.read(choice, PREDICATE)
    threads.write(out, np.where(chosen, threads.read(a, dtype), threads.read(b, dtype)))


def write_predicates(threads, out, results, combine, other):
    """`out` is `p` or `p|q`."""
    for name, result in zip(out.split("|"), results, strict=False):
        if combine:
            result = _FUNCTIONS[combine](result, threads.read(other, PREDICATE))
        threads.write(name, result)


@instruction(rf"setp\.(?P<test>eq|ne|lt|le|gt|ge){COMBINED}\.(?P<kind>[bsu](?:16|32|64))")
def compare(threads, out, a, b, other=None, *, test, combine, kind):
    dtype = DTYPES[kind]
    result = COMPARISONS[test](threads.read(a, dtype), threads.read(b, dtype))
    write_predicates(threads, out, [result, ~result], combine, other)


def saturated(numbers, dtype):
    limits = np.iinfo(dtype)
    return np.clip(numbers, limits.min, limits.max).astype(dtype)


@instruction(r"cvt(?P<saturate>\.sat)?\.(?P<to>[su](?:8|16|32|64))\.(?P<kind>[su](?:8|16|32|64))")
def convert(threads, out, source, *, saturate, to, kind):
    numbers = threads.read(source, DTYPES[kind])
    threads.write(out, saturated(numbers, DTYPES[to]) if saturate else numbers.astype(DTYPES[to]))
