"""Random small programs under `fuse`, against the same programs on decoded weights."""

import functools
import math
import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gizquant_jax as gq
from tests.support.helpers import gaussian

SEEDS = range(int(os.environ.get("GIZQUANT_TEST_PROGRAMS", "10")))
WEIGHTS = [
    # shape, input axes, stack axes
    ((6, 8), (1,), 0),
    ((8, 6), (0,), 0),
    ((3, 6, 8), (2,), 1),
    ((3, 8, 4), (1,), 1),
    ((8, 3, 4), (0,), 0),
    ((2, 4, 6), (0, 1), 0),
    ((2, 3, 4, 8), (3,), 2),
]


@functools.cache
def packed(number):
    """Scales of a power of two, so that 16-bit floats hold each decoded value exactly."""
    shape, input_axes, stack_dims = WEIGHTS[number]
    q = gq.encode(gaussian(*shape), "int4", input_axes, stack_dims=stack_dims)
    q = q.replace(scales=np.full(q.scales.shape, 0.25, q.scales.dtype))
    return q, np.asarray(gq.decode(q))


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_axis(rng, shape):
    return int(rng.integers(len(shape))) if rng.random() < 0.5 else 0


def as_random_integers(rng, indices):
    dtype = pick(rng, ["int8", "int32", "uint8", "uint32"])
    return (abs(indices) if dtype.startswith("u") else indices).astype(dtype)


def transpose(rng, shape):
    order = rng.permutation(len(shape)).tolist()
    return lambda w: w.transpose(order)


def reshape(rng, shape):
    axis, order = random_axis(rng, shape), rng.permutation(len(shape)).tolist()
    merged = (*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :])
    halved = (*shape[:axis], 2 - shape[axis] % 2, -1, *shape[axis + 1 :])
    return pick(
        rng,
        [
            lambda w: w.reshape(merged),
            lambda w: w.reshape(halved),
            lambda w: lax.reshape(w, [shape[axis] for axis in order], order),
            lambda w: w.reshape(shape[::-1]),
        ],
    )


def broadcast(rng, shape):
    axis, size = random_axis(rng, shape), pick(rng, [1, 1, 2])
    kept = [dim + (dim >= axis) for dim in range(len(shape))]
    return lambda w: lax.broadcast_in_dim(w, (*shape[:axis], size, *shape[axis:]), kept)


def cast(rng, shape):
    dtype = pick(rng, ["bfloat16", "float16", "float32", "float8_e5m2", "int8"])
    back = pick(rng, [dtype, "float32"]) if dtype in ("bfloat16", "float16") else "float32"
    return lambda w: w.astype(dtype).astype(back)


def static_slice(rng, shape):
    axis = random_axis(rng, shape)
    start, stride = int(rng.integers(shape[axis])), pick(rng, [1, 2])
    return pick(
        rng,
        [
            lambda w: lax.slice_in_dim(w, start, shape[axis], stride, axis),
            lambda w: jnp.split(w, [start], axis)[1],
            lambda w: jnp.stack([jnp.unstack(w, axis=axis)[start]]),
        ],
    )


def dynamic_slice(rng, shape):
    axis = random_axis(rng, shape)
    start = as_random_integers(rng, rng.integers(-9, 9))
    count, wraps = int(rng.integers(shape[axis])) + 1, bool(rng.integers(2))
    return lambda w: lax.dynamic_slice_in_dim(
        w, lax.optimization_barrier(start), count, axis, allow_negative_indices=wraps
    )


def gather(rng, shape):
    axis = random_axis(rng, shape)
    index_shape = pick(rng, [(), (2,), (3,), (2, 2)] if len(shape) > 1 else [(2,)])
    indices = rng.integers(-shape[axis] - 1, 2 * shape[axis], index_shape)
    indices = as_random_integers(rng, indices)
    mode, fill = pick(rng, ["fill", "fill", "fill", "clip", "wrap"]), pick(rng, [None, 0, 1.5])
    if rng.random() < 0.15:
        return lambda w: w[(slice(None),) * axis + (jnp.asarray(indices),)]
    return lambda w: jnp.take(w, indices, axis, mode=mode, fill_value=fill)


def unchanged(rng, shape):
    return pick(rng, [lax.stop_gradient, jnp.copy, jax.device_put, lax.optimization_barrier])


STEPS = [
    transpose,
    reshape,
    broadcast,
    cast,
    static_slice,
    dynamic_slice,
    gather,
    gather,
    unchanged,
]


def product(rng, shape, dtype):
    """Most often over the last axis or a single other one, where a packed product may serve."""
    dims = rng.permutation(len(shape)).tolist()
    if 8 in shape and rng.random() < 0.7:
        dims.sort(key=lambda dim: shape[dim] != 8)
    num_contracted, num_batch = pick(rng, [(1, 0), (1, 0), (1, 1), (2, 0), (0, 0)])
    contracted, batch = dims[:num_contracted], sorted(dims[num_contracted:])[:num_batch]
    x_dims = [*contracted, *batch, None]
    x_dims = [x_dims[index] for index in rng.permutation(len(x_dims))]
    x = rng.integers(-3, 4, [2 if dim is None else shape[dim] for dim in x_dims])
    x = x.astype(pick(rng, [dtype, dtype, dtype, "float32", "int32"]))
    on_x = [[x_dims.index(dim) for dim in group] for group in (contracted, batch)]
    options = {
        "precision": pick(rng, [None, None, "highest", "F32_F32_F32"]),
        "preferred_element_type": "float32" if x.dtype != dtype else pick(rng, [None, "float32"]),
    }
    if rng.random() < 0.5:
        numbers = ((on_x[0], contracted), (on_x[1], batch))
        return lambda w: lax.dot_general(x, w, numbers, **options)
    return lambda w: lax.dot_general(w, x, ((contracted, on_x[0]), (batch, on_x[1])), **options)


def with_custom_jvp(function):
    custom = jax.custom_jvp(function)
    custom.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return custom


def with_custom_vjp(function):
    custom = jax.custom_vjp(function)
    custom.defvjp(functools.partial(jax.vjp, function), lambda pullback, g: pullback(g))
    return custom


WRAPPERS = [
    jax.jit,
    jax.checkpoint,
    with_custom_jvp,
    with_custom_vjp,
    lambda f: lambda w: lax.cond(jnp.ones(()) > 0, f, lambda w: -f(w), w),
    lambda f: lambda w: lax.scan(lambda w, _: (w, f(w)), w, length=2)[1],
]


def random_function(rng, w, depth, steps=STEPS):
    """`depth` steps and then a product, with some of the rest inside a higher-order primitive."""
    if depth == 0:
        return product(rng, w.shape, w.dtype)
    if w.ndim > 2 and rng.random() < 0.15:
        layer = random_function(rng, jax.ShapeDtypeStruct(w.shape[1:], w.dtype), depth - 1)
        reverse = bool(rng.integers(2))
        return lambda w: lax.scan(lambda _, w: (None, layer(w)), None, w, reverse=reverse)[1]
    step = pick(rng, steps)(rng, w.shape)
    rest = random_function(rng, jax.eval_shape(step, w), depth - 1)
    rest = pick(rng, WRAPPERS)(rest) if rng.random() < 0.3 else rest
    return lambda w: rest(step(w))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sample(4)
def test_a_random_program_means_the_same_when_fused(seed):
    rng = np.random.default_rng(seed)
    q, w = packed(int(rng.integers(len(WEIGHTS))))
    # A gather has the most parameters, so every seed tries one.
    functions = [random_function(rng, w, 1, [gather])]
    functions += [random_function(rng, w, depth) for depth in (2, 3)]

    def program(w):
        return [function(w) for function in functions]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gq.DenseWarning)
        results, expected = jax.jit(lambda q, w: (gq.fuse(program)(q), program(w)))(q, w)
    for result, reference in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (reference.shape, reference.dtype)
        tolerance = 10 * float(jnp.finfo(result.dtype).eps)
        np.testing.assert_allclose(np.float32(result), np.float32(reference), tolerance, tolerance)
