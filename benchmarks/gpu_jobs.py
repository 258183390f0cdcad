"""The checks and timings of `python -m benchmarks gpu`, each as a job for `workers`."""

import contextlib
import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

import gizquant_jax as gq
from benchmarks.common import medians, verdict
from benchmarks.workers import Report
from gizquant_jax._backends import dispatch
from gizquant_jax._formats.registry import spell
from gizquant_jax._ops import selftest, trials

SWEPT_BYTES = 512 << 20
"""A timed program goes through so many bytes that no operand stays in any GPU's L2 cache."""

_MAX_COPIES = 64
_QUEUED_CALLS = 8
"""So many calls are started before the last is awaited, so that the GPU never waits for Python."""

_ROUNDS = 9
_TOLERANCE = 2e-2
"""Both sides round their weights, activations and results to bfloat16."""


def _on_mma(forced: bool):
    return dispatch.forcing_mma() if forced else contextlib.nullcontext()


def _nbytes(tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@jax.jit
def _error(found, wanted):
    """The norm of the difference relative to the reference's, summed over the results."""

    def relative(found, wanted):
        found, wanted = found.astype(jnp.float32), wanted.astype(jnp.float32)
        return jnp.linalg.norm(found - wanted) / jnp.linalg.norm(wanted)

    return sum(jax.tree.leaves(jax.tree.map(relative, found, wanted)))


def in_turn(function, operand_sets):
    """Calls that follow one another, as layers do. XLA can neither merge nor overlap them."""
    results = []
    for operands in operand_sets:
        if results:
            operands, results[-1] = lax.optimization_barrier((operands, results[-1]))
        results.append(function(*operands))
    return results


class Timed:
    """A function, compiled to run on each of enough copies of its operands."""

    def __init__(self, function, *operands):
        self.moved_bytes = _nbytes((operands, jax.eval_shape(function, *operands)))
        self.copies = min(max(math.ceil(SWEPT_BYTES / self.moved_bytes), 2), _MAX_COPIES)
        self._operand_sets = [jax.tree.map(jnp.copy, operands) for _ in range(self.copies)]
        program = jax.jit(functools.partial(in_turn, function))
        self._program = program.lower(self._operand_sets).compile()

    def __call__(self):
        for _ in range(_QUEUED_CALLS - 1):
            self._program(self._operand_sets)
        return self.result()

    def result(self):
        return self._program(self._operand_sets)[-1]


def seconds_of_one_call(contenders: dict[str, Timed]) -> dict[str, float]:
    totals = medians(contenders, _ROUNDS)
    return {name: totals[name] / (_QUEUED_CALLS * contenders[name].copies) for name in contenders}


def _sample(format: str, shape: tuple[int, int]) -> gq.Quantized:
    return selftest.sample_weight(format, "gpu", *shape)


def _gaussian(*shape: int):
    return jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)


@dataclasses.dataclass(frozen=True)
class Check:
    """One case of `gizquant selftest`."""

    case: selftest.Case
    mma: bool = False

    @property
    def format(self) -> str:
        return spell(self.case.scheme)

    def __str__(self) -> str:
        return f"{self.format} {self.case.kernel}{' on mma' * self.mma}"

    def __call__(self) -> Report:
        with _on_mma(self.mma):
            outcome = selftest.outcome_of(self.case)
        return Report(f"{outcome}{' on mma' * self.mma}", outcome.passed)


@dataclasses.dataclass(frozen=True)
class Product:
    """A product against XLA's bfloat16 one, in the faster of the dense weight's two orders."""

    format: str
    shape: tuple[int, int]
    tokens: int
    transposed: bool = False
    mma: bool = False
    target: float | None = None

    def __str__(self) -> str:
        kind = f"{'transposed' if self.transposed else 'linear'}{' on mma' * self.mma}"
        return f"{self.format} {kind}, {self.tokens} tokens, {self.shape[0]} x {self.shape[1]}"

    def multiply(self, x, q):
        linear = functools.partial(gq.linear, q=q, implementation="pallas")
        if not self.transposed:
            return linear(x).astype(x.dtype)
        inputs = jax.ShapeDtypeStruct((len(x), q.shape[1]), x.dtype)
        return jax.linear_transpose(lambda x: linear(x).astype(x.dtype), inputs)(x)[0]

    def __call__(self):
        q = _sample(self.format, self.shape)
        w = gq.decode(q, jnp.bfloat16, implementation="xla")
        right = w if self.transposed else w.T
        x = _gaussian(self.tokens, len(right))
        with _on_mma(self.mma), trials.skipped():
            ours = Timed(self.multiply, x, q)
        jax.block_until_ready((right, ours.result()))
        return functools.partial(self._measure, ours, x, right, q.bits_per_weight)

    def _measure(self, ours: Timed, x, right, bits: float) -> Report:
        # XLA tunes its products as it compiles them, so that too needs an idle GPU.
        dense = Timed(jnp.matmul, x, right)
        dense_transposed = Timed(lambda x, w: x @ w.T, x, right.T)
        error = float(_error(ours.result(), dense.result()))
        if not error <= _TOLERANCE:
            return Report(f"{self}: FAILED, with an error of {error:.1e}", passed=False)
        times = seconds_of_one_call({"ours": ours, "dense": dense, "other": dense_transposed})
        dense_time = min(times["dense"], times["other"])
        ratio = dense_time / times["ours"]
        return Report(
            f"{self}: {1e6 * times['ours']:.1f} us, {ratio:.2f}x bfloat16's "
            f"{1e6 * dense_time:.1f} us (memory allows {16 / bits:.2f}x) "
            f"{verdict(ratio, least=self.target)}".rstrip()
        )


@dataclasses.dataclass(frozen=True)
class Stream:
    """A kernel that memory should limit, against the bandwidth of a copy."""

    format: str
    shape: tuple[int, int]
    kernel: str

    def __str__(self) -> str:
        return f"{self.format} {self.kernel}, {self.shape[0]} x {self.shape[1]}"

    def apply(self, operand, implementation="pallas"):
        match self.kernel:
            case "rotate":
                return gq.rotate(operand, self.format, implementation)
            case "int8_rows":
                return gq.int8_rows(operand, self.format, implementation)
            case "decode":
                return gq.decode(operand, jnp.bfloat16, implementation=implementation)
            case "decode_int8":
                return gq.decode_int8(operand, implementation=implementation)
            case "relayout":
                return gq.relayout(operand, "tpu", implementation).codes
        raise ValueError(f"there is no kernel {self.kernel}")

    def __call__(self):
        takes_activations = self.kernel in ("rotate", "int8_rows")
        operand = _gaussian(*self.shape) if takes_activations else _sample(self.format, self.shape)
        with trials.skipped():
            ours = Timed(self.apply, operand)
        error = float(_error(ours.result(), self.apply(operand, "xla")))
        if not error <= _TOLERANCE:
            return Report(f"{self}: FAILED, with an error of {error:.1e}", passed=False)
        return functools.partial(self._measure, ours)

    def _measure(self, ours: Timed) -> Report:
        copy = Timed(jnp.negative, _gaussian(*self.shape))
        times = seconds_of_one_call({"ours": ours, "copy": copy})
        bandwidth = ours.moved_bytes / times["ours"]
        share = bandwidth / (copy.moved_bytes / times["copy"])
        return Report(
            f"{self}: {bandwidth / 1e9:.0f} GB/s, {share:.2f} of a copy's "
            f"{verdict(share, least=0.8)}"
        )
