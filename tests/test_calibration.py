"""Second moments, error feedback and budgets, as functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gizquant_jax as gq
from tests.helpers import assert_same, dense, distance, gaussian, weight

W = gaussian(32, 256)


def moments(tokens=2048):
    x = (
        gaussian(tokens, 256, seed=1)
        * np.geomspace(1, 0.03, 256, dtype="f4")
        @ gaussian(256, 256, seed=2)
    )
    return x.T @ x / tokens


def loss(q, hessian):
    error = dense(q) - W
    return np.einsum("oi,ij,oj->", error, hessian, error, dtype=float, optimize=True)


@pytest.mark.parametrize("format", ["q2", "q4", "q7", "k4", "k6", "w4", "int4"])
def test_feedback_beats_plain_rounding_in_the_same_bytes(format):
    plain, fed = weight(format), gq.encode(W, format, hessian=moments())
    assert loss(fed, moments()) < loss(plain, moments()) / 3
    assert (fed.scheme, fed.nbytes) == (plain.scheme, plain.nbytes)
    alive = np.arange(256) % 3 > 0
    for poor in (
        moments(5),
        moments() * np.outer(alive, alive),
        np.ones((256, 256)),
        np.zeros((256, 256)),
        moments() * 1e-30,
    ):
        q = gq.encode(W, format, hessian=poor)
        assert loss(q, poor) <= 1.001 * loss(plain, poor)
        assert distance(dense(q), W) < 1


def test_feedback_is_as_good_as_a_textbook_gptq():
    hessian = moments()
    upper = np.linalg.cholesky(
        np.linalg.inv(hessian + 0.01 * np.diag(hessian).mean() * np.eye(256))
    ).T
    rest, rounded = W.astype(float), np.zeros_like(W)
    for i in range(256):
        if i % 32 == 0:
            scale = np.abs(rest[:, i : i + 32]).max(axis=1) / 7.5
        rounded[:, i] = np.clip(np.round(rest[:, i] / scale), -8, 7) * scale
        rest[:, i:] -= np.outer((rest[:, i] - rounded[:, i]) / upper[i, i], upper[i, i:])
    assert loss(gq.encode(W, "int4", hessian=hessian), hessian) < np.trace(
        (rounded - W) @ hessian @ (rounded - W).T
    )


def test_feedback_maps_over_stacks():
    hessians = np.stack([moments(), moments(100)])
    mapped = jax.vmap(lambda hessian: gq.encode(W, "q4", hessian=hessian))(hessians)
    for layer, hessian in enumerate(hessians):
        layer_weight = jax.tree.map(lambda leaf, layer=layer: leaf[layer], mapped)
        assert loss(layer_weight, hessian) < 1.1 * loss(
            gq.encode(W, "q4", hessian=hessian), hessian
        )


@pytest.mark.parametrize("format", ["k4", "iq4_xs", "int4", "q4"])
def test_importance_favours_its_inputs(format):
    importance = np.exp(2 * gaussian(256, seed=3))
    q = gq.encode(W, format, importance=importance)
    assert loss(q, np.diag(importance)) < 0.85 * loss(weight(format), np.diag(importance))


def test_wrong_moments_are_refused():
    for hessian, words in [(np.eye(32), "input_axes"), (np.full((256, 256), np.nan), "NaN")]:
        with pytest.raises(gq.GizquantError, match=words):
            gq.encode(W, hessian=hessian)


def test_calibrate_gathers_every_input():
    def apply(p, x):
        both = x @ p["a"] + x @ p["b"].T
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), both, p["layers"])[0]

    params = {"a": gaussian(8, 8), "b": gaussian(8, 8, seed=1), "layers": gaussian(2, 8, 8)}
    x = gaussian(30, 8, seed=2)
    found = gq.calibrate(apply, params, [x[:10], x[10:]])
    first = x @ (params["a"] + params["b"].T)
    second = np.tanh(first @ params["layers"][0])
    assert found["a"].hessian is found["b"].hessian
    assert distance(found["a"].hessian, x.T @ x / 30) < 1e-5
    assert distance(found["layers"].hessian, [first.T @ first / 30, second.T @ second / 30]) < 1e-5


def test_a_budget_spends_where_the_output_depends_on_it():
    def apply(p, x):
        return 10 * x @ p["loud"].T + x @ p["quiet"].T / 10

    params, batches = {"loud": W, "quiet": gaussian(32, 256, seed=1)}, [gaussian(64, 256, seed=2)]
    chosen = gq.choose_formats(
        apply, params, batches, bits=4.2, formats=["q2", "q4", "q5"], metric="mse"
    )
    assert {name: scheme.name for name, scheme in chosen.items()} == {"loud": "q5", "quiet": "q2"}
    packed = gq.quantize(params, chosen)
    assert sum(q.nbytes for q in packed.values()) * 8 <= 4.2 * 2 * W.size
    assert_same(packed["loud"], weight("q5"))
    with pytest.raises(gq.GizquantError, match="short of the narrowest"):
        gq.choose_formats(apply, params, batches, bits=2, formats=["q2", "q4"])
