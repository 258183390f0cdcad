"""A format that codes two inputs together needs only the block-level methods of `Format`."""

import jax.numpy as jnp
import numpy as np
import pytest

import gizquant_jax as gq
from gizquant_jax._formats.registry import FORMATS
from tests.support.helpers import assert_same, dense, distance, gaussian
from tests.support.vector_format import POINTS, Pairs

# 256 points on a sunflower spiral, whose density falls off outwards.
W = gaussian(32, 256)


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
