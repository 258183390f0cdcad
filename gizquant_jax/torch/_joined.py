"""A weight that transformers concatenates as it loads, and that we multiply by part after part."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torchax.tensor
from jax import Array


class Joined(torchax.tensor.Tensor):
    """Packed weights cannot be concatenated. Any use but a product does so, and `fuse` warns."""

    @staticmethod
    def __new__(cls: Any, parts: Sequence[Array], axis: int, environment: Any) -> Any:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        spec = jax.ShapeDtypeStruct(shape, parts[0].dtype)
        tensor = torchax.tensor.Tensor.__new__(cls, spec, environment)
        tensor.spec = spec
        return tensor

    def __init__(self, parts: Sequence[Array], axis: int, environment: Any) -> None:
        self.parts, self.axis, self._env = parts, axis % parts[0].ndim, environment

    def __getattr__(self, name: str) -> Array:
        if name != "_elem":  # This is where torchax keeps a tensor's array.
            raise AttributeError(name)
        self._elem = jnp.concatenate(self.parts, self.axis)
        return self._elem

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def ndim(self) -> int:
        return self.spec.ndim

    @property
    def dtype(self) -> Any:
        return torchax.ops.mappings.j2t_dtype(self.spec.dtype)

    def transpose(self, first: int, second: int) -> "Joined":
        first, second = first % self.ndim, second % self.ndim
        axis = {first: second, second: first}.get(self.axis, self.axis)
        return Joined([part.swapaxes(first, second) for part in self.parts], axis, self._env)


def product(weight: Any, output_axis: int, multiply: Callable[[Array], Array]) -> Array:
    """`multiply(weight)`, whose last axis is the weight's `output_axis`, for any tensor."""
    if isinstance(weight, Joined) and weight.axis == output_axis:
        return jnp.concatenate([multiply(part) for part in weight.parts], axis=-1)
    return multiply(weight.jax())
