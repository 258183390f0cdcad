"""W4 files. Those in data/w4 hold seeded random weights, encoded and run by comfy-kitchen."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import gizquant_jax as gq
from tests.helpers import DATA, assert_same, dense, distance, join_file, split_file, weight

LAYER = "blocks.0.mlp.fc1"
CASES = sorted(
    path.name.removesuffix("_expected.safetensors") for path in DATA.glob("w4/*_expected*")
)


@pytest.mark.parametrize("case", CASES)
def test_comfy_kitchen_s_files(case, tmp_path, folder=DATA / "w4"):
    tensors = gq.load(folder / f"{case}.safetensors")
    wanted, q = load_file(folder / f"{case}_expected.safetensors"), tensors[f"{LAYER}.weight"]
    assert (
        set(tensors) == {f"{LAYER}.weight", f"{LAYER}.bias"}
        and q.shape == wanted["dequantized"].shape
    )
    assert np.array_equal(gq.decode_int8(q), wanted["int8_grid"])
    assert distance(dense(q), wanted["dequantized"]) < 1e-6
    y = gq.linear(wanted["x"], q, activations="int8") + tensors[f"{LAYER}.bias"]
    assert distance(y, wanted["y"]) < 1e-4
    codes, scale = gq.int8_rows(wanted["x"], q)
    assert np.mean(codes != wanted["x_int8"]) < 1e-3 and distance(scale, wanted["x_scale"]) < 1e-6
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
