"""Generating text: the cache, the choice of tokens, chat templates and the command."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import gizquant_jax as gq
from gizquant_jax import models
from gizquant_jax.models import _chat, _sampling
from gizquant_jax.models._chat import ChatTemplate
from tests.support import tiny
from tests.support.helpers import COMMAND, ROOT, distance, refusal, run

TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% generation %}{{ message.role }}: {{ message.content | tojson }}{% endgeneration %}
    {% break %}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""
RENDERED = '<|endoftext|>\nuser: "é <b>"assistant:'


@pytest.fixture
def chat_model(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "chat")
    settings = {"chat_template": TEMPLATE, "bos_token": {"content": "<|endoftext|>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def cached(model):
    return _sampling.CachedDecoder(model.decoder, model.outer, model.params["blk"])


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 40])
def test_pieces_padding_and_a_growing_cache_change_no_logit(window, tmp_path):
    options = {"max_position_embeddings": 600, "sliding_window": window}
    model = models.load(tiny.llama(tmp_path, "mistral", **options))
    tokens = np.random.default_rng(0).integers(tiny.VOCABULARY, size=(2, 430))
    expected, decoder, start = model.logits(tokens), cached(model), 0
    for end in (21, 22, 128, 129, 429, 430):
        assert distance(decoder.extend(tokens[:, start:end]), expected[:, end - 1]) < 1e-5, end
        start = end


def test_padding_may_pass_the_last_position(gpt2):
    model, tokens = models.load(gpt2), np.arange(tiny.CONTEXT)[None]
    decoder = cached(model)
    decoder.extend(tokens[:, :3])
    assert distance(decoder.extend(tokens[:, 3:]), model.logits(tokens)[:, -1]) < 1e-5


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.15, 0.5, 0.05, 0.3]),
        (1, 0.7, [0, 0.625, 0, 0.375]),
        (1, 0.01, [0, 1, 0, 0]),
        (0.5, 0.9, [0, 25 / 34, 0, 9 / 34]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(temperature, top_p, expected):
    draws = (np.arange(1000)[:, None] + 0.5) / 1000
    logits = np.tile(np.log([0.15, 0.5, 0.05, 0.3]), (1000, 1))
    picked = _sampling.pick(logits, temperature, top_p, draws)
    assert np.bincount(picked, minlength=4) / 1000 == pytest.approx(expected, abs=1e-3)


@pytest.mark.filterwarnings("default:--top-p")
def test_the_command_takes_top_p_and_tells_its_speed(gpt2):
    words = "generate", gpt2, "-p", "the", "-n", 8
    greedy = run(*words)
    assert run(*words, "--temperature", 5, "--top-p", 1e-6).stdout == greedy.stdout
    speeds = r"prompt: \d+ tokens, [\d.]+ tokens/s; answer: 7 tokens, [\d.]+ tokens/s\n"
    assert re.fullmatch(speeds, greedy.stderr)
    assert "--top-p has no effect" in run(*words, "--top-p", 0.5).stderr
    assert "top_p" in refusal(*words, "--top-p", "nan")


def test_logits_that_are_not_finite_are_refused(gpt2):
    model = models.load(gpt2)
    spoiled = model.params | {"output_norm.bias": model.params["output_norm.bias"] * np.nan}
    with pytest.raises(gq.GizquantError, match="not finite"):
        list(models.generate(model.with_params(spoiled), "the", max_tokens=1))


@pytest.mark.slow
def test_int8_activations_change_the_model_but_not_the_original(gpt2, text, tmp_path):
    run("convert", gpt2, "-o", tmp_path / "q4")
    words = "eval", tmp_path / "q4", "--against", tmp_path / "q4", "--text", text, "--json"
    assert json.loads(run(*words).stdout)["kl"] == 0
    assert 0 < json.loads(run(*words, "--activations", "int8").stdout)["kl"] < 1e-2
    words = "generate", tmp_path / "q4", "-p", "the", "-n", 2
    assert run(*words, "--activations", "int8").stdout == run(*words).stdout


def test_a_template_is_found_wherever_models_keep_it(chat_model, tmp_path):
    def rendered(source):
        return models.load(source).chat_template().render("é <b>")

    run("convert", chat_model, "-o", tmp_path / "m.gguf", "-f", "keep")
    assert rendered(chat_model) == rendered(tmp_path / "m.gguf") == RENDERED
    templates = {"tool_use": "other", "default": "?" + TEMPLATE}
    tiny.update_json(chat_model / "tokenizer_config.json", chat_template=templates)
    assert rendered(chat_model) == "?" + RENDERED
    for encoding in ("utf-8-sig", "utf-16"):
        windows_text = ("!" + TEMPLATE).replace("\n", "\r\n").encode(encoding)
        (chat_model / "chat_template.jinja").write_bytes(windows_text)
        assert rendered(chat_model) == "!" + RENDERED


@pytest.mark.parametrize("template", [3, [1], {"default": None}, [{"name": "default"}], "\ud800"])
def test_a_template_of_no_known_form_spoils_only_chat(template, chat_model, tmp_path):
    tiny.update_json(chat_model / "tokenizer_config.json", chat_template=template)
    model = models.load(chat_model)
    with pytest.raises(gq.GizquantError, match="chat_template in tokenizer_config"):
        models.generate(model, "the", chat=True)
    assert "chat_template" in refusal("convert", chat_model, "-o", tmp_path / "m.gguf")


def test_chat_continues_the_template_and_stops_on_its_end_token(chat_model):
    model = models.load(chat_model)
    prompt = np.array([model.tokenizer.encode(RENDERED)])
    tokens = [int(token) for [token] in _sampling.sample(cached(model), prompt, 6)]
    words = "generate", chat_model, "--chat", "-p", "é <b>", "-n", 6
    assert f"prompt: {prompt.size} tokens" in run(*words).stderr
    assert "answer: 5 tokens" in run(*words).stderr
    tiny.update_json(chat_model / "generation_config.json", eos_token_id=[0, -1, tokens[2]])
    assert "answer: 2 tokens" in run(*words).stderr


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for n in range(99999) %}{{ 'a' * 999 }}{% endfor %}", "1,000,000 characters"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_stays_in_its_sandbox(source, cause):
    with pytest.raises(gq.GizquantError, match=f"chat template failed .*{cause}"):
        ChatTemplate(source, {}).render("hello")


def test_a_template_cannot_run_for_ever(monkeypatch):
    monkeypatch.setattr(_chat, "MAX_SECONDS", 0.5)
    source = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    with pytest.raises(gq.GizquantError, match=r"takes over 0\.5 seconds"):
        ChatTemplate(source, {}).render("hello")


def test_chat_needs_a_template(gpt2):
    assert "no chat template" in refusal("generate", gpt2, "--chat", "-p", "hello")


@pytest.mark.slow
def test_a_second_run_compiles_nothing(gpt2, tmp_path):
    def programs_after(prompt):
        command = [*COMMAND, "generate", gpt2, "-p", prompt, "-n", "2"]
        environment = os.environ | {
            "XDG_CACHE_HOME": str(tmp_path),
            "JAX_COMPILATION_CACHE_DIR": "",
        }
        subprocess.run(command, env=environment, cwd=ROOT, check=True, capture_output=True)
        return sorted(tmp_path.glob("gizquant/programs/*"))

    assert programs_after("the Software") == programs_after("free of charge, to any person") != []
