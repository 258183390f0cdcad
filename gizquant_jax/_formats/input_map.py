"""A permutation or a scale along the inputs, around any general format.

GPTQ's activation order stores a layer's inputs sorted by group, and some AWQ checkpoints scale
each input. Both are applied to the activations, so the kernels see only the plain weight within.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.decoding import Decoding, ScaleSpec
from gizquant_jax._formats.quantized import GroupedWeight, Quantized, weight_class
from gizquant_jax.errors import GizquantError

OPTIONS = ("permuted", "prescaled")
"""The options that any format's name may take, and that wrap it in `InputMapped`."""


@weight_class
class MappedWeight(GroupedWeight):
    """A weight whose stored columns are its inputs in another order, or before their scales."""

    serialized_name = "gizquant_jax.MappedWeight"

    input_order: Array | None = None
    """int32 `[..., columns]`: the input that each stored column belongs to."""
    input_scales: Array | None = None
    """float32 `[..., columns]`: a multiplier for each input, in the layer's own order."""

    def check(self) -> None:
        if self.input_order is not None and self.input_order.shape[-1] > self.padded[1]:
            raise GizquantError(
                f"this {self.format} weight stores its inputs in activation order, so a part of "
                "them cannot run by itself; within `shard_map`, split its outputs instead"
            )
        super().check()


@dataclasses.dataclass(frozen=True)
class InputMapped(Format):
    """The format `stored`, with `input_order` if `permuted` and `input_scales` if `prescaled`."""

    stored: Format
    permuted: bool = False
    prescaled: bool = False

    weight_type = MappedWeight
    encodes = False

    def __post_init__(self) -> None:
        if not self.stored.leaf_specs(0, 0).keys() <= set(GroupedWeight.leaf_names()):
            raise GizquantError(f"{self.name} takes no permutation or scale along its inputs")

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def bits(self) -> int:  # type: ignore[override]
        return self.stored.bits

    @functools.cached_property
    def decoding(self) -> Decoding:
        return dataclasses.replace(super().decoding, maps_inputs=True)

    @property
    def group_size(self) -> int:
        return self.stored.group_size

    @property
    def superblock_size(self) -> int:
        return self.stored.superblock_size

    @property
    def input_multiple(self) -> int:
        return self.stored.input_multiple

    @property
    def scale_specs(self) -> dict[str, ScaleSpec]:
        return self.stored.scale_specs

    def check_view(self, view: View) -> None:
        self.stored.check_view(view)

    def leaf_specs(self, rows: int, columns: int) -> dict[str, ShapeDtypeStruct]:
        specs = self.stored.leaf_specs(rows, columns)
        if self.permuted:
            specs["input_order"] = ShapeDtypeStruct((columns,), jnp.int32)
        if self.prescaled:
            specs["input_scales"] = ShapeDtypeStruct((columns,), jnp.float32)
        return specs

    def is_finite(self, q: Quantized) -> Array:
        return super().is_finite(q) & self.stored.is_finite(without_input_map(q))

    def check_encodes(self) -> NoReturn:
        raise GizquantError(
            f"the order or scales of a {self.name} weight's inputs come only from a checkpoint; "
            "to encode, leave out the options `permuted` and `prescaled`"
        )

    def decode_block(self, words: Array, factors: Sequence[Array], codebook: Any) -> NoReturn:
        raise TypeError("only the stored weight has blocks; see `without_input_map`")


def _as_format(q: Quantized, scheme: Format, **input_leaves: Any) -> Quantized:
    leaves = {name: leaf for name, leaf in q.leaves.items() if name in GroupedWeight.leaf_names()}
    return scheme.from_leaves(leaves | input_leaves, q.view, q.dtype, q.layout)


def without_input_map(q: Quantized) -> Quantized:
    """The weight as it is stored."""
    return _as_format(q, q.scheme.stored) if isinstance(q.scheme, InputMapped) else q


def with_input_map(
    q: Quantized, order: ArrayLike | None = None, scales: ArrayLike | None = None
) -> Quantized:
    """The weight whose input `order[j]` is column `j` of `q`, times the `scales` of that input.

    Both are `[inputs]` or `[*stack, inputs]`.
    """
    if order is None and scales is None:
        return q
    inputs, columns = q.view.inputs, q.padded[1]

    def padded(values: np.ndarray, padding: np.ndarray) -> Array:
        leaf = np.empty((*q.stack, columns), padding.dtype)
        leaf[..., :inputs], leaf[..., inputs:] = values, padding
        return jax.device_put(leaf)

    leaves = {}
    if order is not None:
        if not (np.sort(order, axis=-1) == np.arange(inputs)).all():
            raise GizquantError(f"the order of its inputs is no permutation of {inputs}")
        leaves["input_order"] = padded(np.asarray(order), np.arange(inputs, columns, dtype="int32"))
    if scales is not None:
        leaves["input_scales"] = padded(np.asarray(scales), np.ones(columns - inputs, "float32"))
    return _as_format(q, InputMapped(q.scheme, order is not None, scales is not None), **leaves)
