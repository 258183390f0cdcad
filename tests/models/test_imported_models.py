"""Whole models that other programs quantized."""

import importlib.util
import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import gizquant_jax as gq
from gizquant_jax import models
from tests.support import hub_layers as hub
from tests.support import tiny
from tests.support.helpers import ROOT, assert_same, dense, distance, refusal, run


def quantized(source, folder, make, is_chosen=lambda name: "_proj" in name, transposed=False):
    """A copy of a model with random quantized layers, and a dense copy with what those mean."""
    tensors = load_file(source / "model.safetensors")
    meant = dict(tensors)
    for name, weight in meant.items():
        if weight.ndim > 1 and is_chosen(name):
            layer = make(shape=weight.T.shape if transposed else weight.shape)
            del tensors[name]
            tensors |= layer.named(name.removesuffix(".weight"))
            meant[name] = (layer.weight.T if transposed else layer.weight).astype("f4")
    config = json.loads((source / "config.json").read_text())
    outputs = [
        hub.write(folder / "packed", tensors, layer.settings, **config),
        hub.write(folder / "dense", meant, None, **config),
    ]
    for output in outputs:
        tiny.write_tokenizer(output)
    return outputs


def auto_gptq(shape):
    return hub.gptq(act_order=True, shape=shape).having(bias=np.zeros(shape[0], "f2"))


def assert_same_params(packed, meant):
    def decoded(leaf):
        return dense(leaf) if isinstance(leaf, gq.Quantized) else leaf

    found = jax.tree.map(decoded, packed.params, is_leaf=lambda x: isinstance(x, gq.Quantized))
    assert max(jax.tree.leaves(jax.tree.map(distance, found, meant.params))) < 1e-6


def test_gpt2_s_layers_keep_their_inputs_first(gpt2, tmp_path):
    packed, meant = quantized(gpt2, tmp_path, hub.awq, lambda name: ".c_" in name, transposed=True)
    model = models.load(packed)
    assert model.params["blk"][0]["attn_output.weight"].input_axes == (0,)
    assert_same_params(model, models.load(meant))


def as_mlx_lm_stacks(folder):
    """The experts of `tiny.llama`, stacked under mlx-lm's names."""

    def edit(tensors):
        for first in [name for name in tensors if ".experts.0." in name]:
            parent, _, rest = first.partition(".experts.0.")
            experts = [tensors.pop(f"{parent}.experts.{n}.{rest}") for n in range(tiny.EXPERTS)]
            for theirs, usual in {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.items():
                rest = rest.replace(theirs, usual)
            tensors[f"{parent}.switch_mlp.{rest}"] = np.stack(experts)
        return tensors

    tiny.edit_tensors(folder, edit)
    return folder


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_mlx_lm_s_stacks_of_experts(family, tmp_path):
    separate = models.load(tiny.llama(tmp_path / "separate", family))
    source = as_mlx_lm_stacks(tiny.llama(tmp_path / "stacked", family))
    assert_same(models.load(source).params, separate.params)
    options = "--rule", "*.switch_mlp.up_proj.weight=q8_0", "--dry-run"
    assert "q8_0" in run("convert", source, "-o", tmp_path / "m", *options).stdout
    packed, meant = quantized(source, tmp_path, hub.mlx, lambda name: "switch_mlp" in name)
    model = models.load(packed)
    assert model.params["blk"][0]["ffn_down_exps.weight"].stack == (tiny.EXPERTS,)
    assert_same_params(model, models.load(meant))


def test_mlx_lm_s_other_rotary_order_is_refused(llama, tmp_path):
    tiny.llama(tmp_path, rope_traditional=True)
    path = tmp_path / "model.safetensors"
    hub.write_tensors(path, load_file(llama / path.name), format="mlx")
    with pytest.raises(gq.GizquantError, match="rope_traditional"):
        models.load(tmp_path)


def test_only_a_bias_of_zeros_may_be_spare(llama, tmp_path):
    packed, _ = quantized(llama, tmp_path, auto_gptq, lambda name: "k_proj" in name)
    assert "attn_k.bias" not in models.load(packed).params["blk"][0]
    bias = "model.layers.1.self_attn.k_proj.bias"
    tiny.edit_tensors(packed, lambda tensors: tensors | {bias: tensors[bias] + 1})
    with pytest.raises(gq.GizquantError, match=r"k_proj\.bias' has no place"):
        models.load(packed)


def test_unused_activation_scales_get_a_warning(llama, tmp_path):
    def make(shape):
        return hub.ct_fp8(shape=shape).having(input_scale=np.ones(1, "f4"))

    packed, _ = quantized(llama, tmp_path, make, lambda name: "k_proj" in name)
    with pytest.warns(UserWarning, match=r"2 tensors for quantizing them go unused.*input_scale"):
        models.load(packed)


def test_nan_among_fp8_codes_is_refused(llama, tmp_path):
    def make(shape):
        return hub.ct_fp8(shape=shape).having(weight=np.full(shape, np.nan, hub.E4M3))

    packed, _ = quantized(llama, tmp_path, make, lambda name: "k_proj" in name)
    assert "k_proj.weight' has NaN" in refusal("generate", packed, "-p", "the")


@pytest.mark.slow
def test_the_commands_run_an_imported_model_packed(llama, text, tmp_path):
    packed, meant = quantized(llama, tmp_path, auto_gptq)
    (packed / "quantize_config.json").write_text('{"bits": 4}')
    exact = "--activations", "float"
    scores = run(
        "eval", packed, "--against", meant, "--text", text, "--windows", 1, "--json", *exact
    )
    assert json.loads(scores.stdout)["kl"] < 1e-6
    texts = [run("generate", path, "-p", "the", "-n", 4, *exact).stdout for path in (packed, meant)]
    assert texts[0] == texts[1]
    run("convert", packed, "-o", tmp_path / "ours")
    assert_same(gq.load(tmp_path / "ours"), gq.load(packed))
    assert not (tmp_path / "ours" / "quantize_config.json").exists()
    assert_same(models.load(tmp_path / "ours").params, models.load(packed).params)
    run("convert", packed, "-o", tmp_path / "floats", "-f", "dense")
    assert "quantization_config" not in json.loads((tmp_path / "floats/config.json").read_text())
    assert_same_params(models.load(tmp_path / "floats"), models.load(meant))


OWNERS = {
    "compressed_tensors": "compressed_tensors",
    "fp8": "accelerate",
    "bitsandbytes": "bitsandbytes",
    "mlx": "mlx",
    "comfy": "comfy_kitchen",
    "awq": "awq",
    "gptq": "gptqmodel",
}
"""The package that each function of owners.py needs."""


@pytest.fixture(scope="module")
def by_owners(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("owners")
    methods = [method for method, package in OWNERS.items() if importlib.util.find_spec(package)]
    if methods:
        offline = {"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1", "TMPDIR": str(folder)}
        command = [sys.executable, "-m", "tests.support.owners", llama, folder, *methods]
        subprocess.run(command, cwd=ROOT, env=os.environ | offline, check=True)
    return folder


@pytest.mark.peers
@pytest.mark.xdist_group("owners")
@pytest.mark.parametrize("method", OWNERS)
def test_the_owner_s_weights_and_logits(method, by_owners):
    if not (by_owners / method).exists():
        pytest.skip(f"{OWNERS[method]} is not installed")
    expected = dict(np.load(by_owners / method / "expected.npz"))
    tokens, logits = expected.pop("tokens"), expected.pop("logits")
    tensors = gq.load(by_owners / method)
    assert {k for k, v in tensors.items() if isinstance(v, gq.Quantized)} == set(expected)
    for name, weight in expected.items():
        assert distance(dense(tensors[name]), weight) < 1e-6, name
    assert distance(models.load(by_owners / method).logits(tokens), logits) < 2e-5
