"""How every TPU kernel is started."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

SUBLANES, LANES = 8, 128
"""The shape of a vector register of 32-bit values."""

_VMEM = 56 << 20  # The smallest supported chips have 64 MiB.


def call(
    kernel: Callable[..., None], name: str, grid: tuple[int, ...], interpret: bool, **specs: Any
) -> Callable[..., Any]:
    """A `pallas_call` whose first grid axis may be shared among a chip's cores."""
    order: Any = ("parallel",) + ("arbitrary",) * (len(grid) - 1)
    checks = pltpu.InterpretParams(detect_races=True, uninitialized_memory="nan")
    unvarying = jax.sharding.ManualAxisType()  # Within `shard_map`, a result has to say.
    specs["out_shape"] = jax.tree.map(
        lambda aval: aval.update(manual_axis_type=unvarying), specs["out_shape"]
    )
    return pl.pallas_call(
        kernel,
        name=name,
        grid=grid,
        compiler_params=pltpu.CompilerParams(dimension_semantics=order, vmem_limit_bytes=_VMEM),
        interpret=checks if interpret else False,
        **specs,
    )
