import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType

import gizquant_jax as gq
from gizquant_jax._backends.dispatch import Chip
from tests.support.helpers import assert_same, dense, distance, gaussian, weight

SPLITS = {"outputs": P(None, "m", None), "inputs": P(None, None, "m"), "stack": P("m", None, None)}


@pytest.fixture(params=["explicit", "automatic", "automatic, as on a TPU"])
def kind(request, monkeypatch):
    if "TPU" in request.param:
        monkeypatch.setattr(Chip, "supports_custom_partitioning", False)
        jax.clear_caches()
        request.addfinalizer(jax.clear_caches)
    return AxisType.Explicit if request.param == "explicit" else AxisType.Auto


def mesh_of(kind, devices=4):
    return jax.make_mesh((devices,), ("m",), (kind,), devices=jax.devices()[:devices])


def place(q, mesh, spec):
    return jax.device_put(q, gq.partition_specs(q, NamedSharding(mesh, spec)))


def run_without_gathers(function, *args):
    compiled = jax.jit(function).lower(*args).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    return compiled(*args)


@pytest.mark.parametrize(
    ("split", "format"), [("outputs", "w4"), ("inputs", "q4"), ("stack", "int4")]
)
@pytest.mark.sample(2)
def test_operations_leave_the_weight_where_it_is(kind, split, format):
    mesh, w, x = mesh_of(kind), gaussian(4, 64, 1024), gaussian(5, 1024, seed=1)
    whole, spread = gq.encode(w, format), jax.device_put(w, NamedSharding(mesh, SPLITS[split]))
    q, decoded = place(whole, mesh, SPLITS[split]), dense(whole)
    with jax.set_mesh(mesh):
        assert (
            distance(run_without_gathers(gq.linear, x, q), np.einsum("ti,eoi->teo", x, decoded))
            < 1e-5
        )
        assert distance(run_without_gathers(gq.decode, q), decoded) < 1e-6
        encoded = run_without_gathers(lambda w: gq.encode(w, format), spread)
    assert encoded.codes.addressable_shards[0].data.size == whole.codes.size // 4
    assert distance(dense(jax.device_get(encoded)), decoded) < 0.01


def test_gradients_and_split_tokens(kind):
    mesh, whole = jax.make_mesh((2, 2), ("d", "m"), (kind, kind)), weight("q4")
    x = jax.device_put(gaussian(8, 256), NamedSharding(mesh, P("d")))
    q, w = place(whole, mesh, P("m")), dense(whole)
    with jax.set_mesh(mesh):
        found = run_without_gathers(jax.grad(lambda x, q: jnp.sin(gq.linear(x, q)).sum()), x, q)
    assert distance(found, np.cos(gaussian(8, 256) @ w.T) @ w) < 1e-4


@pytest.mark.parametrize("implementation", [None, "pallas"])
@pytest.mark.parametrize("by_inputs", [False, True])
def test_shard_map(by_inputs, implementation):
    mesh, q, x = mesh_of(AxisType.Auto, 2), weight("q4"), gaussian(5, 256)

    def local(x, q):
        y = gq.linear(x, q, implementation)
        return jax.lax.psum(y, "m") if by_inputs else y

    x_spec, result = (P(None, "m"), P()) if by_inputs else (P(), P(None, "m"))
    specs = x_spec, gq.partition_specs(q, P(None, "m") if by_inputs else P("m"))
    found = run_without_gathers(
        jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=result), x, q
    )
    assert distance(found, x @ dense(q).T) < (1e-2 if implementation else 1e-5)


def test_shards_are_never_padded_by_themselves(kind):
    w = jax.device_put(gaussian(60, 128), NamedSharding(mesh_of(kind), P("m")))
    if kind == AxisType.Explicit:
        with pytest.raises(gq.GizquantError, match="would cut a block of 16"):
            gq.encode(w, "int8")
    else:
        assert distance(dense(gq.encode(w, "int8")), w) < 0.01


def test_shardings_that_only_jit_knows():
    q, x, mesh = weight("q4", 64), gaussian(5, 256), mesh_of(AxisType.Auto)
    shardings = NamedSharding(mesh, P()), gq.partition_specs(q, NamedSharding(mesh, P("m")))
    compiled = jax.jit(gq.linear, in_shardings=shardings).lower(x, q).compile()
    assert "all-gather" not in compiled.as_text()
    assert distance(compiled(x, q), x @ dense(q).T) < 1e-5


def test_a_weight_that_was_never_placed_decodes_under_a_mesh():
    wanted = dense(weight("q4"))
    with jax.set_mesh(mesh_of(AxisType.Auto)):
        assert distance(gq.decode(weight("q4")), wanted) < 1e-6


def test_a_shard_map_may_leave_axes_automatic():
    mesh, x = jax.make_mesh((2, 2), ("d", "m"), (AxisType.Auto,) * 2), gaussian(8, 256)
    by_tokens = functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"), axis_names={"d"}
    )
    q = place(weight("q4"), mesh, P("m"))
    for function in (by_tokens(gq.linear), gq.fuse(by_tokens(lambda x, w: x @ w.T), strict=True)):
        assert distance(run_without_gathers(function, x, q), x @ dense(weight("q4")).T) < 1e-5


def test_a_split_that_cuts_a_block_is_refused():
    with pytest.raises(gq.GizquantError, match="would cut a block of 128"):
        place(weight("q4", 32, 384), mesh_of(AxisType.Auto, 2), P(None, "m"))


def test_one_spec_for_every_leaf_is_refused():
    split = jax.shard_map(
        gq.decode, mesh=mesh_of(AxisType.Auto, 2), in_specs=P("m"), out_specs=P("m")
    )
    with pytest.raises(gq.GizquantError, match="partition_specs"):
        split(weight("q4"))


def test_load_places_shards(tmp_path):
    tree = {"w": weight("q4", 64), "b": gaussian(64)}
    gq.save(tmp_path / "m", tree)
    found = gq.load(tmp_path / "m", sharding=NamedSharding(mesh_of(AxisType.Auto), P("m")))
    assert [shard.data.shape for shard in found["w"].codes.addressable_shards] == [(32, 16)] * 4
    assert len(found["b"].devices()) == 4
    assert_same(found, tree)
