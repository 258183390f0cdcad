"""Error feedback across outputs, which every format that encodes shares."""

import jax
import numpy as np
import pytest
from jax import NamedSharding, P

import gizquant_jax as gq
from tests.support.helpers import FAMILIES, assert_same, dense, gaussian, squared_error

OUTPUTS, INPUTS = 200, 256


def hessian(size, seed):
    """Its directions differ a hundredfold in size, and none lies along an axis."""
    sizes = np.logspace(0, -2, size, dtype=np.float32)[:, None]
    root = sizes * np.linalg.qr(gaussian(size, size, seed=seed))[0]
    return root.T @ root


def two_sided_loss(errors, of_outputs, of_inputs):
    return np.trace(errors.T @ of_outputs @ errors @ of_inputs)


@pytest.mark.parametrize(
    "format",
    [pytest.param(name, marks=() if name == "t4" else pytest.mark.slow) for name in FAMILIES],
)
@pytest.mark.sample(1)
def test_it_lowers_the_two_sided_loss(format):
    w, hessians = gaussian(OUTPUTS, INPUTS), (hessian(OUTPUTS, 1), hessian(INPUTS, 2))
    one_sided = gq.encode(w, format, hessian=hessians[1])
    two_sided = gq.encode(w, format, hessian=hessians[1], output_hessian=hessians[0])
    assert jax.tree.structure(two_sided) == jax.tree.structure(one_sided)
    before, after = (two_sided_loss(dense(q) - w, *hessians) for q in (one_sided, two_sided))
    assert after < 0.85 * before


@pytest.mark.slow
@pytest.mark.parametrize("format", ["q4", "t4"])
def test_stacks_with_inputs_first_and_hessians_that_say_nothing(format):
    w = gaussian(2, 100, 70)
    useless = np.stack([np.zeros((70, 70)), np.eye(70)])
    q = gq.encode(w, format, 1, np.eye(100), output_hessian=useless)
    assert squared_error(q, w) < 1.1 * squared_error(gq.encode(w, format, 1), w)


@pytest.mark.slow
def test_a_split_of_the_rows_changes_nothing():
    w, mesh = gaussian(64, 128), jax.make_mesh((4,), ("m",))
    options = {"hessian": hessian(128, 1), "output_hessian": hessian(64, 2)}
    with jax.set_mesh(mesh):
        split = gq.encode(jax.device_put(w, NamedSharding(mesh, P("m"))), "int4", **options)
    assert_same(jax.device_get(split), gq.encode(w, "int4", **options))


def test_mistakes_are_named():
    w = gaussian(32, 128)
    for options, words in [
        ({"output_hessian": np.eye(32)}, "goes with `hessian`"),
        ({"output_hessian": np.eye(32), "importance": np.ones(128)}, "goes with `hessian`"),
        ({"output_hessian": np.eye(128), "hessian": np.eye(128)}, r"shape \(32, 32\)"),
    ]:
        with pytest.raises(gq.GizquantError, match=words):
            gq.encode(w, **options)
