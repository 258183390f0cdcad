"""Each optimizer that optax exports, with packed moments, against itself in float."""

import functools
import inspect
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gizquant_jax as gq
from tests.support.helpers import distance, gaussian

RATE = 0.02
ADAM = optax.adam(RATE)
ARGUMENTS = {
    # Where the defaults and `learning_rate=RATE` are not enough.
    "adadelta": {"learning_rate": 10.0},
    "cocob": {},
    "dadapt_adamw": {"estim_lr0": 1e-3},
    "dog": {"init_step": ("distance", 0.1)},
    "dowg": {"init_estim_sq_dist": 0.01},
    "dpsgd": {
        "l2_norm_clip": 1e3,
        "noise_multiplier": 0.0,
        "key": 0,
        "momentum": 0.9,
        "learning_rate": RATE,
    },
    "galore": {"learning_rate": RATE, "rank": 32},
    "lars": {"learning_rate": 10.0},
    "lbfgs": {"learning_rate": 0.1, "linesearch": None},
    "mechanize": {"base_optimizer": optax.adam(1.0), "s_init": 1e-2},
    "momo": {},
    "noisy_sgd": {"learning_rate": RATE, "eta": 1e-6, "key": 0},
    "polyak_sgd": {},
    "prodigy": {"estim_lr0": 1e-3},
    "sam": {"optimizer": ADAM, "adv_optimizer": optax.sgd(RATE / 10)},
    "schedule_free": {"base_optimizer": optax.rmsprop(RATE), "learning_rate": RATE},
    "sgd": {"learning_rate": RATE, "momentum": 0.9},
}


def exported_optimizers():
    """Whatever takes a learning rate, and the few optimizers that need none."""
    for module in (optax, optax.contrib):
        for name, value in vars(module).items():
            is_function = isinstance(value, types.FunctionType | functools.partial)
            if not is_function or name.startswith(("_", "scale_by_")):
                continue
            if name in ARGUMENTS or "learning_rate" in inspect.signature(value).parameters:
                yield name, value


FACTORIES = dict(exported_optimizers())
CASES = {
    **{name: (name, ARGUMENTS.get(name, {"learning_rate": RATE})) for name in FACTORIES},
    "centred rmsprop": ("rmsprop", {"learning_rate": RATE, "centered": True}),
    "centred, corrected rmsprop": (
        "rmsprop",
        {"learning_rate": RATE, "centered": True, "bias_correction": True, "eps": 1e-3},
    ),
    "corrected rmsprop": ("rmsprop", {"learning_rate": RATE, "bias_correction": True}),
}
START, TARGET = gaussian(32, 32) / 2, gaussian(32, 32, seed=1) / 2
CURVATURE = np.outer(np.geomspace(0.1, 1, 32), np.geomspace(2, 0.5, 32)).astype(np.float32)


def loss(w):
    return (CURVATURE * (w - TARGET) ** 2).sum() / 2


def on_the_loss(case):
    """The optimizer, taking its own gradients. Both runs share its one compiled step."""
    name, arguments = CASES[case]
    optimizer = optax.with_extra_args_support(FACTORIES[name](**arguments))

    @jax.jit
    def update(_, state, w):
        value, gradient = jax.value_and_grad(loss)(w)
        extra = {"sophia": {"obj_fn": loss}, "sam": {}}.get(name, {"value": value})
        return optimizer.update(gradient[None] if name == "dpsgd" else gradient, state, w, **extra)

    return optax.GradientTransformation(optimizer.init, update)


def trained(optimizer):
    w = jnp.array(START)
    with warnings.catch_warnings(action="ignore", category=gq.DenseWarning):
        state = optimizer.init(w)
    for _ in range(50):
        updates, state = optimizer.update(None, state, w)
        w += updates
    return np.asarray(w)


def test_the_list_is_optax_s():
    assert len(FACTORIES) > 50 and ARGUMENTS.keys() <= FACTORIES.keys()


QUICK = {"sm3", "sophia", "centred, corrected rmsprop"}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES]
)
def test_it_goes_where_its_float_self_goes(case):
    optimizer = on_the_loss(case)
    wanted = trained(optimizer)
    gain = loss(START) - loss(wanted)
    assert gain > 0.1 * loss(START)
    for bits, tolerance in {8: 0.07, 4: 0.25}.items():
        found = trained(gq.training.quantized_state(optimizer, bits))
        assert distance(found - START, wanted - START) < tolerance
        assert loss(found) - loss(wanted) < tolerance / 4 * gain
