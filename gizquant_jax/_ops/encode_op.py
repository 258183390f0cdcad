"""What `encode` does to one matrix on one device. `definitions` has the other operations."""

import dataclasses
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax._backends.dispatch import Chip, Kind
from gizquant_jax._backends.native import encode as native_encode
from gizquant_jax._backends.native import trellis as native_trellis
from gizquant_jax._core.matrix_view import View
from gizquant_jax._encoding import (
    block_feedback,
    error_feedback,
    native_feedback,
    nearest,
    output_feedback,
    trellis,
)
from gizquant_jax._encoding.nearest import Leaves
from gizquant_jax._formats.quantized import TILE_LAYOUT, Layout, Quantized
from gizquant_jax._formats.rotated_codebook import Codebook
from gizquant_jax._formats.trellis import Trellis
from gizquant_jax._ops.definitions import WeightOperation, labels_of, reordered


class Guides(NamedTuple):
    """What decides the codes besides the weight. None of these is sharded."""

    codebook: Array | None = None
    key_data: Array | None = None
    hessian: Array | None = None
    """The hessian of the inputs, or just its diagonal, or its diagonal blocks."""
    output_hessian: Array | None = None
    tensor_scale: Array | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncodeOp(WeightOperation):
    """Codes and scales for `[outputs, inputs]`, or for `[inputs, outputs]` if inputs come first."""

    inputs_first: bool
    stochastic: bool = False

    def unsupported(self) -> dict[Kind, str | None]:
        if self.scheme.decoding.is_trellis:
            native = None
        elif self.stochastic:
            native = "it does not round stochastically"
        else:
            native = native_encode.unsupported(self.scheme)
        return {"pallas": "no Pallas kernel encodes", "native": native}

    def _view(self, w: Array) -> View:
        return View(w.shape[-2:], (0 if self.inputs_first else 1,))

    def _weight(self, leaves: dict[str, Any], w: Array, layout: Layout) -> Quantized:
        # The caller attaches the codebook: as a result of a sharded call, JAX would no longer know
        # that it is replicated.
        if self.scheme.codebook_spec is not None:
            leaves = leaves | {"codebook": None}
        padded = View(self.scheme.padded(self._view(w)), (1,))
        weight = self.scheme.from_leaves(leaves, padded, jnp.float32, layout)
        return reordered(weight, self.layout)

    def sizes(self, w: Array, *_: Any) -> dict[str, int]:
        # These sizes are unpadded. Shards must be whole blocks, or each would get its own padding.
        return {"out": self._view(w).outputs, "in": self._view(w).inputs}

    def labels(self, w: Array, guides: Guides) -> tuple[Any, Any]:
        # An axis cannot be sharded if error feedback runs along it, or if one scale spans it.
        specs = self.scheme.scale_specs.values()
        has_row_scales = not all(spec.values_per_superblock for spec in specs)
        has_column_scales = self.scheme.decoding.two_sided
        inputs = "-" if guides.hessian is not None or has_row_scales else "in"
        outputs = "-" if guides.output_hessian is not None or has_column_scales else "out"
        weight_labels = f"{inputs} {outputs}" if self.inputs_first else f"{outputs} {inputs}"
        unsplit = jax.tree.map(lambda array: "- " * array.ndim, guides)
        return (weight_labels, unsplit), labels_of(self.result(w))

    def result(self, w: Array, *_: Any) -> Quantized:
        specs = self.scheme.leaf_specs(*self.scheme.padded(self._view(w)))
        return jax.eval_shape(lambda leaves: self._weight(leaves, w, TILE_LAYOUT), specs)

    def by_xla(self, chip: Chip, w: Array, guides: Guides) -> Quantized:
        if self.scheme.decoding.is_trellis:
            leaves = self._by_search(chip, w, guides, trellis.search_by_xla(chip.encode_budget))
        else:
            leaves = self._by_rounding(chip, w, guides)
        return self._weight(leaves, w, "cpu")

    def _by_search(self, chip: Chip, w: Array, guides: Guides, search: trellis.Search) -> Leaves:
        settings = cast("Trellis", self.scheme), self._view(w), chip.encode_budget
        return trellis.encode(w, guides.hessian, guides.output_hessian, *settings, search)

    def _by_rounding(self, chip: Chip, w: Array, guides: Guides) -> Leaves:
        scheme, budget = self.scheme, chip.encode_budget
        codebook, key_data, hessian, output_hessian, tensor_scale = guides
        key = None if key_data is None else jax.random.wrap_key_data(key_data, impl="threefry2x32")
        importance = None
        if hessian is not None and hessian.ndim == 1:
            if scheme.rotation is None:
                importance, hessian = hessian, None
            else:  # In the format's basis the inputs correlate, which error feedback can use.
                hessian = jnp.diag(hessian)
        feedback: block_feedback.Feedback | error_feedback.Feedback | None = None
        if hessian is not None and hessian.ndim == 3:
            feedback = block_feedback.prepare(hessian, scheme, self._view(w).inputs)
        elif hessian is not None:
            feedback = error_feedback.prepare(hessian, scheme)

        def encode(w: Array, view: View) -> Leaves:
            plain = nearest.encode(w, codebook, key, importance, scheme, view, budget, tensor_scale)
            if feedback is None:
                return plain
            if isinstance(feedback, block_feedback.Feedback):
                return block_feedback.improve(plain, w, feedback, scheme, view, budget)
            return error_feedback.improve(plain, w, feedback, scheme, view, budget)

        if output_hessian is None:
            return encode(w, self._view(w))
        return output_feedback.round_rows(w, output_hessian, scheme, self._view(w), encode)

    def by_native(self, w: Array, guides: Guides) -> Quantized:
        is_trellis, hessian = self.scheme.decoding.is_trellis, guides.hessian
        has_blocks = hessian is not None and hessian.ndim == 4 and guides.output_hessian is None
        if is_trellis or (hessian is not None and not has_blocks):
            encode = self._by_native_search if is_trellis else self._by_native_feedback
            return self._weight(lax.map(lambda one: encode(*one), (w, guides)), w, "cpu")
        assert guides.codebook is not None
        scheme, view, feedback = cast("Codebook", self.scheme), self._view(w), None
        if hessian is not None:
            feedback = block_feedback.prepare_for_native(hessian, scheme, view.inputs)
        codes, scales = native_encode.call(w, guides.codebook, scheme, view, feedback).run()
        return self._weight({"codes": codes, "scales": scales}, w, "cpu")

    def _by_native_search(self, w: Array, guides: Guides) -> Leaves:
        return self._by_search(Chip("cpu"), w, guides, native_trellis.search)

    def _by_native_feedback(self, w: Array, guides: Guides) -> Leaves:
        codebook, _, hessian, output_hessian, _ = guides
        assert codebook is not None and hessian is not None
        if hessian.ndim == 3:
            return self._by_rounding(Chip("cpu"), w, guides)
        scheme = cast("Codebook", self.scheme)
        feedback = native_feedback.prepare(
            jnp.diag(hessian) if hessian.ndim == 1 else hessian, scheme
        )

        def encode(w: Array, view: View) -> Leaves:
            leaves = native_feedback.encode(w, codebook, feedback, scheme, view)
            return leaves | {"codebook": codebook}

        if output_hessian is None:
            return encode(w, self._view(w))
        return output_feedback.round_rows(w, output_hessian, scheme, self._view(w), encode)
