"""Compiling for a chip that is not there. Each compiler needs an environment of its own."""

import functools
import os

import jax
import numpy as np
from jax.experimental import topologies

import gizquant_jax as gq
from gizquant_jax._core.matrix_view import View

# The H100 SXM's data sheet, as the compiler takes it.
_H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "l2_cache_size": 50 << 20,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 84_942_979_072,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}


@functools.cache
def devices(chip: str) -> list:
    """Four of "v5e" or "v6e", or one "h100"."""
    if chip == "h100":
        facts = " ".join(f"{key}: {value}" for key, value in _H100.items())
        names = 'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"'
        config = f"{names} gpu_device_info {{ {facts} }}"
        return topologies.get_topology_desc(
            chip, "cuda", target_config=config, topology="1x1x1"
        ).devices
    # Without these, libtpu asks a cloud's metadata server what it runs on.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_ACCELERATOR_TYPE="v5litepod-4"
    )
    return topologies.get_topology_desc(f"{chip}:2x2", "tpu").devices


def abstract_weight(
    format: str, outputs: int, inputs: int, chip: str, stack: tuple = ()
) -> gq.Quantized:
    """The shapes and dtypes of a weight in the chip's layout."""
    scheme = gq.formats.parse_format(format)
    in_tile_order = scheme.abstract(View((outputs, inputs), (1,)), "bfloat16", stack)
    layout = "gpu" if chip == "h100" else "tpu"
    return jax.eval_shape(lambda q: gq.relayout(q, layout), in_tile_order)


def compile_for(chip: str, function, *args):
    """Compile for one such chip. The arguments are abstract."""
    mesh = jax.sharding.Mesh(np.array(devices(chip)[:1]), ("chip",))
    sharding = jax.NamedSharding(mesh, jax.P())
    args = jax.tree.map(lambda leaf: leaf.update(sharding=sharding), args)
    return jax.jit(function).lower(*args).compile()
