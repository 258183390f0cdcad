"""PyTorch's modules and transformers' checkpoints as JAX functions. It needs the extra `torch`."""

from gizquant_jax.torch._api import from_module, load

__all__ = ["from_module", "load"]
