"""The kernels in their interpreters, which detect races and poison uninitialized memory."""

import dataclasses
import functools
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import gizquant_jax as gq
from gizquant_jax._backends import dispatch
from gizquant_jax._backends.dispatch import Chip, Request
from gizquant_jax._core import jax_compat
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.base import Format, ScaleSpec
from gizquant_jax._formats.floats import F8Weight
from gizquant_jax._formats.scalar import ScalarFormat
from gizquant_jax._ops import selftest
from gizquant_jax.pallas import common
from gizquant_jax.pallas.gpu_target import GpuTarget
from tests.helpers import EVERY, dense, distance, gaussian, refusal, run, weight

NEEDS_GPU_INTERPRETER = pytest.mark.skipif(
    jax_compat.VERSION < (0, 12), reason="the GPU interpreter needs jax 0.12"
)
BACKENDS = ["tpu", pytest.param("gpu", marks=NEEDS_GPU_INTERPRETER)]


def representatives():
    """A few formats that between them have every class and every shortcut. 4 bits go first."""
    chosen = []
    covered = set()
    schemes = sorted(gq.formats.FORMATS.values(), key=lambda scheme: scheme.bits != 4)
    # Formats that bring both a new class and a new shortcut keep the list short.
    for news in (2, 1):
        for scheme in schemes:
            traits = {type(scheme), scheme.shortcut}
            if len(traits - covered) >= news:
                chosen.append(scheme.name)
                covered |= traits
    return chosen


REPRESENTATIVES = representatives()


def failures(q, kernels=None):
    checks = selftest.checks_for(q)
    outcomes = [selftest.compare(q, kernel, checks[kernel]) for kernel in kernels or checks]
    return [str(outcome) for outcome in outcomes if not outcome.passed]


@pytest.mark.interpreter
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("format", EVERY)
def test_kernels_equal_the_reference(format, backend):
    """Each format has its own dequantizing. The rest is shared, so representatives check that."""
    if format in REPRESENTATIVES:
        q = selftest.sample_weight(format, backend)
        assert failures(q) == []
    else:
        q = selftest.sample_weight(format, backend, outputs=20, inputs=200)
        assert failures(q, ["linear, few tokens", "decode"]) == []
    plan = gq.plan(q, "pallas")
    assert (plan.backend, plan.interpreted) == (backend, True)


@dataclasses.dataclass(frozen=True)
class Cubic(ScalarFormat):
    """It has no shortcut, but looks like plain integers with a scale for each block."""

    name = "cubic"
    bits = 4
    scaled = True
    weight_type = F8Weight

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
    scaled = False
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
def test_a_format_without_a_shortcut_takes_the_exact_path(scheme, backend):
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


def test_the_kernels_take_every_format_but_refuse_codes_of_whole_blocks():
    class Lattice(Format):
        name = "lattice"
        bits = 2
        vector_size = 8
        weight_type = quantize_block = decode_block = None

    assert "lattice is no ScalarFormat" in common.unsupported(Lattice())
    assert [name for name in EVERY if common.unsupported(gq.formats.FORMATS[name])] == []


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
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"), [(1, 1, 100), (17, 1100, 128), (2, 17, 4500), (200, 70, 256)]
)
def test_shapes_at_the_edges_of_blocks(backend, tokens, outputs, inputs):
    q = selftest.sample_weight("q4", backend, outputs, inputs)
    x = jnp.asarray(gaussian(tokens, inputs), jnp.bfloat16)
    assert distance(gq.linear(x, q, "pallas"), x.astype("f4") @ dense(q).T) < 0.01


@pytest.mark.interpreter
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("format", ["w4", "w4:group_size=64:rotation_size=16"])
def test_w4_with_scales_of_any_sign_and_size(format, backend):
    q = selftest.sample_weight(format, backend, 20, 512)
    scales = np.random.default_rng(0).integers(256, size=q.groups.shape, dtype=np.uint8)
    q = q.replace(groups=jnp.where(scales & 127 == 127, 0, scales).view(q.groups.dtype))
    assert failures(q, ["linear, few tokens", "linear, W4A8", "decode_int8"]) == []


@pytest.mark.slow
def test_selftest_passes_and_can_fail(monkeypatch):
    assert "all passed" in run("selftest", "-f", "q4").stdout

    def exact_product(q):
        return {"linear": selftest.Check(functools.partial(gq.linear, gaussian(3, 300), q))}

    monkeypatch.setattr(selftest, "checks_for", exact_product)
    assert "1 checks failed" in refusal("selftest", "-f", "q4")


@pytest.mark.parametrize(
    ("platform", "kind", "path"),
    [
        ("tpu", "TPU v5 lite", "pallas"),
        ("tpu", "TPU v4", "xla"),
        ("cuda", "NVIDIA A100", "xla"),
        ("metal", "Apple M2", "xla"),
    ],
)
def test_the_automatic_choice(platform, kind, path):
    assert dispatch.plan(Chip(platform, kind), Request("cpu")).implementation == path


@pytest.mark.parametrize(
    ("version", "path"),
    [((0, 10, 2), "xla"), ((0, 11, 1), "xla"), ((0, 11, 2), "pallas"), ((0, 12, 1), "pallas")],
)
def test_hopper_gets_kernels_from_a_jax_that_has_them(version, path, monkeypatch):
    monkeypatch.setattr(jax_compat, "VERSION", version)
    plan = dispatch.plan(Chip("cuda", "NVIDIA H100 80GB HBM3"), Request("gpu"))
    assert plan.implementation == path
    assert ("need jax 0.11.2" in plan.reason) == (path == "xla")


def test_asking_for_a_kernel_that_cannot_run_says_why():
    with pytest.raises(gq.GizquantError, match="need a Hopper GPU"):
        dispatch.plan(Chip("cuda", "NVIDIA A100"), Request("gpu", "pallas"))
    with pytest.raises(gq.GizquantError, match="bfloat16"):
        gq.linear(gaussian(2, 256), weight("q4"), "pallas", precision="highest")
