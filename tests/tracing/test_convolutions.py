"""Convolution kernels under `find_linears`, `calibrate` and `fuse`."""

import functools
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import gizquant_jax as gq
from gizquant_jax._tracing import features_last
from tests.support.helpers import dense, distance, gaussian, temporaries
from tests.support.models_to_train import value_and_gradients

IMAGES = gaussian(2, 9, 9, 16, seed=1)
LAYERS = {
    "plain": nn.Conv(24, (3, 3), use_bias=False),
    "strided and dilated": nn.Conv(24, (3, 2), 2, "VALID", kernel_dilation=2, use_bias=False),
    "grouped": nn.Conv(24, (3, 3), feature_group_count=2, use_bias=False),
    "transposed": nn.ConvTranspose(24, (3, 3), (2, 2), use_bias=False),
    "pointwise": nn.Conv(24, (1, 1), use_bias=False),
    "one axis": nn.Conv(24, (5,), padding="CAUSAL", use_bias=False),
}


def check(apply, params, x):
    linears = gq.find_linears(apply, params, x)
    packed = gq.quantize(params, dict.fromkeys(linears, "q4"), linears)  # Some would grow.
    fused, decoded = gq.fuse(apply, strict=True), gq.dequantize(packed)
    found = value_and_gradients(lambda x, _: fused(packed, x), x, x)
    wanted = value_and_gradients(lambda x, _: apply(decoded, x), x, x)
    assert max(map(distance, found, wanted)) < 1e-5
    return linears


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.sample(2)
def test_a_kernel_is_found_fused_and_measured(layer):
    model = LAYERS[layer]
    params = jax.jit(model.init)(jax.random.key(0), IMAGES)
    kernel = np.asarray(params["params"]["kernel"])
    [linear] = check(model.apply, params, IMAGES).values()
    assert set(range(kernel.ndim - 1)) >= set(linear.input_axes) >= {kernel.ndim - 2}

    # With one filter for every output, the mean square of the results is what the hessian tells.
    [linear] = gq.calibrate(model.apply, params, [IMAGES]).values()
    same = {"params": {"kernel": kernel[..., :1].repeat(24, axis=-1)}}
    row = kernel[..., 0].ravel()
    wanted = float(jnp.square(model.apply(same, IMAGES)).mean())
    assert row @ np.asarray(linear.hessian) @ row == pytest.approx(wanted, rel=1e-4)


def test_equinox_s_order_and_a_scan_over_layers():
    model = eqx.nn.Conv2d(16, 24, 3, key=jax.random.key(0))
    linears = check(lambda model, x: jax.vmap(model)(x), model, IMAGES.transpose(0, 3, 1, 2))
    assert linears["weight"].input_axes == (1, 2, 3)

    def scanned(params, x):
        return lax.scan(lambda x, w: (lax.conv(x, w, (1,), "SAME"), None), x, params["w"])[0]

    params, x = {"w": gaussian(2, 16, 16, 3) / 7}, gaussian(2, 16, 20)
    linear = check(scanned, params, x)["w"]
    assert (linear.input_axes, linear.stack_dims) == ((2, 3), 1)
    assert gq.calibrate(scanned, params, [x])["w"].hessian.shape == (2, 48, 48)


@pytest.mark.slow
def test_calibration_lowers_the_error_on_smooth_images():
    model, images = LAYERS["plain"], gaussian(8, 16, 16, 16).cumsum(axis=1).cumsum(axis=2)
    params = jax.jit(model.init)(jax.random.key(0), images)
    wanted = model.apply(params, images[6:])

    def error(packed):
        return distance(gq.fuse(model.apply)(packed, images[6:]), wanted)

    plain = error(gq.quantize(params, "q3", gq.find_linears(model.apply, params, images)))
    calibrated = gq.quantize(params, "q3", gq.calibrate(model.apply, params, [images[:6]]))
    assert error(calibrated) < 0.6 * plain
    [by_blocks] = gq.quantize_blocks([(model.apply, params)], "q3", [images[:6]])
    assert (
        distance(dense(by_blocks["params"]["kernel"]), dense(calibrated["params"]["kernel"])) < 0.01
    )


@pytest.mark.parametrize("backward", [False, True])
def test_kernels_are_decoded_one_at_a_time(backward):
    def apply(kernels, x):
        for kernel in kernels:
            x = jnp.tanh(lax.conv(x, kernel, (1, 1), "SAME"))
        return x.sum()

    kernel = jax.ShapeDtypeStruct((256, 256, 3, 3), "float32")
    packed = [jax.eval_shape(lambda w: gq.encode(w, "q4", (1, 2, 3)), kernel)] * 10
    function = jax.grad(gq.fuse(apply), 1) if backward else gq.fuse(apply)
    assert temporaries(function, packed, gaussian(1, 256, 4, 4)) < 3.5 * 4 * kernel.size


@pytest.mark.parametrize("backward", [False, True])
def test_a_cpu_gets_the_order_of_axes_that_it_runs_quickly(backward):
    def apply(kernel, x):
        return jnp.tanh(lax.conv(x, kernel, (1, 1), "SAME")).sum()

    packed = jax.eval_shape(lambda w: gq.encode(w, "q4", (1, 2, 3)), gaussian(24, 16, 3, 3))
    function = jax.grad(gq.fuse(apply), 1) if backward else gq.fuse(apply)
    program = jax.jit(function).lower(packed, gaussian(2, 16, 9, 9)).compile().as_text()
    assert set(re.findall(r"dim_labels=([\w>-]+)", program)) == {"b01f_01io->b01f"}


def test_derivatives_in_both_modes_reach_the_input_and_the_kernel():
    def apply(x, kernel):
        return lax.conv_general_dilated(
            x, kernel, (2, 1), "SAME", dimension_numbers=("CHNW", "WOHI", "HCWN")
        )

    x, kernel = gaussian(4, 5, 2, 6), gaussian(3, 7, 2, 4, seed=1)
    [equation] = jax.make_jaxpr(apply)(x, kernel).eqns

    def results(function):
        y, tangent = jax.jvp(function, (x, kernel), (x[::-1], kernel[::-1]))
        return y, tangent, *jax.vjp(function, x, kernel)[1](y)

    found = jax.jit(lambda: results(functools.partial(features_last.convolve, equation)))()
    assert max(map(distance, found, jax.jit(lambda: results(apply))())) < 1e-5


@pytest.mark.parametrize("how", ["explicit", "shard_map"])
@pytest.mark.slow
def test_a_batch_that_is_split_over_devices(how):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh, model = jax.make_mesh((2,), ("data",), (kind,)), LAYERS["plain"]
    params = jax.jit(model.init)(jax.random.key(0), IMAGES)
    [wanted] = gq.calibrate(model.apply, params, [IMAGES]).values()
    apply = model.apply
    if how == "shard_map":
        apply = jax.shard_map(apply, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    with jax.set_mesh(mesh):
        params, images = jax.device_put(params, P()), jax.device_put(IMAGES, P("data"))
        check(apply, params, images)
        [found] = gq.calibrate(apply, params, [images]).values()
    assert distance(found.hessian, wanted.hessian) < 1e-5
