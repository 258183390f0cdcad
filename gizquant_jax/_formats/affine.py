"""affine: integers in groups, in the variants that ONNX has no type for."""

import dataclasses

import numpy as np

from gizquant_jax import rotation
from gizquant_jax._core.numbers import FLOAT_DTYPES
from gizquant_jax._formats.decoding import NIBBLE_BITS
from gizquant_jax._formats.integer import GroupedIntegers, Integer
from gizquant_jax._formats.scalar import check_block_size, check_choice
from gizquant_jax.errors import GizquantError


@dataclasses.dataclass(frozen=True)
class Affine(GroupedIntegers):
    """affine: unsigned integers of any width, with a scale and a shift for each block of inputs.

    It holds what `Integer` cannot: GPTQ's 3 bits, MLX's offsets and ComfyUI's rotated W4A4.

    Args:
        code_bits: From 2 to 8.
        block_size: The inputs that share a scale, or None for all of a row.
        zero_points: "offset" for `code * scale + offset`. Or else a weight is
            `(code - zero point) * scale`, with None for the middle code, "integer" for a byte a
            block, and "packed" for half a byte.
        scale_dtype: Of scales and offsets: "float32", "float16" or "bfloat16".
        rotation_size: The inputs that are rotated together, as in `W4`, or None.

    Raises:
        GizquantError: For any other value, or for packed zero points with more than 4 bits or with
            blocks that do not divide 64.

    Example:
        >>> gq.formats.Affine(3) == gq.formats.parse_format("affine:code_bits=3")
        True
    """

    code_bits: int = 4
    block_size: int | None = 64
    zero_points: str | None = "offset"
    scale_dtype: str = "float32"
    rotation_size: int | None = None

    name = "affine"
    signed = False

    def __post_init__(self) -> None:
        check_choice("code_bits", self.code_bits, range(2, 9))
        check_block_size(self.block_size)
        check_choice("zero_points", self.zero_points, (None, "integer", "packed", "offset"))
        check_choice("scale_dtype", self.scale_dtype, FLOAT_DTYPES)
        if self.rotation_size is not None:
            rotation.regular_hadamard(self.rotation_size)  # It checks the size.
        if self.zero_points == "packed" and not _can_pack(self.bits, self.block_size):
            raise GizquantError(
                "packed zero points need codes of at most 4 bits and a block_size that divides 64; "
                "use zero_points=integer"
            )

    @property
    def bits(self) -> int:  # type: ignore[override]
        return self.code_bits

    @property
    def rotation(self) -> np.ndarray | None:
        return rotation.regular_hadamard(self.rotation_size) if self.rotation_size else None


def _can_pack(bits: int, block_size: int | None) -> bool:
    """Whether zero points fit in half a byte, and each 128 inputs have an even number of them."""
    return bits <= NIBBLE_BITS and block_size is not None and 64 % block_size == 0


def integers(
    bits: int, block_size: int | None, scale_dtype: str, zero_points: bool
) -> Integer | Affine:
    """The format for a file's unsigned codes: one of ONNX's types, wherever that is compact.

    Without zero points, the middle code is zero.
    """
    # In such small blocks, whole bytes would take over a tenth more than a file's packed ones.
    bytes_are_wasteful = block_size is not None and bits * block_size <= 32 and bits < NIBBLE_BITS
    if zero_points and bytes_are_wasteful and _can_pack(bits, block_size):
        return Affine(bits, block_size, "packed", scale_dtype)
    kind = "integer" if zero_points else None
    if bits in (2, 4, 8):
        return Integer(bits, False, block_size, kind, scale_dtype)
    return Affine(bits, block_size, kind, scale_dtype)
