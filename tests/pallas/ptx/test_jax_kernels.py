"""The interpreter on kernels and operations that JAX ships, and tests on real GPUs."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tests.support import ptx
from tests.support.helpers import distance, gaussian

pytestmark = pytest.mark.compiler
TWO_CORES = SimpleNamespace(get_default_device=lambda: SimpleNamespace(core_count=2))
"""These kernels start a block for each core, which then loops over tiles."""


def random_int8(*shape):
    return np.random.default_rng(sum(shape)).integers(-128, 128, shape, np.int8)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def kernel_of(body, result, *scratch):
    semantics = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
    return plgpu.kernel(body, out_type=result, scratch_types=scratch, compiler_params=semantics)


@pytest.mark.parametrize("tile", [64, 32])
def test_the_mixed_matmul_with_its_left_operand_in_registers(tile, monkeypatch):
    from jax.experimental.pallas.ops.gpu import hopper_mixed_type_matmul_mgpu as mixed

    monkeypatch.setattr(mixed, "backend", TWO_CORES)
    a, b = random_int8(192, 384), gaussian(384, 256).astype(jnp.bfloat16)
    config = mixed.TuningConfig(64, tile, tile, 2, epi_tile_n=32)
    matmul = functools.partial(mixed.mixed_matmul_kernel, out_dtype=jnp.float32, config=config)
    assert distance(ptx.execute(matmul, a, b, chip="h100"), product(a, b)) < 1e-6


def test_the_plain_matmul_with_both_operands_in_shared_memory(monkeypatch):
    from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as plain

    monkeypatch.setattr(plain, "backend", TWO_CORES)
    a, b = (gaussian(256, 256, seed=seed).astype(np.float16) for seed in (0, 1))
    config = plain.TuningConfig(128, 64, 64, 2)
    found = ptx.execute(lambda a, b: plain.matmul(a, b, None, config), a, b, chip="h100")
    assert distance(found, product(a, b)) < 3e-4  # The result is rounded to float16.


def test_wgmma_of_int8():
    def body(a_ref, b_ref, out_ref, a_smem, b_smem):
        a_smem[...] = plgpu.load(a_ref, layout=plgpu.Layout.WGMMA_8BIT, optimized=False)
        b_smem[...] = plgpu.load(b_ref, layout=plgpu.Layout.WGMMA_8BIT, optimized=False)
        plgpu.commit_smem()

        def multiply(sums):
            plgpu.wgmma(sums, a_smem, b_smem.transpose((1, 0)))
            return sums[...]

        out_ref[...] = pl.run_scoped(multiply, plgpu.ACC((64, 64), jnp.int32))

    swizzle = plgpu.TilingTransform((8, 128)), plgpu.SwizzleTransform(128)
    operand = plgpu.SMEM((64, 128), jnp.int8, transforms=swizzle)
    kernel = kernel_of(body, jax.ShapeDtypeStruct((64, 64), jnp.int32), operand, operand)
    a, b = random_int8(128, 128).reshape(2, 64, 128)
    assert (ptx.execute(kernel, a, b, chip="h100") == product(a, b.T)).all()


@pytest.mark.parametrize(("dtype", "total"), [("bfloat16", "float32"), ("int8", "int32")])
def test_mma(dtype, total):
    dtype = jnp.dtype(dtype)

    def body(a_ref, b_ref, out_ref):
        a = plgpu.load(a_ref, layout=plgpu.Layout.MMA_LHS(dtype), optimized=False)
        b = plgpu.load(b_ref.transpose((1, 0)), layout=plgpu.Layout.MMA_RHS(dtype), optimized=False)
        zeros = plgpu.layout_cast(jnp.zeros(out_ref.shape, total), plgpu.Layout.MMA_ACC(dtype))
        out_ref[...] = plgpu.mma(zeros, a, b)

    kernel = kernel_of(body, jax.ShapeDtypeStruct((64, 16), total))
    a, b = random_int8(64, 64).astype(dtype), random_int8(16, 64).astype(dtype)
    assert (ptx.execute(kernel, a, b, chip="a100") == product(a, b.T)).all()
