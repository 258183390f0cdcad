import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save, save_file

import gizquant_jax as gq
from gizquant_jax._convert import recode
from gizquant_jax._core import memory
from gizquant_jax.cli import main
from tests.support.helpers import (
    COMMAND,
    assert_same,
    dense,
    formats_in,
    gaussian,
    refusal,
    run,
    run_as_typed,
)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def only_line(*words):
    """All that a failing command prints, which has to be one line."""
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    [line] = result.output.splitlines()
    assert result.exit_code and line.startswith("Error: ")
    return line


def kl(model, original, text):
    return json.loads(run("eval", model, "--against", original, "--text", text, "--json").stdout)[
        "kl"
    ]


def test_the_main_job(gpt2, tmp_path):
    said = run("convert", gpt2, "-o", output := tmp_path / "q4", "--shard-size", "300kB").stdout
    found, source = gq.load(output), load_file(gpt2 / "model.safetensors")
    packed = {name: q for name, q in found.items() if isinstance(q, gq.Quantized)}
    assert found.keys() == source.keys() and len(packed) == 8
    assert all(q.input_axes == (0,) and q.shape == source[name].shape for name, q in packed.items())
    assert all(np.array_equal(found[name], source[name]) for name in source.keys() - packed.keys())
    error = sum(((dense(q) - source[name]) ** 2).sum() for name, q in packed.items()) / sum(
        (source[name] ** 2).sum() for name in packed
    )
    assert (
        f"8 in q4: 786,432 weights, 4.126 bits a weight, relative squared error {error:.3g}" in said
    )
    assert len(list(output.glob("*.safetensors"))) > 2
    assert contents(output)["tokenizer.json"] == contents(gpt2)["tokenizer.json"]
    config = json.loads(contents(gpt2)["config.json"])
    written = json.loads(contents(output)["config.json"])
    assert "gizquant convert" in written.pop("transformers_weights")
    assert written == config | {"quantization_config": {"quant_method": "gizquant"}}
    assert run("inspect", output).stdout.splitlines()[-1].startswith(f"{len(source)} tensors")
    run("convert", output, "-o", tmp_path / "dense", "-f", "dense")
    assert_same(gq.load(tmp_path / "dense"), found | {name: dense(q) for name, q in packed.items()})


def test_rules_embeddings_and_axes(tmp_path):
    table = gaussian(32, 256)
    tree = {
        "a.kernel": gaussian(256, 32),
        "b.weight": gaussian(32, 256),
        "c.weight": gaussian(32, 256),
        "d.weight": gaussian(32, 2, 128),
    }
    gq.save(source := tmp_path / "in", tree | {"embed.weight": table, "lm_head.weight": table})
    assert (
        "'d.weight' has three or more axes"
        in run("convert", source, "-o", tmp_path / "plain").stderr
    )
    assert list(formats_in(tmp_path / "plain").values()) == ["q4", "q4", "q4", "float32", "float32"]
    rules = "--rule", "b.*=keep", "--rule", "[bc].*=int4:block_size=64", "--input-axis", "d.*=-2,-1"
    run("convert", source, "-o", output := tmp_path / "out", "--embeddings", *rules)
    assert list(formats_in(output).values()) == ["q4", "float32", "int4:block_size=64", "q4", "q4"]
    found = gq.load(output)
    assert (found["a.kernel"].input_axes, found["d.weight"].input_axes) == ((0,), (1, 2))
    assert found["lm_head.weight"] is found["embed.weight"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["-f", "q9"], "unknown format 'q9'"),
        (["--rule", "*.mpl.*=q3"], "'*.mpl.*' matches no tensor"),
        (["--rule", "*.bias=q3"], "no floating-point matrix"),
        (["--rule", "q3"], "PATTERN=VALUE"),
        (["--input-axis", "*c_fc.weight=5"], "distinct axes"),
        (["--size", "big"], "is no size"),
        (["--bits", "1"], "short of the narrowest"),
        (["--bits", "4", "--size", "1MB"], "one budget"),
        (["--calibrate", "no such text"], "No such file"),
        (["--processes", "2"], "together"),
    ],
)
@pytest.mark.slow
def test_mistakes_get_one_line_and_leave_nothing(words, cause, gpt2, tmp_path):
    assert cause in only_line("convert", gpt2, "-o", tmp_path / "out", *words)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("path", "cause"), [("~nobody_here/x", "home folder"), ("loop", "a loop")])
def test_a_path_that_leads_nowhere_gets_one_line(path, cause, gpt2, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    for words in [
        ("inspect", path),
        ("convert", path, "-o", "out"),
        ("convert", gpt2, "-o", path),
        ("convert", gpt2, "-o", f"{path}/inside.gguf"),
        ("convert", gpt2, "-o", "out", "--imatrix", path),
        ("convert", gpt2, "-o", "out", "--calibrate", path),
        ("eval", gpt2, "--text", path),
        ("eval", gpt2, "--text", text, "--tokenizer", path),
    ]:
        assert cause in only_line(*words)
    assert list(tmp_path.iterdir()) == [tmp_path / "loop"]


@pytest.mark.parametrize("target", ["v1.safetensors", "v1"])
def test_the_name_of_a_linked_output_decides_the_container(target, tmp_path):
    save_file({"a.weight": gaussian(32, 256)}, source := tmp_path / "in.safetensors")
    (tmp_path / target).write_bytes(b"old")
    (link := tmp_path / "cur.gguf").symlink_to(target)
    run("convert", source, "-o", link, "--overwrite")
    assert link.read_bytes().startswith(b"GGUF") and formats_in(link) == {"a.weight": "k4"}


def test_bad_sources(gpt2, tmp_path):
    path, whole = tmp_path / "m.safetensors", (gpt2 / "model.safetensors").read_bytes()
    assert "no such file" in refusal("convert", path, "-o", tmp_path / "out")
    for data, cause in [
        (b"", "empty"),
        (whole[:-1], "cut off"),
        (whole[:99], "cut off"),
        (b"<!DOCTYPE html><html>", "not a safetensors"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"PK\3\4" + bytes(60), "pickle"),
    ]:
        path.write_bytes(data)
        line = refusal("convert", path, "-o", tmp_path / "out")
        assert cause in line and str(path) in line
    save_file({"bad\x1b[2J.weight": np.full((32, 256), np.nan, "f4")}, path)
    assert r"'bad\x1b[2J.weight': the weight has NaN" in refusal(
        "convert", path, "-o", tmp_path / "out"
    )
    assert "\x1b" not in run("inspect", path).stdout
    assert list(tmp_path.iterdir()) == [path]


def test_nothing_is_overwritten_unasked(gpt2, tmp_path):
    shutil.copytree(gpt2, source := tmp_path / "in")
    run("convert", source, "-o", tmp_path / "out")
    assert "exists" in refusal("convert", source, "-o", tmp_path / "out")
    assert "the source itself" in refusal("convert", source, "-o", source, "--overwrite")
    run("convert", source, "-o", tmp_path / "out", "--overwrite", "-f", "dense:bfloat16")
    assert formats_in(tmp_path / "out")["h.0.mlp.c_fc.weight"] == "bfloat16"
    assert contents(source) == contents(gpt2)


@pytest.mark.parametrize(
    ("limit", "remedy"), [(10_000, "it is read whole"), (20_000, "a --rule that says keep")]
)
def test_a_tensor_larger_than_memory_gets_one_line(limit, remedy, tmp_path, monkeypatch):
    save_file({"a.weight": np.ones((32, 256), np.float16)}, source := tmp_path / "in.safetensors")
    monkeypatch.setattr(memory, "limit", lambda: limit)
    line = only_line("convert", source, "-o", tmp_path / "out")
    assert "'a.weight' takes at least" in line and remedy in line
    if limit < 16_384:
        with pytest.raises(gq.GizquantError, match=r"float16\[32, 256\] takes at least 16.4 kB"):
            gq.load(source)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("numpy", [np, jax.numpy], ids=["NumPy", "XLA"])
def test_running_out_of_memory_gets_one_line(numpy, gpt2, tmp_path, monkeypatch):
    def beyond_any_address_space(_):
        return np.asarray(numpy.zeros((1 << 29, 1 << 29), np.uint8))

    monkeypatch.setattr(recode, "to_float32", beyond_any_address_space)
    line = only_line("convert", gpt2, "-o", tmp_path / "out", "--quiet", "--plain")
    assert ".weight': the memory ran out" in line and "a machine with more" in line


@pytest.mark.slow
def test_a_full_disk_spoils_nothing(gpt2, tmp_path):
    run("convert", gpt2, "-o", output := tmp_path / "out", "-f", "keep")
    before, words = contents(output), ["convert", gpt2, "-o", output, "--overwrite", "--plain"]
    # Past this limit on a file's size, writes fail as they do on a full disk.
    limited = """import resource, runpy
resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
runpy.run_module("gizquant_jax", run_name="__main__")"""
    result = subprocess.run([sys.executable, "-c", limited, *words], capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert str(output) in result.stderr.splitlines()[-1]
    assert contents(output) == before and list(tmp_path.iterdir()) == [output]
    run(*words)
    assert "q4" in formats_in(output).values()


@pytest.mark.slow
def test_a_killed_calibration_spoils_nothing_and_resumes(gpt2, text, tmp_path):
    run("convert", gpt2, "-o", output := tmp_path / "out")
    before, plain = contents(output), kl(output, gpt2, text)
    words = ["convert", gpt2, "--calibrate", text, "--no-embeddings", "--overwrite", "-o"]
    with subprocess.Popen([*COMMAND, *words, output], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and len(list(tmp_path.glob(".*/work-*/*.safetensors"))) < 2:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL and contents(output) == before
    assert "resuming after" in run(*words, output).stderr
    run(*words, whole := tmp_path / "whole")
    assert contents(output) == contents(whole) and sorted(tmp_path.iterdir()) == [output, whole]
    assert kl(output, gpt2, text) < 0.5 * plain


@pytest.mark.slow
def test_a_model_calibrates_on_its_own_samples(llama, text, tmp_path):
    run("convert", llama, "-o", tmp_path / "plain.gguf", "--embeddings")
    run("convert", llama, "-o", tmp_path / "sampled.gguf", "--embeddings", "--calibrate")
    assert kl(tmp_path / "sampled.gguf", llama, text) < 0.9 * kl(
        tmp_path / "plain.gguf", llama, text
    )


@pytest.mark.slow
def test_a_stored_copy_of_a_tied_head_is_calibrated_too(gpt2, text, tmp_path):
    source = shutil.copytree(gpt2, tmp_path / "in")
    tensors = load_file(source / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["wte.weight"]}, source / "model.safetensors")
    run("convert", source, "-o", tmp_path / "out", "--embeddings", "--calibrate", text)
    converted = gq.load(tmp_path / "out")
    assert_same(converted["lm_head.weight"], converted["wte.weight"])


@pytest.mark.slow
def test_budgets_are_kept_and_used(gpt2, tmp_path):
    run("convert", gpt2, "-o", tmp_path / "bits", "--bits", "3.6")
    packed = [q for q in gq.load(tmp_path / "bits").values() if isinstance(q, gq.Quantized)]
    assert 3.5 < 8 * sum(q.nbytes for q in packed) / sum(q.size for q in packed) <= 3.6
    run("convert", gpt2, "-o", tmp_path / "size", "--size", "560kB", "--embeddings")
    assert 520_000 < sum(map(len, contents(tmp_path / "size").values())) <= 560_000
    assert formats_in(tmp_path / "size")["wte.weight"].startswith(("q", "t"))


@pytest.mark.slow
def test_two_processes_write_the_same_bytes_as_one(gpt2, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    words = ["convert", gpt2, "-o", tmp_path / "two", "--coordinator", address, "--processes", "2"]
    environment = {
        key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")
    }
    processes = [
        subprocess.Popen([*COMMAND, *words, "--process-id", process_id], env=environment)
        for process_id in "01"
    ]
    assert [process.wait(120) for process in processes] == [0, 0]
    run_as_typed("convert", gpt2, "-o", tmp_path / "one")
    assert contents(tmp_path / "one") == contents(tmp_path / "two")


def test_help_imports_no_jax():
    said = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "convert", "--help"],
        capture_output=True,
        text=True,
    )
    assert "--format" in said.stdout and " jax\n" not in said.stderr and "numpy" not in said.stderr


@pytest.mark.parametrize(
    ("suffix", "format", "bits"),
    [
        ("gguf", "q5_0", 5.5),
        ("onnx", "uint4", 5.125),
        ("safetensors", "w4:rotation_size=64", 4.5 + 32 / 320),
        ("safetensors", "q4", 4.125 * 384 / 320 * 1008 / 1000),
    ],
)
def test_inspect_gives_the_size_in_the_file(suffix, format, bits, tmp_path):
    gq.save(path := tmp_path / f"m.{suffix}", {"weight": gq.encode(gaussian(1000, 320), format)})
    [found] = json.loads(run("inspect", path, "--json").stdout)["tensors"]
    assert found["bits"] == pytest.approx(bits, abs=0.002)
    assert 0 < path.stat().st_size - found["bytes"] < 1500


class Encoder:
    """Notes which tensors are encoded, and fails once when it comes to one of them."""

    def __init__(self, monkeypatch):
        self.names, self.failures, self.pack = [], {}, recode.pack
        monkeypatch.setattr(recode, "pack", self)
        monkeypatch.setattr(jax, "local_devices", lambda **_: jax.devices()[:1])

    def __call__(self, name, *arguments, **statistics):
        if name in self.failures:
            raise self.failures.pop(name)
        self.names.append(name)
        return self.pack(name, *arguments, **statistics)

    def fail_at(self, name, error, *words):
        self.failures[name] = error
        assert CliRunner().invoke(main, list(map(str, words))).exit_code and not self.failures
        self.names.clear()


@pytest.fixture
def encoder(monkeypatch):
    return Encoder(monkeypatch)


@pytest.fixture
def trellis_job(tmp_path):
    save_file({name: gaussian(16, 128) for name in "abc"}, source := tmp_path / "in.safetensors")
    return "convert", source, "-f", "t2", "--plain", "--no-embeddings", "-o", tmp_path / "out"


@pytest.mark.parametrize(
    "error",
    [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space"), MemoryError(), RuntimeError()],
    ids=repr,
)
def test_finished_tensors_survive_any_failure(error, encoder, trellis_job, tmp_path):
    encoder.fail_at("c", error, *trellis_job)
    encoder.fail_at("c", error, *trellis_job)
    encoder.fail_at("a", error, *trellis_job, "--rule", "a=t3")
    assert not (tmp_path / "out").exists()
    assert "resuming after 2 tensors" in run(*trellis_job).stderr and encoder.names == ["c"]
    assert np.array_equal(*(dense(gq.load(tmp_path / "out")[name]) for name in "ac"))
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:-300] + bytes(300)],
    ids=["empty", "cut off", "zeroed"],
)
def test_a_damaged_work_file_is_made_again(damage, encoder, trellis_job, tmp_path):
    encoder.fail_at("c", KeyboardInterrupt(), *trellis_job)
    file = min(tmp_path.glob(".*/work-*/*.safetensors"))
    file.write_bytes(damage(file.read_bytes()))
    assert "resuming after 1 tensors" in run(*trellis_job).stderr and len(encoder.names) == 2
    a, b, c = map(dense, gq.load(tmp_path / "out").values())
    assert np.array_equal(a, c) and np.array_equal(b, c)


def negate_unnoticed(path):
    """Change a file's tensors, but neither its size nor its time."""
    before = path.stat()
    path.write_bytes(save({name: -array for name, array in load_file(path).items()}))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def test_a_changed_source_starts_again(encoder, trellis_job, tmp_path):
    encoder.fail_at("c", KeyboardInterrupt(), *trellis_job)
    negate_unnoticed(tmp_path / "in.safetensors")
    assert "resuming" not in run(*trellis_job).stderr and encoder.names == ["a", "b", "c"]


@pytest.mark.slow
def test_a_changed_source_is_calibrated_again(encoder, gpt2, text, tmp_path):
    source = shutil.copytree(gpt2, tmp_path / "in")
    words = "convert", source, "--calibrate", text, "--windows", "2", "--no-embeddings", "-o"
    encoder.fail_at("h.1.mlp.c_fc.weight", OSError(errno.ENOSPC, "Full"), *words, tmp_path / "out")
    assert list(tmp_path.glob(".*/work-*/*.safetensors"))
    negate_unnoticed(source / "model.safetensors")
    run(*words, tmp_path / "out")
    run(*words, tmp_path / "fresh")
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")
