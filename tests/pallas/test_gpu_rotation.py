"""What is peculiar to the GPU kernels that rotate, decode and multiply by the transpose.

Their PTX is executed. The cases of `selftest` cover the formats.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gizquant_jax as gq
from benchmarks import chips
from gizquant_jax import rotation
from gizquant_jax._backends import dispatch
from gizquant_jax._backends.chips import Chip, Gpu
from gizquant_jax._ops import selftest
from tests.support import ptx
from tests.support.helpers import dense, distance, gaussian

pytestmark = pytest.mark.compiler


@pytest.mark.parametrize(
    ("format", "dtype", "tolerance"),
    [("q4", "float32", 1e-6), ("q4", "float16", 5e-4), ("w4:rotation_size=4", "bfloat16", 3e-3)],
)
def test_a_rotation_keeps_the_precision_of_its_type_and_a_nan_to_its_token(
    format, dtype, tolerance
):
    x = np.array(gaussian(5, 384), jnp.dtype(dtype))
    x[0, -1] = np.nan  # Its block shares a warp with the next token's first.
    found = ptx.execute(functools.partial(gq.rotate, format=format), x, chip="a100")
    matrix = gq.formats.parse_format(format).rotation
    wanted = x[1:].astype(np.float64).reshape(-1, len(matrix)) @ matrix.T
    assert np.isnan(found[0, -1])
    assert distance(found[1:].astype(np.float32), wanted.reshape(4, -1)) < tolerance


def test_int8_rows_longer_than_one_step_find_their_peak_and_show_a_nan():
    x = np.array(gaussian(3, 4352))
    x[0, -1], x[1, 7] = 1000, np.nan
    codes, scales = ptx.execute(gq.int8_rows, x, chip="a100")
    rotated = (x.astype(np.float64).reshape(-1, 256) @ rotation.regular_hadamard()).reshape(3, -1)
    np.testing.assert_allclose(scales[:, 0], np.abs(rotated).max(axis=1) / 127, rtol=1e-5)
    assert np.abs(codes - rotated / scales)[::2].max() < 0.501


def test_a_rotation_that_is_not_hadamards_is_refused():
    from gizquant_jax.pallas import common

    rotation = np.linalg.qr(gaussian(128, 128))[0]
    scheme = type("Rotated", (gq.formats.Float8,), {"rotation": rotation})()
    assert "rotate only by `hadamard`" in common.unsupported(scheme)


@pytest.mark.parametrize(
    ("format", "chip"),
    [("w6:group_dtype=float32:correction_dtype=float32", "4090"), ("int4", "h100")],
)
def test_decode_refills_its_stages_and_fits_the_least_shared_memory(format, chip):
    """With one core, a program takes several chunks. This w6 has the largest stages."""
    q = selftest.sample_weight(format, "gpu", 20, 2304)
    with dispatch.assuming(Chip("cuda", chip, gpu=Gpu(chips.GPUS[chip].capability, cores=1))):
        found = ptx.execute(gq.decode, q, chip=chip)
    assert distance(found, dense(q)) < 1e-5


def test_a_backward_pass_of_many_tokens_never_holds_the_dense_weight():
    q = selftest.sample_weight("q4", "gpu", 20, 640)
    y = np.array(gaussian(513, 20))
    assert distance(ptx.execute(lambda y, q: y @ q, y, q, chip="a100"), y @ dense(q)) < 1e-2

    large = chips.abstract_weight("q4", 8192, 8192, "a100")
    cotangents = jax.ShapeDtypeStruct((513, 8192), "bfloat16")
    program = chips.lower_for("a100", lambda y, q: y @ q, cotangents, large).as_text()
    assert "8192x2048xbf16" in program
    assert "8192x8192x" not in program
