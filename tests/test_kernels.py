"""The kernels in their interpreters, which detect races and poison uninitialized memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gizquant_jax as gq
from gizquant_jax._backends import dispatch
from gizquant_jax._backends.dispatch import Chip, Request
from gizquant_jax._ops import selftest
from tests.helpers import dense, distance, gaussian, refusal, run, weight

NEEDS_GPU_INTERPRETER = pytest.mark.skipif(
    jax.version.__version_info__ < (0, 12), reason="the GPU interpreter needs jax 0.12"
)
BACKENDS = ["tpu", pytest.param("gpu", marks=NEEDS_GPU_INTERPRETER)]


@pytest.mark.interpreter
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "format", [*selftest.FORMATS, "q8_0", "iq4_xs", "int8_tensorwise", "uint2"]
)
def test_every_kernel_equals_the_reference(format, backend):
    q = selftest.sample_weight(format, backend)
    assert (gq.plan(q, "pallas").backend, gq.plan(q, "pallas").interpreted) == (backend, True)
    outcomes = [selftest.compare(q, *pair) for pair in selftest.checks_for(q).items()]
    assert [str(outcome) for outcome in outcomes if not outcome.passed] == []


@pytest.mark.interpreter
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"), [(1, 1, 100), (17, 1100, 128), (2, 17, 4500), (200, 70, 256)]
)
def test_shapes_at_the_edges_of_blocks(backend, tokens, outputs, inputs):
    q, x = (
        selftest.sample_weight("q4", backend, outputs, inputs),
        jnp.asarray(gaussian(tokens, inputs), jnp.bfloat16),
    )
    assert distance(gq.linear(x, q, "pallas"), x.astype("f4") @ dense(q).T) < 0.01


@pytest.mark.interpreter
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("format", ["w4", "w4:group_size=64:rotation_size=16"])
def test_w4_with_scales_of_any_sign_and_size(format, backend):
    q = selftest.sample_weight(format, backend, 20, 512)
    scales = np.random.default_rng(0).integers(256, size=q.groups.shape, dtype=np.uint8)
    q = q.replace(groups=jnp.where(scales & 127 == 127, 0, scales).view(q.groups.dtype))
    checks = selftest.checks_for(q)
    for kernel in ("linear, few tokens", "linear, W4A8", "decode_int8"):
        assert selftest.compare(q, kernel, checks[kernel]).passed, kernel


@pytest.mark.slow
def test_selftest_passes_and_can_fail(monkeypatch):
    assert "all passed" in run("selftest", "-f", "q4").stdout
    monkeypatch.setattr(
        selftest,
        "checks_for",
        lambda q: {
            "linear": selftest.Check(lambda **options: gq.linear(gaussian(3, 300), q, **options))
        },
    )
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


def test_hopper_gets_kernels_from_a_jax_that_has_them():
    plan = dispatch.plan(Chip("cuda", "NVIDIA H100 80GB HBM3"), Request("gpu"))
    assert (plan.implementation == "pallas") == (jax.version.__version_info__ >= (0, 11, 2))


def test_asking_for_a_kernel_that_cannot_run_says_why():
    with pytest.raises(gq.GizquantError, match="need a Hopper GPU"):
        dispatch.plan(Chip("cuda", "NVIDIA A100"), Request("gpu", "pallas"))
    with pytest.raises(gq.GizquantError, match="bfloat16"):
        gq.linear(gaussian(2, 256), weight("q4"), "pallas", precision="highest")
