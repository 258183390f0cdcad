"""What each operation does to one padded matrix on one device, by XLA or by a kernel.

`primitive` adds stack axes, derivatives, `vmap` and sharding. For that, an operation labels every
axis of its arrays: "out" and "in" follow the weight's, "token" the activations'; "-" stays whole.
"""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from gizquant_jax import tiles
from gizquant_jax._backends import dispatch, xla
from gizquant_jax._backends.dispatch import Chip, Choice, Kind, Plan, Request
from gizquant_jax._backends.native import encode as native_encode
from gizquant_jax._backends.native import linear as native_linear
from gizquant_jax._backends.native.library import Call
from gizquant_jax._backends.native.linear import Rounding
from gizquant_jax._core.matrix_view import View
from gizquant_jax._encoding import error_feedback, nearest
from gizquant_jax._formats import activations
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.quantized import TILE_LAYOUT, Layout, Quantized
from gizquant_jax._formats.rotated_codebook import Codebook
from gizquant_jax._formats.w4 import Int8Grid
from gizquant_jax.pallas import common

_MOST_STREAMED_TOKENS = 3


def labels_of(q: Quantized) -> Quantized:
    """The weight with each leaf replaced by the labels of its axes, less the stack axes."""
    sides = {
        name: "in out" if s.values_per_superblock else "- out"
        for name, s in q.scheme.scale_specs.items()
    }
    book = {} if q.codebook is None else {"codebook": "-"}
    return q.replace(codes="out in -" if q.layout == TILE_LAYOUT else "in out", **sides, **book)


def as_matrix(q: Quantized) -> Quantized:
    """The same leaves as `[..., rows, columns]`, padding included."""
    return q.with_view(View(q.padded, (1,)))


def reordered(q: Quantized, layout: Layout, kernels: Any = tiles, *options: Any) -> Quantized:
    """The weight in another layout, by XLA or by a backend's kernels."""
    if (q.layout == TILE_LAYOUT) == (layout == TILE_LAYOUT):
        return q.replace(layout=layout)
    permute = kernels.to_tiles if layout == TILE_LAYOUT else kernels.from_tiles
    return q.replace(codes=permute(q.codes, *options), layout=layout)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operation(abc.ABC):
    scheme: Format
    layout: Layout
    """The weight's."""
    implementation: Choice = None

    @abc.abstractmethod
    def labels(self, *operands: Any) -> tuple[Any, Any]:
        """Trees like the operands and like the result, with labels for leaves."""

    @abc.abstractmethod
    def result(self, *operands: Any) -> Any:
        """The result's shapes and dtypes."""

    @abc.abstractmethod
    def by_xla(self, chip: Chip, *operands: Any) -> Any: ...

    def sizes(self, *operands: Any) -> dict[str, int]:
        """The rows and columns that a split would cut."""
        weights = [operand for operand in operands if isinstance(operand, Quantized)]
        return dict(zip(("out", "in"), weights[0].padded, strict=True)) if weights else {}

    def by_kernel(self, plan: Plan, *operands: Any) -> Any:
        raise NotImplementedError

    def by_native(self, *operands: Any) -> Any:
        """Unlike the others, this takes and gives arrays with exactly one stack axis."""
        raise NotImplementedError

    def obstacles(self) -> dict[Kind, str | None]:
        """For each kind of kernels, why it cannot do this."""
        native = "the native kernels only multiply and encode"
        return {"pallas": common.unsupported(self.scheme), "native": native}

    def plan(self, chip: Chip, obstacle: str | None = None) -> Plan:
        """`obstacle` is any reason of the caller's why no kernel can serve."""
        obstacles = {kind: obstacle or reason for kind, reason in self.obstacles().items()}
        return dispatch.plan(chip, Request(self.layout, self.implementation, obstacles))


def _for_kernels(q: Quantized, plan: Plan) -> Quantized:
    return reordered(q, plan.backend, plan.kernels, plan.interpreted)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Product(Operation):
    """`x @ W.T` in float32, or `x @ W` if transposed."""

    transposed: bool = False
    int8: bool = False
    precise: bool = False
    """Whether the products must keep float32's precision, which the Pallas kernels do not."""
    bfloat16: bool = False
    """Whether the weight was bfloat16, so that a dense product would round as much."""

    @property
    def on_int8_grid(self) -> bool:
        """Whether this is W4A8: INT8 weights, and INT8 activations with a scale for each token."""
        return self.int8 and isinstance(self.scheme, Int8Grid)

    def labels(self, x: Array, q: Quantized) -> tuple[Any, Any]:
        summed, other = ("out", "in") if self.transposed else ("in", "out")
        return (f"token {summed}", labels_of(q)), f"token {other}"

    def result(self, x: Array, q: Quantized) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((x.shape[0], q.padded[self.transposed]), jnp.float32)

    def obstacles(self) -> dict[Kind, str | None]:
        obstacles = super().obstacles()
        obstacles["native"] = native_linear.unsupported(self.scheme)
        if self.precise and not self.on_int8_grid:
            obstacles["pallas"] = (
                "the kernels multiply in bfloat16, and more precision was asked for"
            )
        return obstacles

    def plan(self, chip: Chip, obstacle: str | None = None) -> Plan:
        if self.transposed:  # Even if kernels were asked for, or they would have no gradient.
            return Plan("xla", chip.layout, False, "it sums over the outputs")
        return super().plan(chip, obstacle)

    def by_xla(self, chip: Chip, x: Array, q: Quantized) -> Array:
        (rows, columns), tokens = q.padded, x.shape[0]
        tokens = tokens if isinstance(tokens, int) else 64  # A symbolic count, under export.
        budget = chip.decode_budget(rows * columns, tokens)
        precision = lax.Precision.HIGHEST if self.precise else None
        narrow = x.dtype == jnp.bfloat16 and chip.platform != "cpu" and not self.precise
        x_type = jnp.bfloat16 if narrow else jnp.float32
        if self.transposed:
            y = xla.transposed_matmul(x.astype(x_type), q, budget, precision)
            return xla.from_basis(y, q.scheme, columns)
        x = xla.to_basis(x, q.scheme, columns)
        if self.on_int8_grid:
            codes, scale = activations.int8_rows(x)
            return xla.matmul(codes, q, budget) * (scale * q.scale_arrays["scale"])
        gain = None
        if self.int8:
            x = activations.round_blocks(x)
            q, gain = activations.with_int8_codebook(q)
        if chip.platform == "cpu" and tokens <= _MOST_STREAMED_TOKENS and xla.can_stream(q):
            y = lax.map(lambda token: xla.matvec(token, q), x)
        else:
            y = xla.matmul(x.astype(x_type), q, budget, precision)
        return y if gain is None else y * gain

    def by_kernel(self, plan: Plan, x: Array, q: Quantized) -> Array:
        q = _for_kernels(q, plan)
        if not self.int8:
            return plan.kernels.linear(x, q, plan.interpreted)
        if self.on_int8_grid:
            sums, scale = plan.kernels.linear_int8(x, q, plan.interpreted)
            return sums * (scale * q.scale_arrays["scale"])
        # These chips multiply other formats in bfloat16, and their kernels do their own rotating.
        columns = q.padded[1]
        rounded = activations.round_blocks(xla.to_basis(x, q.scheme, columns))
        q, gain = activations.with_int8_codebook(q)
        y = plan.kernels.linear(xla.from_basis(rounded, q.scheme, columns), q, plan.interpreted)
        return y if gain is None else y * gain

    def native_call(self, x: Array, q: Quantized) -> Call:
        gains = None
        if self.int8:
            rounding = Rounding.INT8_BY_TOKEN if self.on_int8_grid else Rounding.INT8_BY_BLOCK
            q, gains = activations.with_int8_codebook(q)
        elif self.bfloat16 and x.dtype == jnp.bfloat16 and not self.precise:
            rounding = Rounding.BFLOAT16
        else:
            rounding = Rounding.NONE
        return native_linear.call(x, q, rounding, gains)

    def by_native(self, x: Array, q: Quantized) -> Array:
        [y] = self.native_call(x, q).run()
        return y


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decode(Operation):
    """The matrix in its original basis, or for `dtype` int8 its grid."""

    dtype: np.dtype

    def labels(self, q: Quantized) -> tuple[Any, Any]:
        return (labels_of(q),), "out in"

    def result(self, q: Quantized) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(q.padded, self.dtype)

    def by_xla(self, chip: Chip, q: Quantized) -> Array:
        return xla.decode(q, self.dtype, chip.decode_budget(q.size))

    def by_kernel(self, plan: Plan, q: Quantized) -> Array:
        if self.dtype == jnp.int8:
            return plan.kernels.decode_int8(_for_kernels(q, plan), plan.interpreted)
        return plan.kernels.decode(_for_kernels(q, plan), self.dtype, plan.interpreted)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Relayout(Operation):
    target: Layout

    def labels(self, q: Quantized) -> tuple[Any, Any]:
        return (labels_of(q),), labels_of(q.replace(layout=self.target))

    def result(self, q: Quantized) -> Quantized:
        return jax.eval_shape(lambda q: reordered(q, self.target), q)

    def obstacles(self) -> dict[Kind, str | None]:
        return super().obstacles() | {"pallas": None}  # Moving words suits any format.

    def by_xla(self, chip: Chip, q: Quantized) -> Quantized:
        return reordered(q, self.target)

    def by_kernel(self, plan: Plan, q: Quantized) -> Quantized:
        return reordered(q, self.target, plan.kernels, plan.interpreted)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rotate(Operation):
    """Activations in the format's basis, or for `dtype` int8 as codes and scales."""

    dtype: np.dtype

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

    def by_kernel(self, plan: Plan, x: Array) -> Any:
        rotation = common.rotation_of(self.scheme)
        if self.dtype == jnp.int8:
            return plan.kernels.rotate_int8(x, rotation, plan.interpreted)
        return plan.kernels.rotate(x, rotation, self.dtype, plan.interpreted)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encode(Operation):
    """Codes and sides for `[outputs, inputs]`, or for `[inputs, outputs]` if inputs come first."""

    inputs_first: bool
    plain: bool
    """Whether each weight takes its nearest code, with no hessian, importance or key."""

    def obstacles(self) -> dict[Kind, str | None]:
        native = native_encode.unsupported(self.scheme) if self.plain else "it rounds to nearest"
        return {"pallas": "no Pallas kernel encodes", "native": native}

    def _view(self, w: Array) -> View:
        return View(w.shape[-2:], (0 if self.inputs_first else 1,))

    def _weight(self, leaves: dict[str, Any], w: Array, layout: Layout) -> Quantized:
        # Coming out of a sharded call, the codebook would no longer count as replicated.
        without_codebook = {
            name: None if name == "codebook" else leaf for name, leaf in leaves.items()
        }
        padded = View(self.scheme.padded(self._view(w)), (1,))
        return self.scheme.from_leaves(without_codebook, padded, jnp.float32, layout)

    def sizes(self, w: Array, *_: Any) -> dict[str, int]:
        # Before padding, or else each shard would be padded by itself.
        return {"out": self._view(w).outputs, "in": self._view(w).inputs}

    def labels(self, w: Array, book: Any, key: Any, hessian: Any) -> tuple[Any, Any]:
        # Error feedback has to see all of a row, and so has a side that serves all of it.
        apart = hessian is None and all(
            side.values_per_superblock for side in self.scheme.scale_specs.values()
        )
        inputs = "in" if apart else "-"
        weight_labels = f"{inputs} out" if self.inputs_first else f"out {inputs}"
        rest = (
            *jax.tree.map(lambda _: "-", (book, key)),
            None if hessian is None else "- " * hessian.ndim,
        )
        return (weight_labels, *rest), labels_of(self.result(w))

    def result(self, w: Array, *_: Any) -> Quantized:
        stored = self.scheme.abstract(View(self.scheme.padded(self._view(w)), (1,)), jnp.float32)
        return jax.eval_shape(
            lambda q: reordered(self._weight(q.leaves, w, TILE_LAYOUT), self.layout), stored
        )

    def by_xla(self, chip: Chip, w: Array, book: Any, key: Any, hessian: Any) -> Quantized:
        key = None if key is None else jax.random.wrap_key_data(key, impl="threefry2x32")
        settings = (self.scheme, self._view(w), chip.encode_budget)
        diagonal = hessian is not None and hessian.ndim == 1
        if diagonal and self.scheme.rotation is not None:  # In its basis, the inputs correlate.
            hessian, diagonal = jnp.diag(hessian), False
        leaves = nearest.encode(w, book, key, hessian if diagonal else None, *settings)
        if hessian is not None and not diagonal:
            leaves = error_feedback.improve(leaves, w, hessian, *settings)
        return reordered(self._weight(leaves, w, "cpu"), self.layout)

    def by_native(self, w: Array, books: Array, *_: None) -> Quantized:
        assert isinstance(self.scheme, Codebook)
        codes, scales = native_encode.call(w, books, self.scheme, self._view(w)).run()
        leaves = {"codes": codes, "scales": scales, "codebook": None}
        return reordered(self._weight(leaves, w, "cpu"), self.layout)
