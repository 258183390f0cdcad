"""The trellis kernels of each instruction set that this CPU runs."""

import jax
import numpy as np
import pytest

from tests.support.helpers import NEEDS_NATIVE
from tests.support.native import trellis_cases
from tests.support.native.calling import failures, misfits, on_each_instruction_set

pytestmark = NEEDS_NATIVE


@pytest.mark.parametrize("format", trellis_cases.FORMATS)
def test_products(format):
    assert failures(trellis_cases.products(format)) == []


@pytest.mark.slow
def test_sizes():
    assert failures(trellis_cases.products_of_sizes()) == []


@pytest.mark.parametrize(
    "bits", [4, *(pytest.param(bits, marks=pytest.mark.slow) for bits in (2, 3, 5, 6))]
)
def test_the_search_finds_xla_s_codes(bits):
    call, wanted = trellis_cases.search(bits)
    for name, [codes] in on_each_instruction_set([call])[0].items():
        assert np.array_equal(codes, wanted), name


@pytest.mark.slow
def test_the_handlers_refuse_arrays_that_do_not_fit():
    for call in (trellis_cases.search(4)[0], trellis_cases.products("t4")[0].call):
        others = [
            call._replace(operands={}),
            call._replace(options=call.options | {"bits": 99}),
        ]
        for misfit in [*misfits(call), *others]:
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="gizquant: "):
                jax.block_until_ready(misfit.run())
