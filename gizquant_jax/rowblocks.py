"""Single codes and single row-blocks on the host, as gizml:quant has them.

These are for studying the formats and for checking other implementations. `encode` and `decode`
do the same to whole weights, on a device.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gizquant_jax import rotation, tiles
from gizquant_jax._backends import xla
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.quantized import TILE_LAYOUT, Quantized
from gizquant_jax._formats.registry import (
    GGML,
    Codebook,
    Float8,
    FormatLike,
    Half,
    is_k,
    parse_format,
)
from gizquant_jax._formats.unpacked import from_rows
from gizquant_jax._ops import api as ops
from gizquant_jax.errors import GizquantError

__all__ = [
    "KPacked",
    "Packed",
    "host_value",
    "host_weights",
    "k_packed",
    "k_sub",
    "k_value",
    "packed",
]


class Packed(NamedTuple):
    """A row-block's codes in tile order, and its bfloat16 scales `[blocks, 16]` if it has any."""

    codes: bytes
    scales: bytes


class KPacked(NamedTuple):
    """A row-block in k4 or k6. For k4, `scales` has all the scales and then all the minimums."""

    codes: bytes
    scales: bytes
    subs: bytes


def _check_count(count: int) -> None:
    if not 0 < count <= tiles.ROWS:
        raise GizquantError(f"a row-block has 1 to {tiles.ROWS} rows, not {count}")


def _bytes(q: Quantized, *names: str) -> bytes:
    return b"".join(np.asarray(q.leaves[name]).tobytes() for name in names if name in q.leaves)


def packed(rows: ArrayLike, format: FormatLike, codebook: ArrayLike | None = None) -> Packed:
    """Up to 16 rows in q2 to q8, f8, bf16 or f16. Missing rows are zero."""
    rows = jnp.atleast_2d(rows)
    _check_count(rows.size // max(rows.shape[-1], 1))
    if not isinstance(scheme := parse_format(format), Codebook | Float8 | Half):
        raise GizquantError(f"`packed` takes q2 to q8, f8, bf16 and f16, not {scheme.name}")
    q = ops.relayout(ops.encode(rows, scheme, codebook=codebook), TILE_LAYOUT)
    return Packed(_bytes(q, "codes"), _bytes(q, "scales"))


def host_value(
    format: FormatLike, code: ArrayLike, codebook: ArrayLike | None = None
) -> np.ndarray:
    """What a code stands for, before any scale. `codebook` is a whole sorted book."""
    scheme, book = parse_format(format).with_codebook(codebook)
    return np.asarray(
        scheme.levels(book, jnp.asarray(code, jnp.uint32) << (32 - scheme.bits)), "f8"
    )


def _k_format(format: FormatLike) -> GGML:
    if not (is_k(format) and isinstance(scheme := parse_format(format), GGML)):
        raise GizquantError(f"{format!r} is neither k4 nor k6")
    return scheme


def k_sub(format: FormatLike) -> int:
    """The inputs that share a sub-scale."""
    return _k_format(format).group_size


def k_packed(data: bytes, count: int, format: FormatLike) -> KPacked:
    """The row-block of `count` rows of GGUF blocks. Missing rows are zero."""
    scheme = _k_format(format)
    _check_count(count)
    if not data or len(data) % (count * scheme.block_bytes):
        raise GizquantError(f"{len(data)} bytes are not {count} rows of {scheme.kind} blocks")
    codes, sides = scheme.split_blocks(jnp.frombuffer(data, jnp.uint8).reshape(count, -1))
    q = ops.relayout(
        from_rows(scheme, View(codes.shape, (1,)), np.dtype("f4"), codes, sides), TILE_LAYOUT
    )
    return KPacked(_bytes(q, "codes"), _bytes(q, "scales", "mins"), _bytes(q, "subs"))


def k_value(format: FormatLike, block: KPacked, row: int, col: int, code: int) -> float:
    """The weight that GGUF's unsigned `code` would stand for at a place in a row-block."""
    scheme = _k_format(format)
    halves = np.frombuffer(block.scales, np.float16).reshape(1 + scheme.has_mins, -1, tiles.ROWS)
    subs = np.frombuffer(block.subs, scheme.scale_specs["subs"].dtype).reshape(-1, tiles.ROWS)
    sides = jax.device_put(dict(zip(scheme.scale_specs, [*halves, subs], strict=True)))
    factors = xla.factors(scheme, sides, halves.shape[1] * scheme.superblock_size)
    return float(
        scheme.apply_factors(
            jnp.float32(code - scheme.zero_code),
            *(factor[col // scheme.group_size, row] for factor in factors),
        )
    )


def host_weights(q: Quantized) -> np.ndarray:
    """A W4 weight's INT8 grid as float32, ordered and signed for `rotation.regular_rotation`."""
    grid = np.asarray(ops.decode_int8(q), np.float32)
    places = np.arange(1 if q.scheme.rotation is None else len(q.scheme.rotation))
    blocks = grid.reshape(*grid.shape[:-1], -1, len(places)) * rotation.regular_sign(places).astype(
        "f4"
    )
    return blocks[..., rotation.regular_source(places)].reshape(grid.shape)
