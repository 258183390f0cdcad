"""Formats in which each weight has a code of its own."""

import abc
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gizquant_jax._core import jax_compat, lookup, packing
from gizquant_jax._core.packing import BLOCK_SIZE, RUN_SIZE
from gizquant_jax._formats.base import AffineForm, Format
from gizquant_jax.errors import GizquantError


class Shortcut(enum.Enum):
    """A format's promise about its levels, which lets a Pallas kernel decode them faster.

    All but the last also promise that a weight is affine in its level, so that the factors may be
    applied in bfloat16.
    """

    UNSIGNED_INTEGERS = enum.auto()
    """A level is its code."""
    SIGNED_INTEGERS = enum.auto()
    """A level is its code in two's complement."""
    TABLE = enum.auto()
    """Levels come from `table`, and lose nothing that matters in bfloat16."""
    BFLOAT16 = enum.auto()
    """A code is the weight itself."""
    FLOAT16 = enum.auto()
    """Likewise."""
    FULL_RANGE_E4M3 = enum.auto()
    """A code is an E4M3 level. Each group reaches 448, so subnormals may be approximated."""
    E4M3 = enum.auto()
    """A code is an E4M3 level. A group may be all subnormals, so they have to be exact."""
    E5M2 = enum.auto()
    """Likewise."""
    INT8_GRID_TABLE = enum.auto()
    """W4's INT8 number follows from a 4-bit code and the E4M3 scale in the leaf "groups"."""


_DECODING = {
    *("table", "mirrored", "computed_levels", "levels", "every_level"),
    *("scale_specs", "factors", "apply_factors", "grid", "from_grid", "rotation"),
}
"""The attributes of a format that decide what its codes stand for."""


def _is_built_in(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "gizquant_jax"


def _defining_class(cls: type, attribute: str) -> type:
    return next(base for base in cls.__mro__ if attribute in vars(base))


class ScalarFormat(Format):
    """A format that decodes each element by itself, in three steps. The examples are for "uint4".

    1. `levels`: the stored code becomes an unscaled number (code 11 is 11.0).
    2. `factors`: the scale arrays give the parameters of its group (scale 0.02, zero point 8).
    3. `apply_factors`: the two are combined: (11.0 - 8) * 0.02.

    All three must be elementwise, because they also run inside Pallas kernels. A subclass has to
    give only `nearest_codes`, besides its name, bits and scales. By default a level is its code, or
    its entry in `table`, and is multiplied by its first factor.

    Example:
        >>> gq.formats.parse_format("int2").every_level(None).tolist()
        [0.0, 1.0, -2.0, -1.0]
    """

    mirrored: bool = False
    """Whether the table holds magnitudes, and a code's top bit is its sign."""

    def __init_subclass__(cls) -> None:
        """Withdraw what a format promised the kernels, if a user's subclass decodes otherwise."""
        super().__init_subclass__()
        if _is_built_in(cls):
            return
        for name in ("pack", "decode_block"):
            if not _is_built_in(_defining_class(cls, name)):
                raise GizquantError(
                    f"{cls.__name__} overrides `{name}`, which the kernels of a ScalarFormat would "
                    "not follow; derive it from Format"
                )
        for promise in ("affine_form", "shortcut", "scaled"):
            subclasses = cls.__mro__[: cls.__mro__.index(_defining_class(cls, promise))]
            if any(_DECODING & vars(c).keys() for c in subclasses if not _is_built_in(c)):
                setattr(cls, promise, getattr(ScalarFormat, promise))

    @property
    def affine_form(self) -> AffineForm | None:
        """By default, found for a format that only multiplies its levels by float scales."""
        specs, groups = self.scale_specs, self.superblock_size // self.group_size
        if specs.keys() != {"scales"} or self.rotation is not None or self.bits > 8:
            return None
        steps = ("levels", "every_level", "factors", "apply_factors")
        is_plain = (
            all(getattr(type(self), step) is getattr(ScalarFormat, step) for step in steps)
            and jnp.issubdtype(specs["scales"].dtype, jnp.floating)
            and specs["scales"].values_per_superblock in (0, groups)
        )
        return AffineForm(scales="scales") if is_plain else None

    @property
    def shortcut(self) -> Shortcut | None:
        """Without one, the Pallas kernels run the three steps as they stand, in float32."""
        return None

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
        return codebook

    def computed_levels(self, msb_aligned_codes: Array) -> Array:
        """The float32 level of each code, in a format without a table."""
        return packing.unsigned_level(msb_aligned_codes, self.bits)

    def apply_factors(self, level: Array, *factors: Array) -> Array:
        """The value that a level stands for."""
        return level * factors[0]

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
        return self._decode_with(self.apply_factors, words, factors, codebook)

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
