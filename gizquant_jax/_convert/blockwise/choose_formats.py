"""A decoder's formats under a budget, measured with one block in memory at a time."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gizquant_jax._convert import recode
from gizquant_jax._convert.blockwise import drift_correction
from gizquant_jax._convert.blockwise.calibrate import head_hessian, head_of
from gizquant_jax._convert.blockwise.disk_model import DiskModel
from gizquant_jax._convert.options import Options
from gizquant_jax._convert.plan import ConversionPlan, abstract_entry, abstract_packed
from gizquant_jax._convert.resume import ResumeStore
from gizquant_jax._io.checkpoint import Checkpoint, Container
from gizquant_jax._io.writing import stored_bytes
from gizquant_jax._ops import api as ops
from gizquant_jax._transforms import choose_formats
from gizquant_jax._transforms.linears import inputs_seen
from gizquant_jax.errors import GizquantError
from gizquant_jax.formats import GGML, Codebook, parse_format
from gizquant_jax.models import _decoder
from gizquant_jax.models._config import Config

MEASURED_WINDOWS = 4
_UNREPAIRED = 0.65
"""The share of its effect that a matrix keeps once the next one has made up for it, as on gpt2."""
_REPAIRED_PARTS = {part for reading, _ in drift_correction.HALVES.values() for part in reading}
_LADDERS: dict[type, tuple[str, ...]] = {
    Codebook: choose_formats.CODEBOOKS,
    GGML: ("iq4_xs", "k4", "k5", "k6", "q8_0"),
}


def _header_bound(checkpoint: Checkpoint, container: Container) -> int:
    """More bytes than the output has besides its tensors."""
    names = sum(600 + 8 * len(ascii(name)) for name in (*checkpoint.entries, *checkpoint.ties))
    values = [
        value if isinstance(value, list) else [value] for _, value in checkpoint.gguf_keys.values()
    ]
    if container == "gguf":
        keys = sum(
            8 + len(str(item).encode(errors="replace")) * isinstance(item, str)
            for items in values
            for item in items
        )
    else:
        keys = sum(4 + 2 * len(ascii(item)) for items in values for item in items)
    files = sum(file.stat().st_size for file in checkpoint.sidecar_files)
    return 1000 + names + keys + 100 * len(values) + files + 2 * len(ascii(checkpoint.metadata))


def _room(
    checkpoint: Checkpoint, plan: ConversionPlan, container: Container, options: Options
) -> int:
    """The bytes that the free tensors may take."""
    sizes = {k: stored_bytes(container, k, abstract_entry(spec)) for k, spec in plan.specs.items()}
    fixed = sizes.keys() - set(plan.budgetable)
    if options.bits is not None:
        weights = sum(spec.size for spec in plan.specs.values())
        return int(options.bits * weights / 8) - sum(sizes[name] for name in fixed)
    kept = sum(entry.nbytes for name, entry in checkpoint.entries.items() if name not in sizes)
    taken = kept + sum(sizes[name] for name in fixed) + _header_bound(checkpoint, container)
    return (options.size or 0) - taken


def choose(
    model: DiskModel,
    plan: ConversionPlan,
    container: Container,
    options: Options,
    tokens: Any,
    store: ResumeStore,
) -> dict[str, Any]:
    """The plan's specs, with the free ones chosen. `tokens()` gives the windows."""
    usual = {name: plan.specs[name] for name in plan.budgetable}
    ladder = _LADDERS.get(type(next(iter(usual.values())).scheme)) if usual else None
    if ladder is None:
        raise GizquantError(
            "a budget chooses among q2 to q8, or among GGUF's types; leave --format out"
        )
    outlines, choices = {}, {}
    for name, spec in usual.items():
        found = (
            abstract_packed(spec, parse_format(format), spec.view, container) for format in ladder
        )
        outlines[name] = {
            candidate.scheme: candidate for candidate in found if candidate is not None
        }
        sizes = {
            k: stored_bytes(container, name, abstract_entry(v)) for k, v in outlines[name].items()
        }
        in_memory = choose_formats.options_for(list(sizes), spec.view, spec.stack)
        choices[name] = [option._replace(nbytes=sizes[option.scheme]) for option in in_memory]
    room = _room(model.checkpoint, plan, container, options)
    choose_formats.check_fits(choices, room, sum(spec.size for spec in usual.values()))
    probes = {
        name: candidates[choose_formats.probe_of(candidates)]
        for name, candidates in outlines.items()
    }
    effects = store.cached("effects", lambda: _effects(model, tokens(), probes, options.calibrate))
    chosen = choose_formats.allocate(
        choices,
        choose_formats.checked_effects(dict(zip(probes, effects.tolist(), strict=True))),
        room,
    )
    return plan.specs | {name: outlines[name][scheme] for name, scheme in chosen.items()}


@functools.partial(jax.jit, static_argnums=0)
def _hessians(config: Config, params: _decoder.Params, stream: Array) -> dict[str, Array]:
    rows = inputs_seen(functools.partial(_decoder.block, config), params, stream)
    return {
        part: jnp.matmul(inputs.T, inputs, precision="highest") for part, inputs in rows.items()
    }


def _by_part(gradients: Any, errors: Any, input_axis: int) -> dict[str, Array]:
    return {
        k: choose_formats.effect(gradients[k], error, (input_axis,)) for k, error in errors.items()
    }


@functools.partial(jax.jit, static_argnums=0)
def _back_through_block(config: Config, params: Any, x: Array, slope: Array, errors: Any) -> Any:
    gradients, slope = jax.vjp(functools.partial(_decoder.block, config), params, x)[1](slope)
    return slope, _by_part(gradients, errors, int(not config.inputs_first))


@functools.partial(jax.jit, static_argnums=0)
def _back_through_head(config: Config, outer: Any, x: Array, key: Array, errors: Any) -> Any:
    def loss(outer: Any, x: Array) -> Array:
        return choose_formats.random_loss(_decoder.head(config, outer, x), key, "kl")

    gradients, slope = jax.grad(loss, (0, 1))(outer, x)
    return slope, _by_part(gradients, errors, 1)


@functools.partial(jax.jit, static_argnums=0)
def _back_through_tables(
    config: Config, outer: Any, tokens: Array, slope: Array, errors: Any
) -> Any:
    [gradients] = jax.vjp(lambda outer: _decoder.embed(config, outer, tokens), outer)[1](slope)
    return slope, _by_part(gradients, errors, 1)


def _effects(
    model: DiskModel, tokens: np.ndarray, probes: Mapping[str, Any], calibrated: bool
) -> np.ndarray:
    """Gradients come from the last windows and hessians from the others, so as not to flatter."""
    config, effects = model.config, dict.fromkeys(probes, 0.0)
    tokens = tokens if calibrated else tokens[-MEASURED_WINDOWS:]
    others = slice(max(len(tokens) - MEASURED_WINDOWS, 1))
    streams = [model.embedded(tokens)]
    for layer in model.progress.over(range(config.layers), "running"):
        streams.append(
            drift_correction.advance(config, _decoder.block, model.params(layer), streams[-1])
        )

    def errors_of(
        layer: int | None, params: Any, hessians: Mapping[str, Array]
    ) -> dict[str, Array]:
        probed = {
            part: name for part, name in model.roles.of_block(layer).items() if name in probes
        }
        packed = {
            k: recode.pack(name, params[k], probes[name], hessian=hessians.get(k))
            for k, name in probed.items()
        }
        return {part: ops.decode(q, jnp.float32) - params[part] for part, q in packed.items()}

    def back(
        step: Any, layer: int | None, params: Any, inputs: Any, slopes: Any, errors: Any
    ) -> list[Array]:
        results = [
            step(config, params, x[None], slope, errors)
            for x, slope in zip(inputs[-MEASURED_WINDOWS:], slopes, strict=False)
        ]
        for part in errors:
            share = _UNREPAIRED if calibrated and part in _REPAIRED_PARTS else 1
            total = sum(float(errors[part]) for _, errors in results)
            effects[model.roles.of_block(layer)[part]] += share * total
        return [slope for slope, _ in results]

    outer, last = model.params(None), streams.pop()
    hessians = {head_of(config): head_hessian(config, outer, last[others])} if calibrated else {}
    outer_errors = errors_of(None, outer, hessians)
    keys = jax.random.split(jax.random.key(0), MEASURED_WINDOWS)
    slopes = back(_back_through_head, None, outer, last, keys, outer_errors)
    for layer in model.progress.over(range(config.layers)[::-1], "measuring"):
        params, stream = model.params(layer), streams.pop()
        hessians = _hessians(config, params, stream[others]) if calibrated else {}
        slopes = back(
            _back_through_block, layer, params, stream, slopes, errors_of(layer, params, hessians)
        )
    back(_back_through_tables, None, outer, tokens, slopes, outer_errors)
    return np.array(list(effects.values()))
