"""Whether executing can fail: faults planted in the PTX of kernels that are right."""

import re

import pytest

from tests.support import ptx
from tests.support.ptx.cases import case_of, outcome_of

pytestmark = [pytest.mark.compiler, pytest.mark.xdist_group("q4")]


def planted(format, kernel, chip, pattern, replacement):
    changes = []

    def edit(dump):
        dump, count = re.subn(pattern, replacement, dump)
        changes.append(count)
        return dump

    outcome = outcome_of(case_of(format, kernel), chip, edit=edit)
    assert any(changes), f"the kernels have no {pattern}"
    return outcome


@pytest.mark.parametrize(
    ("chip", "pattern", "replacement", "message"),
    [
        ("h100", r"wgmma\.wait_group[^;]*;", "", "in flight|asynchronously"),
        ("h100", r"wgmma\.fence[^;]*;", "", "no wgmma.fence"),
        ("h100", r"bar\.sync[^;]*;", "", "races"),
        ("h100", r"fence\.proxy[^;]*;", "", "no proxy fence"),
        ("h100", r"mbarrier\.try_wait\S* (\w+)[^;]*;", r"mov.pred \1, 1;", "still landing"),
        ("h100", r"@\S+ cp\.async\.bulk\.tensor[^;]*;", "", "deadlock"),
        ("a100", r"cp\.async\.wait_group[^;]*;", "", "still landing"),
        ("a100", r"bar\.sync[^;]*;", "", "races"),
        ("a100", r"(cp\.async\.cg[^;]*16), %r\d+;", r"\1;", "outside"),
        ("a100", r"cp\.async\.cg[^;]*;", "mov.u32 _, 0;", "uninitialised"),
    ],
)
def test_hazards(chip, pattern, replacement, message):
    with pytest.raises(ptx.Fault, match=message):
        planted("q4", "linear, long", chip, pattern, replacement)


@pytest.mark.parametrize("chip", ["h100", "a100"])
@pytest.mark.parametrize(
    ("format", "kernel", "pattern", "replacement"),
    [
        # Mosaic once did this to every signed format, after a bitcast from uint32.
        ("int4", "decode", r"cvt\.rn\.f32\.s(\d+)", r"cvt.rn.f32.u\1"),
        ("q4", "linear, few tokens", r"(prmt\.b32\s+\S+) (%r\d+,) (%r\d+,)", r"\1 \3 \2"),
    ],
    ids=["signed as unsigned", "prmt's halves swapped"],
)
def test_wrong_numbers(format, kernel, pattern, replacement, chip):
    assert not planted(format, kernel, chip, pattern, replacement).passed
