"""GGUF against gguf-py."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import gizquant_jax as gq
from gizquant_jax import rowblocks
from tests.helpers import dense, formats_in, gaussian, refusal, run, weight

PACKED = ["Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS"]


def random_blocks(kind, *shape):
    """Any bytes are blocks, as long as their float16 scales are finite."""
    inputs, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    data = np.random.default_rng(0).integers(
        256, size=(*shape[:-1], shape[-1] // inputs, size), dtype=np.uint8
    )
    data[..., [1, 3, -1]] &= 0xFB
    return data.reshape(*shape[:-1], -1)


def write(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_array("tokenizer.ggml.tokens", ["a", "é"])
    writer.add_float64("some.number", 0.1)
    writer.add_key_value("some.bytes", [1, 2], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT8)
    writer.add_file_type(1)
    for name, (kind, data) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def keys_of(path):
    fields = gguf.GGUFReader(path).fields
    return {
        key: (field.types, field.contents())
        for key, field in fields.items()
        if not key.startswith("GGUF.")
    }


@pytest.mark.parametrize("kind", PACKED)
def test_blocks_decode_exactly_and_come_back_byte_for_byte(kind, tmp_path):
    data = random_blocks(kind, 3, 17, 512 if kind[-1] in "KS" else 160)
    loaded = gq.load(write(tmp_path / "a.gguf", {"experts": (kind, data)}))
    assert loaded["experts"].stack == (3,)
    assert dense(loaded["experts"]).tobytes() == gguf.dequantize(data, Type[kind]).tobytes()
    gq.save(tmp_path / "ours", loaded)
    gq.save(tmp_path / "b.gguf", gq.load(tmp_path / "ours"))
    [tensor] = gguf.GGUFReader(tmp_path / "b.gguf").tensors
    assert tensor.tensor_type == Type[kind] and np.array_equal(tensor.data, data)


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


def test_other_types_load_dense_with_a_warning(tmp_path):
    data = gguf.quantize(gaussian(4, 64), Type.Q4_1)
    path = write(tmp_path / "m.gguf", {"w": ("Q4_1", data)})
    with pytest.warns(UserWarning, match="Q4_1 cannot stay packed"):
        assert np.array_equal(gq.load(path)["w"], gguf.dequantize(data, Type.Q4_1))
    assert formats_in(path) == {"w": "q4_1"}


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
    assert "quantized twice" in run("convert", output, "-o", tmp_path / "q4").stderr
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
