"""An output spoils neither its source nor other files, and inherits nothing of an earlier model."""

import shutil
import stat
from pathlib import Path

import pytest
from safetensors.numpy import save_file

import gizquant_jax as gq
from gizquant_jax._io import atomic
from tests.helpers import assert_same, gaussian, refusal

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
