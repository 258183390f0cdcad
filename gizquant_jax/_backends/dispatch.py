"""The one place that chooses between XLA and the kernels."""

import dataclasses
import importlib
import os
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Literal, get_args

import jax

from gizquant_jax._backends.chips import HOPPER
from gizquant_jax._backends.chips import Chip as Chip
from gizquant_jax._backends.native import library
from gizquant_jax._core import jax_compat
from gizquant_jax._formats.quantized import Layout
from gizquant_jax.errors import GizquantError
from gizquant_jax.pallas.gpu_target import GpuTarget

Kind = Literal["native", "pallas", "xla"]
Family = Literal["wgmma", "mma"]
Implementation = Kind | None
Choice = Implementation | Literal["xla by environment"]
"""An `implementation` argument, once the environment has had its say."""

ENVIRONMENT_VARIABLE = "GIZQUANT_IMPLEMENTATION"
AUTOMATIC_AXES = (
    "on a TPU or within `shard_map`, a kernel cannot be split along automatic mesh axes, only "
    "along explicit or manual ones"
)

NEWEST_CHECKED_JAX = (0, 12, 2)
"""Pallas and Mosaic change with every release. Raise this once CI has passed on a newer one."""

_OLDEST_GPU_COMPILER, _OLDEST_GPU_INTERPRETER = (0, 11, 2), (0, 12)
_OLDEST_CAPABILITY, _NEWEST_CAPABILITY = (8, 0), (12, 0)

# JAX's caches tell the values of these apart.
_assumed_chip = jax.make_user_context(None)
_mma_is_forced = jax.make_user_context(False)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The path that a call takes. `plan` gives one.

    Args:
        implementation: "native", "pallas" or "xla".
        backend: "cpu", "tpu" or "gpu": whose kernels run, or for which chip XLA's path is sized.
        interpreted: Whether Pallas's interpreter runs the kernels, which is slow.
        reason: Why this path and no other, in words.
        family: Of GPU kernels: "wgmma" for Hopper's, and "mma" for those of the other GPUs.

    Example:
        >>> gq.plan(gq.encode(jnp.ones((16, 128))), "xla").implementation
        'xla'
    """

    implementation: Kind
    backend: Layout
    interpreted: bool
    reason: str
    family: Family | None = dataclasses.field(default=None, kw_only=True)

    @property
    def kernels(self) -> ModuleType:
        return importlib.import_module(f"gizquant_jax.pallas.{self.backend}")


@dataclasses.dataclass(frozen=True)
class Request:
    """What an operation tells the backends about itself."""

    layout: Layout
    """The weight's."""
    choice: Choice = None
    unsupported: Mapping[Kind, str | None] = dataclasses.field(default_factory=dict)
    """For each kind of kernels, why it cannot do this operation on any chip."""
    binding: bool = True
    """Whether it is an error if the chosen kernels cannot run. If not, XLA stands in."""


@dataclasses.dataclass(frozen=True)
class Backend:
    """A family of kernels."""

    implementation: Kind
    platforms: tuple[str, ...]
    unsupported: Callable[[Chip, Request], str | None]
    """Why they do not run on a chip of those platforms."""
    reason: Callable[[Chip], str] = lambda chip: f"{chip.kind or chip.platform} has kernels"
    family: Callable[[Chip], Family | None] = lambda chip: None


def _native_unsupported(chip: Chip, request: Request) -> str | None:
    if chip.exported:
        return "an exported program must run with JAX alone"
    return library.load().unsupported_reason


def _native_reason(chip: Chip) -> str:
    return f"the native library runs {library.load().instruction_sets[-1]} on this CPU"


def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def _unchecked_jax(request: Request) -> str | None:
    if jax_compat.VERSION <= NEWEST_CHECKED_JAX or request.choice == "pallas":
        return None
    return (
        f"jax {_dotted(jax_compat.VERSION)} is newer than {_dotted(NEWEST_CHECKED_JAX)}, the last "
        'on which the kernels were checked; if `gizquant selftest` passes, ask for "pallas"'
    )


def _tpu_unsupported(chip: Chip, request: Request) -> str | None:
    if re.match(r"TPU v[234]\b", chip.kind or ""):
        return f"the TPU kernels need v5e or later, not {chip.kind}"
    return _unchecked_jax(request)


def _gpu_unsupported(chip: Chip, request: Request) -> str | None:
    needed = (
        f"the GPU kernels need compute capability {_dotted(_OLDEST_CAPABILITY)} to "
        f"{_dotted(_NEWEST_CAPABILITY)}"
    )
    if chip.kind and not chip.gpu:
        return f"{needed}, and that of {chip.kind} is unknown"
    if chip.gpu and not _OLDEST_CAPABILITY <= chip.gpu.capability <= _NEWEST_CAPABILITY:
        return f"{needed}, and {chip.kind} has {_dotted(chip.gpu.capability)}"
    if jax_compat.VERSION < _OLDEST_GPU_COMPILER:
        return f"the GPU kernels need jax 0.11.2 or later, not {_dotted(jax_compat.VERSION)}"
    if request.choice == "pallas":
        return None
    if not chip.gpu:
        return "the GPU is unknown, and only XLA's path runs on all of them"
    if chip.exported and not chip.at_hand and chip.gpu.capability != HOPPER.capability:
        return f"JAX exports kernels for {chip.kind} only on a machine that has one"
    return _unchecked_jax(request)


def _gpu_family(chip: Chip) -> Family:
    """Kernels that were asked for on an unknown GPU are Hopper's."""
    capability = (chip.gpu or HOPPER).capability
    return "wgmma" if GpuTarget(capability, force_mma=_mma_is_forced.value).wgmma else "mma"


def _gpu_reason(chip: Chip) -> str:
    if not chip.gpu:
        return "they were asked for, so the unknown GPU is taken for an H100"
    return f"{chip.kind} has kernels, for compute capability {_dotted(chip.gpu.capability)}"


BACKENDS = (
    Backend("native", ("cpu",), _native_unsupported, _native_reason),
    Backend("pallas", ("tpu",), _tpu_unsupported),
    Backend("pallas", ("cuda",), _gpu_unsupported, _gpu_reason, _gpu_family),
)
"""They are tried in this order. XLA serves whatever none of them does."""


def assuming(chip: Chip) -> AbstractContextManager[None]:
    """For tests and benchmarks: what is traced and lowered within takes its paths for this chip.

    That holds for the chip's own platform, and for the kernels that a CPU interprets.
    """
    return _assumed_chip(chip)


def forcing_mma() -> AbstractContextManager[None]:
    """For tests and benchmarks: what is traced and lowered within runs `mma` on Hopper too."""
    return _mma_is_forced(True)


def _as_assumed(chip: Chip, interpreted_backend: Layout | None = None) -> Chip:
    assumed = _assumed_chip.value
    if assumed and (assumed.platform == chip.platform or assumed.layout == interpreted_backend):
        return dataclasses.replace(assumed, exported=chip.exported)
    return chip


def gpu_target(chip: Chip, plan: Plan) -> GpuTarget:
    """What the GPU kernels of a plan are built for."""
    capability, cores = _as_assumed(chip, plan.backend).gpu or HOPPER
    force_mma = plan.family == "mma" and GpuTarget(capability).wgmma
    return GpuTarget(capability, cores, plan.interpreted, force_mma)


def has_int8_product(chip: Chip, plan: Plan | None = None) -> bool:
    """Whether a product may be of INT8 matrices: in the plan's kernels, or else in XLA."""
    return _as_assumed(chip, plan.backend if plan else None).has_int8_product


def choose(implementation: Implementation) -> Choice:
    """Check a user's argument, and let the environment fill in for None.

    This is called outside our own `jit`s, so that their caches tell the two settings apart.
    """
    if implementation not in (None, *get_args(Kind)):
        raise GizquantError(
            f'implementation is None, "native", "pallas" or "xla", not {implementation!r}'
        )
    setting = os.environ.get(ENVIRONMENT_VARIABLE, "")
    if setting.strip().lower() not in ("", "xla"):
        raise GizquantError(f"{ENVIRONMENT_VARIABLE} is {setting!r}; set it to xla, or unset it")
    return "xla by environment" if setting.strip() and not implementation else implementation


def plan(chip: Chip, request: Request) -> Plan:
    """The path for an operation. It raises if kernels were asked for that cannot run."""
    chip, choice = _as_assumed(chip), request.choice
    if choice == "xla":
        return Plan("xla", chip.layout, False, "it was asked for")
    if choice == "xla by environment":
        return Plan("xla", chip.layout, False, f"{ENVIRONMENT_VARIABLE} asks for it")
    if choice == "pallas" and chip.platform == "cpu" and not request.unsupported.get("pallas"):
        gpu = request.layout == "gpu" and jax_compat.VERSION >= _OLDEST_GPU_INTERPRETER
        family = _gpu_family(_as_assumed(chip, "gpu")) if gpu else None
        layout: Layout = "gpu" if gpu else "tpu"
        return Plan("pallas", layout, True, "a CPU runs the interpreter", family=family)
    reason = request.unsupported.get(choice) if choice else None
    for backend in BACKENDS:
        if chip.platform in backend.platforms and choice in (None, backend.implementation):
            kind = backend.implementation
            reason = request.unsupported.get(kind) or backend.unsupported(chip, request)
            if not reason:
                family = backend.family(chip)
                return Plan(kind, chip.layout, False, backend.reason(chip), family=family)
    if choice and request.binding:
        reason = reason or f"it has no kernels for {chip.platform}"
        raise GizquantError(f'implementation="{choice}" cannot run: {reason}; use "xla"')
    return Plan("xla", chip.layout, False, reason or f"there are no kernels for {chip.platform}")
