"""The cases of `gizquant selftest`, executed as PTX. Dispatch chooses the kernels for each chip."""

import functools

import pytest

import gizquant_jax as gq
from benchmarks import chips
from gizquant_jax._ops import selftest
from tests import ptx
from tests.helpers import EVERY, FAMILIES, random_weight
from tests.ptx import launching, memory

pytestmark = pytest.mark.compiler

WHOLE_MATRIX_CHIPS = ["h100", "a100"]
"""One for `wgmma`, and one for `mma`."""
OTHER_CHIPS = [chip for chip in chips.GPUS if chip not in WHOLE_MATRIX_CHIPS]


@functools.lru_cache(4)
def weight_of(format, shape):
    """Random bits reach every code, the negative ones too."""
    return gq.relayout(random_weight(format, *shape), "gpu")


def outcome_of(case, chip, edit=None):
    q = weight_of(case.scheme, case.shape)
    check = selftest.check_of(q, case.kernel)
    result = ptx.execute(lambda call: call(), check.call, chip=chip, edit=edit)
    return selftest.compare(q, case.kernel, check, result)


def case_of(format, kernel):
    [case] = (case for case in selftest.cases([format]) if case.kernel == kernel)
    return case


def parameters(cases, chips):
    """One worker takes all of a format, so that its references compile once."""
    return [
        pytest.param(
            case,
            chip,
            id=f"{case.scheme.name}-{case.kernel.replace(', ', '_').replace(' ', '_')}-{chip}",
            marks=pytest.mark.xdist_group(case.scheme.name),
        )
        for case in cases
        for chip in chips
    ]


def one_of_each_family():
    """The main product of each family, and each other kernel once."""
    cases = selftest.cases(FAMILIES)
    first = {case.kernel: case for case in reversed(cases)}
    return [case for case in cases if case.kernel == "linear, long" or case is first[case.kernel]]


@pytest.mark.parametrize(("case", "chip"), parameters(selftest.cases(EVERY), WHOLE_MATRIX_CHIPS))
def test_every_format(case, chip):
    outcome = outcome_of(case, chip)
    assert outcome.passed, str(outcome)


@pytest.mark.parametrize(("case", "chip"), parameters(one_of_each_family(), OTHER_CHIPS))
def test_the_other_chips(case, chip):
    outcome = outcome_of(case, chip)
    assert outcome.passed, str(outcome)


@pytest.mark.parametrize("chip", WHOLE_MATRIX_CHIPS)
@pytest.mark.parametrize("kernel", ["linear, long", "transposed, long"])
def test_the_long_shapes_are_split_and_fill_a_stage_again(kernel, chip, monkeypatch):
    refills, grids = [], []
    start_copy, run = memory.SharedMemory.start_copy, launching.run

    def watch_copy(shared, pieces, warps):
        refills.append(pieces.get(shared.written_at).all())
        start_copy(shared, pieces, warps)

    def watch_launch(kernel, launch, *rest):
        grids.append(launch.grid)
        run(kernel, launch, *rest)

    monkeypatch.setattr(memory.SharedMemory, "start_copy", watch_copy)
    monkeypatch.setattr(launching, "run", watch_launch)
    assert outcome_of(case_of("int4", kernel), chip).passed
    assert any(refills)
    assert max(max(grids)) > 2
