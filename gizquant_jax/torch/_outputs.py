"""What a module returns, as a pytree of JAX's."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch

from gizquant_jax.torch._environment import to_jax


@functools.cache
def _record_type(name: str, fields: tuple[str, ...]) -> type:
    """Like an output of transformers, it gives a field as `.logits`, `["logits"]` or `[0]`."""

    def item(record: tuple[Any, ...], key: Any) -> Any:
        return getattr(record, key) if isinstance(key, str) else tuple.__getitem__(record, key)

    return type(name, (collections.namedtuple(name, fields),), {"__getitem__": item})


def as_pytree(output: Any) -> Any:
    if isinstance(output, torch.Tensor):
        return to_jax(output)
    if dataclasses.is_dataclass(output):
        values = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
        present = {name: as_pytree(value) for name, value in values.items() if value is not None}
        return _record_type(type(output).__name__, tuple(present))(**present)
    if isinstance(output, Mapping):
        return {key: as_pytree(value) for key, value in output.items()}
    if isinstance(output, tuple) and hasattr(output, "_fields"):
        return type(output)(*map(as_pytree, output))
    if isinstance(output, list | tuple):
        return (list if isinstance(output, list) else tuple)(map(as_pytree, output))
    return output
