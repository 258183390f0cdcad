"""Floats and pairs of them. An approximate instruction gives the correctly rounded result."""

import functools

import ml_dtypes
import numpy as np

from tests.support.ptx.instructions.integers import (
    COMBINED,
    COMPARISONS,
    saturated,
    write_predicates,
)
from tests.support.ptx.instructions.table import instruction
from tests.support.ptx.threads import DTYPES, UNSIGNED

_SINGLE = r"b?f16|f32|f64"
_FLOAT = rf"(?P<kind>{_SINGLE}|b?f16x2|f32x2)"
_FLUSH = r"(?P<flush>\.ftz)?"

_FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "ex2": np.exp2,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "min.NaN": np.minimum,
    "max.NaN": np.maximum,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
}
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@functools.cache
def _element(kind):
    return DTYPES[kind.removesuffix("x2")]


@functools.cache
def _register(kind):
    return UNSIGNED[_element(kind).itemsize * (2 if kind.endswith("x2") else 1)]


def _flushed(numbers):
    return np.where(np.abs(numbers) < np.finfo(np.float32).tiny, numbers * 0, numbers)


def _read(threads, name, kind, flush=False):
    """As float32 or wider. A pair's halves are neighbours, so there are two for each thread."""
    numbers = threads.read(name, _register(kind)).view(_element(kind))
    numbers = numbers.astype(np.float32) if numbers.itemsize < 4 else numbers
    return _flushed(numbers) if flush else numbers


def _write(threads, name, numbers, kind):
    threads.write(name, numbers.astype(_element(kind), copy=False).view(_register(kind)))


@instruction(rf"(?P<name>add|sub|mul|fma)(?:\.rn)?\.{_FLOAT}")
@instruction(rf"(?P<name>neg|abs|copysign|(?:min|max)(?:\.NaN)?)\.{_FLOAT}")
@instruction(rf"(?P<name>add|sub|mul|fma|neg|abs|min|max)(?:\.rn)?{_FLUSH}\.(?P<kind>f32)")
@instruction(rf"(?P<name>div|rcp|sqrt|ex2)\.(?:rn|full|approx){_FLUSH}\.(?P<kind>f32)")
def elementwise(threads, out, *sources, name, kind, flush=False):
    result = _FUNCTIONS[name](*[_read(threads, source, kind, flush) for source in sources])
    _write(threads, out, _flushed(result) if flush else result, kind)


@instruction(rf"setp\.(?P<test>(?:eq|ne|lt|le|gt|ge)u?|nan|num){COMBINED}\.{_FLOAT}")
def compare(threads, out, a, b, other=None, *, test, combine, kind):
    a, b = _read(threads, a, kind), _read(threads, b, kind)
    unordered = np.isnan(a) | np.isnan(b)
    if test in ("nan", "num"):
        result = unordered if test == "nan" else ~unordered
    else:
        result = COMPARISONS[test[:2]](a, b) | (unordered & test.endswith("u"))
    results = [result[0::2], result[1::2]] if kind.endswith("x2") else [result, ~result]
    write_predicates(threads, out, results, combine, other)


@instruction(rf"cvt(?:\.rn)?\.(?P<to>{_SINGLE})\.(?P<kind>{_SINGLE})")
@instruction(r"cvt\.rn\.(?P<to>f16x2)\.(?P<kind>e4m3x2|e5m2x2)")
def convert(threads, out, source, *, to, kind):
    _write(threads, out, _read(threads, source, kind), to)


@instruction(r"cvt\.rn\.(?P<to>b?f16x2)\.f32")
@instruction(r"cvt\.rn(?P<finite>\.satfinite)\.(?P<to>e4m3x2|e5m2x2)\.f32")
def convert_to_pair(threads, out, high, low, *, to, finite=False):
    numbers = np.stack([_read(threads, low, "f32"), _read(threads, high, "f32")], axis=1).ravel()
    if finite:
        largest = float(ml_dtypes.finfo(_element(to)).max)
        numbers = numbers.clip(-largest, largest)
    _write(threads, out, numbers, to)


@instruction(rf"cvt\.rn\.(?P<to>{_SINGLE})\.(?P<kind>[su](?:8|16|32|64))")
def from_integer(threads, out, source, *, to, kind):
    _write(threads, out, threads.read(source, DTYPES[kind]).astype(np.float64), to)


@instruction(rf"cvt\.(?P<mode>r[nzmp]i)\.(?P<kind>{_SINGLE})\.(?P=kind)")
def round_to_integer(threads, out, source, *, mode, kind):
    _write(threads, out, _TO_INTEGER[mode](_read(threads, source, kind)), kind)


@instruction(rf"cvt\.(?P<mode>r[nzmp]i)(?:\.sat)?\.(?P<to>[su](?:8|16|32))\.(?P<kind>{_SINGLE})")
def to_integer(threads, out, source, *, mode, to, kind):
    """It always saturates, and NaN becomes 0."""
    numbers = _TO_INTEGER[mode](_read(threads, source, kind).astype(np.float64))
    threads.write(out, saturated(np.nan_to_num(numbers), DTYPES[to]))
