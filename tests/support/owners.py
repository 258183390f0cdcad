"""A tiny Llama, quantized by each method's owner.

    python -m tests.support.owners MODEL OUTPUT METHOD...

Each method's folder gets `expected.npz`, with the weights as its owner decodes them and the logits
of `TOKENS`. This is a process of its own because these packages patch transformers and others.
"""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

TOKENS = torch.arange(3, 300, 19)[None]


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def linears(model):
    modules = model.named_modules()
    return {name: module for name, module in modules if name.endswith("_proj")}


def save(folder, tensors, **config):
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))


def expect(folder, model, weights):
    arrays = {f"{name}.weight": weight.float().numpy() for name, weight in weights.items()}
    logits = model(TOKENS).logits.float().numpy()
    np.savez(folder / "expected.npz", tokens=TOKENS.numpy(), logits=logits, **arrays)


def gptq(folder):
    """Version 1, with every width, act-order, and a short last group in down_proj."""
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.quantization.gptq import GPTQ
    from gptqmodel.utils import model as conversions

    model, weights = load(folder), {}
    dynamic = {
        "+:.*q_proj": {"bits": 8, "group_size": -1},
        "+:.*k_proj": {"bits": 3, "group_size": 32},
        "+:.*v_proj": {"bits": 2, "group_size": 32, "sym": True},
    }
    config = QuantizeConfig(bits=4, group_size=128, desc_act=True, sym=False, dynamic=dynamic)
    tensors = dict(model.state_dict())
    for name, linear in linears(model).items():
        keys = ("bits", "group_size", "sym", "desc_act")
        options = {key: config.dynamic_get(name, key, getattr(config, key)) for key in keys}
        layer_config = QuantizeConfig(**options)
        outputs, inputs = linear.weight.shape
        linear.weight[:2] = linear.weight[:2].abs()  # These rows get zero points of 0.
        solver = GPTQ(linear, layer_config)
        solver.quantizer.configure(perchannel=True)
        x = torch.randn(1, 512, inputs) * torch.rand(inputs)
        solver.add_batch(x, linear(x))
        linear.weight.data, scales, zeros, g_idx, *_ = solver.quantize()
        packed = TorchLinear(**options, in_features=inputs, out_features=outputs)
        packed.pack_original(linear, scales, zeros, g_idx)
        conversions.convert_gptq_v2_to_v1_format_module(packed, layer_config)
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{k}": v.clone() for k, v in packed.state_dict().items()}
        conversions.convert_gptq_v1_to_v2_format_module(packed, options["bits"], torch.int32)
        packed.post_init()
        packed.scales = packed.scales.float()
        weights[name] = packed.dequantize_weight().T
        model.set_submodule(name, packed.eval())
    save(folder, tensors, quantization_config=config.to_dict())
    expect(folder, model, weights)


def awq(folder):
    sys.modules["awq.utils.calib_data"] = mock.Mock()  # It imports `datasets`, to download text.
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, weights = load(folder), {}
    tensors = dict(model.state_dict())
    rounding = SimpleNamespace(group_size=64, zero_point=True, w_bit=4)
    for name, linear in linears(model).items():
        rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(rounding, linear.weight.data)
        linear.weight.data = rounded
        packed = WQLinear_GEMM.from_linear(linear, 4, 64, False, scales.T, zeros.T)
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{k}": v for k, v in packed.state_dict().items()}
        # Its own layer runs this decoder too, but rounds the activations to float16.
        decoded = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 64)
        linear.weight.data = weights[name] = decoded.T
    save(folder, tensors, quantization_config=AwqConfig(q_group_size=64).to_transformers_dict())
    expect(folder, model, weights)


def compressed_tensors(folder):
    """Mixed precision, with edge blocks in down_proj."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    by_layer = {
        "q_proj": {"num_bits": 4, "strategy": "group", "group_size": 64},
        "k_proj": {"num_bits": 3, "strategy": "group", "group_size": 32, "symmetric": False},
        "v_proj": {"num_bits": 8, "strategy": "channel", "symmetric": False},
        "o_proj": {"type": "float", "strategy": "tensor"},
        "gate_proj": {"type": "float", "group_size": 32, "scale_dtype": torch.uint8},
        "down_proj": {"type": "float", "strategy": "block", "block_structure": [128, 128]},
    }
    groups = {k: {"targets": [f"re:.*{k}"], "weights": weights} for k, weights in by_layer.items()}
    model = load(folder)
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    layers = {k: v for k, v in linears(model).items() if hasattr(v, "weight_scale")}
    for linear in layers.values():
        args, inputs = linear.quantization_scheme.weights, linear.in_features
        if args.strategy == "tensor":
            low, high = linear.weight.aminmax()
        else:
            block = args.block_structure or (1, args.group_size or inputs)
            pool = torch.nn.MaxPool2d(tuple(block), ceil_mode=True)
            low, high = -pool(-linear.weight[None])[0], pool(linear.weight[None])[0]
        scale, zero_point = calculate_qparams(low, high, args)
        linear.weight_scale.copy_(scale)
        if not args.symmetric:
            linear.weight_zero_point.copy_(zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save(folder, model.state_dict())
    compressor.update_config(folder)
    model = load(folder)
    model.hf_quantizer.compressor.decompress_model(model)
    model.model.float()  # MXFP8 comes as bfloat16, which holds it exactly.
    expect(folder, model, {name: model.get_submodule(name).weight for name in layers})


def fp8(folder):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=(32, 64))
    tensors, names = load_file(folder / "model.safetensors"), linears(load(folder))
    encoder = Fp8Quantize(SimpleNamespace(quantization_config=config))
    tensors |= encoder.convert({f"{name}.weight": tensors[f"{name}.weight"] for name in names})
    save(folder, tensors, quantization_config=config.to_dict())
    model = load(folder)  # On a CPU it decodes them.
    expect(folder, model, {name: linear.weight for name, linear in linears(model).items()})


def bitsandbytes(folder):
    """NF4 with double quantization, in storage that is typed as floats."""
    from bitsandbytes.functional import dequantize_4bit

    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_quant_storage="float32",
        bnb_4bit_compute_dtype="float32",
    )
    model = load(folder, quantization_config=config, device_map="cpu")
    model.save_pretrained(folder)
    model.train()  # For inference, some CPUs get a kernel that rounds to bfloat16.
    weights = {
        name: dequantize_4bit(linear.weight.data, linear.weight.quant_state)
        for name, linear in linears(model).items()
    }
    expect(folder, model, weights)


def mlx(folder):
    """Every mode, and embeddings that are quantized too."""
    import mlx.core as mx

    by_layer = {
        "embed_tokens": {"bits": 6, "group_size": 32},
        "q_proj": {"bits": 3, "group_size": 128},
        "k_proj": {"bits": 5, "group_size": 64},
        "v_proj": {"bits": 4, "group_size": 32, "mode": "mxfp4"},
        "o_proj": {"bits": 4, "group_size": 16, "mode": "nvfp4"},
        "gate_proj": {"bits": 8, "group_size": 32, "mode": "mxfp8"},
    }
    model, weights, config = load(folder), {}, {"bits": 4, "group_size": 64}
    tensors = dict(model.state_dict())
    modules = linears(model) | {"model.embed_tokens": model.model.embed_tokens}
    for name, module in (modules | {"lm_head": model.lm_head}).items():
        options = by_layer.get(name.rpartition(".")[2], {})
        config |= {name: options} if options else {}
        arrays = mx.quantize(mx.array(module.weight.numpy()), **options)
        for part, array in zip(("weight", "scales", "biases"), arrays, strict=False):
            tensors[f"{name}.{part}"] = torch.from_numpy(np.array(array))
        decoded = mx.dequantize(*arrays, **options, dtype=mx.float32)
        module.weight.data = weights[name] = torch.from_numpy(np.array(decoded))
    save(folder, tensors, quantization=config, quantization_config=config)
    expect(folder, model, weights)


def comfy(folder):
    """With several tiles of scales, some of them padded."""
    from comfy_kitchen import tensor as layouts

    by_layer = {
        "q_proj": ({"format": "float8_e4m3fn"}, layouts.TensorCoreFP8Layout),
        "k_proj": ({"format": "convrot_w4a4"}, layouts.TensorCoreConvRotW4A4Layout),
        "up_proj": ({"format": "nvfp4"}, layouts.TensorCoreNVFP4Layout),
        "down_proj": ({"format": "mxfp8"}, layouts.TensorCoreMXFP8Layout),
    }
    model, weights = load(folder), {}
    tensors = dict(model.state_dict())
    for name, linear in linears(model).items():
        if marker_and_layout := by_layer.get(name.rpartition(".")[2]):
            marker, layout = marker_and_layout
            data, params = layout.quantize(linear.weight.data)
            parts = layout.state_dict_tensors(data, params)
            tensors |= {f"{name}.weight{suffix}": part for suffix, part in parts.items()}
            text = list(json.dumps(marker).encode())
            tensors[f"{name}.comfy_quant"] = torch.tensor(text, dtype=torch.uint8)
            linear.weight.data = weights[name] = layout.dequantize(data, params)
    save(folder, tensors)
    expect(folder, model, weights)


if __name__ == "__main__":
    source, output, *methods = sys.argv[1:]
    torch.set_grad_enabled(False)
    for method in methods:
        torch.manual_seed(0)
        globals()[method](Path(shutil.copytree(source, Path(output) / method)))
