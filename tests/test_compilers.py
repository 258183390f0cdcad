"""The chips' own compilers, which also refuse a kernel that overflows fast memory.

Run with `-m compiler -k "v5e or v6e"` where libtpu is installed, and `-k h100` where CUDA's is.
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
from gizquant_jax._ops import selftest

pytestmark = pytest.mark.compiler
CHIPS = pytest.mark.parametrize("chip", ["v5e", "v6e", "h100"])


def kernels_in(compiled):
    return len(
        re.findall(r'custom_call_target="(?:tpu_custom_call|mosaic_gpu)', compiled.as_text())
    )


def check(chip, function, *args):
    assert kernels_in(chips.compile_for(chip, function, *args))


def tokens(count, inputs, dtype="bfloat16"):
    return ShapeDtypeStruct((count, inputs), dtype)


@CHIPS
@pytest.mark.parametrize("format", selftest.FORMATS)
def test_every_format_at_a_large_layer(format, chip):
    q = chips.outline(format, 8192, 28672, chip)
    check(chip, gq.linear, tokens(16, 28672), q)
    check(chip, gq.linear, tokens(2048, 28672), q)
    check(chip, gq.decode, q)
    check(chip, lambda q: gq.relayout(q, "tpu" if chip == "h100" else "gpu"), q)


@pytest.mark.parametrize("format", selftest.FORMATS)
def test_lowering_to_mosaic(format):
    """The half of a TPU compile that needs no libtpu. It says nothing of fast memory."""
    q = chips.outline(format, 8192, 28672, "v5e")
    calls = [(gq.linear, tokens(count, 28672), q) for count in (16, 2048)]
    calls += [(gq.decode, q), (lambda q: gq.relayout(q, "gpu"), q)]
    for function, *args in calls:
        exported = jax.export.export(jax.jit(function), platforms=["tpu"])(*args)
        assert "tpu_custom_call" in exported.mlir_module()


@CHIPS
@pytest.mark.parametrize(
    ("count", "outputs", "inputs"),
    [(1, 28672, 8192), (200, 50257, 768), (17, 1, 100), (513, 1536, 576)],
)
@pytest.mark.parametrize("format", ["q4", "w4"])
def test_other_shapes(format, count, outputs, inputs, chip):
    q = chips.outline(format, outputs, inputs, chip)
    check(chip, gq.linear, tokens(count, inputs, "float32"), q)


@CHIPS
def test_rotations_int8_and_relayout(chip):
    q, other = chips.outline("w4", 8192, 28672, chip), "v5e" if chip == "h100" else "h100"
    check(chip, gq.decode_int8, q)
    check(
        chip, lambda weight: gq.relayout(weight, q.layout), chips.outline("q3", 8192, 28672, other)
    )
    for count in (1, 2048):
        check(chip, functools.partial(gq.linear, activations="int8"), tokens(count, 28672), q)
    for format in ("q4", "w4"):
        check(chip, functools.partial(gq.rotate, format=format), tokens(2048, 28672))
        check(chip, functools.partial(gq.int8_rows, format=format), tokens(2048, 28672))


@CHIPS
def test_stacks_and_gradients(chip):
    def loss(x, q):
        return (gq.linear(x, q) ** 2).sum()

    check(chip, jax.grad(loss), tokens(16, 1024), chips.outline("q4", 1024, 1024, chip, (3,)))


@pytest.mark.parametrize("chip", ["h100"])
def test_within_shard_map(chip):
    q, mesh = (
        chips.outline("q4", 1024, 1024, chip),
        jax.sharding.Mesh(np.array(chips.devices(chip)), ("chip",)),
    )
    specs = P(), gq.partition_specs(q, P("chip"))
    check(
        chip,
        jax.shard_map(gq.linear, mesh=mesh, in_specs=specs, out_specs=P(None, "chip")),
        tokens(16, 1024),
        q,
    )


@pytest.mark.parametrize("chip", ["v5e"])
@pytest.mark.parametrize("how", ["automatic", "explicit", "shard_map"])
@pytest.mark.parametrize("axis", range(3), ids=["stack", "outputs", "inputs"])
def test_four_chips_gather_no_weight(axis, how, chip):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh, spec = (
        jax.sharding.Mesh(np.array(chips.devices(chip)), ("m",), (kind,)),
        P(*[None] * axis, "m"),
    )
    q = chips.outline("q4", 2048, 4096, chip, (4,))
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
