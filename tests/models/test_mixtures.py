"""Qwen3-MoE and Mixtral from end to end. `test_architectures` checks their float logits."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import gizquant_jax as gq
from gizquant_jax import models
from tests.support import tiny
from tests.support.architectures import TOKENS, logits_by_transformers
from tests.support.helpers import assert_same, distance, formats_in, refusal, run

UP = "model.layers.0.mlp.experts.up_proj.weight"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny.llama(tmp_path_factory.mktemp("qwen"), "qwen3_moe", norm_topk_prob=True)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return tiny.llama(tmp_path_factory.mktemp("mixtral"), "mixtral")


@pytest.mark.parametrize(("family", "output"), [("qwen", "m"), ("mixtral", "m.gguf")])
@pytest.mark.slow
def test_experts_are_stacked_and_packed_and_the_router_is_not(family, output, request, tmp_path):
    source = request.getfixturevalue(family)
    run("convert", source, "-o", tmp_path / output, "-f", "q8_0")
    model = models.load(tmp_path / output)
    block = model.params["blk"][1]
    assert (block["ffn_down_exps.weight"].format, block["ffn_down_exps.weight"].stack) == (
        "q8_0",
        (tiny.EXPERTS,),
    )
    assert block["ffn_gate_inp.weight"].dtype == np.float32
    assert not isinstance(block["ffn_gate_inp.weight"], gq.Quantized)
    logits = model.logits([TOKENS])
    assert distance(logits, model.apply(gq.dequantize(model.params), np.array([TOKENS]))) < 1e-4
    assert np.median(np.abs(logits - models.load(source).logits([TOKENS]))) < 0.02


@pytest.mark.slow
def test_generate_and_eval(qwen, text, tmp_path):
    run("convert", qwen, "-o", tmp_path / "m", "-f", "q8")
    model = models.load(tmp_path / "m")
    tokens = model.tokenizer.encode("The above")
    prompt = len(tokens)
    for _ in range(3):
        tokens.append(
            int(model.logits([tokens + [0] * (32 - len(tokens))])[0, len(tokens) - 1].argmax())
        )
    wanted = "".join(map(model.tokenizer.decoder_after(tokens[:prompt]), tokens[prompt:]))
    assert wanted in run("generate", tmp_path / "m", "-p", "The above", "-n", 3).stdout
    assert 0 < models.evaluate(model, tiny.TEXT, models.load(qwen)).kl < 0.02
    assert "perplexity" in run("eval", tmp_path / "m", "--text", text).stdout.lower()


def with_an_idle_expert(folder):
    """The stream has a large constant, which the router's row of expert 1 scores very low."""

    def edit(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 20
        for name in tensors:
            if name.endswith("mlp.gate.weight"):
                tensors[name][:, 0] = [0, -10, 0, 0]
        return tensors

    tiny.edit_tensors(tiny.llama(folder, "qwen3_moe", norm_topk_prob=True), edit)
    return folder


@pytest.mark.slow
def test_a_calibrated_budget_helps_though_an_expert_sees_no_token(text, tmp_path):
    original = models.load(source := with_an_idle_expert(tmp_path / "source"))
    tokens = np.array([original.tokenizer.encode(tiny.TEXT)[:64]])
    linears = gq.calibrate(original.apply, original.params, [tokens])
    assert linears["blk.1.ffn_up_exps.weight"].tokens[1] == 0

    budget = "--bits", "4.4", "-f", "q4"
    run("convert", source, "-o", tmp_path / "plain", "-f", "q4")
    run("convert", source, "-o", tmp_path / "calibrated", *budget, "--calibrate", text)
    plain, calibrated = (models.load(tmp_path / name) for name in ("plain", "calibrated"))
    packed, weights = (m.params["blk"][1]["ffn_up_exps.weight"] for m in (calibrated, original))
    rounded_plainly = gq.decode(gq.encode(weights[1], packed.scheme))
    assert distance(gq.decode(packed)[1], weights[1]) <= distance(rounded_plainly, weights[1])
    losses = [models.evaluate(model, tiny.TEXT, original).kl for model in (plain, calibrated)]
    assert losses[1] < 0.5 * losses[0]


def test_a_dense_output_has_the_hub_s_tensors_again(mixtral, tmp_path):
    run("convert", mixtral, "-o", tmp_path / "m", "-f", "dense")
    assert_same(*(load_file(folder / "model.safetensors") for folder in (tmp_path / "m", mixtral)))


@pytest.mark.slow
def test_compressed_tensors_has_separate_experts_which_load_as_a_packed_stack(qwen, tmp_path):
    run("convert", qwen, "-o", tmp_path / "m", "--container", "compressed-tensors")
    separate = gq.load(tmp_path / "m")
    stack = models.load(tmp_path / "m").params["blk"][0]["ffn_up_exps.weight"]
    for expert, values in enumerate(gq.decode(stack)):
        name = UP.replace("experts", f"experts.{expert}")
        assert np.array_equal(values, gq.decode(separate[name]))
        assert distance(values, load_file(qwen / "model.safetensors")[name]) < 0.15
    config = json.loads((tmp_path / "m" / "config.json").read_text())
    assert "model.layers.0.mlp.gate" in config["quantization_config"]["ignore"]


def test_a_rule_may_name_the_separate_tensors(qwen, tmp_path):
    keep = "-f", "keep", "--rule"
    run("convert", qwen, "-o", tmp_path / "all", *keep, "*.experts.*.up_proj.weight=q8_0")
    assert formats_in(tmp_path / "all")[UP] == "q8_0"
    one = "*.experts.2.up_proj.weight=q8_0"
    assert "not stacked" in run("convert", qwen, "-o", tmp_path / "one", *keep, one).stderr
    with pytest.raises(gq.GizquantError, match=r"experts\.2\.up_proj.* is q8_0.*one stack"):
        models.load(tmp_path / "one")
    assert "only some experts" in refusal("convert", qwen, "-o", tmp_path / "m.gguf", *keep, one)


@pytest.mark.parametrize(("expert", "words"), [(1, "lacks expert 1"), (3, "the config says")])
def test_a_missing_expert_is_named(expert, words, tmp_path):
    gone = UP.replace("experts", f"experts.{expert}")
    tiny.llama(tmp_path, "qwen3_moe")
    tiny.edit_tensors(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if k != gone})
    with pytest.raises(gq.GizquantError, match=words):
        models.load(tmp_path)


@pytest.mark.peers
@pytest.mark.parametrize("family", ["qwen", "mixtral"])
@pytest.mark.parametrize("original_format", [True, False])
def test_both_forms_that_transformers_saves(family, original_format, request, tmp_path):
    import transformers

    source = request.getfixturevalue(family)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    model.save_pretrained(tmp_path, save_original_format=original_format)
    tiny.write_tokenizer(tmp_path)
    wanted = logits_by_transformers(source, TOKENS)
    assert distance(models.load(tmp_path).logits([TOKENS]), wanted) < 1e-4
    run("convert", tmp_path, "-o", tmp_path / "dense", "-f", "dense")
    assert distance(logits_by_transformers(tmp_path / "dense", TOKENS), wanted) < 1e-6
