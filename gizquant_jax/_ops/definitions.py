"""What each operation does to one padded matrix on one device, by XLA or by a kernel.

`primitive` adds stack axes, derivatives, `vmap` and sharding. For that, an operation labels every
axis of its arrays. Axes with the same label are sharded together: "out" and "in" with the weight's
rows and columns, and "token" with the activations' rows. An axis labelled "-" is never sharded.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from gizquant_jax import tiles
from gizquant_jax._backends import dispatch, two_sided, xla, xla_cpu
from gizquant_jax._backends.dispatch import Backend, Chip, Choice, Kind, Request
from gizquant_jax._backends.native import linear as native_linear
from gizquant_jax._backends.native import trellis as native_trellis
from gizquant_jax._backends.native.library import Call
from gizquant_jax._backends.native.linear import Rounding
from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.token_groups import Groups, per_token
from gizquant_jax._formats import activations
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.quantized import TILE_LAYOUT, Layout, Quantized
from gizquant_jax._formats.w4 import ROW_SCALES
from gizquant_jax.pallas import common
from gizquant_jax.pallas.gpu_target import GpuTarget
from gizquant_jax.pallas.tpu_target import TpuTarget

EXPERT = "expert"
"""The label of the axis that only the weight and the groups of a ragged product have."""

_BFLOAT16_TOLERANCE = 1e-2
"""The kernels round weights and activations to bfloat16, each by up to 0.4%."""

_TOKENS_IF_SYMBOLIC = 64
"""With a symbolic number of tokens, XLA's path sizes its chunks for this many."""


class Blocks(NamedTuple):
    """The units into which labelled axes can be sharded."""

    owner: str
    """What an error calls the thing that is split."""
    sizes: dict[str, int]
    """By label. The default is 1."""

    @classmethod
    def of(cls, scheme: Format) -> "Blocks":
        sizes = {"out": scheme.output_multiple, "in": scheme.input_multiple}
        return cls(f"a {scheme.name} weight", sizes)


def labels_of(q: Quantized) -> Quantized:
    """The weight with each leaf replaced by the labels of its axes, less the stack axes."""
    labels = {"codes": "out in -" if q.layout == TILE_LAYOUT else "in out"}
    for name, spec in q.scheme.scale_specs.items():
        labels[name] = "in out" if spec.values_per_superblock else "- out"
    if q.codebook is not None:
        labels["codebook"] = "-"
    if q.scheme.decoding.two_sided:
        labels["column_scales"] = "in"
    return q.replace(**labels)


def as_matrix(q: Quantized) -> Quantized:
    """The same leaves as `[..., rows, columns]`, padding included."""
    return q.with_view(View(q.padded, (1,)))


def reordered(q: Quantized, layout: Layout, kernels: Any = tiles, *options: Any) -> Quantized:
    """The weight in another layout, by XLA or by a backend's kernels."""
    if (q.layout == TILE_LAYOUT) == (layout == TILE_LAYOUT):
        return q.replace(layout=layout)
    permute = kernels.to_tiles if layout == TILE_LAYOUT else kernels.from_tiles
    return q.replace(codes=permute(q.codes, *options), layout=layout)


@dataclasses.dataclass(frozen=True)
class Kernels:
    """A module of Pallas kernels, with the target that each takes as an argument."""

    module: ModuleType
    target: GpuTarget | TpuTarget

    @property
    def layout(self) -> Layout:
        return "gpu" if isinstance(self.target, GpuTarget) else "tpu"

    def takes_layout_of(self, q: Quantized) -> bool:
        return (q.layout == TILE_LAYOUT) == (self.layout == TILE_LAYOUT)

    def reordered(self, q: Quantized, layout: Layout | None = None) -> Quantized:
        """The weight in another layout: by default, the one that these kernels take."""
        return reordered(q, layout or self.layout, self.module, self.target)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operation(abc.ABC):
    """The static description of a computation, with a form for each backend that can run it."""

    implementation: Choice = None

    takes_tokens: ClassVar[bool] = False
    """Whether the first operand is activations, whose rows are independent."""
    loops_over_batches: ClassVar[bool] = False
    """Whether `vmap` loops, and copies no other leaf, when it maps only the first and last."""
    anchor: ClassVar[int] = 0
    """The index of the leaf whose sharding the others follow. It is never moved."""

    @abc.abstractmethod
    def labels(self, *operands: Any) -> tuple[Any, Any]:
        """Trees like the operands and like the result, with labels for leaves."""

    @abc.abstractmethod
    def result(self, *operands: Any) -> Any:
        """The result's shapes and dtypes."""

    @abc.abstractmethod
    def by_xla(self, chip: Chip, *operands: Any) -> Any: ...

    def sizes(self, *operands: Any) -> dict[str, int]:
        """The size of each label whose shards must be equal, and whole blocks."""
        return {}

    def blocks(self) -> Blocks:
        return Blocks("an operand", {})

    def by_pallas(self, kernels: Kernels, *operands: Any) -> Any:
        raise NotImplementedError

    def by_native(self, *operands: Any) -> Any:
        """Unlike the others, this takes and gives arrays with exactly one stack axis."""
        raise NotImplementedError

    def unsupported(self) -> dict[Kind, str | None]:
        """For each kind of kernels, why it cannot run this operation."""
        return dict.fromkeys(("native", "pallas"), "only XLA runs this operation")

    def request(self) -> Request:
        return Request(None, self.implementation, self.unsupported())

    def backend(self, chip: Chip, no_kernels: str | None = None) -> Backend:
        """`no_kernels` is any reason of the caller's why only XLA can serve."""
        request = self.request()
        if no_kernels:
            reasons = dict.fromkeys(request.unsupported, no_kernels)
            request = dataclasses.replace(request, unsupported=reasons)
        return dispatch.select(chip, request)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightOperation(Operation):
    """An operation on a weight, or on activations for one, in this format and layout."""

    scheme: Format
    layout: Layout

    def sizes(self, *operands: Any) -> dict[str, int]:
        weights = [operand for operand in operands if isinstance(operand, Quantized)]
        return dict(zip(("out", "in"), weights[0].padded, strict=True)) if weights else {}

    @property
    def tolerance(self) -> float:
        """By how much a Pallas kernel's result may differ from XLA's, relative to its norm."""
        return _BFLOAT16_TOLERANCE

    def blocks(self) -> Blocks:
        return Blocks.of(self.scheme)

    def unsupported(self) -> dict[Kind, str | None]:
        native = "the native kernels only multiply and encode"
        return {"pallas": common.unsupported(self.scheme), "native": native}

    def request(self) -> Request:
        return dataclasses.replace(super().request(), layout=self.layout)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MatmulOp(WeightOperation):
    """`x @ W.T` in float32, or `x @ W` if transposed.

    The operand `groups` is None, except in `RaggedMatmulOp`, where `q` is a stack of experts.
    """

    transposed: bool = False
    int8: bool = False
    """Whether the activations are rounded to INT8."""
    precise: bool = False
    """Whether the products must keep float32's precision, which the Pallas kernels do not."""
    bfloat16: bool = False
    """Whether the weight was bfloat16. The native kernels may then round as a dense product."""

    takes_tokens = True
    anchor = 1

    @property
    def on_int8_grid(self) -> bool:
        """Whether this is W4A8: INT8 weights, and INT8 activations with a scale for each token."""
        return self.int8 and self.scheme.decoding.on_int8_grid

    def labels(self, x: Array, q: Quantized, groups: Groups) -> tuple[Any, Any]:
        summed, other = ("out", "in") if self.transposed else ("in", "out")
        return (f"token {summed}", labels_of(q), None), f"token {other}"

    def result(self, x: Array, q: Quantized, groups: Groups = None) -> ShapeDtypeStruct:
        rows, columns = q.padded
        return ShapeDtypeStruct((x.shape[0], columns if self.transposed else rows), jnp.float32)

    def unsupported(self) -> dict[Kind, str | None]:
        reasons = super().unsupported()
        native = native_trellis if self.scheme.decoding.two_sided else native_linear
        reasons["native"] = native.unsupported(self.scheme)
        if self.transposed:
            reasons["native"] = "it sums over the outputs"
        elif self.scheme.decoding.is_trellis:  # The product is its only Pallas kernel.
            reasons["pallas"] = None
        if self.precise and not self.on_int8_grid:
            reasons["pallas"] = "the kernels multiply in bfloat16, and more precision was asked for"
        return reasons

    def request(self) -> Request:
        # XLA may replace the transposed product, so that forward-only kernels have a gradient.
        return dataclasses.replace(super().request(), binding=not self.transposed)

    def by_xla(self, chip: Chip, x: Array, q: Quantized, groups: Groups = None) -> Array:
        return activations.within_range(lambda x: self._by_xla(chip, x, q), x)

    def _by_xla(self, chip: Chip, x: Array, q: Quantized) -> Array:
        rows, columns = q.padded
        tokens = x.shape[0] if isinstance(x.shape[0], int) else _TOKENS_IF_SYMBOLIC
        budget = chip.decode_budget(rows * columns, tokens)
        precision = lax.Precision.HIGHEST if self.precise else None
        in_bfloat16 = x.dtype == jnp.bfloat16 and chip.platform != "cpu" and not self.precise
        operand_type = jnp.bfloat16 if in_bfloat16 else jnp.float32
        if self.scheme.decoding.two_sided:
            multiply = xla.transposed_matmul if self.transposed else xla.matmul
            return self._two_sided(
                x, q, None, lambda x: multiply(x.astype(operand_type), q, budget, precision)
            )
        if self.transposed:
            y = xla.transposed_matmul(x.astype(operand_type), q, budget, precision)
            return xla.from_basis(y, q.scheme, columns)
        x = xla.to_basis(x, q.scheme, columns)
        if self.on_int8_grid:
            codes, token_scales = activations.int8_rows(x)
            if chip.has_int8_product:
                sums = xla.matmul(codes, q, budget)
            else:  # bfloat16 holds every INT8 number, so only the sums are rounded.
                sums = xla.matmul(codes.astype(jnp.bfloat16), common.without_row_scales(q), budget)
            return sums * (token_scales * q.scale_arrays[ROW_SCALES])
        gain = None
        if self.int8:
            x = activations.round_blocks(x, activations.inputs_sharing_a_scale(q.scheme))
            q, gain = activations.with_int8_codebook(q)
        if chip.platform == "cpu" and xla_cpu.suits(q, tokens):
            y = xla_cpu.matmul(x, q)
        else:
            y = xla.matmul(x.astype(operand_type), q, budget, precision)
        return y if gain is None else y * gain

    def by_pallas(self, kernels: Kernels, x: Array, q: Quantized, groups: Groups = None) -> Array:
        module, q = kernels.module, kernels.reordered(q)
        options = kernels.target, groups
        if self.scheme.decoding.is_trellis:
            by_levels = functools.partial(
                module.linear_levels, q=q, target=kernels.target, groups=groups
            )
            return activations.within_range(lambda x: self._two_sided(x, q, groups, by_levels), x)
        if self.transposed:
            return module.linear_transposed(x, q, *options)
        if not self.int8:
            return module.linear(x, q, *options)
        if self.on_int8_grid:
            sums, token_scales = module.linear_int8(x, q, *options)
            return sums * (token_scales * common.row_scales(q, groups, len(x)))
        # These kernels multiply in bfloat16 and rotate `x` themselves. So `x` is rounded to INT8 in
        # the format's basis, and then rotated back.
        columns, sharing = q.padded[1], activations.inputs_sharing_a_scale(q.scheme)
        rounded = activations.round_blocks(xla.to_basis(x, q.scheme, columns), sharing)
        q, gain = activations.with_int8_codebook(q)
        y = module.linear(xla.from_basis(rounded, q.scheme, columns), q, *options)
        return y if gain is None else y * per_token(groups, gain[..., None, None], len(x))

    def _two_sided(
        self, x: Array, q: Quantized, groups: Groups, product: two_sided.Product
    ) -> Array:
        """A two-sided format's scales and rotations, around the `product` with its levels."""
        if self.transposed:
            return two_sided.transposed_matmul(x, q, groups, product)
        return two_sided.matmul(x, q, groups, product, self.int8)

    def native_call(self, x: Array, q: Quantized, groups: Groups = None) -> Call:
        return self.native_call_for_all(x, [q], groups)

    def native_call_for_all(
        self, x: Array, parts: Sequence[Quantized], groups: Groups = None
    ) -> Call:
        if self.int8:
            rounding = Rounding.INT8_BY_TOKEN if self.on_int8_grid else Rounding.INT8_BY_GROUP
        elif self.bfloat16 and x.dtype == jnp.bfloat16 and not self.precise:
            rounding = Rounding.BFLOAT16
        else:
            rounding = Rounding.NONE
        return native_linear.call(
            x, list(map(native_linear.one_stack_axis, parts)), groups, rounding
        )

    def by_native(self, x: Array, q: Quantized, groups: Groups = None) -> Array:
        def by_levels(x: Array) -> Array:
            return native_trellis.linear_call(x, q, groups).run()[0]

        if self.scheme.decoding.two_sided:
            return activations.within_range(lambda x: self._two_sided(x, q, groups, by_levels), x)
        [y] = self.native_call(x, q, groups).run()
        return y


@dataclasses.dataclass(frozen=True, kw_only=True)
class SharedInputOp(WeightOperation):
    """One product for each of some weights of a format. The native library rotates `x` only once.

    For other backends and for derivatives, `primitive` takes it apart into its products.
    """

    product: MatmulOp

    takes_tokens = True
    anchor = 1

    def labels(self, x: Array, *weights: Quantized) -> tuple[Any, Any]:
        return ("token in", *map(labels_of, weights)), ["token out"] * len(weights)

    def sizes(self, x: Array, *weights: Quantized) -> dict[str, int]:
        return {"out": math.gcd(*(q.padded[0] for q in weights)), "in": weights[0].padded[1]}

    def result(self, x: Array, *weights: Quantized) -> list[ShapeDtypeStruct]:
        return [self.product.result(x, q) for q in weights]

    def unsupported(self) -> dict[Kind, str | None]:
        return self.product.unsupported()

    def by_xla(self, chip: Chip, x: Array, *weights: Quantized) -> list[Array]:
        return [self.product.by_xla(chip, x, q) for q in weights]

    def by_native(self, x: Array, *weights: Quantized) -> list[Array]:
        return self.product.native_call_for_all(x, weights).run()


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeOp(WeightOperation):
    """The matrix in its original basis. For `dtype` int8, W4's INT8 weights."""

    dtype: np.dtype

    @property
    def tolerance(self) -> float:
        rotates = self.scheme.rotation is not None and self.dtype != jnp.int8
        return _BFLOAT16_TOLERANCE if rotates else 1e-6

    def labels(self, q: Quantized) -> tuple[Any, Any]:
        return (labels_of(q),), "out in"

    def result(self, q: Quantized) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(q.padded, self.dtype)

    def by_xla(self, chip: Chip, q: Quantized) -> Array:
        decode = two_sided.decode if self.scheme.decoding.two_sided else xla.decode
        return decode(q, self.dtype, chip.decode_budget(q.size))

    def by_pallas(self, kernels: Kernels, q: Quantized) -> Array:
        if self.dtype == jnp.int8:
            return kernels.module.decode_int8(kernels.reordered(q), kernels.target)
        return kernels.module.decode(kernels.reordered(q), self.dtype, kernels.target)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RelayoutOp(WeightOperation):
    target: Layout

    @property
    def tolerance(self) -> float:
        return 0

    def labels(self, q: Quantized) -> tuple[Any, Any]:
        return (labels_of(q),), labels_of(q.replace(layout=self.target))

    def result(self, q: Quantized) -> Quantized:
        return jax.eval_shape(lambda q: reordered(q, self.target), q)

    def unsupported(self) -> dict[Kind, str | None]:
        return super().unsupported() | {"pallas": None}  # The kernels only move words.

    def by_xla(self, chip: Chip, q: Quantized) -> Quantized:
        return reordered(q, self.target)

    def by_pallas(self, kernels: Kernels, q: Quantized) -> Quantized:
        return kernels.reordered(q, self.target)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RotateOp(WeightOperation):
    """Activations in the format's basis, or for `dtype` int8 as codes and scales."""

    dtype: np.dtype

    takes_tokens = True

    @property
    def tolerance(self) -> float:
        # A sum in another order may move a value to the next INT8 step.
        return 1 / 127 if self.dtype == jnp.int8 else 1e-4

    def labels(self, x: Array) -> tuple[Any, Any]:
        return ("token -",), ("token -", "token -") if self.dtype == jnp.int8 else "token -"

    def result(self, x: Array) -> Any:
        values = ShapeDtypeStruct(x.shape, self.dtype)
        scales = ShapeDtypeStruct((x.shape[0], 1), jnp.float32)
        return (values, scales) if self.dtype == jnp.int8 else values

    def by_xla(self, chip: Chip, x: Array) -> Any:
        rotated = xla.to_basis(x, self.scheme, x.shape[1])
        if self.dtype == jnp.int8:
            return activations.int8_rows(rotated)
        return rotated.astype(self.dtype)

    def by_pallas(self, kernels: Kernels, x: Array) -> Any:
        rotation = common.rotation_of(self.scheme)
        if self.dtype == jnp.int8:
            return kernels.module.rotate_int8(x, rotation, kernels.target)
        return kernels.module.rotate(x, rotation, self.dtype, kernels.target)
