"""Calibrating a decoder that stays on disk, as `quantize_blocks` does, into the resume store."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from gizquant_jax import _trees
from gizquant_jax._convert import recode
from gizquant_jax._convert.blockwise.disk_model import DiskModel, block_input_axes
from gizquant_jax._convert.plan import Spec
from gizquant_jax._convert.resume import ResumeStore
from gizquant_jax._encoding.hessian import OuterProducts
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._io.placement import placed
from gizquant_jax._transforms import shrinkage
from gizquant_jax._transforms.batches import Repeats
from gizquant_jax._transforms.linears import inputs_seen
from gizquant_jax._transforms.output_hessians import Backpropagation
from gizquant_jax._transforms.quantize_blocks import Calibration, Target
from gizquant_jax._transforms.taps import Block
from gizquant_jax.errors import GizquantError
from gizquant_jax.models import _decoder
from gizquant_jax.models._config import Config, Params

_Statistics = Mapping[str, Mapping[str, Any]]
"""Further arguments of `encode`, by the name of a tensor."""


@jax.jit(static_argnums=0)
def _head_sums(config: Config, outer_params: Params, x: Array) -> OuterProducts:
    [inputs] = inputs_seen(functools.partial(_decoder.head, config), outer_params, x).values()
    return OuterProducts.of(inputs)


def head_hessian(
    config: Config, outer_params: Params, batches: Sequence[Array], repeats: Repeats
) -> Array:
    sums = _trees.sum_over(_head_sums(config, outer_params, x) for x in batches)
    return shrinkage.shrunk(sums.mean(), sums.tokens * repeats.distinct_share)


class _Sublayers:
    """The decoder after its embeddings, as blocks: each layer's sublayers, and then the head."""

    def __init__(self, model: DiskModel) -> None:
        config = model.config
        self.model = model
        self.functions = [functools.partial(each.run, config) for each in config.family.sublayers]
        self.head = functools.partial(_decoder.head, config)
        self.head_index = config.layers * len(self.functions)
        self.params = functools.lru_cache(maxsize=1)(model.params)

    def block_at(self, index: int) -> Block:
        if index == self.head_index:
            return Block.of(self.head, self.params(None))
        layer, sublayer = divmod(index, len(self.functions))
        return Block.of(self.functions[sublayer], self.params(layer))

    def names_at(self, index: int) -> dict[str, str]:
        """The checkpoint's name for each part of that block's layer."""
        return self.model.roles.of_block(index // len(self.functions))


class _ActivationsOnDisk:
    """An `ActivationStore` in the resume folder. Each batch is an array, or a list of one array."""

    def __init__(self, store: ResumeStore) -> None:
        self.store = store
        self.structures: dict[int, jax.tree_util.PyTreeDef] = {}

    def __setitem__(self, index: int, batches: Sequence[object]) -> None:
        arrays, self.structures[index] = jax.tree.flatten(batches)
        np.save(self.store.folder / f"batches-{index}.npy", np.stack(arrays))

    def __getitem__(self, index: int) -> Sequence[object]:
        return self.structures[index].unflatten(np.load(self.store.folder / f"batches-{index}.npy"))


def run(
    model: DiskModel,
    tokens: np.ndarray,
    specs: Mapping[str, Spec],
    store: ResumeStore,
    statistics: _Statistics | None = None,
) -> None:
    """Put the blocks' packed matrices and the head into the store. Finished tensors are kept."""
    packed_specs = {name: spec for name, spec in specs.items() if _trees.is_packed(spec)}
    _check_input_axes(model, packed_specs)
    blocks, batches = _Sublayers(model), list(model.embedded(tokens)[:, None])
    count = blocks.head_index + 1
    gradients = Backpropagation(blocks.block_at, count, batches, "kl", _ActivationsOnDisk(store))
    gradients.run(model.progress.over)
    calibration = Calibration(batches, gradients, Repeats([tokens]))
    del batches
    for index in model.progress.over(range(blocks.head_index), "calibrating"):
        block, names = blocks.block_at(index), blocks.names_at(index)
        parts = [part for part in calibration.finder(block).linears if names[part] in packed_specs]
        pack = functools.partial(
            _pack_into_store, block, names, packed_specs, store, statistics or {}
        )
        calibration.move_on(block, calibration.quantize(block, parts, pack))
        del block, pack  # Before the next one is read.
    _pack_head(model, calibration, packed_specs, store)


def _check_input_axes(model: DiskModel, specs: Mapping[str, Quantized]) -> None:
    for layer in range(model.config.layers):
        for part, name in model.roles.of_block(layer).items():
            if name in specs and specs[name].input_axes != block_input_axes(model.config, part):
                raise GizquantError(
                    f"the model sums {name!r} over its other axis; leave --input-axis out"
                )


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
    head = model.roles.names[model.head_part]
    if head in specs and head not in store:
        hessian = head_hessian(
            model.config, model.params(None), calibration.drifted_batches, calibration.repeats
        )
        entry = model.checkpoint.entries[head]
        store.put(head, recode.recode(head, entry, specs[head], hessian=hessian))
    # A tied model may store its head a second time. Readers prefer that copy, so it must match.
    for copy in model.roles.copies_of_embeddings:
        if head in store and copy in specs and specs[copy].scheme == specs[head].scheme:
            store.put(copy, store.get(head))
