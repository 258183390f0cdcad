"""What the GPU kernels know about their chip. Importing this does not import Mosaic."""

import dataclasses

# The shared memory that one program may take, from CUDA's table of compute capabilities. A
# multiprocessor has 1 KiB more. Every other GPU from Ampere on has at least the default.
_SHARED_KIB = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}
_DEFAULT_SHARED_KIB = 99


@dataclasses.dataclass(frozen=True)
class GpuTarget:
    """The GPU that a kernel is built for. The defaults describe an H100."""

    capability: tuple[int, int] = (9, 0)
    multiprocessors: int = 132
    interpret: bool = False
    """Whether Pallas's interpreter runs the kernel, in place of such a chip."""
    force_mma: bool = False
    """Whether Hopper runs the kernels of the other GPUs, so that the two can be compared."""

    @property
    def wgmma(self) -> bool:
        """Whether kernels use Hopper's `wgmma` and TMA. If not, they use `mma` and `cp.async`."""
        return self.capability[0] == 9 and not self.force_mma

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a program may take."""
        return _SHARED_KIB.get(self.capability, _DEFAULT_SHARED_KIB) << 10
