"""Quantizing a model block by block, each matrix for the inputs that it will really see."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import Array
from tqdm import tqdm

from gizquant_jax import _trees
from gizquant_jax._core import memory
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.registry import FormatLike, parse_format
from gizquant_jax._ops import api as ops
from gizquant_jax._transforms import drift_correction
from gizquant_jax._transforms.backpropagation import (
    MOST_OUTPUTS,
    Backpropagation,
    GradientStatistics,
    Metric,
)
from gizquant_jax._transforms.batches import Repeats, checked_batches
from gizquant_jax._transforms.calibrate import calibrate_named, hessian_owners
from gizquant_jax._transforms.find_linears import Finder, Linear, run_finder
from gizquant_jax._transforms.quantize import Rule, formats_by_name, report_nothing_packed
from gizquant_jax._transforms.taps import Block, Passage, run_tapped
from gizquant_jax.errors import GizquantError, error_context


class Target(NamedTuple):
    """What to encode in place of a weight, and the statistics to do it with."""

    weight: Array
    linear: Linear


Pack = Callable[[str, Callable[[], Target]], Quantized]
"""Packs a weight, given its name and a function that measures its target, which takes long."""


class Calibration:
    """The activations of the float and of the quantized model, as they pass from block to block."""

    def __init__(
        self, batches: Sequence[Any], gradients: Backpropagation | None, repeats: Repeats
    ) -> None:
        self.exact = self.drifted = [Passage(x, {}) for x in batches]
        self.gradients = gradients
        self.repeats = repeats
        self.index = 0

    @property
    def drifted_batches(self) -> list[Any]:
        return [passage.x for passage in self.drifted]

    def finder(self, block: Block) -> Finder:
        return run_finder(block.apply, (block.params, self.exact[0].x), {})

    def quantize(self, block: Block, names: Collection[str], pack: Pack) -> Block:
        """Pack some of the next block's weights in order of use. Returns the block as rounded."""
        rounded, weights = block, _trees.flatten(block.params)[0]
        finder = self.finder(block)
        joins_stream = _tapped(block, self.exact[0].x)
        tapped = tuple(name for name in names if name in joins_stream)
        if tapped:
            self.exact = [passage.past(block, tapped) for passage in self.exact]
        views = {
            name: View(weights[name].shape, finder.linears[name].input_axes) for name in tapped
        }
        gradients = functools.cache(functools.partial(self._gradient_statistics, block, views))
        # The inputs of each stage depend on how the stages before it were rounded.
        stages = _stages(finder, weights, names)
        for stage in stages:
            linears = {name: finder.linears.get(name) for name in stage}
            is_tapped = bool(stage) and views.keys() >= set(stage)
            measure = (
                functools.partial(self._corrected_targets, block, rounded, linears, gradients)
                if is_tapped
                else functools.partial(self._plain_targets, rounded, linears)
            )
            targets = functools.cache(measure)
            for name in stage:
                q = pack(name, lambda name=name, targets=targets: targets()[name])  # type: ignore[misc]
                values = ops.decode(q, jnp.float32).astype(weights[name].dtype)
                rounded = rounded.with_weights({name: values})
            del measure, targets
            if is_tapped:
                # Later results that are known stand between these and all that is still needed.
                spent = [name for name in stage if not joins_stream[name] and stage != stages[-1]]
                self.exact = [passage.without(spent) for passage in self.exact]
                self.drifted = [passage.past(rounded, tuple(stage)) for passage in self.drifted]
        return rounded

    def move_on(self, exact: Block, rounded: Block) -> None:
        self.exact = [passage.into_next(exact) for passage in self.exact]
        self.drifted = [passage.into_next(rounded) for passage in self.drifted]
        self.index += 1

    def _plain_targets(
        self, rounded: Block, linears: Mapping[str, Linear | None]
    ) -> dict[str, Target]:
        """The weights as they are: lookup tables, and matrices that no tap reaches."""
        weights, _ = _trees.flatten(rounded.params)
        if not any(linears.values()):
            return {
                name: Target(weights[name], Linear.inputs_last(weights[name])) for name in linears
            }
        measured = calibrate_named(rounded.apply, rounded.params, self.drifted_batches, linears)
        return {
            name: Target(weights[name], self.repeats.discounted(measured[name])) for name in linears
        }

    def _corrected_targets(
        self,
        exact: Block,
        rounded: Block,
        linears: Mapping[str, Any],
        gradients: Callable[[], GradientStatistics],
    ) -> dict[str, Target]:
        weights, _ = _trees.flatten(exact.params)
        views = {name: View(weights[name].shape, linears[name].input_axes) for name in linears}
        output_hessians = gradients().output_hessians
        token_weights: Sequence[Array | None] = [None] * len(self.exact)
        if with_gradients := [name for name in linears if name in output_hessians]:
            token_weights = gradients().token_weights(with_gradients)
        hessian, shortfalls, tokens = drift_correction.gather_statistics(
            views, exact, rounded, self.exact, self.drifted, token_weights
        )
        memory.release_freed()
        tokens *= self.repeats.distinct_share
        targets = {}
        for name, linear in linears.items():
            view, shortfall = views[name], shortfalls.pop(name)
            targets[name] = Target(
                drift_correction.corrected_weight(weights[name], view, hessian, shortfall, tokens),
                dataclasses.replace(
                    linear,
                    hessian=hessian,
                    output_hessian=output_hessians.pop(name, None),
                    tokens=tokens,
                ),
            )
        return targets

    def _gradient_statistics(self, exact: Block, views: Mapping[str, View]) -> GradientStatistics:
        names = tuple(name for name, view in views.items() if view.outputs <= MOST_OUTPUTS)
        if self.gradients is None or not names:
            return GradientStatistics({}, [])
        return self.gradients.statistics(self.index, exact, names, self.exact)


@jax.jit
def _joining(block: Block, x: Any) -> dict[str, Array | None]:
    return {
        name: tap.total if tap.joins_stream else None
        for name, tap in run_tapped(block, x)[1].items()
    }


def _tapped(block: Block, x: Any) -> dict[str, bool]:
    """For each tapped matrix, whether its result joins the residual stream. Nothing is run."""
    return {name: total is not None for name, total in _joining.eval_shape(block, x).items()}


def _stages(finder: Finder, weights: Mapping[str, Any], names: Collection[str]) -> list[list[str]]:
    """The weights in the order of packing: lookup tables, then each group that shares an input."""
    by_owner: dict[str, list[str]] = {}
    for name, owner in hessian_owners(finder, weights).items():
        if name in names:
            by_owner.setdefault(owner, []).append(name)
    return [[name for name in names if name not in finder.linears], *by_owner.values()]


def _formats_of_block(
    format: Rule, index: int, params: Any, linears: Mapping[str, Linear]
) -> dict[str, FormatLike]:
    """The chosen weights of one block. A rule sees their names with the block's index in front."""
    prefix = f"{index}."
    leaves, _ = _trees.flatten(params)
    matrices = {prefix + name: leaf for name, leaf in leaves.items() if _trees.is_matrix(leaf)}
    formats = formats_by_name(format, matrices, {prefix + name: linears[name] for name in linears})
    if unknown := [name for name in formats if name.startswith(prefix) and name not in matrices]:
        raise GizquantError(f"{unknown[0]!r} is no dense floating-point matrix of `blocks`")
    return {
        name.removeprefix(prefix): choice
        for name, choice in formats.items()
        if name in matrices and choice is not None
    }


def _check_arguments(count: int, format: Rule, metric: Any) -> None:
    if metric not in (None, *get_args(Metric)):
        raise GizquantError(f'the metric is None, "kl" or "mse", not {metric!r}')
    if isinstance(format, Mapping):
        indices = set(map(str, range(count)))
        for name in format:
            index, dot, _ = name.partition(".")
            if not dot or index not in indices:
                raise GizquantError(f"{name!r} must start with its block's index, as in '0.{name}'")
    elif not callable(format):
        parse_format(format).check_encodes()


def quantize_blocks(
    blocks: Sequence[tuple[Callable[[Any, Any], Any], Any]],
    format: Rule,
    batches: Iterable[Any],
    *,
    metric: Metric | None = None,
    progress: bool = False,
) -> list[Any]:
    """Calibrate and pack a model one block at a time. This is our best calibration.

    Each matrix is rounded with error feedback for the inputs that the quantized model gives it,
    and is first moved to make up for the rounding errors of earlier layers. A matrix in a
    stack, is used twice, or is used within a loop gets only the feedback. Statistics of few tokens
    are damped, or ignored where they would do harm.

    Args:
        blocks: Pairs `(apply, params)`, where `apply(params, x)` gives the next block's `x`. One
            is taken at a time, so the sequence may load them as it is indexed. Blocks with the same
            `apply` and shapes compile once.
        format: As for `quantize`. Names start with the block's index, as in `3.mlp.up`.
        batches: One or more inputs of the first block, each an array or a pytree of arrays. Every
            position counts, so leave padding out.
        metric: What should change least in the last block's output: "kl" for logits, or "mse".
            Errors are then fed across each matrix's outputs too. That takes a backward pass, which
            keeps one set of activations for each block in host memory.
        progress: Whether to show progress bars on stderr.

    Returns:
        Each block's `params`, with a `Quantized` for each chosen weight.

    Raises:
        GizquantError: As `quantize` does, and for no batches or an unknown metric.

    Example:
        >>> def layer(params, x):
        ...     return x + jnp.tanh(x @ params["w"])
        >>> rng = np.random.default_rng(0)
        >>> blocks = [(layer, {"w": jnp.float32(rng.normal(0, 0.1, (128, 128)))}) for _ in range(2)]
        >>> packed = gq.quantize_blocks(blocks, "q4", [jnp.float32(rng.normal(size=(512, 128)))])
        >>> packed[1]["w"].format
        'q4'
    """
    batches = list(checked_batches(batches))
    count = len(blocks)
    _check_arguments(count, format, metric)

    def block_at(index: int) -> Block:
        return Block.of(*blocks[index])

    over = functools.partial(tqdm, disable=not progress)
    gradients = None
    if metric is not None:
        gradients = Backpropagation(block_at, count, metric, {})
        gradients.run(batches, over)
    calibration = Calibration(batches, gradients, Repeats(batches))
    results = []
    anything_packed = has_linears = False
    for index in over(range(count), "calibrating"):
        block = block_at(index)
        finder = calibration.finder(block)
        finder.warn_of_unfollowed()
        packer = _Packer(
            index, block, _formats_of_block(format, index, block.params, finder.linears)
        )
        rounded = calibration.quantize(block, packer.formats, packer.pack)
        if index + 1 < count:
            calibration.move_on(block, rounded)
        results.append(block.with_weights(packer.packed).params)
        anything_packed |= bool(packer.packed)
        has_linears |= bool(finder.linears)
    if not anything_packed:
        report_nothing_packed(format, has_linears, stacklevel=2)
    return results


class _Packer:
    """Collects the packed weights of one block."""

    def __init__(self, index: int, block: Block, formats: Mapping[str, FormatLike]) -> None:
        self.index = index
        self.weights, _ = _trees.flatten(block.params)
        self.formats = formats
        self.packed: dict[str, Quantized] = {}

    def pack(self, name: str, measure: Callable[[], Target]) -> Quantized:
        with error_context(repr(f"{self.index}.{name}")):
            target, linear = measure()
            q = linear.encode(target, self.formats[name])
        self.packed[name] = q.replace(dtype=jax.dtypes.canonicalize_dtype(self.weights[name].dtype))
        return q
