"""Block-by-block calibration of a model that the library does not implement."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gizquant_jax as gq
from gizquant_jax._transforms.backpropagation import Backpropagation
from gizquant_jax._transforms.taps import Block, Passage, run_tapped
from tests.support.helpers import distance, gaussian

WIDTH = 128


def layer(params, state):
    """A gated layer with its norm at the end. A mask of integers rides along."""
    x, mask = state
    hidden = jax.nn.silu(x @ params["gate"]) * (x @ params["up"])
    x = x + (jnp.einsum("ti,oi->to", hidden, params["down"]) + params["bias"])
    return jax.nn.standardize(x) * mask[:, None], mask


def head(params, state):
    return state[0] @ params["w"]


def layer_params(seed):
    names = "gate", "up", "down"
    matrices = gaussian(3, WIDTH, WIDTH, seed=seed) / np.float32(np.sqrt(WIDTH))
    return {**dict(zip(names, matrices, strict=True)), "bias": gaussian(WIDTH, seed=seed)}


def batch(seed):
    mixing = np.geomspace(1, 0.05, WIDTH, dtype="float32")[:, None] * gaussian(WIDTH, WIDTH) / 5
    return gaussian(512, WIDTH, seed=seed) @ mixing, np.ones(512, np.int32)


BLOCKS = [*((layer, layer_params(seed)) for seed in range(3)), (head, {"w": gaussian(WIDTH, 4)})]
PARAMS = [params for _, params in BLOCKS]
BATCHES = [batch(seed) for seed in range(1, 5)]


def model(all_params, state):
    for (apply, _), params in zip(BLOCKS, all_params, strict=True):
        state = apply(params, state)
    return state


def all_but_the_head(name, _):
    return None if name.startswith("3.") else "q3"


@functools.cache
def error_of(method):
    if method == "whole":
        packed = gq.quantize(PARAMS, all_but_the_head, gq.calibrate(model, PARAMS, BATCHES))
    else:
        packed = gq.quantize_blocks(BLOCKS, all_but_the_head, BATCHES, metric=method)
    assert [packed[0][name].input_axes for name in ("up", "down")] == [(0,), (1,)]
    unseen = batch(9)
    return distance(jax.jit(gq.fuse(model))(packed, unseen), model(PARAMS, unseen)) ** 2


def test_it_beats_error_feedback_alone():
    assert error_of(None) < 0.9 * error_of("whole")


@pytest.mark.slow
def test_a_metric_steers_errors_away_from_what_the_head_reads():
    assert error_of("mse") < 0.7 * error_of(None)


def test_the_output_hessian_of_a_linear_model_is_known():
    blocks = [Block.of(lambda p, x: x @ p["w"], {"w": w}) for w in (gaussian(8, 6), gaussian(6, 3))]
    batches = [gaussian(20_000, 8)]
    gradients = Backpropagation(blocks.__getitem__, 2, "mse", {})
    gradients.run(batches, lambda indices, _: indices)
    found = gradients.statistics(0, blocks[0], ("w",), [Passage(*batches, {})]).output_hessians["w"]
    assert distance(found, gaussian(6, 3) @ gaussian(6, 3).T) < 0.03


@pytest.mark.parametrize("equation", ["bti,iho->btho", "bti,iho->obht", "iho,bti->hobt"])
def test_a_result_s_rows_are_in_the_weight_s_order(equation):
    w, x = gaussian(8, 3, 4), gaussian(2, 5, 8, seed=1)

    def apply(params, x):
        turned = params["w"].transpose(2, 0, 1)
        operands = (turned, x) if equation.startswith("i") else (x, turned)
        return jnp.einsum(equation.replace("iho", "oih"), *operands)

    tap = run_tapped(Block.of(apply, {"w": w}), x)[1]["w"]
    assert distance(tap.product.result_rows(tap.result), x.reshape(10, 8) @ w.reshape(8, 12)) < 1e-5


def test_stacks_tables_and_bfloat16():
    def embed(params, tokens):
        return params["table"][tokens]

    def scanned(params, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["stack"])[0]

    table, stack = BATCHES[0][0], gaussian(2, WIDTH, WIDTH) / 11
    blocks = [(embed, {"table": table}), (scanned, {"stack": stack.astype(jnp.bfloat16)})]
    first, second = gq.quantize_blocks(blocks, lambda *_: "q3", [np.arange(512)])
    assert (first["table"].format, second["stack"].stack) == ("q3", (2,))
    assert second["stack"].dtype == jnp.bfloat16
    plain, calibrated = gq.encode(stack, "q3", 1), second["stack"]
    errors = [
        distance(table @ gq.decode(q, "float32")[0], table @ stack[0]) for q in (plain, calibrated)
    ]
    assert errors[1] < 0.8 * errors[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": []}, "one or more batches"),
        ({"metric": "l1"}, "the metric"),
        ({"format": {"up": "q4"}}, "its block's index"),
        ({"format": {"0.bias": "q4"}}, "'0.bias' is no dense"),
        ({"format": lambda *_: None}, "no weight was chosen"),
        ({"blocks": BLOCKS[:2], "metric": "kl"}, "one float array"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(gq.GizquantError, match=message):
        gq.quantize_blocks(**{"blocks": BLOCKS, "format": "q3", "batches": BATCHES} | arguments)
