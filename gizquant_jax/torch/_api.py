"""`from_module` and `load`."""

from collections.abc import Callable
from typing import Any

from gizquant_jax._io import reading
from gizquant_jax.errors import error_context
from gizquant_jax.torch import _extra


def from_module(module: Any) -> tuple[dict[str, Any], Callable[..., Any]]:
    """A PyTorch module as a pure JAX function, for `find_linears`, `calibrate`, `fuse` and `grad`.

    The function always runs the module as in `eval()`, and leaves the module as it is.

    Args:
        module: Any `torch.nn.Module` whose control flow does not depend on its inputs' values.

    Returns:
        `(params, apply)`. `params` has a copy of each float tensor of the `state_dict`, by the same
        name, and of tied tensors only the first. Its buffers get no gradient.
        `apply(params, *args, **kwargs)` is the module's `forward`, with arrays in place of tensors.

    Raises:
        GizquantError: If the extra is not installed. `apply` raises it for an operation that cannot
            run in JAX, and names that operation.

    Example:
        >>> import torch
        >>> params, apply = gq.torch.from_module(torch.nn.Linear(128, 16))
        >>> x = jnp.ones((2, 128))
        >>> packed = gq.quantize(params, "q4", gq.find_linears(apply, params, x))
        >>> jax.jit(gq.fuse(apply))(packed, x).shape
        (2, 16)
    """
    _extra.require("`gq.torch.from_module`", "torch", "torchax")
    from gizquant_jax.torch import _function

    return _function.of_module(module)


def load(source: reading.Source) -> tuple[dict[str, Any], Callable[..., Any]]:
    """A checkpoint of transformers as a JAX function. The dense model is never built.

    The code is transformers' own, for the first of the config's `architectures`. It computes in
    float32. No code from the checkpoint's repository is run.

    Args:
        source: A folder or a hub id, whose weights are dense or in any format that `gq.load` reads.

    Returns:
        `(params, apply)`, as from `from_module`. Packed weights stay packed, so `apply` then needs
        `fuse`. Dense ones keep their stored dtype. Separate experts become stacks, with names such
        as `mlp.experts.gate_proj.weight`.

    Raises:
        GizquantError: If the extra is not installed, transformers lacks the architecture, or a
            tensor is missing, unexpected or of another shape.

    Example:
        >>> params, apply = gq.torch.load("openai-community/gpt2")
        >>> jax.jit(gq.fuse(apply))(params, input_ids=jnp.array([[1, 2, 3]])).logits.shape[:2]
        (1, 3)
    """
    _extra.require("`gq.torch.load`", "torch", "torchax", "transformers")
    from gizquant_jax.torch import _pretrained

    checkpoint = reading.read(source)
    with error_context(str(source)):
        return _pretrained.load(checkpoint)
