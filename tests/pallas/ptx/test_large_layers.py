"""What the GPU compiler makes of layers too large to execute."""

import functools

import jax
import numpy as np
import pytest
from jax import P, ShapeDtypeStruct

import gizquant_jax as gq
from benchmarks import chips
from tests.support import ptx
from tests.support.helpers import sampled
from tests.support.ptx import host
from tests.support.ptx.cases import CHIP_OF_EACH_FAMILY

pytestmark = pytest.mark.compiler
OUTPUTS, INPUTS = 8192, 28672


def tokens(count, width):
    return ShapeDtypeStruct((count, width), "bfloat16")


def assert_fits(chip, function, *args, spilled_bytes=0):
    """Compiling checks the shared memory."""
    kernels = ptx.kernels(function, *args, chip=chip)
    assert kernels
    assert [kernel.name for kernel in kernels if kernel.spilled_bytes > spilled_bytes] == []


@pytest.mark.parametrize("chip", chips.GPUS)
@pytest.mark.parametrize(
    ("count", "outputs", "inputs"),
    [pytest.param(1, 4096, 4096, marks=pytest.mark.full), (16, OUTPUTS, INPUTS)],
)
@pytest.mark.parametrize("format", sampled(["q4", "k4"], ["q4"]))
def test_few_tokens_take_two_launches_and_spill_nothing(format, count, outputs, inputs, chip):
    args = tokens(count, inputs), chips.abstract_weight(format, outputs, inputs, chip)
    launches = ptx.launches(gq.linear, *args, chip=chip)
    assert 1 <= len(launches) <= 2, launches
    assert_fits(chip, gq.linear, *args)


@pytest.mark.parametrize("chip", ["h100", "4090"])  # The most shared memory, and the least.
@pytest.mark.parametrize("format", sampled(["q4", "k6", "w4", "bf16"], ["q4"]))
def test_a_large_layer_fits(format, chip):
    q = chips.abstract_weight(format, OUTPUTS, INPUTS, chip)
    # 64 tokens take all 255 registers, and q4 then spills one more on an RTX 4090.
    assert_fits(chip, gq.linear, tokens(64, INPUTS), q, spilled_bytes=4)
    for count in (512, 2048):
        assert_fits(chip, gq.linear, tokens(count, INPUTS), q)
    assert_fits(chip, lambda y, q: y @ q, tokens(512, OUTPUTS), q)


@pytest.mark.parametrize("chip", ["h100", "4090"])
def test_int8_activations_fit(chip):
    q = chips.abstract_weight("w4", OUTPUTS, INPUTS, chip)
    for count in (1, 512):
        assert_fits(
            chip, functools.partial(gq.linear, activations="int8"), tokens(count, INPUTS), q
        )


@pytest.mark.parametrize("chip", ["h100", "4090"])
@pytest.mark.parametrize("count", [8, 4096])
@pytest.mark.sample(2)
def test_all_experts_take_one_product_launch(count, chip):
    experts = chips.abstract_weight("q4", 768, 2048, chip, (128,))
    args = tokens(count, 2048), experts, ShapeDtypeStruct((128,), "int32")
    launches = ptx.launches(gq.ragged_linear, *args, chip=chip)
    assert not any(line.endswith(("while", "conditional")) for line in launches), launches
    names = [kernel.name for kernel in ptx.kernels(gq.ragged_linear, *args, chip=chip)]
    assert names == ["gizquant_rotate"] * (count > 16) + ["gizquant_matmul_q4"]
    assert_fits(chip, gq.ragged_linear, *args)


def weight(outputs, inputs, stack=()):
    return chips.abstract_weight("q4", outputs, inputs, "a100", stack)


def many_experts(function, width):
    return function, tokens(70_000, width), weight(16, 128, (70_000,)), np.ones(70_000, "int32")


def ragged_backward(y, q, sizes):
    product = functools.partial(gq.ragged_linear, q=q, group_sizes=sizes)
    return jax.linear_transpose(product, tokens(len(y), 128))(y)


LONG_GRIDS = {
    "decode, rows": lambda: (gq.decode, weight(4_300_000, 128)),
    "relayout, inputs": lambda: (functools.partial(gq.relayout, layout="tpu"), weight(16, 1 << 26)),
    "transposed, inputs": lambda: (lambda y, q: y @ q, tokens(1, 16), weight(16, 1 << 24)),
    "ragged, experts": lambda: many_experts(gq.ragged_linear, 128),
    "ragged and transposed, experts": lambda: many_experts(ragged_backward, 16),
}


@pytest.mark.parametrize("case", LONG_GRIDS)
def test_an_axis_of_over_65535_programs_is_launched_along_x(case):
    kernels = ptx.kernels(*LONG_GRIDS[case](), chip="a100")
    assert max(host.launch_of(kernel.dump).grid[0] for kernel in kernels) > 65_535


@pytest.mark.parametrize("chip", CHIP_OF_EACH_FAMILY)
def test_within_shard_map(chip):
    q = chips.abstract_weight("q4", 1024, 1024, chip)
    mesh = jax.sharding.Mesh(np.array(chips.devices(chip)), ("chip",))
    specs = P(), gq.partition_specs(q, P("chip"))
    linear = jax.shard_map(gq.linear, mesh=mesh, in_specs=specs, out_specs=P(None, "chip"))
    assert any(
        "custom-call" in line for line in ptx.launches(linear, tokens(16, 1024), q, chip=chip)
    )
