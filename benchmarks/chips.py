"""Compiling for a chip that is not there. Each compiler needs an environment of its own."""

import contextlib
import functools
import os
import re
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

import gizquant_jax as gq
from gizquant_jax._core.matrix_view import View


class Gpu(NamedTuple):
    """From the data sheets."""

    kind: str
    capability: tuple[int, int]
    cores: int
    shared_bytes: int
    """The most that one thread block may have."""


GPUS = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 108, 163 << 10),
    "3090": Gpu("NVIDIA GeForce RTX 3090", (8, 6), 82, 99 << 10),
    "4090": Gpu("NVIDIA GeForce RTX 4090", (8, 9), 128, 99 << 10),
    "h100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 227 << 10),
    "b200": Gpu("NVIDIA B200", (10, 0), 148, 227 << 10),
    "5090": Gpu("NVIDIA GeForce RTX 5090", (12, 0), 170, 99 << 10),
}

# The compiler insists on these too. They are an H100's, and only weigh its choice of fusions.
_OTHER_FACTS = {
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "l2_cache_size": 50 << 20,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 84_942_979_072,
}

_FREE_OPCODES = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


def _target_config(gpu: Gpu) -> str:
    major, minor = gpu.capability
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    facts = _OTHER_FACTS | {
        "core_count": gpu.cores,
        "shared_memory_per_block_optin": gpu.shared_bytes,
        "shared_memory_per_core": gpu.shared_bytes + 1024,
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} {extension} }}",
    }
    fields = " ".join(f"{key}: {value}" for key, value in facts.items())
    names = f'platform_name: "CUDA" device_description_str: "{gpu.kind}"'
    return f"{names} gpu_device_info {{ {fields} }}"


@functools.cache
def devices(chip: str) -> list:
    """Four of "v5e" or "v6e", or one of `GPUS`."""
    if chip in GPUS:
        config = _target_config(GPUS[chip])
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
    layout = "gpu" if chip in GPUS else "tpu"
    return jax.eval_shape(lambda q: gq.relayout(q, layout), in_tile_order)


def _as_target(chip: str):
    """Without a real device, Mosaic assumes Hopper whatever is being compiled for."""
    if chip not in GPUS:
        return contextlib.nullcontext()
    from jax.experimental.mosaic.gpu import utils

    return mock.patch.object(utils, "_infer_arch", lambda: GPUS[chip].capability)


def lower_for(chip: str, function, *args):
    """Lower for one such chip. Only the arguments' shapes and dtypes matter."""
    mesh = jax.sharding.Mesh(np.array(devices(chip)[:1]), ("chip",))
    sharding = jax.NamedSharding(mesh, jax.P())
    args = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), args
    )
    with _as_target(chip):
        return jax.jit(function, keep_unused=True).lower(*args)


def compile_for(chip: str, function, *args):
    """Name only one GPU in a process: Mosaic keeps assembling for the first that it met."""
    return lower_for(chip, function, *args).compile()


def launches(hlo: str) -> list[str]:
    """The operations of a compiled program that start work on the GPU."""
    entry = re.search(r"(?ms)^ENTRY .*?^}", hlo)[0]
    operations = re.findall(r"(?m)^ +(?:ROOT )?(\S+ = .*? ([a-z-]+))\(", entry)
    return [text for text, opcode in operations if opcode not in _FREE_OPCODES]
