"""Random layers as the hub's quantizers lay them out, packed in NumPy a bit at a time.

Each function gives a layer's tensors, the settings that announce it, and the weight that it means.
"""

import json
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from gizquant_jax._io.safetensors import container
from tests.support import trellis_oracle

OUTPUTS, INPUTS = SHAPE = (32, 256)
E4M3, E5M2, E8M0, BF16 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float8_e8m0fnu, jnp.bfloat16
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


class Layer(NamedTuple):
    tensors: dict
    settings: dict | None
    weight: np.ndarray

    def saying(self, **settings):
        """The same with other settings. None removes one."""
        merged = (self.settings or {}) | settings
        return self._replace(settings={k: v for k, v in merged.items() if v is not None})

    def having(self, **tensors):
        """The same with other tensors. None removes one."""
        merged = self.tensors | tensors
        return self._replace(tensors={k: v for k, v in merged.items() if v is not None})

    def named(self, name):
        return {name + ("" if k[0] == "_" else ".") + k: v for k, v in self.tensors.items()}


def write_tensors(path, tensors, **metadata):
    header, data = {"__metadata__": metadata}, b""
    for name, array in tensors.items():
        offsets = [len(data), len(data) + array.nbytes]
        dtype = container._NAMES[array.dtype]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write(folder, tensors, settings, **config):
    folder.mkdir(exist_ok=True)
    write_tensors(folder / "model.safetensors", tensors)
    config |= {"quantization_config": settings} if settings else {}
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def stream(codes, bits, dtype="i4"):
    """Each row's codes as one string of bits, lowest first, in whole words."""
    digits = (codes[..., None] >> np.arange(bits)) & 1
    digits = digits.reshape(*codes.shape[:-1], -1)
    padding = -digits.shape[-1] % (8 * np.dtype(dtype).itemsize)
    digits = np.pad(digits, [(0, 0)] * (digits.ndim - 1) + [(0, padding)])
    return np.ascontiguousarray(np.packbits(digits, axis=-1, bitorder="little")).view(dtype)


def as_bytes(values):
    return np.frombuffer(json.dumps(values).encode(), np.uint8)


def _codes(bits, shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 1 << bits, shape)


def _scales(shape, block, dtype):
    """A scale for each block of (outputs, inputs), and the float32 that each weight gets."""
    grid = (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
    values = np.random.default_rng(1).uniform(0.003, 0.03, grid)
    if dtype in ("u1", E8M0):
        exponents = (120 + _codes(2, grid)).astype("u1")
        return exponents.view(dtype), _spread(2.0 ** (exponents - 127.0), shape, block)
    stored = (values * (1000 if dtype == E4M3 else 1)).astype(dtype)
    return stored, _spread(stored.astype("f4"), shape, block)


def _spread(values, shape, block):
    rows, columns = np.arange(shape[-2]) // block[0], np.arange(shape[-1]) // block[1]
    return values[..., rows, :][..., columns]


def _float8(shape, dtype=E4M3):
    """Every finite value, subnormals included."""
    values = _codes(8, shape).astype("u1").view(dtype).astype("f4")
    return np.where(np.isfinite(values), values, 0).astype(dtype)


def _shuffled(count):
    return np.random.default_rng(2).permutation(count)


def gptq(bits=4, group_size=64, v2=False, act_order=False, shape=SHAPE):
    block = (1, shape[1] if group_size == -1 else group_size)
    scales, _ = _scales(shape, block, "f2")
    codes, zeros = _codes(bits, shape), _codes(bits, scales.shape, 1)
    zeros[:3] = 0  # The hard case for version 1.
    g_idx = (_shuffled(shape[1]) if act_order else np.arange(shape[1])) // block[1]
    qzeros = stream(zeros.T, bits, "u4")
    if not v2 and bits == 3:
        qzeros = stream((zeros.T - 1) % 8, bits, "u4")
    elif not v2:
        qzeros = qzeros - np.uint32({2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits])
    tensors = {"qweight": stream(codes, bits).T, "qzeros": qzeros.view("i4"), "scales": scales.T}
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": False}
    settings |= {"checkpoint_format": "gptq_v2"} if v2 else {}
    weight = scales.astype("f4")[:, g_idx] * (codes - zeros[:, g_idx])
    return Layer(tensors | {"g_idx": g_idx.astype("i4")}, settings, weight)


def awq(group_size=64, shape=SHAPE, symmetric=False):
    block = (1, shape[1] if group_size == -1 else group_size)
    scales, factors = _scales(shape, block, "f2")
    codes, zeros = _codes(4, shape), _codes(4, scales.shape, 1)
    zeros = np.full_like(zeros, 8) if symmetric else zeros
    order = np.arange(shape[0]).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(-1)
    tensors = {"qweight": stream(codes[order].T, 4), "qzeros": stream(zeros[order].T, 4)}
    settings = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM"}
    weight = factors * (codes - _spread(zeros, shape, block))
    return Layer(tensors | {"scales": scales.T}, settings | {"zero_point": not symmetric}, weight)


def auto_round(layer, packing_format):
    shared = {key: layer.settings[key] for key in ("bits", "group_size")}
    settings = shared | {"quant_method": "auto-round", "packing_format": packing_format}
    return layer.having(g_idx=None)._replace(settings=settings)


def _compressed_tensors(format, shape, strategy, **weights):
    """The settings, and the block of a strategy: a group size, two sizes, or a name."""
    if isinstance(strategy, int):
        block, weights = (1, strategy), {"strategy": "group", "group_size": strategy} | weights
    elif isinstance(strategy, tuple):
        block, weights = strategy, {"strategy": "block", "block_structure": strategy} | weights
    else:
        block = (shape[-2] if strategy == "tensor" else 1, shape[-1])
        weights["strategy"] = strategy
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}, block


def with_weight_settings(layer, **changes):
    group = layer.settings["config_groups"]["group_0"]
    return layer.saying(config_groups={"group_0": group | {"weights": group["weights"] | changes}})


def ct_packed(bits=4, strategy=64, symmetric=True, act_order=False, straddle=True, shape=SHAPE):
    settings, block = _compressed_tensors(
        "pack-quantized", shape, strategy, num_bits=bits, type="int", symmetric=symmetric
    )

    def pack(codes):
        if straddle:
            return stream(codes, bits)
        codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % (32 // bits))])
        return stream(codes.reshape(len(codes), -1, 32 // bits), bits)[..., 0]

    scales, factors = _scales(shape, block, "f2")
    codes, zeros = _codes(bits, shape), np.full(scales.shape, 1 << (bits - 1))
    tensors = {"weight_packed": pack(codes), "weight_shape": np.array(shape)}
    if not symmetric:
        zeros = _codes(bits, scales.shape, 1)
        tensors["weight_zero_point"] = pack(zeros.mT).mT
    zeros = _spread(zeros, shape, block)
    if act_order:
        order = _shuffled(shape[1])
        tensors["weight_g_idx"] = (order // block[1]).astype("i4")
        factors, zeros = factors[:, order], zeros[:, order]
    return Layer(tensors | {"weight_scale": scales}, settings, factors * (codes - zeros))


def ct_int8(strategy="channel", symmetric=True, bits=8, shape=SHAPE):
    settings, block = _compressed_tensors(
        "int-quantized", shape, strategy, num_bits=bits, type="int", symmetric=symmetric
    )
    scales, factors = _scales(shape, block, "f2")
    levels = _codes(bits, shape) - (1 << (bits - 1))
    tensors = {"weight": levels.astype("i1"), "weight_scale": scales}
    if not symmetric:
        zeros = _codes(bits, scales.shape, 1) - (1 << (bits - 1))
        tensors["weight_zero_point"] = zeros.astype("i1")
        levels = levels - _spread(zeros, shape, block)
    return Layer(tensors, settings, factors * levels)


def ct_fp8(strategy="channel", scale_dtype="f4", shape=SHAPE):
    format = "mxfp8-quantized" if scale_dtype == "u1" else "float-quantized"
    settings, block = _compressed_tensors(format, shape, strategy, num_bits=8, type="float")
    (scales, factors), weight = _scales(shape, block, scale_dtype), _float8(shape)
    tensors = {"weight": weight, "weight_scale": scales[0] if strategy == "tensor" else scales}
    return Layer(tensors, settings, factors * weight.astype("f4"))


def _fp4(shape, group_size, scale_dtype):
    codes, (scales, factors) = _codes(4, shape), _scales(shape, (1, group_size), scale_dtype)
    return codes, scales, E2M1[codes] * factors


def ct_nvfp4(shape=SHAPE):
    settings, _ = _compressed_tensors("nvfp4-pack-quantized", shape, 16, num_bits=4, type="float")
    codes, scales, weight = _fp4(shape, 16, E4M3)
    tensors = {"weight_packed": stream(codes, 4, "u1"), "weight_scale": scales}
    return Layer(tensors | {"weight_global_scale": np.float32([700])}, settings, weight / 700)


def fp8(block=(128, 128), scale_dtype="f4", name="weight_scale_inv", dtype=E4M3, shape=SHAPE):
    scales, factors = _scales(shape, block or shape[-2:], scale_dtype)
    weight = _float8(shape, dtype)
    tensors = {"weight": weight, name: scales if block else scales.reshape(shape[:-2])}
    settings = {"quant_method": "fp8", "weight_block_size": block}
    return Layer(tensors, settings, factors * weight.astype("f4"))


def fp4_expert(scale_dtype=E8M0):
    codes, scales, weight = _fp4(SHAPE, 32, scale_dtype)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "expert_dtype": "fp4"}
    return Layer({"weight": stream(codes, 4, "i1"), "scale": scales}, settings, weight)


def gpt_oss(joiner="_", shape=(2, 32, 32)):
    codes, scales, weight = _fp4(shape, 32, "u1")
    blocks = stream(codes, 4, "u1").reshape(*scales.shape, 16)
    tensors = {f"{joiner}blocks": blocks, f"{joiner}scales": scales}
    return Layer(tensors, {"quant_method": "mxfp4"} if joiner else None, weight)


def modelopt_nvfp4(pre_quant_scale=False, shape=SHAPE):
    codes, scales, weight = _fp4(shape, 16, E4M3)
    tensors = {"weight": stream(codes, 4, "u1"), "weight_scale": scales}
    tensors["weight_scale_2"] = np.array(0.003, "f4")
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
    if pre_quant_scale:
        tensors["pre_quant_scale"] = np.linspace(0.5, 2, shape[1]).astype(BF16)
        weight = weight * tensors["pre_quant_scale"].astype("f4")
        settings["quant_algo"] = "NVFP4_AWQ"
    return Layer(tensors, settings, weight * np.float32(0.003))


def bnb(kind="nf4", block_size=64, nested=False, storage="u1", shape=SHAPE):
    count = shape[0] * shape[1]
    rng, blocks = np.random.default_rng(0), -(-count // block_size)
    codes, table = _codes(4, (count + count % 2,)), rng.uniform(-1, 1, 16).astype("f4")
    absmax = rng.uniform(0.05, 0.2, blocks).astype("f4")
    state = {"quant_type": kind, "blocksize": block_size, "dtype": "float16", "shape": shape}
    tensors = {"weight.absmax": absmax, "weight.quant_map": table}
    tensors["weight"] = (codes[0::2] << 4 | codes[1::2]).astype("u1").view(storage)[:, None]
    if nested:
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.11}
        tensors["weight.absmax"] = inner = _codes(8, (blocks,)).astype("u1")
        tensors["weight.nested_quant_map"] = levels = np.linspace(-1, 1, 256, dtype="f4")
        tensors["weight.nested_absmax"] = outer = absmax[::256] / 4
        absmax = levels[inner] * np.repeat(outer, 256)[:blocks] + np.float32(0.11)
    tensors[f"weight.quant_state.bitsandbytes__{kind}"] = as_bytes(state)
    weight = table[codes[:count]] * np.repeat(absmax, block_size)[:count]
    return Layer(tensors, None, weight.reshape(shape))


def bnb_int8(shape=SHAPE):
    levels, (largest, factors) = _codes(8, shape) - 128, _scales(shape, (1, shape[1]), "f4")
    return Layer(
        {"weight": levels.astype("i1"), "SCB": largest[:, 0]}, None, levels * factors / 127
    )


def mlx(bits=4, group_size=64, shape=SHAPE):
    codes, (scales, factors) = _codes(bits, shape), _scales(shape, (1, group_size), BF16)
    biases = (scales.astype("f4")[..., ::-1] * 2 ** (bits - 1)).astype(BF16)
    tensors = {"weight": stream(codes, bits, "u4"), "scales": -scales, "biases": biases}
    weight = _spread(biases.astype("f4"), shape, (1, group_size)) - factors * codes
    return Layer(tensors, {"bits": bits, "group_size": group_size}, weight)


def mlx_floats(mode):
    bits, group_size = {"mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}[mode]
    if mode == "mxfp8":
        layer = fp8((1, 32), "u1", "scales")
        words, scales = layer.tensors["weight"].view("u4"), layer.tensors["scales"]
        weight = layer.weight
    else:
        codes, scales, weight = _fp4(SHAPE, group_size, E4M3 if mode == "nvfp4" else "u1")
        words = stream(codes, 4, "u4")
    settings = {"bits": bits, "group_size": group_size, "mode": mode}
    return Layer({"weight": words, "scales": scales.view("u1")}, settings, weight)


def _tiled(scales):
    rows, columns = -(-len(scales) // 128) * 128, -(-scales.shape[1] // 4) * 4
    n, j = np.indices(scales.shape)
    flat = np.zeros(rows * columns, scales.dtype)
    tile = columns // 4 * (n // 128) + j // 4
    flat[512 * tile + 16 * (n % 32) + 4 * (n % 128 // 32) + j % 4] = scales
    return flat.reshape(rows, columns)


def comfy(layer, **marker):
    return layer.having(comfy_quant=as_bytes(marker))._replace(settings=None)


def comfy_nvfp4(shape=SHAPE, **marker):
    layer = modelopt_nvfp4(shape=shape)
    pairs, scales = layer.tensors["weight"], layer.tensors["weight_scale"]
    layer = layer.having(weight=pairs << 4 | pairs >> 4, weight_scale=_tiled(scales))
    return comfy(layer, format="nvfp4", **marker)


def comfy_mxfp8(scale_dtype, shape=SHAPE):
    layer = fp8((1, 32), scale_dtype, "weight_scale", shape=shape)
    return comfy(layer.having(weight_scale=_tiled(layer.tensors["weight_scale"])), format="mxfp8")


def stored_as_bytes(layer):
    return layer.having(weight=layer.tensors["weight"].view("u1"))


def exl3(bits=4, codebook="mul1", signs_only=False, shape=(128, 256)):
    outputs, inputs = shape
    rings = _codes(32, (inputs // 16, outputs // 16, 8 * bits)).astype("u4")
    tensors, scales = {"trellis": rings.view("i2")}, {}
    for name, count in (("su", inputs), ("sv", outputs)):
        is_negative = _codes(1, (count,))
        magnitudes = 1 if signs_only else np.linspace(0.1, 1, count)
        scales[name] = (magnitudes * (1 - 2 * is_negative)).astype("f2")
        tensors |= (
            {name: stream(is_negative, 1, "i2")} if signs_only else {f"{name}h": scales[name]}
        )
    if codebook != "3inst":
        tensors[codebook] = np.array(trellis_oracle.EXL3[codebook][0], "u4").view("i4")
    levels = trellis_oracle.exl3_levels(rings.swapaxes(0, 1), bits, codebook)
    weight = trellis_oracle.matrix_of(levels, scales["sv"], scales["su"], 128)
    return Layer(tensors, {"quant_method": "exl3", "bits": 4.0}, weight)
