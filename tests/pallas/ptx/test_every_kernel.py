"""Every GPU kernel's PTX against XLA's reference."""

import jax
import jax.numpy as jnp
import pytest

import gizquant_jax as gq
from benchmarks import chips
from gizquant_jax._backends import dispatch
from gizquant_jax._ops import selftest
from gizquant_jax.pallas.gpu import launch
from tests.support import ptx
from tests.support.helpers import EVERY, FAMILIES, distance, gaussian
from tests.support.ptx import host, launching, memory
from tests.support.ptx.cases import CHIP_OF_EACH_FAMILY, case_of, outcome_of, weight_of

pytestmark = pytest.mark.compiler
OTHER_ROUTES = {
    *(f"linear, {tokens}" for tokens in ("few tokens", "float16", "20 tokens", "many tokens")),
    *("linear, W4A8, many", "transposed, some tokens", "transposed, many tokens"),
    *("ragged, few tokens", "ragged, W4A8", "ragged, transposed"),
}
"""These differ between Hopper and the rest, but not among the rest."""
MAIN_KERNELS = {
    ("q4", "linear, long"),
    ("q4", "transposed, some tokens"),
    ("q4", "decode"),
    ("w4", "linear, W4A8"),
    ("w6", "linear, long"),  # Unlike w4 it has no INT8 table, and once failed on an older jax.
}
"""What runs on every GPU, and on the oldest jax."""


def parameters(cases, gpus, is_usual):
    """One worker takes all of a format, so that its references compile once."""
    return [
        pytest.param(
            case,
            chip,
            id=f"{case.scheme.name}-{case.kernel.replace(', ', '_').replace(' ', '_')}-{chip}",
            marks=[
                pytest.mark.xdist_group(case.scheme.name),
                *([] if is_usual(case, chip) else [pytest.mark.full]),
            ],
        )
        for case in cases
        for chip in gpus
    ]


def every_case():
    """The selftest's cases, and for each format a short product in case it has only a long one."""
    cases = selftest.cases(EVERY)
    long = [case for case in cases if case.kernel == "linear, long"]
    short = [case_of(case.scheme, "linear, few tokens") for case in long]
    return list(dict.fromkeys([*cases, *short]))


def is_usual_for_its_format(case, chip):
    """Each format's product, each family's `decode`, and each other kernel in one format."""
    if case.kernel == "decode":
        return case.scheme.name in FAMILIES and chip == "a100"
    if case.kernel == "linear, few tokens":
        return True
    [first, *_] = (each for each in selftest.cases(["q4", "w4"]) if each.kernel == case.kernel)
    is_shared = case.kernel in ("rotate", "int8_rows", "relayout", "decode_int8")
    return case == first and (chip == "h100" or not is_shared)


def one_of_each_family():
    """The main product of each family, and each other kernel once."""
    formats = ["q4", "w4", *FAMILIES, "w6"]
    cases = [case for case in selftest.cases(formats) if case.kernel not in OTHER_ROUTES]
    first = {case.kernel: case for case in reversed(cases)}
    return [case for case in cases if case.kernel == "linear, long" or case is first[case.kernel]]


def is_usual_on_each_gpu(case, chip):
    is_main = (case.scheme.name, case.kernel) in MAIN_KERNELS
    return is_main and (chip in CHIP_OF_EACH_FAMILY or case.scheme.name == "q4")


@pytest.mark.parametrize(
    ("case", "chip"), parameters(every_case(), CHIP_OF_EACH_FAMILY, is_usual_for_its_format)
)
def test_every_format(case, chip):
    outcome = outcome_of(case, chip, vary_garbage=False)
    assert outcome.passed, str(outcome)


@pytest.mark.parametrize(
    ("case", "chip"), parameters(one_of_each_family(), chips.GPUS, is_usual_on_each_gpu)
)
def test_each_family(case, chip):
    outcome = outcome_of(case, chip)
    assert outcome.passed, str(outcome)


@pytest.mark.parametrize("chip", CHIP_OF_EACH_FAMILY)
@pytest.mark.parametrize("kernel", ["linear, long", "transposed, long"])
@pytest.mark.sample(2)
def test_the_long_shapes_are_split_and_fill_a_stage_again(kernel, chip, monkeypatch):
    refills, grids = [], []
    start_copy, run = memory.SharedMemory.start_copy, launching.run

    def watch_copy(shared, pieces, warps):
        refills.append(pieces.get(shared.written_at).all())
        start_copy(shared, pieces, warps)

    def watch_launch(kernel, settings, *rest):
        grids.append(settings.grid)
        run(kernel, settings, *rest)

    monkeypatch.setattr(memory.SharedMemory, "start_copy", watch_copy)
    monkeypatch.setattr(launching, "run", watch_launch)
    assert outcome_of(case_of("int4", kernel), chip).passed
    assert any(refills)
    assert max(max(grids)) > 2


def test_a_kernel_finds_its_axes_in_a_reordered_grid(monkeypatch):
    monkeypatch.setattr(launch, "_MAX_OUTER_PROGRAMS", 2)
    q, grids = weight_of("int4", (200, 500)), []

    def note_grid(dump):
        grids.append(host.launch_of(dump).grid)
        return dump

    decoded = ptx.execute(gq.decode, q, chip="a100", edit=note_grid)
    assert [tuple(grid) for grid in grids] == [(4, 2, 1)]
    assert distance(decoded, gq.decode(q, implementation="xla")) < 1e-6


def test_hopper_can_run_the_mma_kernel():
    def without_wgmma(dump):
        assert "mma.sync" in dump and "wgmma.mma_async" not in dump
        return dump

    with dispatch.forcing_mma():
        assert outcome_of(case_of("q4", "linear, long"), "h100", edit=without_wgmma).passed


@pytest.mark.parametrize("chip", CHIP_OF_EACH_FAMILY)
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"), [(1, 1, 100), (17, 1100, 128), (65, 17, 1)]
)
@pytest.mark.sample(3)
def test_shapes_at_the_edges_of_blocks(tokens, outputs, inputs, chip):
    q = weight_of("q4", (outputs, inputs))
    x = gaussian(tokens, inputs).astype(jnp.bfloat16)
    assert distance(ptx.execute(gq.linear, x, q, chip=chip), gq.linear(x, q, "xla")) < 0.01


@pytest.mark.parametrize("chip", CHIP_OF_EACH_FAMILY)
def test_the_gradient_through_a_stack(chip):
    def loss(x, q):
        return (gq.linear(x, q) ** 2).sum()

    q, x = gq.relayout(gq.encode(gaussian(3, 40, 256), "q4"), "gpu"), gaussian(5, 256)
    assert distance(ptx.execute(jax.grad(loss), x, q, chip=chip), jax.grad(loss)(x, q)) < 0.01


@pytest.mark.parametrize("chip", CHIP_OF_EACH_FAMILY)
@pytest.mark.parametrize(
    "format",
    [
        "exl3:width=3:codebook=mcg",
        "exl3:width=8:codebook=3inst",
        "w4:group_size=64:rotation_size=16",
    ],
)
@pytest.mark.sample(3)
def test_options_that_take_other_code(format, chip):
    outcome = outcome_of(case_of(format, "linear, few tokens"), chip)
    assert outcome.passed, str(outcome)
