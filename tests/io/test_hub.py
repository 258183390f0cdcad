"""Hub ids, through huggingface_hub's own code and a hub on the loopback address."""

import hashlib
import http.server
import json
import re
import threading
import urllib.parse

import gguf
import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants, hf_api
from safetensors.numpy import save

import gizquant_jax as gq
from gizquant_jax._io import reading
from tests.support import hub_layers
from tests.support.gguf_files import write as write_gguf
from tests.support.helpers import assert_same, gaussian

TENSORS = {"a": gaussian(3), "b": gaussian(5)}
GATE = "Access to this model is restricted. You must accept its licence."


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.revisions`, and counts in `server.sent` the bytes of each file."""

    def log_message(self, *_):
        pass

    def reply(self, status, body, **headers):
        self.send_response(status)
        for key, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        groups = re.fullmatch(pattern, self.path.partition("?")[0]).groups("")
        repository, action, revision, name = map(urllib.parse.unquote, groups)
        if (repository, revision or "main") not in self.server.revisions:
            return self.reply(404, b"", X_Error_Code="RepoNotFound")
        commit, files = self.server.revisions[repository, revision or "main"]
        if action == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(data), "oid": digest(data)}
                for path, data in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if action != "resolve":
            siblings = [{"rfilename": path} for path in files]
            info = {"id": repository, "sha": commit, "siblings": siblings}
            return self.reply(200, json.dumps(info).encode())
        if "gated" in repository:
            return self.reply(403, b"", X_Error_Code="GatedRepo", X_Error_Message=GATE)
        data, status = files[name], 200
        if limits := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            data, status = data[int(limits[1]) : int(limits[2]) + 1], 206
        if self.command == "GET":
            self.server.sent[name] = self.server.sent.get(name, 0) + len(data)
        return self.reply(status, data, ETag=f'"{digest(files[name])}"', X_Repo_Commit=commit)

    do_HEAD = do_GET


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.revisions, self.sent = {}, {}

    def publish(self, repository, files, revision="main"):
        commit = digest(revision.encode())
        self.revisions[repository, revision] = self.revisions[repository, commit] = commit, files


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        huggingface_hub.close_session()
        server.shutdown()


def sharded(tensors=TENSORS, stem="model", index="model.safetensors.index.json", folder=""):
    shard_of = {
        name: f"{stem}-{number:05}-of-{len(tensors):05}.safetensors"
        for number, name in enumerate(tensors, 1)
    }
    files = {shard_of[name]: save({name: tensor}) for name, tensor in tensors.items()}
    files[index] = json.dumps({"weight_map": shard_of}).encode()
    return {folder + name: data for name, data in files.items()}


def test_shards_in_the_cache_s_shared_store_open_offline_too(hub, tmp_path, monkeypatch):
    shared_blobs = pytest.importorskip("huggingface_hub.utils._shared_blobs")
    hub.publish("me/x", sharded())
    snapshot = reading.read("me/x").files[0].parent
    for shard in snapshot.glob("*.safetensors"):  # As the hub's code does after a Xet download.
        assert shared_blobs.publish_blob_to_shared_store(
            blob_path=str(shard.resolve()),
            xet_hash=hashlib.sha256(shard.read_bytes()).hexdigest(),
            cache_dir=tmp_path / "cache",
            expected_size=shard.stat().st_size,
        )
        assert shard.resolve().is_relative_to(tmp_path / "cache" / "blobs")
    assert_same(gq.load("me/x"), TENSORS)
    assert_same(gq.load(snapshot), TENSORS)
    hub.revisions.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same(gq.load("me/x"), TENSORS)


INDEX = "model.safetensors.index.json"
SINGLE = {"model.safetensors": save(TENSORS)}
OTHER = {"a": gaussian(2), "z": gaussian(2)}
DIFFUSERS = "diffusion_pytorch_model"
OLD_INDEX = {INDEX: sharded(OTHER | {"y": gaussian(2)})[INDEX]}
"""It names three shards, of another model."""
FP16 = {"stem": "model.fp16", "index": "model.safetensors.index.fp16.json"}


@pytest.mark.parametrize(
    ("source", "needed", "others"),
    [
        ("me/x", SINGLE | {"config.json": b"{}"}, sharded(OTHER) | {"sub/config.json": b"{}"}),
        ("me/x", sharded(), sharded(OTHER, **FP16)),
        ("me/x", sharded(**FP16), {"pytorch_model.bin": b"PK"}),
        ("me/x/model.safetensors.index.fp16.json", sharded(**FP16), sharded(OTHER)),
        ("me/x/model.safetensors", SINGLE | {"tokenizer.json": b"{}"}, {}),
        (
            "me/x/unet/",
            {f"unet/{DIFFUSERS}.safetensors": save(TENSORS), "unet/config.json": b"{}"},
            {f"unet/{DIFFUSERS}.fp16.safetensors": save(OTHER), "config.json": b"{}"},
        ),
        ("me/x/a/[b]", sharded(folder="a/[b]/"), {"model.safetensors": save(OTHER)}),
        ("me/x", sharded() | OLD_INDEX, sharded(OTHER, **FP16)),
        ("me/x.gguf", SINGLE, {}),
        ("Qwen/x", SINGLE, {}),
    ],
)
def test_an_id_brings_its_checkpoint_and_nothing_else(source, needed, others, hub, tmp_path):
    (tmp_path / "Qwen").mkdir()
    hub.publish("/".join(source.split("/")[:2]), needed | others)
    assert_same(gq.load(source), TENSORS)
    assert hub.sent.keys() == needed.keys()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, None),
        ({"model-00002-of-00002.safetensors": None}, "00001-of-00003.* is missing"),
        ({"model-00001-of-00003.safetensors": save(OTHER)}, "00002-of-00003.* is missing"),
        ({"model-00001-of-00001.safetensors": save(OTHER)}, "00001-of-00003.* is missing"),
        ({"model-00002-of-00002.safetensors": save(TENSORS)}, "'a' is in another shard too"),
    ],
    ids=["whole", "incomplete", "the index's own are arriving", "two sets", "overlapping"],
)
def test_a_stale_index_gives_way_only_to_one_whole_set(changes, words, hub, tmp_path):
    files = {name: data for name, data in (sharded() | OLD_INDEX | changes).items() if data}
    hub.publish("me/x", files)
    (folder := tmp_path / "local").mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    for source in ("me/x", folder):
        if words:
            with pytest.raises(gq.GizquantError, match=words):
                reading.read(source, headers_only=True)
        else:
            assert list(reading.read(source, headers_only=True).entries) == list(TENSORS)


@pytest.mark.parametrize("ending", ["@refs/pr/1", "@refs/pr/1/model.safetensors", "@refs%2Fpr%2F1"])
def test_a_revision_with_slashes(ending, hub):
    hub.publish("me/x", sharded(OTHER))
    hub.publish("me/x", SINGLE, "refs/pr/1")
    assert_same(gq.load("me/x" + ending), TENSORS)


@pytest.mark.parametrize("headers_only", [False, True])
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("me/gated", GATE),
        ("me/absent", "no such file or folder, and the hub says: .*Repository Not Found"),
        ("me/x/absent", "me/x has no file or folder 'absent'"),
        ("me/x", "'../a', a part of model.safetensors.index.json, is missing"),
    ],
)
def test_refusals_give_the_reason(source, words, headers_only, hub):
    hub.publish("me/gated", SINGLE)
    hub.publish("me/x", {"model.safetensors.index.json": b'{"weight_map": {"a": "../a"}}'})
    with pytest.raises(gq.GizquantError, match=words):
        reading.read(source, headers_only=headers_only)


@pytest.mark.parametrize("container", ["safetensors", "gguf"])
def test_headers_only_leaves_the_weights_until_they_are_read(container, hub, tmp_path):
    large = {"a": gaussian(512, 512), "b": gaussian(512, 512, seed=1)}
    if container == "gguf":
        writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
        writer.add_description("longer than the first request" * 3000)
        write_gguf(writer, {name: ("F32", tensor) for name, tensor in large.items()})
        files = {"m.gguf": (tmp_path / "m.gguf").read_bytes()}
    else:
        files = sharded(large)
    hub.publish("me/x", files)
    entries = reading.read("me/x", headers_only=True).entries
    assert [entry.spec.shape for entry in entries.values()] == [(512, 512)] * 2
    assert sum(hub.sent.values()) < sum(map(len, files.values())) / 7
    assert np.array_equal(entries["b"].read(), large["b"])


def test_headers_only_fetches_comfy_s_markers(hub):
    marker = np.frombuffer(b'{"format": "int8_tensorwise"}', np.uint8)
    layer = {"weight": np.ones((512, 512), "i1"), "weight_scale": gaussian(1)}
    hub.publish("me/x", {"m.safetensors": save(layer | {"comfy_quant": marker})})
    [entry] = reading.read("me/x", headers_only=True).entries.values()
    assert entry.spec.format == "int8_tensorwise"
    assert hub.sent["m.safetensors"] < 100_000


@pytest.mark.parametrize("make", [hub_layers.ct_packed, hub_layers.bnb, hub_layers.gptq])
def test_headers_only_fetches_what_a_quantized_layer_s_format_depends_on(make, hub, tmp_path):
    options = {} if make is hub_layers.bnb else {"act_order": True}
    layer = make(shape=(512, 1024), **options)
    # What is needed lies behind the codes, beyond the first request.
    tensors = dict(sorted(layer.named("fc").items(), key=lambda pair: -pair[1].nbytes))
    hub_layers.write(folder := tmp_path / "model", tensors, layer.settings)
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    if make is hub_layers.gptq:
        files |= {"config.json": b"{}", "quantize_config.json": json.dumps(layer.settings).encode()}
    hub.publish("me/x", files)
    [entry] = reading.read("me/x", headers_only=True).entries.values()
    assert hub.sent["model.safetensors"] < 72_000
    wanted = reading.read(folder).entries["fc.weight"].spec
    assert (entry.spec.scheme, entry.spec.shape) == (wanted.scheme, (512, 1024))
