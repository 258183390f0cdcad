"""Damaged data are refused, and sound files are not."""

import json
import struct
import zlib

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gizquant_jax as gq
from gizquant_jax._io import checksums, reading
from tests.support.helpers import DATA, assert_same, gaussian, join_file, split_file, weight

GOLDEN = ["v1-checksums.safetensors", "v1-checksums.gguf"]


def specified(data):
    """The checksum as docs/formats.md gives it."""
    paged = len(data) // 4096 * 4096
    hashes = b""
    for words in struct.iter_unpack("<512Q", data[:paged]):
        terms = (word * pow(0x9E3779B97F4A7C15, i + 1, 2**64) for i, word in enumerate(words))
        hashes += (sum(terms) % 2**64).to_bytes(8, "little")
    return f"{zlib.crc32(hashes + data[paged:]):08x}"


def test_the_golden_files_follow_the_specification():
    header, data = split_file(DATA / "golden" / GOLDEN[0])
    records = json.loads(header.pop("__metadata__")["gizquant.checksums"])
    assert records == {
        name: f"{record['dtype']}:{specified(data[slice(*record['data_offsets'])])}"
        for name, record in header.items()
    }
    reader = gguf.GGUFReader(DATA / "golden" / GOLDEN[1])
    assert json.loads(reader.fields["gizquant.checksums"].contents()) == {
        tensor.name: f"{tensor.tensor_type.name}:{specified(tensor.data.tobytes())}"
        for tensor in reader.tensors
    }


@pytest.mark.parametrize("name", GOLDEN)
def test_the_golden_files_open_whole(name):
    tensors = gq.load(DATA / "golden" / name)
    assert np.array_equal(tensors["dense"], gaussian(2500))
    assert_same(tensors["packed"], gq.load(DATA / "golden" / GOLDEN[0])["packed"])


def test_flipped_bits_and_moved_words_change_the_checksum():
    words = np.random.default_rng(0).integers(2**64, size=1100, dtype=np.uint64)
    versions = []
    for index in range(len(words)):
        flipped, swapped = words.copy(), words.copy()
        flipped[index] ^= np.uint64(1 << index % 64)
        swapped[[index - 1, index]] = words[[index, index - 1]]
        versions += [flipped, swapped]
    assert checksums.checksum(words) not in set(map(checksums.checksum, versions))


@pytest.mark.parametrize(
    ("name", "format"), [("m.safetensors", "q4"), ("m.safetensors", "w4"), ("m.gguf", "k4")]
)
def test_a_flipped_bit_in_any_tensor_is_refused(name, format, tmp_path):
    gq.save(path := tmp_path / name, {"fc.weight": weight(format), "norm": gaussian(8)})
    original = path.read_bytes()
    if name.endswith("gguf"):
        starts = [tensor.data_offset for tensor in gguf.GGUFReader(path).tensors]
    else:
        header, data = split_file(path)
        del header["__metadata__"]
        data_start = len(original) - len(data)
        starts = [data_start + record["data_offsets"][0] for record in header.values()]
    for start in starts:
        damaged = bytearray(original)
        damaged[start] ^= 1
        path.write_bytes(damaged)
        with pytest.raises(gq.GizquantError, match=f"{name}: '.*' does not match its checksum"):
            gq.load(path)


def test_a_tool_may_cast_tensors_and_copy_our_metadata(tmp_path):
    gq.save(path := tmp_path / "m.safetensors", {"a": gaussian(4)})
    halved = {"a": load_file(path)["a"].astype(np.float16)}
    save_file(halved, path, split_file(path)[0]["__metadata__"])
    assert_same(gq.load(path), halved)
    assert reading.read(path).metadata == {}


@pytest.mark.parametrize("damaged", ["a", "d"])
def test_large_tensors_are_verified_before_load_returns(damaged, tmp_path):
    gq.save(path := tmp_path / "m.safetensors", {name: np.zeros(1 << 20, "u1") for name in "abcd"})
    header, data = split_file(path)
    index = header[damaged]["data_offsets"][0] + 5000
    join_file(path, header, data[:index] + b"\1" + data[index + 1 :])
    with pytest.raises(gq.GizquantError, match=f"'{damaged}' does not match its checksum"):
        gq.load(path)
