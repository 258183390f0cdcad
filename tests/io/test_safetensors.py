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
from gizquant_jax._io.checkpoint import Entry
from gizquant_jax._io.safetensors import importers
from tests.support import oracle
from tests.support.helpers import (
    OWN,
    assert_same,
    dense,
    distance,
    gaussian,
    join_file,
    split_file,
    weight,
)

INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize("name", ["m", "m.gguf", "m.onnx"])
@pytest.mark.parametrize("with_metadata", [False, True])
def test_the_tree_that_was_saved_comes_back(name, with_metadata, tmp_path):
    leaves = (np.full(2, n, "f4") for n in range(9))
    tree = {
        "fc.weight": next(leaves),
        "blk": [{"q.weight": next(leaves)}, None, {}, (next(leaves), [])],
        "by_number": {0: next(leaves), 1: next(leaves)},
    }
    source = None
    if with_metadata:
        gq.save(source := tmp_path / f"source-{name}", ({"other": next(leaves)},))
    gq.save(tmp_path / name, tree, metadata_from=None if name == "m.onnx" else source)
    assert_same(gq.load(tmp_path / name, nested=True), tree)


@pytest.mark.parametrize("format", OWN)
def test_numpy_alone_decodes_a_file(format, tmp_path):
    gq.save(path := tmp_path / "m.safetensors", {"w": weight(format)})
    assert distance(oracle.decode(path, "w"), dense(weight(format))) < 1e-6
    assert "w.codes" in dict(safetensors.deserialize(path.read_bytes()))


def test_numpy_alone_decodes_stacks_views_and_padding(tmp_path):
    codebook = np.linspace(-2, 2.2, 8)
    q = gq.encode(gaussian(2, 10, 7, 13), "q3", (3, 1), codebook=codebook)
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
        shard_of = {
            "w.codes": "a.safetensors",
            "w.scales": "b.safetensors",
            "w.codebook": "b.safetensors",
        }
        text = json.dumps({"weight_map": shard_of | more}, indent=1).replace("\n", "\r\n")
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
print(*(leaf.dtype for leaf in gq.load(sys.argv[1]).values()), "torch" in sys.modules)"""
    said = subprocess.check_output([sys.executable, "-c", program, tmp_path / "m"], text=True)
    assert set(said.split()) == {"bfloat16", "float8_e4m3fn", "False"}


@pytest.mark.parametrize("name", ["m.safetensors", "m.gguf"])
def test_leaves_of_another_dtype_are_saved_only_unchanged(name, tmp_path):
    q = weight("k4")
    widened = q.replace(scales=np.asarray(q.scales, np.float32))
    gq.save(tmp_path / name, {"w": widened})
    assert_same(gq.load(tmp_path / name), {"w": q})
    trained = widened.replace(scales=widened.scales * 1.0001)
    with pytest.raises(gq.GizquantError, match=r"'w': its scales are float32.*astype\('float16'"):
        gq.save(tmp_path / name, {"w": trained}, overwrite=True)


def test_rng_keys_come_back_as_keys(tmp_path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # It can lag behind jax.

    def make():
        rngs = nnx.Rngs(0, dropout=jax.random.key(1, impl="rbg"))
        return nnx.state((nnx.Dropout(0.5, rngs=rngs), rngs))

    gq.save(tmp_path / "m", state := make())
    for tree in (gq.load(tmp_path / "m", like=jax.eval_shape(make)), gq.load(tmp_path / "m")):
        pairs = list(zip(jax.tree.leaves(tree), jax.tree.leaves(state), strict=True))
        assert all(loaded.dtype == saved.dtype and loaded == saved for loaded, saved in pairs)
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(state)} >= {"key<fry>", "key<rbg>"}


def write_layer(folder, tensors, config=None):
    save_file(
        {f"fc.{name}": array for name, array in tensors.items()}, folder / "model.safetensors"
    )
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))


def zeros(dtype, *shape):
    return np.zeros(shape or (8, 8), jnp.dtype(dtype))


FLOATS = zeros("float16")
FP8 = zeros("float8_e4m3fn")


@pytest.mark.parametrize(
    ("method", "tensors"),
    [
        ("GPTQ", {"qweight": zeros("int32", 1, 8), "scales": FLOATS}),
        ("AWQ", {"qweight": zeros("int32", 8, 1), "scales": FLOATS}),
        ("compressed-tensors", {"weight_packed": zeros("int32"), "weight_scale": FLOATS}),
        ("compressed-tensors", {"weight": zeros("int8"), "weight_scale": FLOATS}),
        ("scaled FP8", {"weight": FP8, "scale_weight": FLOATS}),
        ("scaled FP8", {"in_proj_weight": FP8, "in_proj_weight_scale": FLOATS}),
        ("block FP8", {"weight": FP8, "weight_scale_inv": FLOATS}),
        ("MXFP4", {"up_blocks": zeros("uint8"), "up_scales": zeros("uint8")}),
        ("NVFP4", {"weight": zeros("uint8"), "weight_scale": FP8, "weight_scale_2": FLOATS}),
        ("bitsandbytes", {"weight": FLOATS, "weight.quant_state.bitsandbytes__nf4": FLOATS}),
        ("bitsandbytes", {"weight": zeros("int8"), "SCB": FLOATS}),
        ("MLX", {"weight": zeros("uint32"), "scales": FLOATS, "biases": FLOATS}),
        ("EXL3", {"trellis": zeros("int16")}),
        ("nvfp4", {"weight": FP8, "comfy_quant": np.frombuffer(b'{"format": "nvfp4"}', "u1")}),
    ],
)
def test_quantized_tensors_are_refused_by_name(method, tensors, tmp_path):
    write_layer(tmp_path, tensors)
    with pytest.raises(gq.GizquantError, match=f"already quantized.*{method}"):
        gq.load(tmp_path)


@pytest.mark.parametrize(
    ("method", "config"),
    [
        ("novel", {"quantization_config": {"quant_method": "novel"}}),
        ("fp8", {"text_config": {"quantization_config": {"quant_method": "fp8"}}}),
        ("bitsandbytes", {"quantization_config": {"load_in_8bit": True}}),
        ("MLX", {"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}),
    ],
)
def test_a_quantized_config_is_refused_by_name(method, config, tmp_path):
    write_layer(tmp_path, {"weight": FLOATS}, config)
    with pytest.raises(gq.GizquantError, match=f"already quantized with {method}"):
        gq.load(tmp_path)


def test_what_only_looks_quantized_loads(tmp_path):
    plain = {"position_ids": zeros("int32"), "logit_scale": FLOATS, "up.weight": FP8}
    write_layer(tmp_path, plain, {"quantization_config": None})
    assert len(gq.load(tmp_path)) == 3
    gq.save(tmp_path / "ours", tree := {"weight": FP8, "weight_scale_inv": FLOATS})
    assert_same(gq.load(tmp_path / "ours"), tree)


def test_an_importer_sees_the_config_and_the_tensors(tmp_path, monkeypatch):
    class Scaled:
        def detect(self, config, tensors):
            return "gain" in config and "fc.weight_scale" in tensors

        def from_tensors(self, config, tensors):
            return {"fc.weight": Entry.of(tensors["fc.weight_scale"].read() + config["gain"])}

    write_layer(tmp_path, {"weight": FP8, "weight_scale": FLOATS}, {"gain": 2})
    monkeypatch.setattr(importers, "IMPORTERS", [*importers.IMPORTERS, Scaled()])
    assert_same(gq.load(tmp_path), {"fc.weight": FLOATS + 2})


def test_a_stale_index_loses_as_in_transformers(shards):
    folder = shards()
    save_file({"new": gaussian(2)}, folder / "model.safetensors")
    assert list(gq.load(folder)) == ["new"]
    assert list(gq.load(folder / INDEX)) == ["w"]
    (folder / "config.json").write_text('{"transformers_weights": "stray.safetensors"}')
    assert list(gq.load(folder)) == ["stray"]
    gq.save(folder / "copy", gq.load(folder), metadata_from=folder)
    assert list(gq.load(folder / "copy")) == ["stray"]


def test_odd_paths_get_our_own_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gq.GizquantError, match="no such file"):
        gq.load("~nobody_here/x")
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(gq.GizquantError, match="loop of links"):
        gq.load("loop")
    for output in ("loop", "loop/m.gguf"):
        with pytest.raises(gq.GizquantError, match="loop of links"):
            gq.save(output, {"a": gaussian(2)}, overwrite=True)
    (tmp_path / INDEX).write_text('{"weight_map": {"a": "loop"}}')
    with pytest.raises(gq.GizquantError, match="loop is missing"):
        gq.load(tmp_path)
