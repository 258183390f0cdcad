"""The operations under jit, vmap, scan and grad, with operators, orbax and export."""

from types import SimpleNamespace

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gizquant_jax as gq
from tests.support.helpers import (
    FAMILIES,
    assert_same,
    dense,
    distance,
    gaussian,
    temporaries,
    weight,
)


@pytest.mark.parametrize("tokens", [0, 1, 2, 15, 17, 513])
@pytest.mark.parametrize("format", ["q4", "k4"])
def test_token_counts(format, tokens):
    q, x = weight(format), gaussian(tokens, 256)
    assert distance(gq.linear(x, q), x @ dense(q).T) < 1e-5


@pytest.mark.parametrize("format", FAMILIES)
@pytest.mark.sample(2)
def test_stacks_vmap_and_scan(format):
    w, x = gaussian(3, 16, 512), gaussian(5, 512, seed=1)
    q = gq.encode(w, format)
    assert_same(jax.vmap(lambda w: gq.encode(w, format))(w), q)
    wanted = np.einsum("ti,eoi->eto", x, dense(q))
    assert distance(jax.vmap(gq.linear, (None, 0))(x, q), wanted) < 1e-5
    assert distance(jax.lax.scan(lambda _, layer: (_, gq.linear(x, layer)), 0, q)[1], wanted) < 1e-5
    assert distance(gq.linear(x, q), wanted.swapaxes(0, 1)) < 1e-5
    if not isinstance(q.scheme, gq.formats.ScalarFormat):
        return
    # Rows are encoded apart, so a stack of row-blocks is the same weight.
    assert (
        distance(
            jax.vmap(gq.decode)(q).reshape(48, 512), dense(gq.encode(w.reshape(48, 512), format))
        )
        < 0.01
    )


def test_vmap_over_tokens_is_one_product():
    q, x = weight("q4"), gaussian(4, 6, 256)
    mapped = jax.vmap(jax.vmap(gq.linear, (0, None)), (1, None))
    assert distance(mapped(x, q), (x @ dense(q).T).swapaxes(0, 1)) < 1e-5
    assert "f32[24,256]" in str(jax.make_jaxpr(mapped)(x, q))


@pytest.mark.parametrize(
    ("axes", "sums"), [(0, "ta,abc->tbc"), ((0, 1), "tab,abc->tc"), ((-1, 0), "tca,abc->tb")]
)
def test_input_axes(axes, sums):
    w = gaussian(24, 6, 20)
    x = gaussian(
        *[dict(zip("tabc", (4, *w.shape), strict=True))[axis] for axis in sums.split(",")[0]]
    )
    q = gq.encode(w, "q8", axes)
    assert distance(dense(q), w) < 0.01
    assert distance(gq.linear(x, q), np.einsum(sums, x, dense(q))) < 1e-5


def test_the_matmul_operator_is_numpy_s():
    q, x, y = weight("q4"), gaussian(2, 5, 256), gaussian(5, 32)
    w = dense(q)
    for found, wanted in [
        (x @ q.T, x @ w.T),
        (y @ q, y @ w),
        (q @ x[0, 0], w @ x[0, 0]),
        (jnp.array(x) @ q.T, x @ w.T),
    ]:
        assert distance(found, wanted) < 1e-5
    with pytest.raises(gq.GizquantError, match="cannot join"):
        x @ q
    assert repr(q) == "Quantized(q4, float32[32, 256], 4.141 bits a weight, 4,240 bytes)"


@pytest.mark.parametrize("format", FAMILIES)
def test_gradients_equal_those_of_the_decoded_product(format):
    q, x = weight(format), gaussian(5, 256, seed=1)
    found = jax.jit(jax.grad(lambda x: jnp.sin(gq.linear(x, q)).sum()))(x)
    assert distance(found, np.cos(x @ dense(q).T) @ dense(q)) < 1e-4


def test_forward_mode_works_too():
    q, x, t = weight("q4"), gaussian(5, 256), gaussian(5, 256, seed=1)
    assert distance(jax.jvp(lambda x: gq.linear(x, q), (x,), (t,))[1], t @ dense(q).T) < 1e-5


def test_the_backward_pass_keeps_no_decoded_weight():
    q = jax.eval_shape(gq.encode, jax.ShapeDtypeStruct((4096, 4096), "float32"))

    def loss(x, scales, q):
        return jnp.sin(gq.linear(x, q.replace(scales=scales))).sum()

    arguments = gaussian(8, 4096), q.scales, q
    assert temporaries(jax.grad(loss), *arguments) < q.nbytes
    # The scales' gradient keeps a copy of the codes. A float32 weight would take 4 * q.size.
    assert temporaries(jax.grad(loss, (0, 1)), *arguments) < q.size + q.nbytes


@pytest.mark.parametrize(
    ("format", "leaf"), [("q4", "scales"), ("q4", "codebook"), ("int4", "scales"), ("w4", "scale")]
)
def test_scales_and_codebooks_have_gradients(format, leaf):
    q, x = weight(format), gaussian(5, 256, seed=1)
    value = getattr(q, leaf).astype("float32")

    def loss(value):
        return (gq.linear(x, q.replace(**{leaf: value})) ** 2).mean()

    # The loss is quadratic in these leaves, so a central difference is exact.
    step = value * np.abs(gaussian(*value.shape)) / 4
    difference = (loss(value + step) - loss(value - step)) / 2
    assert distance((jax.grad(loss)(value) * step).sum(), difference) < 0.01


def test_fake_quantize_is_exact_both_ways():
    w, cotangent = (jnp.asarray(gaussian(32, 256, seed=seed), jnp.bfloat16) for seed in (0, 1))
    rounded, backward = jax.vjp(gq.fake_quantize, w)
    chex.assert_trees_all_equal(
        (rounded, *backward(cotangent)), (gq.decode(gq.encode(w)), cotangent)
    )


@pytest.mark.parametrize("format", FAMILIES)
def test_a_gradient_through_encode_is_refused(format):
    w, x = gaussian(32, 256), gaussian(5, 256, seed=1)
    with pytest.raises(gq.GizquantError, match="fake_quantize"):
        jax.jit(jax.grad(lambda w: gq.linear(x, gq.encode(w, format)).sum()))(w)


def test_other_ways_to_a_zero_gradient_are_refused():
    w, codebook = gaussian(32, 256), jnp.linspace(-2, 2, 16)
    with pytest.raises(gq.GizquantError, match="fake_quantize"):
        jax.grad(lambda w: gq.decode(gq.encode(w)).sum())(w)
    for function, operand in [
        (jax.jit(jax.vmap(lambda rows: gq.decode(gq.encode(rows)))), w.reshape(2, 16, 256)),
        (lambda codebook: gq.decode(gq.encode(w, codebook=codebook)), codebook),
        (lambda x: jnp.multiply(*gq.int8_rows(x)), w),
    ]:
        with pytest.raises(gq.GizquantError, match="its gradient would be zero"):
            jax.make_jaxpr(jax.grad(lambda operand, f=function: f(operand).sum()))(operand)
    assert np.isnan(jax.jvp(lambda w: gq.decode(gq.encode(w)), (w,), (w,))[1]).all()


def test_a_gradient_that_is_stopped_after_encode_is_no_mistake():
    def straight_through(w):
        return (w + jax.lax.stop_gradient(gq.decode(gq.encode(w)) - w)).sum()

    assert (jax.jit(jax.grad(straight_through))(gaussian(32, 256)) == 1).all()


def test_a_packed_weight_never_passes_for_an_array():
    q = weight("q4")
    for convert in (np.asarray, jnp.asarray):
        with pytest.raises(gq.GizquantError, match="fuse"):
            convert(q)
    for filtered in eqx.partition(q, lambda leaf: leaf.dtype == jnp.uint32):
        assert repr(filtered).startswith("Quantized(q4, {")


def test_64_bits():
    w, x = gaussian(32, 256), gaussian(2, 256, seed=1)
    with jax.enable_x64():
        y = gq.linear(x, gq.encode(w.astype(float), "k4"), "xla")
    assert y.dtype == np.float64 and distance(y, x @ dense(weight("k4")).T) < 1e-5


@pytest.mark.parametrize("format", FAMILIES)
def test_nothing_relies_on_rank_promotion(format):
    def product(w, x):
        q = gq.encode(w, format)
        return gq.linear(x, q, "xla") - x @ gq.decode(q).T

    with jax.numpy_rank_promotion("raise"):
        program = jax.jit(product).lower(gaussian(16, 256), gaussian(4, 256))
    assert program.out_info.shape == (4, 16)


def test_plan_answers_for_another_device():
    plan = gq.plan(weight("q4"), device=SimpleNamespace(platform="tpu", device_kind="TPU v6 lite"))
    reason = "TPU v6 lite has kernels; they get no trial, since this machine has no such chip"
    assert plan == gq.Plan("pallas", "tpu", False, reason)


def test_a_program_is_exported_for_the_layout_of_its_target():
    tree, x = {"w": weight("q4"), "b": gaussian(32)}, gaussian(5, 256)
    apply = jax.jit(gq.fuse(lambda params, x: x @ params["w"].T + params["b"]))
    exported = jax.export.export(apply, platforms=["tpu"])(gq.relayout(tree, "tpu"), x)
    loaded_on_a_tpu = tree | {"w": tree["w"].replace(layout="tpu")}
    restored = jax.export.deserialize(exported.serialize())
    assert restored.in_tree == jax.tree.structure(((loaded_on_a_tpu, x), {}))


def test_mistakes_are_named():
    q = weight("q4")
    for call, words in [
        (lambda: gq.linear(gaussian(2, 32), q), "must end in"),
        (lambda: gq.linear(1j * gaussian(2, 256), q, dtype="float32"), "no complex"),
        (lambda: gq.relayout({"w": gaussian(2)}, "tpu"), "expected a packed weight"),
        (lambda: gq.decode(gaussian(2)), "expected a packed weight"),
        (lambda: gq.encode(q), "already in q4"),
        (lambda: gq.encode(np.ones((2, 2), int)), "floating-point"),
        (lambda: gq.decode_int8(q), "INT8 grid"),
        (lambda: gq.relayout(q, "npu"), "a layout is"),
        (lambda: gq.decode(q, implementation="cuda"), "implementation is"),
        (lambda: gq.decode(jax.tree.map(lambda leaf: leaf[..., :4], q)), "do not fit together"),
    ]:
        with pytest.raises(gq.GizquantError, match=words):
            call()


def test_trees_survive_orbax(tmp_path):
    import orbax.checkpoint as ocp

    tree = {format: weight(format) for format in FAMILIES}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", tree)
        assert_same(checkpointer.restore(tmp_path / "step", tree), tree)


@pytest.mark.parametrize("format", FAMILIES)
@pytest.mark.sample(5)
def test_exported_programs_serialize_with_the_tpu_s_kernel(format):
    q, x = weight(format), gaussian(5, 256)
    exported = jax.export.export(jax.jit(gq.linear), platforms=["cpu", "tpu", "cuda"])(x, q)
    assert "tpu_custom_call" in exported.mlir_module()
    # No one kernel runs on every GPU.
    assert "mosaic_gpu" not in exported.mlir_module()
    restored = jax.export.deserialize(exported.serialize())
    assert distance(restored.call(x, q), x @ dense(q).T) < 1e-5


def test_an_export_takes_any_count_of_tokens():
    q, x = weight("q4"), jax.ShapeDtypeStruct(jax.export.symbolic_shape("tokens, 256"), "float32")
    exported = jax.export.export(jax.jit(gq.linear))(x, q)
    assert distance(exported.call(gaussian(7, 256), q), gaussian(7, 256) @ dense(q).T) < 1e-5
