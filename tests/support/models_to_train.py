"""One small network in each framework, as `(apply, params)` for inputs `[..., 64]`."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.support.helpers import gaussian


def scanned(params, x):
    @jax.checkpoint
    def layer(x, weights):
        return x + jnp.tanh(x @ weights["up"]) @ weights["down"].T, None

    return lax.scan(layer, x, params)[0]


def _plain():
    up, down = (jnp.array(gaussian(2, 64, 128, seed=seed) / 12) for seed in range(2))
    return scanned, {"up": up, "down": down}


def _linen():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.remat(nn.Dense)(64)(nn.gelu(nn.DenseGeneral((2, 64))(x)).sum(-2))

    return Model().apply, jax.jit(Model().init)(jax.random.key(0), jnp.ones((1, 64)))


def import_nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError, reason="NNX lags behind this jax")


def _nnx():
    nnx = import_nnx()
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(64, 128, rngs=rngs), nnx.gelu, nnx.Linear(128, 64, rngs=rngs))
    return lambda model, x: model(x), model


def _equinox():
    model = eqx.nn.MLP(64, 64, 128, 1, jnp.tanh, key=jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_array)
    return lambda params, x: jax.vmap(eqx.combine(params, static))(x), params


FRAMEWORKS = {"plain": _plain, "linen": _linen, "nnx": _nnx, "equinox": _equinox}


def flat(tree):
    return jnp.concatenate([jax.device_get(leaf).ravel() for leaf in jax.tree.leaves(tree)])


def value_and_gradients(apply, params, x):
    """The output, and the gradients of half its squared norm by the parameters and by `x`."""

    def run(params, x):
        y, pull_back = jax.vjp(apply, params, x)
        return y, *pull_back(y)

    return [flat(part) for part in jax.jit(run)(params, x)]
