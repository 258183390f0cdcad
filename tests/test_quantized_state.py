"""Optimizers with packed moments, against the same optimizers in float."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import NamedSharding, P, lax
from jax.sharding import AxisType

import gizquant_jax as gq
from gizquant_jax.training import quantized_state
from gizquant_jax.training._moments import pack, unpack
from tests.helpers import DATA, assert_same, distance, gaussian
from tests.models_to_train import FRAMEWORKS, flat, import_nnx

PARAMS = {"w": gaussian(64, 96), "bias": gaussian(96)}
SPREAD = np.outer(np.geomspace(1e-3, 1, 64), np.geomspace(1, 1e-2, 96)).astype(np.float32)
OPTIMIZERS = {
    "adamw": optax.adamw(1e-2),
    "momentum": optax.sgd(1e-2, momentum=0.9),
    "adagrad": optax.adagrad(1e-2, 0.0),
    "within others": optax.MultiSteps(
        optax.chain(optax.clip(1), optax.inject_hyperparams(optax.adam)(1e-2)), 2
    ),
}


def nbytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def trained(optimizer, steps=40):
    """The change of the parameters, and the state, after noisy gradients of very unlike sizes."""

    def step(carry, key):
        params, state = carry
        gradients = jax.tree.map(lambda w: 0.5 + jax.random.normal(key, w.shape), params)
        gradients["w"] *= SPREAD
        updates, state = optimizer.update(gradients, state, params)
        return (optax.apply_updates(params, updates), state), None

    keys = jax.random.split(jax.random.key(0), steps)
    (params, state), _ = lax.scan(step, (PARAMS, optimizer.init(PARAMS)), keys)
    return params["w"] - PARAMS["w"], state


@pytest.mark.parametrize(
    ("name", "bits", "tolerance"), [*((name, 8, 0.05) for name in OPTIMIZERS), ("adamw", 4, 0.35)]
)
def test_the_path_follows_the_float_optimizer_s(name, bits, tolerance):
    found, _ = trained(quantized_state(OPTIMIZERS[name], bits))
    assert 1e-4 < distance(found, trained(OPTIMIZERS[name])[0]) < tolerance


@pytest.mark.parametrize(("bits", "share"), [(8, 0.3), (4, 0.17)])
def test_adamw_s_state_is_that_much_smaller(bits, share):
    optimizer = OPTIMIZERS["adamw"]
    packed = quantized_state(optimizer, bits).init(PARAMS)
    assert nbytes(packed) < share * nbytes(optimizer.init(PARAMS))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("shape", [(2048,), (3, 3, 16, 10), (33, 35)], ids=str)
def test_packing_is_unbiased(shape, signed, bits):
    moment = gaussian(*shape) * 1e-12 if signed else (1 + gaussian(*shape) ** 2) * 1e-24
    draws = lax.map(lambda seed: unpack(*pack(moment, bits, signed, seed)), SEEDS)
    assert distance(np.mean(draws, axis=0), moment) < distance(draws[0], moment) / 10


SEEDS = np.random.default_rng(0).integers(1 << 32, size=256, dtype=np.uint32)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_second_moment_decays_by_steps_far_below_a_code(bits):
    optimizer = quantized_state(optax.scale_by_rms(decay=0.999, initial_scale=1.0), bits)
    gradients = (
        jnp.zeros((64, 64)).at[np.arange(64), np.arange(64)].set(1)
    )  # These hold the scales.

    def step(_, state):
        return optimizer.update(gradients, state)[1]

    state = lax.fori_loop(0, 700, step, optimizer.init(gradients))
    moment = unpack(state.inner.nu, *state.scales)
    assert float(moment[gradients == 0].mean()) == pytest.approx(0.999**700, rel=0.05)


def test_a_tiny_second_moment_never_becomes_zero_and_a_nan_stays():
    moment = np.ones((64, 64), np.float32)
    moment[0, 0], moment[1, 1], moment[2, 2] = 1e-20, 0, np.nan
    found = unpack(*pack(moment, 4, False, np.uint32(0)))
    assert np.isnan(found[2, 2])
    moment[2, 2] = 1
    found = unpack(*pack(moment, 4, False, np.uint32(0)))
    assert found[0, 0] > 0 and found[1, 1] == 0


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_state_is_split_like_the_parameters(kind, bits):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2)
    sharding = NamedSharding(mesh, P("data", "model"))
    optimizer = quantized_state(optax.adamw(1e-2), bits)
    wanted, _ = optimizer.update(PARAMS["w"], optimizer.init(PARAMS["w"]), PARAMS["w"])
    with jax.set_mesh(mesh):
        w = jax.device_put(PARAMS["w"], sharding)
        first = optimizer.init(w)
        compiled = jax.jit(optimizer.update).lower(w, first, w).compile()
        updates, second = compiled(w, first, w)
    assert distance(updates, wanted) < 1e-6
    assert "all-gather" not in compiled.as_text()
    for state in (first, second):
        for moment in (state.inner[0].mu, state.inner[0].nu):
            assert moment.sharding.is_equivalent_to(sharding, 2)


@pytest.mark.parametrize("bits", [8, 4])
def test_the_state_survives_orbax(bits, tmp_path):
    import orbax.checkpoint as ocp

    optimizer = quantized_state(OPTIMIZERS["adamw"], bits)
    _, state = trained(optimizer, steps=2)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        assert_same(checkpointer.restore(tmp_path / "state", optimizer.init(PARAMS)), state)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_golden_state_keeps_its_meaning(bits):
    """The file is never written again. It holds Adam's state after one gradient."""
    gradient = gaussian(32, 32)
    template = quantized_state(optax.scale_by_adam(), bits).init(gradient)
    state = gq.load(DATA / "golden" / f"adam-{bits}-bits.safetensors", like=template)
    first, second = map(unpack, (state.inner.mu, state.inner.nu), state.scales)
    tolerance = {8: 0.03, 4: 0.25}[bits]
    assert distance(first, gradient / 10) < tolerance
    assert distance(second, gradient**2 / 1000) < tolerance


def test_optax_derives_the_state_s_specs_from_the_parameters():
    optimizer, specs = quantized_state(optax.adam(1e-2)), {"w": P("data"), "bias": P()}
    found = optax.tree_map_params(
        optimizer,
        lambda _, spec: spec,
        optimizer.init(PARAMS),
        specs,
        transform_non_params=lambda _: P(),
    )
    assert (found.inner[0].nu, found.scales) == (specs, P())


def test_an_equinox_module_with_holes():
    _, params = FRAMEWORKS["equinox"]()
    optimizer = quantized_state(optax.adam(1e-2))
    updates, state = jax.jit(optimizer.update)(params, optimizer.init(params))
    assert state.inner[0].mu.layers[0].weight.dtype == jnp.uint8
    assert distance(flat(updates), -1e-2 * np.sign(flat(params))) < 1e-2


def test_nnx_s_own_optimizer():
    nnx = import_nnx()
    apply, model = FRAMEWORKS["nnx"]()
    optimizer = nnx.Optimizer(model, quantized_state(optax.adam(1e-2)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda model: (apply(model, x) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return loss

    losses = [step(model, optimizer, gaussian(8, 64)) for _ in range(20)]
    assert losses[-1] < losses[0] / 5
    assert nbytes(nnx.state(optimizer)) < 0.6 * nbytes(nnx.state(model))


def test_only_moments_are_packed():
    state = quantized_state(optax.chain(optax.adam(1e-2), optax.ema(0.9))).init(PARAMS)
    assert state.inner[1].ema["w"].dtype == jnp.float32
    with pytest.warns(gq.DenseWarning, match="centred RMSProp"):
        quantized_state(optax.rmsprop(1e-2, centered=True)).init(PARAMS)
    with pytest.raises(gq.GizquantError, match="4 or 8"):
        quantized_state(optax.adam(1e-2), 16)
