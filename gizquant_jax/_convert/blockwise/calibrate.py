"""Rounding a decoder's weights under their inputs, block by block, into a store."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gizquant_jax import _trees
from gizquant_jax._convert import recode
from gizquant_jax._convert.blockwise import drift_correction
from gizquant_jax._convert.blockwise.disk_model import DiskModel
from gizquant_jax._convert.resume import ResumeStore
from gizquant_jax._transforms.linears import inputs_seen
from gizquant_jax.errors import GizquantError
from gizquant_jax.models import _decoder
from gizquant_jax.models._config import Config


@functools.partial(jax.jit, static_argnums=0)
def head_hessian(config: Config, outer: _decoder.Params, stream: Array) -> Array:
    [rows] = inputs_seen(functools.partial(_decoder.head, config), outer, stream).values()
    return jnp.matmul(rows.T, rows, precision="highest") / len(rows)


def head_of(config: Config) -> str:
    return "token_embd.weight" if config.tied else "output.weight"


def run(model: DiskModel, tokens: np.ndarray, specs: Mapping[str, Any], store: ResumeStore) -> None:
    """Put the blocks' packed matrices and the head into the store. What is there already stays."""
    packed = {name: spec for name, spec in specs.items() if _trees.is_packed(spec)}
    streams = [model.embedded(tokens)] * 2
    for layer in model.progress.over(range(model.config.layers), "calibrating"):
        streams = _block(model, layer, streams, packed, store)
    head = model.roles.names[head_of(model.config)]
    if head in packed and head not in store:
        hessian = head_hessian(model.config, model.params(None), streams[1])
        entry = model.checkpoint.entries[head]
        store.put(head, recode.recode(head, entry, packed[head], hessian=hessian))


def _block(
    model: DiskModel, layer: int, streams: list[Array], specs: Mapping[str, Any], store: ResumeStore
) -> list[Array]:
    config, names, exact = model.config, model.roles.of_block(layer), model.params(layer)
    rounded = dict(exact)
    for half, stages in drift_correction.HALVES.items():
        for adds, stage in enumerate(stages):
            parts = tuple(part for part in stage if names.get(part) in specs)
            if not all(names[part] in store for part in parts):
                hessian, misses = drift_correction.moments(
                    config, half, parts, bool(adds), [exact, rounded], streams
                )
            for part in parts:
                name, spec = names[part], specs[names[part]]
                if spec.input_axes != (int(not config.inputs_first),):
                    raise GizquantError(
                        f"the model sums {name!r} over its other axis; leave --input-axis out"
                    )
                if name not in store:
                    target = drift_correction.target(config, exact[part], hessian, misses[part])
                    q = recode.pack(name, target, spec, hessian=hessian)
                    store.put(name, recode.measure(exact[part], q))
                rounded[part] = recode.to_float32(store.get(name).value)
        streams = [
            drift_correction.advance(config, half, *pair)
            for pair in zip((exact, rounded), streams, strict=True)
        ]
    return streams
