"""The cases of `gizquant selftest`, which compare each kernel with XLA's path on this device.

CI executes the PTX of these same cases.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from gizquant_jax._backends import verdicts
from gizquant_jax._backends.dispatch import Chip, Implementation
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.levels import TableLevels, TrellisLevels
from gizquant_jax._formats.quantized import TILE_LAYOUT, Quantized
from gizquant_jax._formats.registry import FormatLike, parse_format, spell
from gizquant_jax._ops import api as ops
from gizquant_jax._ops import trials
from gizquant_jax._ops.sample_weights import sample_experts, sample_tokens, sample_weight
from gizquant_jax.errors import GizquantError
from gizquant_jax.pallas import common

# Outputs and inputs, none a multiple of a block. Split-K cuts the long side of WIDE and TALL into
# unequal parts, each of which still has more chunks than the pipeline has stages.
SMALL = (150, 300)
WIDE = (20, 16_600)
TALL = (8_300, 100)

_GROUPS = (5, 0, 37, 1, 0, 0)
"""The group sizes of a ragged product. One spans several tiles, and others share a tile."""

_BFLOAT16_TOLERANCE = 1e-2
"""The kernels round weights and activations to bfloat16, each by up to 0.4%."""

_INT8_TOLERANCE = 1e-3
"""A sum in another order may move an activation to the next INT8 step."""


class Check(NamedTuple):
    """A call whose result should not depend on its keyword `implementation`."""

    call: Callable[..., Array]
    tolerance: float = 0


class Case(NamedTuple):
    scheme: Format
    kernel: str
    shape: tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Outcome:
    format: str
    kernel: str
    error: float
    """The norm of the difference, relative to the reference's."""
    tolerance: float
    crash: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        verdict = "ok" if self.passed else f"FAILED {self.crash}".rstrip()
        errors = f"{self.error:8.1e} of {self.tolerance:.0e}"
        return f"{self.format:15} {self.kernel:24} {errors}  {verdict}"


def _linear(count: int, dtype: DTypeLike, q: Quantized) -> Check:
    return Check(
        Partial(ops.linear, sample_tokens(count, q.shape[1], dtype), q), _BFLOAT16_TOLERANCE
    )


def _linear_int8(count: int, q: Quantized) -> Check:
    linear = partial(ops.linear, activations="int8")
    return Check(Partial(linear, sample_tokens(count, q.shape[1]), q), _INT8_TOLERANCE)


def _transposed(count: int, q: Quantized) -> Check:
    def backward(y: Array, q: Quantized, implementation: Implementation = None) -> Array:
        x = jax.ShapeDtypeStruct((count, q.shape[1]), np.float32)
        return jax.linear_transpose(lambda x: ops.linear(x, q, implementation), x)(y)[0]

    return Check(Partial(backward, sample_tokens(count, q.shape[0]), q), _BFLOAT16_TOLERANCE)


def _ragged(sizes: tuple[int, ...], q: Quantized, backward: bool = False, **options: Any) -> Check:
    """The last three tokens have no expert."""
    tokens, (outputs, inputs) = sum(sizes) + 3, q.shape

    def product(x: Array, q: Quantized, sizes: Array, implementation: Any = None) -> Array:
        linear = partial(ops.ragged_linear, q=q, group_sizes=sizes, implementation=implementation)
        if backward:
            return jax.linear_transpose(linear, sample_tokens(tokens, inputs))(x)[0]
        return linear(x, **options)

    x = sample_tokens(tokens, outputs if backward else inputs)
    experts = sample_experts(q, len(sizes))
    return Check(Partial(product, x, experts, np.array(sizes, np.int32)), _BFLOAT16_TOLERANCE)


def _decode(q: Quantized) -> Check:
    return Check(Partial(ops.decode, q), 1e-6 if q.scheme.rotation is None else _BFLOAT16_TOLERANCE)


def _decode_int8(q: Quantized) -> Check:
    return Check(Partial(ops.decode_int8, q))


def _rotate(q: Quantized) -> Check:
    return Check(Partial(ops.rotate, sample_tokens(70, q.shape[1]), q), 1e-4)


def _int8_rows(q: Quantized) -> Check:
    def rounded(x: Array, q: Quantized, implementation: Implementation = None) -> Array:
        codes, scales = ops.int8_rows(x, q, implementation=implementation)
        return codes * scales

    return Check(Partial(rounded, sample_tokens(3, q.shape[1]), q), _INT8_TOLERANCE)


def _relayout(q: Quantized) -> Check:
    def both_ways(q: Quantized, implementation: Implementation = None) -> Array:
        other = ops.relayout(q, "tpu" if q.layout == TILE_LAYOUT else TILE_LAYOUT, implementation)
        back = ops.relayout(other, q.layout, implementation)
        return jnp.stack([other.codes.ravel(), back.codes.ravel()])

    return Check(Partial(both_ways, q))


def _levels(scheme: Format) -> Hashable:
    """Formats that agree in this get their levels by the same instructions."""
    decoding = scheme.decoding
    if decoding.on_int8_grid:
        return "INT8 grid", scheme.bits == 4
    if isinstance(decoding.levels, TrellisLevels):
        return decoding.levels.hash.mixing
    return TableLevels if isinstance(decoding.levels, TableLevels) else decoding.levels


def _table(scheme: Format) -> Hashable:
    """Each expert has a table of its own, which a kernel holds in one of these ways."""
    has_table = _levels(scheme) in (TableLevels, ("INT8 grid", True))
    return (_levels(scheme), scheme.bits == 4) if has_table else None


def _rotation(scheme: Format) -> Hashable:
    return scheme.decoding.rotation


def _has_every_kernel(scheme: Format) -> bool:
    return not common.unsupported(scheme)


def _has_product(scheme: Format) -> bool:
    return _has_every_kernel(scheme) or scheme.decoding.is_trellis


def _is_rotated(scheme: Format) -> bool:
    return _has_every_kernel(scheme) and scheme.rotation is not None


def _is_int8(scheme: Format) -> bool:
    return _has_every_kernel(scheme) and scheme.decoding.on_int8_grid


class _Kernel(NamedTuple):
    check: Callable[[Quantized], Check]
    shape: tuple[int, int] = SMALL
    variant: Callable[[Format], Hashable] = lambda scheme: scheme
    """Of the formats with the same variant, only the first is checked."""
    takes: Callable[[Format], bool] = _has_every_kernel


# The long products and `decode` check each format's own dequantizer. The other cases check the code
# around it, which depends on the number and type of the tokens, and little on the format.
_KERNELS = {
    "linear, long": _Kernel(partial(_linear, 11, jnp.bfloat16), WIDE, takes=_has_product),
    "linear, few tokens": _Kernel(partial(_linear, 3, np.float32), SMALL, _levels, _has_product),
    "linear, float16": _Kernel(partial(_linear, 3, np.float16), SMALL, _rotation),
    "linear, 20 tokens": _Kernel(partial(_linear, 20, np.float32), SMALL, _rotation),
    "linear, some tokens": _Kernel(partial(_linear, 140, np.float32), SMALL, _levels, _has_product),
    "linear, many tokens": _Kernel(partial(_linear, 530, np.float32), SMALL, _rotation),
    "linear, W4A8": _Kernel(partial(_linear_int8, 3), WIDE, takes=_is_int8),
    "linear, W4A8, many": _Kernel(partial(_linear_int8, 530), SMALL, _levels, _is_int8),
    "transposed, long": _Kernel(partial(_transposed, 3), TALL),
    "transposed, some tokens": _Kernel(partial(_transposed, 140), SMALL, _rotation),
    "transposed, many tokens": _Kernel(partial(_transposed, 530), SMALL, _rotation),
    "ragged, few tokens": _Kernel(partial(_ragged, (0, 2, 0, 1)), SMALL, _table, _has_product),
    "ragged, some tokens": _Kernel(partial(_ragged, _GROUPS), SMALL, _rotation, _has_product),
    "ragged, W4A8": _Kernel(
        partial(_ragged, _GROUPS, activations="int8"), SMALL, _levels, _is_int8
    ),
    "ragged, transposed": _Kernel(partial(_ragged, _GROUPS, backward=True), SMALL, _rotation),
    "decode": _Kernel(_decode),
    "decode_int8": _Kernel(_decode_int8, takes=_is_int8),
    "rotate": _Kernel(_rotate, SMALL, _rotation, _is_rotated),
    "int8_rows": _Kernel(_int8_rows, SMALL, _rotation, _is_int8),
    "relayout": _Kernel(_relayout, SMALL, lambda scheme: scheme.bits),
}


def cases(formats: Iterable[FormatLike]) -> list[Case]:
    """What to check so that all kernels of these formats have run. Some formats have none."""
    chosen: dict[Hashable, Case] = {}
    for scheme in map(parse_format, formats):
        for name, kernel in _KERNELS.items():
            if kernel.takes(scheme):
                chosen.setdefault((name, kernel.variant(scheme)), Case(scheme, name, kernel.shape))
    return list(chosen.values())


def check_of(q: Quantized, kernel: str) -> Check:
    """The check's call is a pytree of its arrays, so it can be an argument under `jit`."""
    return _KERNELS[kernel].check(q)


def compare(q: Quantized, kernel: str, check: Check, result: ArrayLike | None = None) -> Outcome:
    """`result` is the kernel's, if it has already been run in some other way."""
    with trials.skipped():
        result = check.call(implementation="pallas") if result is None else result
    found = np.asarray(result, np.float64)
    with jax.default_matmul_precision("highest"):
        reference = np.asarray(check.call(implementation="xla"), np.float64)
    error = float(np.linalg.norm(found - reference) / np.linalg.norm(reference))
    return Outcome(spell(q.scheme), kernel, error, check.tolerance)


def outcome_of(case: Case) -> Outcome:
    """An error from the compiler or the device counts as a failure, so later cases still run."""
    q = sample_weight(case.scheme, Chip.default().layout, *case.shape)
    check = check_of(q, case.kernel)
    try:
        return compare(q, case.kernel, check)
    except GizquantError:
        raise
    except Exception as error:
        crash = verdicts.summary(error)
        return Outcome(spell(case.scheme), case.kernel, np.nan, check.tolerance, crash)
