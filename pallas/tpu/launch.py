"""How every TPU kernel is started."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from gizquant_jax.pallas.tpu_target import TpuTarget

SUBLANES, LANES = 8, 128
"""The shape of a vector register of 32-bit values."""

VMEM_BYTES = 56 << 20  # The smallest supported chips have 64 MiB.


def call(
    kernel: Callable[..., None],
    name: str,
    grid: tuple[Any, ...],
    target: TpuTarget,
    *,
    out_shape: Any,
    prefetched: int = 0,
    **specs: Any,
) -> Callable[..., Any]:
    """A `pallas_call` whose first grid axis, if its size is static, may be shared among cores.

    The first `prefetched` operands go to scalar memory, where the specs' index maps can read them.
    """
    first_axis = "parallel" if isinstance(grid[0], int) else "arbitrary"
    semantics: Any = (first_axis,) + ("arbitrary",) * (len(grid) - 1)
    compiler = pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=VMEM_BYTES)
    interpreter = pltpu.InterpretParams(detect_races=True, uninitialized_memory="nan")
    # Within `shard_map`, a result has to say along which mesh axes it varies.
    unvarying = jax.sharding.ManualAxisType()
    specs["grid"] = grid
    if prefetched:
        specs = {"grid_spec": pltpu.PrefetchScalarGridSpec(prefetched, **specs)}
    return pl.pallas_call(
        kernel,
        name=name,
        out_shape=jax.tree.map(lambda aval: aval.update(manual_axis_type=unvarying), out_shape),
        compiler_params=compiler,
        interpret=interpreter if target.interpret else False,
        **specs,
    )


def unblocked_spec(operand: Array | np.ndarray | None) -> pl.BlockSpec | None:
    """The spec of a small matrix, or of one of a stack, of which every grid step takes all."""
    return None if operand is None else pl.BlockSpec(operand.shape[-2:], lambda *_: (0, 0))
