"""Routers, and weights that would grow, stay dense unless they are named."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import gizquant_jax as gq
from tests.support.helpers import gaussian

X = gaussian(8, 128, seed=1)
# No name says what its weight is for, and 16 experts leave no padding.
PARAMS = {"a": gaussian(128, 16), "b": gaussian(16, 128, 16), "c": gaussian(128, 16, seed=2)}


def by_ragged_dot(p, x):
    expert = jnp.argmax(x @ p["a"], axis=1)
    y = lax.ragged_dot(x[jnp.argsort(expert)], p["b"], jnp.bincount(expert, length=16))
    return y + x @ p["c"]


def by_gather(p, x):
    shares, experts = lax.top_k(jax.nn.softmax(x @ p["a"]), 2)
    return jnp.einsum("ti,tkio,tk->to", x, p["b"][experts], shares) + x @ p["c"]


def by_mask(p, x):
    scores = x @ p["a"]
    gates = jnp.where(scores >= lax.top_k(scores, 2)[0][:, -1:], jax.nn.sigmoid(scores), 0)
    return (jnp.einsum("ti,eio->teo", x, p["b"]) * gates[..., None]).sum(axis=1) + x @ p["c"]


def in_a_loop(p, x):
    return lax.map(lambda x: jax.checkpoint(jax.jit(by_ragged_dot))(p, x), x[None])


def packed_names(tree):
    return {name for name, leaf in tree.items() if isinstance(leaf, gq.Quantized)}


@pytest.mark.parametrize("mixture", [by_ragged_dot, by_gather, by_mask, in_a_loop])
def test_a_router_is_known_by_its_use(mixture):
    linears = gq.find_linears(lambda p, x: mixture(p, x).argmax(axis=-1), PARAMS, X)
    assert {name: linear.is_router for name, linear in linears.items()} == {
        "a": True,
        "b": False,
        "c": False,
    }


def test_a_router_stays_dense_unless_it_is_named():
    linears = gq.find_linears(by_ragged_dot, PARAMS, X)
    assert packed_names(gq.quantize(PARAMS, "q4", linears)) == {"b", "c"}
    assert gq.quantize(PARAMS, {"a": "q4"}, linears)["a"].input_axes == (0,)


@pytest.mark.slow
def test_calibration_and_budgets_leave_a_router_dense():
    assert packed_names(gq.quantize_blocks([(by_mask, PARAMS)], "q4", [X])[0]) == {"b", "c"}
    assert gq.choose_formats(by_mask, PARAMS, [X], bits=5, formats=["q4"]).keys() == {"b", "c"}


def test_a_router_is_known_by_its_name():
    def apply(p, x):
        return sum(x @ w for w in p.values())

    params = dict.fromkeys(["moe.router.kernel", "moe.gate", "mlp.gate", "mlp.up"], PARAMS["a"])
    packed = gq.quantize(params, "q4", gq.find_linears(apply, params, X))
    assert packed_names(packed) == {"mlp.gate", "mlp.up"}


@pytest.mark.parametrize("shape", [(128, 4), (3, 64), (9, 1)])
def test_a_weight_that_would_grow_stays_dense(shape):
    params = {"small": gaussian(*shape), "large": PARAMS["a"]}
    linears = dict.fromkeys(params, gq.Linear((0,)))
    assert packed_names(gq.quantize(params, "q4", linears)) == {"large"}
    with pytest.warns(gq.DenseWarning, match="nothing was packed"):
        assert not packed_names(gq.quantize(params, "q4", {"small": linears["small"]}))
