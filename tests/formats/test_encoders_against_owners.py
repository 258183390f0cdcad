"""Our encoders for the hub's formats have no more error than those of the formats' owners."""

import types
from unittest import mock

import numpy as np
import pytest

import gizquant_jax as gq
from tests.support.helpers import distance, gaussian, squared_error

pytestmark = pytest.mark.peers

SHAPE = 128, 1024


def weights():
    """Gaussian and heavy-tailed, each also with two outlier rows."""
    heavy_tailed = np.random.default_rng(0).standard_t(3, SHAPE).astype(np.float32)
    outliers = np.ones((SHAPE[0], 1), np.float32)
    outliers[[5, 77]] = [[30], [300]]
    return [0.02 * w * rows for w in (gaussian(*SHAPE), heavy_tailed) for rows in (1, outliers)]


def bitsandbytes(kind, w):
    # Or else it would ask the hub for a kernel.
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        functional = pytest.importorskip("bitsandbytes.functional")
    return functional.dequantize_4bit(*functional.quantize_4bit(w, blocksize=64, quant_type=kind))


def modelopt(kind, w):
    qtensor = pytest.importorskip("modelopt.torch.quantization.qtensor")
    if kind == "nvfp4":
        packed, scales, tensor_scale = qtensor.NVFP4QTensor.quantize(w, 16)
        return packed.dequantize(scale=scales, double_scale=tensor_scale, block_sizes={-1: 16})
    if kind == "mxfp4":
        packed, scales = qtensor.MXFP4QTensor.quantize(w, 32)
        return packed.dequantize(scale=scales, block_sizes={-1: 32})
    if kind == "mxfp8":
        packed, scales = qtensor.MXFP8QTensor.quantize(w)
    else:
        packed, scales = qtensor.FP8QTensor.quantize(w, axis=0)
    return packed.dequantize(scale=scales)


def transformers(block_shape, w):
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    config = types.SimpleNamespace(weight_block_size=block_shape, scale_fmt=None)
    encoder = fp8.Fp8Quantize(types.SimpleNamespace(quantization_config=config))
    codes, scales = encoder.convert({"layer.weight": w}).values()
    return codes.float() * np.kron(scales, np.ones(block_shape, np.float32))


OWNERS = [
    ("nf4", bitsandbytes, "nf4"),
    ("bnb_fp4", bitsandbytes, "fp4"),
    ("mxfp4", modelopt, "mxfp4"),
    ("nvfp4", modelopt, "nvfp4"),
    ("mxfp8", modelopt, "mxfp8"),
    ("fp8", transformers, (128, 128)),
    ("fp8", modelopt, "rows"),
    ("fp8:block_size=none", modelopt, "rows"),
]


@pytest.mark.filterwarnings("ignore")  # The owners' packages warn of each other, and of no GPU.
@pytest.mark.parametrize(("format", "owner", "variant"), OWNERS)
def test_no_more_error_than_the_owner_s_encoder(format, owner, variant):
    torch = pytest.importorskip("torch")
    for w in weights():
        theirs = distance(owner(variant, torch.tensor(w)), w) ** 2
        assert theirs < 0.05, "the owner's encoder was not called as it should be"
        assert squared_error(gq.encode(w, format), w) <= theirs * (1 + 1e-6)
