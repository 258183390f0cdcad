"""A module as the function `apply(params, *args, **kwargs)`."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from jax import Array

from gizquant_jax.errors import GizquantError
from gizquant_jax.torch._binding import bound
from gizquant_jax.torch._environment import copied, dtype_of, running, to_torch
from gizquant_jax.torch._outputs import as_pytree
from gizquant_jax.torch._weights import Recipe, Weights


class ModuleFunction:
    """The module's `forward` as a function of its parameters, which come first."""

    def __init__(self, weights: Weights, constants: Mapping[str, Array]) -> None:
        """The `constants` are the parameters that the caller does not pass."""
        self.weights, self._constants = weights, constants
        self.__name__ = type(weights.module).__name__

    def __call__(self, params: Mapping[str, Array], /, *args: Any, **kwargs: Any) -> Any:
        module = self.weights.module
        self.weights.check(params, self.weights.shapes.keys() - self._constants.keys())
        if _caches_by_default(module):  # A cache of transformers' is no pytree.
            kwargs = {"use_cache": False} | kwargs
        with (
            running(self.__name__),
            bound(module, self.weights.tensors({**self._constants, **params})),
        ):
            return as_pytree(module(*to_torch(args), **to_torch(kwargs)))


def _caches_by_default(module: Any) -> bool:
    return "use_cache" in inspect.signature(module.forward).parameters and hasattr(module, "config")


def of_module(module: Any) -> tuple[dict[str, Array], ModuleFunction]:
    if not isinstance(module, torch.nn.Module):
        raise GizquantError(f"`from_module` takes a torch.nn.Module, not {type(module).__name__}")
    saved = module.state_dict().keys()
    buffers = module.named_buffers(remove_duplicate=False)
    named = [
        *module.named_parameters(remove_duplicate=False),
        *((name, buffer) for name, buffer in buffers if name in saved),
    ]
    params, recipes, ties = {}, [], {}
    first_names: dict[int, str] = {}
    for name, tensor in named:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            continue  # It stays a constant, since `jax.grad` would refuse it.
        if (first_name := first_names.setdefault(id(tensor), name)) != name:
            ties[name] = first_name
            continue
        params[name] = copied(tensor)
        recipes.append(Recipe((name,), (name,), dtype_of(tensor)))
    shapes = {name: array.shape for name, array in params.items()}
    return params, ModuleFunction(Weights(module, recipes, shapes, ties), {})
