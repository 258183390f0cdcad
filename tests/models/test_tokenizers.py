"""Tokenizers and special tokens: from a model's files, into GGUF, and back."""

import json
import shutil

import gguf
import pytest
import tokenizers

from benchmarks import peers
from gizquant_jax import models
from gizquant_jax._io import reading
from gizquant_jax.models._gguf_export import as_gguf
from tests.support import tiny
from tests.support.architectures import to_gguf
from tests.support.helpers import refusal

SAMPLE = tiny.AWKWARD + tiny.TEXT[:300]


def tokenizer_keys(path):
    prefix, fields = "tokenizer.ggml.", gguf.GGUFReader(path).fields
    return {key.removeprefix(prefix): fields[key].contents() for key in fields if prefix in key}


def by_tokenizer_json(folder, text):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


@pytest.fixture
def with_added_tokens(tmp_path):
    """A model whose last two tokens, and main end token, are only in tokenizer_config.json."""
    folder = tiny.llama(tmp_path / "m", eos_token_id=[0, 7], pad_token_id=5)
    added = {"316": {"content": "<done>", "special": True}, "317": {"content": "<think>"}}
    settings = {"added_tokens_decoder": added, "eos_token": "<done>", "add_eos_token": False}
    tiny.update_json(folder / "tokenizer_config.json", **settings)
    return folder


@pytest.mark.parametrize("kind", tiny.TOKENIZERS)
def test_a_tokenizer_goes_into_gguf_and_back(kind, tmp_path):
    folder = tiny.with_tokenizer(tmp_path / "m", kind)
    expected = by_tokenizer_json(folder, SAMPLE)
    path = shutil.move(to_gguf(folder), folder)
    tiny.write_tokenizer(folder)  # The one beside the GGUF is now another.
    tokenizer = models.load(path).tokenizer
    assert tokenizer.encode(SAMPLE) == expected
    assert tokenizer.inner.decode(expected).lstrip() == SAMPLE


@pytest.mark.peers
@pytest.mark.parametrize("kind", tiny.TOKENIZERS)
def test_llama_cpp_cuts_text_alike(kind, tmp_path):
    folder = tiny.with_tokenizer(tmp_path / "m", kind)
    (sample := tmp_path / "sample.txt").write_text(SAMPLE)
    printed = peers.llama("tokenize", "-m", to_gguf(folder), "-f", sample, "--ids").stdout
    assert json.loads(printed) == by_tokenizer_json(folder, SAMPLE)


def test_special_tokens_are_gathered_from_every_file(with_added_tokens):
    path = to_gguf(with_added_tokens)
    keys = tokenizer_keys(path)
    assert keys["tokens"][316:318] == ["<done>", "<think>"]
    assert keys["token_type"][316:319] == [
        gguf.TokenType[name] for name in ("CONTROL", "USER_DEFINED", "UNUSED")
    ]
    assert keys["eos_token_id"] == 316 and {keys["eot_token_id"], keys["eom_token_id"]} == {0, 7}
    assert keys["padding_token_id"] == 5 and keys["add_eos_token"] is False
    for source in (with_added_tokens, path):
        tokenizer = models.load(source).tokenizer
        assert set(tokenizer.ends) == {0, 7, 316}
        assert tokenizer.encode("<think><done>") == [317, 316]


@pytest.mark.peers
def test_added_tokens_are_those_of_transformers_and_llama_cpp(with_added_tokens):
    import transformers

    text = "the <think> of<done> Software"
    expected = transformers.AutoTokenizer.from_pretrained(with_added_tokens).encode(text)
    assert models.load(with_added_tokens).tokenizer.encode(text) == expected
    printed = peers.llama("tokenize", "-m", to_gguf(with_added_tokens), "-p", text, "--ids")
    assert json.loads(printed.stdout) == expected
    assert all(f"EOG token             = {token} " in printed.stderr for token in (0, 7, 316))


def test_ids_that_name_no_token_are_left_out(tmp_path):
    folder = tiny.llama(tmp_path / "m", eos_token_id=-1, bos_token_id=10**6, pad_token_id=-100)
    assert models.load(folder).tokenizer.ends == ()
    assert not [key for key in tokenizer_keys(to_gguf(folder)) if key.endswith("_id")]


def test_a_fourth_end_token_is_not_lost_in_silence(tmp_path):

    folder = tiny.llama(tmp_path, eos_token_id=[1, 0, 2, 3, 4])
    # llama.cpp knows token 0 by its text, so that one needs no key.
    with pytest.warns(UserWarning, match=r"will not stop on the ids \[4\]"):
        as_gguf(reading.read(folder))


@pytest.mark.parametrize(
    "change",
    [{"normalizer": {"type": "Lowercase"}}, {"pre_tokenizer": {"type": "Whitespace"}}],
    ids=str,
)
@pytest.mark.parametrize("kind", ["tekken", "sentencepiece"])
def test_a_tokenizer_that_gguf_would_change_is_refused(kind, change, tmp_path):
    folder = tiny.with_tokenizer(tmp_path / "m", kind)
    tiny.update_json(folder / "tokenizer.json", **change)
    assert "convert_hf_to_gguf.py" in refusal("convert", folder, "-o", tmp_path / "m.gguf")


@pytest.mark.parametrize("added", [[1], {"x": {}}, {"316": {"content": 3}}], ids=str)
def test_damaged_added_tokens_are_named(added, tmp_path):
    tiny.update_json(tiny.llama(tmp_path) / "tokenizer_config.json", added_tokens_decoder=added)
    assert "added tokens in tokenizer_config.json" in refusal("generate", tmp_path, "-p", "the")
