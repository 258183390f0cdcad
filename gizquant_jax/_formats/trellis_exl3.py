"""EXL3, the trellis of exllamav3: the rings of t2 to t6, with longer windows and other hashes."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax.typing import DTypeLike

from gizquant_jax._formats.trellis import RingFormat
from gizquant_jax._formats.trellis_levels import Hash, Mixing, TrellisLevels
from gizquant_jax.errors import GizquantError

_HASHES = {
    "3inst": Hash(Mixing.HALF_FLOATS, 89226354, 64248484),
    "mcg": Hash(Mixing.HALF_FLOATS, 0xCBAC1FED),
    "mul1": Hash(Mixing.SCALED_BYTES, 0x83DCD12D),
}


@dataclasses.dataclass(frozen=True)
class EXL3(RingFormat):
    """exl3: the layers of an exllamav3 checkpoint. They can be loaded, but not encoded.

    Args:
        width: The bits of code for each weight, from 1 to 8.
        codebook: The hash: "mul1", "mcg", or "3inst", which a file does not mark.

    Raises:
        GizquantError: For any other value.

    Example:
        >>> gq.formats.parse_format("exl3:width=3")
        EXL3(width=3, codebook='mul1')
    """

    width: int = 4
    codebook: str = "mul1"

    rotation_size: ClassVar[int] = 128  # type: ignore[misc]
    scale_dtype: ClassVar[DTypeLike] = jnp.float16  # type: ignore[misc]
    name = "exl3"
    encodes = False

    def __post_init__(self) -> None:
        if self.width not in range(1, 9):
            raise GizquantError(f"exl3 has a width of 1 to 8 bits, not {self.width!r}")
        if self.codebook not in _HASHES:
            raise GizquantError(f"exl3's codebook is {', '.join(_HASHES)}, not {self.codebook!r}")

    @property
    def bits(self) -> int:  # type: ignore[override]
        return self.width

    @property
    def level_kind(self) -> TrellisLevels:
        return TrellisLevels(16, _HASHES[self.codebook])
