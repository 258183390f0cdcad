"""`save` and `load` with safetensors."""

import json
import shutil
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

import gizquant_jax as gq
from tests import oracle
from tests.helpers import OWN, assert_same, dense, distance, gaussian, join_file, split_file, weight

INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize("format", OWN)
def test_numpy_alone_decodes_a_file(format, tmp_path):
    gq.save(path := tmp_path / "m.safetensors", {"w": weight(format)})
    assert distance(oracle.decode(path, "w"), dense(weight(format))) < 1e-6
    assert "w.codes" in dict(safetensors.deserialize(path.read_bytes()))


def test_numpy_alone_decodes_stacks_views_and_padding(tmp_path):
    book = np.linspace(-2, 2.2, 8)
    q = gq.encode(gaussian(2, 10, 7, 13), "q3", (3, 1), codebook=book)
    gq.save(path := tmp_path / "m.safetensors", {"w": q})
    assert distance(oracle.decode(path, "w"), dense(q)) < 1e-6


@pytest.mark.parametrize("name", ["modèle à moi.safetensors", "folder", "M.GGUF"])
def test_a_tree_comes_back_without_a_template(name, tmp_path):
    table = jnp.asarray(gaussian(4, 8), jnp.bfloat16)
    tree = {"layers": [{"w": weight("k4").T}, {"a.b": np.arange(3)}], "table": table, "head": table}
    gq.save(tmp_path / name, tree, shard_size=100)
    assert_same(gq.load(tmp_path / name, nested=True), tree)
    flat = gq.load(tmp_path / name)
    assert flat["head"] is flat["table"] and flat["layers.0.w"].shape == (256, 32)


def test_like_restores_any_pytree(tmp_path):
    model = eqx.nn.MLP(256, 32, 32, 0, key=jax.random.key(0))
    packed = gq.quantize(model, lambda *_: "q4")
    gq.save(tmp_path / "m", packed)
    assert eqx.tree_equal(gq.load(tmp_path / "m", like=model), packed)
    with pytest.raises(gq.GizquantError, match="lacks 1 leaves of `like`"):
        gq.load(tmp_path / "m", like={"other": gaussian(2)})


def test_every_layout_saves_the_same_bytes(tmp_path):
    for layout in ("cpu", "gpu"):
        gq.save(tmp_path / f"{layout}.safetensors", {"w": gq.relayout(weight("q3"), layout)})
    assert (tmp_path / "cpu.safetensors").read_bytes() == (
        tmp_path / "gpu.safetensors"
    ).read_bytes()


def test_output_is_replaced_only_when_asked(tmp_path):
    gq.save(folder := tmp_path / "m", {"a": gaussian(99), "b": gaussian(99)}, shard_size=400)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(gq.GizquantError, match="exists"):
        gq.save(folder, {"c": gaussian(2)})
    gq.save(folder, {"c": gaussian(2)}, overwrite=True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == [
        "m",
        "model.safetensors",
        "notes.txt",
    ]


@pytest.fixture
def shards(tmp_path):
    """A weight whose codes and scales lie in different shards."""
    gq.save(whole := tmp_path / "whole.safetensors", {"w": weight("q4")})
    (folder := tmp_path / "shards").mkdir()
    shutil.copy(whole, folder / "a.safetensors")
    shutil.copy(whole, folder / "b.safetensors")
    save_file({"stray": gaussian(2)}, folder / "stray.safetensors")

    def indexed(**more):
        homes = {
            "w.codes": "a.safetensors",
            "w.scales": "b.safetensors",
            "w.codebook": "b.safetensors",
        }
        text = json.dumps({"weight_map": homes | more}, indent=1).replace("\n", "\r\n")
        (folder / INDEX).write_bytes(text.encode("utf-8-sig"))
        return folder

    return indexed


def test_the_index_rules(shards):
    assert_same(gq.load(shards()), {"w": weight("q4")})
    with pytest.raises(gq.GizquantError, match=r"puts 'v' in a\.safetensors, which lacks"):
        gq.load(shards(v="a.safetensors"))
    with pytest.raises(gq.GizquantError, match=r"c\.safetensors is missing"):
        gq.load(shards(v="c.safetensors"))


def test_an_index_cannot_lead_out_of_its_folder(shards, tmp_path):
    (tmp_path / "shards" / "link.safetensors").symlink_to(tmp_path / "whole.safetensors")
    for name in ("../whole.safetensors", str(tmp_path / "whole.safetensors"), "link.safetensors"):
        with pytest.raises(gq.GizquantError, match="leads out of"):
            gq.load(shards(**{"w.codes": name}))


def test_the_hub_cache_s_links_work(shards, tmp_path):
    blobs = shards().rename(tmp_path / "blobs")
    (snapshot := tmp_path / "snapshots" / "abc").mkdir(parents=True)
    for file in blobs.iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    assert_same(gq.load(snapshot), {"w": weight("q4")})


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version":1', '"version":2', "format version 2"),
        ('"q4"', '"q9"', "'q9' is unknown"),
        ('"stack_dims"', '"gain":2,"stack_dims"', "gain"),
        ("[32,256]", "[64,256]", "w.codes"),
        ("+-", "-+", "other signs"),
    ],
)
def test_an_unknown_description_is_refused(old, new, words, tmp_path):
    gq.save(path := tmp_path / "m.safetensors", {"w": weight("q4")})
    header, data = split_file(path)
    header["__metadata__"]["gizquant"] = header["__metadata__"]["gizquant"].replace(old, new)
    join_file(path, header, data)
    with pytest.raises(gq.GizquantError, match=words):
        gq.load(path)


def test_limits(tmp_path, monkeypatch):
    (path := tmp_path / "m.safetensors").write_bytes((10**9).to_bytes(8, "little") + b"{}")
    with pytest.raises(gq.GizquantError, match="the limit is 100,000,000"):
        gq.load(path)
    save_file({"a": np.zeros([1] * 9), "b": np.zeros(1)}, path)
    with pytest.raises(gq.GizquantError, match="9 axes, and the limit is 8"):
        gq.load(path)
    monkeypatch.setattr("gizquant_jax._io.checkpoint.MAX_TENSORS", 1)
    with pytest.raises(gq.GizquantError, match="2 tensors"):
        gq.load(path)


def test_a_fresh_process_loads_narrow_floats_first(tmp_path):
    gq.save(tmp_path / "m", {"a": jnp.ones(2, jnp.float8_e4m3fn), "b": jnp.ones(2, jnp.bfloat16)})
    program = """import sys, gizquant_jax as gq
print(*(own.dtype for own in gq.load(sys.argv[1]).values()), "torch" in sys.modules)"""
    said = subprocess.check_output([sys.executable, "-c", program, tmp_path / "m"], text=True)
    assert set(said.split()) == {"bfloat16", "float8_e4m3fn", "False"}
