"""Generating text: the cache, the choice of tokens, chat templates and the command."""

import dataclasses
import functools
import json
import os
import re
import shutil
import subprocess
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gizquant_jax as gq
from gizquant_jax import models
from gizquant_jax._backends.native.linear import suits_int8
from gizquant_jax._core.matrix_view import View
from gizquant_jax.models import _chat
from gizquant_jax.models._cached_decoder import CachedDecoder
from gizquant_jax.models._chat import ChatTemplate
from gizquant_jax.models._compiling import of_head
from gizquant_jax.models._generation_config import choices_of
from gizquant_jax.models._sampling import Sampler
from gizquant_jax.models._stopwatch import Stopwatch
from gizquant_jax.models._token_loop import Runner, State, step
from tests.support import tiny
from tests.support.helpers import (
    COMMAND,
    NEEDS_NATIVE,
    ROOT,
    distance,
    gaussian,
    refusal,
    run,
    sampled,
)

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


def cached(model, format="float32"):
    return CachedDecoder(model.decoder, model.outer, model.params["blk"], cache_format=format)


def logits_after(decoder, model, prompts):
    return jax.jit(model.decoder.head)(model.outer, decoder.read([list(each) for each in prompts]))


def endless(model):
    return dataclasses.replace(model, tokenizer=dataclasses.replace(model.tokenizer, ends=()))


def finished(generation):
    assert "".join(generation) == generation.text
    return generation


@pytest.mark.slow
@pytest.mark.parametrize("window", sampled([None, 40], [40]))
def test_pieces_padding_and_a_growing_cache_change_no_logit(window, tmp_path, monkeypatch):
    monkeypatch.setattr("gizquant_jax.models._cached_decoder._SHORTEST_CACHE", 256)
    options = {"max_position_embeddings": 430, "sliding_window": window}
    model = models.load(tiny.llama(tmp_path, "mistral", **options))
    tokens = np.random.default_rng(0).integers(tiny.VOCABULARY, size=(2, 430))
    expected, decoder, starts = np.asarray(model.logits(tokens)), cached(model), (0, 0)
    for ends in [(21, 3), (22, 4), (128, 30), (429, 31), (430, 90)]:
        prompts = [row[start:end] for row, start, end in zip(tokens, starts, ends, strict=True)]
        wanted = expected[[0, 1], np.subtract(ends, 1)]
        assert distance(logits_after(decoder, model, prompts), wanted) < 1e-5, ends
        starts = ends


def test_padding_may_pass_the_last_position(gpt2):
    model, tokens = models.load(gpt2), np.arange(tiny.CONTEXT)[None]
    decoder = cached(model)
    decoder.read([tokens[0, :3].tolist()])
    assert distance(logits_after(decoder, model, tokens[:, 3:]), model.logits(tokens)[:, -1]) < 1e-5


@pytest.mark.slow
def test_eval_sees_a_cache_as_generation_does(tmp_path):
    model = endless(models.load(tiny.llama(tmp_path, max_position_embeddings=160)))
    generation = finished(models.generate(model, "the", max_tokens=150, cache="q4", temperature=1))
    tokens = [model.tokenizer.encode("the") + generation.tokens]

    def error(cache):
        log_probabilities = np.asarray(jax.nn.log_softmax(model.logits(tokens, cache=cache)))
        found = log_probabilities[0, -151:-1][range(150), generation.tokens]
        return np.abs(found - generation.log_probabilities).max()

    assert 10 * error("q4") < error(None) < 0.5


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.15, 0.5, 0.05, 0.3]),
        ({"top_p": 0.7}, [0, 0.625, 0, 0.375]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"temperature": 0.5, "top_p": 0.9}, [0, 25 / 34, 0, 9 / 34]),
        ({"top_k": 3}, [3 / 19, 10 / 19, 0, 6 / 19]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"min_p": 0.5}, [0, 0.625, 0, 0.375]),
        (
            {"repetition_penalty": 2, "seen": np.tile([False, True, False, False], (20_000, 1))},
            [0.2, 1 / 3, 1 / 15, 0.4],
        ),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(settings, expected):
    logits = np.tile(np.log([0.15, 0.5, 0.05, 0.3]), (20_000, 1))
    picked, _ = jax.jit(Sampler.pick)(Sampler.of(**{"temperature": 1} | settings), logits)
    shares = np.bincount(picked.tokens, minlength=4) / len(logits)
    assert shares == pytest.approx(expected, abs=0.012)
    assert (shares == 0).tolist() == [share == 0 for share in expected]
    np.testing.assert_allclose(picked.log_probabilities, logits[0, picked.tokens], atol=1e-6)


def test_top_k_draws_the_likeliest_tokens_of_a_large_vocabulary():
    logits = gaussian(1031)
    logits[[1030, 7, 72, 137]] = 6, 6.5, 7, 6  # These share a group, or tie, or come last.
    odds = np.where(logits >= np.sort(logits)[-3], np.exp(logits), 0)
    picked, _ = jax.jit(Sampler.pick)(Sampler.of(1, top_k=3), np.tile(logits, (3000, 1)))
    shares = np.bincount(picked.tokens, minlength=len(logits)) / len(picked.tokens)
    assert shares == pytest.approx(odds / odds.sum(), abs=0.03)
    assert np.flatnonzero(shares).tolist() == [7, 72, 137, 1030]


def test_a_batch_of_unequal_prompts_gives_what_each_gives_alone(gpt2):
    model, prompts = endless(models.load(gpt2)), ["the", "The above copyright notice"]
    together = models.generate(model, prompts, max_tokens=8)
    for generation, prompt in zip(together[::-1], prompts[::-1], strict=True):
        alone = finished(models.generate(model, prompt, max_tokens=8))
        assert (finished(generation).tokens, generation.text) == (alone.tokens, alone.text)
        assert generation.log_probabilities == pytest.approx(alone.log_probabilities, abs=1e-4)


@pytest.mark.slow
def test_without_the_native_library_a_token_goes_block_by_block(gpt2, monkeypatch):
    model = endless(models.load(gpt2))
    wanted = finished(models.generate(model, "the", max_tokens=8, temperature=5))
    monkeypatch.setenv("GIZQUANT_IMPLEMENTATION", "xla")
    monkeypatch.delattr(CachedDecoder, "_next_picks")
    found = finished(models.generate(model, "the", max_tokens=8, temperature=5))
    assert found.tokens == wanted.tokens


def test_a_stop_string_ends_the_text_wherever_tokens_are_cut(gpt2):
    model = endless(models.load(gpt2))
    options = {"max_tokens": 8, "temperature": 5}
    whole = finished(models.generate(model, "the", **options)).text
    for start in range(len(whole) - 3):
        stop = whole[start : start + 3]
        cut = finished(models.generate(model, "the", stop=[stop, whole[-2:] + "never"], **options))
        assert cut.text == whole[: whole.index(stop)]
    assert (
        finished(models.generate(model, "the", stop=whole[-2:] + "never", **options)).text == whole
    )


def test_generation_config_decides_what_the_caller_leaves_open(gpt2, tmp_path):
    def tokens(folder, **options):
        return finished(models.generate(endless(models.load(folder)), "the", **options)).tokens

    folder = shutil.copytree(gpt2, tmp_path / "m")
    path = folder / "generation_config.json"
    tiny.update_json(path, temperature=5, repetition_penalty=9, max_new_tokens=8)
    greedy, penalized = tokens(gpt2, max_tokens=8), tokens(gpt2, max_tokens=8, repetition_penalty=9)
    assert tokens(folder) == penalized != greedy
    assert (
        tokens(folder, repetition_penalty=1)
        == tokens(folder, max_tokens=8, generation_config=False)
        == greedy
    )
    tiny.update_json(path, do_sample=True, repetition_penalty=1)
    assert tokens(folder) == tokens(gpt2, max_tokens=8, temperature=5, top_k=50) != greedy
    assert tokens(folder, temperature=0) == greedy
    for key, value in [
        ("num_beams", 4),
        ("typical_p", 0.5),
        ("top_k", "many"),
        ("bad_words_ids", [[1]]),
    ]:
        path.write_text(json.dumps({"do_sample": True, key: value}))
        with pytest.raises(gq.GizquantError, match=f"generation_config.json's {key} = "):
            tokens(folder)


def test_a_gguf_s_sampling_keys_decide_likewise(gpt2, tmp_path):
    def choices(chosen=(), **keys):
        keys = {f"general.sampling.{key}": ([], value) for key, value in keys.items()}
        origin = dataclasses.replace(model.origin, gguf_keys=model.origin.gguf_keys | keys)
        return choices_of(dataclasses.replace(model, origin=origin), True, **dict(chosen))

    models.load(gpt2).save(tmp_path / "m.gguf")
    model = models.load(tmp_path / "m.gguf")
    assert choices().temperature == 0
    found = choices(temp=0.5, top_p=0.75, penalty_repeat=2.0, penalty_last_n=-1)
    assert (found.temperature, found.top_k, found.top_p) == (0.5, 0, 0.75)
    assert found.repetition_penalty == 2
    found = choices({"temperature": 0, "repetition_penalty": 3}, temp=1.0, penalty_repeat=2.0)
    assert (found.temperature, found.repetition_penalty) == (0, 3)
    for keys, message in [
        ({"temp": -1.0}, "general.sampling.temp = "),
        ({"temp": 1.0, "mirostat": 2}, "general.sampling.mirostat = "),
        ({"penalty_repeat": 2.0}, "general.sampling.penalty_last_n = 64"),
    ]:
        with pytest.raises(gq.GizquantError, match=message):
            choices(**keys)


def test_the_likeliest_token_is_found_among_logits_that_the_same_program_caps():
    def pick(x):
        return Sampler.of().pick(30 * jnp.tanh(x / 30))[0].tokens

    x = gaussian(2, 320)  # For so few, XLA would compute the cap twice.
    assert jax.jit(pick)(x).tolist() == x.argmax(axis=-1).tolist()


@pytest.mark.slow
def test_an_accelerator_s_step_is_one_program_in_bfloat16(llama):
    model = models.load(llama)
    runner, zero = Runner(model.decoder, None, None, "xla", on_cpu=False), np.zeros(1, np.int32)
    caches = [model.decoder.cache(layer, 1, 128, "q8") for layer in range(model.config.layers)]
    state = State(caches, Sampler.of(), zero + 5, zero, np.zeros(1, bool))
    program = jax.jit(functools.partial(step, runner))
    _, picked = program(model.outer, model.params["blk"], state)
    wanted = jax.nn.log_softmax(model.logits([[5]])[0, 0]).max()
    assert 0 < abs(picked.log_probabilities[0] - wanted) < 0.05
    packed = jax.tree.map(lambda w: gq.encode(w) if w.ndim == 2 else w, model.params["blk"])
    lowered = program.trace(model.outer, packed, state).lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in lowered and "@gizquant" not in lowered


def test_dense_16_bit_weights_keep_their_dtype_and_their_logits(llama, tmp_path):
    run("convert", llama, "-o", tmp_path / "m", "-f", "dense:bfloat16")
    model, tokens = models.load(tmp_path / "m"), np.arange(7)[None]
    assert model.params["blk"][0]["ffn_up.weight"].dtype == "bfloat16"
    widened = jax.tree.map(np.float32, model.params)
    assert distance(model.logits(tokens), jax.jit(model.apply)(widened, tokens)) < 1e-5
    assert models.evaluate(model, "the Software", tmp_path / "m").kl == 0


def test_a_stopwatch_counts_nested_compiling_once():
    @jax.jit
    def inner(x):
        time.sleep(0.05)  # Only tracing runs this.
        return x + 1

    outer = jax.jit(lambda x: inner(x) * 2)
    with Stopwatch() as first:
        outer(np.float32(1))
    with Stopwatch() as second:
        outer(np.float32(1))
    assert first.compiling_seconds > 0.05 and first.running_seconds > 0
    assert second.compiling_seconds == 0 < second.running_seconds


@pytest.mark.filterwarnings("default:--top-p")
def test_the_command_takes_top_p_and_tells_its_speed(gpt2):
    words = "generate", gpt2, "-p", "the", "-n", 8
    greedy = run(*words)
    assert run(*words, "--temperature", 5, "--top-p", 1e-6).stdout == greedy.stdout
    speeds = r"prompt: \d+ tokens, [\d.]+ tokens/s; answer: 7 tokens, [\d.]+ tokens/s; "
    assert re.fullmatch(speeds + r"compiling: [\d.]+ s\n", greedy.stderr)
    assert "--top-p has no effect" in run(*words, "--top-p", 0.5).stderr
    assert "top_p" in refusal(*words, "--top-p", "nan")


def test_logits_that_are_not_finite_are_refused(gpt2):
    model = models.load(gpt2)
    spoiled = model.params | {"output_norm.bias": model.params["output_norm.bias"] * np.nan}
    with pytest.raises(gq.GizquantError, match="not finite"):
        list(models.generate(model.with_params(spoiled), "the", max_tokens=1))


@pytest.mark.slow
@NEEDS_NATIVE
def test_int8_activations_change_the_model_but_not_the_original(gpt2, text, tmp_path):
    def kl(model, *options):
        words = "eval", model, "--against", model, "--text", text, "--json", *options
        return json.loads(run(*words).stdout)["kl"]

    for format in ("q4", "nf4"):
        run("convert", gpt2, "-o", tmp_path / format, "-f", format)
    assert 0 == kl(tmp_path / "q4", "--activations", "float") < kl(tmp_path / "q4") < 1e-2
    # INT8 would be no faster for these levels.
    assert 0 == kl(tmp_path / "nf4") < kl(tmp_path / "nf4", "--activations", "int8") < 1e-2


def test_a_head_takes_int8_activations_unless_they_would_round_its_codebook():
    w = gaussian(16, 128)
    plain, calibrated = gq.encode(w, "q6"), gq.encode(w, "q6", hessian=np.eye(128)[None])
    assert of_head(None, {"head": plain}) == "float"
    assert of_head("int8", {"head": plain}) == "int8"
    assert of_head(None, {"embeddings": plain, "head": calibrated}) is None
    assert of_head("float", {"head": calibrated}) == "float"


@pytest.mark.parametrize(
    ("format", "suits"),
    [("k4", True), ("q8_0", True), ("int4:block_size=128", False), ("f8", False)],
)
def test_unrotated_formats_take_int8_activations_only_in_short_groups(format, suits):
    q = gq.formats.parse_format(format).abstract(View((16, 256), (1,)), "float32")
    assert suits_int8(q) == suits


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
    tokens = finished(models.generate(model, RENDERED, max_tokens=6)).tokens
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
