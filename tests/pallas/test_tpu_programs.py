"""What programs for a TPU hold, as far as lowering shows it. That needs no libtpu."""

import functools
import math

import jax
import jax.numpy as jnp
import pytest
from jax import NamedSharding, P, ShapeDtypeStruct
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import subjaxprs
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import gizquant_jax as gq
from benchmarks.chips import abstract_weight
from gizquant_jax._backends import dispatch
from gizquant_jax._backends.chips import Chip
from gizquant_jax._core import jax_compat
from gizquant_jax._ops.definitions import MatmulOp, as_matrix
from gizquant_jax.pallas import tpu
from gizquant_jax.pallas.tpu import launch
from gizquant_jax.pallas.tpu_target import TpuTarget
from tests.support.helpers import distance, gaussian, random_weight

TPUS = ["TPU v4", "TPU v5 lite", "TPU v5", "TPU v6 lite", "TPU7x"]


@pytest.fixture(autouse=True)
def _kernels_on_any_jax(monkeypatch):
    monkeypatch.setattr(dispatch, "NEWEST_CHECKED_JAX", jax_compat.VERSION)


def on(kind):
    device = AbstractDevice(kind, 1, "tpu")
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device))


def lowered(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("tpu",)).as_text()


def tokens(*shape):
    return ShapeDtypeStruct(shape, jnp.bfloat16)


def equations(jaxpr, name):
    """Those of one primitive, at any depth."""
    yield from (equation for equation in jaxpr.eqns if equation.primitive.name == name)
    for inner in subjaxprs(jaxpr):
        yield from equations(inner, name)


def gradient(product):
    return jax.grad(lambda x, q: product(x, q).astype(jnp.float32).sum())


@pytest.mark.parametrize("kind", TPUS)
def test_which_tpus_have_an_int8_product_is_as_in_jax_s_table(kind):
    with on(kind):
        expected = pltpu.get_tpu_info().is_matmul_supported(jnp.int8, jnp.int8)
    assert Chip.named(kind).has_int8_product == expected


@pytest.mark.parametrize(
    ("kind", "activations", "has_int8_dot"),
    [
        ("TPU v5 lite", None, True),
        ("TPU v5 lite", "int8", True),
        ("TPU7x", None, False),
        ("TPU7x", "int8", False),
        ("TPU v4", "int8", False),
        (None, "int8", False),
    ],
)
def test_w4_takes_an_int8_product_only_where_there_is_one(
    kind, activations, has_int8_dot, monkeypatch
):
    """Mosaic's modules are serialized, so the products are noted as they are traced."""
    operand_types = set()
    dot = jnp.dot

    def noting_dot(left, right, **options):
        operand_types.update((left.dtype.name, right.dtype.name))
        return dot(left, right, **options)

    monkeypatch.setattr(jnp, "dot", noting_dot)
    linear = functools.partial(gq.linear, activations=activations)
    with dispatch.assuming(Chip("tpu", kind)):
        text = lowered(linear, tokens(16, 256), abstract_weight("w4", 128, 256, "v5e"))
    assert ("gizquant_matmul" in text) == (kind != "TPU v4")
    assert "bfloat16" in operand_types
    assert ("int8" in operand_types) == has_int8_dot


def test_xla_s_w4a8_is_the_same_without_an_int8_product():
    q, x = as_matrix(random_weight("w4", 32, 256)), gaussian(5, 256)
    by_xla = jax.jit(MatmulOp(scheme=q.scheme, layout="cpu", int8=True).by_xla, static_argnums=0)
    assert distance(by_xla(Chip.named("TPU v4"), x, q), by_xla(Chip("cpu"), x, q)) < 1e-6


def through_fuse(x, q):
    return gq.fuse(lambda params, x: x @ params["w"].T)({"w": q}, x)


@pytest.mark.parametrize("product", [gq.linear, through_fuse])
def test_a_backward_pass_is_fused_unless_it_needs_more_precision(product):
    arguments = tokens(16, 128), abstract_weight("nf4", 144, 128, "v5e")
    assert "gizquant_transposed_nf4" in lowered(gradient(product), *arguments)
    with jax.default_matmul_precision("highest"):
        assert "tpu_custom_call" not in lowered(gradient(product), *arguments)


def test_a_mapped_backward_pass_is_one_kernel():
    q = abstract_weight("int4", 128, 128, "v5e")
    text = lowered(jax.vmap(gradient(gq.linear), (0, None)), tokens(3, 16, 128), q)
    assert text.count("tpu_custom_call") == text.count('kernel_name = "gizquant_transposed') == 1


@pytest.mark.parametrize("spec", [P("m"), P(None, "m")], ids=["outputs", "inputs"])
def test_a_sharded_backward_pass_is_fused(spec):
    device = AbstractDevice("TPU v6 lite", 1, "tpu")
    mesh = AbstractMesh((2,), ("m",), (AxisType.Explicit,), abstract_device=device)
    q = abstract_weight("int4", 256, 256, "v5e")
    shardings = jax.tree.map(functools.partial(NamedSharding, mesh), gq.partition_specs(q, spec))
    q = jax.tree.map(lambda leaf, sharding: leaf.update(sharding=sharding), q, shardings)
    with jax.sharding.use_abstract_mesh(mesh):
        x = tokens(16, 256).update(sharding=NamedSharding(mesh, P()))
        assert "gizquant_transposed" in lowered(gradient(gq.linear), x, q)


@pytest.mark.parametrize("inputs", [4096, 28672])
def test_the_backward_pass_of_the_widest_codes_leaves_room_in_vmem(inputs):
    """Only the compiler knows what else it needs, so a third of the limit is left for that."""
    q = abstract_weight("bf16", 8192, inputs, "v5e")
    backward = functools.partial(tpu.linear_transposed, target=TpuTarget(False, True))
    traced = jax.make_jaxpr(backward)(tokens(4096, 8192), q)
    kernel = next(equations(traced.jaxpr, "pallas_call")).params["jaxpr"]
    blocks = [variable.aval for variable in kernel.invars]
    double_buffered = 2 * sum(math.prod(block.shape) * block.dtype.itemsize for block in blocks)
    assert 16 << 20 < double_buffered < 2 / 3 * launch.VMEM_BYTES
