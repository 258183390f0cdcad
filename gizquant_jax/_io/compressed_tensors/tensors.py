"""One packed weight as compressed-tensors holds it: its settings and its tensors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gizquant_jax._core import byte_packing
from gizquant_jax._core.narrow_floats import E4M3
from gizquant_jax._formats.base import TENSOR_SCALE, Format
from gizquant_jax._formats.decoding import SCALES
from gizquant_jax._formats.ggml import GGUF_FORMATS
from gizquant_jax._formats.levels import FloatLevels, IntegerLevels
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.scalar import known_factors
from gizquant_jax._formats.scaled import MXFP4, MXFP8, NVFP4
from gizquant_jax._formats.unpacked import to_rows
from gizquant_jax.errors import GizquantError

INTEGERS = "pack-quantized"
FP8 = "float-quantized"


class Settings(NamedTuple):
    """What a config says of a group of layers."""

    format: str
    type: str
    num_bits: int
    group_size: int | None
    symmetric: bool = True

    def config_group(self, targets: list[str]) -> dict[str, Any]:
        weights = {**self._asdict(), "strategy": "group" if self.group_size else "channel"}
        del weights["format"]
        if self == _FIXED_SETTINGS[NVFP4]:
            weights |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
        elif self in _FIXED_SETTINGS.values():
            weights["scale_dtype"] = "torch.uint8"
        return {
            "targets": targets,
            "format": self.format,
            "weights": weights | {"dynamic": False},
            "input_activations": None,
            "output_activations": None,
        }


_FIXED_SETTINGS: dict[Format, Settings] = {
    NVFP4: Settings("nvfp4-pack-quantized", "float", 4, 16),
    MXFP4: Settings("mxfp4-pack-quantized", "float", 4, 32),
    MXFP8: Settings("mxfp8-quantized", "float", 8, 32),
}


def settings_of(scheme: Format) -> Settings | None:
    """None for a format whose values compressed-tensors cannot hold."""
    if scheme in _FIXED_SETTINGS:
        return _FIXED_SETTINGS[scheme]
    decoding, specs = scheme.decoding, scheme.scale_specs
    factors = decoding.factors
    if not factors or factors.scales != "scales" or factors.offsets or decoding.rotation:
        return None
    group_size = scheme.group_size if specs["scales"].values_per_superblock else None
    if decoding.levels == FloatLevels("float8_e4m3fn") and factors == SCALES:
        return Settings(FP8, "float", 8, group_size)
    if not isinstance(decoding.levels, IntegerLevels) or scheme in GGUF_FORMATS.values():
        return None
    if factors.zero_points and jnp.issubdtype(specs["zero_points"].dtype, jnp.floating):
        return None
    settings = Settings(INTEGERS, "int", scheme.bits, group_size, not factors.zero_points)
    return settings if scheme.bits in (4, 8) else None


def _lowest_level(scheme: Format) -> int:
    return -(1 << (scheme.bits - 1)) if scheme.decoding.levels == IntegerLevels("signed") else 0


def _words(codes: Array, bits: int) -> Array:
    """Each row's codes as one stream of bits in int32 words."""
    codes = jnp.pad(codes, ((0, 0), (0, -codes.shape[1] % (32 // bits))))
    data = byte_packing.pack(codes, bits)
    return lax.bitcast_convert_type(data.reshape(len(data), -1, 4), jnp.int32)


@jax.jit
def _arrays(weight: Quantized) -> dict[str, Array]:
    scheme, settings = weight.scheme, settings_of(weight.scheme)
    assert settings is not None
    codes, scale_arrays = to_rows(weight)
    groups = weight.view.inputs // (settings.group_size or weight.view.inputs)
    arrays = {"weight_scale": scale_arrays["scales"][:, :groups]}
    if settings.format == INTEGERS:
        # Codes and zero points count from the lowest level, and are not in two's complement.
        flip = np.uint8(-_lowest_level(scheme))
        arrays["weight_packed"] = _words(codes ^ flip, scheme.bits)
        if not settings.symmetric:
            zero_points = scale_arrays["zero_points"].view(jnp.uint8) ^ flip
            if known_factors(scheme).packed_zero_points:
                zero_points = byte_packing.unpack(zero_points, 4)
            arrays["weight_zero_point"] = _words(zero_points[:, :groups].T, scheme.bits).T
    elif scheme.bits == 4:
        arrays["weight_packed"] = byte_packing.pack(codes, 4)
    else:
        arrays["weight"] = lax.bitcast_convert_type(codes, E4M3)
    if scheme == NVFP4:
        arrays["weight_global_scale"] = 1 / scale_arrays[TENSOR_SCALE][0]
    return arrays


def check_zero_points(name: str, weight: Quantized) -> None:
    """Memory gives each zero point a byte, and the file only as many bits as a code."""
    scheme, factors = weight.scheme, weight.scheme.decoding.factors
    if factors and factors.zero_points and not factors.packed_zero_points:
        zero_points, lowest = np.asarray(weight.leaves["zero_points"]), _lowest_level(scheme)
        highest = lowest + (1 << scheme.bits) - 1
        if not lowest <= zero_points.min() <= zero_points.max() <= highest:
            raise GizquantError(
                f"compressed-tensors cannot hold {name!r}: it has a zero point outside {lowest} to "
                f"{highest}; encode it again, in a format such as int4"
            )


def tensors_of(weight: Quantized, abstract: bool = False) -> dict[str, Any]:
    """A layer's tensors by the last part of their names, or only their shapes and dtypes."""
    tensors = jax.eval_shape(_arrays, weight) if abstract else jax.device_get(_arrays(weight))
    if isinstance(weight.scheme.decoding.levels, IntegerLevels):
        tensors["weight_shape"] = np.array(weight.shape, np.int64)
    return tensors
