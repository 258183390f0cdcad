"""A model that changes its state in place keeps that change, or raises."""

import jax
import jax.numpy as jnp
import pytest

import gizquant_jax as gq
from tests.support.helpers import distance, gaussian

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError, reason="NNX lags behind this jax")
X = gaussian(32, 32, seed=1)


class Cell(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.asarray(gaussian(32, 32)) / 6)
        self.h = nnx.Variable(jnp.zeros((32, 32)))
        self.last = nnx.data(jnp.zeros((32, 32)))
        self.steps = nnx.Variable(0)
        self.calls = 0

    def __call__(self, x):
        self.h[...] = jnp.tanh(self.h[...] @ self.w[...] + x)
        return self.h[...]


def packed_cell():
    return gq.quantize(Cell(), "q4", gq.find_linears(Cell.__call__, Cell(), X))


def returns_the_variable(cell, x):
    cell(x)
    return cell.h


def assigns_an_attribute(cell, x):
    cell.last = x @ cell.w[...]
    return cell.last


def counts_in_a_variable(cell, x):
    cell.steps.set_value(cell.steps.get_value() + 1)
    return x @ cell.w[...]


def counts_in_an_attribute(cell, x):
    cell.calls += 1
    return x @ cell.w[...]


STEPS = [
    Cell.__call__,
    lambda cell, x: {"h": cell(x)},
    returns_the_variable,
    assigns_an_attribute,
    counts_in_a_variable,
    counts_in_an_attribute,
]


def test_state_is_not_taken_for_a_weight():
    assert list(gq.find_linears(Cell.__call__, Cell(), X)) == ["w.value"]


@pytest.mark.parametrize("step", STEPS)
def test_a_change_that_would_be_lost_is_refused(step):
    with pytest.raises(gq.GizquantError, match="in place"):
        gq.fuse(step)(packed_cell(), X)
    with pytest.raises(gq.GizquantError, match="in place"):
        gq.training.low_precision(step, linears=["w.value"])(Cell(), X)


@pytest.mark.parametrize("step", STEPS)
def test_a_returned_module_keeps_its_state(step):
    fused, cell = gq.fuse(lambda cell, x: (step(cell, x), cell)), packed_cell()
    reference = gq.dequantize(cell)
    for _ in range(2):
        _, cell = fused(cell, X)
        step(reference, X)
    assert (cell.calls, cell.steps.get_value()) == (reference.calls, reference.steps.get_value())
    assert distance(1 + cell.h[...] + cell.last, 1 + reference.h[...] + reference.last) < 1e-5


def test_quantization_aware_training_keeps_variables_and_refuses_attributes():
    def aware(step):
        return gq.training.quantization_aware(step, {"w.value": "q4"})

    cell = Cell()
    y = aware(Cell.__call__)(cell, X)
    assert y.any() and distance(cell.h[...], y) == 0
    for step in (assigns_an_attribute, counts_in_an_attribute):
        with pytest.raises(gq.GizquantError, match="in place"):
            aware(step)(cell, X)


def test_returned_nnx_state_is_enough():
    y, state = gq.fuse(lambda cell, x: (cell(x), nnx.state(cell)))(packed_cell(), X)
    assert distance(state["h"][...], y) == 0


@pytest.mark.parametrize("key", ["h", 0])
def test_state_in_a_dict_or_a_list(key):
    def step(w, state):
        state[key] = state[key] @ w
        return state[key], state

    q, state = gq.encode(gaussian(32, 32), "q4", 0), [X] if key == 0 else {key: X}
    y, new_state = jax.jit(gq.fuse(step))(q, state)
    assert distance(new_state[key], y) == 0
    with pytest.raises(gq.GizquantError, match="in place"):
        gq.fuse(lambda w, state: [step(w, state)[0]])(q, state)
