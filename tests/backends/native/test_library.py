"""The installed library, on each instruction set that this CPU has."""

import jax
import numpy as np
import pytest

from benchmarks.common import one_thread
from gizquant_jax._backends.native import library
from tests.support.helpers import NEEDS_NATIVE, assert_same
from tests.support.native import attention_cases, cases
from tests.support.native.calling import failures, misfits, on_each_instruction_set

pytestmark = NEEDS_NATIVE


@pytest.mark.slow
@pytest.mark.parametrize("format", cases.FORMATS)
def test_products(format):
    assert failures(cases.of_format(format)) == []


@pytest.mark.slow
def test_sizes():
    assert failures(cases.of_sizes() + cases.of_encoded_multipliers()) == []


@pytest.mark.slow
def test_a_nan_spreads_as_in_the_reference():
    assert failures(cases.of_nans()) == []


@pytest.mark.slow
def test_a_cache_s_handlers_refuse_arguments_that_do_not_fit():
    append, attend = attention_cases.filled("q8")[0], attention_cases.attentions("q8")[1].call
    assert failures(attention_cases.attentions("q8")) == []
    misfitting = [
        *(
            attend._replace(options=attend.options | {name: 0})
            for name in ("window", "key_size", "capacity")
        ),
        attend._replace(operands=attend.operands | {"counts": np.int32([[[-1, 0]]])}),
        append._replace(operands=append.operands | {"values": append.operands["keys"]}),
        *list(misfits(attend))[::3],
    ]
    for misfit in misfitting:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="gizquant: "):
            jax.block_until_ready(misfit.run())


@pytest.mark.slow
def test_a_product_does_not_depend_on_the_number_of_threads():
    calls = [case.call for case in cases.of_sizes()]
    shared = jax.device_get(on_each_instruction_set(calls))
    with one_thread():
        alone = jax.device_get(on_each_instruction_set(calls))
    assert_same(shared, alone)


def test_every_narrow_float_is_exact():
    assert failures(cases.of_every_byte()) == []


def test_the_encoder_writes_the_same_bytes():
    for results in on_each_instruction_set(list(cases.encodings())):
        for found in results.values():
            assert_same(found, results[library.load().instruction_sets[0]])


def test_the_handler_refuses_arguments_that_do_not_fit():
    call = cases.of_format("k4")[0].call
    bad_operands = [
        {"codes": None},
        {"sub_layout": call.operands["sub_layout"] + 1000},
        *({"bounds": np.int32([[bounds]])} for bounds in ([0, 2], [-1, 1], [1, 0], [0, 1, 1])),
    ]
    bad_options = [
        *({name: "other"} for name in ("rotation", "rounding", "level_kind", "bits")),
        *({name: 99} for name in ("bits", "e8m0_scales", "packed_zero_points")),
        *({"level_kind": kind} for kind in ("bfloat16", "float8_e5m2")),
    ]
    others = [
        call._replace(options={}),
        *(call._replace(operands=call.operands | change) for change in bad_operands),
        *(call._replace(options=call.options | change) for change in bad_options),
    ]
    for misfit in [*misfits(call), *others]:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="gizquant: "):
            jax.block_until_ready(misfit.run())
    with pytest.raises(jax.errors.JaxRuntimeError, match="does not run the instruction set mmx"):
        jax.block_until_ready(call.run("mmx"))
