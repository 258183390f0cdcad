"""Looking for NaN and infinity in the tensors that no encoder gets to see."""

import jax
import jax.numpy as jnp
import numpy as np

from gizquant_jax._convert.notes import Note
from gizquant_jax._core.tensor_kinds import words_of
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax.errors import GizquantError

_COPIED = Note("has NaN or infinite values, copied as they are", "have NaN or infinite values")
_LEARNED_WORDS = {"weight", "kernel", "embedding", "bias", "scale", "gamma", "beta"}


def _non_finite_values(tensor: np.ndarray | Quantized) -> np.ndarray:
    floats = [leaf for leaf in jax.tree.leaves(tensor) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    values = [leaf[~np.isfinite(leaf)].astype(np.float32) for leaf in map(np.asarray, floats)]
    return np.concatenate([np.zeros(0, np.float32), *values])


def is_mask(name: str, tensor: np.ndarray | Quantized) -> bool:
    """Whether this is added to scores, with -inf for what is ruled out and no other oddity."""
    words = words_of(name)
    is_score_bias = words[-1:] == ("bias",) and (tensor.ndim > 1 or "logits" in words)
    is_named_so = bool({"mask", "masks", "masked"} & set(words)) or is_score_bias
    return is_named_so and bool(np.isneginf(_non_finite_values(tensor)).all())


def check(name: str, tensor: np.ndarray | Quantized, kept_on_request: bool) -> Note | None:
    """Refuse a broken parameter. A constant, such as a bound to clip at, only gets a note."""
    values = _non_finite_values(tensor)
    if isinstance(tensor, Quantized) and not tensor.scheme.is_finite(tensor):
        values = np.append(values, np.nan)  # It may hide in codes, or in scales held as bytes.
    if not values.size or is_mask(name, tensor):
        return None
    is_learned = bool(_LEARNED_WORDS & set(words_of(name)[-1:]))
    is_broken = is_learned or (tensor.size > 1 and np.isnan(values).any())
    if is_broken and not kept_on_request:
        raise GizquantError(
            f"{name!r} has NaN or infinite values; mend the checkpoint, or copy them with a "
            "--rule that says keep"
        )
    return _COPIED
