"""What `fuse`, `find_linears` and `calibrate` follow, and what they say about the rest."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import gizquant_jax as gq
from gizquant_jax._core import jax_compat
from gizquant_jax._tracing.interpreter import Rule
from gizquant_jax._tracing.rules import RULES
from tests.support.helpers import dense, distance, gaussian, temporaries

X = gaussian(4, 32, seed=1)


@functools.cache
def kernel(*stack):
    return gq.encode(gaussian(*stack, 32, 32), "int8", input_axes=len(stack))


def assert_fuses(function, q, *args):
    fused, plain = gq.fuse(function, strict=True), function
    both = jax.jit(lambda q, w, *args: (fused(q, *args), plain(w, *args)))
    result, expected = both(q, dense(q), *args)
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-3)
    return result


@pytest.mark.parametrize("fill", [0, 2.5, None])
def test_an_expert_out_of_range_is_filled_and_the_others_stay_packed(fill):
    def apply(w, x):
        experts = jnp.take(w, jnp.array([0, 3, -1, -4]), axis=0, fill_value=fill)
        return jnp.einsum("ti,tio->to", x, experts)

    y = assert_fuses(apply, kernel(3), X)
    np.testing.assert_allclose(y[1], X[1].sum() * (np.nan if fill is None else fill), 1e-5)


DENSE_USES = {
    "cast through bfloat16": lambda w: X @ w.astype("bfloat16").astype("float32"),
    "cast to float8_e4m3fn": lambda w: X @ w.astype("float8_e4m3fn").astype("float32"),
    "with it as float16": lambda w: lax.dot(X, w.astype("float16"), preferred_element_type="f4"),
    "algorithm BF16_BF16_F32": lambda w: jnp.dot(X, w, precision="BF16_BF16_F32"),
    "product of complex64": lambda w: lax.dot(1j * X, w, preferred_element_type="complex64"),
    "index into its `input_axes`; leave it unpacked, or encode": lambda w: X[:, :8] @ w[:8],
    "broadcast_in_dim": lambda w: jnp.broadcast_to(w, (2, 32, 32)),
}


@pytest.mark.parametrize("cause", DENSE_USES)
def test_what_a_packed_product_would_change_takes_the_dense_path(cause):
    with pytest.warns(gq.DenseWarning, match=cause):
        result = jax.jit(gq.fuse(DENSE_USES[cause]))(kernel())
    np.testing.assert_allclose(result, jax.jit(DENSE_USES[cause])(dense(kernel())), 1e-5, 1e-5)


def test_a_parameter_that_a_rule_does_not_know_takes_the_dense_path(monkeypatch):
    monkeypatch.setitem(RULES, lax.transpose_p, Rule(RULES[lax.transpose_p].apply))
    with pytest.warns(gq.DenseWarning, match="transpose with the parameter `permutation`"):
        jax.eval_shape(gq.fuse(lambda w: w.T @ X.T), kernel())


def test_mixed_precision_and_integer_inputs_stay_packed():
    def mixed(w):
        return jnp.dot(X.astype("bfloat16"), w.astype("bfloat16"), preferred_element_type="float32")

    assert jax.eval_shape(gq.fuse(mixed, strict=True), kernel()).dtype == jnp.float32
    assert_fuses(lambda w, x: x @ w, kernel(), np.int32(10 * X))


def test_the_wrong_axis_is_named_unless_the_weight_is_tied():
    params = jax.eval_shape(lambda w: gq.quantize({"w": w}, lambda *_: "q4"), gaussian(32, 32))
    with pytest.warns(gq.DenseWarning, match=r"'w' is only summed .*find_linears.*=\(0,\)"):
        jax.eval_shape(gq.fuse(lambda p: X @ p["w"], strict=True), params)
    jax.eval_shape(gq.fuse(lambda p: X @ p["w"].T @ p["w"], strict=True), params)
    jax.eval_shape(gq.fuse(lambda p: X @ p["w"] + p["w"][jnp.arange(4)], strict=True), params)


def test_a_mapped_loop_stops_each_example_at_its_own_count():
    def apply(w, x, count):
        def step(carry):
            return carry[0] + 1, jnp.tanh(carry[1] @ w / 8)

        return lax.while_loop(lambda carry: carry[0] < count, step, (0, x))[1]

    assert_fuses(jax.vmap(apply, (None, 0, 0)), kernel(), X, jnp.array([0, 1, 3, 2]))


def test_a_branch_for_each_platform():
    assert_fuses(
        lambda w: lax.platform_dependent(tpu=lambda: X @ w, default=lambda: -X @ w), kernel()
    )


def test_named_scopes_are_kept():
    def apply(w):
        with jax.named_scope("attention"):
            return jnp.sin(X @ w)

    text = jax.jit(gq.fuse(apply)).lower(kernel()).as_text(debug_info=True)
    assert "attention/sin" in text


@jax.custom_vjp
def tripled_in_reverse(w, x):
    return x @ w


tripled_in_reverse.defvjp(
    lambda w, x: (tripled_in_reverse(w, x), (w, x)),
    lambda residuals, g: (3 * residuals[1].T @ g, 3 * g @ residuals[0].T),
)


@jax.custom_jvp
def tripled_forward(w, x):
    return x @ w


@tripled_forward.defjvp
def _(primals, tangents):
    (w, x), (w_dot, x_dot) = primals, tangents
    return tripled_forward(w, x), 3 * (x_dot @ w + x @ w_dot)


def checkpointed(w, x):
    return jax.checkpoint(lambda w, x: x @ checkpoint_name(w, "kernel"))(w, x)


@pytest.fixture(params=["custom_vjp", "custom_jvp", "checkpoint", "remat3"])
def wrapped(request):
    """A product inside a higher-order primitive, and the factor that it puts on gradients."""
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", request.param == "remat3")
    custom = {"custom_vjp": (tripled_in_reverse, 3), "custom_jvp": (tripled_forward, 3)}
    yield custom.get(request.param, (lambda w, x: checkpointed(w, x), 1))
    jax.config.update("jax_remat3", before)


def test_a_wrapped_product_is_found_calibrated_and_differentiated(wrapped):
    function, factor = wrapped
    linears = gq.calibrate(lambda p, x: function(p["w"], x), {"w": gaussian(32, 32)}, [X])
    assert linears["w"].input_axes == (0,)
    assert distance(linears["w"].hessian, X.T @ X / 4) < 1e-5

    fused, w = gq.fuse(function, strict=True), dense(kernel())
    loss, gradient = jax.jit(jax.value_and_grad(lambda x, q: fused(q, x).sum()))(X, kernel())
    assert distance(loss, (X @ w).sum()) < 1e-4
    assert distance(gradient, factor * np.ones((4, 32)) @ w.T) < 1e-4


@pytest.mark.parametrize("function", [tripled_in_reverse, tripled_forward])
def test_a_custom_derivative_reaches_the_scales(function):
    def loss(function, scales):
        return gq.fuse(function)(kernel().replace(scales=scales), X).sum()

    with pytest.warns(gq.DenseWarning, match="custom derivative with respect to its scales"):
        custom = jax.jit(jax.grad(functools.partial(loss, function)))(kernel().scales)
    plain = jax.jit(jax.grad(functools.partial(loss, lambda w, x: x @ w)))(kernel().scales)
    assert distance(custom, 3 * plain) < 1e-2


def test_a_custom_gradient_holds_no_dense_copy():
    w, x = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(2048, 2048), (4, 2048)])
    q = jax.eval_shape(lambda w: gq.encode(w, "int8", 0), w)
    gradient = jax.grad(lambda x, q: (gq.fuse(tripled_in_reverse)(q, x) ** 2).sum())
    assert temporaries(gradient, x, q) < 4 * 2048 * 2048 / 2


@jax.custom_jvp
def rounded(w):
    return jnp.round(w)


rounded.defjvps(lambda tangent, *_: tangent)


def solved(w, x):
    return lax.custom_linear_solve(lambda y: y @ w, x, lambda _, y: y)


UNFOLLOWED = {
    "mul": lambda w, x: x @ (w * 2).T,
    "concatenate": lambda w, x: x @ jnp.concatenate([w, w], axis=1),
    "custom_jvp_call": lambda w, x: x @ rounded(w),
    "cond": lambda w, x: x @ lax.cond(x[0, 0] > 0, lambda: w, lambda: w.T),
    "convert_element_type": lambda w, x: x @ w.astype("bfloat16").astype("float32"),
    "ragged_dot": lambda w, x: lax.ragged_dot(w, x.T[None], jnp.array([4])),
    "conv_general": lambda w, x: lax.conv(w[..., None], x[..., None], (1,), "VALID"),
    "custom_linear_solve": solved,
    "ffi_call": lambda w, x: jax.ffi.ffi_call("product", jax.typeof(x))(x, w),
    "pure_callback": lambda w, x: jax.pure_callback(np.matmul, x, x, w),
    "dot_general": lambda w, x: x[:, :64] @ w[:64],
}


@pytest.mark.parametrize("operation", UNFOLLOWED)
def test_a_large_matrix_that_cannot_be_followed_is_named(operation):
    def apply(params, x):
        return UNFOLLOWED[operation](params["lost"], x @ params["kept"])

    params = dict.fromkeys(["lost", "kept"], jax.ShapeDtypeStruct((256, 256), "float32"))
    with pytest.warns(gq.DenseWarning, match=f"^'lost' will stay dense.* {operation}"):
        assert list(gq.find_linears(apply, params, np.ones((4, 256), "f4"))) == ["kept"]


def test_tables_biases_and_small_matrices_give_no_warning():
    def apply(p, tokens):
        x = p["table"][tokens] * 2 + p["positions"]
        queries, keys = x @ p["queries"] + p["bias"][0], x @ p["keys"] + p["bias"][1]
        return (queries @ keys.T)[:, :8] @ (2 * p["small"])

    params = {
        name: gaussian(128, 128) for name in ["table", "positions", "queries", "keys", "bias"]
    }
    linears = gq.find_linears(apply, params | {"small": gaussian(8, 8)}, jnp.arange(128))
    assert set(linears) == {"queries", "keys"}


def test_an_expert_out_of_range_adds_nothing_to_a_hessian():
    def apply(p, x):
        return jnp.einsum("ti,tio->to", x, jnp.take(p["w"], jnp.array([0, 1, 7, 1]), axis=0))

    hessian = gq.calibrate(apply, {"w": gaussian(2, 32, 8)}, [X])["w"].hessian
    assert distance(hessian, [X[:1].T @ X[:1], X[1::2].T @ X[1::2] / 2]) < 1e-5


def test_the_names_of_unexported_primitives():
    mesh = jax.make_mesh((2,), ("m",), (jax.sharding.AxisType.Explicit,))

    @jax.shard_map(in_specs=jax.P(), out_specs=jax.P("m"))
    def varied(x):
        return lax.pcast(x, "m", to="varying")

    with jax.set_mesh(mesh):
        outer = jax.make_jaxpr(lambda x: jax.sharding.reshard(varied(x), jax.P()))(X).eqns
    equations = [*outer, *outer[0].params["jaxpr"].eqns]
    names = [jax_compat.SHARD_MAP, jax_compat.RESHARD, jax_compat.PVARY]
    assert [jax_compat.primitive_of(equation) for equation in equations] == names
