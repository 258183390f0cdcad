"""Each kernel against XLA's reference, on ragged shapes and on the device at hand."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gizquant_jax._backends.dispatch import Chip, Implementation
from gizquant_jax._formats.quantized import TILE_LAYOUT, Layout, Quantized
from gizquant_jax._formats.registry import FormatLike, parse_format, spell
from gizquant_jax._formats.w4 import Int8Grid
from gizquant_jax._ops import api as ops

# Both backends multiply these two counts in different ways.
_FEW_TOKENS = 3
_MANY_TOKENS = 530

_BFLOAT16_TOLERANCE = 1e-2
"""The kernels round weights and activations to bfloat16, each by up to 0.4%."""

_INT8_TOLERANCE = 1e-3
"""A sum in another order may move an activation to the next INT8 step."""


class Check(NamedTuple):
    """A call whose result should not depend on its keyword `implementation`."""

    call: Callable[..., Array]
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
        errors = f"{self.error:8.1e} of {self.tolerance:.0e}"
        return f"{self.format:15} {self.kernel:20} {errors}  {verdict}"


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
    """A check of each kernel that takes this weight, by the kernel's name."""
    rng = np.random.default_rng(1)
    few_tokens = jnp.asarray(rng.standard_normal((_FEW_TOKENS, q.shape[1])), jnp.float32)
    many_tokens = jnp.asarray(rng.standard_normal((_MANY_TOKENS, q.shape[1])), jnp.float32)
    rotated = q.scheme.rotation is not None

    def codes_in_other_layout(implementation: Implementation) -> Array:
        other: Layout = "tpu" if q.layout == TILE_LAYOUT else TILE_LAYOUT
        return ops.relayout(q, other, implementation=implementation).codes

    def rounded_activations(implementation: Implementation) -> Array:
        codes, scales = ops.int8_rows(few_tokens, q, implementation=implementation)
        return codes * scales

    linear_few = functools.partial(ops.linear, few_tokens, q)
    linear_many = functools.partial(ops.linear, many_tokens, q)
    checks = {
        "linear, few tokens": Check(linear_few, _BFLOAT16_TOLERANCE),
        "linear, many tokens": Check(linear_many, _BFLOAT16_TOLERANCE),
        "decode": Check(functools.partial(ops.decode, q), _BFLOAT16_TOLERANCE if rotated else 1e-6),
        "relayout": Check(codes_in_other_layout),
    }
    if rotated:
        checks["rotate"] = Check(functools.partial(ops.rotate, few_tokens, q), 1e-4)
    if isinstance(q.scheme, Int8Grid):
        linear_int8 = functools.partial(linear_few, activations="int8")
        checks["decode_int8"] = Check(functools.partial(ops.decode_int8, q))
        checks["int8_rows"] = Check(rounded_activations, _INT8_TOLERANCE)
        checks["linear, W4A8"] = Check(linear_int8, _INT8_TOLERANCE)
    return checks


def compare(q: Quantized, kernel: str, check: Check) -> Outcome:
    result = np.asarray(check.call(implementation="pallas"), np.float64)
    with jax.default_matmul_precision("highest"):
        reference = np.asarray(check.call(implementation="xla"), np.float64)
    error = float(np.linalg.norm(result - reference) / np.linalg.norm(reference))
    return Outcome(spell(q.scheme), kernel, error, check.tolerance)


def run(formats: Iterable[FormatLike]) -> Iterator[Outcome]:
    """Every check of some formats. A wrong name is refused before the first one starts."""
    schemes = [parse_format(format) for format in formats]
    for scheme in schemes:
        q = sample_weight(scheme, Chip.default().layout)
        for kernel, check in checks_for(q).items():
            yield compare(q, kernel, check)
