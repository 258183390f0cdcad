"""q2 to q8: rotated blocks of 128, a codebook, and a bfloat16 scale for each row of each block."""

import dataclasses
import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from gizquant_jax import codebook, rotation
from gizquant_jax._core.packing import GROUP
from gizquant_jax._formats import scale_search
from gizquant_jax._formats.base import AffineForm, Format, Quantized, Side, weight_class
from gizquant_jax.errors import GizquantError

# Multiples of a block's deviation. A fine book reaches further than 128 samples do, so its best
# scales lie lower.
_STARTS = {
    **dict.fromkeys((2, 3, 4), (0.86, 0.95, 1.05, 1.16)),
    **dict.fromkeys((5, 6, 7, 8), (0.74, 0.79, 0.84, 0.89, 0.95, 1.01, 1.09)),
}


@weight_class
class CodebookWeight(Quantized):
    """A weight in q2 to q8."""

    scales: Array
    """bfloat16 `[..., blocks, rows]`."""
    codebook: Array
    """bfloat16 `[..., values]`: the magnitudes of a mirrored book, or else the whole book."""


@dataclasses.dataclass(frozen=True)
class Codebook(Format):
    """Codes of `bits` bits. With a mirrored book, a code's top bit is its sign."""

    bits: int
    mirrored: bool = True

    scaled = True
    weight_type = CodebookWeight
    affine_form = AffineForm("signed", scales="scales")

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
    def rotation(self) -> np.ndarray:
        return rotation.signed_hadamard()

    @property
    def sides(self) -> dict[str, Side]:
        return {"scales": Side(jnp.bfloat16)}

    @property
    def book(self) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((1 << (self.bits - self.mirrored),), jnp.bfloat16)

    def with_book(self, book: ArrayLike | None) -> tuple[Format, Array]:
        mirrored = self.mirrored
        if book is None:
            book = codebook.gaussian(self.bits)
        elif isinstance(book, jax.core.Tracer):
            mirrored = False  # Its values are not known yet.
        else:
            book = np.asarray(book, np.float32)
            mirrored = mirrored and np.array_equal(book, -np.flip(book))
        values = codebook.checked(book, self.bits).astype(jnp.bfloat16)
        return Codebook(self.bits, mirrored), values[len(values) // 2 :] if mirrored else values

    def trial_scales(self, book: Array) -> Array:
        """Where the search for a block's scale starts, as multiples of its mean magnitude."""
        # The mean magnitude stands in for the deviation: squares would overflow or vanish.
        deviation = math.sqrt(math.pi / 2)
        stretch = float(codebook.gaussian(self.bits)[-1]) / jnp.abs(book).max().astype(jnp.float32)
        return deviation * stretch * np.array(_STARTS[self.bits], np.float32)

    def fit(
        self, values: Array, held: Mapping[str, Array], importance: Array | None
    ) -> dict[str, Array]:
        """Alternate between the nearest codes and the least-squares scale.

        The error has many shallow minima, so the first round is run from several starts. That
        leaves about 7% less error than spending the same work on further rounds from one.
        """
        book, blocks = held["codebook"], values.reshape(-1, GROUP)
        targets = jnp.abs(blocks) if self.mirrored else blocks
        rounding = functools.partial(codebook.nearest_value, book=book)
        mean_magnitude = jnp.abs(blocks).mean(axis=-1, keepdims=True)
        trials = mean_magnitude[None] * self.trial_scales(book)[:, None, None]
        settings = rounding, scale_search.shares_of(importance, blocks)
        scales, _ = scale_search.refit(
            targets, scale_search.scale(targets, trials, *settings), *settings
        )
        return {"scales": scale_search.stored(scales.reshape(len(values), -1), jnp.bfloat16)}

    def nearest(self, book: Array, values: Array, cut: Array | None, *factors: Array) -> Array:
        values = scale_search.divide(values, factors[0])
        if not self.mirrored:
            return codebook.nearest(values, book, cut)
        sign = np.uint32(len(book))
        if cut is None:
            return codebook.nearest(jnp.abs(values), book) | jnp.where(values < 0, sign, 0)
        index = codebook.nearest(values, jnp.concatenate([-book[::-1], book]), cut)
        return jnp.where(index < sign, 2 * sign - 1 - index, index - sign)
