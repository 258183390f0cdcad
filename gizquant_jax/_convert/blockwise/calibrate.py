"""Quantizing a decoder block by block, with drift correction and error feedback (GPTQ)."""

import functools
from collections.abc import Mapping

import jax
import numpy as np
from jax import Array

from gizquant_jax import _trees
from gizquant_jax._convert import recode
from gizquant_jax._convert.blockwise import drift_correction
from gizquant_jax._convert.blockwise.disk_model import DiskModel, block_input_axes
from gizquant_jax._convert.blockwise.drift_correction import ModelState, advance
from gizquant_jax._convert.plan import Spec
from gizquant_jax._convert.resume import ResumeStore
from gizquant_jax._encoding.hessian import OuterProducts
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._transforms.linears import inputs_seen
from gizquant_jax.errors import GizquantError
from gizquant_jax.models import _decoder
from gizquant_jax.models._config import Config, Params, Sublayer


@jax.jit(static_argnums=0)
def head_hessian(config: Config, outer_params: Params, residual_stream: Array) -> Array:
    head = functools.partial(_decoder.head, config)
    [inputs] = inputs_seen(head, outer_params, residual_stream).values()
    return OuterProducts.of(inputs).mean()


def run(
    model: DiskModel, tokens: np.ndarray, specs: Mapping[str, Spec], store: ResumeStore
) -> None:
    """Put the blocks' packed matrices and the head into the store. What is there already stays."""
    config = model.config
    packed_specs = {name: spec for name, spec in specs.items() if _trees.is_packed(spec)}
    exact_stream = drifted_stream = model.embedded(tokens)
    for layer in model.progress.over(range(config.layers), "calibrating"):
        block = _BlockQuantizer(model, layer, packed_specs, store)
        for sublayer in config.family.sublayers:
            # The inputs of the matrices that write depend on how those that read were rounded.
            for parts in (sublayer.reads, sublayer.writes):
                block.quantize(sublayer, parts, exact_stream, drifted_stream)
            exact_stream = advance(config, sublayer.run, block.exact_params, exact_stream)
            drifted_stream = advance(config, sublayer.run, block.rounded_params, drifted_stream)
        del block  # Before the next one is read.

    head = model.roles.names[model.head_part]
    if head in packed_specs and head not in store:
        hessian = head_hessian(config, model.params(None), drifted_stream)
        entry = model.checkpoint.entries[head]
        store.put(head, recode.recode(head, entry, packed_specs[head], hessian=hessian))
    # A tied model may store its head a second time. Were the two to differ, that copy would rule.
    for copy in model.roles.copies_of_embeddings:
        if (
            head in store
            and copy in packed_specs
            and packed_specs[copy].scheme == packed_specs[head].scheme
        ):
            store.put(copy, store.get(head))


class _BlockQuantizer:
    """One block in memory, as the float model has it and as far as it is quantized."""

    def __init__(
        self, model: DiskModel, layer: int, specs: Mapping[str, Quantized], store: ResumeStore
    ) -> None:
        self.model = model
        self.specs = specs
        self.store = store
        self.names = model.roles.of_block(layer)
        self.exact_params = model.params(layer)
        self.rounded_params = dict(self.exact_params)

    def quantize(
        self, sublayer: Sublayer, parts: tuple[str, ...], exact_stream: Array, drifted_stream: Array
    ) -> None:
        """Round those of `parts` that are to be packed. They share their inputs."""
        parts = tuple(part for part in parts if self.names.get(part) in self.specs)
        for part in parts:
            self._check_input_axis(self.names[part])
        unfinished = [part for part in parts if self.names[part] not in self.store]
        if unfinished:
            exact = ModelState(self.exact_params, exact_stream)
            quantized = ModelState(self.rounded_params, drifted_stream)
            hessian, cross_moments = drift_correction.gather_statistics(
                self.model.config, sublayer, parts, exact, quantized
            )
            for part in unfinished:
                self._pack_into_store(part, hessian, cross_moments[part])
        for part in parts:
            self.rounded_params[part] = recode.to_float32(self.store.get(self.names[part]).value)

    def _check_input_axis(self, name: str) -> None:
        if self.specs[name].input_axes != block_input_axes(self.model.config):
            raise GizquantError(
                f"the model sums {name!r} over its other axis; leave --input-axis out"
            )

    def _pack_into_store(self, part: str, hessian: Array, cross_moment: Array) -> None:
        name = self.names[part]
        weight = self.exact_params[part]
        target = drift_correction.corrected_weight(self.model.config, weight, hessian, cross_moment)
        q = recode.pack(name, target, self.specs[name], hessian=hessian)
        self.store.put(name, recode.measure(weight, q))
