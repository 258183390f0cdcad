"""Single codes and single row-blocks on the host, as gizml:quant has them.

These are for studying the formats and for checking other implementations. `encode` and `decode`
do the same to whole weights, on a device.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gizquant_jax import tiles
from gizquant_jax._backends import xla
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.ggml import GGML, K4
from gizquant_jax._formats.quantized import TILE_LAYOUT, Quantized
from gizquant_jax._formats.registry import FormatLike, is_k, parse_format
from gizquant_jax._formats.scalar import as_scalar
from gizquant_jax._formats.unpacked import from_rows
from gizquant_jax._ops import api as ops
from gizquant_jax.codebook import gaussian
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
    """A row-block, as a file holds it. `packed` makes one.

    Args:
        codes: In tile order.
        scales: bfloat16 `[blocks, 16]`, or empty for a format without scales.

    Example:
        >>> codes, scales = gq.rowblocks.packed(np.ones((16, 128)), "f8")
        >>> len(codes), len(scales)
        (2048, 32)
    """

    codes: bytes
    scales: bytes


class KPacked(NamedTuple):
    """A row-block in k4 or k6, as a file holds it. `k_packed` makes one.

    Args:
        codes: In tile order.
        scales: float16 `[superblocks, 16]`. For k4, as many minimums follow.
        subs: The sub-scales, as the format's leaf `subs` has them.

    Example:
        >>> [len(part) for part in gq.rowblocks.k_packed(bytes(210), 1, "k6")]
        [3072, 32, 256]
    """

    codes: bytes
    scales: bytes
    subs: bytes


def _check_row_count(count: int) -> None:
    if not 0 < count <= tiles.ROWS:
        raise GizquantError(f"a row-block has 1 to {tiles.ROWS} rows, not {count}")


def _leaf_bytes(q: Quantized, *names: str) -> bytes:
    return b"".join(np.asarray(q.leaves[name]).tobytes() for name in names if name in q.leaves)


def packed(rows: ArrayLike, format: FormatLike, codebook: ArrayLike | None = None) -> Packed:
    """Encode one row-block.

    Args:
        rows: `[count, inputs]`, with up to 16 rows. Missing rows are zero.
        format: q2 to q8, f8, bf16 or f16.
        codebook: For q2 to q8, `[2 ** bits]` sorted values. By default the Gaussian ones.

    Returns:
        Its codes and scales.

    Raises:
        GizquantError: For any other format, or more than 16 rows.

    Example:
        >>> len(gq.rowblocks.packed(np.ones((3, 128)), "q4").codes)
        1024
    """
    rows = jnp.atleast_2d(rows)
    _check_row_count(rows.size // max(rows.shape[-1], 1))
    scheme = parse_format(format)
    if scheme.id is None or is_k(scheme):
        raise GizquantError(f"`packed` takes q2 to q8, f8, bf16 and f16, not {scheme.name}")
    q = ops.relayout(ops.encode(rows, scheme, codebook=codebook), TILE_LAYOUT)
    return Packed(_leaf_bytes(q, "codes"), _leaf_bytes(q, "scales"))


def host_value(
    format: FormatLike, code: ArrayLike, codebook: ArrayLike | None = None
) -> np.ndarray:
    """What a code stands for, before any scale: `codebook[code]` in a format that has a codebook.

    The code indexes the sorted values, as in gizml:quant's `hostValue`. That is not how `packed`
    stores q2 to q8 with a symmetric codebook: there a code is a sign and a magnitude.

    Args:
        format: Any format in which each weight has a code.
        code: Unsigned integers of any shape.
        codebook: `[2 ** bits]` sorted values, by default the format's own. A format without a
            codebook ignores it.

    Returns:
        float64, in the shape of `code`.

    Raises:
        GizquantError: If the codebook or a code does not fit the format.

    Example:
        >>> gq.rowblocks.host_value("q2", [0, 1, 2, 3], [-2, -1, 1, 2]).tolist()
        [-2.0, -1.0, 1.0, 2.0]
    """
    scheme, codes = parse_format(format), np.asarray(code)
    if not scheme.decoding.is_scalar:
        raise GizquantError(f"a code of {scheme.name} has no value by itself; use `decode`")
    count = 1 << scheme.bits
    if not np.issubdtype(codes.dtype, np.integer) or np.any((codes < 0) | (codes >= count)):
        raise GizquantError(f"codes of {scheme.bits} bits are integers from 0 to {count - 1}")
    if scheme.codebook_spec is None:
        codebook = as_scalar(scheme).every_level(None)
    elif codebook is None and scheme.id is not None:  # q2 to q8, before they round to bfloat16.
        codebook = gaussian(scheme.bits)
    elif codebook is None:
        codebook = as_scalar(scheme).every_level(scheme.with_codebook(None)[1])
    values = np.asarray(codebook)
    if values.shape != (count,):
        raise GizquantError(f"{scheme.name}'s codebook has {count} values, not {values.shape}")
    return np.asarray(values[codes], np.float64)


def _k_format(format: FormatLike) -> GGML:
    if not is_k(format):
        raise GizquantError(f"{format!r} is neither k4 nor k6")
    return GGML("Q4_K" if parse_format(format).id == K4 else "Q6_K")


def k_sub(format: FormatLike) -> int:
    """The number of inputs that share a sub-scale.

    Args:
        format: k4 or k6.

    Returns:
        32 for k4, and 16 for k6.

    Raises:
        GizquantError: For any other format.

    Example:
        >>> gq.rowblocks.k_sub("k4")
        32
    """
    return _k_format(format).group_size


def k_packed(data: bytes, count: int, format: FormatLike) -> KPacked:
    """Rearrange rows of GGUF blocks into one row-block. Nothing is lost.

    Args:
        data: The Q4_K or Q6_K blocks of each row, row after row.
        count: The number of rows, from 1 to 16. Missing rows are zero.
        format: k4 or k6.

    Returns:
        The codes, scales and sub-scales.

    Raises:
        GizquantError: For any other format or count, or if `data` is not whole rows of blocks.

    Example:
        >>> len(gq.rowblocks.k_packed(bytes(2 * 144), 2, "k4").codes)
        2048
    """
    scheme = _k_format(format)
    _check_row_count(count)
    if not data or len(data) % (count * scheme.block_bytes):
        raise GizquantError(f"{len(data)} bytes are not {count} rows of {scheme.kind} blocks")
    codes, scale_arrays = scheme.split_blocks(jnp.frombuffer(data, jnp.uint8).reshape(count, -1))
    q = from_rows(scheme, View(codes.shape, (1,)), np.dtype(np.float32), codes, scale_arrays)
    q = ops.relayout(q, TILE_LAYOUT)
    return KPacked(
        codes=_leaf_bytes(q, "codes"),
        scales=_leaf_bytes(q, "scales", "mins"),
        subs=_leaf_bytes(q, "subs"),
    )


def k_value(format: FormatLike, block: KPacked, row: int, col: int, code: int) -> float:
    """The weight that a code would stand for at one place in a row-block.

    Args:
        format: k4 or k6.
        block: As `k_packed` gives it.
        row: From 0 to 15.
        col: The input.
        code: Unsigned, as GGUF stores it.

    Returns:
        The code's level, with the scales of that place applied.

    Raises:
        GizquantError: For any other format, or a place outside the row-block.

    Example:
        >>> data = bytes(192) + bytes([3] * 16) + np.float16(0.5).tobytes()  # One Q6_K block.
        >>> gq.rowblocks.k_value("k6", gq.rowblocks.k_packed(data, 1, "k6"), 0, 7, code=34)
        3.0
    """
    scheme = _k_format(format)
    float_arrays = 2 if scheme.has_mins else 1
    floats = np.frombuffer(block.scales, np.float16).reshape(float_arrays, -1, tiles.ROWS)
    subs = np.frombuffer(block.subs, scheme.scale_specs["subs"].dtype).reshape(-1, tiles.ROWS)
    inputs = floats.shape[1] * scheme.superblock_size
    if not (-tiles.ROWS <= row < tiles.ROWS and -inputs <= col < inputs):
        raise GizquantError(f"({row}, {col}) is outside a row-block of {tiles.ROWS} x {inputs}")
    scale_arrays = dict(zip(scheme.scale_specs, [*floats, subs], strict=True))
    all_factors = xla.factors(scheme, jax.device_put(scale_arrays), inputs)
    factors = [factor[col // scheme.group_size, row] for factor in all_factors]
    return float(scheme.apply_factors(jnp.float32(code - scheme.zero_code), *factors))


def host_weights(q: Quantized) -> np.ndarray:
    """A W4 weight's INT8 grid, as floats on the host. Each output still lacks its `q.scale`.

    It takes inputs as `int8_rows` gives them, as gizml:quant's `hostWeights` does.

    Args:
        q: A weight in w4 or one of its relatives.

    Returns:
        float32 `[..., outputs, inputs]`, with any inputs that were added to fill a rotation.

    Raises:
        GizquantError: If the format has no INT8 grid.

    Example:
        >>> q, x = gq.encode(jnp.ones((16, 256)), "w4"), jnp.ones(256)
        >>> codes, scale = gq.int8_rows(x)
        >>> y = gq.rowblocks.host_weights(q) @ codes * scale * q.scale
        >>> round(float(y.mean()) / 256, 1)
        1.0
    """
    return np.asarray(ops.decode_int8(q), np.float32)
