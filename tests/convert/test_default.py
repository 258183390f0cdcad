"""What `convert` does with no flags: the quick calibration, packed tables and no stored masks."""

import json
import shutil
import weakref

import jax
import numpy as np
import pytest
import tokenizers

import gizquant_jax as gq
from gizquant_jax import models
from gizquant_jax._convert import recode
from gizquant_jax._convert.blockwise import built_in_text, quick
from gizquant_jax._convert.blockwise.disk_model import DiskModel
from gizquant_jax._convert.progress import Progress
from gizquant_jax._core import memory
from gizquant_jax._io import experts, reading
from gizquant_jax._transforms.block_shrinkage import shrunk_blocks
from tests.support import tiny
from tests.support.architectures import LLAMA3
from tests.support.helpers import assert_same, distance, formats_in, refusal, run_as_typed

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture(autouse=True)
def _on_one_device(monkeypatch):
    """Each device would compile its own encoders."""
    monkeypatch.setattr(jax, "local_devices", lambda **_: jax.devices()[:1])


def convert(source, output, *words):
    """The notes of a conversion."""
    return run_as_typed("convert", source, "-o", output, "-q", *words).stderr.splitlines()


def planned(source, output, *words):
    table = run_as_typed("convert", source, "-o", output, "--dry-run", *words).stdout
    return dict(line.split()[:2] for line in table.splitlines())


def on_disk(source):
    return DiskModel.of(experts.stacked(reading.read(source)), Progress(quiet=True))


def with_uneven_inputs(folder):
    """As in a trained model, some channels are far larger than the rest."""
    rng = np.random.default_rng(1)

    def edit(tensors):
        norms = [name for name in tensors if tensors[name].ndim == 1 and name.endswith("weight")]
        gains = rng.lognormal(-0.7, 1, (len(norms), tiny.WIDTH)).astype(np.float32)
        return tensors | dict(zip(norms, gains, strict=True))

    tiny.edit_tensors(folder, edit)
    return folder


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "output", "words"),
    [
        ("gpt2", "out", []),
        slow("gpt2", "out.gguf", []),
        slow("llama", "out", ["--container", "compressed-tensors"]),
        slow("mixtral", "out", []),
    ],
)
def test_the_default_beats_plain_rounding_on_other_text(family, output, words, tmp_path):
    source = with_uneven_inputs(tiny.model(tmp_path / "in", family))
    words = [*words, "--no-embeddings"]  # Plain rounding would get wider ones.
    notes = convert(source, tmp_path / output, *words)
    assert notes == convert(source, tmp_path / f"plain-{output}", "--plain", *words)
    default, plain = (
        models.evaluate(models.load(tmp_path / name), tiny.TEXT, models.load(source)).kl
        for name in (output, f"plain-{output}")
    )
    assert default < 0.8 * plain
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_it_is_repeatable_and_a_stored_copy_of_a_tied_head_matches(gpt2, tmp_path):
    source = with_uneven_inputs(shutil.copytree(gpt2, tmp_path / "in"))
    tiny.edit_tensors(source, lambda tensors: tensors | {HEAD: tensors["wte.weight"]})
    assert "calibrating" in run_as_typed("convert", source, "-o", tmp_path / "first").stderr
    gq.convert(source, tmp_path / "second", quiet=True)
    first = gq.load(tmp_path / "first")
    assert_same(first, gq.load(tmp_path / "second"))
    assert_same(first[HEAD], first["wte.weight"])
    assert not np.array_equal(first[HEAD].codes, gq.encode(gq.load(source)[HEAD], "q6").codes)


@pytest.mark.parametrize("family", ["gpt2", slow("mixtral")])
def test_the_hessians_are_blocks_of_those_of_the_whole_model(family, tmp_path):
    source = with_uneven_inputs(tiny.model(tmp_path / "in", family))
    model, disk_model = models.load(source), on_disk(source)
    names = disk_model.roles.names
    found = quick._measured(disk_model, set(names.values()), 128, tmp_path)
    linears = gq.calibrate(model.apply, model.params, [disk_model.built_in_windows()])
    assert found.files.keys() == {names[part] for part in linears}
    for part, linear in linears.items():
        padding = [(0, 0)] * linear.stack_dims + [(0, -linear.hessian.shape[-1] % 128)] * 2
        whole = np.pad(linear.hessian, padding)
        spans = [slice(start, start + 128) for start in range(0, whole.shape[-1], 128)]
        blocks = np.stack([whole[..., span, span] for span in spans], axis=-3)
        assert distance(found.of(names[part]), shrunk_blocks(blocks, linear.tokens)) < 0.02


def with_a_tokenizer_that_raises(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "missing"))
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer.json"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: tiny.update_json(folder / "config.json", model_type="new"), "model_type"),
        (lambda folder: tiny.update_json(folder / "config.json", n_layer=1), "has no place"),
        (with_a_tokenizer_that_raises, "WordLevel"),
    ],
)
def test_a_model_that_cannot_be_run_is_rounded_plainly(spoil, cause, gpt2, tmp_path):
    spoil(source := shutil.copytree(gpt2, tmp_path / "in"))
    [note] = convert(source, tmp_path / "default")
    assert "rounding plainly" in note and cause in note
    assert convert(source, tmp_path / "planned", "--dry-run") == [note]
    assert convert(source, tmp_path / "plain", "--plain") == []
    assert_same(gq.load(tmp_path / "default"), gq.load(tmp_path / "plain"))


def test_so_is_one_whose_blocks_do_not_fit_into_memory(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "limit", lambda: 1_000_000)
    [note] = convert(gpt2, tmp_path / "out")
    assert "rounding plainly" in note and "running a block takes" in note


def test_so_is_one_whose_activations_overflow(gpt2, tmp_path):
    source, norm = shutil.copytree(gpt2, tmp_path / "in"), "h.1.ln_1.weight"
    tiny.edit_tensors(source, lambda tensors: tensors | {norm: 1e30 * tensors[norm]})
    [note] = convert(source, tmp_path / "out")
    assert "rounding plainly" in note and "'h.1.attn.c_attn.weight' overflow" in note
    name = "h.0.mlp.c_fc.weight"
    assert_same(gq.load(tmp_path / "out")[name], gq.encode(gq.load(gpt2)[name], "q4", 0))


def test_a_dry_run_foresees_that_a_gguf_with_scaled_frequencies_runs(tmp_path):
    source = tiny.llama(tmp_path / "in", rope_scaling=LLAMA3)
    convert(source, floats := tmp_path / "floats.gguf", "-f", "keep")
    assert planned(floats, tmp_path / "out")["output.weight"] == "q6"
    assert "rope_freqs.weight" in formats_in(floats)


def test_plain_is_nearest_rounding_and_excludes_calibration(gpt2, tmp_path):
    convert(gpt2, tmp_path / "out", "--plain")
    name = "h.1.mlp.c_fc.weight"
    assert_same(gq.load(tmp_path / "out")[name], gq.encode(gq.load(gpt2)[name], "q4", 0))
    assert "--plain" in refusal("convert", gpt2, "-o", tmp_path / "x", "--plain", "--calibrate")


@pytest.mark.parametrize(
    ("output", "words", "format"),
    [
        ("out", [], "q6"),
        ("out", ["--plain"], "q8_0"),
        ("out", ["--embeddings"], "q4"),
        ("out", ["--no-embeddings"], "float32"),
        ("out", ["--rule", "*embed*=q8", "--rule", "lm_head.*=q8"], "q8"),
        ("out", ["-f", "t2"], "q4"),
        ("out", ["-f", "t6"], "q8_0"),
        ("out", ["-f", "f16"], "f16"),
        ("out", ["-f", "k4"], "k6"),
        ("out", ["-f", "w4"], "float32"),
        ("out", ["-f", "keep"], "float32"),
        ("out", ["--container", "compressed-tensors"], "float32"),
        ("out.onnx", [], "float32"),
        ("out.gguf", [], "k6"),
        ("out.gguf", ["-f", "mxfp4"], "k6"),
    ],
)
def test_the_format_of_the_embeddings_and_the_head(output, words, format, llama, tmp_path):
    names = ("token_embd.weight", "output.weight") if "gguf" in output else (EMBEDDINGS, HEAD)
    formats = planned(llama, tmp_path / output, *words)
    assert [formats[name] for name in names] == [format, format]


@pytest.mark.parametrize(("kind", "format"), [("ForCausalLM", "q8_0"), ("Model", "float32")])
def test_only_a_language_model_has_its_tables_packed(kind, format, tmp_path):
    source = tiny.llama(tmp_path / "in", model_type="new", architectures=[f"New{kind}"])
    assert planned(source, tmp_path / "out")[EMBEDDINGS] == format


def test_a_quantized_source_is_neither_run_nor_packed_further(gpt2, tmp_path):
    convert(gpt2, source := tmp_path / "in", "--plain", "--no-embeddings")
    assert "calibrating" not in run_as_typed("convert", source, "-o", tmp_path / "out").stderr
    assert_same(gq.load(tmp_path / "out"), gq.load(source))


def test_stored_masks_are_left_out_unless_they_are_to_be_kept(gpt2, tmp_path):
    mask = np.tri(tiny.CONTEXT, dtype=np.float32)[None, None]
    masks = {"h.0.attn.bias": mask, "h.1.attn.bias": mask, "h.1.attn.masked_bias": np.array(-1e4)}
    source = shutil.copytree(gpt2, tmp_path / "in")
    tiny.edit_tensors(source, lambda tensors: tensors | masks)
    [note] = convert(source, tmp_path / "out", "--plain")
    assert "3 tensors" in note and formats_in(tmp_path / "out").keys() == formats_in(gpt2).keys()
    for words in (["-f", "keep"], ["-f", "dense"], ["--rule", "*.attn.*bias=keep"]):
        assert planned(source, tmp_path / "kept", *words).keys() >= masks.keys()
    tiny.update_json(source / "config.json", model_type="new")  # Its `attn.bias` may be learned.
    assert planned(source, tmp_path / "kept").keys() >= masks.keys()


def built_in_text_of(folder, template):
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    windows = on_disk(folder).built_in_windows()
    assert windows.shape == (built_in_text.TOKENS // tiny.CONTEXT, tiny.CONTEXT)
    return models.load(folder).tokenizer.inner.decode(windows.ravel().tolist())


def test_dialogue_is_put_in_the_chat_template_on_a_fixed_date(tmp_path, capsys):
    source = tiny.gpt2(tmp_path)
    template = "[{{ strftime_now('%f') }}]<user>{{ messages[0].content }}<assistant>"
    text = built_in_text_of(source, template)
    assert text.startswith("[2025-01-15]<user>My ") and "?<assistant>That" in text
    assert built_in_text_of(source, None).startswith("Q: My ") and not capsys.readouterr().err
    assert built_in_text_of(source, "{{ raise_exception('no') }}").startswith("Q: My ")
    assert "dialogue is calibrated as plain text" in capsys.readouterr().err


@pytest.mark.slow
def test_a_budget_counts_the_tables_and_is_calibrated(tmp_path):
    source = with_uneven_inputs(tiny.gpt2(tmp_path / "in"))
    for name, words in {"default": [], "plain": ["--plain"]}.items():
        assert convert(source, tmp_path / name, "-f", "q4", "--size", "600kB", *words) == []
        assert sum(file.stat().st_size for file in (tmp_path / name).iterdir()) <= 600_000
    assert formats_in(tmp_path / "default")["wte.weight"].startswith("q")
    default, plain = (
        models.evaluate(models.load(tmp_path / name), tiny.TEXT, models.load(source)).kl
        for name in ("default", "plain")
    )
    assert default < 0.8 * plain


def test_the_head_leaves_memory_with_its_model(llama):
    model = DiskModel.of(reading.read(llama), Progress(quiet=True))
    head = weakref.ref(model.block_at(model.head_index).params["output.weight"])
    assert head() is not None
    del model
    assert head() is None


def test_a_table_measured_in_parts_has_the_error_of_the_whole(monkeypatch):
    w = np.random.default_rng(0).standard_normal((100, 128), np.float32)
    w *= np.geomspace(1, 30, 100, dtype=np.float32)[:, None]
    q = gq.encode(w, "q4")
    monkeypatch.setattr(recode, "_WEIGHTS_AT_ONCE", 40 * 128)
    result = recode.measure(w, q)
    assert result.error == pytest.approx(np.square(gq.decode(q) - w).sum(), rel=1e-4)
    assert result.energy == pytest.approx(np.square(w).sum(), rel=1e-4)
