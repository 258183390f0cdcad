"""Putting a PEFT adapter among a model's parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from gizquant_jax._io.checkpoint import Entry
from gizquant_jax._io.peft import Adapter
from gizquant_jax.errors import GizquantError
from gizquant_jax.models import _lora
from gizquant_jax.models._adapter_sites import Sites
from gizquant_jax.models._finite import check_finite

_REMEDY = "take the base model that the adapter was trained on"


def _factors(adapter: Adapter, sites: Sites) -> dict[str, Any]:
    added = {}
    for path, (down, up, is_embedding) in adapter.factors.items():
        layer = sites.layers.get(path)
        if layer is None or layer.is_embedding != is_embedding:
            remedy = "adapters on experts or routers are not supported; otherwise, " + _REMEDY
            raise GizquantError(f"{path!r} is no linear layer or embedding of the model: {remedy}")
        inputs, outputs = layer.shape[layer.input_axis], layer.shape[1 - layer.input_axis]
        if (down.shape[1], len(up)) != (inputs, outputs):
            raise GizquantError(
                f"the adapter of {path!r} leads from {down.shape[1]} to {len(up)}, and the layer "
                f"from {inputs} to {outputs}; {_REMEDY}"
            )
        for suffix, factor in ((_lora.DOWN, down), (_lora.UP, up)):
            check_finite(path + suffix, factor)
            added[layer.stem + suffix] = jax.device_put(factor)
    return added


def _replacements(
    adapter: Adapter, sites: Sites, parts: Mapping[str, Any], read: Callable[[str, Entry], Any]
) -> dict[str, Any]:
    replaced: dict[str, Any] = {}
    for name, entry in adapter.tensors.items():
        if name not in sites.parts:
            raise GizquantError(f"{name!r} has no place in the model; {_REMEDY}")
        stored_part = sites.parts[sites.ties.get(name, name)]
        if entry.spec.shape != parts[stored_part].shape:
            raise GizquantError(
                f"{name!r} is {list(entry.spec.shape)}, where the model has "
                f"{list(parts[stored_part].shape)}; {_REMEDY}"
            )
        if name not in adapter.copies:
            replaced[stored_part] = read(name, entry)
            continue
        replaced[sites.parts[name]] = read(name, entry)
        for alias in (alias for alias, source in sites.ties.items() if source == name):
            replaced.setdefault(sites.parts[alias], parts[stored_part])
    return replaced


def adapted(
    parts: Mapping[str, Any], adapter: Adapter, sites: Sites, read: Callable[[str, Entry], Any]
) -> dict[str, Any]:
    """The flattened parameters, with the adapter's factors and its replacements."""
    return {**parts, **_replacements(adapter, sites, parts, read), **_factors(adapter, sites)}
