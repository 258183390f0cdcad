"""The base class of every format."""

import abc
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike, DTypeLike

from gizquant_jax import tiles
from gizquant_jax._core import packing
from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.packing import BLOCK_SIZE, SLAB
from gizquant_jax._formats.decoding import Decoding, Factors, Rotation, ScaleReader, ScaleSpec
from gizquant_jax._formats.levels import BlockLevels, Levels
from gizquant_jax._formats.quantized import TILE_LAYOUT, GroupedWeight, Layout, Quantized
from gizquant_jax.errors import GizquantError

TENSOR_SCALE = "tensor_scale"
"""The leaf, float32 `[..., 1, rows]`, that repeats `Format.tensor_scale` for each row."""


class Format(abc.ABC):
    """A quantization format: how a weight is stored, and how it is reconstructed.

    Each format is a frozen dataclass of its options. Every function that takes a format's name
    takes such an object too, and `formats.parse_format` gives the object for a name.

    A row's inputs fall into *groups* that share their *factors*, such as a scale and a zero point.
    A subclass says how to choose the factors (`fit_scales`), how to code some values given their
    factors (`quantize_block`), and how to undo that (`decode_block`). Padding, rotation, layouts,
    stacks, error feedback, sharding and files follow from those.

    Example:
        >>> scheme = gq.formats.parse_format("q4")
        >>> scheme.name, scheme.bits, scheme.id
        ('q4', 4, 4)
    """

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The name, without options."""

    bits: int
    """Bits of code for each weight, without scales or padding."""

    code_dtype: ClassVar[str] = "U32"
    """The safetensors dtype of the packed codes."""

    vector_size: ClassVar[int] = 1
    """The neighbouring inputs of a row that are coded together. It divides `group_size`."""

    rows_in_word: ClassVar[int] = 1
    """The rows whose codes share a word. Codes are laid out as if those were one longer row."""

    @property
    def id(self) -> int | None:
        """The format's number in gizml:quant, if it has one."""
        return None

    @property
    def level_kind(self) -> Levels:
        """How a code stands for a level."""
        return BlockLevels()

    @property
    def factor_form(self) -> Factors | None:
        """What the scale arrays do to a level, if a `Factors` can say it."""
        return None

    @functools.cached_property
    def decoding(self) -> Decoding:
        """All that a backend needs to know to decode this format."""
        rotation = None if self.rotation is None else Rotation.of(self.rotation)
        return Decoding(self.level_kind, self.factor_form, self.group_size, rotation)

    @property
    def scaled(self) -> bool:
        """Whether the only factor is a scale for each rotated block of 128, as in q4 and f8."""
        return self.decoding.scaled

    @property
    def smallest_magnitude(self) -> float:
        """A tensor whose largest magnitude is below this loses its precision in this format."""
        return 2.0**-112  # Below it, scales are no longer normal float32 numbers.

    @property
    def rotation(self) -> np.ndarray | None:
        """The orthogonal matrix that takes each block of inputs to the format's basis."""
        return None

    @property
    def group_size(self) -> int:
        """The neighbouring inputs that share all their factors."""
        return BLOCK_SIZE

    @property
    def superblock_size(self) -> int:
        """The inputs after which the pattern of codes and scales repeats."""
        return math.lcm(BLOCK_SIZE, self.group_size)

    @property
    def input_multiple(self) -> int:
        """Inputs are padded with zeros to a multiple of this."""
        rotation_size = 1 if self.rotation is None else len(self.rotation)
        return math.lcm(self.superblock_size, rotation_size)

    @property
    def output_multiple(self) -> int:
        """Outputs are padded with zeros to a multiple of this, and split only there."""
        return tiles.ROWS

    @property
    def weight_type(self) -> type[Quantized]:
        """The pytree that holds a weight in this format."""
        return GroupedWeight

    @property
    def scale_specs(self) -> dict[str, ScaleSpec]:
        """The leaves besides codes and codebook, by name."""
        return {}

    @property
    def codebook_spec(self) -> ShapeDtypeStruct | None:
        """The `codebook` leaf, if there is one."""
        return None

    def with_codebook(self, codebook: ArrayLike | None) -> "tuple[Format, Array | None]":
        """The format and `codebook` leaf for a user's sorted values, or for the default ones."""
        if codebook is not None:
            raise GizquantError(f"{self.name} has no codebook; leave `codebook` out")
        return self, None

    @property
    def feedback_codebook(self) -> np.ndarray | None:
        """The sorted values to use under error feedback, if they are not the default ones."""
        return None

    @property
    def file_multiple(self) -> int:
        """Other programs' files hold no padding, so there the inputs are a multiple of this."""
        return 1

    def fallback(self, inputs: int) -> "Format | None":
        """The format that other programs read at this width: this one, a relative, or None."""
        return None if inputs % self.file_multiple else self

    def check_view(self, view: View) -> None:  # noqa: B027
        """Refuse a shape that the format cannot hold."""

    @property
    def encodes(self) -> bool:
        """Whether it has an encoder. If not, its weights come only from files."""
        return True

    def check_encodes(self) -> None:
        """Refuse a format that has no encoder."""
        if not self.encodes:
            raise GizquantError(
                f"{self.name} can be loaded but not encoded; choose another format, such as "
                f"q{min(max(self.bits, 2), 8)}"
            )

    def tensor_scale(self, peak: Array) -> Array | None:
        """The one scale of a whole matrix with this largest magnitude, if the format has one.

        Unless that scale is among the `fixed_leaves`, values are divided by it before their other
        scales are chosen.
        """
        return None

    def fit_scales(
        self, values: Array, fixed_leaves: Mapping[str, Array], importance: Array | None
    ) -> dict[str, Array]:
        """The scale arrays, as `[rows, values]`, for `[rows, columns]` in the format's basis.

        `fixed_leaves` has the codebook and, once they are decided, the scales of whole rows.
        `importance` is how much each column's squared error counts.
        """
        return {}

    def covering_scales(self, values: Array, codebook: Any) -> dict[str, Array]:
        """Like `fit_scales`, but no value lies beyond the outermost levels of its group.

        Stochastic rounding is unbiased only with such scales.
        """
        if self.scale_specs:
            raise GizquantError(f"{self.name} has no stochastic rounding; leave `key` out")
        return {}

    def factors(self, read: ScaleReader, group: Any) -> tuple[Array, ...]:
        """The float32 factors of a group, counted from the start of its superblock."""
        return tuple(
            read(name, group if spec.values_per_superblock else 0)
            for name, spec in self.scale_specs.items()
        )

    def quantize_block(
        self, targets: Array, factors: Sequence[Array], codebook: Any, threshold: Array | None
    ) -> tuple[Array, Array]:
        """Codes for `targets` of `[..., n * vector_size]`, and the values that they decode to.

        Both have the shape of `targets`, and each code has `bits` bits: a vector's index is spread
        over its inputs. Factors are `[..., 1]`. `threshold` is None to round to nearest, or else
        uniform noise in the shape of `targets`, for stochastic rounding.

        A format that has no encoder, or that searches whole tiles, does not need this.
        """
        raise NotImplementedError(f"{self.name} has no `quantize_block`")

    def pack(self, codes: Array) -> Array:
        """The uint32 words `[columns * bits / 32, rows]` of codes `[columns, rows]`."""
        return packing.pack(codes, self.bits)

    @abc.abstractmethod
    def decode_block(self, words: Array, factors: Sequence[Array], codebook: Any) -> Array:
        """float32 `[columns, rows]` from the words of whole superblocks.

        Each factor is `[groups, rows]`. The result is in the format's basis.
        """

    def is_finite(self, q: Quantized) -> Array:
        """Whether the weight decodes to finite numbers."""
        floats = [leaf for leaf in q.leaves.values() if jnp.issubdtype(leaf.dtype, jnp.floating)]
        return jnp.array([jnp.isfinite(leaf).all() for leaf in floats]).all()

    def padded(self, view: View) -> tuple[int, int]:
        """The rows and columns that are really held for a view."""
        rows = tiles.round_up(view.outputs, self.output_multiple)
        return rows, tiles.round_up(view.inputs, self.input_multiple)

    def leaf_specs(self, rows: int, columns: int) -> dict[str, ShapeDtypeStruct]:
        """The shape and dtype of each leaf in tile order, for padded sizes."""
        slabs = columns * self.rows_in_word * self.bits // BLOCK_SIZE
        codes_shape = (rows // self.rows_in_word // tiles.ROWS, slabs, tiles.ROWS * SLAB)
        specs = {"codes": ShapeDtypeStruct(codes_shape, jnp.uint32)}
        superblocks = columns // self.superblock_size
        for name, (dtype, values_per_superblock) in self.scale_specs.items():
            count = superblocks * values_per_superblock if values_per_superblock else 1
            specs[name] = ShapeDtypeStruct((count, rows), dtype)
        if self.codebook_spec is not None:
            specs["codebook"] = self.codebook_spec
        return specs

    def abstract(self, view: View, dtype: DTypeLike, stack: tuple[int, ...] = ()) -> Quantized:
        """A weight in tile order whose leaves are only shapes and dtypes."""
        specs = self.leaf_specs(*self.padded(view))
        stacked = {name: spec.update(shape=stack + spec.shape) for name, spec in specs.items()}
        return self.from_leaves(stacked, view, dtype, TILE_LAYOUT)

    def from_leaves(
        self, leaves: Mapping[str, Any], view: View, dtype: DTypeLike, layout: Layout
    ) -> Quantized:
        static_view = view.erase_sizes(*self.padded(view))
        return self.weight_type(
            **leaves, scheme=self, static_view=static_view, dtype=np.dtype(dtype), layout=layout
        )
