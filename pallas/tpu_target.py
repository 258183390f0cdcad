"""What the TPU kernels know about their chip. Importing this does not import Mosaic."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class TpuTarget:
    """The TPU that a kernel is built for."""

    interpret: bool
    """Whether Pallas's interpreter runs the kernel, in place of such a chip."""
    has_int8_product: bool
    """Whether its matrix unit multiplies INT8 numbers. That of TPU7x does not."""
