"""Hessians, error feedback, drift correction and budgets, as functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import threadpoolctl
from jax import lax

import gizquant_jax as gq
from gizquant_jax._core import blas
from gizquant_jax._core.matrix_view import View
from gizquant_jax._transforms import drift_correction
from gizquant_jax._transforms.backpropagation import Backpropagation
from gizquant_jax._transforms.taps import Block, Passage
from tests.support.helpers import assert_same, dense, distance, gaussian, weight

W = gaussian(32, 256)


def correlated_hessian(tokens=2048):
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
@pytest.mark.sample(1)
def test_feedback_beats_plain_rounding_in_the_same_bytes(format):
    hessian = correlated_hessian()
    plain = weight(format)
    calibrated = gq.encode(W, format, hessian=hessian)
    assert loss(calibrated, hessian) < loss(plain, hessian) / 3
    assert (calibrated.scheme, calibrated.nbytes) == (plain.scheme, plain.nbytes)

    alive = np.arange(256) % 3 > 0
    # With each, bounds on the loss and on the weight's error, relative to plain rounding.
    poor_hessians = {
        "few tokens": (correlated_hessian(5), 0.05, 1.3),
        "dead inputs": (hessian * np.outer(alive, alive), 0.5, 2.5),
        "rank one": (np.ones((256, 256)), 0.05, 1.1),
        "tiny": (hessian * 1e-30, 0.35, 1.5),
    }
    plain_error = distance(dense(plain), W)
    for kind, (poor, most_loss, most_error) in poor_hessians.items():
        q = gq.encode(W, format, hessian=poor)
        assert loss(q, poor) < most_loss * loss(plain, poor), kind
        assert distance(dense(q), W) < most_error * plain_error, kind
    uninformed = gq.encode(W, format, hessian=np.zeros((256, 256)))
    assert distance(dense(uninformed), W) < 1.001 * plain_error


def test_feedback_is_as_good_as_a_textbook_gptq():
    hessian = correlated_hessian()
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


@pytest.mark.slow
def test_feedback_maps_over_stacks():
    hessians = np.stack([correlated_hessian(), correlated_hessian(100)])
    mapped = jax.vmap(lambda hessian: gq.encode(W, "q4", hessian=hessian))(hessians)
    for layer, hessian in enumerate(hessians):
        layer_weight = jax.tree.map(lambda leaf, layer=layer: leaf[layer], mapped)
        assert loss(layer_weight, hessian) < 1.1 * loss(
            gq.encode(W, "q4", hessian=hessian), hessian
        )


@pytest.mark.parametrize("format", ["k4", "iq4_xs", "int4", "q4"])
@pytest.mark.slow
def test_importance_favours_its_inputs(format):
    importance = np.exp(2 * gaussian(256, seed=3))
    q = gq.encode(W, format, importance=importance)
    assert loss(q, np.diag(importance)) < 0.85 * loss(weight(format), np.diag(importance))


def test_wrong_hessians_are_refused():
    for hessian, words in [(np.eye(32), "input_axes"), (np.full((256, 256), np.nan), "NaN")]:
        with pytest.raises(gq.GizquantError, match=words):
            gq.encode(W, hessian=hessian)


def test_calibrate_gathers_every_input():
    def apply(p, x):
        both = x @ p["a"] + x @ p["b"].T
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), both, p["layers"])[0]

    params = {"a": gaussian(8, 8), "b": gaussian(8, 8, seed=1), "layers": gaussian(2, 8, 8)}
    x = gaussian(30, 8, seed=2)
    linears = gq.calibrate(apply, params, [x[:10], x[10:]])
    first = x @ (params["a"] + params["b"].T)
    second = np.tanh(first @ params["layers"][0])
    assert linears["a"].hessian is linears["b"].hessian
    assert distance(linears["a"].hessian, x.T @ x / 30) < 1e-5
    assert (
        distance(linears["layers"].hessian, [first.T @ first / 30, second.T @ second / 30]) < 1e-5
    )


def linear_layer(params, x):
    return x @ params["w"].T


def calibrated_loss(batches, mixing, calibrate):
    """The loss on all inputs of the batches' distribution, relative to that of plain rounding."""
    w = gaussian(256, 256)
    errors = (dense(q) - w for q in (calibrate({"w": w}, batches)["w"], weight("q4", 256)))
    calibrated, plain = (np.square(mixing @ error.T).sum() for error in errors)
    return calibrated / plain


def at_once(params, batches):
    return gq.quantize(params, "q4", gq.calibrate(linear_layer, params, batches))


def by_blocks(params, batches):
    return gq.quantize_blocks([(linear_layer, params)], "q4", batches, metric="mse")[0]


@pytest.mark.parametrize("calibrate", [at_once, pytest.param(by_blocks, marks=pytest.mark.slow)])
@pytest.mark.parametrize("decay", [1, 0.03])
@pytest.mark.sample(1)
def test_too_few_tokens_do_no_harm(decay, calibrate):
    mixing = np.diag(np.geomspace(1, decay, 256, dtype="f4"))
    batches = list(gaussian(64, 8, 256, seed=1) @ mixing)
    for some in (batches[:1], batches[:8], batches, batches[:2] * 32):
        assert calibrated_loss(some, mixing, calibrate) < 1.005, len(some)


def test_ample_tokens_are_trusted_in_full():
    mixing = np.geomspace(1, 0.03, 256, dtype="f4")[:, None] * gaussian(256, 256, seed=2)
    batches = [gaussian(8192, 256, seed=1) @ mixing]

    def trusting(params, batches):
        return {"w": gq.encode(params["w"], "q4", hessian=batches[0].T @ batches[0])}

    found, best = (calibrated_loss(batches, mixing, way) for way in (at_once, trusting))
    assert found < 1.02 * best < 0.3


def test_tokens_that_share_a_topic_are_damped_more_than_cross_validation_asks():
    """Each of 64 passages has 16 alike tokens. Without the least damping, the loss is 1.07."""
    tokens = gaussian(64, 256, seed=1).repeat(16, axis=0) + gaussian(1024, 256, seed=2)
    mixing = np.diag(np.geomspace(1, 0.3, 256, dtype="f4"))
    assert calibrated_loss([tokens @ mixing], mixing, at_once) < 1.05


def test_a_repeated_sentence_counts_once():
    params = {"table": gaussian(50, 8), "w": gaussian(8, 8)}
    batch = {"ids": np.tile(np.arange(10), (4, 20)), "mask": np.ones((4, 200), int)}
    linears = gq.calibrate(lambda p, batch: p["table"][batch["ids"]] @ p["w"], params, [batch])
    assert linears["w"].tokens == pytest.approx(10, abs=1)


def test_a_hessian_with_nan_is_refused_though_its_tokens_are_few():
    linear = gq.Linear((1,), hessian=np.full((256, 256), np.nan), tokens=np.float32(2))
    with pytest.raises(gq.GizquantError, match="NaN"):
        linear.encode(W, "q4")


@pytest.mark.parametrize("batches", [[[1, 2, 3], [4]], [[[1, 2], [3]]], [{"ids": [[1, 2], [3]]}]])
def test_lists_of_tokens_are_refused_with_the_remedy(batches):
    for call in (
        lambda: gq.calibrate(linear_layer, {"w": W}, batches),
        lambda: gq.choose_formats(linear_layer, {"w": W}, batches, bits=4),
        lambda: gq.quantize_blocks([(linear_layer, {"w": W})], "q4", batches),
    ):
        with pytest.raises(gq.GizquantError, match="batches of their own"):
            call()


def test_find_linears_explains_ragged_lists():
    with pytest.raises(gq.GizquantError, match="differ in length"):
        gq.find_linears(lambda p, ids: p["w"][jnp.array(ids)], {"w": W}, [[1, 2], [3]])


def test_blas_has_one_thread_until_the_last_caller_is_done():
    def threads():
        libraries = threadpoolctl.threadpool_info()
        return {each["num_threads"] for each in libraries if each["user_api"] == "blas"}

    limited = blas.single_threaded(threads)
    limited()  # This loads JAX's BLAS.
    with threadpoolctl.threadpool_limits(2, "blas"):
        assert blas.single_threaded(lambda: limited() | threads())() <= {1}
        assert threads() <= {2} and 1 not in threads()


def test_progress_is_shown_on_request(capsys):
    gq.quantize({"w": W}, {"w": "q4"})
    assert not capsys.readouterr().err
    gq.quantize({"w": W}, {"w": "q4"}, progress=True)
    assert "1/1" in capsys.readouterr().err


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


def test_a_budget_in_bytes_is_kept_to_the_byte():
    def apply(p, x):
        return 10 * x @ p["loud"].T + x @ p["quiet"].T

    def choose(nbytes):
        options = {"nbytes": nbytes, "formats": ["q2", "q4"], "metric": "mse"}
        chosen = gq.choose_formats(apply, {"loud": W, "quiet": W}, [gaussian(64, 256)], **options)
        return chosen["loud"].name, chosen["quiet"].name

    narrow, wide = weight("q2").nbytes, weight("q4").nbytes
    assert choose(narrow + wide) == ("q4", "q2")
    assert choose(narrow + wide - 1) == ("q2", "q2")
    with pytest.raises(gq.GizquantError, match="short of the narrowest"):
        choose(2 * narrow - 1)


def test_the_default_metric_ignores_what_shifts_all_logits_alike():
    def apply(p, x):
        shift = (x @ p["shift"].T).sum(axis=-1, keepdims=True)
        return x @ p["logits"].T / 16 + shift

    def widest(**options):
        params, batches = {"logits": W, "shift": W}, [gaussian(64, 256, seed=2)]
        chosen = gq.choose_formats(
            apply, params, batches, bits=3.2, formats=["q2", "q4"], **options
        )
        return [name for name, scheme in chosen.items() if scheme.name == "q4"]

    assert widest() == ["logits"]
    assert widest(metric="mse") == ["shift"]


@pytest.mark.parametrize("metric", ["kl", "mse"])
def test_sensitivity_predicts_the_change_of_the_output(metric):
    x = gaussian(64, 256, seed=2) / 16
    error = gq.decode(probe := gq.encode(W, "q5")) - W
    exact, rounded = x @ W.T, x @ (W + error).T
    if metric == "kl":
        log_ratios = jax.nn.log_softmax(exact) - jax.nn.log_softmax(rounded)
        change = (jax.nn.softmax(exact) * log_ratios).sum()
    else:
        change = np.square(rounded - exact).sum() / 2

    model = Block.of(lambda params, x: x @ params["w"].T, {"w": W})
    gradients = Backpropagation(lambda _: model, 1, metric, {})
    total = gradients.sensitivities(0, model, {"w": probe}, [x] * 256)["w"]
    assert total / 256 == pytest.approx(float(change), rel=0.1)


@pytest.mark.parametrize("inputs_first", [True, False])
@pytest.mark.parametrize("part", ["up", "down"])
def test_drift_correction_is_a_ridge_regression_toward_the_float_model(part, inputs_first):
    up, down = gaussian(16, 24, seed=1) / 4, gaussian(24, 16, seed=2) / 4
    rounded_up = up + 0.03 * gaussian(16, 24, seed=3)
    x = gaussian(200, 16, seed=4)
    drifted = x + 0.05 * x @ gaussian(16, 16, seed=5)
    if part == "up":
        matrix, inputs, goal = up, drifted, x @ up
    else:
        float_stream = x + np.tanh(x @ up) @ down
        matrix, inputs, goal = down, np.tanh(drifted @ rounded_up), float_stream - drifted

    def oriented(matrix):
        return matrix if inputs_first else matrix.T

    def feed_forward(params, x):
        return x + jnp.tanh(x @ oriented(params["up"])) @ oriented(params["down"])

    exact = Block.of(feed_forward, {"up": oriented(up), "down": oriented(down)})
    rounded = exact.with_weights({"up": oriented(rounded_up)}) if part == "down" else exact
    weights = np.linspace(0.5, 1.5, 200, dtype=np.float32)
    view = View(oriented(matrix).shape, (0 if inputs_first else 1,))
    passages = ([Passage(batch, {}) for batch in np.split(stream, 4)] for stream in (x, drifted))
    hessian, shortfalls, _ = drift_correction.gather_statistics(
        {part: view}, exact, rounded, *passages, np.split(weights, 4)
    )
    inputs, goal = (rows * np.sqrt(weights)[:, None] for rows in (inputs, goal))
    corrected = drift_correction.corrected_weight(
        oriented(matrix), view, hessian, shortfalls[part], 1e6
    )
    corrected = oriented(np.asarray(corrected))

    # Ridge regression is least squares with one more sample for each input.
    energies = np.square(inputs).sum(axis=0)
    penalty = np.diag(np.sqrt(0.5 * energies + 0.05 * energies.mean()))
    expected, *_ = np.linalg.lstsq(
        np.vstack([inputs, penalty]), np.vstack([goal, penalty @ matrix])
    )
    assert distance(hessian, inputs.T @ inputs / 200) < 1e-5
    assert distance(corrected - matrix, expected - matrix) < 1e-3
    assert distance(inputs @ corrected, goal) < 0.7 * distance(inputs @ matrix, goal)
