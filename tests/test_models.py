"""The decoders on small random models. test_peers.py compares them with transformers."""

import json
import shutil

import numpy as np
import pytest

import gizquant_jax as gq
from gizquant_jax import models
from tests import tiny
from tests.helpers import distance, refusal, run


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.slow
def test_the_cache_and_packed_weights_change_no_token(family, request, tmp_path):
    run("convert", request.getfixturevalue(family), "-o", tmp_path / "q4", "--embeddings")
    run("convert", tmp_path / "q4", "-o", tmp_path / "dense", "-f", "dense")
    model = models.load(tmp_path / "dense")
    tokens = np.zeros((1, 16), int)
    prompt = model.tokenizer.encode("the Software")
    tokens[0, : len(prompt)] = prompt
    for at in range(len(prompt), 16):
        tokens[0, at] = model.logits(tokens)[0, at - 1].argmax()
    text = "".join(
        models.generate(models.load(tmp_path / "q4"), "the Software", max_tokens=16 - len(prompt))
    )
    assert "the Software" + text.rstrip("\ufffd") == model.tokenizer.inner.decode(tokens[0]).rstrip(
        "\ufffd"
    )


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_gguf_is_the_same_model(family, request, tmp_path):
    source = request.getfixturevalue(family)
    run("convert", source, "-o", tmp_path / "m.gguf", "-f", "keep")
    original, exported = models.load(source), models.load(tmp_path / "m.gguf")
    sample = "Free of charge,  é 123<|endoftext|>\n"
    assert (tokens := original.tokenizer.encode(sample)) == exported.tokenizer.encode(sample)
    assert distance(exported.logits([tokens]), original.logits([tokens])) < 1e-5


def test_scores_follow_their_definitions(gpt2, text, tmp_path):
    run("convert", gpt2, "-o", tmp_path / "q4")
    (windows := tmp_path / "windows.txt").write_bytes(
        tiny.TEXT.replace("\n", "\r\n").encode("utf-8-sig")
    )
    found, again = (
        json.loads(
            run(
                "eval", tmp_path / "q4", "--against", gpt2, "--text", path, "--windows", 1, "--json"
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
    assert found == again
    assert found["kl"] == pytest.approx((other * np.log(other / packed)).sum(axis=1).mean(), 1e-3)
    assert found["perplexity"] == pytest.approx(
        np.exp(-np.log(packed[range(63), tokens[1:]]).mean()), 1e-3
    )
    assert found["top1_agreement"] == np.mean(packed.argmax(axis=1) == other.argmax(axis=1))


def test_sampling_follows_its_seed(gpt2):
    texts = [
        run("generate", gpt2, "-p", "the", "-n", 12, "--temperature", 1, "--seed", seed).stdout
        for seed in (0, 0, 1)
    ]
    assert texts[0] == texts[1] != texts[2] and texts[0].startswith("the")
    assert "pass the model's 64" in refusal("generate", gpt2, "-p", "the", "-n", 64)


@pytest.mark.parametrize(
    "option",
    [
        {"hidden_act": "relu"},
        {"rope_scaling": {"rope_type": "yarn"}},
        {"model_type": "gemma"},
        {"use_sliding_window": True},
    ],
)
def test_an_unsupported_option_is_refused(option, tmp_path):
    with pytest.raises(gq.GizquantError, match=f"{next(iter(option))} = .* is not supported"):
        models.load(tiny.llama(tmp_path, **option))


def test_a_tokenizer_that_gguf_would_change_is_refused(llama, tmp_path):
    path = shutil.copytree(llama, tmp_path / "m") / "tokenizer.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"normalizer": {"type": "Lowercase"}})
    )
    assert "convert_hf_to_gguf.py" in refusal("convert", path.parent, "-o", tmp_path / "m.gguf")


def test_a_text_that_is_not_utf_8_is_named(gpt2, tmp_path):
    (path := tmp_path / "t.txt").write_bytes(tiny.TEXT.encode("utf-16"))
    assert "save the text as UTF-8" in refusal("eval", gpt2, "--text", path)
