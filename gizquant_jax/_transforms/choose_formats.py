"""Choosing each weight's format so that a size is kept and the output changes least."""

import functools
import heapq
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from gizquant_jax import _trees
from gizquant_jax._core import display
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.registry import FormatLike, parse_format
from gizquant_jax._ops import api as ops
from gizquant_jax._transforms.backpropagation import Backpropagation, Metric
from gizquant_jax._transforms.batches import checked_batches
from gizquant_jax._transforms.find_linears import Linear, find_linears, is_packed_by_default
from gizquant_jax._transforms.taps import Block
from gizquant_jax.errors import GizquantError, error_context

CODEBOOKS = tuple(f"q{bits}" for bits in range(2, 9))

_CLEAR_GAIN = 0.7
"""Sensitivities are only estimates. So weights are made narrower than the best uniform format only
if that promises to cut the loss to under this share."""


class Candidate(NamedTuple):
    """A format that one weight could take."""

    scheme: Format
    nbytes: int
    error: float
    """The squared error, relative to that of the weight's probe format."""


_Choice = dict[str, Candidate]
"""A candidate for each weight."""


class _Upgrade(NamedTuple):
    """A move of one weight to a larger candidate. In a heap, the best one comes first."""

    negated_gain_per_byte: float
    name: str
    candidate_index: int
    nbytes_before: int


@functools.cache
def _gaussian_error(scheme: Format) -> float:
    w = np.random.default_rng(0).standard_normal((32, 1024), np.float32)
    return float(np.mean((ops.decode(ops.encode(w, scheme)) - w) ** 2))


def probe_format(schemes: Iterable[Format]) -> Format:
    """The one of a weight's candidate formats in which its sensitivity is measured.

    That is scaled to the other formats by their errors on normal data.
    """
    return min(schemes, key=lambda scheme: abs(scheme.bits - 4))


def candidates_for(nbytes_by_format: Mapping[Format, int]) -> list[Candidate]:
    """One weight's candidates, given its size in each format."""
    probe_error = _gaussian_error(probe_format(nbytes_by_format))
    return [
        Candidate(scheme, nbytes, _gaussian_error(scheme) / probe_error)
        for scheme, nbytes in nbytes_by_format.items()
    ]


def _smallest(candidates: Sequence[Candidate]) -> Candidate:
    return min(candidates, key=lambda candidate: (candidate.nbytes, candidate.error))


def check_fits(candidates: Mapping[str, Sequence[Candidate]], nbytes: int, elements: int) -> None:
    """Refuse a budget that no choice keeps. `elements` counts those of all the weights."""
    least_bytes = sum(_smallest(choices).nbytes for choices in candidates.values())
    if least_bytes > nbytes:
        raise GizquantError(
            f"the budget is {display.size(least_bytes - nbytes)} short of the narrowest formats, "
            f"which take {8 * least_bytes / elements:.3f} bits a weight; raise it, or let more "
            "tensors be packed"
        )


def allocate(
    candidates: Mapping[str, Sequence[Candidate]], sensitivities: Mapping[str, float], nbytes: int
) -> dict[str, Format]:
    """The formats within `nbytes` that have about the least loss."""
    for name, value in sensitivities.items():
        if not math.isfinite(value):
            raise GizquantError(
                f"the gradient of {name!r} is not finite; check the model's weights"
            )

    def loss(chosen: _Choice) -> float:
        return sum(sensitivities[name] * candidate.error for name, candidate in chosen.items())

    narrowest = {name: _smallest(choices) for name, choices in candidates.items()}
    schemes = dict.fromkeys(each.scheme for choices in candidates.values() for each in choices)
    uniform = [narrowest, *(_uniform(candidates, scheme) for scheme in schemes)]
    best_uniform = min((chosen for chosen in uniform if _size(chosen) <= nbytes), key=loss)
    cautious = _widened(best_uniform, candidates, sensitivities, nbytes)
    free = _widened(narrowest, candidates, sensitivities, nbytes)
    chosen = free if loss(free) < _CLEAR_GAIN * loss(cautious) else cautious
    return {name: candidate.scheme for name, candidate in chosen.items()}


def _size(chosen: _Choice) -> int:
    return sum(candidate.nbytes for candidate in chosen.values())


def _uniform(candidates: Mapping[str, Sequence[Candidate]], scheme: Format) -> _Choice:
    """`scheme` for all weights. A weight that cannot take it gets its most similar candidate."""

    def dissimilarity(candidate: Candidate) -> tuple[bool, int]:
        return candidate.scheme != scheme, abs(candidate.scheme.bits - scheme.bits)

    return {name: min(choices, key=dissimilarity) for name, choices in candidates.items()}


def _widened(
    start: _Choice,
    candidates: Mapping[str, Sequence[Candidate]],
    sensitivities: Mapping[str, float],
    nbytes: int,
) -> _Choice:
    """Keep widening the weight that gains most for each byte and still fits."""
    chosen = dict(start)
    spare_bytes = nbytes - _size(chosen)
    upgrades: list[_Upgrade] = []

    def offer_upgrades(name: str) -> None:
        current = chosen[name]
        for index, candidate in enumerate(candidates[name]):
            extra_bytes = candidate.nbytes - current.nbytes
            if extra_bytes > 0 and candidate.error < current.error:
                gain = sensitivities[name] * (current.error - candidate.error)
                heapq.heappush(upgrades, _Upgrade(-gain / extra_bytes, name, index, current.nbytes))

    for name in candidates:
        offer_upgrades(name)
    while upgrades:
        _, name, index, nbytes_before = heapq.heappop(upgrades)
        outdated = nbytes_before != chosen[name].nbytes
        extra_bytes = candidates[name][index].nbytes - nbytes_before
        if not outdated and extra_bytes <= spare_bytes:
            chosen[name] = candidates[name][index]
            spare_bytes -= extra_bytes
            offer_upgrades(name)
    return chosen


def _sizes_in_memory(
    shape: tuple[int, ...], linear: Linear, formats: Sequence[FormatLike]
) -> dict[Format, int]:
    """A weight's bytes in each format, or in the fallback that its width needs."""
    view = View.of(shape, linear.input_axes, linear.stack_dims)
    sizes = {}
    for requested in map(parse_format, formats):
        requested.check_encodes()
        scheme = requested.fallback(view.inputs) or requested
        sizes[scheme] = scheme.abstract(view, np.float32, shape[: linear.stack_dims]).nbytes
    return sizes


def choose_formats(
    apply: Callable[..., Any],
    params: Any,
    batches: Iterable[Any],
    linears: Mapping[str, Linear] | None = None,
    *,
    bits: float | None = None,
    nbytes: int | None = None,
    formats: Sequence[FormatLike] = CODEBOOKS,
    metric: Metric = "kl",
) -> dict[str, Format]:
    """Mixed precision: a format for each weight, so that together they keep a budget.

    One backward pass for each batch measures how much rounding each weight changes the output.
    The bytes then go to the weights where they help most. No weight is made narrower than in the
    best uniform format that fits, unless that promises a clear gain.

    Args:
        apply: The model, as `apply(params, batch)`. It is differentiable, and returns an array.
        params: A pytree with the dense weights.
        batches: One or more sample inputs, such as `[x]`.
        linears: The weights to choose for, from `find_linears` or `calibrate`. By default, all
            that `apply` multiplies by. Add `Linear((1,))` for a table of embeddings. Routers and
            weights that padding would make grow stay dense, outside the budget.
        bits: A budget in bits for each element of those weights, with their scales and padding.
        nbytes: A budget in bytes for those weights, in place of `bits`.
        formats: The formats to choose among. One that cannot take a weight's width gives way to a
            relative that can. "t2" to "t6" give less error than the default ones, but are slower.
        metric: What should change least: "kl" for the KL divergence of logits `[..., classes]`, or
            "mse" for the squared error of any array.

    Returns:
        The format of each weight by its name, which `quantize` accepts.

    Raises:
        GizquantError: Unless there is exactly one budget, which the narrowest formats keep. Also
            for an unknown metric or format, no batches, `linears` that are not dense matrices of
            `params`, or a gradient that is not finite.

    Example:
        >>> def apply(params, x):
        ...     return x @ params["loud"].T + 0.01 * x @ params["quiet"].T
        >>> w = np.random.default_rng(0).standard_normal((32, 1024), np.float32)
        >>> params = {"loud": w, "quiet": -w}
        >>> chosen = gq.choose_formats(apply, params, [w], bits=3.2, formats=["q2", "q4"])
        >>> {name: scheme.name for name, scheme in chosen.items()}
        {'loud': 'q4', 'quiet': 'q2'}
    """
    if (bits is None) == (nbytes is None) or metric not in get_args(Metric):
        raise GizquantError('give either `bits` or `nbytes`, and the metric "kl" or "mse"')
    batches = list(checked_batches(batches))
    if linears is None:
        linears = find_linears(apply, params, batches[0])
    leaves, _ = _trees.flatten(params)
    if not linears or not all(_trees.is_matrix(leaves.get(name)) for name in linears):
        raise GizquantError("`linears` must name one or more dense matrices of `params`")
    probe = probe_format(map(parse_format, formats))
    linears = {
        name: linear
        for name, linear in linears.items()
        if is_packed_by_default(leaves[name], linear, probe)
    }
    if not linears:
        raise GizquantError("each weight is a router, or is too small to gain by being packed")

    sizes = {name: _sizes_in_memory(leaves[name].shape, linears[name], formats) for name in linears}
    candidates = {name: candidates_for(sizes[name]) for name in linears}
    elements = sum(leaves[name].size for name in linears)
    if nbytes is None:
        assert bits is not None
        nbytes = int(bits * elements / 8)
    check_fits(candidates, nbytes, elements)

    probes = {}
    for name, linear in linears.items():
        with error_context(repr(name)):
            probes[name] = linear.encode(leaves[name], probe_format(sizes[name]))
    model = Block.of(apply, params)
    sensitivities = Backpropagation(lambda _: model, 1, metric, {}).sensitivities(
        0, model, probes, batches
    )
    return allocate(candidates, sensitivities, nbytes)
