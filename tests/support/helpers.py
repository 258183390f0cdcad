import functools
import json
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner

import gizquant_jax as gq
from gizquant_jax._backends.native import library
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.scaled import BlockFloat
from gizquant_jax.cli import main

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
COMMAND = [sys.executable, "-m", "gizquant_jax"]

EVERY = list(gq.formats.FORMATS)
ENCODED = [name for name, scheme in gq.formats.FORMATS.items() if scheme.encodes]
"""The others come only from files. `weight` and `random_weight` serve those too."""


def formats_of(*classes):
    return [name for name, scheme in gq.formats.FORMATS.items() if isinstance(scheme, classes)]


CODEBOOKS = formats_of(gq.formats.Codebook)
OWN = formats_of(gq.formats.Codebook, gq.formats.Float8, gq.formats.Half)
FAMILIES = [
    min(
        (name for name in formats_of(family) if name in ENCODED),
        key=lambda name: abs(gq.formats.FORMATS[name].bits - 4),
    )
    for family in dict.fromkeys(type(gq.formats.FORMATS[name]) for name in ENCODED)
]
"""Of each class, the first format with an encoder that is nearest to 4 bits."""
NEEDS_NATIVE = pytest.mark.skipif(
    bool(library.load().unsupported_reason) and not os.environ.get("GIZQUANT_TEST_NATIVE"),
    reason=str(library.load().unsupported_reason),
)
"""CI sets that variable, so that a library which failed to build fails the tests."""


def sampled(values, usual):
    """Parameters for a test, of which all but the usual ones run only with --full."""
    return [
        each if each in usual else pytest.param(each, marks=pytest.mark.full) for each in values
    ]


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@functools.cache
def weight(format, outputs=32, inputs=256):
    if not gq.formats.parse_format(format).encodes:
        return random_weight(format, outputs, inputs)
    return gq.encode(gaussian(outputs, inputs), format)


def random_weight(format, outputs, inputs):
    """Random bits for codes, which reach values that no encoder would write, with random scales."""
    scheme, book = gq.formats.parse_format(format).with_codebook(None)
    if isinstance(scheme, gq.formats.Codebook) and not scheme.mirrored:
        book = np.sort(gaussian(1 << scheme.bits)).astype(book.dtype)
    if scheme.fallback(inputs) != scheme:
        inputs += -inputs % scheme.input_multiple
    view, rng = View((outputs, inputs), (1,)), np.random.default_rng(0)
    leaves = {}
    for name, leaf in scheme.abstract(view, "float32").leaves.items():
        if name == "codebook":
            leaves[name] = book
        elif jnp.issubdtype(leaf.dtype, jnp.floating):
            size = 100 if name == "groups" else 1  # W4's levels are scaled up to INT8.
            leaves[name] = rng.uniform(-size, 2 * size, leaf.shape).astype(leaf.dtype)
        elif name == "scales" and leaf.dtype == np.uint8:  # E8M0, from 1/8 to 4.
            leaves[name] = rng.integers(124, 130, leaf.shape, np.uint8)
        else:
            data = rng.bytes(leaf.size * leaf.dtype.itemsize)
            leaves[name] = np.frombuffer(data, leaf.dtype).reshape(leaf.shape)
    if isinstance(scheme, gq.formats.Float8 | gq.formats.Half | BlockFloat):
        # Without the top bit of its exponent, a float is finite and small.
        leaves["codes"] = leaves["codes"] & (0xBFBFBFBF if scheme.bits == 8 else 0xBFFFBFFF)
    # In NumPy, since `relayout` would be compiled for each format.
    leaves["codes"] = jax.device_put(gq.tiles.from_tiles(leaves["codes"]))
    return scheme.from_leaves(leaves, view, "float32", "cpu")


def dense(q):
    return np.asarray(gq.decode(q, "float32"))


def distance(found, wanted):
    """The norm of the difference, relative to the norm of what is wanted."""
    found, wanted = np.asarray(found, np.float64), np.asarray(wanted, np.float64)
    assert found.shape == wanted.shape
    return np.linalg.norm(found - wanted) / max(np.linalg.norm(wanted), 1e-300)


def squared_error(q, w):
    return distance(dense(q), w) ** 2


def assert_same(found, wanted):
    """Equal trees, bit for bit."""
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for leaf, other in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        leaf, other = np.asarray(leaf), np.asarray(other)
        assert (leaf.dtype, leaf.shape) == (other.dtype, other.shape)
        assert leaf.tobytes() == other.tobytes()


def temporaries(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def run(*words):
    """As `run_as_typed`, but `convert` is quick: it rounds plainly and leaves the tables dense."""
    if words[0] == "convert":
        if not {"--calibrate", "--imatrix"} & set(words):
            words += ("--plain",)
        if "--embeddings" not in words:
            words += ("--no-embeddings",)
    return run_as_typed(*words)


def run_as_typed(*words):
    """The result of a command that has to succeed."""
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def refusal(*words):
    """The last line of a command that has to fail without a traceback."""
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    last = result.stderr.splitlines()[-1] if result.exit_code else ""
    assert last.startswith("Error: "), result.output
    return last


def formats_in(path):
    return {
        record["name"]: record["format"]
        for record in json.loads(run("inspect", path, "--json").stdout)["tensors"]
    }


def split_file(path):
    """The header and the data of a safetensors file."""
    data = Path(path).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def join_file(path, header, data):
    text = json.dumps(header).encode()
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)
