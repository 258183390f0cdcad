"""QLoRA, against float models whose weights have had the adapters added by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import gizquant_jax as gq
from gizquant_jax import _trees
from gizquant_jax.training import init_adapters, merge_adapters, with_adapters
from tests.support.helpers import EVERY, assert_same, distance, gaussian, temporaries, weight
from tests.support.models_to_train import FRAMEWORKS, value_and_gradients

X = gaussian(8, 64, seed=3)
KEY = jax.random.key(0)


def random_adapters(packed):
    shapes = jax.eval_shape(lambda: init_adapters(packed, KEY, 4))
    return {name: gaussian(*shapes[name].shape, seed=n) / 6 for n, name in enumerate(shapes)}


def added_by_hand(packed, adapters):
    leaves, structure = _trees.flatten(packed)
    for name, q in leaves.items():
        if isinstance(q, gq.Quantized):
            stack = list(range(len(q.stack)))
            outputs = [axis for axis in range(q.ndim) if axis not in (*stack, *q.input_axes)]
            order = [*stack, *q.input_axes, *outputs]
            update = adapters[f"{name}.down"] @ adapters[f"{name}.up"]
            update = update.reshape([q.shape[axis] for axis in order])
            leaves[name] = gq.decode(q) + update.transpose(np.argsort(order))
    return structure.unflatten(leaves.values())


def check(apply, packed, x, reference=None):
    adapters, adapted = random_adapters(packed), with_adapters(apply, strict=True)
    found = value_and_gradients(lambda adapters, x: adapted(packed, adapters, x), adapters, x)

    def by_hand(adapters, x):
        return (reference or apply)(added_by_hand(packed, adapters), x)

    assert max(map(distance, found, value_and_gradients(by_hand, adapters, x))) < 1e-4


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.sample(2)
def test_values_and_gradients_in_each_framework(framework):
    apply, params = FRAMEWORKS[framework]()
    check(apply, gq.quantize(params, "q4", gq.find_linears(apply, params, X)), X)


USES = {
    "tied": (lambda w, x: (x + w[jnp.arange(8) * 3]) @ w.T @ w, (40, 64), 1),
    "split": (lambda w, x: x @ w[:, :16] * (x @ w[:, 16:]), (64, 32), 0),
    "experts": (lambda w, x: lax.ragged_dot(x, w, jnp.array([3, 0, 5])), (3, 64, 16), 1),
    "convolution": (lambda w, x: lax.conv(x.T[None], w, (1,), "SAME"), (16, 64, 3), (1, 2)),
}


@pytest.mark.parametrize("use", USES)
def test_each_kind_of_use(use):
    function, shape, input_axes = USES[use]
    packed = {"w": gq.encode(gaussian(*shape) / 8, "int4", input_axes)}
    check(lambda params, x: function(params["w"], x), packed, X)


@pytest.mark.parametrize("how", ["explicit", "shard_map"])
def test_tensor_parallelism(how):
    def apply(params, x, out_sharding=None):
        return jnp.dot(jnp.tanh(x @ params["up"]), params["down"], out_sharding=out_sharding)

    mesh = jax.make_mesh((2,), ("m",), (AxisType.Explicit if how == "explicit" else AxisType.Auto,))
    shapes, specs = {"up": (64, 256), "down": (256, 64)}, {"up": P(None, "m"), "down": P("m")}
    packed = {name: gq.encode(gaussian(*shape) / 8, "q4", 0) for name, shape in shapes.items()}
    adapters = random_adapters(packed)
    wanted = value_and_gradients(lambda a, x: apply(added_by_hand(packed, a), x), adapters, X)
    split = {
        "explicit": lambda params, x: apply(params, x, P()),
        "shard_map": jax.shard_map(
            lambda *args: lax.psum(apply(*args), "m"),
            mesh=mesh,
            in_specs=(specs, P()),
            out_specs=P(),
        ),
    }[how]
    with jax.set_mesh(mesh):
        placed = jax.device_put(packed, {n: gq.partition_specs(packed[n], specs[n]) for n in specs})
        adapted = with_adapters(split, strict=True)
        found = value_and_gradients(lambda a, x: adapted(placed, a, x), adapters, X)
    assert max(map(distance, found, wanted)) < 1e-4


def test_the_base_stays_packed_in_the_backward_pass():
    def loss(params, x):
        layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
        return lax.scan(layer, x, params["w"])[0].sum()

    shape = jax.ShapeDtypeStruct((8, 2048, 2048), "float32")
    packed = {"w": jax.eval_shape(lambda w: gq.encode(w, "q4", 1), shape)}
    gradient = jax.grad(with_adapters(loss), argnums=1)
    used = temporaries(gradient, packed, init_adapters(packed, KEY), gaussian(8, 2048))
    assert used < packed["w"].nbytes / 2  # Less than one dense layer, and no second packed stack.


def test_new_adapters_change_nothing_and_trained_ones_are_saved_merged_and_packed(tmp_path):
    apply, params = FRAMEWORKS["plain"]()
    packed = gq.quantize(params, "q4", gq.find_linears(apply, params, X))
    fresh = init_adapters(packed, KEY, names=["up"])
    assert set(fresh) == {"up.down", "up.up"}
    assert distance(with_adapters(apply)(packed, fresh, X), gq.fuse(apply)(packed, X)) < 1e-6

    gq.save(tmp_path / "adapters.safetensors", adapters := random_adapters(packed))
    loaded = gq.load(tmp_path / "adapters.safetensors")
    assert_same(loaded, adapters)
    wanted = added_by_hand(packed, adapters)
    assert distance(merge_adapters(packed, loaded, "dense")["up"], wanted["up"]) < 1e-6
    assert distance(gq.decode(merge_adapters(packed, loaded, "q8")["up"]), wanted["up"]) < 0.01


def adapted_by(q, size):
    """A tree of one weight, and adapters whose change has this share of the weight's norm."""
    adapters = random_adapters(packed := {"w": q})
    change = adapters["w.down"] @ adapters["w.up"]
    adapters["w.up"] *= size * np.linalg.norm(gq.decode(q, "float32")) / np.linalg.norm(change)
    return packed, adapters


def check_merging_keeps_the_change(q, size):
    packed, adapters = adapted_by(q, size)
    merged = merge_adapters(packed, adapters)["w"]
    values = gq.decode(merged, "float32") if isinstance(merged, gq.Quantized) else merged
    change = (adapters["w.down"] @ adapters["w.up"]).T
    assert distance(values - gq.decode(q, "float32"), change) < 0.25
    return merged.format if isinstance(merged, gq.Quantized) else merged.dtype.name


@pytest.mark.parametrize(
    ("size", "format"), [(0, "q4"), (1e-5, "float32"), (3e-3, "f16"), (0.1, "q8_0"), (2, "q4")]
)
def test_merging_widens_as_far_as_the_change_needs(size, format):
    q = gq.encode(gaussian(64, 256).astype(jnp.bfloat16), "q4")
    if size:
        assert check_merging_keeps_the_change(q, size) == format
    else:
        assert merge_adapters(*adapted_by(q, size))["w"] is q


@pytest.mark.slow
@pytest.mark.parametrize("format", EVERY)
@pytest.mark.sample(8)
def test_merging_keeps_a_small_change_to_every_format(format):
    check_merging_keeps_the_change(weight(format), 3e-3)


def test_a_named_format_says_how_much_it_loses():
    packed, adapters = adapted_by(gq.encode(gaussian(64, 256), "q4"), 3e-3)
    with pytest.warns(UserWarning, match=r"into q4 keeps \d% of the adapters' change"):
        merge_adapters(packed, adapters, "q4")
    with pytest.warns(UserWarning, match=r"error is [23]\d times as large"):
        merge_adapters(packed, adapters, "k4")
    assert merge_adapters(packed, adapters, "f16")["w"].format == "f16"
    assert (
        distance(
            jax.jit(merge_adapters)(packed, adapters)["w"], added_by_hand(packed, adapters)["w"]
        )
        < 1e-6
    )


def test_an_adapter_that_fits_nothing_is_named():
    packed = {"w": gq.encode(gaussian(16, 64)), "bias": jnp.ones(16)}
    adapters = init_adapters(packed, KEY)
    adapted = with_adapters(lambda params, x: x @ params["w"].T)
    for words, call in {
        "'bias' is no packed": lambda: init_adapters(packed, KEY, names=["bias"]),
        "rank of 1": lambda: init_adapters(packed, KEY, 0),
        "'v.up' belongs to no": lambda: adapted(packed, {"v.up": adapters["w.up"]}, X),
        "'w' needs a `down`": lambda: merge_adapters(packed, {"w.up": adapters["w.up"]}),
    }.items():
        with pytest.raises(gq.GizquantError, match=words):
            call()
