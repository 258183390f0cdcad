"""Unmodified models on packed weights."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import gizquant_jax as gq
from tests.support.helpers import dense, distance, gaussian, temporaries, weight


def decoded(tree):
    packed = lambda leaf: isinstance(leaf, gq.Quantized)  # noqa: E731
    return jax.tree.map(
        lambda leaf: gq.decode(leaf) if packed(leaf) else leaf, tree, is_leaf=packed
    )


def check(apply, params, *args, jit=jax.jit):
    """The linears, once the fused model is seen to equal the model on decoded weights."""
    linears = gq.find_linears(apply, params, *args)
    packed = gq.quantize(params, "q4", linears)
    assert (
        distance(jit(gq.fuse(apply, strict=True))(packed, *args), apply(decoded(packed), *args))
        < 1e-4
    )
    return {name: (linear.input_axes, linear.stack_dims) for name, linear in linears.items()}


def scanned(w, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0]


SQUARE, STACK = (32, 32), (3, 32, 32)
CASES = {
    "matmul": (lambda w, x: x @ w, SQUARE, (0,), 0),
    "transposed": (lambda w, x: x @ w.T, SQUARE, (1,), 0),
    "weight first": (lambda w, x: w @ x.T, SQUARE, (1,), 0),
    "heads in": (lambda w, x: jnp.einsum("ti,ihd->htd", x, w), (32, 4, 8), (0,), 0),
    "heads out": (
        lambda w, x: jnp.einsum("thd,hdo->to", x.reshape(5, 4, 8), w),
        (4, 8, 32),
        (0, 1),
        0,
    ),
    "reshaped": (lambda w, x: x @ w.reshape(32, 32), (4, 8, 32), (0, 1), 0),
    "tied": (lambda w, x: w[jnp.array([3, 1, 3])] @ w.T, (40, 32), (1,), 0),
    "scan": (scanned, STACK, (1,), 1),
    "indexed": (lambda w, x: x @ w[0] @ w[2], STACK, (1,), 1),
    "fori": (lambda w, x: lax.fori_loop(0, 3, lambda n, x: x @ w[n], x), STACK, (1,), 1),
    "all experts": (
        lambda w, x: jnp.einsum("eti,eio->eto", jnp.stack([x, -x, 2 * x]), w),
        STACK,
        (1,),
        1,
    ),
    "routed experts": (
        lambda w, x: jnp.einsum("ti,tio->to", x, w[jnp.argmax(x[:, :3], 1)]),
        STACK,
        (1,),
        1,
    ),
    "remat": (jax.checkpoint(lambda w, x: jax.jit(jnp.matmul)(x, w)), SQUARE, (0,), 0),
    "cond": (lambda w, x: lax.cond(x.sum() > 0, lambda: x @ w, lambda: -x @ w), SQUARE, (0,), 0),
    "while": (
        lambda w, x: lax.while_loop(lambda y: jnp.abs(y).max() < 50, lambda y: y @ w, x),
        SQUARE,
        (0,),
        0,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_plain_jax(case):
    function, shape, *wanted = CASES[case]
    found = check(
        lambda p, x: function(p["w"], x),
        {"w": jnp.array(gaussian(*shape))},
        gaussian(5, 32, seed=1),
    )
    assert found == {"w": tuple(wanted)}


def test_linen():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed = nn.Embed(40, 32)
            return embed.attend(nn.remat(nn.Dense)(32)(nn.MultiHeadAttention(4)(embed(tokens))))

    tokens = jnp.arange(6)[None]
    found = check(Model().apply, jax.jit(Model().init)(jax.random.key(0), tokens), tokens)
    assert found["params.MultiHeadAttention_0.out.kernel"] == ((0, 1), 0) and len(found) == 6


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError, reason="NNX lags behind this jax")


def test_nnx(nnx):
    model = nnx.Sequential(
        nnx.Linear(32, 32, rngs=nnx.Rngs(0)), nnx.relu, nnx.Linear(32, 32, rngs=nnx.Rngs(1))
    )
    assert len(check(lambda model, x: model(x), model, gaussian(5, 32))) == 2


def test_a_change_to_an_nnx_module_is_never_lost(nnx):
    model = nnx.Sequential(
        nnx.Linear(32, 32, rngs=nnx.Rngs(0)), nnx.BatchNorm(32, rngs=nnx.Rngs(0))
    )
    x = gaussian(5, 32)
    packed = gq.quantize(model, "q4", gq.find_linears(lambda model, x: model(x), model, x))
    with pytest.raises(gq.GizquantError, match="in place"):
        gq.fuse(packed)(x)
    _, changed = gq.fuse(lambda model, x: (model(x), model))(packed, x)
    assert changed.layers[1].mean[...].any()


@pytest.mark.parametrize("jit", [eqx.filter_jit, lambda function: function], ids=["jit", "eager"])
def test_equinox(jit):
    model = eqx.nn.MLP(32, 32, 32, 1, key=jax.random.key(0))
    found = check(lambda model, x: jax.vmap(model)(x), model, gaussian(5, 32), jit=jit)
    assert found == {"layers.0.weight": ((1,), 0), "layers.1.weight": ((1,), 0)}


def test_a_dense_use_is_reported_or_refused():
    params = {"w": weight("q4")}
    with pytest.warns(gq.DenseWarning, match="'w' is needed whole and dense by sin"):
        assert (
            distance(gq.fuse(lambda p: jnp.sin(p["w"]))(params), np.sin(dense(params["w"]))) < 1e-6
        )
    with pytest.raises(gq.GizquantError, match="'w' is needed whole"):
        gq.fuse(lambda p: jnp.sin(p["w"]), strict=True)(params)


def test_a_fused_model_holds_no_dense_copy():
    def apply(params, tokens):
        return scanned(params["layers"], params["table"][tokens]) @ params["table"].T

    shapes = {"table": (8192, 2048), "layers": (2, 2048, 2048)}
    params, tokens = (
        {k: jax.ShapeDtypeStruct(v, "float32") for k, v in shapes.items()},
        jnp.arange(8),
    )
    packed = jax.eval_shape(
        lambda tree: gq.quantize(tree, "q4", gq.find_linears(apply, params, tokens)), params
    )
    assert temporaries(gq.fuse(apply, strict=True), packed, tokens) < 4 * 2048 * 2048 / 3


def test_rules_and_summary():
    params = {"a": gaussian(32, 256), "b": gaussian(32, 256), "bias": gaussian(32)}
    packed = gq.quantize(params, lambda name, leaf: "q4" if name == "a" else None)
    assert gq.summary(packed).splitlines()[1].split() == [
        "a",
        "q4",
        "[32,",
        "256]",
        "4.141",
        "4.2",
        "kB",
    ]
    assert packed["b"] is params["b"]
    for rule, words in [
        ("q4", "find_linears"),
        ({"c": "q4"}, "'c' is no dense"),
        (lambda *_: None, "no weight"),
    ]:
        with pytest.raises(gq.GizquantError, match=words):
            gq.quantize(params, rule)
    with pytest.raises(gq.GizquantError, match="'a': the weight has NaN"):
        gq.quantize({"a": params["a"] * np.nan}, {"a": "q4"})


def trained(loss, start, steps, rate):
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, steps))

    def step(carry, _):
        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    return lax.scan(step, (start, optimizer.init(start)), length=steps)[0][0]


def test_training_with_fake_quantization_beats_plain_rounding():
    w, mixing = gaussian(32, 128), gaussian(16, 128, seed=1)
    seen, held_out = (gaussian(256, 16, seed=seed) @ mixing for seed in (2, 3))

    def loss(weights, x=seen):
        return ((x @ (gq.fake_quantize(weights, "q2") - w).T) ** 2).mean()

    assert loss(trained(loss, jnp.array(w), 150, 0.02), held_out) < 0.5 * loss(w, held_out)


def test_an_adapter_trains_through_a_frozen_weight():
    q, x = weight("w4"), gaussian(64, 256, seed=1)
    start = {"down": gaussian(q.shape[1], 4) / 16, "up": jnp.zeros((4, q.shape[0]))}
    wanted = x @ dense(q).T + x[:, :2] @ gaussian(2, 32, seed=2)

    def loss(adapter):
        return (
            (gq.fuse(lambda w: x @ w.T + x @ adapter["down"] @ adapter["up"])(q) - wanted) ** 2
        ).mean()

    assert loss(trained(loss, start, 100, 0.03)) < 0.05 * loss(start)


def test_a_lookup_in_a_weight_on_the_host():
    q, rows = jax.device_get(weight("q4")), np.array([5, 0])
    assert distance(gq.fuse(lambda w: w[rows])(q), dense(q)[rows]) < 1e-6
