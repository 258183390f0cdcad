"""A damaged file gives a result or our own error, and never takes much memory."""

import copy
import json
import tracemalloc
import warnings

import jax
import numpy as np
import onnx
import pytest

import gizquant_jax as gq
from gizquant_jax._io import reading
from tests.support.helpers import gaussian, join_file, split_file, weight
from tests.support.onnx_models import model_of

MEMORY_LIMIT = 50_000_000
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    2**70,
    1.5,
    "",
    "q4",
    [],
    [[]],
    [-1],
    [2**40, 2**40],
    {},
    {"a": 1},
]


def survives(path):
    """Whether the file was read. Anything but a result or our own error escapes."""
    tracemalloc.start()
    try:
        with warnings.catch_warnings(action="ignore"):
            for entry in reading.read(path).entries.values():
                # tracemalloc does not see XLA's buffers, so their sizes are bounded here.
                assert sum(map(nbytes, jax.tree.leaves(entry.spec))) < MEMORY_LIMIT
                value = entry.read()
                assert value.shape == entry.spec.shape
                assert sum(map(nbytes, jax.tree.leaves(value))) < MEMORY_LIMIT
        return True
    except gq.GizquantError:
        return False
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MEMORY_LIMIT


def nbytes(leaf):
    return leaf.size * leaf.dtype.itemsize


def sample(name, folder):
    path, format = folder / name, name.partition(".")[0]
    tree = {"a.weight": weight(format), "b": [gaussian(3)]}
    if name == "int4.onnx":
        nodes, x = [onnx.helper.make_node("MatMul", ["x", "a.weight"], ["y"])], gaussian(1, 256)
        onnx.save(model_of(nodes, {"a.weight": gaussian(256, 32)}, x), folder / "float.onnx")
        gq.save(path, {"a.weight": weight(format).T}, metadata_from=folder / "float.onnx")
    else:
        gq.save(path, tree | {"c": tree["b"][0]})
    return path


@pytest.mark.parametrize(
    "name", ["q4.safetensors", "w4.safetensors", "k4.gguf", "uint4.onnx", "int4.onnx"]
)
@pytest.mark.sample(2)
def test_mutated_bytes(name, tmp_path):
    path, rng, outcomes = sample(name, tmp_path), np.random.default_rng(0), set()
    original = path.read_bytes()
    assert survives(path)
    for trial in range(300):
        data = bytearray(original)
        for index in rng.integers(-400 if name.endswith("onnx") else 0, 900, rng.integers(1, 4)):
            flipped = data[index] ^ 1 << rng.integers(8)
            data[index] = rng.choice([0, 255, flipped, rng.integers(256)])
        path.write_bytes(data[: rng.integers(len(data))] if trial % 10 == 0 else data)
        outcomes.add(survives(path))
    assert outcomes == {True, False}


def variants(node):
    """The JSON value with one of its parts replaced or left out, in every way."""
    yield from ODD_VALUES
    if isinstance(node, str) and node.startswith("{"):
        yield from map(json.dumps, variants(json.loads(node)))
    for key in (
        node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    ):
        changed = copy.copy(node)
        del changed[key]
        yield changed
        for value in variants(node[key]):
            changed = copy.copy(node)
            changed[key] = value
            yield changed


@pytest.mark.parametrize("name", ["uint4.safetensors", "w4.safetensors"])
@pytest.mark.slow
def test_mutated_headers(name, tmp_path):
    header, data = split_file(path := sample(name, tmp_path))
    outcomes = set()
    for changed in variants(header):
        join_file(path, changed, data)
        outcomes.add(survives(path))
    assert outcomes == {True, False}
