"""The readers of other programs' quantized layers.

To add one, write a module in `methods/` with the two functions of `Importer`, and list it in
`IMPORTERS`. Then take its `quant_method` out of what `unsupported.py` refuses.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Protocol

from gizquant_jax._io.checkpoint import Entry
from gizquant_jax._io.compressed_tensors import reader as compressed_tensors
from gizquant_jax._io.safetensors import comfy, unsupported
from gizquant_jax._io.safetensors.methods import (
    awq,
    bitsandbytes,
    exl3,
    fp8,
    gpt_oss,
    gptq,
    mlx,
    modelopt,
    scaled_fp8,
)
from gizquant_jax._io.safetensors.methods.settings import Settings

_GPT2_CONV1D = re.compile(r"(.*\.)?(c_attn|q_attn|c_proj|c_fc)\.weight")


class Importer(Protocol):
    """`config` is from `settings.gathered`, with the markers of the headers under `comfy.KEY`."""

    def detect(self, config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> bool:
        """Whether some layer is in this importer's form."""

    def from_tensors(
        self, config: Mapping[str, Any], tensors: Mapping[str, Entry]
    ) -> dict[str, Entry]:
        """The tensors, with all those of each such layer as one packed entry. It reads no weight.

        It raises `GizquantError` for a setting or a tensor that it does not understand.
        """


IMPORTERS: list[Importer] = [
    comfy,
    gptq,
    awq,
    compressed_tensors,
    fp8,
    gpt_oss,
    modelopt,
    bitsandbytes,
    mlx,
    scaled_fp8,
    exl3,
]
"""In the order in which they run. Each sees what those before it have made."""


def is_read_for_listing(name: str) -> bool:
    """Whether a tensor is a header in all but name: a weight's format or shape depends on it."""
    part = name.rpartition(".")[2]
    is_named_so = part in (comfy.MARKER, "g_idx", "weight_g_idx", "weight_shape")
    return is_named_so or bitsandbytes.STATE in name


def run(config: Mapping[str, Any], tensors: dict[str, Entry]) -> dict[str, Entry]:
    """The entries of another program's file. What is quantized is either packed or refused."""
    settings = Settings.of(config)
    unsupported.refuse_method(settings)
    for importer in IMPORTERS:
        if importer.detect(config, tensors):
            tensors = importer.from_tensors(config, tensors)
    unsupported.refuse_leftovers(settings, tensors)
    if settings.method and config.get("model_type") == "gpt2":
        return {name: _as_conv1d(name, entry) for name, entry in tensors.items()}
    return tensors


def _as_conv1d(name: str, entry: Entry) -> Entry:
    """GPT-2's own layers are `[inputs, outputs]`, but quantizers swap them for linear ones."""
    if not (entry.packed and _GPT2_CONV1D.fullmatch(name)):
        return entry
    return dataclasses.replace(entry, spec=entry.packed_spec.mT, read=lambda: entry.read().mT)
