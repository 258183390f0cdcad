"""compressed-tensors' layers, as llm-compressor writes them for vLLM."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gizquant_jax._core.numbers import FLOAT_DTYPES, ceil_div
from gizquant_jax._io.checkpoint import Entry, checked_shape
from gizquant_jax._io.safetensors.methods import layers, streams, weights
from gizquant_jax._io.safetensors.methods.layers import E4M3, E8M0, FLOAT8, WORDS, Layer, Shape
from gizquant_jax._io.safetensors.methods.patterns import Patterns
from gizquant_jax._io.safetensors.methods.settings import (
    Settings,
    disagreement,
    first_that_fits,
    unsupported,
)
from gizquant_jax._io.safetensors.methods.streams import Codes
from gizquant_jax._io.safetensors.methods.weights import Grid, Read
from gizquant_jax.errors import GizquantError

_INTEGER_WIDTHS = range(2, 9)
_ZERO_POINT = "weight_zero_point"


def detect(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> bool:
    return Settings.of(config).method == "compressed-tensors"


def from_tensors(config: Mapping[str, Any], tensors: Mapping[str, Entry]) -> dict[str, Entry]:
    settings = Settings.of(config)
    settings.refuse_extensions(understood=["sparsity_config"])
    if (sparsity := settings.section("sparsity_config").get("format", "dense")) != "dense":
        raise unsupported(f"a sparsity_config of the format {sparsity!r}")
    groups = weight_groups(settings)
    by_target = {target: group for group in groups for target in group.get("targets")}
    patterns = Patterns(sorted(key for key in by_target if key.startswith("re:")), prefix="re:")

    def groups_for(name: str) -> list[Settings]:
        if name in by_target:
            return [by_target[name]]
        return [by_target[target] for target in patterns.matching(name)] or groups

    def read(layer: Layer) -> Entry:
        if not groups:
            raise disagreement("it is quantized, but none of the config_groups has weights")
        if "weight_packed" not in layer and layer.has("weight", FLOAT_DTYPES):
            status = settings.describe("quantization_status")
            raise unsupported(
                f"a float weight beside its weight_scale ({status})",
                "save the model with save_compressed=True",
            )
        return first_that_fits(groups_for(layer.name), functools.partial(_read_layer, layer))

    return layers.imported(
        "compressed-tensors",
        tensors,
        lambda layer: "weight_packed" in layer or "weight_scale" in layer,
        read,
    )


def weight_groups(settings: Settings) -> list[Settings]:
    """The settings of each group's weights, with its targets and its format.

    Those that name a class, such as "Linear", come first.
    """
    config_groups = settings.section("config_groups")
    top_format = settings.choice("format", (*_READERS, *_UNDECIDED_FORMATS), "dense")
    groups = []
    for group in map(config_groups.section, config_groups.values):
        if group.get("weights"):
            targets = group.get("targets", [])
            if not isinstance(targets, list):
                raise unsupported(group.describe("targets"))
            shared = {"targets": list(map(str, targets)), "format": group.get("format", top_format)}
            groups.append(group.section("weights").updated(shared))
    return sorted(groups, key=lambda group: not any(map(str.isidentifier, group.get("targets"))))


def _read_layer(layer: Layer, group: Settings) -> Entry:
    layer.claimed.clear()  # Another group's settings may have been tried.
    group.choice("dynamic", (False,), False)
    if group.get("sub_block_structure") or group.get("scale_block_structure"):
        raise unsupported("a sub_block_structure")
    format = group.choice("format", (*_READERS, *_UNDECIDED_FORMATS))
    return _READERS[format if format in _READERS else _format_of(layer)](layer, group)


def _format_of(layer: Layer) -> str:
    """For the groups that have no format of their own."""
    if "weight_packed" not in layer:
        return "naive-quantized"
    if layer.has("weight_packed", WORDS):
        return "pack-quantized"
    return "nvfp4-pack-quantized" if "weight_global_scale" in layer else "mxfp4-pack-quantized"


def _grid(group: Settings, shape: Shape) -> tuple[Grid, str]:
    """The blocks that share a scale, and the settings that say so."""
    implied = "tensor" if group.get("group_size") is None else "group"
    strategies = ("tensor", "channel", "group", "tensor_group", "block")
    match group.choice("strategy", strategies, implied):
        case "tensor":
            return Grid.whole(shape), group.describe("strategy")
        case "channel":
            return Grid(shape), group.describe("strategy")
        case "block":
            outputs, inputs = group.block("block_structure")
            return Grid(shape, inputs, outputs), group.describe("block_structure")
    return Grid(shape, group.group_size()), group.describe("group_size")


def _require_type(group: Settings, type_name: str, bits: int | None = None) -> None:
    if group.get("type", "int") != type_name or (bits and group.get("num_bits", 8) != bits):
        held = f"{bits}-bit {type_name}s" if bits else f"{type_name}s"
        said = group.describe("type", "num_bits")
        raise disagreement(f"it holds {held}, but the config says {said}")


def _checked_for_zero_points(layer: Layer, scales: Entry, reason: str) -> Entry:
    """Older files keep the zero points of symmetric weights. Reading the scales checks them."""
    if _ZERO_POINT not in layer:
        return scales
    zero_points = layer.claim(_ZERO_POINT, ("int8", *FLOAT8, *FLOAT_DTYPES))

    def checked(values: np.ndarray) -> np.ndarray:
        if zero_points.read().astype(np.float32).any():
            raise unsupported(f"a {_ZERO_POINT} other than 0 {reason}")
        return values

    return weights.transformed(scales, checked)


def _made_unsigned(values: np.ndarray, bits: int, part: str) -> np.ndarray:
    """uint8 codes for signed numbers."""
    half = 1 << (bits - 1)
    if bits < 8 and not -half <= values.min() <= values.max() < half:
        raise disagreement(f"its {part} has values beyond num_bits={bits}")
    return values.view(np.uint8) + np.uint8(half)


def _word_count(count: int, bits: int, straddle: bool) -> int:
    return ceil_div(count * bits, 32) if straddle else ceil_div(count, 32 // bits)


def _down_columns(words: np.ndarray, bits: int, count: int, straddle: bool) -> Codes:
    """Older releases let no code straddle two words, and left each word's spare bits empty."""
    if straddle:
        return Codes.down_columns(words, bits, count)
    word, field = np.divmod(np.arange(count, dtype=np.uint32), 32 // bits)
    return Codes(words.view(np.uint32), 32 * word + bits * field)


def _zero_points(layer: Layer, grid: Grid, bits: int, straddle: bool, why: str) -> Read:
    if not layer.has(_ZERO_POINT, WORDS):
        signed = grid.claim(layer, _ZERO_POINT, ("int8",), why)
        return lambda: _made_unsigned(signed.read(), bits, _ZERO_POINT)
    *stack, outputs, groups = grid.scales_shape
    shape = (*stack, _word_count(outputs, bits, straddle), groups)
    words = layer.claim(_ZERO_POINT, WORDS, shape, why=why)
    return lambda: streams.unpack(_down_columns(words.read(), bits, outputs, straddle), bits)


def _integers(
    layer: Layer,
    group: Settings,
    shape: Shape,
    bits: int,
    codes: Callable[[], Codes],
    straddle: bool = True,
) -> Entry:
    grid, why = _grid(group, shape)
    scales = grid.claim(layer, "weight_scale", FLOAT_DTYPES, why)
    zero_points = None
    if not group.choice("symmetric", (True, False), True):
        zero_points = _zero_points(layer, grid, bits, straddle, why)
    elif layer.has(_ZERO_POINT, WORDS):
        raise disagreement(f"it has a {_ZERO_POINT}, but the config says symmetric=true")
    else:
        scales = _checked_for_zero_points(layer, scales, "with symmetric=true")
    weight_of = functools.partial(
        weights.integers, grid, bits, scales=scales, zero_points=zero_points
    )
    return weights.with_group_index(grid, _group_index(layer, group, shape), codes, weight_of)


def _group_index(layer: Layer, group: Settings, shape: Shape) -> Entry | None:
    actorder = group.get("actorder")
    if "weight_g_idx" not in layer:
        if actorder is True or actorder in ("group", "dynamic"):
            raise disagreement(f"it has no weight_g_idx, but the config says actorder={actorder!r}")
        return None
    group_index = layer.claim("weight_g_idx", ("int32", "int64"), shape[-1:])
    is_unset = (group_index.read() == -1).all()  # As it starts out, before any calibration.
    return None if is_unset else group_index


def _read_packed_integers(layer: Layer, group: Settings) -> Entry:
    _require_type(group, "int")
    bits = group.choice("num_bits", _INTEGER_WIDTHS, 8)
    packed = layer.claim_matrix("weight_packed", WORDS, stacked=True)
    *rows, words = packed.spec.shape
    stated = layer.claim("weight_shape", ("int64", "int32"), (packed.spec.ndim,))
    shape = checked_shape(stated.read().tolist(), "its weight")
    if list(shape[:-1]) != rows:
        raise disagreement(f"its weight_shape, {list(shape)}, is not that of its weight_packed")
    inputs = shape[-1]
    straddle = words == _word_count(inputs, bits, straddle=True)
    if words != _word_count(inputs, bits, straddle):
        raise disagreement(f"its rows have {words} words for {inputs} inputs, but num_bits={bits}")

    def codes() -> Codes:
        return _down_columns(packed.read().swapaxes(-1, -2), bits, inputs, straddle)

    return _integers(layer, group, shape, bits, codes, straddle)


def _read_bytes(layer: Layer, group: Settings) -> Entry:
    weight = layer.claim_matrix("weight", ("int8", *FLOAT8), stacked=True)
    shape = weight.spec.shape
    if layer.has("weight", FLOAT8):
        _require_type(group, "float", 8)
        grid, why = _grid(group, shape)
        scales = grid.claim(layer, "weight_scale", (*FLOAT_DTYPES, *E8M0), why)
        return weights.fp8(grid, weight, _checked_for_zero_points(layer, scales, "for floats"))
    _require_type(group, "int")
    bits = group.choice("num_bits", _INTEGER_WIDTHS, 8)

    def codes() -> Codes:
        return Codes.along_rows(_made_unsigned(weight.read(), bits, "weight"), 8)

    return _integers(layer, group, shape, bits, codes)


def _read_fp4(layer: Layer, group: Settings, is_nvfp4: bool) -> Entry:
    _require_type(group, "float", 4)
    packed = layer.claim_matrix("weight_packed", ("uint8",), stacked=True)
    shape, codes = weights.nibble_pairs(packed)
    grid, why = _grid(group, shape)
    scales = grid.claim(layer, "weight_scale", (E4M3,) if is_nvfp4 else E8M0, why)
    scales = _checked_for_zero_points(layer, scales, "for floats")
    if not is_nvfp4:
        return weights.mxfp4(grid, codes, scales)
    divisor = Grid.whole(shape).claim(layer, "weight_global_scale", FLOAT_DTYPES)
    return weights.nvfp4(grid, codes, scales, lambda: _reciprocal(divisor.read()))


def _reciprocal(divisor: np.ndarray) -> np.ndarray:
    if not divisor.all():
        raise GizquantError("its weight_global_scale is 0; mend the checkpoint")
    return 1 / divisor.astype(np.float32)


_READERS: dict[str, Callable[[Layer, Settings], Entry]] = {
    "pack-quantized": _read_packed_integers,
    "naive-quantized": _read_bytes,
    "int-quantized": _read_bytes,
    "float-quantized": _read_bytes,
    "mxfp8-quantized": _read_bytes,
    "nvfp4-pack-quantized": functools.partial(_read_fp4, is_nvfp4=True),
    "mxfp4-pack-quantized": functools.partial(_read_fp4, is_nvfp4=False),
}
_UNDECIDED_FORMATS = ("mixed-precision", "dense", "fakequant")
"""These leave each layer's format to its tensors."""
