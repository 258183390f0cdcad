"""Before a kind of Pallas kernel first runs on a device, a small case is compared with XLA's path.

A kernel's code depends on its operation, format and types, and on the range in which each size
lies. A `Case` has all of those, so it names the kind of kernel and also describes its trial.
"""

import contextlib
import dataclasses
import functools
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gizquant_jax import tiles
from gizquant_jax._backends import dispatch, verdicts
from gizquant_jax._backends.chips import Chip
from gizquant_jax._backends.dispatch import ENVIRONMENT_VARIABLE, Backend, Plan
from gizquant_jax._backends.verdicts import Verdict
from gizquant_jax._core import jax_compat
from gizquant_jax._core.token_groups import TokenGroups
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.registry import is_built_in
from gizquant_jax._ops.definitions import Kernels, MatmulOp, Operation, WeightOperation, as_matrix
from gizquant_jax._ops.sample_weights import sample_experts, sample_tokens, sample_weight
from gizquant_jax.errors import DenseWarning, GizquantError

# For each range of a size, its upper end and the size of its trial. The ranges end where some
# kernel changes its method. A trial's sizes end within a tile, so that the masks are tried too.
_TOKENS = {1: 1, 8: 7, 16: 15, 32: 31, 48: 47, 64: 63, 128: 127, 256: 255, 512: 511, np.inf: 530}
_ROWS = {4095: 272, np.inf: 4240}
_COLUMNS = {1024: 384, 8192: 4480, np.inf: 8576}
_EXPERTS = 4

_PEAK_ALLOWANCE = 3
"""A single value may be off by this many tolerances, relative to the largest value."""

_SEVERAL_PROCESSES = (
    "the processes of a job cannot share the verdicts of their kernels' trials, so all take XLA's "
    f"path; {ENVIRONMENT_VARIABLE}=pallas gives them kernels, and stops any whose trial fails"
)

_skipped = jax.make_user_context(False)
_lock = threading.Lock()
_verdicts: dict[tuple["Case", Kernels, Any], Verdict] = {}
_warned: set[str] = set()


def skipped() -> AbstractContextManager[None]:
    """For callers that compare the results themselves: within, kernels run without a trial."""
    return _skipped(True)


def _trial_size(size: int, ranges: dict[Any, int]) -> int:
    return next(trial_size for end, trial_size in ranges.items() if size <= end)


@functools.cache
def _ragged_tokens(tokens: int, experts: int) -> int:
    """The tokens that give a trial's few experts a tile in the same range as the call's."""

    def tile(tokens: int, experts: int) -> int:
        groups = TokenGroups(np.empty((experts, 2)))  # type: ignore[arg-type]
        return _trial_size(groups.aligned_tile(tokens), _TOKENS)

    if tokens <= 16:  # One tile holds them all.
        return _trial_size(tokens, _TOKENS)
    wanted = tile(tokens, experts)
    return next(count for count in range(1023, 16, -1) if tile(count, _EXPERTS) == wanted)


@dataclasses.dataclass(frozen=True)
class Case:
    """A small call that takes the same code paths as a call of the user's."""

    operation: WeightOperation
    tokens: int | None
    """None if the operation takes no activations."""
    rows: int | None
    """None if the operation takes no weight."""
    columns: int
    ragged: bool
    dtypes: tuple[str, ...]
    """Of the operands' leaves."""
    x64: bool
    precision: str | None

    @classmethod
    def like(cls, operation: Operation, operands: Sequence[Any]) -> "Case":
        assert isinstance(operation, WeightOperation)  # Only these have Pallas kernels.
        x = None if isinstance(operands[0], Quantized) else operands[0]
        q = next((operand for operand in operands if isinstance(operand, Quantized)), None)
        ragged = isinstance(operands[-1], TokenGroups)
        tokens = None if x is None else _trial_size(x.shape[0], _TOKENS)
        if ragged:
            tokens = _ragged_tokens(operands[0].shape[0], operands[-1].bounds.shape[0])
        return cls(
            operation=dataclasses.replace(operation, implementation=None),
            tokens=tokens,
            rows=None if q is None else _trial_size(q.padded[0], _ROWS),
            columns=_trial_size(operands[0].shape[1] if q is None else q.padded[1], _COLUMNS),
            ragged=ragged,
            dtypes=tuple(leaf.dtype.name for leaf in jax.tree.leaves(operands)),
            x64=jax_compat.option("jax_enable_x64"),
            precision=jax_compat.option("jax_default_matmul_precision"),
        )

    def operands(self) -> Any:
        leaves, structure = jax.tree.flatten(self._default_operands())
        return jax.tree.unflatten(structure, map(jnp.asarray, leaves, self.dtypes))

    def _default_operands(self) -> tuple[Any, ...]:
        scheme, tokens = self.operation.scheme, self.tokens
        if self.rows is None:
            assert tokens is not None
            return (sample_tokens(tokens, tiles.round_up(self.columns, scheme.input_multiple)),)
        q = as_matrix(sample_weight(scheme, self.operation.layout, self.rows, self.columns))
        if tokens is None:
            return (q,)
        assert isinstance(self.operation, MatmulOp)
        x = sample_tokens(tokens, q.padded[0 if self.operation.transposed else 1])
        if not self.ragged:
            return x, q, None
        # One expert has no tokens, and the last tokens have no expert.
        sizes = jnp.array([tokens // 4, 0, (tokens + 1) // 2, tokens // 6])
        return x, sample_experts(q, _EXPERTS), TokenGroups.of(sizes, tokens)

    @contextlib.contextmanager
    def _settings(self, device: Any) -> Iterator[None]:
        """A new thread still has the user's global options, some of which would refuse a trial."""
        with (
            jax.default_device(device),
            jax.enable_x64(self.x64),
            jax.default_matmul_precision(self.precision),
            jax.transfer_guard("allow"),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.no_tracing(False),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            yield

    def prepare(self, chip: Chip, kernels: Kernels, device: Any) -> verdicts.Trial:
        operation = self.operation
        with self._settings(device), jax.default_matmul_precision("highest"):
            operands = self.operands()
            expected = jax.device_get(jax.jit(functools.partial(operation.by_xla, chip))(*operands))
        # What a user's own format computes can change while its description stays the same.
        built_in = is_built_in(operation.scheme)

        def trial() -> Verdict:
            try:
                with self._settings(device):
                    run = jax.jit(functools.partial(operation.by_pallas, kernels))
                    failure = _difference(jax.device_get(run(*operands)), expected, operation)
                return Verdict(failure, lasting=built_in)
            except Exception as error:
                transient = isinstance(error, MemoryError | Warning) or "EXHAUSTED" in str(error)
                return Verdict(
                    f"it raised {verdicts.summary(error)}", lasting=built_in and not transient
                )

        return trial

    def __str__(self) -> str:
        sizes = {"tokens": self.tokens, "rows": self.rows, "columns": self.columns}
        shape = ", ".join(f"{size} {name}" for name, size in sizes.items() if size)
        return f"{self.operation!r} on {shape} of {self.dtypes[0]}"


def _difference(found: Any, expected: Any, operation: WeightOperation) -> str | None:
    """How a kernel's results differ from XLA's, if by more than rounding."""
    for result, reference in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        if (result.shape, result.dtype) != (reference.shape, reference.dtype):
            return f"it gave {result.dtype}{list(result.shape)}, unlike XLA's path"
        if np.array_equal(result, reference):
            continue
        tolerance = operation.tolerance
        if jnp.issubdtype(reference.dtype, jnp.floating):
            tolerance = max(tolerance, float(jnp.finfo(reference.dtype).eps))
        reference = reference.astype(np.float32)
        with np.errstate(all="ignore"):
            errors = np.abs(result.astype(np.float32) - reference)
            overall = np.linalg.norm(errors) / np.linalg.norm(reference)
            peak = errors.max() / np.abs(reference).max()
        if not (tolerance and overall <= tolerance and peak <= _PEAK_ALLOWANCE * tolerance):
            return (
                f"it differs from XLA's path by {overall:.1e} overall and {peak:.1e} at most, "
                f"where {tolerance:.0e} is allowed"
            )
    return None


def _verdict(case: Case, backend: dispatch.Pallas, device: Any) -> Verdict:
    kernels = Kernels(*backend.kernels())
    key = case, kernels, device.device_kind
    with _lock:
        if key not in _verdicts:
            prepare = functools.partial(case.prepare, backend.chip, kernels, device)
            _verdicts[key] = verdicts.reach(device, f"{case!r} for {kernels.target!r}", prepare)
        return _verdicts[key]


def proved(
    backend: Backend, operation: Operation, operands: Sequence[Any], warn: bool = True
) -> tuple[Backend, Plan]:
    """The backend if its kernel passes for operands like these, or else XLA; and the plan.

    It raises instead of falling back if the kernel was asked for, or if other processes of the job
    may be using it.
    """
    plan, chip = backend.plan(), backend.chip
    if not isinstance(backend, dispatch.Pallas) or plan.interpreted or _skipped.value:
        return backend, plan

    def with_note(note: str) -> tuple[Backend, Plan]:
        return backend, dataclasses.replace(plan, reason=f"{plan.reason}; {note}")

    def replaced(reason: str) -> tuple[Backend, Plan]:
        xla = dispatch.Xla(chip, reason)
        return xla, xla.plan()

    in_job = jax.process_count() > 1
    if in_job and operation.implementation is None:
        return replaced(_SEVERAL_PROCESSES)
    device = chip.local_device()
    if device is None:
        return with_note("they get no trial, since this machine has no such chip")
    case = Case.like(operation, operands)
    failure = _verdict(case, backend, device).failure
    if failure is None:
        return with_note("the one for operands like these passed its trial")
    report = (
        f"a kernel failed its trial: {failure}. It is {case}, on {device.device_kind} with jax "
        f"{jax.__version__}. Please report this message, with the output of `gizquant selftest`, "
        "which also clears the verdict"
    )
    if in_job or operation.implementation == "pallas":
        remedy = f"set {ENVIRONMENT_VARIABLE}=xla on every process" if in_job else 'ask for "xla"'
        raise GizquantError(f"{report}. Until then, {remedy}")
    if warn and report not in _warned:
        _warned.add(report)
        warnings.warn(f"XLA's path runs instead, since {report}", DenseWarning, stacklevel=2)
    return replaced(report)
