"""Experts: `ragged_linear`, and `ragged_dot` under `find_linears`, `calibrate` and `fuse`."""

import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies
from jax import NamedSharding, P, lax
from jax.sharding import AxisType

import gizquant_jax as gq
from gizquant_jax._backends import dispatch
from gizquant_jax._core.token_groups import TokenGroups
from gizquant_jax._formats.input_map import with_input_map
from gizquant_jax._ops import auto_sharding
from tests.support.helpers import (
    EVERY,
    FAMILIES,
    NEEDS_NATIVE,
    dense,
    distance,
    gaussian,
    random_weight,
    temporaries,
)

SIZES = np.array([3, 0, 9, 1], np.int32)
TOKENS = 16  # The last three have no expert.
CPU_PATHS = ["xla", pytest.param("native", marks=NEEDS_NATIVE)]


def oracle(x, experts, sizes):
    """For dense experts `[experts, outputs, inputs]`."""
    y = np.zeros((len(x), experts.shape[1]))
    for token, expert in enumerate(np.repeat(np.arange(len(sizes)), sizes)):
        y[token] = experts[expert].astype(np.float64) @ x[token]
    return y


def random_experts(format, count=4, outputs=40, inputs=200):
    """Different rows of one random weight, with a codebook of each one's own."""
    q = random_weight(format, outputs, inputs)

    def stacked(name, leaf):
        if name == "codebook":
            return np.stack([leaf / 2**expert for expert in range(count)]).astype(leaf.dtype)
        return np.stack([np.roll(leaf, expert, -1) for expert in range(count)])

    return q.replace(**{name: stacked(name, np.asarray(leaf)) for name, leaf in q.leaves.items()})


def check_product(q, implementation, tolerance=1e-5):
    x = gaussian(TOKENS, q.shape[2])
    y = gq.ragged_linear(x, q, SIZES, implementation)
    assert distance(y, oracle(x, dense(q), SIZES)) < tolerance
    assert not np.asarray(y)[SIZES.sum() :].any()


@pytest.mark.parametrize("format", FAMILIES)
def test_each_family_equals_the_oracle(format):
    check_product(random_experts(format), None)


@pytest.mark.slow
@pytest.mark.parametrize("format", [name for name in EVERY if name not in FAMILIES])
@pytest.mark.sample(9)
def test_the_other_formats_equal_the_oracle(format):
    check_product(random_experts(format), None)


@pytest.mark.parametrize("format", ["q4", "t4"])
def test_xla_s_form_and_the_gradient(format):
    q = random_experts(format)
    check_product(q, "xla")
    x, cotangent = gaussian(TOKENS, 200), gaussian(TOKENS, 40, seed=1)
    gradient = jax.grad(lambda x: (gq.ragged_linear(x, q, SIZES) * cotangent).sum())(x)
    assert distance(gradient, oracle(cotangent, dense(q).swapaxes(1, 2), SIZES)) < 1e-5


def test_the_gradient_by_the_scales():
    q, x = random_experts("int4"), gaussian(TOKENS, 200)

    def loss(product, scales):
        return (product(q.replace(scales=scales)) ** 2).sum()

    found = jax.grad(loss, 1)(lambda q: gq.ragged_linear(x, q, SIZES), q.scales)
    wanted = jax.grad(loss, 1)(lambda q: lax.ragged_dot(x, gq.decode(q).mT, SIZES), q.scales)
    assert distance(found, wanted) < 1e-5


@pytest.mark.parametrize("implementation", CPU_PATHS)
def test_any_sizes(implementation):
    q, x = random_experts("int4"), gaussian(TOKENS, 200)
    experts = dense(q)

    @hypothesis.given(strategies.lists(strategies.integers(0, TOKENS), min_size=4, max_size=4))
    @hypothesis.example([0, 0, 0, 0])
    @hypothesis.example([0, 0, 0, TOKENS])
    def check(ends):
        sizes = np.diff(sorted(ends), prepend=0)
        y = gq.ragged_linear(x, q, sizes, implementation)
        assert distance(y, oracle(x, experts, sizes)) < 1e-5

    check()


@pytest.mark.parametrize(("tile", "aligned"), [(1, False), (4, False), (4, True), (16, True)])
def test_visits_cover_each_token_once_and_no_empty_group(tile, aligned):
    visits_of = jax.jit(lambda sizes: TokenGroups.of(sizes, 19).visits(19, tile, aligned))

    @hypothesis.given(strategies.lists(strategies.integers(0, 19), min_size=5, max_size=5))
    def check(ends):
        sizes = np.diff(sorted(ends), prepend=0)
        count, experts, first_tokens, places = jax.device_get(visits_of(sizes))
        visit, offset = np.divmod(places[: sizes.sum()], tile)
        assert set(visit) == set(range(count))
        assert (experts[visit] == np.repeat(range(5), sizes)).all()
        assert (first_tokens[visit] + offset == np.arange(sizes.sum())).all()

    check()


@pytest.mark.parametrize("implementation", CPU_PATHS)
def test_an_unused_expert_and_another_group_s_tokens_reach_no_result(implementation):
    q, x = random_experts("int4"), gaussian(TOKENS, 200)
    wanted = oracle(x, dense(q), SIZES)
    q.scales[1], x[0], x[-1] = np.nan, np.nan, np.nan
    assert distance(gq.ragged_linear(x, q, SIZES, implementation)[1:], wanted[1:]) < 1e-5


@pytest.mark.parametrize("implementation", CPU_PATHS)
@pytest.mark.parametrize("tokens", [2, 256])
def test_temporaries_stay_far_below_the_dense_stack(tokens, implementation):
    q = jax.eval_shape(gq.encode, jax.ShapeDtypeStruct((16, 1024, 1024), "bfloat16"))
    x, sizes = np.zeros((tokens, 1024), np.float32), np.zeros(16, np.int32)

    def loss(x, q, sizes):
        return (gq.ragged_linear(x, q, sizes, implementation) ** 2).sum()

    assert temporaries(jax.grad(loss), x, q, sizes) < 0.15 * 2 * q.size


@pytest.mark.parametrize("format", ["q4", "w4"])
@pytest.mark.parametrize("implementation", CPU_PATHS)
def test_int8_activations_round_as_for_one_matrix(format, implementation):
    q, x = random_experts(format, inputs=256), gaussian(TOKENS, 256)
    of_all = np.asarray(gq.linear(x, q, implementation, activations="int8"))
    wanted = of_all[range(SIZES.sum()), np.repeat(range(4), SIZES)]
    y = gq.ragged_linear(x, q, SIZES, implementation, activations="int8")
    assert distance(y[: SIZES.sum()], wanted) < 1e-3


def test_each_expert_has_its_own_order_and_scales_of_inputs():
    order = np.argsort(gaussian(4, 200), axis=1)
    q = with_input_map(random_experts("int4"), order, gaussian(4, 200, seed=1))
    check_product(q, None)
    x, cotangent = gaussian(TOKENS, 200), gaussian(TOKENS, 40, seed=1)
    gradient = jax.grad(lambda x: (gq.ragged_linear(x, q, SIZES) * cotangent).sum())(x)
    assert distance(gradient, oracle(cotangent, dense(q).swapaxes(1, 2), SIZES)) < 1e-5


def test_vmap_over_sequences_or_over_layers():
    q, x, sizes = random_experts("q4"), gaussian(2, TOKENS, 200), np.stack([SIZES, SIZES[::-1]])
    wanted = np.stack([oracle(x[index], dense(q), sizes[index]) for index in range(2)])
    assert distance(jax.vmap(gq.ragged_linear, (0, None, 0))(x, q, sizes), wanted) < 1e-5
    layers = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), q)
    assert distance(jax.vmap(gq.ragged_linear)(x, layers, sizes), wanted) < 1e-5


def test_an_exported_program_takes_any_number_of_tokens():
    q, x = random_experts("q4"), gaussian(TOKENS, 200)
    any_x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("tokens, 200"), x.dtype)
    exported = jax.export.export(jax.jit(gq.ragged_linear))(any_x, q, SIZES)
    assert distance(exported.call(x, q, SIZES), oracle(x, dense(q), SIZES)) < 1e-5


def test_mistakes_are_named():
    q, x = random_experts("q4"), gaussian(TOKENS, 200)
    for words, arguments in {
        "0 stack axes": (x, random_weight("q4", 40, 200), SIZES),
        "tokens by": (x[:, :40], q, SIZES),
        "each of the 4 experts": (x, q, SIZES[:3]),
        "one integer": (x, q, SIZES * 1.0),
        "add up to 26": (x, q, 2 * SIZES),
        "smallest is -1": (x, q, SIZES - 1),
    }.items():
        with pytest.raises(gq.GizquantError, match=words):
            gq.ragged_linear(*arguments)
    assert gq.ragged_linear(x[:0], q, 0 * SIZES).shape == (0, 40)


@pytest.mark.parametrize("axis", range(3), ids=["experts", "outputs", "inputs"])
@pytest.mark.parametrize("how", ["automatic", "explicit", "as on a TPU"])
@pytest.mark.sample(4)
def test_a_sharded_stack_is_not_gathered(axis, how, monkeypatch):
    if how == "as on a TPU":
        monkeypatch.setattr(dispatch.Chip, "supports_custom_partitioning", False)
        monkeypatch.delattr(auto_sharding, "by_custom_partitioning")
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2,), ("m",), (kind,))
    q, x = random_experts("q4", outputs=64, inputs=256), gaussian(TOKENS, 256)
    wanted = oracle(x, dense(q), SIZES)
    q = jax.device_put(q, gq.partition_specs(q, NamedSharding(mesh, P(*[None] * axis, "m"))))
    compiled = jax.jit(lambda *args: gq.ragged_linear(*args)).lower(x, q, SIZES).compile()
    assert distance(compiled(x, q, SIZES), wanted) < 1e-5
    assert not re.search(r"(u32|bf16)\S* all-gather", compiled.as_text())


def moe(params, x, sizes):
    gate, up = (lax.ragged_dot(x, params[name], sizes) for name in ("gate", "up"))
    return lax.ragged_dot(jax.nn.silu(gate) * up, params["down"].mT, sizes)


def moe_params(*stack):
    names = "gate", "up", "down"
    return {name: gaussian(*stack, 4, 128, 32, seed=seed) / 8 for seed, name in enumerate(names)}


def check_model(apply, params, *args):
    """The fused model and its gradient by `x` equal those of the decoded weights."""
    linears = gq.find_linears(apply, params, *args)
    packed = gq.quantize(params, "q4", linears)

    def with_gradient(apply, params, x, *others):
        y, pull_back = jax.vjp(lambda x: apply(params, x, *others), x)
        return y, *pull_back(y)

    run = jax.jit(with_gradient, static_argnums=0)
    found = run(gq.fuse(apply, strict=True), packed, *args)
    for result, wanted in zip(found, run(apply, gq.dequantize(packed), *args), strict=True):
        assert distance(result, wanted) < 1e-5
    return {name: (linear.input_axes, linear.stack_dims) for name, linear in linears.items()}


def test_a_mixture_is_found_and_fused():
    found = check_model(moe, moe_params(), gaussian(TOKENS, 128), SIZES)
    assert found == {"gate": ((1,), 1), "up": ((1,), 1), "down": ((2,), 1)}


def scanned(params, x, sizes):
    step = jax.checkpoint(lambda x, layer: (x + moe(layer, x, sizes), None))
    return lax.scan(step, x, params)[0]


def test_layers_of_experts_under_scan_and_remat():
    assert check_model(scanned, moe_params(2), gaussian(TOKENS, 128), SIZES)["up"] == ((2,), 2)


GENERAL = {
    # The shapes of x, w and the sizes, then contracting, batch, ragged and group dims.
    "sequences": ((2, 16, 128), (4, 128, 8), (2, 4), ((2,), (1,)), ((), ()), 1, 0),
    "tokens of several rows": ((16, 2, 128), (4, 2, 4, 128), (4,), ((2,), (3,)), ((), ()), 0, 0),
    "a batch": ((16, 2, 128), (4, 2, 128, 8), (2, 4), ((2,), (2,)), ((1,), (1,)), 0, 0),
    "two input axes": ((8, 16, 16), (4, 16, 8, 8), (4,), ((2, 0), (1, 2)), ((), ()), 1, 0),
}


@pytest.mark.parametrize("case", GENERAL)
@pytest.mark.sample(1)
def test_general_dimension_numbers(case):
    x_shape, w_shape, sizes_shape, contracting, batch, ragged, group = GENERAL[case]
    numbers = lax.RaggedDotDimensionNumbers((contracting, batch), [ragged], [group])
    sizes = np.stack([SIZES, SIZES[::-1]]) if len(sizes_shape) == 2 else SIZES

    def apply(params, x):
        return lax.ragged_dot_general(x, params["w"], sizes, numbers)

    params, x = {"w": gaussian(*w_shape)}, gaussian(*x_shape, seed=1)
    linears = gq.calibrate(apply, params, [x])
    packed = gq.quantize(params, "int8", gq.find_linears(apply, params, x))
    assert distance(gq.fuse(apply, strict=True)(packed, x), apply(gq.dequantize(packed), x)) < 1e-5
    # For any weight, the squares of the results add up to those that the hessians tell.
    view = packed["w"].view
    matrices = jax.vmap(view.to_matrix)(params["w"].reshape(-1, *view.shape))
    hessians = linears["w"].hessian.reshape(-1, view.inputs, view.inputs)
    counts = {"sequences": sizes.sum(0), "tokens of several rows": 2 * SIZES, "a batch": sizes.T}
    told = (
        np.einsum("eoi,eij,eoj->e", matrices, hessians, matrices) @ counts.get(case, SIZES).ravel()
    )
    assert told == pytest.approx(float((apply(params, x) ** 2).sum()), rel=1e-4)


def hessians_of(x, sizes):
    groups = np.split(x, np.cumsum(sizes))[:-1]
    return np.stack([rows.T @ rows / max(len(rows), 1) for rows in groups])


@pytest.mark.parametrize("format", ["q4", "int4", "t4"])
@pytest.mark.sample(1)
@pytest.mark.slow
def test_calibration_gives_each_expert_its_own_hessian_and_copes_with_none(format):
    params, sizes = moe_params(), np.array([300, 0, 210, 2])
    x = gaussian(512, 128) @ (gaussian(128, 128, seed=1) * np.geomspace(0.3, 0.003, 128)[:, None])
    x = x.astype(np.float32)
    linears = gq.calibrate(lambda params, x: moe(params, x, sizes), params, [x])
    assert distance(linears["gate"].hessian, hessians_of(x, sizes)) < 1e-5
    assert linears["up"].hessian is linears["gate"].hessian

    w = params["gate"]
    calibrated = dense(linears["gate"].encode(w, format)) - w
    plain = dense(gq.encode(w, format, 1)) - w
    assert np.linalg.norm(x @ calibrated[0]) < 0.7 * np.linalg.norm(x @ plain[0])
    assert np.linalg.norm(calibrated[1]) < 1.1 * np.linalg.norm(plain[1])
    assert np.linalg.norm(x @ calibrated[3]) < 1.2 * np.linalg.norm(x @ plain[3])


@pytest.mark.parametrize("devices", [2, 4])
@pytest.mark.slow
def test_experts_sharded_within_shard_map(devices):
    """Each device has its own experts, and the tokens that were sent to them."""
    mesh = jax.make_mesh((devices,), ("experts",), (AxisType.Auto,))
    sizes = np.array([3, 0, 4, 1], np.int32)
    apply = jax.shard_map(moe, mesh=mesh, in_specs=P("experts"), out_specs=P("experts"))
    params, x = moe_params(), gaussian(TOKENS, 128)
    assert check_model(apply, params, x, sizes)["gate"] == ((1,), 1)
    linears = gq.calibrate(lambda params, x: apply(params, x, sizes), params, [x])
    shards = zip(np.split(x, devices), np.split(sizes, devices), strict=True)
    wanted = np.concatenate([hessians_of(*shard) for shard in shards])
    assert distance(linears["gate"].hessian, wanted) < 1e-5


def test_a_ragged_product_of_another_kind_is_reported():
    numbers = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])

    def apply(params, x):
        return lax.ragged_dot_general(x, params["w"], jnp.array([100, 28]), numbers)

    with pytest.warns(gq.DenseWarning, match="ragged_dot_general"):
        assert gq.find_linears(apply, {"w": gaussian(128, 128)}, gaussian(128, 8)) == {}


def test_experts_split_along_an_explicit_axis_under_fuse():
    def apply(params, x):
        numbers = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), [0], [0])
        return lax.ragged_dot_general(x, params["w"], SIZES, numbers, out_sharding=P())

    w, x = gaussian(4, 128, 32), gaussian(TOKENS, 128)
    with jax.set_mesh(jax.make_mesh((2,), ("experts",), (AxisType.Explicit,))):
        params = {"w": jax.device_put(w, P("experts"))}
        linears = gq.calibrate(apply, params, [x])
        packed = gq.quantize(params, "int8", gq.find_linears(apply, params, x))
        y = jax.jit(gq.fuse(apply, strict=True))(packed, x)
    assert distance(linears["w"].hessian, hessians_of(x, SIZES)) < 1e-5
    assert distance(y, oracle(x, w.swapaxes(1, 2), SIZES)) < 0.01


@pytest.mark.parametrize(
    "sizes", [np.int64([2**32, 3]), np.uint64([2**63, 3]), np.uint32([2**31, 3]), np.int8([127, 3])]
)
def test_sizes_beyond_the_tokens_are_cut_to_fit_in_any_integer_type(sizes):
    q, x = gq.encode(gaussian(2, 128, 16), "q4", 1), gaussian(5, 128, seed=1)
    with pytest.raises(gq.GizquantError, match="at most the 5 tokens"):
        gq.ragged_linear(x, q, sizes)
    with jax.enable_x64():
        for product in (gq.ragged_linear, gq.fuse(lax.ragged_dot)):
            assert distance(jax.jit(product)(x, q, sizes), x @ dense(q)[0]) < 1e-5


def test_float8_activations_are_refused_with_the_remedy():
    q, x = gq.encode(gaussian(2, 128, 16), "q4", 1), jnp.ones((5, 128), jnp.float8_e4m3fn)
    for product in (gq.linear, lambda x, q: gq.ragged_linear(x, q, [2, 3]), lambda x, q: x @ q):
        with pytest.raises(gq.GizquantError, match=r"float8_e4m3fn.*x\.astype\(jnp\.float32\)"):
            product(x, q)
