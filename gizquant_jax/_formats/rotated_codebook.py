"""q2 to q8: rotated blocks of 128, a codebook, and a bfloat16 scale for each row of each block."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from gizquant_jax import rotation
from gizquant_jax._core import jax_compat, lookup
from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax._formats import activations, scale_search
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.decoding import SCALES, ScaleSpec
from gizquant_jax._formats.levels import TableLevels
from gizquant_jax._formats.scalar import ScalarFormat, checked_codebook
from gizquant_jax._formats.weight_types import CodebookWeight
from gizquant_jax.codebook import gaussian
from gizquant_jax.errors import GizquantError

# The scales at which the search starts, in standard deviations of the block. The outermost levels
# of a fine codebook lie beyond the largest of 128 samples, so its best scales are smaller.
_COARSE_TRIALS = (0.86, 0.95, 1.05, 1.16)
_FINE_TRIALS = (0.74, 0.79, 0.84, 0.89, 0.95, 1.01, 1.09)

_FEEDBACK_UNIT = 1 / 32
"""A power of two, so that bfloat16 holds its multiples exactly."""


@dataclasses.dataclass(frozen=True)
class Codebook(ScalarFormat):
    """q2 to q8: rotated blocks of 128, a codebook, and a bfloat16 scale a block.

    Args:
        bits: The width of a code, from 2 to 8.
        mirrored: Whether a symmetric codebook is kept as its magnitudes, with a code's top bit
            for a sign. That decodes faster.

    Raises:
        GizquantError: For another width.

    Example:
        >>> gq.formats.Codebook(3).name
        'q3'
    """

    bits: int
    mirrored: bool = True

    weight_type = CodebookWeight
    factor_form = SCALES

    def __post_init__(self) -> None:
        if self.bits not in range(2, 9):
            raise GizquantError(f"a codebook has 2 to 8 bits, not {self.bits!r}")

    @property
    def name(self) -> str:
        return f"q{self.bits}"

    @property
    def id(self) -> int:
        return self.bits

    @property
    def level_kind(self) -> TableLevels:
        return TableLevels(mirrored=self.mirrored)

    @property
    def rotation(self) -> np.ndarray:
        return rotation.signed_hadamard()

    @property
    def scale_specs(self) -> dict[str, ScaleSpec]:
        return {"scales": ScaleSpec(jnp.bfloat16)}

    @property
    def codebook_spec(self) -> ShapeDtypeStruct:
        index_bits = self.bits - 1 if self.mirrored else self.bits
        return ShapeDtypeStruct((1 << index_bits,), jnp.bfloat16)

    def with_codebook(self, codebook: ArrayLike | None) -> tuple[Format, Array]:
        mirrored = self.mirrored
        if codebook is None:
            codebook = gaussian(self.bits)
        elif jax_compat.is_traced(codebook):
            mirrored = False  # Its values are not known yet.
        else:
            codebook = np.asarray(codebook, np.float32)
            mirrored = mirrored and np.array_equal(codebook, -np.flip(codebook))
        values = checked_codebook(codebook, self.bits).astype(jnp.bfloat16)
        if mirrored:
            values = values[len(values) // 2 :]
        return dataclasses.replace(self, mirrored=mirrored), values

    @property
    def feedback_codebook(self) -> np.ndarray | None:
        """The Gaussian's levels, moved onto the whole numbers that INT8 products round them to.

        Feedback keeps errors away from a layer's large inputs. Rounding the levels afterwards would
        put some back, which in a language model's head can be most of the loss.
        """
        if not activations.has_int8_codebook(self):
            return None
        magnitudes = gaussian(self.bits)[1 << (self.bits - 1) :]
        largest = activations.largest_int8_level(self)
        # Rounded gaps stay more even than the gaps between rounded levels.
        numbers = np.diff(magnitudes / magnitudes[-1] * largest, prepend=0).round().cumsum()
        numbers[-1] = largest
        return np.concatenate([-numbers[::-1], numbers]) * _FEEDBACK_UNIT

    def _sorted_levels(self, codebook: Array) -> Array:
        return jnp.concatenate([-codebook[::-1], codebook]) if self.mirrored else codebook

    def trial_scales(self, codebook: Array) -> Array:
        """Where the search for a block's scale starts, as multiples of its mean magnitude."""
        # The mean magnitude stands in for the deviation: squares would overflow or vanish.
        deviation = math.sqrt(math.pi / 2)
        # A user's codebook may be in any unit.
        unit = float(gaussian(self.bits)[-1]) / jnp.abs(codebook).max().astype(jnp.float32)
        trials = _COARSE_TRIALS if self.bits <= 4 else _FINE_TRIALS
        return deviation * unit * np.array(trials, np.float32)

    def fit_scales(
        self, values: Array, fixed_leaves: Mapping[str, Array], importance: Array | None
    ) -> dict[str, Array]:
        """Alternate between the nearest codes and the least-squares scale.

        The error has many shallow minima, so the first round is run from several starts. That
        leaves about 7% less error than spending the same work on further rounds from one.
        """
        codebook, blocks = fixed_leaves["codebook"], values.reshape(-1, BLOCK_SIZE)
        targets = jnp.abs(blocks) if self.mirrored else blocks
        rounding = functools.partial(lookup.nearest_value, table=codebook)
        error_weights = scale_search.error_weights_for(importance, blocks)
        mean_magnitude = jnp.abs(blocks).mean(axis=-1, keepdims=True)
        trials = mean_magnitude[None] * self.trial_scales(codebook)[:, None, None]
        scales = scale_search.best_scale(targets, trials, rounding, error_weights)
        scales, _ = scale_search.refit(targets, scales, rounding, error_weights)
        return {"scales": scale_search.stored_as(scales.reshape(len(values), -1), jnp.bfloat16)}

    def covering_scales(self, values: Array, codebook: Array) -> dict[str, Array]:
        levels = self._sorted_levels(codebook).astype(jnp.float32)
        blocks = values.reshape(len(values), -1, BLOCK_SIZE)
        scales = scale_search.covering_scale(blocks, levels[0], levels[-1])[..., 0]
        return {"scales": scale_search.rounded_up(scales, jnp.bfloat16)}

    def nearest_codes(
        self, values: Array, factors: Sequence[Array], codebook: Array, threshold: Array | None
    ) -> Array:
        values = scale_search.divide(values, factors[0])
        if not self.mirrored:
            return lookup.nearest_index(values, codebook, threshold)
        sign_bit = np.uint32(len(codebook))
        if threshold is None:
            signs = jnp.where(values < 0, sign_bit, 0)
            return lookup.nearest_index(jnp.abs(values), codebook) | signs
        # A small value may round to the other side of zero, so magnitudes alone will not do.
        index = lookup.nearest_index(values, self._sorted_levels(codebook), threshold)
        return jnp.where(index < sign_bit, 2 * sign_bit - 1 - index, index - sign_bit)
