"""The TPU's own compiler, which also refuses a kernel that overflows fast memory.

Run with `-m compiler` where libtpu is installed, and elsewhere with `-k lowering` as well.
"""

import functools
import re

import jax
import numpy as np
import pytest
from jax import NamedSharding, P, ShapeDtypeStruct
from jax.sharding import AxisType

import gizquant_jax as gq
from benchmarks import chips
from gizquant_jax._backends import dispatch
from gizquant_jax._backends.chips import Chip
from tests.support.kernel_formats import REPRESENTATIVES, TRELLISES, WITH_KERNELS

pytestmark = pytest.mark.compiler
CHIPS = pytest.mark.parametrize("chip", ["v5e", "v6e"])
OUTPUTS, INPUTS = 8192, 28672


def kernels_in(compiled):
    return compiled.as_text().count('custom_call_target="tpu_custom_call')


def assert_compiles(chip, function, *args):
    assert kernels_in(chips.compile_for(chip, function, *args))


def tokens(count, inputs, dtype="bfloat16"):
    return ShapeDtypeStruct((count, inputs), dtype)


def assert_lowers_for_tpu(function, *args, kind="TPU v5 lite"):
    """The half of a TPU compile that needs no libtpu. It says nothing of fast memory."""
    with dispatch.assuming(Chip.named(kind)):
        exported = jax.export.export(jax.jit(function), platforms=["tpu"])(*args)
    assert "tpu_custom_call" in exported.mlir_module()


def large_weight(format, chip):
    return chips.abstract_weight(format, OUTPUTS, INPUTS, chip)


def backward(y, q):
    return y @ q


def to_other_layout(q):
    return gq.relayout(q, "tpu" if q.layout == "gpu" else "gpu")


@pytest.mark.parametrize("chip", ["v5e"])
@pytest.mark.parametrize("format", WITH_KERNELS + TRELLISES)
def test_every_format_compiles(format, chip):
    assert_compiles(chip, gq.linear, tokens(16, INPUTS), large_weight(format, chip))


@pytest.mark.parametrize("format", WITH_KERNELS + TRELLISES)
def test_lowering_of_each_format(format):
    assert_lowers_for_tpu(gq.linear, tokens(16, INPUTS), large_weight(format, "v5e"))


@CHIPS
@pytest.mark.parametrize("format", REPRESENTATIVES)
@pytest.mark.sample(8)
def test_products_and_decoding_at_a_large_layer(format, chip):
    q = large_weight(format, chip)
    assert_compiles(chip, gq.linear, tokens(16, INPUTS), q)
    assert_compiles(chip, gq.linear, tokens(2048, INPUTS), q)
    assert_compiles(chip, backward, tokens(16, OUTPUTS), q)
    assert_compiles(chip, backward, tokens(2048, OUTPUTS), q)
    assert_compiles(chip, gq.decode, q)


@pytest.mark.parametrize("format", REPRESENTATIVES)
@pytest.mark.sample(4)
def test_lowering_of_the_other_kernels(format):
    q = large_weight(format, "v5e")
    assert_lowers_for_tpu(gq.linear, tokens(2048, INPUTS), q)
    assert_lowers_for_tpu(backward, tokens(2048, OUTPUTS), q)
    assert_lowers_for_tpu(gq.decode, q)
    assert_lowers_for_tpu(to_other_layout, q)


def experts_with_gradient(x, q, sizes):
    return jax.value_and_grad(lambda x: (gq.ragged_linear(x, q, sizes) ** 2).sum())(x)


def mixture(format, count, chip):
    experts = chips.abstract_weight(format, 768, 2048, chip, (128,))
    return tokens(count, 2048), experts, ShapeDtypeStruct((128,), "int32")


@CHIPS
@pytest.mark.parametrize("count", [8, 4096])
@pytest.mark.parametrize("format", ["q4", "w4", "t4"])
def test_experts_compile(format, count, chip):
    assert_compiles(chip, experts_with_gradient, *mixture(format, count, chip))


@pytest.mark.parametrize("format", [*REPRESENTATIVES, "t4"])
@pytest.mark.sample(3)
def test_lowering_of_experts(format):
    assert_lowers_for_tpu(experts_with_gradient, *mixture(format, 4096, "v5e"))


@CHIPS
@pytest.mark.parametrize(
    ("count", "outputs", "inputs"),
    [(1, 28672, 8192), (200, 50257, 768), (17, 1, 100), (513, 1536, 576)],
)
@pytest.mark.parametrize("format", ["q4", "w4"])
def test_other_shapes(format, count, outputs, inputs, chip):
    q = chips.abstract_weight(format, outputs, inputs, chip)
    assert_compiles(chip, gq.linear, tokens(count, inputs, "float32"), q)


@CHIPS
def test_int8(chip):
    q = large_weight("w4", chip)
    assert_compiles(chip, gq.decode_int8, q)
    for count in (1, 2048):
        linear_int8 = functools.partial(gq.linear, activations="int8")
        assert_compiles(chip, linear_int8, tokens(count, INPUTS), q)


@pytest.mark.parametrize("kind", ["TPU v5 lite", "TPU7x"])
@pytest.mark.parametrize("activations", [None, "int8"])
def test_lowering_with_and_without_an_int8_product(activations, kind):
    linear = functools.partial(gq.linear, activations=activations)
    assert_lowers_for_tpu(linear, tokens(16, INPUTS), large_weight("w4", "v5e"), kind=kind)


@pytest.mark.parametrize("chip", ["v6e"])
@pytest.mark.parametrize("activations", [None, "int8"])
def test_the_route_without_an_int8_product_compiles(activations, chip):
    linear = functools.partial(gq.linear, activations=activations)
    with dispatch.assuming(Chip.named("TPU7x")):
        assert_compiles(chip, linear, tokens(16, INPUTS), large_weight("w4", chip))


@CHIPS
@pytest.mark.parametrize("format", ["q4", "w4"])
def test_rotations(format, chip):
    assert_compiles(chip, functools.partial(gq.rotate, format=format), tokens(2048, INPUTS))
    assert_compiles(chip, functools.partial(gq.int8_rows, format=format), tokens(2048, INPUTS))


@CHIPS
def test_relayout_both_ways(chip):
    """The kernels move words, so they are the same for every format."""
    assert_compiles(chip, to_other_layout, large_weight("q3", "v5e"))
    assert_compiles(chip, to_other_layout, large_weight("q3", "h100"))


@CHIPS
def test_stacks_and_gradients(chip):
    def loss(x, q):
        return (gq.linear(x, q) ** 2).sum()

    assert_compiles(
        chip, jax.grad(loss), tokens(16, 1024), chips.abstract_weight("q4", 1024, 1024, chip, (3,))
    )


@pytest.mark.parametrize("chip", ["v5e"])
@pytest.mark.parametrize("how", ["automatic", "explicit", "shard_map"])
@pytest.mark.parametrize("axis", range(3), ids=["stack", "outputs", "inputs"])
def test_four_chips_gather_no_weight(axis, how, chip):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.sharding.Mesh(np.array(chips.devices(chip)), ("m",), (kind,))
    spec = P(*[None] * axis, "m")
    q = chips.abstract_weight("q4", 2048, 4096, chip, (4,))
    q = jax.tree.map(
        lambda leaf, sharding: leaf.update(sharding=sharding),
        q,
        gq.partition_specs(q, NamedSharding(mesh, spec)),
    )
    x_spec = P(None, "m") if axis == 2 else P()

    def local(x, q):
        return jax.lax.psum(gq.linear(x, q), "m") if axis == 2 else gq.linear(x, q)

    function = gq.linear
    if how == "shard_map":
        function = jax.shard_map(
            local,
            mesh=mesh,
            in_specs=(x_spec, gq.partition_specs(q, spec)),
            out_specs=P() if axis == 2 else P(None, *spec),
        )
    compiled = (
        jax.jit(function)
        .lower(tokens(16, 4096).update(sharding=NamedSharding(mesh, x_spec)), q)
        .compile()
    )
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    assert bool(kernels_in(compiled)) == (how != "automatic")
    assert compiled.memory_analysis().temp_size_in_bytes < q.size // 4
