"""The pytree that GGUF's block types share."""

from jax import Array

from gizquant_jax._formats.quantized import Quantized, weight_class


@weight_class
class GGMLWeight(Quantized):
    """A weight in one of GGUF's block types."""

    serialized_name = "gizquant_jax.GGMLWeight"

    scales: Array
    """float16 `[..., blocks, rows]`."""
    mins: Array | None = None
    """float16 `[..., blocks, rows]`."""
    subs: Array | None = None
    """Each block's sub-scale bytes as little-endian words: `[..., blocks * words, rows]`."""
