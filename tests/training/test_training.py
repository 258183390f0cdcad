"""`quantization_aware` and `low_precision`."""

import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import NamedSharding, P, lax
from jax.sharding import AxisType

import gizquant_jax as gq
from gizquant_jax.training import _products, low_precision, quantization_aware
from gizquant_jax.training._stochastic import Minifloat
from tests.support.helpers import assert_same, distance, gaussian
from tests.support.models_to_train import FRAMEWORKS, import_nnx, value_and_gradients

X = gaussian(48, 64, seed=3)
ERRORS = {"int8": 0.03, "fp8": 0.1}


def matmul(params, x):
    return x @ params["w"]


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.sample(2)
def test_aware_training_has_the_rounded_model_s_values_and_gradients(framework):
    apply, params = FRAMEWORKS[framework]()
    linears = gq.find_linears(apply, params, X)
    found = value_and_gradients(quantization_aware(apply, "q3", linears), params, X)
    wanted = value_and_gradients(apply, gq.dequantize(gq.quantize(params, "q3", linears)), X)
    assert max(map(distance, found, wanted)) < 1e-5


@pytest.mark.parametrize(
    ("format", "dtype", "calibrated"),
    [("q4", "bfloat16", False), ("int4", "float32", True), ({"up": "nf4"}, "float32", False)],
    ids=str,
)
@pytest.mark.sample(1)
def test_training_sees_exactly_what_quantize_gives(format, dtype, calibrated):
    apply, params = FRAMEWORKS["plain"]()
    linears = gq.find_linears(apply, params, X)
    if calibrated:
        plain = gq.quantize(params, format, linears)
        linears = gq.calibrate(apply, params, [gaussian(512, 64).cumsum(axis=1)])
        assert (gq.quantize(params, format, linears)["up"].codes != plain["up"].codes).any()
    params = jax.tree.map(lambda w: w.astype(dtype), params)
    seen = jax.jit(quantization_aware(lambda params: params, format, linears))(params)
    wanted = gq.dequantize(gq.quantize(params, format, linears))
    if calibrated:  # Two programs may sum in different orders, which moves a scale's last bit.
        jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-6), seen, wanted)
    else:
        assert_same(seen, wanted)


def test_an_nnx_module_s_own_changes_reach_the_caller():
    nnx = import_nnx()
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Linear(64, 32, rngs=rngs),
        nnx.BatchNorm(32, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
    )
    model = nnx.Sequential(*layers)
    linears = gq.find_linears(lambda model, x: model(x), model, X)
    aware = nnx.jit(quantization_aware(lambda model, x: model(x), "q4", linears))
    assert not np.array_equal(aware(model, X), aware(model, X))
    assert np.abs(layers[1].mean[...]).max() > 0


@pytest.mark.parametrize(
    ("framework", "format"), [*((name, "int8") for name in FRAMEWORKS), ("plain", "fp8")]
)
@pytest.mark.sample(2)
def test_low_precision_is_close_to_float_but_not_equal(framework, format):
    apply, params = FRAMEWORKS[framework]()
    narrow = low_precision(apply, format, key=jax.random.key(0))
    found, wanted = (value_and_gradients(each, params, X) for each in (narrow, apply))
    assert all(1e-3 < error < ERRORS[format] for error in map(distance, found, wanted))


@pytest.mark.parametrize(("format", "inputs"), [("int8", 128), ("fp8", 40)])
def test_low_precision_runs_in_bfloat16(format, inputs):
    params, x = {"w": gaussian(inputs, 16)}, gaussian(32, inputs, seed=1)
    halves = jax.tree.map(lambda array: jnp.array(array, jnp.bfloat16), (params, x))
    found = value_and_gradients(low_precision(matmul, format), *halves)
    assert max(map(distance, found, value_and_gradients(matmul, params, x))) < ERRORS[format]


def oracle(left, right, format):
    """`left @ right.T`, for rows of a multiple of 128 values."""
    matrix = gq.rotation.hadamard(128) * gq.rotation.signs()[:, None]
    largest = {"int8": 127, "fp8": 448}[format]

    def rounded(rows):
        rows = (rows.reshape(-1, 128) @ matrix).reshape(rows.shape)
        scales = np.abs(rows).max(axis=1, keepdims=True) / largest
        steps = rows / scales
        return scales * (
            steps.round() if format == "int8" else steps.astype(ml_dtypes.float8_e4m3fn)
        )

    return rounded(left) @ rounded(right).T


@pytest.mark.parametrize("format", ERRORS)
def test_all_three_products_equal_the_oracle(format):
    x, w, cotangent = gaussian(128, 256), gaussian(256, 128, seed=1), gaussian(128, 128, seed=2)
    y, pull_back = jax.vjp(jax.jit(low_precision(matmul, format)), {"w": w}, x)
    by_params, by_x = pull_back(cotangent)
    tolerance = ERRORS[format] / 30  # A tie may round the other way.
    assert distance(y, oracle(x, w.T, format)) < tolerance
    assert distance(by_x, oracle(cotangent, w, format)) < tolerance
    assert distance(by_params["w"], oracle(x.T, cotangent.T, format)) < tolerance


@pytest.mark.parametrize("format", ERRORS)
@pytest.mark.slow
def test_gradients_with_a_key_are_unbiased_also_through_a_scan(format):
    def chain(params, x):
        return lax.scan(lambda x, w: (x @ w, None), x, params["w"])[0]

    params, x, cotangent = {"w": gaussian(3, 32, 32) / 6}, X[:5, :32], X[5:10, :32]

    def by_x(apply):
        return jax.vjp(apply, params, x)[1](cotangent)[1]

    def by_w(apply):
        return jax.vjp(apply, {"w": params["w"][:1]}, x)[1](cotangent)[0]["w"]

    keys = jax.random.split(jax.random.key(0), 900)
    for gradient in (by_x, by_w):
        draws = lax.map(lambda key, f=gradient: f(low_precision(chain, format, key=key)), keys)
        wanted = gradient(chain)
        assert distance(draws.mean(axis=0), wanted) < distance(draws[0], wanted) / 20


def test_rotation_spares_the_other_inputs_of_an_outlier():
    x, w = gaussian(16, 128), gaussian(128, 128, seed=1)
    x[:, 7], w[7] = 200, 0
    scales = np.abs(x).max(axis=1, keepdims=True) / 127
    unrotated = distance((x / scales).round() * scales @ w, x @ w)
    assert distance(low_precision(matmul)({"w": w}, x), x @ w) < unrotated / 3


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize(("format", "element"), [("int8", "i8"), ("fp8", "f8E4M3FN")])
def test_the_lowered_program_has_three_8_bit_products(format, element, platform):
    def loss(params, x, key):
        return (low_precision(matmul, format, key=key)(params, x) ** 2).sum()

    arguments = {"w": gaussian(256, 384)}, gaussian(512, 256), jax.random.key(0)
    traced = jax.jit(jax.grad(loss, (0, 1))).trace(*arguments)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    operands = re.findall(r"dot_general.*: \(tensor<(\S+)>, tensor<(\S+)>\)", text)
    narrow = [pair for pair in operands if all(each.endswith(element) for each in pair)]
    assert len(narrow) == 3
    assert {right for _, right in set(operands) - set(narrow)} == {"128x128xf32"}  # Rotations.


def test_a_long_sum_does_not_overflow_int32():
    codes = jnp.full((1, 2, 140_001), 127, jnp.int8)
    assert (
        distance(_products._sums(codes, codes, [None] * 3), np.full((1, 2, 2), 140_001 * 127.0**2))
        < 1e-6
    )


@pytest.mark.parametrize("format", ERRORS)
def test_a_nan_stays_in_its_token_and_zeros_stay_zero(format):
    x = X.copy()
    x[0, 0], x[1] = np.nan, 0
    y = np.asarray(low_precision(matmul, format)({"w": gaussian(64, 8)}, x))
    assert np.isnan(y[0]).all() and not y[1].any() and np.isfinite(y[1:]).all()


def test_minifloat_is_e4m3():
    codes = np.arange(127)
    values = codes.astype(np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32) * 2**9
    assert np.array_equal(Minifloat(4, 3).decode(jnp.array(codes)), values)
    assert np.array_equal(Minifloat(4, 3).encode(jnp.array(values), jnp.uint32(1)), codes)


def two_layers(params, x, out_sharding=None):
    return jnp.dot(jnp.tanh(x @ params["up"]), params["down"], out_sharding=out_sharding)


@pytest.mark.parametrize("how", ["automatic", "explicit", "shard_map"])
@pytest.mark.sample(1)
def test_data_and_tensor_parallelism(how):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2)
    params, x = {"up": gaussian(64, 256) / 8, "down": gaussian(256, 64, seed=1) / 16}, X
    wanted = value_and_gradients(two_layers, params, x)
    specs = {"up": P(None, "model"), "down": P("model")}, P("data")
    apply = {
        "automatic": two_layers,
        "explicit": lambda params, x: two_layers(params, x, P("data")),
        "shard_map": jax.shard_map(
            lambda *args: lax.psum(two_layers(*args), "model"),
            mesh=mesh,
            in_specs=specs,
            out_specs=P("data"),
        ),
    }[how]
    with jax.set_mesh(mesh):
        placed = jax.device_put((params, x), jax.tree.map(lambda s: NamedSharding(mesh, s), specs))
        found = value_and_gradients(low_precision(apply, key=jax.random.key(0)), *placed)
        linears = gq.find_linears(apply, *placed)
        aware = value_and_gradients(quantization_aware(apply, "q8", linears), *placed)
    assert all(1e-3 < error < ERRORS["int8"] for error in map(distance, found, wanted))
    assert all(1e-3 < error < ERRORS["int8"] for error in map(distance, aware, wanted))


def test_what_stays_in_float_is_named():
    params = {"w": gaussian(64, 128), "masked": gaussian(128, 128)}

    def apply(params, x):
        return x @ params["w"] @ jnp.tril(params["masked"])

    with pytest.warns(gq.DenseWarning, match="'masked' stay in float"):
        low_precision(apply)(params, X)
    assert distance(low_precision(apply, linears=["w"])(params, X), apply(params, X)) < 0.03
    for words, call in {
        "not 'int4'": lambda: low_precision(apply, "int4"),
        "'v' is no dense": lambda: low_precision(apply, linears=["v"])(params, X),
        "'w' is packed": lambda: low_precision(matmul)({"w": gq.encode(params["w"], "q4", 0)}, X),
        "by no matrix": lambda: low_precision(lambda _, x: x)(params, X),
    }.items():
        with pytest.raises(gq.GizquantError, match=words):
            call()
