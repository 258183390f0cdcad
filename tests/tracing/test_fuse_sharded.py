"""`fuse`, `find_linears` and `calibrate` on a mesh."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import NamedSharding, P, lax
from jax.sharding import AxisType

import gizquant_jax as gq
from tests.support.helpers import dense, distance, gaussian

X = gaussian(4, 256, seed=1)
KINDS = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)


def mesh_of(kind):
    return jax.make_mesh((2,), ("m",), (kind,), devices=jax.devices()[:2])


def place(value, mesh, *spec):
    return jax.device_put(value, gq.partition_specs(value, NamedSharding(mesh, P(*spec))))


@functools.cache
def kernel(*stack):
    return gq.encode(gaussian(*stack, 256, 256) / 16, "int8", input_axes=len(stack))


@KINDS
def test_tensor_parallel_weights_are_not_gathered(kind):
    def apply(up, down, x):
        out_sharding = P() if kind == AxisType.Explicit else None
        return jnp.matmul(jnp.tanh(x @ up), down, out_sharding=out_sharding)

    mesh, w = mesh_of(kind), dense(kernel())
    args = place(kernel(), mesh, None, "m"), place(kernel(), mesh, "m", None), X
    with jax.set_mesh(mesh):
        compiled = jax.jit(gq.fuse(apply, strict=True)).lower(*args).compile()
    assert "all-gather" not in compiled.as_text()
    assert distance(compiled(*args), jnp.tanh(X @ w) @ w) < 1e-4


def test_a_scan_over_sharded_layers_with_a_sharded_sequence():
    def apply(layers, x):
        def layer(x, w):
            return jax.sharding.reshard(x @ w, P(None, "m")), None

        return lax.scan(layer, x, layers)[0]

    mesh, w, x = mesh_of(AxisType.Explicit), dense(kernel(2)), X.reshape(2, 2, 256)
    args = place(kernel(2), mesh), place(x, mesh, None, "m")
    with jax.set_mesh(mesh):
        y = jax.jit(gq.fuse(apply, strict=True))(*args)
    assert distance(y, x @ w[0] @ w[1]) < 1e-4


@KINDS
def test_a_constraint_on_a_weight_splits_its_leaves(kind):
    mesh = mesh_of(kind)
    constrain = jax.sharding.reshard if kind == AxisType.Explicit else lax.with_sharding_constraint

    def apply(w, x):
        return x @ constrain(w.T, NamedSharding(mesh, P("m", None))).T

    args = place(kernel(), mesh), place(X, mesh)
    with jax.set_mesh(mesh):
        y = jax.jit(gq.fuse(apply, strict=True))(*args)
    assert y.sharding.spec == P(None, "m")
    assert distance(y, X @ dense(kernel())) < 1e-4


def lookup(table, ids, mode=None):
    return table.at[ids].get(mode=mode, out_sharding=P("m"))


@pytest.mark.parametrize(
    ("mode", "table_spec", "tokens"), [(None, (), 3), ("fill", (), 16), ("fill", ("m",), 3)]
)
def test_a_lookup_with_sharded_ids(mode, table_spec, tokens):
    mesh, table = mesh_of(AxisType.Explicit), kernel().T
    ids = jnp.arange(2 * tokens).reshape(2, tokens) * 37 % 256
    args = place(table, mesh, *table_spec), place(ids, mesh, "m")
    with jax.set_mesh(mesh):
        rows = jax.jit(gq.fuse(functools.partial(lookup, mode=mode), strict=True))(*args)
    assert rows.sharding.spec == P("m", None, None)
    assert distance(rows, dense(table)[ids]) < 1e-6


@pytest.mark.parametrize(
    "multiply",
    [jnp.matmul, jax.sharding.auto_axes(jnp.matmul, out_sharding=P("m"))],
    ids=["explicit", "auto_axes"],
)
def test_calibrating_on_a_sharded_batch(multiply):
    mesh, ids = mesh_of(AxisType.Explicit), jnp.array([[3, 1, 3], [0, 2, 2]])
    params = {"table": X, "w": gaussian(256, 8)}
    args = jax.device_put(params, NamedSharding(mesh, P())), [place(ids, mesh, "m")]
    with jax.set_mesh(mesh):
        linears = gq.calibrate(lambda p, ids: multiply(lookup(p["table"], ids), p["w"]), *args)
    rows = X[ids.reshape(-1)]
    assert distance(linears["w"].hessian, rows.T @ rows / 6) < 1e-5


SHARD_MAPS = {
    # body, stack, the specs of the weight, of x and of the result
    "data": (lambda w, x: x @ w, (), P(), P("m"), P("m")),
    "columns": (lambda w, x: x @ w, (), P(None, "m"), P(), P(None, "m")),
    "rows": (lambda w, x: lax.psum(x @ w, "m"), (), P("m"), P(None, "m"), P()),
    "experts": (lambda w, x: x @ w[0], (2,), P("m"), P("m"), P("m")),
}


@pytest.mark.parametrize(
    ("case", "kind"),
    [*((case, AxisType.Auto) for case in SHARD_MAPS), ("rows", AxisType.Explicit)],
    ids=str,
)
def test_shard_map(case, kind):
    body, stack, weight_spec, x_spec, out_spec = SHARD_MAPS[case]
    mesh, q = mesh_of(kind), kernel(*stack)
    mapped = jax.shard_map(body, mesh=mesh, in_specs=(weight_spec, x_spec), out_specs=out_spec)
    w, x = place(dense(q), mesh, *weight_spec), place(X, mesh, *x_spec)
    linear = gq.calibrate(lambda p, x: mapped(p["w"], x), {"w": w}, [x])["w"]
    rows = X.reshape(*stack, -1, 256)
    assert (linear.input_axes, linear.stack_dims) == (q.input_axes, len(stack))
    assert distance(linear.hessian, rows.mT @ rows / rows.shape[-2]) < 1e-5
    y = jax.jit(gq.fuse(mapped, strict=True))(place(q, mesh, *weight_spec), x)
    assert distance(y, (rows @ dense(q)).reshape(4, 256)) < 1e-4


def test_a_split_through_a_block_is_named():
    mesh = mesh_of(AxisType.Auto)
    q = jax.eval_shape(lambda w: gq.encode(w, "q4", 0), gaussian(128, 32))
    mapped = jax.shard_map(jnp.sum, mesh=mesh, in_specs=P("m"), out_specs=P(), check_vma=False)
    with pytest.warns(gq.DenseWarning, match="dense by shard_map .* would cut its blocks"):
        jax.eval_shape(gq.fuse(mapped), q)

    def constrained(w):
        return X[:, :128] @ lax.with_sharding_constraint(w, NamedSharding(mesh, P("m")))

    with pytest.warns(gq.DenseWarning, match="stays packed and cannot follow the split"):
        jax.eval_shape(gq.fuse(constrained, strict=True), q)
