"""The formats that come with the library, and the other names that they answer to."""

from gizquant_jax._formats.affine import Affine
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.floats import Float8, Half
from gizquant_jax._formats.ggml import GGUF_FORMATS
from gizquant_jax._formats.integer import Integer
from gizquant_jax._formats.rotated_codebook import Codebook
from gizquant_jax._formats.scaled import BNB_FP4, FP8, MXFP4, MXFP8, NF4, NVFP4
from gizquant_jax._formats.trellis import Trellis
from gizquant_jax._formats.trellis_exl3 import EXL3
from gizquant_jax._formats.w4 import W4, Int8Tensorwise

BUILT_IN: tuple[Format, ...] = (
    *(Codebook(bits) for bits in range(2, 9)),
    Float8(),
    Half("bf16"),
    Half("f16"),
    *(W4(bits, has_codebook=bits <= 4) for bits in (3, 4, 5, 6)),
    Int8Tensorwise(),
    *GGUF_FORMATS.values(),
    *(Integer(bits) for bits in (2, 4, 8)),
    *(Integer(bits, signed=False, zero_points="integer") for bits in (2, 4, 8)),
    Affine(),
    *(NF4, BNB_FP4, MXFP4, NVFP4),
    *(FP8, MXFP8),
    *(Trellis(bits) for bits in range(2, 7)),
    EXL3(),
)

ALIASES: dict[str, Format] = {
    **{str(bits): Codebook(bits) for bits in range(2, 9)},
    **{kind.lower(): scheme for kind, scheme in GGUF_FORMATS.items()},
    "asym_w4a8_int8": W4(),
}
"""A format's own name wins over an alias."""
