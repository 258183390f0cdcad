"""An output spoils neither its source nor other files, and inherits nothing of an earlier model."""

import json
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import gizquant_jax as gq
from gizquant_jax._io import atomic, reading
from tests.support import tiny
from tests.support.helpers import EVERY, assert_same, gaussian, random_weight, refusal, run, weight

TREE = {"a": gaussian(8), "b": gaussian(8, seed=1)}
USER_FILES = {"notes.txt", "my_config.json", "tokenizer_notes.md"}


def model(folder, *sidecars):
    folder.mkdir()
    save_file(TREE, folder / "model.safetensors")
    for name in sidecars:
        (folder / name).write_text("{}")
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names_in(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize("output", ["real", "real/model.safetensors", "alias", "view"])
def test_the_source_is_known_under_any_name(link, output, tmp_path):
    real = model(tmp_path / "real")
    (tmp_path / "alias").symlink_to(real)
    (tmp_path / "view").mkdir()
    link(tmp_path / "view" / "model.safetensors", real / "model.safetensors")
    before = contents(tmp_path)
    said = refusal(
        "convert", tmp_path / "view", "-o", tmp_path / output, "--overwrite", "-f", "keep"
    )
    assert "is the source itself" in said
    assert contents(tmp_path) == before


def test_a_file_written_beside_the_output_spares_the_source(tmp_path):
    (data := tmp_path / "m.onnx.data").write_text("the only weights")
    for overwrite, words in ((True, "the source itself"), (False, "exists")):
        with (
            pytest.raises(gq.GizquantError, match=words),
            atomic.staged(tmp_path / "m.onnx", False, overwrite, [data] * overwrite) as stage,
        ):
            stage.write_text("graph")
            stage.with_name(data.name).write_text("other weights")
    assert contents(tmp_path) == {data: b"the only weights"}


def test_the_given_name_chooses_the_container(tmp_path):
    gq.save(v1 := tmp_path / "v1.safetensors", TREE)
    (current := tmp_path / "cur.gguf").symlink_to(v1)
    gq.save(current, {"c": gaussian(2)}, overwrite=True)
    assert current.read_bytes().startswith(b"GGUF")
    assert_same(gq.load(v1), TREE)

    (folder := tmp_path / "v2.gguf").mkdir()
    (tmp_path / "latest").symlink_to(folder)
    gq.save(tmp_path / "latest", TREE)
    assert names_in(folder) == {"model.safetensors"}


def test_a_link_to_the_same_container_is_written_through(tmp_path):
    gq.save(v1 := tmp_path / "v1.gguf", TREE)
    v1.chmod(0o600)
    (current := tmp_path / "cur.gguf").symlink_to(v1)
    gq.save(current, {"c": gaussian(2)}, overwrite=True)
    assert current.is_symlink() and list(gq.load(v1)) == ["c"]
    assert stat.S_IMODE(v1.stat().st_mode) == 0o600


@pytest.mark.parametrize("earlier", ["ours", "sharded", "another program's"])
def test_overwriting_removes_the_earlier_model_and_nothing_else(earlier, tmp_path):
    first = model(tmp_path / "first", "config.json", "tokenizer.json", "LICENSE")
    output = tmp_path / "out"
    if earlier == "another program's":
        shutil.copytree(first, output)
    else:
        (first / "unusual.tiktoken").touch()
        gq.save(output, TREE, metadata_from=first, shard_size=1 if earlier == "sharded" else 1000)
    for name in USER_FILES:
        (output / name).write_text("{}")
    output.chmod(0o710)
    gq.save(output, TREE, metadata_from=model(tmp_path / "second", "config.json"), overwrite=True)
    assert names_in(output) == {"model.safetensors", "config.json", *USER_FILES}
    assert stat.S_IMODE(output.stat().st_mode) == 0o710


def test_a_config_that_the_user_added_stays(tmp_path):
    (output := tmp_path / "out").mkdir()
    (output / "config.json").write_text("{}")
    for _ in range(2):
        gq.save(output, TREE, overwrite=True)
        assert names_in(output) == {"model.safetensors", "config.json"}


@pytest.mark.parametrize("earlier", ["ours", "sharded", "another program's", "links"])
def test_saving_weights_deletes_nothing_else(earlier, tmp_path):
    first = model(tmp_path / "first", "config.json", "tokenizer.json", "LICENSE", "README.md")
    output = tmp_path / "out"
    if earlier == "another program's":
        shutil.copytree(first, output)
    elif earlier == "links":
        shutil.copytree(first, output, copy_function=lambda old, new: Path(new).symlink_to(old))
    else:
        gq.save(output, TREE, metadata_from=first, shard_size=1 if earlier == "sharded" else 1000)
    others = {name for name in names_in(output) if "safetensors" not in name}
    before = contents(first)
    for tree in (gq.load(output), {"a": weight("q4")}, TREE):
        gq.save(output, tree, overwrite=True)
        assert names_in(output) == {"model.safetensors", *others}
        assert_same(gq.load(output), tree)
    assert all((output / name).read_text().strip() == "{}" for name in others)
    assert contents(first) == before


def test_saving_a_gguf_s_weights_back_keeps_its_keys(gpt2, tmp_path):
    run("convert", gpt2, "-o", file := tmp_path / "m.gguf", "-f", "keep")
    run("convert", file, "-o", folder := tmp_path / "folder", "-f", "keep")
    for output in (file, folder):
        keys = reading.read(output).gguf_keys
        gq.save(output, gq.load(output), overwrite=True)
        assert reading.read(output).gguf_keys == keys and "tokenizer.ggml.tokens" in keys
        gq.save(output, TREE, overwrite=True)
        assert "tokenizer.ggml.tokens" not in reading.read(output).gguf_keys


@pytest.mark.parametrize("name", [".", "model.safetensors"])
def test_a_config_that_stays_tells_the_truth(name, tmp_path):
    folder = model(tmp_path / "m")
    own = {"model_type": "gpt2", "text_config": {"layers": 2}}
    gptq = {"quantization_config": {"quant_method": "gptq"}}
    stale = own | gptq | {"text_config": own["text_config"] | gptq, "transformers_weights": "old"}
    (config := folder / "config.json").write_text(json.dumps(stale))
    gq.save(folder / name, {"w": weight("q4")}, overwrite=True)
    assert json.loads(config.read_text())["quantization_config"] == {"quant_method": "gizquant"}
    assert reading.read(folder).config == own
    gq.save(folder / name, TREE, overwrite=True)
    assert json.loads(config.read_text()) == own


@pytest.mark.parametrize("weights", ["pytorch_model.bin", "flax_model.msgpack", "old.gguf", None])
@pytest.mark.parametrize(
    "leftover", ["generation_config.json", "added_tokens.json", "chat_template.jinja"]
)
def test_no_old_file_shapes_a_new_model(weights, leftover, gpt2, tmp_path):
    gq.save(output := tmp_path / "out", TREE)
    if weights:
        (output / "model.safetensors").rename(output / weights)
    (output / leftover).write_text("{}")
    before = contents(tmp_path)
    assert leftover in refusal("convert", gpt2, "-o", output, "--overwrite", "-f", "keep")
    with pytest.raises(gq.GizquantError, match=leftover):
        gq.save(output, TREE, metadata_from=gpt2, overwrite=True)
    assert contents(tmp_path) == before


def test_a_conversion_of_bare_weights_inherits_nothing(tmp_path):
    output = model(tmp_path / "out", "config.json", "tokenizer.json")
    run("convert", model(tmp_path / "bare"), "-o", output, "--overwrite", "-f", "keep")
    assert names_in(output) == {"model.safetensors"}


@pytest.mark.parametrize("adapter", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_beside_its_base_is_not_passed_over(adapter, text, tmp_path):
    folder = tiny.gpt2(tmp_path / "tuned")
    (folder / "adapter_config.json").write_text("{}")
    save_file(TREE, folder / adapter)
    for open_folder in (gq.load, gq.models.load):
        with pytest.raises(gq.GizquantError, match="PEFT adapter"):
            open_folder(folder)
    for words in [
        ("inspect", folder),
        ("convert", folder, "-o", tmp_path / "out.gguf"),
        ("generate", folder, "--prompt", "a"),
        ("eval", folder, "--text", text),
    ]:
        assert "PEFT adapter" in refusal(*words)
    with pytest.raises(gq.GizquantError, match=r"adapter_config\.json"):
        gq.save(folder, TREE, overwrite=True)
    run("convert", folder / "model.safetensors", "-o", tmp_path / "base", "-f", "keep")
    assert names_in(tmp_path / "base") == {"model.safetensors", "config.json", "tokenizer.json"}


def test_new_weights_do_not_go_unread_beside_those_of_diffusers(tmp_path):
    save_file(TREE, tmp_path / "diffusion_pytorch_model.safetensors")
    with pytest.raises(gq.GizquantError, match="diffusion_pytorch_model"):
        gq.save(tmp_path, gq.load(tmp_path), overwrite=True)


def test_an_adapter_alone_is_just_tensors(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    save_file(TREE, tmp_path / "adapter_model.safetensors")
    assert_same(gq.load(tmp_path), TREE)


@pytest.mark.peers
def test_transformers_raises_for_a_packed_folder_in_every_format(llama, tmp_path):
    load = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained
    tensors, name = gq.load(llama), "model.layers.0.self_attn.q_proj.weight"
    run("convert", llama, "-o", output := tmp_path / "out")
    with pytest.raises(ValueError, match="gizquant-jax packed these weights"):
        load(output)
    for format in EVERY:
        packed = tensors | {name: random_weight(format, 256, 256)}
        gq.save(output, tensors, overwrite=True)
        gq.save(output, packed, overwrite=True)
        gq.save(tmp_path / "new", packed, metadata_from=llama, overwrite=True)
        for folder in (output, tmp_path / "new"):
            with pytest.raises(ValueError, match="gizquant-jax packed these weights"):
                load(folder)
    gq.save(output, tensors, overwrite=True)
    assert np.array_equal(load(output).state_dict()[name], tensors[name])
