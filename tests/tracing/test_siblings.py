"""Under `fuse`, weights that multiply one input take one native call, and nothing else changes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gizquant_jax as gq
from tests.support.helpers import NEEDS_NATIVE, dense, distance, gaussian, random_weight

pytestmark = NEEDS_NATIVE

X = gaussian(3, 200)


def attention_inputs(params, x):
    """Each product's result is used before the next weight is even transposed."""
    return [jnp.tanh(x @ params[name].T + 1) for name in "qkv"]


def weights(*formats):
    return {
        name: random_weight(format, rows, 200)
        for name, format, rows in zip("qkv", formats, (48, 20, 33), strict=True)
    }


def calls(function, *args):
    return jax.jit(function).lower(*args).as_text().count("custom_call @gizquant_linear")


def check(function, params, *args, tolerance=1e-5, **options):
    found = jax.jit(gq.fuse(function, strict=True, **options))(params, *args)
    wanted = jax.jit(function)({name: np.float32(dense(q)) for name, q in params.items()}, *args)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert distance(one, other) < tolerance


@pytest.mark.parametrize(
    ("formats", "count"), [(["q4"] * 3, 1), (["q4", "int8", "q4"], 2), (["t4"] * 3, 0)]
)
def test_weights_of_one_format_share_a_call(formats, count):
    params = weights(*formats)
    assert calls(gq.fuse(attention_inputs), params, X) == count
    check(attention_inputs, params, X / 100)


def test_only_products_of_the_same_rows_share_one():
    def apply(params, x):
        of_columns = jnp.einsum("it,oi->to", x, params["k"])
        weight_first = jnp.einsum("oi,ti->ot", params["v"], x)
        return x @ params["q"].T, of_columns, weight_first, (x + 1) @ params["q"].T

    params, x = weights("q4", "q4", "q4"), gaussian(200, 200)
    assert calls(gq.fuse(apply), params, x) == 3
    check(apply, params, x)


def test_each_layer_s_own_cast_of_the_input_does_not_hide_it():
    def apply(params, x):
        return [x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16).T for w in params.values()]

    assert calls(gq.fuse(apply), weights("q4", "q4", "q4"), X) == 1
    check(apply, weights("q4", "q4", "q4"), X, tolerance=0.01)


def test_derivatives_vmap_and_export_take_the_call_apart():
    params = weights("q4", "q4", "q4")

    def loss(params, x, implementation=None):
        return sum(
            y.sum() for y in gq.fuse(attention_inputs, implementation=implementation)(params, x)
        )

    def transformed(implementation):
        def of_scales(scales, x):
            return loss(params | {"k": params["k"].replace(scales=scales)}, x, implementation)

        scales = np.float32(params["k"].scales)
        return (
            *jax.grad(of_scales, (0, 1))(scales, X / 100),
            jax.vmap(of_scales, (None, 0))(scales, X[:, None] / 100),
            jax.vmap(of_scales, (0, None))(np.stack([scales, 2 * scales]), X / 100),
        )

    for found, wanted in zip(
        *(jax.jit(transformed, static_argnums=0)(each) for each in (None, "xla")), strict=True
    ):
        assert distance(found, wanted) < 1e-4
    exported = jax.export.export(jax.jit(loss), platforms=["tpu"])(params, X)
    assert exported.mlir_module().count("tpu_custom_call") >= 3
