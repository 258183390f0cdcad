"""The decoders on small random models. test_architectures.py compares them with transformers."""

import json

import gguf
import jax
import numpy as np
import pytest

import gizquant_jax as gq
from gizquant_jax import models
from tests.support import tiny
from tests.support.helpers import refusal, run


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.slow
def test_the_cache_and_packed_weights_change_no_token(family, request, tmp_path):
    run("convert", request.getfixturevalue(family), "-o", tmp_path / "q4", "--embeddings")
    run("convert", tmp_path / "q4", "-o", tmp_path / "dense", "-f", "dense")
    model = models.load(tmp_path / "dense")
    tokens = np.zeros((1, 16), int)
    prompt = model.tokenizer.encode("the Software")
    tokens[0, : len(prompt)] = prompt
    for position in range(len(prompt), 16):
        tokens[0, position] = model.logits(tokens)[0, position - 1].argmax()
    text = "".join(
        models.generate(
            models.load(tmp_path / "q4"),
            "the Software",
            activations="float",
            cache="float32",
            max_tokens=16 - len(prompt),
        )
    )
    assert "the Software" + text.rstrip("\ufffd") == model.tokenizer.inner.decode(tokens[0]).rstrip(
        "\ufffd"
    )


def test_scores_follow_their_definitions(gpt2, text, tmp_path):
    run("convert", gpt2, "-o", tmp_path / "q4")
    (windows := tmp_path / "windows.txt").write_bytes(
        tiny.TEXT.replace("\n", "\r\n").encode("utf-8-sig")
    )
    scores, again = (
        json.loads(
            run(
                *("eval", tmp_path / "q4", "--against", gpt2, "--text", path, "--windows", 1),
                *("--json", "--activations", "float"),
            ).stdout
        )
        for path in (text, windows)
    )
    tokens = models.load(gpt2).tokenizer.encode(tiny.TEXT)[: tiny.CONTEXT]
    packed, other = (
        np.exp(np.asarray(models.load(path).logits([tokens])[0], float))
        for path in (tmp_path / "q4", gpt2)
    )
    packed, other = (odds / odds.sum(axis=1, keepdims=True) for odds in (packed, other))
    assert scores == again
    assert scores["kl"] == pytest.approx((other * np.log(other / packed)).sum(axis=1).mean(), 1e-3)
    assert scores["perplexity"] == pytest.approx(
        np.exp(-np.log(packed[range(63), tokens[1:]]).mean()), 1e-3
    )
    assert scores["top1_agreement"] == np.mean(packed.argmax(axis=1) == other.argmax(axis=1))


def test_sampling_follows_its_seed(gpt2):
    texts = [
        run("generate", gpt2, "-p", "the", "-n", 12, "--temperature", 1, "--seed", seed).stdout
        for seed in (0, 0, 1)
    ]
    assert texts[0] == texts[1] != texts[2] and texts[0].startswith("the")
    assert "pass the model's 64" in refusal("generate", gpt2, "-p", "the", "-n", 64)


def test_a_very_bad_model_still_gives_json(text, tmp_path):
    folder = tiny.gpt2(tmp_path)
    tiny.edit_tensors(folder, lambda tensors: tensors | {"ln_f.weight": np.full(256, 1e4, "f4")})
    words = "eval", folder, "--against", folder, "--text", text, "--windows", 1
    scores = json.loads(run(*words, "--json").stdout, parse_constant=pytest.fail)
    assert scores["perplexity"] > 1e308 and scores["kl"] == 0
    assert "inf" in run(*words).stdout


def test_logits_that_overflow_are_no_score(gpt2):
    model = models.load(gpt2)
    huge = model.params | {"output_norm.weight": model.params["output_norm.weight"] * 2e38}
    with pytest.raises(gq.GizquantError, match="not finite"):
        models.evaluate(model.with_params(huge), tiny.TEXT, windows=1)


@pytest.mark.parametrize(
    ("name", "value"), [("h.1.ln_2.weight", np.nan), ("wpe.weight", np.inf), ("ln_f.bias", np.nan)]
)
def test_a_tensor_that_is_not_finite_is_named(name, value, text, tmp_path):
    def spoil(tensors):
        tensors[name].flat[-1] = value
        return tensors

    tiny.edit_tensors(folder := tiny.gpt2(tmp_path / "m"), spoil)
    assert f"'{name}' has NaN" in refusal("generate", folder, "-p", "the")
    assert f"'{name}' has NaN" in refusal("eval", folder, "--text", text, "--json")
    assert f"'{name}' has NaN" in refusal(
        "convert", folder, "-o", tmp_path / "m.gguf", "-f", "keep"
    )


@pytest.mark.slow
def test_a_nan_among_a_packed_weight_s_scales_is_named(llama, tmp_path):
    run("convert", llama, "-o", path := tmp_path / "m.gguf", "-f", "q8_0")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path, "r+").tensors}
    tensors["blk.1.attn_v.weight"].data[0, :2] = np.array([np.nan], "f2").view("u1")
    with pytest.raises(gq.GizquantError, match=r"blk\.1\.attn_v\.weight"):
        models.load(path)


def test_a_mistaken_call_gets_its_remedy(gpt2):
    model = models.load(gpt2)
    packed = model.params | {"token_embd.weight": gq.encode(model.params["token_embd.weight"])}
    for words, call in {
        r"gq\.fuse\(model\.apply\)": lambda: model.apply(packed, np.ones((1, 4), int)),
        "differ in length": lambda: model.logits([[1, 2], [3]]),
        "pad them": lambda: model.apply(model.params, [[1, 2], [3]]),
        "integers, not float": lambda: model.logits([[1.5]]),
        "pass the model's 64": lambda: jax.jit(model.apply)(model.params, np.ones((1, 65), int)),
    }.items():
        with pytest.raises(gq.GizquantError, match=words):
            call()


def test_a_text_that_is_not_utf_8_is_named(gpt2, tmp_path):
    (path := tmp_path / "t.txt").write_bytes(tiny.TEXT.encode("utf-16"))
    assert "save the text as UTF-8" in refusal("eval", gpt2, "--text", path)
