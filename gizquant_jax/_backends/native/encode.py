"""Encoding a stack of weights, in the terms of `cpp/encode.cc`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from gizquant_jax import rotation
from gizquant_jax._backends.native.library import Call
from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.levels import TableLevels
from gizquant_jax._formats.registry import is_built_in
from gizquant_jax._formats.rotated_codebook import Codebook


def unsupported(scheme: Format) -> str | None:
    """Why the encoder does not take this format, if it does not."""
    decoding = scheme.decoding
    is_mirrored_codebook = decoding.scaled and decoding.levels == TableLevels(mirrored=True)
    # A user's subclass may choose its scales or codes otherwise.
    if is_mirrored_codebook and scheme.bits <= 4 and is_built_in(scheme):
        return None
    return "the native encoder takes only q2 to q4, with a mirrored codebook"


def call(w: Array, codebooks: Array, scheme: Codebook, view: View) -> Call:
    """Codes `[stack, words, rows]` and scales `[stack, blocks, rows]` for a stack of matrices."""
    rows, columns = scheme.padded(view)
    operands: dict[str, Array | np.ndarray] = {
        "w": w if w.dtype in (jnp.bfloat16, jnp.float16) else w.astype(jnp.float32),
        "signs": rotation.signs()[None, None],
        "magnitudes": codebooks.astype(jnp.float32)[:, None],
        "starts": jax.vmap(scheme.trial_scales)(codebooks)[:, None],
    }
    results = {
        "codes": ShapeDtypeStruct((len(w), columns * scheme.bits // 32, rows), jnp.uint32),
        "scales": ShapeDtypeStruct((len(w), columns // BLOCK_SIZE, rows), jnp.bfloat16),
    }
    options = {"bits": scheme.bits, "inputs_first": view.inputs_first}
    return Call("encode", operands, results, options)
