"""The cases of `gizquant selftest`, executed as PTX. Dispatch chooses each chip's kernels."""

import functools

import gizquant_jax as gq
from gizquant_jax._ops import selftest
from tests.support import ptx
from tests.support.helpers import random_weight

CHIP_OF_EACH_FAMILY = ["h100", "a100"]
"""For `wgmma`, and for `mma`."""


@functools.lru_cache(4)
def weight_of(scheme, shape):
    """Random bits reach every code, the negative ones too."""
    return gq.relayout(random_weight(scheme, *shape), "gpu", "xla")


def outcome_of(case, chip, **options):
    q = weight_of(case.scheme, case.shape)
    check = selftest.check_of(q, case.kernel)
    result = ptx.execute(lambda call: call(), check.call, chip=chip, **options)
    return selftest.compare(q, case.kernel, check, result)


def case_of(format, kernel):
    [case] = (case for case in selftest.cases([format]) if case.kernel == kernel)
    return case
