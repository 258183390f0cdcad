"""The backends, and the choice among them: the first that can serve a request runs it."""

import abc
import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, ClassVar, Literal, Protocol, get_args

import jax
from jax import Array

from gizquant_jax._backends.chips import HOPPER
from gizquant_jax._backends.chips import Chip as Chip
from gizquant_jax._backends.native import library
from gizquant_jax._core import jax_compat
from gizquant_jax._formats.quantized import Layout
from gizquant_jax.errors import GizquantError
from gizquant_jax.pallas.gpu_target import GpuTarget
from gizquant_jax.pallas.tpu_target import TpuTarget

Kind = Literal["native", "pallas", "xla"]
Family = Literal["wgmma", "mma"]
Implementation = Kind | None
Choice = Implementation | Literal["xla by environment", "pallas by environment"]
"""An `implementation` argument, with the environment variable applied.

"pallas by environment" is like None, except that it also gives kernels to a job of many processes.
"""

ENVIRONMENT_VARIABLE = "GIZQUANT_IMPLEMENTATION"
AUTOMATIC_AXES = (
    "on a TPU or within `shard_map`, a kernel cannot be split along automatic mesh axes, only "
    "along explicit or manual ones"
)

NEWEST_CHECKED_JAX = (0, 12, 2)
"""Pallas and Mosaic change with every release. Raise this once CI has passed on a newer one."""

_SETTINGS: dict[str, Choice] = {
    "": None,
    "xla": "xla by environment",
    "pallas": "pallas by environment",
}
_INTERPRETED = "a CPU runs the interpreter"
_OLDEST_GPU_COMPILER, _OLDEST_GPU_INTERPRETER = (0, 11, 2), (0, 12)
_OLDEST_CAPABILITY, _NEWEST_CAPABILITY = (8, 0), (12, 0)

# User contexts are part of JAX's cache keys, so a change traces and lowers a program again.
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


@dataclasses.dataclass(frozen=True)
class Request:
    """What an operation tells the backends about itself."""

    layout: Layout | None
    """The layout of its weight, if it has one."""
    choice: Choice = None
    unsupported: Mapping[Kind, str | None] = dataclasses.field(default_factory=dict)
    """For each kind of kernels, why it cannot run this operation on any chip."""
    binding: bool = True
    """Whether it is an error if the chosen kernels cannot run. If not, XLA replaces them."""


class Call(Protocol):
    """An operation on the leaves of its operands, in the form that each backend needs."""

    def by_xla(self, chip: Chip, *leaves: Array) -> Sequence[Array]: ...

    def by_native(self, *leaves: Array) -> Sequence[Array]: ...

    def by_pallas(self, module: ModuleType, target: Any, *leaves: Array) -> Sequence[Array]: ...


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """One way to run operations on a chip."""

    chip: Chip

    implementation: ClassVar[Kind]
    platform: ClassVar[str]

    def applies(self, request: Request) -> bool:
        """Whether it is a candidate at all, so that its refusal is worth reporting."""
        return self.chip.platform == self.platform and request.choice in (None, self.implementation)

    def unsupported(self, request: Request) -> str | None:
        """Why it does not run on this chip, if it does not."""
        return None

    @abc.abstractmethod
    def plan(self) -> Plan: ...

    @abc.abstractmethod
    def run(self, call: Call, *leaves: Array) -> Sequence[Array]: ...


@dataclasses.dataclass(frozen=True)
class Xla(Backend):
    reason: str

    def plan(self) -> Plan:
        return Plan("xla", self.chip.layout, False, self.reason)

    def run(self, call: Call, *leaves: Array) -> Sequence[Array]:
        return call.by_xla(self.chip, *leaves)


class Native(Backend):
    implementation, platform = "native", "cpu"

    def unsupported(self, request: Request) -> str | None:
        if self.chip.exported:
            return "an exported program must run with JAX alone"
        return library.load().unsupported_reason

    def plan(self) -> Plan:
        reason = f"the native library runs {library.load().instruction_sets[-1]} on this CPU"
        return Plan("native", "cpu", False, reason)

    def run(self, call: Call, *leaves: Array) -> Sequence[Array]:
        return call.by_native(*leaves)


class Pallas(Backend):
    """Kernels for an accelerator. If they are asked for on a CPU, it interprets them."""

    implementation = "pallas"

    @property
    def interpreted(self) -> bool:
        return self.chip.platform == "cpu"

    def applies(self, request: Request) -> bool:
        return request.choice == "pallas" if self.interpreted else super().applies(request)

    @abc.abstractmethod
    def kernels(self) -> tuple[ModuleType, GpuTarget | TpuTarget]:
        """The kernels' module, whose import is slow, and the target that each of them takes."""

    def run(self, call: Call, *leaves: Array) -> Sequence[Array]:
        return call.by_pallas(*self.kernels(), *leaves)


class Tpu(Pallas):
    platform = "tpu"

    def unsupported(self, request: Request) -> str | None:
        if re.match(r"TPU v[234]\b", self.chip.kind or ""):
            return f"the TPU kernels need v5e or later, not {self.chip.kind}"
        return _unchecked_jax(request)

    def plan(self) -> Plan:
        reason = _INTERPRETED if self.interpreted else f"{self.chip.kind or 'tpu'} has kernels"
        return Plan("pallas", "tpu", self.interpreted, reason)

    def kernels(self) -> tuple[ModuleType, TpuTarget]:
        from gizquant_jax.pallas import tpu

        return tpu, TpuTarget(self.interpreted, _as_assumed(self.chip, "tpu").has_int8_product)


class Gpu(Pallas):
    platform = "cuda"

    def applies(self, request: Request) -> bool:
        interprets = request.layout == "gpu" and jax_compat.VERSION >= _OLDEST_GPU_INTERPRETER
        return super().applies(request) and (interprets or not self.interpreted)

    def unsupported(self, request: Request) -> str | None:
        chip = self.chip
        if self.interpreted:
            return None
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

    def target(self) -> GpuTarget:
        capability, cores = _as_assumed(self.chip, "gpu").gpu or HOPPER
        force_mma = _mma_is_forced.value and GpuTarget(capability).wgmma
        return GpuTarget(capability, cores, self.interpreted, force_mma)

    def plan(self) -> Plan:
        chip = self.chip
        if self.interpreted:
            reason = _INTERPRETED
        elif chip.gpu:
            capability = _dotted(chip.gpu.capability)
            reason = f"{chip.kind} has kernels, for compute capability {capability}"
        else:
            reason = "they were asked for, so the unknown GPU is taken for an H100"
        family: Family = "wgmma" if self.target().wgmma else "mma"
        return Plan("pallas", "gpu", self.interpreted, reason, family=family)

    def kernels(self) -> tuple[ModuleType, GpuTarget]:
        from gizquant_jax.pallas import gpu

        return gpu, self.target()


BACKENDS: tuple[type[Backend], ...] = (Native, Gpu, Tpu)
"""They are tried in this order. `Xla` serves whatever none of them does."""


def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def _unchecked_jax(request: Request) -> str | None:
    if jax_compat.VERSION <= NEWEST_CHECKED_JAX or request.choice == "pallas":
        return None
    return (
        f"jax {_dotted(jax_compat.VERSION)} is newer than {_dotted(NEWEST_CHECKED_JAX)}, the last "
        'on which the kernels were checked; if `gizquant selftest` passes, ask for "pallas"'
    )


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


def choose(implementation: Implementation) -> Choice:
    """Check a user's argument, and let the environment fill in for None.

    Call this outside the library's own `jit`s, so that the setting is part of their cache keys.
    """
    if implementation not in (None, *get_args(Kind)):
        raise GizquantError(
            f'implementation is None, "native", "pallas" or "xla", not {implementation!r}'
        )
    setting = os.environ.get(ENVIRONMENT_VARIABLE, "")
    if setting.strip().lower() not in _SETTINGS:
        raise GizquantError(
            f"{ENVIRONMENT_VARIABLE} is {setting!r}; set it to xla or pallas, or unset it"
        )
    return implementation or _SETTINGS[setting.strip().lower()]


def select(chip: Chip, request: Request) -> Backend:
    """The backend for an operation. It raises if kernels were asked for that cannot run."""
    chip, choice = _as_assumed(chip), request.choice
    if choice == "xla":
        return Xla(chip, "it was asked for")
    if choice == "xla by environment":
        return Xla(chip, f"{ENVIRONMENT_VARIABLE} asks for it")
    if choice == "pallas by environment":
        return select(chip, dataclasses.replace(request, choice=None))
    reason = request.unsupported.get(choice) if choice else None
    for backend in (backend_class(chip) for backend_class in BACKENDS):
        if backend.applies(request):
            reason = request.unsupported.get(backend.implementation) or backend.unsupported(request)
            if not reason:
                return backend
    if choice and request.binding:
        reason = reason or f"it has no kernels for {chip.platform}"
        raise GizquantError(f'implementation="{choice}" cannot run: {reason}; use "xla"')
    return Xla(chip, reason or f"there are no kernels for {chip.platform}")
