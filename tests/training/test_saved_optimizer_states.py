"""Optimizer states that version 0.1.0 saved, restored into what today's `init` gives.

The golden files are never written again. Each state is that after `run(..., range(3))`, and the
file of updates holds what that version's next three steps gave.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import gizquant_jax as gq
from tests.support.helpers import DATA, distance, gaussian
from tests.support.models_to_train import import_nnx

GOLDEN = DATA / "golden" / "optimizers"


class OwnState(NamedTuple):
    mu: optax.Updates


def own_momentum():
    def update(gradients, state, params=None):
        mu = jax.tree.map(lambda mu, gradient: 0.9 * mu + gradient, state.mu, gradients)
        return mu, OwnState(mu)

    return optax.GradientTransformation(lambda p: OwnState(optax.tree.zeros_like(p)), update)


ADAM = optax.adamw(1e-2)
PARTS = {
    "matrix": (ADAM, (32, 32)),
    "vector": (ADAM, (1024,)),
    "thin": (ADAM, (256, 4)),
    "odd": (optax.sgd(1e-2, momentum=0.9), (1025,)),
    "sm3": (optax.sm3(1e-2), (1024,)),
    "centred": (optax.rmsprop(1e-2, centered=True, bias_correction=True, eps=1.0), (32, 32)),
    "own": (own_momentum(), (32, 32)),
}
PARAMS = {name: gaussian(*shape) for name, (_, shape) in PARTS.items()}


def optimizer_of(bits):
    parts = {name: optimizer for name, (optimizer, _) in PARTS.items()}
    return gq.training.quantized_state(optax.partition(parts, {name: name for name in PARTS}), bits)


def gradients_at(step, params):
    return jax.tree.map(lambda w: 0.5 + gaussian(*w.shape, seed=step + 1), params)


@functools.cache
def scanned(bits):
    def step(state, gradients):
        return optimizer_of(bits).update(gradients, state, PARAMS)[::-1]

    return jax.jit(functools.partial(jax.lax.scan, step))


def run(bits, state, steps):
    """The last state, and the updates of each step."""
    gradients = [gradients_at(step, PARAMS) for step in steps]
    return scanned(bits)(state, jax.tree.map(lambda *each: np.stack(each), *gradients))


def from_orbax(name, template):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(GOLDEN / name, template)


@pytest.mark.parametrize("bits", [8, pytest.param(4, marks=pytest.mark.slow)])
def test_a_state_from_safetensors_goes_on_as_it_would_have(bits):
    template = jax.eval_shape(optimizer_of(bits).init, PARAMS)
    state = gq.load(GOLDEN / f"state-{bits}.safetensors", like=template)
    with pytest.warns(UserWarning, match="as codes, which are too coarse"):
        _, found = run(bits, state, range(3, 6))
    wanted = gq.load(GOLDEN / f"updates-{bits}.safetensors")
    for name in PARTS:
        assert distance(found[name][0], wanted[name][0]) < 1e-5
        # A compiler that differs in a last bit draws other noise for that value.
        assert distance(found[name], wanted[name]) < {8: 0.03, 4: 0.25}[bits]


@pytest.mark.parametrize("bits", [8, pytest.param(4, marks=pytest.mark.slow)])
def test_orbax_and_a_cast_both_widen_the_codes_and_keep_their_values(bits):
    template = jax.jit(optimizer_of(bits).init)(PARAMS)
    loaded = gq.load(GOLDEN / f"state-{bits}.safetensors", like=template)
    wanted = gq.load(GOLDEN / f"updates-{bits}.safetensors")
    for state in from_orbax(f"state-{bits}", template), optax.tree.cast_like(loaded, template):
        _, found = run(bits, state, range(3, 6))
        for name in PARTS:
            assert distance(found[name][0], wanted[name][0]) < 1e-5
        own = found["own"]
        assert distance(own[1], 0.9 * own[0] + gradients_at(4, PARAMS)["own"]) < 1e-6


def nnx_model_and_optimizer(bits):
    nnx = import_nnx()
    zeros = nnx.initializers.zeros
    model = nnx.Linear(2, 1024, kernel_init=zeros, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, gq.training.quantized_state(ADAM, bits), wrt=nnx.Param)


def nnx_step(model, optimizer, step):
    """The update of the kernel and the bias, from parameters that are zero."""
    nnx = import_nnx()
    nnx.update(model, jax.tree.map(jnp.zeros_like, nnx.state(model)))
    update = nnx.jit(lambda model, optimizer, gradients: optimizer.update(model, gradients))
    update(model, optimizer, gradients_at(step, nnx.state(model)))
    return np.vstack([model.kernel[...], model.bias[...]])


@pytest.mark.parametrize("container", ["orbax", "safetensors"])
def test_nnx_s_optimizer_goes_on(container):
    nnx = import_nnx()
    model, optimizer = nnx_model_and_optimizer(8)
    if container == "orbax":
        restored = from_orbax("nnx-8", nnx.state(optimizer))
    else:
        restored = gq.load(GOLDEN / "nnx-8.safetensors", like=nnx.state(optimizer))
    nnx.update(optimizer, restored)
    wanted = gq.load(GOLDEN / "nnx-updates-8.safetensors")["updates"]
    assert distance(nnx_step(model, optimizer, 3), wanted) < 1e-5
