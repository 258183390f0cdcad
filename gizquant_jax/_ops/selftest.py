"""Each kernel against XLA's reference, on ragged shapes and on the device at hand."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gizquant_jax._backends.dispatch import Chip
from gizquant_jax._formats.quantized import TILE_LAYOUT, Layout, Quantized
from gizquant_jax._formats.registry import FormatLike, parse_format, spell
from gizquant_jax._formats.w4 import Int8Grid
from gizquant_jax._ops import api as ops

FORMATS = (
    *(f"q{bits}" for bits in range(2, 9)),
    "f8",
    "bf16",
    "f16",
    "k4",
    "k6",
    "int4",
    "uint4",
    "w4",
)
FEW_TOKENS, MANY_TOKENS = 3, 530

_BFLOAT16 = 1e-2
"""The kernels round weights and activations to bfloat16, each by up to 0.4%."""


class Check(NamedTuple):
    call: Callable[..., Any]
    """Takes `implementation`."""
    tolerance: float = 0


@dataclasses.dataclass(frozen=True)
class Outcome:
    format: str
    kernel: str
    error: float
    """The norm of the difference, relative to the reference's."""
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        verdict = "ok" if self.passed else "FAILED"
        return (
            f"{self.format:8} {self.kernel:20} {self.error:8.1e} of {self.tolerance:.0e}  {verdict}"
        )


def sample_weight(
    format: FormatLike, layout: Layout, outputs: int = 150, inputs: int = 300
) -> Quantized:
    """A weight whose last row-block, and if the format allows its last block, is not full."""
    scheme = parse_format(format)
    if scheme.fallback(inputs) != scheme:
        inputs += -inputs % scheme.input_multiple
    rng = np.random.default_rng(0)
    w = rng.standard_normal((outputs, inputs)) * rng.uniform(0.01, 0.1, (outputs, 1))
    return ops.relayout(ops.encode(w.astype(np.float32), scheme), layout, "xla")


def checks_for(q: Quantized) -> dict[str, Check]:
    rng = np.random.default_rng(1)
    few, many = (
        jnp.asarray(rng.standard_normal((n, q.shape[1])), jnp.float32)
        for n in (FEW_TOKENS, MANY_TOKENS)
    )
    other: Layout = "tpu" if q.layout == TILE_LAYOUT else TILE_LAYOUT
    checks = {
        "linear, few tokens": Check(functools.partial(ops.linear, few, q), _BFLOAT16),
        "linear, many tokens": Check(functools.partial(ops.linear, many, q), _BFLOAT16),
        "decode": Check(
            functools.partial(ops.decode, q), _BFLOAT16 if q.scheme.rotation is not None else 1e-6
        ),
        "relayout": Check(lambda **options: ops.relayout(q, other, **options).codes),
    }
    if q.scheme.rotation is not None:
        checks["rotate"] = Check(functools.partial(ops.rotate, few, q), 1e-4)
    if isinstance(q.scheme, Int8Grid):
        checks["decode_int8"] = Check(functools.partial(ops.decode_int8, q))
        # A sum in another order may move an activation to the next INT8 step.
        checks["int8_rows"] = Check(
            lambda **options: jnp.multiply(*ops.int8_rows(few, q, **options)), 1e-3
        )
        checks["linear, W4A8"] = Check(
            functools.partial(ops.linear, few, q, activations="int8"), 1e-3
        )
    return checks


def compare(q: Quantized, kernel: str, check: Check) -> Outcome:
    found = np.asarray(check.call(implementation="pallas"), np.float64)
    with jax.default_matmul_precision("highest"):
        wanted = np.asarray(check.call(implementation="xla"), np.float64)
    error = float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))
    return Outcome(spell(q.scheme), kernel, error, check.tolerance)


def run(formats: Iterable[FormatLike]) -> Iterator[Outcome]:
    for scheme in [parse_format(format) for format in formats]:
        q = sample_weight(scheme, Chip.default().layout)
        for kernel, check in checks_for(q).items():
            yield compare(q, kernel, check)
