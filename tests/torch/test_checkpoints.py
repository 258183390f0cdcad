"""`gq.torch.load`, beside transformers."""

import json

import jax
import numpy as np
import pytest

import gizquant_jax as gq
from tests.support import tiny
from tests.support.helpers import distance, gaussian

pytestmark = pytest.mark.peers

TOKENS = np.arange(1, 11).reshape(2, 5)


@pytest.fixture(scope="module")
def tt():
    from tests.support import tiny_transformers

    return tiny_transformers


def packed_result(folder, **inputs):
    params, apply = gq.torch.load(folder)
    return params, jax.jit(gq.fuse(apply, strict=True))(params, **inputs)


def test_renamed_tensors_stay_packed_and_bfloat16_runs_in_float32(tt, tmp_path):
    import torch
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.ViTConfig(num_hidden_layers=1, image_size=32, **sizes)
    transformers.ViTForImageClassification(config).bfloat16().save_pretrained(tmp_path / "vit")
    tt.convert(tmp_path / "vit", tmp_path / "packed", plain=True)
    tt.convert(tmp_path / "packed", tmp_path / "dense", "dense:float32")
    images = gaussian(2, 3, 32, 32)
    params, output = packed_result(tmp_path / "packed", pixel_values=images)
    model = transformers.AutoModelForImageClassification.from_pretrained(
        tmp_path / "dense", dtype=torch.float32
    )
    assert params.keys() == model.state_dict().keys() != gq.load(tmp_path / "packed").keys()
    assert sum(isinstance(w, gq.Quantized) for w in params.values()) == 6
    assert output.logits is output["logits"] is output[0]
    assert distance(output.logits, model(torch.tensor(images)).logits.detach().numpy()) < 1e-5


@pytest.mark.parametrize("container", [None, "compressed-tensors"])
def test_merged_experts_stay_packed(tt, container, tmp_path):
    source = tt.write(tmp_path / "m", "olmoe", num_hidden_layers=1)
    tt.convert(source, tmp_path / "packed", plain=True, container=container)
    tt.convert(tmp_path / "packed", tmp_path / "dense", "dense:float32")
    params, output = packed_result(tmp_path / "packed", input_ids=TOKENS)
    stack = params["model.layers.0.mlp.experts.gate_proj.weight"]
    assert isinstance(stack, gq.Quantized) and stack.stack == (4,)
    assert distance(output.logits, tt.logits(tt.from_pretrained(tmp_path / "dense"), TOKENS)) < 1e-4


def test_gpt_oss_runs_in_mxfp4_as_it_is_published(tt, tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, rng, stored = (
        tt.build("gpt_oss", num_hidden_layers=1, layer_types=None),
        np.random.default_rng(0),
        {},
    )
    for name, stack in model.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            shape = len(stack), stack.shape[2], stack.shape[1] // 32
            blocks = stored[f"{name}_blocks"] = rng.integers(0, 256, (*shape, 16), np.uint8)
            scales = stored[f"{name}_scales"] = rng.integers(120, 123, shape, np.uint8)
            stack.copy_(convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)))
    tiny.edit_tensors(
        tt.save(model, tmp_path),
        lambda tensors: stored | {k: v for k, v in tensors.items() if not k.endswith("_proj")},
    )
    tiny.update_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    params, output = packed_result(tmp_path, input_ids=TOKENS)
    assert params["model.layers.0.mlp.experts.down_proj.weight"].format == "mxfp4"
    assert distance(output.logits, tt.logits(model, TOKENS)) < 1e-4


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda t: t | {"model.extra.weight": gaussian(2, 2)}, "'model.extra.weight' has no place"),
        (lambda t: {k: t[k] for k in t if "lm_head" not in k}, "lacks 'lm_head.weight'"),
        (lambda t: t | {"model.norm.weight": gaussian(3)}, r"'model.norm.weight' \[3\], where"),
        (lambda t: t | {"model.norm.weight": np.ones(256, np.int8)}, "is int8"),
    ],
)
def test_tensors_that_do_not_fit_are_named(edit, message, tmp_path):
    tiny.edit_tensors(tiny.llama(tmp_path), edit)
    with pytest.raises(gq.GizquantError, match=message):
        gq.torch.load(tmp_path)


def test_a_repository_s_code_is_never_run(tt, tmp_path):
    folder = tt.write(tmp_path / "m", "phi3", num_hidden_layers=1)
    wanted = tt.logits(tt.from_pretrained(folder), TOKENS)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own_classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    tiny.update_json(folder / "config.json", auto_map=own_classes, attn_implementation="no_such")
    with pytest.warns(UserWarning, match="never run; transformers' Phi3ForCausalLM runs"):
        assert distance(gq.models.load(folder).logits(TOKENS), wanted) < 1e-4
    config = json.loads((folder / "config.json").read_text())
    for key, value in [("model_type", "own"), ("architectures", ["OwnForCausalLM"])]:
        (folder / "config.json").write_text(json.dumps(config | {key: value}))
        for load in (gq.torch.load, gq.models.load):
            with pytest.raises(gq.GizquantError, match=r"(?i)'own.*never run"):
                load(folder)
    assert not (tmp_path / "ran").exists()
