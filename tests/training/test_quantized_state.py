"""Optimizers with packed moments, against the same optimizers in float."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import NamedSharding, P, lax
from jax.sharding import AxisType

import gizquant_jax as gq
from gizquant_jax.training import quantized_state
from gizquant_jax.training._moments import Storage, pack, unpack
from tests.support.helpers import DATA, assert_same, distance, gaussian
from tests.support.models_to_train import FRAMEWORKS, flat, import_nnx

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
@pytest.mark.sample(1)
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
@pytest.mark.sample(5)
def test_packing_is_unbiased(shape, signed, bits):
    moment = gaussian(*shape) * 1e-12 if signed else (1 + gaussian(*shape) ** 2) * 1e-24
    draws = lax.map(lambda seed: unpack(*pack(moment, bits, signed, Storage.CODES, seed)), SEEDS)
    assert distance(np.mean(draws, axis=0), moment) < distance(draws[0], moment) / 10


SEEDS = np.random.default_rng(0).integers(1 << 32, size=256, dtype=np.uint32)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.slow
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
    found = unpack(*pack(moment, 4, False, Storage.CODES, np.uint32(0)))
    assert np.isnan(found[2, 2])
    moment[2, 2] = 1
    found = unpack(*pack(moment, 4, False, Storage.CODES, np.uint32(0)))
    assert found[0, 0] > 0 and found[1, 1] == 0


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.sample(1)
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


@pytest.mark.slow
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
    with pytest.warns(gq.DenseWarning, match="stays in float"):
        quantized_state(optax.rmsprop(1e-2, centered=True)).init(PARAMS)
    with pytest.raises(gq.GizquantError, match="4 or 8"):
        quantized_state(optax.adam(1e-2), 16)


def steps_of(optimizer, gradients):
    """The sum of the updates for a stack of gradients, and the last state."""

    def step(state, gradient):
        return optimizer.update(gradient, state)[::-1]

    state, updates = lax.scan(step, optimizer.init(gradients[0]), gradients)
    return np.sum(updates, axis=0), state


@pytest.mark.parametrize(
    ("shape", "large", "bits"),
    [((4096,), 7, 8), ((1024, 8), 7, 4), ((4, 1024), np.s_[:, 7], 8)],
    ids=str,
)
def test_one_large_gradient_does_not_hold_back_the_others(shape, large, bits):
    sizes = np.ones(shape, np.float32)
    sizes[large] = 1e6
    gradients, adam = (0.5 + gaussian(30, *shape)) * sizes, optax.adam(1e-2)
    found, state = steps_of(quantized_state(adam, bits), gradients)
    wanted, float_state = steps_of(adam, gradients)
    assert distance(found, wanted) < 0.05
    assert nbytes(state) < 0.51 * nbytes(float_state)


@pytest.mark.parametrize(("bits", "tolerance"), [(8, 0.04), (4, 0.35)])
def test_a_large_row_and_a_large_column_cost_a_matrix_no_precision(bits, tolerance):
    gradients, adam = 0.5 + gaussian(30, 64, 64), optax.adam(1e-2)
    gradients[:, 7] *= 1e4
    gradients[:, :, 9] *= 1e4
    found, _ = steps_of(quantized_state(adam, bits), gradients)
    assert distance(found, steps_of(adam, gradients)[0]) < tolerance


@pytest.mark.parametrize("bits", [8, 4])
def test_a_vector_s_moments_move_by_steps_far_below_bfloat16_s(bits):
    optimizer = quantized_state(optax.scale_by_rms(decay=0.9995, initial_scale=1.0), bits)
    _, state = steps_of(optimizer, np.zeros((700, 1024), np.float32))
    moment = unpack(state.inner.nu, *state.scales)
    assert float(moment.mean()) == pytest.approx(0.9995**700, rel=0.01)


class ScaleByAdamState(NamedTuple):
    """It has only the names of optax's class."""

    mu: jax.Array
    nu: jax.Array


@pytest.mark.parametrize("bits", [8, 4])
def test_a_class_that_is_not_optax_s_is_kept_exactly(bits):
    def update(gradient, state, params=None):
        return state.mu * state.nu, ScaleByAdamState(state.mu + gradient, state.nu - gradient)

    own = optax.GradientTransformation(lambda w: ScaleByAdamState(w, -w), update)
    gradients = gaussian(5, 32, 32)
    with pytest.warns(gq.DenseWarning, match="stays in float"):
        found, _ = steps_of(quantized_state(own, bits), gradients)
    assert distance(found, steps_of(own, gradients)[0]) < 1e-6


@pytest.mark.parametrize(("bits", "dtype"), [(8, "bfloat16"), (4, "float32")])
def test_moments_keep_their_codes_while_gradients_accumulate(bits, dtype):
    optimizer = quantized_state(optax.MultiSteps(optax.adam(1e-2, mu_dtype=dtype), 3), bits)
    update, state, moments = jax.jit(optimizer.update), optimizer.init(PARAMS), []
    for _ in range(6):
        _, state = update(PARAMS, state)
        moments.append((state.inner.inner_opt_state, state.scales))
    assert_same(moments[4], moments[2])
    assert not np.array_equal(moments[5][0][0].mu["w"], moments[4][0][0].mu["w"])


def test_rows_that_rest_keep_their_values_while_others_move():
    def update(gradient, state, params=None):
        trace = jnp.where(gradient == 0, state.trace, 0.9 * state.trace + gradient)
        return trace, optax.TraceState(trace)

    lazy = quantized_state(optax.GradientTransformation(optax.trace(0.9).init, update))
    gradients = gaussian(100, 64, 64) / 4
    gradients[0] *= 4
    gradients[1:, :32] = 0
    _, state = steps_of(lazy, gradients)
    assert distance(unpack(state.inner.trace, *state.scales)[:32], gradients[0, :32]) < 0.03


@pytest.mark.parametrize("bits", [8, pytest.param(4, marks=pytest.mark.slow)])
def test_a_donated_step_takes_at_most_12_bytes_a_parameter(bits):
    params = [jax.ShapeDtypeStruct((256, 256), jnp.float32)] * 8
    optimizer = quantized_state(optax.adamw(1e-3), bits)

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, gradients):
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    state = jax.eval_shape(optimizer.init, params)
    memory = step.lower(params, state, params).compile().memory_analysis()
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes <= 12 * 8 * 256**2


@pytest.mark.parametrize("bits", [8, 4])
def test_a_jitted_init_computes_no_scales(bits):
    """XLA would compute them while it compiles, at some seconds for a million values."""
    optimizer = quantized_state(optax.chain(optax.scale_by_adam(), optax.scale_by_rss(0.1)), bits)
    lowered = jax.jit(optimizer.init).lower(PARAMS["w"])
    assert "reduce" not in lowered.as_text()
    state = lowered.compile()(PARAMS["w"])
    mu, nu, sums = map(
        unpack, (state.inner[0].mu, state.inner[0].nu, *state.inner[1]), state.scales
    )
    assert not mu.any() and not nu.any() and np.allclose(sums, 0.1, rtol=2**-8)


def test_a_jitted_init_keeps_moments_that_are_not_constant():
    warm = optax.GradientTransformation(optax.TraceState, optax.trace(0.9).update)
    state = jax.jit(quantized_state(warm).init)(PARAMS["w"])
    assert distance(unpack(state.inner.trace, *state.scales), PARAMS["w"]) < 0.03


def test_optax_s_helpers_read_the_optimizer_s_own_fields():
    optimizer = optax.contrib.schedule_free_adamw(1e-2)
    found, wanted = (
        optax.contrib.schedule_free_eval_params(trained(each)[1], PARAMS)["w"] - PARAMS["w"]
        for each in (quantized_state(optimizer), optimizer)
    )
    assert distance(found, wanted) < 0.05
    assert not hasattr(quantized_state(optax.scale_by_adam()).init(PARAMS), "mu")


def test_within_shard_map_a_whole_parameter_may_follow_a_split_one():
    mesh = jax.make_mesh((2,), ("model",), (AxisType.Auto,))
    optimizer = quantized_state(optax.trace(0.9))

    def second_update(gradients):
        _, state = optimizer.update(gradients, optimizer.init(gradients))
        return optimizer.update(gradients, state)[0]

    specs, w = [P("model"), P()], PARAMS["w"]
    found = jax.jit(jax.shard_map(second_update, mesh=mesh, in_specs=(specs,), out_specs=specs))(
        [w, w]
    )
    assert all(distance(each, 1.9 * w) < 0.03 for each in found)
