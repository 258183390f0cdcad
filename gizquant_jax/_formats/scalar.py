"""Formats in which each weight has a code of its own."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from gizquant_jax._core import jax_compat, lookup, packing
from gizquant_jax._core.narrow_floats import E8M0_LEAST_BITS, E8M0_NAN
from gizquant_jax._core.packing import BLOCK_SIZE, RUN_SIZE
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.decoding import SCALES, Decoding, Factors, ScaleReader
from gizquant_jax._formats.levels import (
    CustomLevels,
    FloatLevels,
    IntegerLevels,
    ScalarLevels,
    TableLevels,
)
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax.errors import GizquantError

_DECODING_STEPS = (
    *("table", "computed_levels", "levels", "every_level"),
    *("factors", "apply_factors"),
)
"""The methods that a user's subclass may override to change what its codes stand for."""


class ScalarFormat(Format):
    """A format that decodes each element by itself, in three steps. The examples are for "uint4".

    1. `levels`: the stored code becomes an unscaled number (code 11 is 11.0).
    2. `factors`: the scale arrays give the parameters of its group (scale 0.02, zero point 8).
    3. `apply_factors`: the two are combined: (11.0 - 8) * 0.02.

    All three must be elementwise, because they also run inside Pallas kernels. A subclass has to
    give only `nearest_codes`, besides its name, bits and scales. By default a level is its code, or
    its entry in `table`, and is multiplied by its first factor.

    The built-in formats override none of these steps. They give `level_kind` and `factor_form`,
    from which the steps follow, and for which the kernels have faster instructions.

    Example:
        >>> gq.formats.parse_format("int2").every_level(None).tolist()
        [0.0, 1.0, -2.0, -1.0]
    """

    mirrored: bool = False
    """Whether the table holds magnitudes, and a code's top bit is its sign."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in ("pack", "decode_block"):
            if getattr(cls, name) is not getattr(ScalarFormat, name):
                raise GizquantError(
                    f"{cls.__name__} overrides `{name}`, which the kernels of a ScalarFormat would "
                    "not follow; derive it from Format"
                )

    @property
    def level_kind(self) -> ScalarLevels:
        return CustomLevels()

    @property
    def factor_form(self) -> Factors | None:
        """By default, known only if there is a float scale for each group or for each row."""
        specs, groups = self.scale_specs, self.superblock_size // self.group_size
        is_plain = (
            specs.keys() == {"scales"}
            and jnp.issubdtype(specs["scales"].dtype, jnp.floating)
            and specs["scales"].values_per_superblock in (0, groups)
            and self.bits <= 8
        )
        return SCALES if is_plain else None

    @functools.cached_property
    def decoding(self) -> Decoding:
        """Where a subclass overrides a step, the record sends the kernels to that method."""
        declared, cls = super().decoding, type(self)
        overridden = {
            step
            for step in _DECODING_STEPS
            if getattr(cls, step) is not getattr(ScalarFormat, step)
        }
        if not overridden:
            return declared
        only_scales = declared.factors == SCALES and overridden <= {"table", "computed_levels"}
        return dataclasses.replace(
            declared, levels=CustomLevels(), factors=SCALES if only_scales else None
        )

    @abc.abstractmethod
    def nearest_codes(
        self, values: Array, factors: Sequence[Array], codebook: Any, threshold: Array | None
    ) -> Array:
        """The uint32 code of each value.

        A value takes the upper of its two neighbours if it lies more than `threshold` of the way
        there. None means half way, and uniform noise gives stochastic rounding.
        """

    def table(self, codebook: Any) -> Array | None:
        """The levels, if codes look them up."""
        if isinstance(kind := self.level_kind, TableLevels) and kind.values:
            return jnp.array(kind.values, jnp.bfloat16)
        return codebook

    def computed_levels(self, msb_aligned_codes: Array) -> Array:
        """The float32 level of each code, in a format without a table."""
        if isinstance(kind := self.level_kind, IntegerLevels | FloatLevels):
            return kind.of(msb_aligned_codes, self.bits)
        return IntegerLevels("unsigned").of(msb_aligned_codes, self.bits)

    def factors(self, read: ScaleReader, group: Any) -> tuple[Array, ...]:
        form = self.factor_form
        return (
            form.of_group(self.scale_specs, read, group) if form else super().factors(read, group)
        )

    def apply_factors(self, level: Array, *factors: Array) -> Array:
        """The value that a level stands for."""
        form = self.factor_form or SCALES
        return form.from_grid(form.grid(level, *factors), *factors)

    def levels(self, codebook: Any, msb_aligned_codes: Array) -> Array:
        """The float32 level of each code, with or without a table."""
        table = self.table(codebook)
        if table is None:
            return self.computed_levels(msb_aligned_codes)
        return lookup.lookup_msb_aligned(table, msb_aligned_codes, self.mirrored)

    def every_level(self, codebook: Array | None) -> Array:
        """The float32 levels of the codes from 0 to `2 ** bits - 1`."""
        table = self.table(codebook)
        if table is None:
            codes = jnp.arange(1 << self.bits, dtype=jnp.uint32)
            return self.computed_levels(codes << (32 - self.bits))
        table = table.astype(jnp.float32)
        return jnp.concatenate([table, -table]) if self.mirrored else table

    def quantize_block(
        self, targets: Array, factors: Sequence[Array], codebook: Any, threshold: Array | None
    ) -> tuple[Array, Array]:
        codes = self.nearest_codes(targets, factors, codebook, threshold)
        levels = self.levels(codebook, codes << (32 - self.bits))
        return codes, self.apply_factors(levels, *factors)

    def decode_block(self, words: Array, factors: Sequence[Array], codebook: Any) -> Array:
        form = self.decoding.factors
        if not (form and form.e8m0_scales):
            return self._decode_with(self.apply_factors, words, factors, codebook)
        # XLA takes the subnormal 2 ** -127 for zero, so that scale is applied in two steps.
        is_least = lax.bitcast_convert_type(factors[0], jnp.uint32) == E8M0_LEAST_BITS
        steps = jnp.where(is_least, np.float32(0.5), 1), jnp.where(is_least, 2.0**-126, factors[0])
        return self._decode_with(
            lambda level, first, second: level * first * second, words, steps, codebook
        )

    def decode_grid(self, words: Array, factors: Sequence[Array], codebook: Any) -> Array:
        """Like `decode_block`, but on an INT8 grid it stops at the INT8 numbers."""
        return self._decode_with(known_factors(self).grid, words, factors, codebook)

    def is_finite(self, q: Quantized) -> Array:
        is_finite, levels, form = super().is_finite(q), self.decoding.levels, self.factor_form
        if isinstance(levels, FloatLevels):
            is_finite &= jnp.isfinite(lax.bitcast_convert_type(q.codes, levels.dtype)).all()
        if form and form.e8m0_scales:
            is_finite &= (q.scale_arrays["scales"] != E8M0_NAN).all()
        return is_finite

    def _decode_with(
        self, combine: Callable[..., Array], words: Array, factors: Sequence[Array], codebook: Any
    ) -> Array:
        levels = self.levels(codebook, packing.unpack_msb_aligned(words, self.bits))
        values = combine(levels, *(self._broadcastable(factor) for factor in factors))
        return values.reshape(-1, words.shape[1])

    def _broadcastable(self, factor: Array) -> Array:
        """A factor `[groups, rows]`, ready to meet codes in `packing.BLOCK_SHAPE`."""
        rows = factor.shape[1]
        constant_inputs = math.gcd(self.group_size, BLOCK_SIZE)
        if constant_inputs < RUN_SIZE:
            for_each_input = jnp.repeat(factor, self.group_size, axis=0)
            return for_each_input.reshape(-1, *packing.BLOCK_SHAPE, rows)
        # It changes only with the high binary digits of an input's run.
        digits = (BLOCK_SIZE // constant_inputs).bit_length() - 1
        constant_axes = len(packing.BLOCK_SHAPE) - digits
        factor = jnp.repeat(factor, self.group_size // constant_inputs, axis=0)
        return factor.reshape(-1, *[2] * digits, *[1] * constant_axes, rows)


def as_scalar(scheme: Format) -> ScalarFormat:
    """The format, on a path that only those take whose record `is_scalar`."""
    assert isinstance(scheme, ScalarFormat)
    return scheme


def known_factors(scheme: Format) -> Factors:
    """The factors of the format's record, on a path that only formats with such factors take."""
    assert scheme.decoding.factors is not None
    return scheme.decoding.factors


def checked_codebook(codebook: ArrayLike, bits: int) -> Array:
    """A user's codebook as float32, once its size and, outside `jit`, its order are checked."""
    if np.shape(codebook) != (1 << bits,):
        raise GizquantError(
            f"a codebook of {bits} bits has shape ({1 << bits},), not {np.shape(codebook)}"
        )
    if not jax_compat.is_traced(codebook):
        values = np.asarray(codebook, np.float32)
        if not (np.isfinite(values).all() and (np.diff(values) >= 0).all() and values.any()):
            raise GizquantError("a codebook must be finite, sorted upwards and not all zero")
    return jnp.asarray(codebook, jnp.float32)


def check_block_size(block_size: int | None) -> None:
    if block_size is not None and not 0 < block_size <= 1 << 16:
        raise GizquantError(f"block_size is None or from 1 to 65536, not {block_size!r}")


def check_choice(option: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise GizquantError(f"{option} is one of {tuple(choices)}, not {value!r}")
