"""Training with quantized weights, products and optimizer state, and adapters on a packed base."""

from gizquant_jax.training._adapters import init_adapters, with_adapters
from gizquant_jax.training._low_precision import low_precision
from gizquant_jax.training._merging import merge_adapters
from gizquant_jax.training._quantization_aware import quantization_aware
from gizquant_jax.training._quantized_state import quantized_state
from gizquant_jax.training._saving_adapters import save_adapters

__all__ = [
    "init_adapters",
    "low_precision",
    "merge_adapters",
    "quantization_aware",
    "quantized_state",
    "save_adapters",
    "with_adapters",
]
