"""Whole journeys on tiny models: load, adapt, train, merge, save, and load again."""

import json
import shutil

import jax
import numpy as np
import optax
import pytest

import gizquant_jax as gq
from gizquant_jax import _trees, models
from gizquant_jax.training import init_adapters, merge_adapters, with_adapters
from tests.support import tiny
from tests.support.architectures import (
    CASES,
    LLAMA3,
    OWN_RAMP,
    log_probabilities_by_llama_cpp,
    logits_by_transformers,
)
from tests.support.helpers import assert_same, distance, formats_in, gaussian, run

TOKENS = np.arange(100, 132)[None]
EXPORTED = ["gpt2", "llama", "qwen2", "qwen3", "mixtral", "qwen3_moe"]


def converted(source, output, format):
    run("convert", source, "-o", output, "-f", format)
    return models.load(output)


def saved(model, path, **options):
    model.save(path, **options)
    return models.load(path)


def assert_close(params, wanted, tolerance=0):
    found, wanted = (_trees.flatten(gq.dequantize(tree))[0] for tree in (params, wanted))
    assert found.keys() == wanted.keys()
    assert max(distance(found[name], wanted[name]) for name in found) <= tolerance


def loss_of(logits):
    return float(
        optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], TOKENS[:, 1:]).mean()
    )


def trained_adapters(model):
    def loss(adapters, params):
        logits = with_adapters(model.apply)(params, adapters, TOKENS)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], TOKENS[:, 1:]).mean()

    adapters, gradient = init_adapters(model.params, jax.random.key(0), 4), jax.jit(jax.grad(loss))
    for _ in range(3):
        signs = jax.tree.map(np.sign, gradient(adapters, model.params))
        adapters = jax.tree.map(
            lambda value, sign: np.asarray(value) - 5e-5 * sign, adapters, signs
        )
    return adapters


@pytest.mark.parametrize(
    ("model_type", "start", "format"),
    [
        ("llama", "base", "q4"),
        pytest.param("llama", "base.gguf", "q8_0", marks=pytest.mark.slow),
        pytest.param("gpt2", "base.gguf", "k4", marks=pytest.mark.slow),
        pytest.param("mixtral", "base", "int4", marks=pytest.mark.slow),
    ],
)
@pytest.mark.sample(1)
def test_a_fine_tune_survives_merging_and_each_container(model_type, start, format, tmp_path):
    base = converted(tiny.model(tmp_path / "float", model_type), tmp_path / start, format)
    gq.save(tmp_path / "adapters.safetensors", trained_adapters(base))
    adapters = gq.load(tmp_path / "adapters.safetensors")
    before = base.logits(TOKENS)
    wanted = jax.jit(with_adapters(base.apply))(base.params, adapters, TOKENS)
    gain = loss_of(before) - loss_of(wanted)
    assert gain > 0.005

    merged = base.with_params(merge_adapters(base.params, adapters))
    in_folder = saved(merged, tmp_path / "tuned")
    assert_same(in_folder.params, merged.params)
    with pytest.warns(gq.DenseWarning, match="written as floats"):
        in_gguf = saved(in_folder, tmp_path / "tuned.gguf")
    for model in (merged, in_folder, in_gguf, saved(in_gguf, tmp_path / "again")):
        logits = model.logits(TOKENS)
        assert loss_of(before) - loss_of(logits) == pytest.approx(gain, rel=0.05)
        assert distance(logits - before, wanted - before) < 0.25


@pytest.mark.parametrize("case", EXPORTED)
def test_params_are_the_same_in_each_container(case, tmp_path):
    model_type, options = CASES[case]
    original = models.load(folder := tiny.model(tmp_path / "float", model_type, **options))
    from_gguf = converted(folder, tmp_path / "converted.gguf", "keep")
    shutil.rmtree(folder)  # Saving needs none of the files that a model came from.
    (tmp_path / "converted.gguf").unlink()
    assert_close(from_gguf.params, original.params)
    for number, model in enumerate((original, from_gguf)):
        for suffix in ("", ".gguf"):
            again = saved(model, tmp_path / f"{number}{suffix}")
            assert_close(again.params, original.params)
            assert again.tokenizer.encode(tiny.AWKWARD) == original.tokenizer.encode(tiny.AWKWARD)
            assert again.tokenizer.ends == original.tokenizer.ends
            if model_type != "gpt2":
                assert distance(again.config.frequencies, original.config.frequencies) < 1e-6


@pytest.mark.parametrize("family", [pytest.param("gpt2", marks=pytest.mark.slow), "llama"])
@pytest.mark.slow
def test_gguf_s_types_pass_between_containers_exactly(family, request, tmp_path):
    source = request.getfixturevalue(family)
    in_folder = converted(source, tmp_path / "packed", "q4_0")
    in_gguf = converted(source, tmp_path / "packed.gguf", "q4_0")
    assert_close(in_gguf.params, in_folder.params)
    in_folder.save(tmp_path / "saved.gguf")
    assert_same(gq.load(tmp_path / "saved.gguf"), gq.load(tmp_path / "packed.gguf"))
    assert_close(saved(in_gguf, tmp_path / "saved").params, in_folder.params)
    assert "q4_0" in formats_in(tmp_path / "saved").values()


@pytest.mark.slow
def test_a_trellis_in_gguf_s_order_stays_packed_under_a_name_of_its_own(tmp_path):
    folder = tiny.llama(tmp_path / "float", attention_bias=True)
    converted(folder, path := tmp_path / "float.gguf", "keep")
    run("convert", path, "-o", tmp_path / "t4", "-f", "keep", "--rule", "blk.0.attn_q.weight=t4")
    model = models.load(tmp_path / "t4")
    assert model.params["blk"][0]["attn_q_in_pairs.weight"].format == "t4"
    wanted = converted(tmp_path / "t4", tmp_path / "dense", "dense").logits(TOKENS)
    assert distance(model.logits(TOKENS), wanted) < 1e-4
    for name in ("saved", "saved.gguf"):
        with pytest.warns(gq.DenseWarning, match="t4"):
            assert distance(saved(model, tmp_path / name).logits(TOKENS), wanted) < 1e-3


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("output", ["saved", "saved.gguf"])
@pytest.mark.parametrize("metadata", ["folder", "gguf"])
def test_params_saved_as_a_tree_open_as_a_model(family, output, metadata, request, tmp_path):
    original = models.load(source := request.getfixturevalue(family))
    if metadata == "gguf":
        original.save(source := tmp_path / "source.gguf")
    gq.save(path := tmp_path / output, original.params, metadata_from=source)
    assert_close(models.load(path).params, original.params)
    assert_same(gq.load(path, nested=True), original.params)
    assert_same(gq.load(path, like=original.params), original.params)
    halved = jax.tree.map(lambda tensor: np.asarray(tensor) / 2, original.params)
    gq.save(path, halved, overwrite=True)
    assert_close(models.load(path).params, halved)


def test_what_would_not_open_is_not_saved(llama, tmp_path):
    model = models.load(llama)
    model.save(gguf := tmp_path / "source.gguf")
    short = model.params | {"blk": model.params["blk"][:1]}
    broken = model.params | {"output_norm.weight": np.full(tiny.WIDTH, np.nan, "f4")}
    for words, save in {
        "named as in GGUF": lambda path: gq.save(path, gq.load(gguf), metadata_from=llama),
        "as in transformers": lambda path: gq.save(path, gq.load(llama), metadata_from=gguf),
        "no place for config": lambda path: gq.save(
            f"{path}.gguf", gq.load(llama), metadata_from=llama
        ),
        "a folder or a .gguf": lambda path: model.save(f"{path}.safetensors"),
        "lacks the tensor for blk.1": model.with_params(short).save,
        "'output_norm.weight' has NaN": model.with_params(broken).save,
        "from `models.load`": models.Model(model.config, model.params, model.tokenizer).save,
    }.items():
        with pytest.raises(gq.GizquantError, match=words):
            save(tmp_path / "refused")
    assert list(tmp_path.iterdir()) == [gguf]


def test_a_model_is_saved_over_itself_in_its_own_dtype_until_that_would_round(llama, tmp_path):
    def dtypes():
        stored = {tensor.dtype.name for tensor in gq.load(folder).values()}
        return stored, json.loads((folder / "config.json").read_text())["dtype"]

    model = converted(llama, folder := tmp_path / "model", "dense:bfloat16")
    model = model.with_params(jax.tree.map(lambda x: x.astype("bfloat16"), model.params))
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(gq.GizquantError, match="exists"):
        model.save(folder)
    model = saved(saved(model, folder, overwrite=True), folder, overwrite=True)
    assert dtypes() == ({"bfloat16"}, "bfloat16")
    tuned = model.params | {
        "output.weight": model.params["output.weight"].astype("float32") * 1.001
    }
    assert_same(saved(model.with_params(tuned), folder, overwrite=True).params, tuned)
    assert dtypes() == ({"bfloat16", "float32"}, "float32")
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("kind", ["llama-bpe", "sentencepiece"])
def test_the_tokenizer_and_templates_of_a_gguf_reach_a_folder(kind, tmp_path):
    folder = tiny.with_tokenizer(tmp_path / "float", kind)
    templates = {"default": "{{ bos_token }}{{ messages[0].content }}!", "tool_use": "tools"}
    named = [{"name": name, "template": source} for name, source in templates.items()]
    tiny.update_json(folder / "tokenizer_config.json", chat_template=named, add_bos_token=False)
    from_gguf = saved(original := models.load(folder), tmp_path / "m.gguf")
    assert from_gguf.tokenizer.encode("the") == original.tokenizer.encode("the")
    again = saved(from_gguf, tmp_path / "again")
    assert again.tokenizer.encode(tiny.AWKWARD) == from_gguf.tokenizer.encode(tiny.AWKWARD)
    assert again.chat_template().render("Hi") == "<s>Hi!"
    assert (
        json.loads((tmp_path / "again/tokenizer_config.json").read_text())["chat_template"] == named
    )


def test_a_gguf_s_rotary_divisors_become_llama3_s_settings_or_are_refused(tmp_path):
    real = LLAMA3 | {"factor": 32.0, "original_max_position_embeddings": 8192}
    options = {"rope_theta": 5e5, "max_position_embeddings": 131072}
    model = models.load(tiny.llama(tmp_path / "a", rope_scaling=real, **options))
    saved(model, tmp_path / "a.gguf").save(tmp_path / "again")
    written = json.loads((tmp_path / "again/config.json").read_text())["rope_scaling"]
    assert written.pop("rope_type") == "llama3"
    assert written == pytest.approx({key: real[key] for key in written}, rel=1e-4)
    model = models.load(tiny.llama(tmp_path / "b", rope_scaling=OWN_RAMP))
    with pytest.raises(gq.GizquantError, match="rope_scaling; save it as a"):
        saved(model, tmp_path / "b.gguf").save(tmp_path / "refused")


@pytest.mark.peers
@pytest.mark.parametrize("case", EXPORTED)
@pytest.mark.parametrize("start", ["base", "base.gguf"])
@pytest.mark.sample(4)
def test_transformers_and_llama_cpp_run_a_merged_model(case, start, text, tmp_path):
    import transformers

    model_type, options = CASES[case]
    base = converted(
        tiny.model(tmp_path / "float", model_type, **options), tmp_path / start, "q4_0"
    )
    shapes = jax.eval_shape(lambda: init_adapters(base.params, jax.random.key(0)))
    adapters = {name: gaussian(*shapes[name].shape, seed=n) / 20 for n, name in enumerate(shapes)}
    merged = base.with_params(merge_adapters(base.params, adapters, "dense"))
    tokens = merged.tokenizer.encode(tiny.TEXT)[:32]
    logits = merged.logits([tokens])
    merged.save(folder := tmp_path / "tuned")
    assert distance(logits_by_transformers(folder, tokens), logits) < 1e-4
    assert transformers.AutoTokenizer.from_pretrained(folder).encode(tiny.TEXT)[:32] == tokens
    merged.save(path := tmp_path / "tuned.gguf")
    second_half = jax.nn.log_softmax(logits[0, 16:31])
    assert np.abs(log_probabilities_by_llama_cpp(path, text, 32) - second_half).max() < 5e-3
