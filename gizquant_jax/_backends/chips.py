"""What a computation is compiled for, and what such a chip can do."""

import dataclasses
import re
from typing import Any, NamedTuple

import jax
from jax.extend.backend import backends

from gizquant_jax._core import jax_compat
from gizquant_jax._formats.quantized import Layout

_LAYOUTS: dict[str, Layout] = {"tpu": "tpu", "cuda": "gpu", "rocm": "gpu", "gpu": "gpu"}
_AMD_NAME = re.compile(r"AMD|Radeon|Instinct|^MI\d|^gfx", re.IGNORECASE)


class Gpu(NamedTuple):
    """What the kernels need to know of an NVIDIA GPU."""

    capability: tuple[int, int]
    cores: int
    """Its multiprocessors, of which a MIG slice has only a part."""


HOPPER = Gpu((9, 0), 132)

_GPU_MODELS = {
    "P100": Gpu((6, 0), 56),
    "V100": Gpu((7, 0), 80),
    "T4": Gpu((7, 5), 40),
    r"RTX 20[678]0": Gpu((7, 5), 46),
    "A100|A800": Gpu((8, 0), 108),
    "A30": Gpu((8, 0), 56),
    "A10G": Gpu((8, 6), 80),
    "A10": Gpu((8, 6), 72),
    "A40|RTX A6000": Gpu((8, 6), 84),
    "RTX A[2-5][05]00": Gpu((8, 6), 48),
    "RTX 3090": Gpu((8, 6), 82),
    "RTX 30[5-8]0": Gpu((8, 6), 46),
    "L4": Gpu((8, 9), 58),
    "L40|RTX 6000 Ada": Gpu((8, 9), 142),
    "RTX 4090": Gpu((8, 9), 128),
    r"RTX 40[5-8]0|L20|RTX \d{4} Ada": Gpu((8, 9), 46),
    "H100 PCIe": Gpu((9, 0), 114),
    "H100|H800|G?H200": HOPPER,
    "H20": Gpu((9, 0), 78),
    "B100|G?B200": Gpu((10, 0), 148),
    "G?B300": Gpu((10, 3), 148),
    "RTX PRO 6000": Gpu((12, 0), 188),
    "RTX 5090": Gpu((12, 0), 170),
    r"RTX 50[5-8]0|RTX PRO \d{4}": Gpu((12, 0), 48),
    "GB10": Gpu((12, 1), 48),
}
"""For abstract devices, which have a name and no capability. The first pattern that fits counts.

A pattern that covers several models has a typical core count, which affects only speed.
"""


def _gpu_named(kind: str, cores: int | None) -> Gpu | None:
    for pattern, model in _GPU_MODELS.items():
        # Letters may follow a model's number, as in the virtual "H100L-1-12C".
        if re.search(rf"\b(?:{pattern})(?!\d)", kind):
            return Gpu(model.capability, cores or model.cores)
    return None


def default_device() -> Any:
    chosen = jax_compat.option("jax_default_device")
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


@dataclasses.dataclass(frozen=True)
class Chip:
    """What a computation is compiled for."""

    platform: str
    """The platform's name in lowering: a GPU's is "cuda" or "rocm"."""
    kind: str | None = None
    """The device's name, unless no such device is at hand, as when exporting."""
    exported: bool = False
    """Whether the program is for `jax.export`, and so has to run with JAX alone."""
    gpu: Gpu | None = None
    """Set for a CUDA device that is real or has a known name."""
    at_hand: bool = False
    """Whether it is this process's default device."""

    def __post_init__(self) -> None:
        if self.platform == "cuda" and self.kind and not self.gpu:
            object.__setattr__(self, "gpu", _gpu_named(self.kind, None))

    @classmethod
    def of(cls, device: Any) -> "Chip":
        """For a device, real or abstract."""
        platform, kind = device.platform, device.device_kind
        if platform not in ("gpu", "cuda"):
            return cls(platform, kind)
        capability = getattr(device, "compute_capability", None)
        cores = getattr(device, "core_count", None) or getattr(device, "num_cores", None)
        if _AMD_NAME.search(capability or kind):  # ROCm's capabilities are like "gfx942".
            return cls("rocm", kind)
        if capability is None:
            return cls("cuda", kind, gpu=_gpu_named(kind, cores))
        major, minor = map(int, re.findall(r"\d+", capability))
        return cls("cuda", kind, gpu=Gpu((major, minor), cores or HOPPER.cores))

    @classmethod
    def named(cls, kind: str) -> "Chip":
        """For a `device_kind`, such as "NVIDIA A100" or "TPU7x"."""
        platform = "tpu" if kind.startswith("TPU") else "gpu"
        return cls.of(jax.sharding.AbstractDevice(kind, None, platform))

    @classmethod
    def default(cls) -> "Chip":
        return dataclasses.replace(cls.of(default_device()), at_hand=True)

    @classmethod
    def lowering_for(cls, platform: str, mesh_device: Any, exported: bool) -> "Chip":
        """The chip of the program's mesh, or else of this machine if it is of that platform."""
        chip = cls.default()
        # A mesh has only its device's name. A real device of that name also has its capability.
        if mesh_device is not None and mesh_device.device_kind != chip.kind:
            abstract = cls.of(mesh_device)
            chip = abstract if abstract.platform == platform else chip
        if chip.platform != platform:
            chip = cls(platform)
        return dataclasses.replace(chip, exported=exported)

    def local_device(self) -> Any:
        """A device of this process that is such a chip, or None. The default device comes first."""
        client = backends().get(self.platform)
        devices = client.local_devices() if client else []
        matching = [device for device in devices if self.kind in (None, device.device_kind)]
        return default_device() if default_device() in matching else next(iter(matching), None)

    @property
    def layout(self) -> Layout:
        """The layout that is fast on this chip."""
        return _LAYOUTS.get(self.platform, "cpu")

    @property
    def has_int8_product(self) -> bool:
        """Whether it multiplies INT8 matrices. Of the TPUs, only v5 and v6 are known to."""
        return self.platform != "tpu" or bool(re.match(r"TPU v[56]", self.kind or ""))

    @property
    def supports_custom_partitioning(self) -> bool:
        """Whether its compiler takes `custom_partitioning`."""
        return self.platform in ("cpu", "cuda")

    @property
    def encode_budget(self) -> int:
        """How many weights to encode at a time. On a CPU they should fit in the cache."""
        return 1 << (17 if self.platform == "cpu" else 22)

    def decode_budget(self, weights: int, tokens: int = 0) -> int:
        """How many weights to decode at a time. With many tokens, larger chunks multiply faster."""
        most_on_cpu = 1 << (18 if tokens < 64 else 20)
        most = most_on_cpu if self.platform == "cpu" else 1 << 24
        return min(most, max(weights // 16, 1 << 16))
