"""The passes over a model on disk that calibration and budgets share."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from gizquant_jax import _trees
from gizquant_jax._convert.blockwise.disk_model import DiskModel
from gizquant_jax._convert.resume import ResumeStore
from gizquant_jax._encoding.hessian import OuterProducts
from gizquant_jax._transforms import shrinkage
from gizquant_jax._transforms.backpropagation import Backpropagation
from gizquant_jax._transforms.batches import Repeats
from gizquant_jax._transforms.calibrate import calibrate_named
from gizquant_jax._transforms.taps import Block, run_tapped


class _ActivationsOnDisk:
    """The batches of a backward pass, each an array or a list of one, by their block's index."""

    def __init__(self, store: ResumeStore) -> None:
        self.store = store
        self.structures: dict[int, jax.tree_util.PyTreeDef] = {}

    def __setitem__(self, index: int, batches: Sequence[object]) -> None:
        arrays, self.structures[index] = jax.tree.flatten(batches)
        np.save(self.store.folder / f"batches-{index}.npy", np.stack(arrays))

    def __getitem__(self, index: int) -> Sequence[object]:
        return self.structures[index].unflatten(np.load(self.store.folder / f"batches-{index}.npy"))


def backpropagated(
    model: DiskModel, batches: Sequence[np.ndarray], store: ResumeStore, keys: Array | None = None
) -> Backpropagation:
    """The cotangents of every block for some batches of tokens, which stay on disk."""
    count = model.head_index + 1
    gradients = Backpropagation(model.block_at, count, "kl", _ActivationsOnDisk(store), keys)
    gradients.run(batches, model.progress.over)
    return gradients


@jax.jit
def _input_sums(block: Block, x: Array) -> dict[str, OuterProducts]:
    return {part: OuterProducts.of(tap.inputs) for part, tap in run_tapped(block, x)[1].items()}


def hessians(
    block: Block, parts: Collection[str], batches: Sequence[Array], repeats: Repeats
) -> dict[str, Any]:
    """The hessians of some of a block's matrices, damped as their number of tokens calls for."""
    sums = _trees.sum_over(_input_sums(block, x) for x in batches)
    damped: dict[str, Any] = {
        part: shrinkage.shrunk(sums[part].mean(), sums[part].tokens * repeats.distinct_share)
        for part in parts
        if part in sums
    }
    if experts := [part for part in parts if part not in sums]:
        for part, linear in calibrate_named(block.apply, block.params, batches, experts).items():
            damped[part] = repeats.discounted(linear).statistics["hessian"]
    return damped
