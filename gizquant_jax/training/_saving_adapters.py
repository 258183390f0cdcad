"""Our adapters as a folder of PEFT's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from gizquant_jax import _trees
from gizquant_jax._io import peft, reading
from gizquant_jax.errors import GizquantError, error_context
from gizquant_jax.training._adapters import by_weight


def save_adapters(
    path: reading.Source,
    params: Any,
    adapters: Mapping[str, Array],
    model: Any,
    *,
    base_model: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write adapters as a folder that PEFT loads, and `gq.models.load` too.

    Args:
        path: The folder.
        params: The packed tree that the adapters were trained on.
        adapters: As `init_adapters` gives them. One on a tied table becomes two: for the embedding
            and for the head.
        model: What tells the layers' names: a `gq.models.Model`, or an `apply` from `gq.torch`.
        base_model: The id or path from which PEFT's `AutoPeftModel` is to load the base model.
        overwrite: Whether to replace the adapter that is there.

    Raises:
        GizquantError: If the output exists, or an adapter is on a weight that belongs to no linear
            layer or embedding, such as a stack of experts.

    Example:
        >>> model = gq.models.load("openai-community/gpt2")
        >>> packed = gq.quantize(model.params, {"blk.0.ffn_up.weight": "q4"})
        >>> adapters = gq.training.init_adapters(packed, jax.random.key(0))
        >>> gq.training.save_adapters("gpt2-lora", packed, adapters, model)
    """
    from gizquant_jax.models import Model, _adapter_sites, _lora

    weights = _trees.flatten(params)[0]
    if any(map(_lora.is_factor, weights)):
        raise GizquantError("`params` has an adapter already; train on the model without it")
    if isinstance(model, Model):
        sites = _adapter_sites.of_model(model.config, weights)
    elif hasattr(model, "weights"):
        sites = _adapter_sites.of_weights(model.weights)
    else:
        raise GizquantError("`model` is a `gq.models.Model`, or an `apply` from `gq.torch`")
    paths_by_weight: dict[str | None, list[str]] = {}
    for layer_path in sites.layers:
        name = f"{layer_path}.weight"
        part = sites.parts.get(sites.ties.get(name, name))
        paths_by_weight.setdefault(part, []).append(layer_path)

    factors = {}
    for name, adapter in by_weight(params, adapters).items():
        if name not in paths_by_weight:
            raise GizquantError(
                f"PEFT has no layer for {name!r}; leave it out of the `names` of `init_adapters`"
            )
        down, up = (np.asarray(factor, np.float32) for factor in adapter)
        for layer_path in paths_by_weight[name]:
            layer = sites.layers[layer_path]
            is_as_packed = weights[name].input_axes == (layer.input_axis,)
            of_inputs, of_outputs = (down, up) if is_as_packed else (up, down)
            factors[layer_path] = peft.Factors(of_inputs.T, of_outputs, layer.is_embedding)
    if not factors:
        raise GizquantError("`adapters` is empty; make them with `init_adapters`")
    linear_layers = [sites.layers[each] for each in factors if not factors[each].is_embedding]
    settings = {
        "base_model_name_or_path": base_model,
        "task_type": "CAUSAL_LM" if isinstance(model, Model) else None,
        "fan_in_fan_out": any(layer.input_axis == 0 for layer in linear_layers),
    }
    with error_context(str(path)):
        peft.write(reading.expanded(path), factors, settings, overwrite)
