"""Encoding a stack of weights, in the terms of `cpp/encode.cc`."""

from typing import NamedTuple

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


class Feedback(NamedTuple):
    """For each block, `[stack, blocks, ...]`, what `_encoding/block_feedback.py` prepares."""

    feedback_matrices: Array
    error_weights: Array
    loss_hessians: Array
    trial_scales: np.ndarray
    """The same four for all blocks."""


def unsupported(scheme: Format) -> str | None:
    """Why the encoder does not take this format, if it does not."""
    decoding = scheme.decoding
    is_mirrored_codebook = decoding.scaled and decoding.levels == TableLevels(mirrored=True)
    # A user's subclass may choose its scales or codes otherwise.
    if is_mirrored_codebook and scheme.bits <= 6 and is_built_in(scheme):
        return None
    return "the native encoder takes only q2 to q6, with a mirrored codebook"


def call(
    w: Array, codebooks: Array, scheme: Codebook, view: View, feedback: Feedback | None = None
) -> Call:
    """Codes `[stack, words, rows]` and scales `[stack, blocks, rows]` for a stack of matrices."""
    rows, columns = scheme.padded(view)
    operands: dict[str, Array | np.ndarray] = {
        "w": w if w.dtype in (jnp.bfloat16, jnp.float16) else w.astype(jnp.float32),
        "signs": rotation.signs()[None, None],
        "magnitudes": codebooks.astype(jnp.float32)[:, None],
        "starts": jax.vmap(scheme.trial_scales)(codebooks)[:, None],
    }
    if feedback is not None:
        # An entry below the diagonal also stands for its mirror image.
        triangles = jnp.tril(feedback.loss_hessians) + jnp.tril(feedback.loss_hessians, -1)
        operands |= {
            "feedback_matrices": feedback.feedback_matrices.reshape(len(w), columns, BLOCK_SIZE),
            "error_weights": feedback.error_weights,
            "loss_triangles": triangles.reshape(len(w), columns, BLOCK_SIZE),
            "feedback_trials": feedback.trial_scales[None, None],
        }
    results = {
        "codes": ShapeDtypeStruct((len(w), columns * scheme.bits // 32, rows), jnp.uint32),
        "scales": ShapeDtypeStruct((len(w), columns // BLOCK_SIZE, rows), jnp.bfloat16),
    }
    options = {"bits": scheme.bits, "inputs_first": view.inputs_first}
    return Call("encode", operands, results, options)
