"""GGUF against gguf-py."""

import ctypes
import inspect
import shutil
import subprocess
from pathlib import Path

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import gizquant_jax as gq
from benchmarks import peers
from gizquant_jax import models, rowblocks
from gizquant_jax._core.matrix_view import View
from gizquant_jax._io import reading
from gizquant_jax._io.gguf import blocks as gguf_blocks
from gizquant_jax._io.gguf import container as gguf_container
from tests.support import tiny
from tests.support.gguf_files import write
from tests.support.helpers import (
    assert_same,
    dense,
    distance,
    formats_in,
    gaussian,
    refusal,
    run,
    weight,
)

PACKED = list(gguf_blocks.FORMATS)
NEEDS_LLAMA_CPP = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")


def ggml():
    folder = Path(shutil.which("llama-quantize")).resolve().parents[1]
    return ctypes.CDLL(str(next(folder.glob("lib/libggml-base*"))))


def pointer(array):
    return None if array is None else ctypes.c_void_p(array.ctypes.data)


def encoded_by_ggml(w, kind, importance):
    blocks = np.empty(gguf.quant_shape_to_byte_shape(w.shape, Type[kind]), np.uint8)
    sizes = map(ctypes.c_int64, (0, *w.shape))
    ggml().ggml_quantize_chunk(Type[kind], pointer(w), pointer(blocks), *sizes, pointer(importance))
    return blocks


def random_blocks(kind, *shape):
    """Any bytes are blocks, as long as their scales are finite."""
    inputs, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    data = np.random.default_rng(0).integers(
        256, size=(*shape[:-1], shape[-1] // inputs, size), dtype=np.uint8
    )
    if kind == "MXFP4":
        data[..., 0] = 100 + data[..., 0] % 50
    elif kind == "NVFP4":
        data[..., :4] %= 0x7F
    else:  # These bytes hold an exponent in one type or another.
        data[..., [1, 3, -3, -1]] &= 0xBF
    return data.reshape(*shape[:-1], -1)


def dequantized(data, kind):
    if kind != "Q1_0":
        return gguf.dequantize(data, Type[kind])
    blocks = data.reshape(-1, 18)  # gguf-py has no decoder for it.
    scales = blocks[:, :2].copy().view("f2").astype("f4")
    is_positive = np.unpackbits(blocks[:, 2:], axis=-1, bitorder="little")
    return np.where(is_positive, scales, -scales).reshape(*data.shape[:-1], -1)


def keys_of(path):
    fields = gguf.GGUFReader(path).fields
    return {
        key: (field.types, field.contents())
        for key, field in fields.items()
        if not key.startswith("GGUF.")
    }


@pytest.mark.parametrize("kind", PACKED)
def test_blocks_decode_exactly_and_come_back_byte_for_byte(kind, tmp_path):
    inputs = gguf.GGML_QUANT_SIZES[Type[kind]][0]
    data = random_blocks(kind, 3, 17, 512 if inputs == 256 else 5 * inputs)
    loaded = gq.load(write(tmp_path / "a.gguf", {"experts": (kind, data)}))
    assert loaded["experts"].stack == (3,)
    assert np.array_equal(dense(loaded["experts"]), dequantized(data, kind))
    gq.save(tmp_path / "ours", loaded)
    gq.save(tmp_path / "b.gguf", gq.load(tmp_path / "ours"))
    tensor = gguf.GGUFReader(tmp_path / "b.gguf").tensors[0]
    assert tensor.tensor_type == Type[kind] and np.array_equal(tensor.data, data)


def test_every_type_that_files_hold_stays_packed_in_about_their_bytes():
    only_for_activations = {"Q8_1", "Q8_K"}
    in_blocks = {kind.name for kind, (inputs, _) in gguf.GGML_QUANT_SIZES.items() if inputs > 1}
    assert in_blocks - only_for_activations == set(PACKED)
    for kind, scheme in gguf_blocks.FORMATS.items():
        inputs, size = gguf.GGML_QUANT_SIZES[Type[kind]]
        in_memory = scheme.abstract(View.of((4096, 4096), -1), "float32").nbytes
        assert 1 <= in_memory / (4096 * 4096 // inputs * size) < 1.04


@pytest.mark.parametrize("kind", ["IQ2_XS", pytest.param("IQ1_M", marks=pytest.mark.slow)])
def test_a_vector_type_works_like_any_weight(kind, tmp_path):
    data = random_blocks(kind, 32, 512)
    path = write(tmp_path / "m.gguf", {"w": (kind, data)})
    q, w, x = gq.load(path)["w"], dequantized(data, kind), gaussian(2, 512)

    def loss(w, x):
        return jnp.square(x @ w.T).sum() + (w[jnp.array([31, 4])] * x).sum()

    assert distance(jax.grad(gq.fuse(loss), argnums=1)(q, x), jax.grad(loss, 1)(w, x)) < 1e-5
    assert distance(jax.vmap(gq.linear, (0, None))(x, q), x @ w.T) < 1e-5
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))
    for spec in (jax.P("model"), jax.P(None, "model")):
        sharded = gq.load(path, sharding=jax.NamedSharding(mesh, spec))["w"]
        assert sharded.codes.addressable_shards[0].data.size == q.codes.size // 2
        assert distance(jax.jit(gq.linear)(x, sharded), x @ w.T) < 1e-5


def test_a_type_without_an_encoder_is_refused_at_once(tmp_path):
    path = write(tmp_path / "m.gguf", {"w": ("IQ2_XS", random_blocks("IQ2_XS", 16, 256))})
    assert formats_in(path) == {"w": "iq2_xs"}
    for format in ("iq3_s", "tq2_0"):
        words = f"{format} can be loaded but not encoded"
        assert words in refusal("convert", path, "-o", tmp_path / "b.gguf", "-f", format)
        with pytest.raises(gq.GizquantError, match=words):
            gq.encode(gaussian(16, 256), format)


@pytest.mark.parametrize("format", ["k4", "k6"])
def test_gguf_py_decodes_what_we_encode(format, tmp_path):
    gq.save(tmp_path / "m.gguf", {"w": weight(format)})
    [tensor] = gguf.GGUFReader(tmp_path / "m.gguf").tensors
    assert np.array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), dense(weight(format)))


def test_one_value_of_a_row_block():
    data = random_blocks("Q4_K", 3, 512)
    block, code = rowblocks.k_packed(data.tobytes(), 3, "k4"), int(data[2, 144 + 16 + 5]) >> 4
    assert rowblocks.k_value("k4", block, 2, 293, code) == gguf.dequantize(data, Type.Q4_K)[2, 293]
    assert (rowblocks.k_sub("k4"), rowblocks.k_sub("k6")) == (32, 16)


def test_a_split_file_of_mixed_types(tmp_path):
    tensors = {
        kind: (kind, random_blocks(kind, 16, 256))
        for kind in ("Q4_K", "Q6_K", "Q5_K", "Q5_0", "Q8_0")
    }
    write(tmp_path / "m.gguf", tensors | {"norm": ("F32", gaussian(8))}, split_max_tensors=2)
    first = tmp_path / "m-00001-of-00003.gguf"
    assert list(formats_in(first).values()) == ["k4", "k6", "k5", "q5_0", "q8_0", "float32"]
    assert np.array_equal(gq.load(tmp_path)["norm"], gaussian(8))
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    assert "m-00002-of-00003.gguf is missing" in refusal("inspect", first)


@pytest.mark.slow
def test_convert_keeps_keys_and_reports_fallbacks(tmp_path):
    shapes = {
        "blk.0.a.weight": (32, 256),
        "blk.0.b.weight": (32, 320),
        "blk.0.c.weight": (32, 100),
        "token_embd.weight": (32, 256),
    }
    source = write(
        tmp_path / "f16.gguf", {k: ("F16", gaussian(*v).astype("f2")) for k, v in shapes.items()}
    )
    notes = run("convert", source, "-o", output := tmp_path / "k4.gguf").stderr
    assert "'blk.0.b.weight' falls back to q5_0" in notes and "'blk.0.c.weight' stays" in notes
    assert list(formats_in(output).values()) == ["k4", "q5_0", "float16", "float16"]
    before, after = keys_of(source), keys_of(output)
    assert {key for key in before | after if before.get(key) != after.get(key)} == {
        "general.file_type",
        "general.quantization_version",
        "gizquant.checksums",
    }
    run("convert", output, "-o", tmp_path / "ours", "-f", "keep")
    run("convert", tmp_path / "ours", "-o", tmp_path / "again.gguf", "-f", "keep")
    assert (tmp_path / "again.gguf").read_bytes() == output.read_bytes()
    assert "quantized twice" in run("convert", output, "-o", tmp_path / "q4", "-f", "q4").stderr
    assert "GGUF cannot hold" in refusal("convert", source, "-o", tmp_path / "q4.gguf", "-f", "q4")


@pytest.mark.parametrize("legacy", [False, True])
def test_an_importance_matrix_is_followed(legacy, tmp_path):
    w, importance = gaussian(32, 256), np.exp(2 * gaussian(1, 256, seed=3))
    source, imatrix = write(tmp_path / "f32.gguf", {"w": ("F32", w)}), tmp_path / "imatrix"
    if legacy:
        imatrix.write_bytes(
            np.int32([1, 1]).tobytes() + b"w" + np.int32([7, 256]).tobytes() + importance.tobytes()
        )
    else:
        write(
            imatrix, {"w.in_sum2": ("F32", importance), "w.counts": ("F32", np.ones((1, 1), "f4"))}
        )
    run("convert", source, "-o", tmp_path / "k4.gguf", "--imatrix", imatrix)
    fitted, plain = (
        ((dense(q) - w) ** 2 * importance).sum()
        for q in (gq.load(tmp_path / "k4.gguf")["w"], weight("k4"))
    )
    assert fitted < 0.85 * plain
    assert "knows none" in refusal(
        "convert", source, "-o", tmp_path / "b.gguf", "--imatrix", source
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (gguf_container.Reader, gguf.GGUFReader),
        (gguf_container.HeaderReader, gguf.GGUFReader),
        (gguf_container.Writer, gguf.GGUFWriter),
    ],
)
def test_the_package_still_calls_what_we_override(ours, theirs):
    """After a rename, our bounds checks would be skipped without a word."""
    overrides = {name: value for name, value in vars(ours).items() if inspect.isfunction(value)}
    assert overrides
    for name, method in overrides.items():
        parameters = inspect.signature(getattr(theirs, name)).parameters
        assert list(inspect.signature(method).parameters) == list(parameters)
        assert f"self.{name}(" in inspect.getsource(theirs)


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [("n" * 64, (2,), "64 bytes"), ("é" * 32, (2,), "64 bytes"), ("w", (2,) * 5, "5 axes")],
)
def test_what_ggml_rejects_is_not_written(name, shape, words, tmp_path):
    with pytest.raises(gq.GizquantError, match=words):
        gq.save(tmp_path / "m.gguf", {name: gaussian(*shape)})
    assert not list(tmp_path.iterdir())
    gq.save(tmp_path / "m.gguf", {name[1:] + "w" * (len(name) == 1): gaussian(*shape[:4])})


def test_its_own_keys_rule_over_the_files_beside_it(tmp_path):
    write(tmp_path / "m.gguf", {"w": ("F32", gaussian(2))})
    for name in ("config.json", "generation_config.json", "tokenizer.json", "LICENSE"):
        (tmp_path / name).write_text('{"model_type": "gpt2"}')
    checkpoint = reading.read(tmp_path)
    assert checkpoint.config == {}
    assert checkpoint.sidecar_files == (tmp_path / "LICENSE",)


@pytest.mark.parametrize("scales", [[0.3], [0.3, 2, 5]])
def test_nvfp4_takes_in_its_scale_tensor_and_gives_it_back(scales, tmp_path):
    data, scales = random_blocks("NVFP4", 3, 17, 320), np.float32(scales)
    data[0, 0, :2] = 0x7F, 0xB8  # ggml reads these as 0 and 1.
    tensors = {"a.weight": ("NVFP4", data), "a.scale": ("F32", scales)}
    loaded = gq.load(write(tmp_path / "a.gguf", tensors))
    assert list(loaded) == ["a.weight"]
    assert distance(dense(loaded["a.weight"]), (dequantized(data, "NVFP4").T * scales).T) < 1e-7
    gq.save(tmp_path / "b.gguf", loaded)
    assert_same(gq.load(tmp_path / "b.gguf"), loaded)
    negated = loaded["a.weight"].replace(scales=-loaded["a.weight"].scales)
    for tree, words in [
        (loaded | {"a.scale": scales}, "needs the name 'a.scale'"),
        ({"a.weight": negated}, "negative or NaN"),
        ({"token_embd.weight": loaded["a.weight"]}, "cannot scale"),
    ]:
        with pytest.raises(gq.GizquantError, match=words):
            gq.save(tmp_path / "c.gguf", tree)
    with pytest.raises(gq.GizquantError, match="neither one float nor one for each expert"):
        gq.load(write(tmp_path / "d.gguf", tensors | {"a.scale": ("F32", gaussian(2))}))


def test_nvfp4_is_not_encoded_where_llama_cpp_would_drop_its_scale(gpt2, llama, tmp_path):
    for source, options in [(gpt2, []), (llama, ["--embeddings"])]:
        words = refusal("convert", source, "-o", tmp_path / "m.gguf", "-f", "nvfp4", *options)
        assert "known to apply nvfp4's tensor scale only" in words


@pytest.mark.peers
@NEEDS_LLAMA_CPP
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_llama_cpp_runs_what_we_encode_as_it_runs_its_values(family, text, tmp_path):
    def probabilities(path):
        """From its file, since llama.cpp may exit before the last lines of its log are out."""
        options = ["-c", 64, "--chunks", 1, "-t", 1, "--kl-divergence-base", tmp_path / "logits"]
        peers.llama("perplexity", "-m", path, "-f", text, *options)
        # After a header and the tokens, each position has a step, a least value and 16-bit codes.
        record = [("step", "f4", (1,)), ("least", "f4", (1,)), ("codes", "u2", tiny.VOCABULARY)]
        stored = np.fromfile(tmp_path / "logits", record, offset=20 + 4 * 64)
        return np.exp(stored["least"] + stored["step"] * stored["codes"])

    source = tiny.llama(tmp_path / "m", family, num_key_value_heads=4)
    packed, decoded = tmp_path / "packed.gguf", tmp_path / "decoded.gguf"
    others = {"q": "q2_k", "k": "q3_k", "v": "q4_1", "output": "mxfp4"} if family == "llama" else {}
    rules = [f"--rule=blk.0.attn_{part}.weight={format}" for part, format in others.items()]
    run("convert", source, "-o", packed, "-f", "nvfp4", "--rule=output.weight=nvfp4", *rules)
    run("convert", packed, "-o", decoded, "-f", "dense:float32")
    found, wanted = probabilities(packed), probabilities(decoded)
    assert wanted.sum(axis=1) == pytest.approx(np.ones(31), abs=1e-3)
    assert distance(found, wanted) < 0.05  # It may round the activations of packed products.


@pytest.mark.peers
@NEEDS_LLAMA_CPP
def test_we_run_a_model_in_vector_types(llama, tmp_path):
    half, packed, decoded = (tmp_path / f"{name}.gguf" for name in ("half", "packed", "decoded"))
    run("convert", llama, "-o", half, "-f", "dense:float16")
    types = ["--token-embedding-type", "iq3_s", "--tensor-type", "attn_k=tq1_0"]
    peers.llama("quantize", *types, half, packed, "IQ3_S", 1)
    assert {"iq3_s", "tq1_0"} < set(formats_in(packed).values())
    run("convert", packed, "-o", decoded, "-f", "dense:float32")
    found, wanted = (models.load(path).logits([[1, 5, 200, 7]]) for path in (packed, decoded))
    assert distance(found, wanted) < 1e-5
    found, wanted = (run("generate", path, "-p", "The", "-n", 2) for path in (packed, decoded))
    assert found.stdout == wanted.stdout


@pytest.mark.peers
@NEEDS_LLAMA_CPP
@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_1"])
def test_our_encoders_have_less_error_than_ggml_s(kind):
    rng = np.random.default_rng(0)
    matrices = [
        rng.standard_normal((32, 512)),
        rng.standard_normal((32, 512)) + 2,
        rng.standard_t(3, (32, 512)),
        rng.uniform(-1, 1, (32, 512)),
    ]
    for spread in (None, 0, 1, 3):
        importance = None if spread is None else np.exp(spread * gaussian(512, seed=1))
        root = 1 if importance is None else np.sqrt(importance)
        for w in np.float32(matrices) * 0.02:
            ours = dense(gq.encode(w, kind, importance=importance))
            theirs = dequantized(encoded_by_ggml(w, kind, importance), kind)
            assert distance(ours * root, w * root) < distance(theirs * root, w * root)


@pytest.mark.peers
@NEEDS_LLAMA_CPP
def test_every_type_decodes_as_in_ggml(tmp_path):
    tensors = {kind: (kind, random_blocks(kind, 16, 512)) for kind in PACKED}
    for kind, q in gq.load(write(tmp_path / "m.gguf", tensors)).items():
        wanted, blocks = np.empty(q.shape, np.float32), np.ascontiguousarray(tensors[kind][1])
        decode_row = getattr(ggml(), f"dequantize_row_{kind.lower().replace('_k', '_K')}")
        decode_row(pointer(blocks), pointer(wanted), ctypes.c_int64(q.size))
        assert np.array_equal(dense(q), wanted), kind


@pytest.mark.peers
@NEEDS_LLAMA_CPP
def test_our_fallbacks_are_llama_quantize_s(llama, tmp_path):
    run("convert", llama, "-o", half := tmp_path / "f16.gguf", "-f", "dense:float16")
    for kind in ("Q2_K", "Q3_K"):
        theirs = tmp_path / f"{kind}.gguf"
        command = ["llama-quantize", "--tensor-type", f"ffn_down={kind}", half, theirs, kind, "1"]
        subprocess.run(command, check=True, capture_output=True)
        fallback = gq.formats.GGML(kind).fallback(320)
        assert formats_in(theirs)["blk.0.ffn_down.weight"] == fallback.name


@pytest.mark.peers
@NEEDS_LLAMA_CPP
def test_llama_cpp_s_tools_copy_our_checksums(llama, tmp_path):
    ours, q8, back = (tmp_path / f"{name}.gguf" for name in ("ours", "q8", "back"))
    run("convert", llama, "-o", ours, "-f", "dense:float16")
    # After the round trip, the tensors have their first types again, and other values.
    for source, target, kind in ((ours, q8, "Q8_0"), (q8, back, "F16")):
        command = ["llama-quantize", "--allow-requantize", source, target, kind, "1"]
        subprocess.run(command, check=True, capture_output=True)
        assert "gizquant.checksums" in keys_of(target)
        entries = reading.read(target).entries
        assert all(entry.read().shape == entry.spec.shape for entry in entries.values())
