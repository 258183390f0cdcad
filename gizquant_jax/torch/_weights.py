"""How a module's tensors come from a flat dict of parameters."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gizquant_jax._trees import is_packed
from gizquant_jax.errors import GizquantError
from gizquant_jax.torch._environment import to_torch


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Some parameters, and the tensors of the module that are made of them."""

    keys: tuple[str, ...]
    targets: tuple[str, ...]
    dtype: np.dtype
    convert: Callable[[Sequence[Array]], Sequence[Any]] = to_torch


@dataclasses.dataclass(frozen=True, eq=False)
class Weights:
    module: Any
    recipes: Sequence[Recipe]
    shapes: Mapping[str, tuple[int, ...]]
    """Of each parameter, by its key."""
    ties: Mapping[str, str]
    """For each tensor of the module that has no recipe, the one that it is the same as."""

    def check(self, params: Any, keys: Collection[str]) -> None:
        """Refuse parameters that lack one of the `keys`, or have any that the module does not."""
        if not isinstance(params, Mapping):
            raise GizquantError(f"`params` is a dict, not {type(params).__name__}; pass it first")
        if absent := [key for key in keys if key not in params]:
            raise GizquantError(f"`params` lacks {absent[0]!r}; add it")
        for key, value in params.items():
            if key not in self.shapes:
                raise GizquantError(f"{key!r} has no place in the module; remove it from `params`")
            if is_packed(value):
                raise GizquantError(f"{key!r} is packed; call `gq.fuse(apply)` in place of `apply`")
            if value.shape != self.shapes[key]:
                raise GizquantError(
                    f"{key!r} is {list(value.shape)}, where the module has "
                    f"{list(self.shapes[key])}; take the weights that go with it"
                )

    def tensors(self, params: Mapping[str, Array]) -> dict[str, Any]:
        """All the tensors that these parameters make, by their names in the module."""
        buffers = {name for name, _ in self.module.named_buffers()}
        tensors: dict[str, Any] = {}
        for recipe in self.recipes:
            if recipe.keys[0] not in params:
                continue
            arrays = [jnp.asarray(params[key]).astype(recipe.dtype) for key in recipe.keys]
            if recipe.targets[0] in buffers:
                arrays = lax.stop_gradient(arrays)
            tensors.update(zip(recipe.targets, recipe.convert(arrays), strict=True))
        tied = {alias: tensors[name] for alias, name in self.ties.items() if name in tensors}
        return tensors | tied
