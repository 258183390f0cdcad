"""Valid weights of any size in any format, quickly, for checking kernels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from gizquant_jax._backends.chips import Chip
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.quantized import Layout, Quantized
from gizquant_jax._formats.registry import FormatLike, parse_format
from gizquant_jax._ops.definitions import reordered
from gizquant_jax._ops.encode_op import EncodeOp, Guides


def sample_tokens(count: int, width: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    return np.random.default_rng(1).standard_normal((count, width), np.float32).astype(dtype)


def sample_experts(q: Quantized, count: int) -> Quantized:
    """A stack in which each expert has the leaves of `q` in another order."""

    def of_expert(name: str, leaf: np.ndarray, expert: int) -> np.ndarray:
        if name == "codebook":  # It has to stay sorted.
            return (leaf * (1 - expert / 8)).astype(leaf.dtype)
        return np.roll(leaf, expert, -1)

    leaves = {
        name: jnp.asarray(np.stack([of_expert(name, leaf, expert) for expert in range(count)]))
        for name, leaf in jax.device_get(q.leaves).items()
    }
    return q.replace(**leaves)


def sample_weight(
    format: FormatLike, layout: Layout, outputs: int = 150, inputs: int = 300
) -> Quantized:
    """For a format that takes only full blocks, `inputs` is rounded up."""
    scheme = parse_format(format)
    if scheme.fallback(inputs) != scheme:
        inputs += -inputs % scheme.input_multiple
    make = _enlarged if scheme.encodes and scheme.decoding.is_scalar else _random_bits
    return _relayout(make(scheme, View((outputs, inputs), (1,))), layout)


_relayout = jax.jit(reordered, static_argnums=1)


@functools.cache
def _small_weight(scheme: Format) -> Quantized:
    rng = np.random.default_rng(0)
    outputs, inputs = 64, max(512, scheme.input_multiple)
    w = rng.standard_normal((outputs, inputs)) * rng.uniform(0.01, 0.1, (outputs, 1))
    scheme, codebook = scheme.with_codebook(None)
    operation = EncodeOp(scheme=scheme, layout="cpu", inputs_first=False)

    @jax.jit
    def encode(w: jax.Array) -> Quantized:
        # The primitive needs these weights for its trials, so they are made without it.
        guides = Guides(codebook, tensor_scale=scheme.tensor_scale(jnp.abs(w).max()))
        return operation.by_xla(Chip("cpu"), w, guides)

    q = jax.device_get(encode(w.astype(np.float32)))
    return q if codebook is None else q.replace(codebook=np.asarray(codebook))


def _enlarged(scheme: Format, view: View) -> Quantized:
    """Random superblocks of one small weight, so that the encoder compiles only once."""
    small = _small_weight(scheme)
    rows, columns = scheme.padded(view)
    choices = small.padded[1] // scheme.superblock_size
    rng = np.random.default_rng(0)
    source_rows = rng.integers(small.padded[0], size=rows)
    source_superblocks = rng.integers(choices, size=(columns // scheme.superblock_size, 1, rows))

    leaves = small.leaves
    for name in ("codes", *scheme.scale_specs):
        leaf = np.asarray(leaves[name])[:, source_rows]
        if name == "codes" or scheme.scale_specs[name].values_per_superblock:
            leaf = np.take_along_axis(leaf.reshape(choices, -1, rows), source_superblocks, axis=0)
        leaves[name] = jnp.asarray(leaf.reshape(-1, rows))
    return small.scheme.from_leaves(leaves, view, np.float32, "cpu")


def _random_bits(scheme: Format, view: View) -> Quantized:
    """In a trellis, and in the GGUF types that have no encoder, any codes are valid."""
    rng = np.random.default_rng(0)

    def random_leaf(leaf: Any) -> np.ndarray:
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            return rng.uniform(0.5, 2, leaf.shape).astype(leaf.dtype)
        data = rng.bytes(leaf.size * leaf.dtype.itemsize)
        return np.frombuffer(data, leaf.dtype).reshape(leaf.shape)

    return jax.tree.map(random_leaf, scheme.abstract(view, np.float32))
