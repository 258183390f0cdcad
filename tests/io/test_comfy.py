"""W4 files. Those in data/w4 hold seeded random weights, encoded and run by comfy-kitchen."""

import itertools
import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import gizquant_jax as gq
from gizquant_jax._core.matrix_view import View
from gizquant_jax._io.safetensors import comfy
from tests.support.helpers import (
    DATA,
    assert_same,
    dense,
    distance,
    join_file,
    random_weight,
    split_file,
    weight,
)

LAYER = "blocks.0.mlp.fc1"
CASES = sorted(
    path.name.removesuffix("_expected.safetensors") for path in DATA.glob("w4/*_expected*")
)


@pytest.mark.parametrize("case", CASES)
def test_comfy_kitchen_s_files(case, tmp_path, folder=DATA / "w4"):
    tensors = gq.load(folder / f"{case}.safetensors")
    expected, q = load_file(folder / f"{case}_expected.safetensors"), tensors[f"{LAYER}.weight"]
    assert (
        set(tensors) == {f"{LAYER}.weight", f"{LAYER}.bias"}
        and q.shape == expected["dequantized"].shape
    )
    assert np.array_equal(gq.decode_int8(q), expected["int8_grid"])
    assert distance(dense(q), expected["dequantized"]) < 1e-6
    y = gq.linear(expected["x"], q, activations="int8") + tensors[f"{LAYER}.bias"]
    assert distance(y, expected["y"]) < 1e-4
    codes, scale = gq.int8_rows(expected["x"], q)
    assert (
        np.mean(codes != expected["x_int8"]) < 1e-3 and distance(scale, expected["x_scale"]) < 1e-6
    )
    gq.save(tmp_path / "again.safetensors", tensors)
    assert_same(gq.load(tmp_path / "again.safetensors"), tensors)


def test_we_write_the_portable_form(tmp_path):
    gq.save(path := tmp_path / "m.safetensors", {"fc.weight": weight("w4")})
    header, data = split_file(path)
    listed = json.loads(header.pop("__metadata__")["_quantization_metadata"])["layers"]["fc"]
    marker = json.loads(data[slice(*header.pop("fc.comfy_quant")["data_offsets"])])
    assert (
        listed == marker == {"format": "asym_w4a8_int8", "group_size": 16, "convrot_groupsize": 256}
    )
    assert {name: (entry["dtype"], entry["shape"]) for name, entry in header.items()} == {
        "fc.weight": ("I8", [32, 128]),
        "fc.weight_s_rel": ("F8_E4M3", [32, 16]),
        "fc.weight_s_channel": ("F32", [32]),
        "fc.weight_codebook": ("F32", [16]),
    }


def test_what_would_change_a_layer_is_refused_by_name(tmp_path):
    header, data = split_file(DATA / "w4" / "w4_default.safetensors")
    header[f"{LAYER}.pre_quant_scale"] = header.pop(f"{LAYER}.bias")
    join_file(path := tmp_path / "m.safetensors", header, data)
    with pytest.raises(gq.GizquantError, match="pre_quant_scale is not supported"):
        gq.load(path)


UNUSUAL = [
    "w5:has_codebook=true",
    "w3:has_codebook=false",
    "w6:correction_dtype=float32",
    "w6:group_size=8",
]


@pytest.mark.parametrize("format", UNUSUAL)
def test_what_comfy_kitchen_rejects_takes_our_own_form(format, tmp_path):
    tree = {"fc.weight": random_weight(format, 16, 256)}
    gq.save(path := tmp_path / "m.safetensors", tree)
    header, _ = split_file(path)
    assert "fc.weight.codes" in header and "fc.comfy_quant" not in header
    assert "_quantization_metadata" not in header["__metadata__"]
    assert_same(gq.load(path), tree)


@pytest.mark.peers
@pytest.mark.parametrize("bits", [3, 4, 5, 6])
def test_comfy_s_form_is_used_exactly_where_comfy_kitchen_accepts_it(bits):
    torch = pytest.importorskip("torch")
    kitchen = pytest.importorskip("comfy_kitchen.backends.eager.w4a8_int8")
    for group_size, has_codebook, correction in itertools.product(
        (8, 16, 32), (False, True), (None, "float32")
    ):
        scheme = gq.formats.W4(bits, group_size, 256, has_codebook, "float32", correction)
        groups = 256 // group_size
        try:
            kitchen.validate_w4a8_operands(
                torch.zeros(16, 32 * bits, dtype=torch.int8),
                torch.zeros(16, groups),
                torch.zeros(16),
                torch.zeros(1 << bits) if has_codebook else None,
                torch.zeros(groups, 16) if correction else None,
                group_size,
                256,
            )
            accepted = True
        except ValueError:
            accepted = False
        spec = scheme.abstract(View((16, 256), (1,)), "float32")
        assert comfy.can_hold("weight", spec) == accepted, scheme
