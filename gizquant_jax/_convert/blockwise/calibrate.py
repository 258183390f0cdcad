"""Calibrating a decoder that stays on disk, as `quantize_blocks` does, into the resume store."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from gizquant_jax import _trees
from gizquant_jax._convert import recode
from gizquant_jax._convert.blockwise import passes
from gizquant_jax._convert.blockwise.disk_model import DiskModel
from gizquant_jax._convert.plan import Spec
from gizquant_jax._convert.resume import ResumeStore
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._io.placement import placed
from gizquant_jax._transforms.batches import Repeats
from gizquant_jax._transforms.quantize_blocks import Calibration, Target
from gizquant_jax._transforms.taps import Block

_Statistics = Mapping[str, Mapping[str, Any]]
"""Further arguments of `encode`, by the name of a tensor."""

_MOST_WEIGHTS_WITH_GRADIENTS = 500_000_000


def _gradients_pay(specs: Collection[Quantized]) -> bool:
    """They take a tenth off the loss and double the time, which for a large model means hours.

    Whoever chooses a trellis has already given up speed for quality.
    """
    is_small = sum(spec.size for spec in specs) <= _MOST_WEIGHTS_WITH_GRADIENTS
    return is_small and any(spec.scheme.decoding.is_trellis for spec in specs)


def run(
    model: DiskModel,
    tokens: np.ndarray,
    specs: Mapping[str, Spec],
    store: ResumeStore,
    statistics: _Statistics | None = None,
    takes_gradients: bool | None = None,
) -> None:
    """Put the blocks' packed matrices and the head into the store. Finished tensors are kept."""
    packed_specs = {name: spec for name, spec in specs.items() if _trees.is_packed(spec)}
    model.check_input_axes(packed_specs)
    batches = list(tokens[:, None])
    if takes_gradients is None:
        takes_gradients = _gradients_pay(packed_specs.values())
    gradients = passes.backpropagated(model, batches, store) if takes_gradients else None
    calibration = Calibration(batches, gradients, Repeats([tokens]))
    for index in model.progress.over(range(model.head_index), "calibrating"):
        block, names = model.block_at(index), model.names_at(index)
        parts = [part for part in model.finders[index].linears if names[part] in packed_specs]
        pack = functools.partial(
            _pack_into_store, block, names, packed_specs, store, statistics or {}
        )
        calibration.move_on(block, calibration.quantize(block, parts, pack))
        del block, pack  # Before the next one is read.
    _pack_head(model, calibration, packed_specs, store)


def _pack_into_store(
    block: Block,
    names: Mapping[str, str],
    specs: Mapping[str, Quantized],
    store: ResumeStore,
    statistics: _Statistics,
    part: str,
    measure: Callable[[], Target],
) -> Quantized:
    name = names[part]
    if name not in store:
        target, linear = measure()
        q = recode.pack(name, target, specs[name], **linear.statistics, **statistics.get(name, {}))
        store.put(name, recode.measure(block.params[part], q))
    return placed(store.get(name).value)


def _pack_head(
    model: DiskModel, calibration: Calibration, specs: Mapping[str, Quantized], store: ResumeStore
) -> None:
    """The head may be the embeddings too, so it is not moved to make up for drift."""
    names = model.names_at(model.head_index)
    for part in model.finders[model.head_index].linears:
        head = names[part]
        if head in specs and head not in store:
            block, batches = model.block_at(model.head_index), calibration.drifted_batches
            hessian = passes.hessians(block, [part], batches, calibration.repeats)[part]
            entry = model.checkpoint.entries[head]
            store.put(head, recode.recode(head, entry, specs[head], hessian=hessian))
        # A tied model may store its head a second time. Readers prefer that copy, so it must match.
        for copy in model.roles.copies_of_embeddings:
            if head in store and copy in specs and specs[copy].scheme == specs[head].scheme:
                store.put(copy, store.get(head))
