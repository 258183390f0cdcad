"""The tensors of a quantized layer, which an importer has to claim one by one."""

import collections
import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from gizquant_jax._io.checkpoint import Entry
from gizquant_jax._io.safetensors.methods.settings import disagreement, unsupported
from gizquant_jax.errors import GizquantError, error_context

Shape = tuple[int, ...]

E4M3 = "float8_e4m3fn"
FLOAT8 = (E4M3, "float8_e5m2")
E8M0 = ("uint8", "float8_e8m0fnu")
WORDS = ("int32", "uint32")

_ACTIVATION_PARAMETER = re.compile(
    r"(input|output|activation|q|k|v|kv|prob)(_global)?_(scale|zero_point)|scale_input|[kv]_bias"
)


def is_for_activations(name: str) -> bool:
    """Whether a tensor says how to quantize activations or the KV cache. No weight needs it."""
    return bool(_ACTIVATION_PARAMETER.fullmatch(name.rpartition(".")[2]))


def split_at_last_dot(name: str) -> tuple[str, str]:
    """The layer that a tensor belongs to, and the part that it plays there."""
    layer, _, part = name.rpartition(".")
    return layer, part


def _described(spec: Any) -> str:
    return f"{spec.dtype.name}{list(spec.shape)}"


@dataclasses.dataclass
class Layer:
    name: str
    parts: dict[str, Entry]
    claimed: set[str] = dataclasses.field(default_factory=set)

    def __contains__(self, part: str) -> bool:
        return part in self.parts

    def has(self, part: str, dtypes: Collection[str]) -> bool:
        """Whether a part is there, in one of some dtypes."""
        entry = self.parts.get(part)
        return entry is not None and not entry.packed and entry.spec.dtype.name in dtypes

    def claim(self, part: str, dtypes: Collection[str], *shapes: Shape, why: str = "") -> Entry:
        """A part, once it is seen to fit. `why` names the settings that call for these shapes."""
        if part not in self.parts:
            raise GizquantError(f"it has no {part}; download all of the checkpoint again")
        spec = self.parts[part].spec
        if not self.has(part, dtypes):
            raise disagreement(f"its {part} is {_described(spec)}, not {' or '.join(dtypes)}")
        if shapes and spec.shape not in shapes:
            reason = f"{why} would need" if why else "its other tensors need"
            raise disagreement(f"its {part} is {_described(spec)}, but {reason} {list(shapes[0])}")
        self.claimed.add(part)
        return self.parts[part]

    def claim_matrix(self, part: str, dtypes: Collection[str], stacked: bool = False) -> Entry:
        """A part whose shape gives the layer's. If `stacked`, axes for experts may lead."""
        entry = self.claim(part, dtypes)
        spec = entry.spec
        if spec.ndim < 2 or (spec.ndim > 2 and not stacked) or not spec.size:
            raise unsupported(f"a {part} of {_described(spec)}, which is no matrix,")
        return entry


def _read_layer(method: str, layer: Layer, read: Callable[[Layer], Entry]) -> Entry:
    subject = f"layer {layer.name!r}, already quantized with {method}"
    with error_context(subject):
        entry = read(layer)
        for part in sorted(layer.parts.keys() - layer.claimed):
            if not (part.endswith("bias") or is_for_activations(part)):
                raise unsupported(f"its {part}, which may change the layer,")

    def read_weight() -> Any:
        with error_context(subject):
            return entry.read()

    return dataclasses.replace(entry, read=read_weight)


def imported(
    method: str,
    tensors: Mapping[str, Entry],
    is_quantized: Callable[[Layer], bool],
    read: Callable[[Layer], Entry],
    split: Callable[[str], tuple[str, str]] = split_at_last_dot,
) -> dict[str, Entry]:
    """The tensors, with those that `read` claims of each quantized layer as `<layer>.weight`."""
    parts_of: dict[str, dict[str, Entry]] = collections.defaultdict(dict)
    for name, entry in tensors.items():
        layer_name, part = split(name)
        if parts_of[layer_name].setdefault(part, entry) is not entry:
            raise GizquantError(f"layer {layer_name!r} has its {part} twice; remove {name!r}")
    layers = {name: Layer(name, parts) for name, parts in parts_of.items()}
    weights = {
        name: _read_layer(method, each, read) for name, each in layers.items() if is_quantized(each)
    }
    entries = {}
    for name, entry in tensors.items():
        layer_name, part = split(name)
        if part in layers[layer_name].claimed:
            entries[f"{layer_name}.weight" if layer_name else "weight"] = weights[layer_name]
        else:
            entries[name] = entry
    return entries
