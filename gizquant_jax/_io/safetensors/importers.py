"""The readers of other programs' quantized layers.

To add one, write a module with the two functions of `Importer`, and list it in `IMPORTERS`. Then
take its `quant_method` out of what `unsupported.py` refuses.
"""

from collections.abc import Mapping
from typing import Any, Protocol

from gizquant_jax._io.checkpoint import Entry
from gizquant_jax._io.safetensors import comfy


class Importer(Protocol):
    """`config` is the model's config.json, with the markers of the headers under `comfy.KEY`."""

    def detect(self, config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> bool:
        """Whether some layer is in this importer's form."""

    def from_tensors(
        self, config: Mapping[str, Any], tensors: Mapping[str, Entry]
    ) -> dict[str, Entry]:
        """The tensors, with all those of each such layer as one packed entry. It reads no weight.

        It raises `GizquantError` for a setting or a tensor that it does not understand.
        """


IMPORTERS: list[Importer] = [comfy]
"""In the order in which they run. Each sees what those before it have made."""


def run(config: Mapping[str, Any], tensors: dict[str, Entry]) -> dict[str, Entry]:
    for importer in IMPORTERS:
        if importer.detect(config, tensors):
            tensors = importer.from_tensors(config, tensors)
    return tensors
