"""The kernels in their interpreters, which detect races and poison uninitialized memory."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType

import gizquant_jax as gq
from gizquant_jax._backends import dispatch
from gizquant_jax._backends.chips import Chip
from gizquant_jax._core import jax_compat
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.decoding import ScaleSpec
from gizquant_jax._formats.scalar import ScalarFormat
from gizquant_jax._ops import selftest
from gizquant_jax.pallas import common
from gizquant_jax.pallas.gpu_target import GpuTarget
from tests.support.helpers import (
    FAMILIES,
    dense,
    distance,
    formats_of,
    gaussian,
    random_weight,
    refusal,
    run,
)
from tests.support.kernel_formats import REPRESENTATIVES, WITH_KERNELS

NEEDS_GPU_INTERPRETER = pytest.mark.skipif(
    jax_compat.VERSION < (0, 12), reason="the GPU interpreter needs jax 0.12"
)
BACKENDS = ["tpu", pytest.param("gpu", marks=NEEDS_GPU_INTERPRETER)]


def random_sample(format, backend, outputs=20, inputs=200):
    return gq.relayout(random_weight(format, outputs, inputs), backend, "xla")


def failures(q, kernels):
    outcomes = [selftest.compare(q, kernel, selftest.check_of(q, kernel)) for kernel in kernels]
    return [str(outcome) for outcome in outcomes if not outcome.passed]


def backward(y, q):
    """The gradient of `sum(y * linear(x, q))` by `x`."""
    x = jnp.zeros((len(y), q.shape[1]), y.dtype)
    return jax.jit(jax.grad(lambda x, q: (y * gq.linear(x, q, "pallas")).sum()))(x, q)


@pytest.mark.interpreter
@pytest.mark.parametrize("format", WITH_KERNELS)
def test_the_tpu_s_kernels_equal_the_reference(format):
    """Each format has its own dequantizing. The rest is shared, so representatives check that."""
    q = random_sample(format, "tpu")
    w, x, y = dense(q), gaussian(3, q.shape[1]), gaussian(3, q.shape[0])
    assert distance(gq.linear(x, q, "pallas"), x @ w.T) < 0.01
    # For few tokens, a scaled format's product takes its levels and never makes its weights.
    if format in REPRESENTATIVES or q.scheme.scaled:
        assert distance(gq.decode(q, implementation="pallas"), w) < 1e-6
    if format in REPRESENTATIVES:
        assert distance(backward(y, q), y @ w) < 0.01
    plan = gq.plan(q, "pallas")
    assert (plan.backend, plan.interpreted) == ("tpu", True)


@pytest.mark.interpreter
@pytest.mark.parametrize("format", ["q4", "w4"])
def test_the_tpu_s_route_for_many_tokens(format):
    assert failures(random_sample(format, "tpu"), ["linear, many tokens"]) == []


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("format", "backend", "kernel"),
    [
        ("q4", "tpu", "some tokens"),
        ("q4", "tpu", "transposed"),
        ("w4", "tpu", "W4A8"),
        ("t4", "tpu", "some tokens"),
        pytest.param("q4", "gpu", "few tokens", marks=NEEDS_GPU_INTERPRETER),
    ],
)
@pytest.mark.sample(3)
def test_the_kernels_serve_experts(format, backend, kernel):
    assert failures(random_sample(format, backend), [f"ragged, {kernel}"]) == []


@pytest.mark.interpreter
def test_a_trellis_s_product_reaches_its_kernel_and_its_gradient_is_xla_s():
    q, x, y = random_sample("t4", "tpu", 128, 128), gaussian(3, 128), gaussian(3, 128, seed=1)
    assert 1e-4 < distance(gq.linear(x, q, "pallas"), x @ dense(q).T) < 0.01
    assert distance(backward(y, q), y @ dense(q)) < 1e-5


@pytest.mark.interpreter
@NEEDS_GPU_INTERPRETER
@pytest.mark.parametrize("format", [name for name in FAMILIES if name in WITH_KERNELS])
@pytest.mark.sample(3)
def test_the_gpu_s_kernels_equal_the_reference(format):
    """The PTX of every format is executed elsewhere. This adds Pallas's own search for races."""
    q = random_sample(format, "gpu")
    kernels = ["linear, few tokens"]
    if format == "q4":
        kernels += ["transposed, some tokens", "decode"]
    assert failures(q, kernels) == []
    plan = gq.plan(q, "pallas")
    assert (plan.backend, plan.interpreted) == ("gpu", True)


@pytest.mark.interpreter
@pytest.mark.parametrize("backend", BACKENDS)
def test_rotation_and_relayout(backend):
    assert failures(random_sample("q3", backend, 150, 300), ["rotate", "relayout"]) == []
    assert failures(random_sample("w4", backend), ["rotate", "int8_rows"]) == []


@pytest.mark.interpreter
@pytest.mark.parametrize(
    "format",
    [
        "affine:code_bits=3:block_size=16:zero_points=packed",
        "affine:code_bits=7:block_size=256:zero_points=integer:scale_dtype=float16",
        "affine:block_size=none:zero_points=none:rotation_size=256",
        "fp8:block_size=none:element=e5m2:scale_dtype=bfloat16",
        "uint4:block_size=none",
    ],
)
@pytest.mark.sample(2)
def test_the_options_that_checkpoints_bring(format):
    assert failures(random_sample(format, "tpu", inputs=500), ["decode"]) == []


@dataclasses.dataclass(frozen=True)
class Cubic(ScalarFormat):
    """It has levels of its own, but looks like plain integers with a scale for each block."""

    name = "cubic"
    bits = 4

    @property
    def scale_specs(self):
        return {"scales": ScaleSpec(jnp.bfloat16)}

    def computed_levels(self, msb_aligned_codes):
        centred = super().computed_levels(msb_aligned_codes) - 7.5
        return centred * centred * centred

    def nearest_codes(self, values, factors, codebook, threshold):
        raise NotImplementedError

    def expected(self, codes, scales):
        return (codes - 7.5) ** 3 * scales


@dataclasses.dataclass(frozen=True)
class OffsetTable(Cubic):
    """It looks like q4, but bfloat16 would lose its levels altogether."""

    name = "offset_table"
    scaled = True  # A false claim, which no kernel may believe.
    mirrored = True

    def table(self, codebook):
        return 4096 + jnp.arange(8, dtype=jnp.float32)

    def apply_factors(self, level, scale):
        return (level - jnp.where(level < 0, -4096.0, 4096.0)) * scale

    def expected(self, codes, scales):
        return np.where(codes < 8, codes, 8 - codes) * scales


@pytest.mark.interpreter
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("scheme", [Cubic(), OffsetTable()], ids=lambda scheme: scheme.name)
def test_a_format_with_its_own_steps_takes_the_exact_path(scheme, backend):
    rng = np.random.default_rng(0)
    codes = rng.integers(16, size=(256, 32))
    scales = rng.uniform(0.5, 2, (2, 32)).astype(jnp.bfloat16)
    leaves = {"codes": scheme.pack(jnp.asarray(codes)), "scales": jnp.asarray(scales)}
    q = scheme.from_leaves(leaves, View((32, 256), (1,)), "float32", "tpu")
    q = gq.relayout(q, backend, "xla")
    w = scheme.expected(codes, np.repeat(scales.astype(np.float32), 128, axis=0)).T
    x = gaussian(3, 256)
    assert distance(gq.decode(q, implementation="pallas"), w) < 1e-6
    assert distance(gq.linear(x, q, "pallas"), x @ w.T) < 0.01


def test_the_kernels_take_every_scalar_format_but_refuse_codes_of_whole_blocks():
    class Lattice(Format):
        name = "lattice"
        bits = 2
        vector_size = 8
        weight_type = quantize_block = decode_block = None

    assert "lattice is no ScalarFormat" in common.unsupported(Lattice())
    assert formats_of(ScalarFormat) == WITH_KERNELS


class Reflected(Cubic):
    rotation = np.eye(4) - 2 * np.outer([0.8, 0.6, 0, 0], [0.8, 0.6, 0, 0])


class WithE5M2Scales(Cubic):
    @property
    def scale_specs(self):
        return {"scales": ScaleSpec(jnp.float8_e5m2)}


class WithHugeTable(Cubic):
    bits = 12

    def table(self, codebook):
        return jnp.arange(4096.0)


@pytest.mark.parametrize(
    ("scheme", "reason"),
    [(Reflected, "rotate only by"), (WithE5M2Scales, "no float8_e5m2"), (WithHugeTable, "not 12")],
)
def test_a_user_s_format_that_the_kernels_would_get_wrong_takes_xla(scheme, reason):
    q = scheme().abstract(View((16, 128), (1,)), "float32")
    plan = gq.plan(q, device=jax.sharding.AbstractDevice("TPU v6 lite", 1, "tpu"))
    assert plan.implementation == "xla"
    assert reason in plan.reason


@pytest.mark.parametrize(
    ("part_dtype", "dtype", "neighbours"),
    [
        ("uint32", "bfloat16", 2),
        ("bfloat16", "bfloat16", 2),
        ("float32", "float32", 2),
        ("int8", "int8", 2),
        ("int8", "int8", 4),
    ],
)
def test_a_chip_arranges_registers_as_the_interpreter_does(part_dtype, dtype, neighbours):
    from gizquant_jax.pallas.gpu.inline_mosaic import Threads, arrange

    threads = Threads(128, GpuTarget(interpret=True))
    rng = np.random.default_rng(0)
    # Bytes in this range make neither a NaN nor a subnormal.
    data = rng.integers(1, 127, (8, 8, 64 * jnp.dtype(part_dtype).itemsize), np.uint8)
    parts = list(data.view(jnp.dtype(part_dtype)))
    matrix = np.asarray(threads.operand(parts, dtype, neighbours))
    parts_per_register = neighbours * matrix.itemsize // parts[0].itemsize
    # PTX's layout of `wgmma`'s left operand. A row is (64s, warp, half, lane // 4), and a column
    # is (tile, lane % 4, neighbour).
    fragments = matrix.reshape(2, 4, 2, 8, -1, 4, neighbours)
    for warp, lane in itertools.product(range(4), range(32)):
        registers = arrange([part[warp::4, lane::32] for part in parts], parts_per_register)
        expected = fragments[:, warp, :, lane // 4, :, lane % 4].swapaxes(1, 2)
        assert registers.tobytes() == expected.tobytes()


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"), [(1, 1, 100), (17, 1100, 128), (2, 17, 8900), (200, 70, 256)]
)
def test_shapes_at_the_edges_of_the_tpu_s_blocks(tokens, outputs, inputs):
    q = random_sample("q4", "tpu", outputs, inputs)
    x = jnp.asarray(gaussian(tokens, inputs), jnp.bfloat16)
    assert distance(gq.linear(x, q, "pallas"), x.astype("f4") @ dense(q).T) < 0.01


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"), [(1, 1, 100), (530, 512, 128), (2, 300, 8900)]
)
def test_shapes_at_the_edges_of_the_tpu_s_backward_pass(tokens, outputs, inputs):
    q = random_sample("int4:block_size=128", "tpu", outputs, inputs)
    y = jnp.asarray(gaussian(tokens, outputs), jnp.bfloat16)
    assert distance(backward(y, q), y.astype("f4") @ dense(q)) < 0.01


@pytest.mark.interpreter
@pytest.mark.parametrize("spec", [P("m"), P(None, "m")], ids=["outputs", "inputs"])
def test_a_fused_model_s_gradient_when_mapped_and_sharded(spec):
    whole, x = random_sample("nf4", "tpu", 64, 256), gaussian(2, 3, 256) / 16
    mesh = jax.make_mesh((2,), ("m",), (AxisType.Explicit,), devices=jax.devices()[:2])
    q = jax.device_put(whole, gq.partition_specs(whole, NamedSharding(mesh, spec)))
    y = gaussian(3, 64)

    def loss(params, x):
        return (y * jnp.dot(x, params["w"].T, out_sharding=P()) ** 2).sum() / 2

    gradient = jax.grad(gq.fuse(loss, implementation="pallas"), argnums=1)
    with jax.set_mesh(mesh):
        found = jax.jit(jax.vmap(gradient, (None, 0)))({"w": q}, x)
    w = dense(whole)
    assert 1e-4 < distance(found, (y * (x @ w.T)) @ w) < 0.01


def w4_with_any_scales(format, backend):
    q = random_sample(format, backend, 20, 256)
    scales = np.random.default_rng(0).integers(256, size=q.groups.shape, dtype=np.uint8)
    return q.replace(groups=jnp.where(scales & 127 == 127, 0, scales).view(q.groups.dtype))


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("format", "backend"),
    [
        ("w4", "tpu"),
        ("w4:group_size=64:rotation_size=16", "tpu"),
        ("w6", "tpu"),
        pytest.param("w4", "gpu", marks=NEEDS_GPU_INTERPRETER),
    ],
)
def test_w4_with_scales_of_any_sign_and_size(format, backend):
    q = w4_with_any_scales(format, backend)
    assert failures(q, ["linear, few tokens", "linear, W4A8", "decode_int8"]) == []


@pytest.mark.interpreter
@pytest.mark.parametrize("format", ["w4", "int8_tensorwise"])
def test_a_tpu_without_an_int8_product_gives_the_same_sums(format):
    q = w4_with_any_scales(format, "tpu") if format == "w4" else random_sample(format, "tpu")
    with dispatch.assuming(Chip.named("TPU7x")):
        assert failures(q, ["linear, few tokens", "linear, W4A8"]) == []


@pytest.mark.slow
def test_selftest_passes_and_can_fail(monkeypatch):
    cases = selftest.cases(["q4"])
    quick_cases = [case for case in cases if case.kernel in ("linear, few tokens", "relayout")]
    monkeypatch.setattr(selftest, "cases", lambda formats: quick_cases)
    assert "all passed" in run("selftest", "-f", "q4").stdout
    monkeypatch.setattr(selftest, "_BFLOAT16_TOLERANCE", 0)
    assert "1 checks failed" in refusal("selftest", "-f", "q4")
