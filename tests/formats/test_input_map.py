"""A permutation or a scale along the inputs, against the same done to the decoded matrix."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType

import gizquant_jax as gq
from gizquant_jax._formats.input_map import with_input_map
from tests.support.helpers import assert_same, dense, distance, gaussian, weight


@functools.cache
def mapped(permuted=True, prescaled=True, inputs=256, seed=0):
    stored, rng = weight("uint4", 32, inputs), np.random.default_rng(seed)
    order = rng.permutation(inputs) if permuted else np.arange(inputs)
    scales = np.float32(rng.uniform(0.5, 2, inputs) if prescaled else np.ones(inputs))
    expected = np.empty((32, inputs), np.float32)
    expected[:, order] = dense(stored)
    q = with_input_map(stored, order if permuted else None, scales if prescaled else None)
    return q, expected * scales


@pytest.mark.parametrize("case", [(True, False, 256), (False, True, 256), (True, True, 200)])
def test_decoding_products_and_gradients(case):
    q, w = mapped(*case)
    x, cotangent = gaussian(3, w.shape[1]), gaussian(3, 32, seed=1)
    y, pull_back = jax.vjp(lambda x: gq.linear(x, q), x)
    assert distance(dense(q), w) < 1e-6
    assert distance(y, x @ w.T) < 1e-5
    assert distance(pull_back(cotangent)[0], cotangent @ w) < 1e-5
    assert distance(cotangent @ q, cotangent @ w) < 1e-5
    assert gq.plan(q) == gq.plan(weight("uint4"))


def test_each_layer_of_a_stack_has_its_own_order():
    (first, w0), (second, w1), x = mapped(), mapped(seed=1), gaussian(3, 256)
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), first, second)
    expected = np.stack([x @ w0.T, x @ w1.T])
    assert distance(jax.vmap(gq.linear, (None, 0))(x, stack), expected) < 1e-5
    assert distance(gq.linear(x, stack), expected.swapaxes(0, 1)) < 1e-5


def test_fuse_looks_rows_up_and_multiplies():
    q, w = mapped()
    rows = np.array([5, 31, 0])
    found = gq.fuse(lambda w, rows: w[rows] @ w.T, strict=True)(q, rows)
    assert distance(found, w[rows] @ w.T) < 1e-5


def test_files_and_exported_programs(tmp_path):
    (q, w), x = mapped(), gaussian(3, 256)
    gq.save(tmp_path / "m.safetensors", {"w": q})
    assert_same(gq.load(tmp_path / "m.safetensors"), {"w": q})
    assert "uint4:permuted=true:prescaled=true" in gq.summary({"w": q})
    program = jax.export.deserialize(jax.export.export(jax.jit(gq.linear))(x, q).serialize())
    assert distance(program.call(x, q), x @ w.T) < 1e-5
    for name in ("m.onnx", "m.gguf"):  # They would hold the codes, and lose the order.
        with pytest.raises(gq.GizquantError, match="'w'"):
            gq.save(tmp_path / name, {"w": q})


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("spec", [P("m"), P(None, "m")], ids=["outputs", "inputs"])
def test_on_a_mesh(kind, spec):
    (whole, w), x = mapped(), gaussian(3, 256)
    mesh = jax.make_mesh((2,), ("m",), (kind,), devices=jax.devices()[:2])
    q = jax.device_put(whole, gq.partition_specs(whole, NamedSharding(mesh, spec)))

    @jax.jit
    def results(x, q):
        return gq.decode(q), jax.grad(lambda x: jnp.sin(gq.linear(x, q)).sum())(x)

    with jax.set_mesh(mesh):
        decoded, gradient = results(x, q)
    assert distance(decoded, w) < 1e-6
    assert distance(gradient, np.cos(x @ w.T) @ w) < 1e-4


def test_shard_map_splits_scales_but_refuses_to_split_an_order():
    mesh = jax.make_mesh((2,), ("m",), (AxisType.Auto,), devices=jax.devices()[:2])
    x, by_inputs = gaussian(3, 256), P(None, "m")

    def row_parallel(product, w):
        return jax.shard_map(
            lambda x, w: jax.lax.psum(product(x, w), "m"),
            mesh=mesh,
            in_specs=(by_inputs, gq.partition_specs(w, by_inputs)),
            out_specs=P(),
        )(x, w)

    q, w = mapped(permuted=False)
    assert distance(jax.jit(lambda q: row_parallel(gq.linear, q))(q), x @ w.T) < 1e-5
    q, w = mapped()
    with pytest.raises(gq.GizquantError, match="activation order"):
        row_parallel(gq.linear, q)
    with pytest.warns(gq.DenseWarning, match="activation order"):
        found = gq.fuse(lambda w: row_parallel(lambda x, w: x @ w.T, w))(q)
    assert distance(found, x @ w.T) < 1e-5


def test_refusals():
    with pytest.raises(gq.GizquantError, match="no permutation"):
        with_input_map(weight("uint4"), np.zeros(256, int))
    with pytest.raises(gq.GizquantError, match="only from a checkpoint"):
        gq.encode(gaussian(32, 256), mapped()[0].scheme)
    with pytest.raises(gq.GizquantError, match="no rotation"):
        gq.rotate(gaussian(1, 256), mapped()[0])
    with pytest.raises(gq.GizquantError, match="k4 takes no permutation"):
        gq.formats.parse_format("k4:permuted=true")
