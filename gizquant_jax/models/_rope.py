"""The ways in which rotary position embeddings are stretched to a longer context."""

import dataclasses
import math

import numpy as np

YARN_BETA_FAST, YARN_BETA_SLOW = 32.0, 1.0
"""YaRN's usual turns in the original context, above which a pair is kept and below which slowed."""


@dataclasses.dataclass(frozen=True)
class Scaling:
    divisors: tuple[float, ...] = (1.0,)
    """What each rotary frequency is divided by, or one number for all."""
    magnitude: float = 1.0
    """What queries and keys are each multiplied by."""
    gguf_type: str | None = None
    """The `rope.scaling.type` from which llama.cpp gets these divisors, if there is one."""
    factor: float = 1.0
    original_context: int | None = None


UNSCALED = Scaling(gguf_type="none")


def frequencies(base: float, head_size: int) -> np.ndarray:
    return base ** -(np.arange(0, head_size, 2) / head_size)


def _blended(kept_share: np.ndarray, factor: float) -> tuple[float, ...]:
    """Divisors for frequencies that are partly kept, and for the rest slowed by `factor`."""
    return tuple((1 / (kept_share + (1 - kept_share) / factor)).tolist())


def linear(factor: float) -> Scaling:
    return Scaling((factor,), gguf_type="linear", factor=factor)


def llama3(
    base: float, head_size: int, factor: float, original_context: int, low: float, high: float
) -> Scaling:
    """Slows pairs with under `low` turns in the original context, and keeps those over `high`."""
    turns = original_context * frequencies(base, head_size) / (2 * math.pi)
    # Llama 4 has `low == high`, which makes the ramp a step.
    kept_share = np.clip((turns - low) / max(high - low, 1e-12), 0, 1)
    return Scaling(_blended(kept_share, factor))


def llama3_ramp(
    base: float, divisors: tuple[float, ...], original_context: int
) -> tuple[float, float]:
    """The `low` and `high` from which `llama3` gives these divisors, if any do."""
    turns = original_context * frequencies(base, 2 * len(divisors)) / (2 * math.pi)
    factor = max(divisors)
    kept_share = (factor / np.array(divisors) - 1) / (factor - 1)
    # The share is linear in the turns between two flat ends, so its steepest step is on the ramp.
    slopes = np.diff(kept_share) / np.diff(turns)
    pair = slopes.argmax()
    low = turns[pair] - kept_share[pair] / slopes[pair]
    return float(low), float(low + 1 / slopes[pair])


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def yarn(
    base: float,
    head_size: int,
    factor: float,
    original_context: int,
    *,
    beta_fast: float = YARN_BETA_FAST,
    beta_slow: float = YARN_BETA_SLOW,
    truncate: bool = True,
) -> Scaling:
    """YaRN (Peng et al., 2023), whose ramp from kept to slowed is linear in the pair's index."""

    def pair_with(turns: float) -> float:
        return head_size / 2 * math.log(original_context / (2 * math.pi * turns), base)

    first, last = pair_with(beta_fast), pair_with(beta_slow)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    slowed_share = np.clip((np.arange(head_size // 2) - first) / (last - first or 1e-3), 0, 1)
    usual_ramp = truncate and (beta_fast, beta_slow) == (YARN_BETA_FAST, YARN_BETA_SLOW)
    return Scaling(
        divisors=_blended(1 - slowed_share, factor),
        magnitude=yarn_magnitude(factor),
        gguf_type="yarn" if usual_ramp else None,
        factor=factor,
        original_context=original_context,
    )
