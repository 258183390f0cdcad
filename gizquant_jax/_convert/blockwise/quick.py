"""The quick calibration: the diagonal blocks of every hessian, from one pass over built-in text.

The float model makes all activations. So no tensor depends on how another was rounded, and they can
be encoded afterwards in any order, on any device.
"""

import dataclasses
import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

import jax
import numpy as np
from jax import Array

from gizquant_jax import _trees
from gizquant_jax._convert.blockwise.disk_model import DiskModel
from gizquant_jax._convert.options import Options
from gizquant_jax._convert.progress import Progress
from gizquant_jax._encoding import block_feedback
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._io.checkpoint import Checkpoint
from gizquant_jax._transforms.block_shrinkage import shrunk_blocks
from gizquant_jax._transforms.calibrate import Sums, hessian_owners, run_measured
from gizquant_jax._transforms.find_linears import Linear
from gizquant_jax._transforms.taps import Block
from gizquant_jax.errors import GizquantError

_BLOCK_SIZE_FOR_ANY_FORMAT = 256
_ROUNDING_PLAINLY = "rounding plainly, since the model cannot be run to calibrate it: {}"


@dataclasses.dataclass(frozen=True)
class QuickHessians:
    """They wait on disk, so that memory does not grow with the number of layers."""

    files: Mapping[str, Path]
    """By a tensor's name. Tensors with the same inputs share a file."""

    def of(self, name: str) -> np.ndarray | None:
        """None for a tensor that the model does not multiply by."""
        return np.load(self.files[name]) if name in self.files else None


@jax.jit(static_argnames=("parts", "block_size", "needs_output"))
def _step(
    block: Block, x: Array, parts: tuple[str, ...], block_size: int, needs_output: bool
) -> tuple[Array | None, Sums]:
    output, sums = run_measured(block.apply, block.params, x, parts, block_size)
    return output if needs_output else None, sums


def _advance(
    block: Block, batches: list[Array], parts: tuple[str, ...], block_size: int, is_last: bool
) -> Sums:
    """The sums over all batches, each of which is replaced by the block's output for it."""

    def sums_of(index: int) -> Sums:
        batches[index], sums = _step(block, batches[index], parts, block_size, not is_last)
        return sums

    return _trees.sum_over(map(sums_of, range(len(batches))))


def _measured(
    model: DiskModel, names: Collection[str], block_size: int, folder: Path
) -> QuickHessians:
    batches = list(model.built_in_windows()[:, None])
    files: dict[str, Path] = {}
    for index in model.progress.over(range(model.head_index + 1), "calibrating"):
        block, name_of = model.block_at(index), model.names_at(index)
        owners = hessian_owners(model.finders[index], block.params)
        owners = {part: owner for part, owner in owners.items() if name_of[part] in names}
        parts = tuple(dict.fromkeys(owners.values()))
        sums = _advance(block, batches, parts, block_size, index == model.head_index)
        del block  # Before the next one is read.
        paths = {part: folder / f"{index}-{number}.npy" for number, part in enumerate(parts)}
        for part, path in paths.items():
            hessian = np.asarray(shrunk_blocks(sums[part].mean(), sums[part].tokens))
            if not np.isfinite(hessian).all():
                raise GizquantError(f"the inputs of {name_of[part]!r} overflow")
            np.save(path, hessian)
        files |= {name_of[part]: paths[owner] for part, owner in owners.items()}
    # A tied model may store its head a second time. Readers prefer that copy, so it must match.
    for part in model.finders[model.head_index].linears:
        if head := files.get(model.names_at(model.head_index)[part]):
            files |= dict.fromkeys(model.roles.copies_of_embeddings, head)
    return QuickHessians(files)


def traced(checkpoint: Checkpoint) -> dict[str, Linear | None]:
    """`DiskModel.traced`, or nothing if the model cannot be run."""
    try:
        return DiskModel.of(checkpoint, Progress(quiet=True)).traced
    except Exception:  # Whichever pass needs the model will meet the same error, and report it.
        return {}


def obstacle(checkpoint: Checkpoint, specs: Mapping[str, Quantized]) -> str | None:
    """A note on why the model cannot be run, if that can be seen beforehand."""
    try:
        model = DiskModel.of(checkpoint, Progress(quiet=True))
        model.check_input_axes(specs)
        model.check_blocks_fit()
        model.built_in_windows(chat=False)
    except Exception as error:  # Nobody asked for this pass, so no fault in it may stop the job.
        return _ROUNDING_PLAINLY.format(error)
    return None


def measure(
    checkpoint: Checkpoint,
    specs: Mapping[str, Quantized],
    options: Options,
    work_folder: Path,
    progress: Progress,
) -> QuickHessians:
    """The damped hessians of the tensors in `specs`, or none if running the model fails."""
    block_size = max(block_feedback.block_size(spec.scheme) for spec in specs.values())
    if options.budgeted:
        block_size = max(block_size, _BLOCK_SIZE_FOR_ANY_FORMAT)
    folder = Path(tempfile.mkdtemp(dir=work_folder))  # Each process has its own.
    try:
        return _measured(DiskModel.of(checkpoint, progress), specs, block_size, folder)
    except Exception as error:  # As in `obstacle`.
        shutil.rmtree(folder)
        progress.note(_ROUNDING_PLAINLY.format(error))
        return QuickHessians({})
