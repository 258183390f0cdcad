"""A checkpoint as a module of transformers and its parameters."""

import dataclasses
import functools
import json
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np

from gizquant_jax._io import experts
from gizquant_jax._io.checkpoint import Checkpoint
from gizquant_jax._io.placement import placed
from gizquant_jax._io.safetensors.methods.layers import is_for_activations
from gizquant_jax.errors import GizquantError
from gizquant_jax.torch import _mapping, _skeleton
from gizquant_jax.torch._function import ModuleFunction
from gizquant_jax.torch._mapping import Mapped, Shape

_LARGEST_INTEGER = 1 << 24
"""A language model holds all its dense tensors as floats, which are exact up to here."""


@functools.lru_cache(maxsize=4)
def _mapped(
    config: str, shapes: tuple[tuple[str, Shape], ...], stacks: frozenset[str], causal: bool
) -> Mapped:
    """A model and its quantized copy get one module, and so share their compiled programs."""
    return _mapping.mapped(_skeleton.build(json.loads(config), causal), dict(shapes), stacks)


def _is_idle_bias(checkpoint: Checkpoint, name: str) -> bool:
    """AutoGPTQ gives a bias of zeros to the layers that had none."""
    has_weight = (
        name.endswith(".bias") and name.removesuffix("bias") + "weight" in checkpoint.entries
    )
    entry = checkpoint.entries.get(name)
    return has_weight and entry is not None and not entry.packed and not entry.read().any()


def mapped(checkpoint: Checkpoint, causal: bool) -> Mapped:
    """The module of a checkpoint whose experts are stacked, once every tensor is seen to fit.

    Its `names` are those of entries. What stays `unplaced` is scales for activations.
    """
    if checkpoint.gguf_keys:
        raise GizquantError(
            "a GGUF has no config.json for transformers; take the model's safetensors"
        )
    entry_names = {name: name for name in checkpoint.entries} | checkpoint.ties
    shapes = {name: checkpoint.entries[entry].spec.shape for name, entry in entry_names.items()}
    stacks = frozenset(experts.stacks_in(checkpoint))
    config = json.dumps(checkpoint.config, sort_keys=True)
    result = _mapped(config, tuple(sorted(shapes.items())), stacks, causal)
    for name in result.unplaced:
        if not is_for_activations(name) and not _is_idle_bias(checkpoint, name):
            raise GizquantError(
                f"{name!r} has no place in transformers' {type(result.weights.module).__name__}; "
                "take the weights that go with this config.json"
            )
    slots = result.weights.module.state_dict()
    for recipe in result.weights.recipes:
        for name in map(result.names.__getitem__, recipe.keys):
            entry = checkpoint.entries[entry_names[name]]
            dtype = entry.spec.dtype
            is_float = jnp.issubdtype(dtype, jnp.floating)
            if slots[recipe.targets[0]].is_floating_point() and not is_float:
                raise GizquantError(f"{name!r} is {dtype}; take the model's float weights")
            if not is_float and np.abs(entry.read()).max(initial=0) > _LARGEST_INTEGER:
                raise GizquantError(
                    f"{name!r} has integers above {_LARGEST_INTEGER:,}, such as a hash's, which "
                    "would overflow in JAX; this model cannot run"
                )
    return dataclasses.replace(
        result,
        names={key: entry_names[name] for key, name in result.names.items()},
        unplaced=tuple(filter(is_for_activations, result.unplaced)),
    )


def load(checkpoint: Checkpoint) -> tuple[dict[str, Any], ModuleFunction]:
    checkpoint = experts.stacked(checkpoint, of_any_model=True)
    found = mapped(checkpoint, causal=False)
    if unused := found.unplaced:
        warnings.warn(
            f"activations and the KV cache stay floats, so {len(unused)} tensors for quantizing "
            f"them go unused, such as {unused[0]!r}",
            stacklevel=3,
        )
    read = functools.cache(lambda name: placed(checkpoint.entries[name].read()))
    params: dict[str, Any] = {}
    constants: dict[str, Any] = {}
    for key, name in found.names.items():
        is_float = jnp.issubdtype(checkpoint.entries[name].spec.dtype, jnp.floating)
        (params if is_float else constants)[key] = read(name)
    return params, ModuleFunction(found.weights, constants)
