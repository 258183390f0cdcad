"""A format that codes two inputs together needs only the block-level methods of `Format`."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import gizquant_jax as gq
from gizquant_jax._core import packing
from gizquant_jax._formats.decoding import ScaleSpec
from gizquant_jax._formats.registry import FORMATS
from tests.helpers import assert_same, dense, distance, gaussian

# 256 points on a sunflower spiral, whose density falls off outwards.
_INDEX = np.arange(256)
_RADIUS = 1.4 * np.sqrt(-2 * np.log(1 - (_INDEX + 0.5) / 256))
POINTS = np.float32(_RADIUS * [np.cos(2.4 * _INDEX), np.sin(2.4 * _INDEX)]).T
W = gaussian(32, 256)


@dataclasses.dataclass(frozen=True)
class Pairs(gq.Format):
    """Each two inputs share an 8-bit index, of which each holds a nibble."""

    name = "pairs"
    bits = 4
    vector_size = 2

    @property
    def scale_specs(self):
        return {"scales": ScaleSpec(jnp.float32)}

    def fit_scales(self, values, fixed_leaves, importance):
        return {"scales": values.reshape(len(values), -1, 128).std(axis=-1)}

    def quantize_block(self, targets, factors, codebook, threshold):
        pairs = (targets / factors[0]).reshape(-1, 1, 2)
        index = ((pairs - POINTS) ** 2).sum(axis=-1).argmin(axis=-1)
        codes = jnp.stack([index & 15, index >> 4], axis=-1).reshape(targets.shape)
        values = jnp.asarray(POINTS)[index].reshape(targets.shape) * factors[0]
        return codes.astype(jnp.uint32), values

    def decode_block(self, words, factors, codebook):
        codes = packing.unpack(words, self.bits)
        pairs = jnp.asarray(POINTS)[codes[0::2] | codes[1::2] << 4]
        return pairs.swapaxes(1, 2).reshape(codes.shape) * jnp.repeat(factors[0], 128, axis=0)


def test_it_encodes_multiplies_and_is_saved(tmp_path, monkeypatch):
    q, x = gq.encode(W, Pairs()), gaussian(1, 256, seed=1)
    scales = W.reshape(32, 2, 128).std(axis=-1).repeat(128, axis=1)
    nearest = (((W / scales).reshape(-1, 1, 2) - POINTS) ** 2).sum(axis=-1).argmin(axis=-1)
    assert distance(dense(q), POINTS[nearest].reshape(W.shape) * scales) < 1e-6
    assert gq.plan(q).implementation == "xla"
    assert distance(gq.linear(x, q), x @ dense(q).T) < 1e-5
    monkeypatch.setitem(FORMATS, "pairs", Pairs())
    gq.save(tmp_path / "m", {"w": q})
    assert_same(gq.load(tmp_path / "m"), {"w": q})
    with pytest.raises(gq.GizquantError, match="no stochastic rounding"):
        gq.encode(W, Pairs(), key=jnp.zeros(2, jnp.uint32))


def test_it_gains_from_error_feedback():
    x = gaussian(2048, 256, seed=1) * np.geomspace(1, 0.03, 256) @ gaussian(256, 256, seed=2)
    plain, fed = (gq.encode(W, Pairs(), hessian=hessian) for hessian in (None, x.T @ x))
    plain_error, fed_error = (distance(x @ dense(q).T, x @ W.T) ** 2 for q in (plain, fed))
    assert fed_error < plain_error / 3
