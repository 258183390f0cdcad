"""Activations near both ends of float32's range, against the product in float64."""

import functools

import numpy as np
import pytest

import gizquant_jax as gq
from tests.support.helpers import EVERY, NEEDS_NATIVE, dense, distance, gaussian, weight

SIZES = np.float32([1e-34, 1e-30, 1, 1e35, 1e36])
TOLERANCES = {None: 2e-4, "int8": 0.02}
"""A few activations of the least size are subnormal, and count as zero."""


def check(format, implementation, one_by_one):
    q = weight(format)
    x, w = gaussian(len(SIZES), q.shape[1], seed=1) * SIZES[:, None], dense(q)
    x[SIZES > 1] /= max(np.abs(w).max() / 8, 1)  # Random codes may stand for large weights.
    for activations, tolerance in TOLERANCES.items():
        linear = functools.partial(
            gq.linear, q=q, implementation=implementation, activations=activations
        )
        found = map(linear, x) if one_by_one else np.asarray(linear(x))
        assert all(error < tolerance for error in map(distance, found, np.float64(x) @ w.T))


@NEEDS_NATIVE
@pytest.mark.parametrize("one_by_one", [False, True])
@pytest.mark.parametrize("format", ["fp8", "w4"])
def test_native_products(format, one_by_one):
    check(format, "native", one_by_one)


def test_int8_rows_of_tiny_activations_use_the_whole_range():
    codes, scales = gq.int8_rows(gaussian(len(SIZES), 256) * SIZES[:, None])
    assert (np.abs(codes).max(axis=-1) == 127).all() and np.isfinite(scales).all()


@pytest.mark.parametrize(("format", "one_by_one"), [("t4", False), ("f8", True)])
@pytest.mark.slow
def test_xla_s_products_that_scale_their_sums(format, one_by_one):
    check(format, "xla", one_by_one)


@pytest.mark.slow
@pytest.mark.parametrize("format", EVERY)
@pytest.mark.sample(7)
def test_every_format_by_default(format):
    check(format, None, one_by_one=False)
