"""The native kernels as users meet them: through `linear`, `fuse`, `encode` and `plan`."""

import dataclasses
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gizquant_jax as gq
from gizquant_jax._backends.native import library
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats import unpacked
from gizquant_jax._formats.scalar import ScalarFormat
from tests.support.helpers import (
    FAMILIES,
    NEEDS_NATIVE,
    ROOT,
    dense,
    distance,
    formats_of,
    gaussian,
    random_weight,
    squared_error,
    temporaries,
    weight,
)

pytestmark = NEEDS_NATIVE

SCALAR = formats_of(ScalarFormat)


def calls_native(function, *args):
    return "gizquant_linear" in jax.jit(function).lower(*args).as_text()


@pytest.mark.parametrize("format", SCALAR)
def test_every_format_with_a_code_for_each_weight_is_served(format):
    """test_library.py checks the products of each."""
    assert gq.plan(random_weight(format, 20, 200)).implementation == "native"


@pytest.mark.parametrize("format", [name for name in FAMILIES if name in SCALAR])
def test_products_are_exact_unless_activations_are_rounded(format):
    q = random_weight(format, 20, 200)
    x = gaussian(3, q.shape[1])
    exact = gq.linear(x, q, "native")
    assert distance(exact, x @ dense(q).T) < 2e-6
    assert 1e-3 < distance(gq.linear(x, q, "native", activations="int8"), exact) < 0.012


@pytest.mark.parametrize("bits", [3, 6, 8])
@pytest.mark.parametrize(
    ("levels", "kind"),
    [
        (lambda half: np.arange(-half, half), "integers"),
        (lambda half: np.roll(np.arange(-half, half), 1), "bfloat16_table"),
        (
            lambda half: np.ravel(np.outer([1, -1], np.arange(1, half + 1))),
            "mirrored_bfloat16_table",
        ),
        (lambda half: np.arange(-half, half) / 3, "table"),
    ],
)
def test_a_user_s_levels_get_the_decoder_that_their_values_allow(bits, levels, kind):
    values, width = np.float32(levels(1 << (bits - 1))), bits

    @dataclasses.dataclass(frozen=True)
    class Custom(ScalarFormat):
        name, bits, group_size, nearest_codes = "custom", width, 128, None
        scale_specs = property(lambda _: {"scales": gq.formats.ScaleSpec(jnp.float32)})

        def table(self, codebook):
            return jnp.asarray(values)

    codes = np.random.default_rng(0).integers(0, 1 << bits, (16, 128), np.uint8)
    scales, view = gaussian(16, 1), View(codes.shape, (1,))
    q = unpacked.from_rows(Custom(), view, np.dtype("float32"), codes, {"scales": scales})
    x = np.rint(gaussian(1, 128) * 50).clip(-127, 127)  # INT8 holds these exactly.
    x[0, 0] = 127

    def both(x, q):
        return [gq.linear(x, q, "native", activations=mode) for mode in (None, "int8")]

    # Within `shard_map`, the levels are hardest to evaluate.
    mesh = jax.make_mesh((2,), ("model",), axis_types=(jax.sharding.AxisType.Auto,))
    program = jax.jit(jax.shard_map(both, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())).lower(
        x, q
    )
    assert f"level_kind={kind} " in program.as_text()
    for y in program.compile()(x, q):
        assert distance(y, x @ (values[codes] * scales).T) < 2e-6


def test_stacks_under_vmap_and_scan_are_not_copied():
    w, x = gaussian(3, 512, 512), gaussian(3, 2, 512)
    q = jax.vmap(gq.encode)(w)
    wanted = x @ dense(q).mT

    def scanned(x, q):
        return jax.lax.scan(lambda _, pair: (None, gq.linear(*pair)), None, (x, q))[1]

    for function in (jax.vmap(gq.linear), scanned):
        assert calls_native(function, x, q)
        assert distance(jax.jit(function)(x, q), wanted) < 2e-6
    assert temporaries(jax.vmap(gq.linear), x, q) < q.nbytes / 10


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("spec", [jax.P("model", None), jax.P(None, "model")])
def test_each_shard_runs_natively(axis_type, spec):
    mesh = jax.make_mesh((4,), ("model",), axis_types=(axis_type,))
    q, x = weight("q4", 64, 512), gaussian(3, 512)
    sharded = jax.device_put(q, gq.partition_specs(q, jax.NamedSharding(mesh, spec)))
    for activations in (None, "int8"):
        product = functools.partial(gq.linear, activations=activations)
        with jax.set_mesh(mesh):
            program = jax.jit(product).lower(x, sharded).compile()
            found = program(x, sharded)
        assert "gizquant_linear" in program.as_text()
        assert distance(found, product(x, q)) < 2e-6


def test_an_exported_program_needs_no_library():
    q, x = weight("q4"), gaussian(2, 256)
    product = jax.jit(lambda x, w: gq.linear(x, q) + gq.linear(x, gq.encode(w)))
    w = gaussian(32, 256)
    assert calls_native(product, x, w)
    exported = jax.export.export(product)(x, w)
    assert "@gizquant" not in exported.mlir_module()
    assert distance(exported.call(x, w), 2 * x @ dense(q).T) < 0.01
    with pytest.raises(gq.GizquantError, match="JAX alone"):
        jax.export.export(jax.jit(lambda x: gq.linear(x, q, "native")))(x)


def test_the_environment_turns_the_kernels_off(monkeypatch):
    q, x = weight("q4"), gaussian(2, 256)
    uses = [gq.linear, lambda x, q: x @ q.T, gq.fuse(lambda x, w: x @ w.T)]
    assert all(calls_native(functools.partial(use), x, q) for use in uses)
    monkeypatch.setenv("GIZQUANT_IMPLEMENTATION", "xla")
    assert not any(calls_native(functools.partial(use), x, q) for use in uses)
    assert (gq.plan(q).implementation, gq.plan(q, "native").implementation) == ("xla", "native")
    assert "GIZQUANT_IMPLEMENTATION" in gq.plan(q).reason
    monkeypatch.setenv("GIZQUANT_IMPLEMENTATION", "off")
    with pytest.raises(gq.GizquantError, match="or unset it"):
        gq.linear(x, q)


def test_fuse_hands_its_options_to_products_at_any_depth():
    q, x = weight("k4"), gaussian(2, 256)
    apply = jax.jit(lambda x, w: jax.lax.map(lambda row: w @ row, x))
    assert calls_native(gq.fuse(apply), x, q)
    assert not calls_native(gq.fuse(apply, implementation="xla"), x, q)
    rounded = gq.fuse(apply, activations="int8")(x, q)
    assert distance(rounded, gq.linear(x, q, activations="int8")) < 1e-6
    with pytest.raises(gq.GizquantError, match="int4"):
        gq.fuse(apply, activations="int4")


def test_without_the_library_xla_serves_and_one_warning_says_why(monkeypatch):
    q, x = weight("q4", 16, 128), gaussian(11, 128)
    monkeypatch.setattr(library, "_FILE", "no such file")
    monkeypatch.setattr(library, "load", functools.cache(library.load.__wrapped__))
    with pytest.warns(UserWarning, match="slower path.*not built") as caught:
        plan = gq.plan(q)
        assert distance(gq.linear(x, q), x @ dense(q).T) < 2e-6
    assert len(caught) == 1
    assert plan.implementation == "xla" and "C++17 compiler" in plan.reason
    with pytest.raises(gq.GizquantError, match="not built"):
        gq.plan(q, "native")


def test_a_library_from_other_sources_is_not_used(monkeypatch):
    monkeypatch.setattr(library.sources, "digest", lambda: 1)
    with pytest.warns(UserWarning, match="built from other sources"):
        assert "built from other sources" in library.load.__wrapped__().unsupported_reason


@pytest.mark.parametrize("format", ["q2", "q3", "q4", "q5", "q6"])
def test_the_native_encoder_is_as_good_as_xla_s(format, monkeypatch):
    w = gaussian(70, 300) * np.logspace(-20, 20, 70, dtype=np.float32)[:, None]
    encode = functools.partial(gq.encode, format=format)
    assert "gizquant_encode" in jax.jit(encode).lower(w).as_text()
    native = encode(w)
    monkeypatch.setenv("GIZQUANT_IMPLEMENTATION", "xla")
    by_xla = encode(w)
    assert np.mean(native.codes == by_xla.codes) > 0.99
    assert squared_error(native, w) == pytest.approx(squared_error(by_xla, w), 1e-3)


@pytest.mark.parametrize("format", FAMILIES)
@pytest.mark.sample(3)
def test_bfloat16_keeps_its_dtype(format):
    q, x = gq.encode(jnp.bfloat16(gaussian(32, 256)), format), jnp.bfloat16(gaussian(5, 256))
    y = gq.linear(x, q, "native")
    assert y.dtype == jnp.bfloat16 and distance(y, np.float32(x) @ dense(q).T) < 6e-3


@pytest.mark.slow
def test_one_core_and_many_callers_do_not_deadlock():
    program = """if True:
        import os
        from concurrent.futures import ThreadPoolExecutor
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import numpy as np, gizquant_jax as gq
        q, x = gq.encode(np.ones((2048, 2048), "f4")), np.ones((16, 2048), "f4")
        results = ThreadPoolExecutor(8).map(lambda _: np.asarray(gq.linear(x, q)), range(32))
        assert len({y.tobytes() for y in results}) == 1
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120, cwd=ROOT)
