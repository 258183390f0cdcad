"""The one place that chooses between XLA and the kernels, and how much XLA takes at a time."""

import dataclasses
import importlib
import os
import re
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Literal, get_args

import jax

from gizquant_jax._backends.native import library
from gizquant_jax._core import jax_compat
from gizquant_jax._formats.quantized import Layout
from gizquant_jax.errors import GizquantError

Kind = Literal["native", "pallas", "xla"]
Implementation = Kind | None
Choice = Implementation | Literal["xla by environment"]
"""An `implementation` argument, once the environment has had its say."""

ENVIRONMENT_VARIABLE = "GIZQUANT_IMPLEMENTATION"
AUTOMATIC_AXES = (
    "on a TPU or within `shard_map`, a kernel cannot be split along automatic mesh axes, only "
    "along explicit or manual ones"
)

_OLDEST_GPU_COMPILER, _OLDEST_GPU_INTERPRETER = (0, 11, 2), (0, 12)
_LAYOUTS: dict[str, Layout] = {"tpu": "tpu", "cuda": "gpu", "gpu": "gpu"}


@dataclasses.dataclass(frozen=True)
class Chip:
    """What a computation is compiled for."""

    platform: str
    kind: str | None = None
    """The device's name, unless no such device is at hand, as when exporting."""
    exported: bool = False
    """Whether the program is for `jax.export`, and so has to run with JAX alone."""

    @classmethod
    def default(cls) -> "Chip":
        chosen = jax_compat.option("jax_default_device")
        device = chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]
        return cls(device.platform, device.device_kind)

    @classmethod
    def lowering_for(cls, platform: str, mesh_kind: str | None, exported: bool) -> "Chip":
        """The chip of the operands' mesh, or else of this machine if it is of that platform."""
        if mesh_kind not in (None, "cpu"):
            return cls(platform, mesh_kind, exported)
        here = cls.default()
        if here.layout == cls(platform).layout:
            return cls(here.platform, here.kind, exported)
        return cls(platform, None, exported)

    @property
    def layout(self) -> Layout:
        """The layout that is fast on this chip."""
        return _LAYOUTS.get(self.platform, "cpu")

    @property
    def supports_custom_partitioning(self) -> bool:
        """Whether its compiler takes `custom_partitioning`."""
        return self.platform in ("cpu", "cuda", "gpu")

    @property
    def encode_budget(self) -> int:
        """The weights to encode at a time. A CPU's should stay in its cache."""
        return 1 << (17 if self.platform == "cpu" else 22)

    def decode_budget(self, weights: int, tokens: int = 0) -> int:
        """The weights to decode at a time. Many tokens pay for a taller matrix."""
        most_on_cpu = 1 << (18 if tokens < 64 else 20)
        most = most_on_cpu if self.platform == "cpu" else 1 << 24
        return min(most, max(weights // 16, 1 << 16))


@dataclasses.dataclass(frozen=True)
class Plan:
    """The path that a call takes. `plan` gives one.

    Args:
        implementation: "native", "pallas" or "xla".
        backend: "cpu", "tpu" or "gpu": whose kernels run, or for which chip XLA's path is sized.
        interpreted: Whether Pallas's interpreter runs the kernels, which is slow.
        reason: Why this path and no other, in words.

    Example:
        >>> gq.plan(gq.encode(jnp.ones((16, 128))), "xla").implementation
        'xla'
    """

    implementation: Kind
    backend: Layout
    interpreted: bool
    reason: str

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


@dataclasses.dataclass(frozen=True)
class Backend:
    """A family of kernels."""

    implementation: Kind
    platforms: tuple[str, ...]
    unsupported: Callable[[Chip, Request], str | None]
    """Why they do not run on a chip of those platforms."""
    reason: Callable[[Chip], str] = lambda chip: f"{chip.kind or chip.platform} has kernels"


def _native_unsupported(chip: Chip, request: Request) -> str | None:
    if chip.exported:
        return "an exported program must run with JAX alone"
    return library.load().unsupported_reason


def _native_reason(chip: Chip) -> str:
    return f"the native library runs {library.load().instruction_sets[-1]} on this CPU"


def _tpu_unsupported(chip: Chip, request: Request) -> str | None:
    too_old = re.match(r"TPU v[234]\b", chip.kind or "")
    return f"the TPU kernels need v5e or later, not {chip.kind}" if too_old else None


def _hopper_unsupported(chip: Chip, request: Request) -> str | None:
    if chip.kind and not re.search(r"\bG?H\d{2,3}\b", chip.kind):
        return f"the GPU kernels need a Hopper GPU such as the H100, not {chip.kind}"
    if jax_compat.VERSION < _OLDEST_GPU_COMPILER:
        return f"the GPU kernels need jax 0.11.2 or later, not {jax.__version__}"
    if not chip.kind and request.choice is None and request.layout != "gpu":
        return "the GPU is unknown, and the weight is not in the gpu layout"
    return None


BACKENDS = (
    Backend("native", ("cpu",), _native_unsupported, _native_reason),
    Backend("pallas", ("tpu",), _tpu_unsupported),
    Backend("pallas", ("cuda", "gpu"), _hopper_unsupported),
)
"""They are tried in this order. XLA serves whatever none of them does."""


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
    choice = request.choice
    if choice == "xla":
        return Plan("xla", chip.layout, False, "it was asked for")
    if choice == "xla by environment":
        return Plan("xla", chip.layout, False, f"{ENVIRONMENT_VARIABLE} asks for it")
    if choice == "pallas" and chip.platform == "cpu" and not request.unsupported.get("pallas"):
        gpu = request.layout == "gpu" and jax_compat.VERSION >= _OLDEST_GPU_INTERPRETER
        return Plan("pallas", "gpu" if gpu else "tpu", True, "a CPU runs the interpreter")
    reason = request.unsupported.get(choice) if choice else None
    for backend in BACKENDS:
        if chip.platform in backend.platforms and choice in (None, backend.implementation):
            kind = backend.implementation
            reason = request.unsupported.get(kind) or backend.unsupported(chip, request)
            if not reason:
                return Plan(kind, chip.layout, False, backend.reason(chip))
    if choice:
        reason = reason or f"it has no kernels for {chip.platform}"
        raise GizquantError(f'implementation="{choice}" cannot run: {reason}; use "xla"')
    return Plan("xla", chip.layout, False, reason or f"there are no kernels for {chip.platform}")
