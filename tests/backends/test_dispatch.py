"""Which path each device gets. No device here is real."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

import gizquant_jax as gq
from gizquant_jax._backends import dispatch
from gizquant_jax._backends.chips import Chip, Gpu
from gizquant_jax._backends.dispatch import Request
from gizquant_jax._core import jax_compat
from gizquant_jax._ops.definitions import MatmulOp
from gizquant_jax.pallas.gpu_target import GpuTarget
from tests.support.helpers import gaussian, weight


@pytest.fixture(autouse=True)
def _jax_that_has_gpu_kernels(monkeypatch):
    monkeypatch.setattr(jax_compat, "VERSION", dispatch.NEWEST_CHECKED_JAX)


def real_gpu(kind, capability, cores=64):
    return SimpleNamespace(
        platform="gpu", device_kind=kind, compute_capability=capability, core_count=cores
    )


def plan_for(chip, choice=None):
    return dispatch.select(chip, Request(chip.layout, choice)).plan()


@pytest.mark.parametrize(
    ("kind", "capability", "family"),
    [
        ("Tesla T4", "7.5", None),
        ("GRID A100D-80C", "8.0", "mma"),
        ("Orin", "8.7", "mma"),
        ("NVIDIA L4", "8.9", "mma"),
        ("NVIDIA H100L-1-12C", "9.0", "wgmma"),
        ("NVIDIA Graphics Device", "9.0", "wgmma"),
        ("NVIDIA B300", "10.3", "mma"),
        ("NVIDIA GeForce RTX 5090", "12.0", "mma"),
        ("NVIDIA GB10", "12.1", None),
        ("an H100 only by name", "7.0", None),
    ],
)
def test_a_real_gpu_is_judged_by_its_compute_capability(kind, capability, family):
    plan = gq.plan(weight("q4"), device=real_gpu(kind, capability))
    assert (plan.implementation, plan.family) == ("pallas" if family else "xla", family)
    assert kind in plan.reason
    assert capability in plan.reason


@pytest.mark.parametrize(
    "device",
    [real_gpu("Instinct", "gfx942"), AbstractDevice("AMD Instinct MI300X", 304, "gpu")],
    ids=["real", "abstract"],
)
def test_rocm_is_not_cuda(device):
    plan = gq.plan(weight("q4"), device=device)
    assert plan == gq.Plan("xla", "gpu", False, "there are no kernels for rocm")


@pytest.mark.parametrize(
    ("kind", "capability"),
    [
        ("Tesla V100-SXM2-16GB", (7, 0)),
        ("NVIDIA A100-SXM4-80GB", (8, 0)),
        ("NVIDIA A10G", (8, 6)),
        ("NVIDIA A10-24Q", (8, 6)),
        ("NVIDIA RTX A4000", (8, 6)),
        ("NVIDIA GeForce RTX 3090 Ti", (8, 6)),
        ("NVIDIA L40S", (8, 9)),
        ("NVIDIA RTX 5000 Ada Generation", (8, 9)),
        ("NVIDIA H100L-1-12C", (9, 0)),
        ("NVIDIA GH200 480GB", (9, 0)),
        ("NVIDIA GB200", (10, 0)),
        ("NVIDIA RTX PRO 6000 Blackwell", (12, 0)),
    ],
)
def test_an_abstract_gpu_is_judged_by_its_name(kind, capability):
    assert Chip.of(AbstractDevice(kind, 16, "gpu")).gpu == Gpu(capability, 16)


@pytest.mark.parametrize("kind", ["NVIDIA T400", "NVIDIA Z9000"])
def test_an_unknown_name_gets_xla(kind):
    plan = plan_for(Chip.named(kind))
    assert plan.implementation == "xla"
    assert f"{kind} is unknown" in plan.reason


def test_lowering_prefers_the_device_at_hand_to_its_name(monkeypatch):
    kind = "NVIDIA H100 80GB HBM3"
    monkeypatch.setattr(jax, "local_devices", lambda backend: [real_gpu(kind, "9.0", cores=16)])

    def target(mesh_device):
        chip = Chip.lowering_for("cuda", mesh_device, exported=False)
        return dispatch.select(chip, Request("gpu")).target()

    assert target(None) == target(AbstractDevice(kind, None, "gpu")) == GpuTarget((9, 0), 16)
    assert target(AbstractDevice("NVIDIA L4", None, "gpu")) == GpuTarget((8, 9), 58)
    assert Chip.lowering_for("tpu", AbstractDevice(kind, 16, "gpu"), True) == Chip(
        "tpu", exported=True
    )


def test_an_export_gets_only_kernels_that_are_built_for_its_gpu(monkeypatch):
    def exported(kind, choice=None):
        device = kind and AbstractDevice(kind, None, "gpu")
        return plan_for(Chip.lowering_for("cuda", device, exported=True), choice).family

    assert exported(None) is None
    assert exported(None, "pallas") == "wgmma"
    assert exported("NVIDIA H200") == "wgmma"
    assert exported("NVIDIA L4") is None  # Mosaic would lower it as if for Hopper.
    monkeypatch.setattr(jax, "local_devices", lambda backend: [real_gpu("NVIDIA L4", "8.9")])
    assert exported(None) == exported("NVIDIA L4") == "mma"


def test_a_program_for_any_gpu_holds_no_kernel():
    q, x = gq.relayout(weight("q4"), "gpu"), gaussian(5, 256)
    program = jax.export.export(jax.jit(gq.linear), platforms=["cuda"])(x, q)
    assert "mosaic_gpu" not in program.mlir_module()


@pytest.mark.parametrize(
    ("chip", "path"),
    [
        (Chip.named("TPU v4"), "xla"),
        (Chip.named("TPU v5 lite"), "pallas"),
        (Chip.named("TPU7x"), "pallas"),
        (Chip("metal", "Apple M2"), "xla"),
    ],
    ids=lambda value: getattr(value, "kind", value),
)
def test_the_choice_for_other_chips(chip, path):
    assert plan_for(chip).implementation == path


@pytest.mark.parametrize(
    ("version", "path"), [((0, 10, 2), "xla"), ((0, 11, 1), "xla"), ((0, 11, 2), "pallas")]
)
def test_a_gpu_gets_kernels_from_a_jax_that_has_them(version, path, monkeypatch):
    monkeypatch.setattr(jax_compat, "VERSION", version)
    plan = plan_for(Chip.named("NVIDIA H100 80GB HBM3"))
    assert plan.implementation == path
    assert ("need jax 0.11.2" in plan.reason) == (path == "xla")


@pytest.mark.parametrize("kind", ["NVIDIA H200", "NVIDIA L4", "TPU v6 lite"])
def test_a_jax_newer_than_was_checked_gets_kernels_only_if_asked(kind, monkeypatch):
    major, minor, patch = dispatch.NEWEST_CHECKED_JAX
    monkeypatch.setattr(jax_compat, "VERSION", (major, minor, patch + 1))
    plan = plan_for(Chip.named(kind))
    assert plan.implementation == "xla"
    assert f"jax {major}.{minor}.{patch + 1} is newer" in plan.reason
    assert plan_for(Chip.named(kind), "pallas").implementation == "pallas"


def test_asking_for_a_kernel_that_cannot_run_says_why():
    with pytest.raises(gq.GizquantError, match=r"Tesla T4 has 7\.5"):
        gq.plan(weight("q4"), "pallas", device=real_gpu("Tesla T4", "7.5"))
    with pytest.raises(gq.GizquantError, match="bfloat16"):
        gq.linear(gaussian(2, 256), weight("q4"), "pallas", precision="highest")


@pytest.mark.parametrize("choice", [None, "pallas"])
def test_a_transposed_product_leaves_higher_precision_to_xla(choice):
    def plan(**options):
        operation = MatmulOp(
            scheme=weight("q4").scheme, layout="gpu", implementation=choice, **options
        )
        return operation.backend(Chip.named("NVIDIA L4")).plan()

    assert plan(transposed=True).family == "mma"
    precise = plan(transposed=True, precise=True)
    assert precise.implementation == "xla"
    assert "more precision" in precise.reason


def test_hopper_can_be_made_to_run_mma():
    chip = Chip.named("NVIDIA H200")
    with dispatch.forcing_mma():
        plan, target = plan_for(chip), dispatch.Gpu(chip).target()
    assert (plan.family, plan_for(chip).family) == ("mma", "wgmma")
    assert target == GpuTarget(force_mma=True)


def test_a_chip_is_named_by_a_mesh_or_assumed_and_no_cache_confuses_them():
    program = jax.jit(gq.linear)
    x, q = np.zeros((5, 128), np.float32), weight("int4", 16, 128)

    def has_kernel():
        return "tpu_custom_call" in program.trace(x, q).lower(lowering_platforms=("tpu",)).as_text()

    assert has_kernel()
    with dispatch.assuming(Chip.named("TPU v4")):
        assert not has_kernel()
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice("TPU v4", 2, "tpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        assert not has_kernel()
    assert has_kernel()
