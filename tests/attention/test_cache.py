"""`gq.KVCache` as a pytree: its size, and under JAX's transformations."""

import functools

import jax
import numpy as np
import pytest
from jax import lax

import gizquant_jax as gq
from tests.support.attention import ERRORS, empty_for, exact_attention, sequence, step
from tests.support.helpers import DATA, NEEDS_NATIVE, distance, sampled

IMPLEMENTATIONS = [pytest.param("native", marks=NEEDS_NATIVE), "xla"]


def test_q4_takes_under_4_75_bits_a_value():
    cache = jax.eval_shape(lambda: gq.KVCache.empty(1, 3000, 8, 128, "q4"))
    assert 4.125 < 8 * cache.nbytes / (2 * 3000 * 8 * 128) < 4.75


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("format", sampled(["q4", "bfloat16", "q8", "float32"], ["q4", "bfloat16"]))
def test_a_loop_of_tokens_never_copies_or_decodes_a_donated_cache(format, implementation):
    def loop(cache, *qkv):
        return lax.scan(
            lambda cache, one: step(cache, *one, implementation=implementation), cache, qkv
        )

    q, k, v = sequence(70)
    cache, by_token = (
        empty_for(k, v, format, 1 << 18),
        [part[0, :, None, None] for part in (q, k, v)],
    )
    program = jax.jit(loop, donate_argnums=0).lower(cache, *by_token).compile()
    memory = program.memory_analysis()
    assert memory.alias_size_in_bytes >= cache.nbytes
    assert memory.temp_size_in_bytes < cache.nbytes / 20
    assert (
        distance(program(cache, *by_token)[1][:, 0, 0], exact_attention(q, k, v)[0])
        < ERRORS[format]
    )


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_vmap_over_caches_and_over_queries(implementation):
    q, k, v = sequence(140, batch=2)
    one = functools.partial(step, implementation=implementation)
    caches = jax.tree.map(lambda leaf: leaf[:, None], empty_for(k, v, "q8"))
    caches, y = jax.jit(jax.vmap(one))(caches, q[:, None], k[:, None], v[:, None])
    assert distance(y[:, 0], exact_attention(q, k, v)) < ERRORS["q8"]
    first = jax.tree.map(lambda leaf: np.asarray(leaf)[0], caches)
    y = jax.jit(jax.vmap(lambda q: gq.attention(q, first, implementation=implementation)))(
        q[:, None]
    )
    assert distance(y[1], exact_attention(q[1:], k[:1], v[:1])) < ERRORS["q8"]


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_it_shards_by_batch_and_heads_without_communication(axis_type):
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(axis_type,) * 2)
    sharding, (q, k, v) = (
        jax.NamedSharding(mesh, jax.P("data", None, "model")),
        sequence(140, batch=2),
    )
    cache = empty_for(k, v, "q8")
    operands = jax.device_put((cache, q, k, v), (cache.partition_specs(sharding), *[sharding] * 3))
    with jax.set_mesh(mesh):
        program = step.lower(*operands).compile()
        cache, y = program(*operands)
    assert "all-gather" not in program.as_text()
    assert cache.pages.addressable_shards[0].data.shape[:2] == (1, 1)
    assert distance(y, exact_attention(q, k, v)) < ERRORS["q8"]


def test_a_grown_cache_keeps_its_tokens():
    q, k, v = sequence(140)
    cache, _ = step(empty_for(k, v, "q8", 70), q[:, :70], k[:, :70], v[:, :70])
    _, y = step(cache.grown(140), q[:, 70:], k[:, 70:], v[:, 70:])
    assert distance(y, exact_attention(q, k, v)[:, 70:]) < ERRORS["q8"]


def test_an_exported_step_needs_no_library_and_lowers_for_every_platform():
    q, k, v = sequence(140)
    cache = empty_for(k, v, "q4")
    exported = jax.export.export(step, platforms=("cpu", "cuda", "tpu"))(cache, q, k, v)
    assert "@gizquant" not in exported.mlir_module()
    cache, y = jax.export.deserialize(exported.serialize()).call(cache, q, k, v)
    assert distance(y, exact_attention(q, k, v)) < ERRORS["q4"]
    assert distance(gq.attention(q, cache), y) < 1e-5  # The native kernel reads what XLA wrote.


@pytest.mark.parametrize("format", ["q8", "q4"])
def test_a_golden_cache_is_still_read(format):
    """A user's checkpoint may hold these leaves, so their meaning stays."""
    q, k, v = sequence(140, heads=1, size=16)
    with np.load(DATA / "golden" / "v1-caches.npz") as saved:
        leaves = [saved[f"{format}.{name}"] for name in ("pages", "factors", "exact", "counts")]
    cache = jax.tree.structure(empty_for(k, v, format)).unflatten(leaves)
    assert distance(jax.jit(gq.attention)(q, cache), exact_attention(q, k, v)) < ERRORS[format]
