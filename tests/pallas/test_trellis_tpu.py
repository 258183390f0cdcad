"""The TPU's product with a trellis, in Pallas's interpreter and as far as lowering goes."""

import functools

import jax
import pytest

from gizquant_jax.pallas.tpu.trellis import linear_levels
from gizquant_jax.pallas.tpu_target import TpuTarget
from tests.support import trellis_oracle
from tests.support.helpers import distance, gaussian, random_weight

FORMATS = ["t2", "t3", "t4", "t5", "t6", "exl3:width=1", "exl3:width=8:codebook=3inst"]


def assert_multiplies(q, tokens):
    x = gaussian(tokens, q.padded[1])
    found = jax.jit(functools.partial(linear_levels, target=TpuTarget(True, False)))(x, q)
    assert distance(found, x @ trellis_oracle.levels_of(q).astype(float).T) < 3e-3


@pytest.mark.interpreter
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.sample(3)
def test_each_width_and_hash(format):
    assert_multiplies(random_weight(format, 100, 150), tokens=3)


@pytest.mark.interpreter
@pytest.mark.parametrize(("outputs", "inputs", "tokens"), [(320, 2112, 1), (64, 64, 530)])
def test_several_steps_with_ragged_ends(outputs, inputs, tokens):
    assert_multiplies(random_weight("t3", outputs, inputs), tokens)


@pytest.mark.compiler
@pytest.mark.parametrize("format", FORMATS)
def test_it_lowers_to_mosaic(format):
    q = random_weight(format, 576, 4096)
    product = jax.jit(functools.partial(linear_levels, target=TpuTarget(False, False)))
    exported = jax.export.export(product, platforms=["tpu"])(gaussian(16, 4096), q)
    assert "tpu_custom_call" in exported.mlir_module()
