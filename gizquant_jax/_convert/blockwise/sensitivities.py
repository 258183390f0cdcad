"""The sensitivity of each weight of a model on disk, from which a budget chooses formats."""

from collections.abc import Callable, Mapping

import jax
import numpy as np

from gizquant_jax._convert import recode
from gizquant_jax._convert.blockwise import passes
from gizquant_jax._convert.blockwise.disk_model import DiskModel
from gizquant_jax._convert.resume import ResumeStore
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._transforms.batches import Repeats
from gizquant_jax._transforms.calibrate import hessian_owners
from gizquant_jax._transforms.taps import advance

_UNCORRECTED_SHARE = 0.65
"""Calibration moves a sublayer's last matrix to make up for the errors of those before it. This
share of their sensitivity remains, as measured on gpt2."""


def measure_sensitivities(
    model: DiskModel,
    tokens: np.ndarray,
    specs: Mapping[str, Quantized],
    calibrated: bool,
    windows: int,
    store: ResumeStore,
    quick_hessian: Callable[[str], np.ndarray | None],
) -> dict[str, float]:
    """The sensitivity of each tensor to being rounded as its spec says.

    Gradients come from the last `windows` of `tokens`. If the conversion is `calibrated`, hessians
    come from the others, so that error feedback is not judged on what it was fitted to. Otherwise
    `quick_hessian(name)` gives the hessian that a tensor will be rounded with, if any.
    """
    fitted_tokens = tokens[: max(len(tokens) - windows, 1) if calibrated else 0]
    measured, fitted = list(tokens[-windows:, None]), list(fitted_tokens[:, None])
    repeats = Repeats([fitted_tokens])
    keys = jax.random.split(jax.random.key(0), windows)
    gradients = passes.backpropagated(model, measured, store, keys)
    totals = dict.fromkeys(specs, 0.0)
    inputs = measured
    for index in model.progress.over(range(1, model.head_index + 1), "measuring"):
        previous = model.block_at(index - 1)
        inputs, fitted = advance(previous, inputs), advance(previous, fitted)
        del previous
        block, names, finder = model.block_at(index), model.names_at(index), model.finders[index]
        multiplied = [part for part in finder.linears if names[part] in specs]
        if calibrated:
            hessians = passes.hessians(block, multiplied, fitted, repeats)
        else:
            hessians = {part: quick_hessian(names[part]) for part in multiplied}
        # The embedding shares its parameters with the head, so its probes are made here too.
        parts = names if index == model.head_index else multiplied
        probes = {
            part: recode.pack(name, block.params[part], specs[name], hessian=hessians.get(part))
            for part in parts
            if (name := names[part]) in specs
        }
        owners = hessian_owners(finder, block.params)
        for part, value in gradients.sensitivities(index, block, probes, inputs).items():
            is_early = part in owners and owners[part] != [*owners.values()][-1]
            is_corrected = calibrated and is_early and not probes[part].stack
            totals[names[part]] += value * (_UNCORRECTED_SHARE if is_corrected else 1)
    for part, value in gradients.sensitivities(0, model.block_at(0), probes, measured).items():
        totals[names[part]] += value
    return totals
