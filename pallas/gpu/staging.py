"""Bringing a few tokens' activations to the matrix cores, without a launch of their own.

The product's threads load them, round them to bfloat16, rotate them, and store them as its right
operand. A warp takes one token's block of 128 at a time, and lane `l` has inputs `4l` to `4l + 3`.

Hadamard's matrix of 128 is the Kronecker product of those of 8 and of 16. So a block, seen as
8 x 16, is rotated by two `mma`, one along each axis.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from gizquant_jax import rotation
from gizquant_jax._core.packing import BLOCK_SIZE
from gizquant_jax.pallas import common
from gizquant_jax.pallas.common import Ref
from gizquant_jax.pallas.gpu import assembly, launch
from gizquant_jax.pallas.gpu.assembly import LANES, WARPS, Address
from gizquant_jax.pallas.gpu.launch import SWIZZLE_BYTES, TILE_ROWS
from gizquant_jax.pallas.gpu.matrix_cores import BFLOAT16_MMA
from gizquant_jax.pallas.gpu_target import GpuTarget

MAX_TOKENS = 16
"""Every program rotates all tokens again. For more than these, a separate launch is cheaper."""

ROTATION_GAIN = BLOCK_SIZE**0.5
"""The rotation's entries are taken as 1 and -1, so its results are too large by this factor."""

_LANE_INPUTS = BLOCK_SIZE // LANES
_SIGN_BIT = 0x8000


def _left_operand(matrix: np.ndarray) -> np.ndarray:
    """A 16 x 16 matrix as the four registers of each lane that `mma` takes: uint32 `[4, 32]`."""
    pairs = np.ascontiguousarray(matrix.astype(jnp.bfloat16)).view(np.uint32)
    return pairs.reshape(2, 8, 2, 4).transpose(2, 0, 1, 3).reshape(4, LANES)


def rotation_constants(target: GpuTarget) -> np.ndarray:
    """Each lane's constants, uint32 `[10, 32]`: the signs of its inputs, then both matrices.

    The interpreter gets the whole matrix of signs instead.
    """
    if target.interpret:
        return common.sign_matrix(rotation.signed_hadamard())[0]
    sign_bits = np.where(rotation.signs() < 0, _SIGN_BIT, 0).astype(np.uint16)
    signs = sign_bits.view(np.uint32).reshape(LANES, 2).T
    # A lane's four values are the rows 2t, 2t + 1, 2t + 8 and 2t + 9 of `mma`'s right operand.
    inputs = np.arange(16).reshape(4, 2, 2).swapaxes(0, 1).ravel()
    within_16 = np.sign(rotation.hadamard(16))[np.ix_(inputs, inputs)]
    # The first product leaves its result transposed, in two halves of 8 rows.
    across_16 = np.kron(np.eye(2), np.sign(rotation.hadamard(8)))
    return np.concatenate([signs, _left_operand(within_16), _left_operand(across_16)])


def _to_pairs(values: list[Array]) -> list[Array]:
    """float32 lane arrays, rounded to bfloat16 two by two."""
    return [
        assembly.instruction("cvt.rn.bf16x2.f32 $0, $2, $1;", [jnp.uint32], even, odd)[0]
        for even, odd in zip(values[::2], values[1::2], strict=True)
    ]


def _widen_float16(pair: Array) -> list[Array]:
    halves = [(pair >> shift).astype(jnp.uint16) for shift in (0, 16)]
    return [lax.bitcast_convert_type(half, jnp.float16).astype(jnp.float32) for half in halves]


def _rotate(pairs: list[Array], constants: list[Array]) -> list[Array]:
    signs, matrices = constants[:2], (constants[2:6], constants[6:])
    pairs = [pair ^ sign for pair, sign in zip(pairs, signs, strict=True)]
    zeros = [assembly.full(0, jnp.float32)] * 4
    for matrix in matrices:
        sums = assembly.instruction(BFLOAT16_MMA, [jnp.float32] * 4, *matrix, *pairs, *zeros)
        pairs = _to_pairs(sums)
    return pairs


@dataclasses.dataclass(frozen=True)
class Staging:
    """Moves chunks of `x_ref`, `[tokens, columns]`, into `x_smem`, by way of registers.

    Rows of `x_smem` past the last token may hold garbage, which reaches only sums that are dropped.
    """

    target: GpuTarget
    x_ref: Ref
    x_smem: Ref
    constants: list[Array] | None
    """`rotation_constants`, if the activations are to be rotated."""

    @classmethod
    def begin(cls, target: GpuTarget, x_ref: Ref, x_smem: Ref, constants_ref: Ref) -> "Staging":
        if constants_ref is None or target.interpret:
            return cls(
                target, x_ref, x_smem, None if constants_ref is None else [constants_ref[...]]
            )
        constants = []
        for register in range(constants_ref.shape[0]):
            address = Address(constants_ref, assembly.lane_index() + register * LANES, unit=4)
            constants += assembly.instruction("ld.global.nc.b32 $0, [$1];", [jnp.uint32], address)
        return cls(target, x_ref, x_smem, constants)

    def _places(self) -> list[tuple[int, int]]:
        """For each turn that the warps take together, their first token and their block."""
        first_tokens = range(0, self.x_ref.shape[0], WARPS)
        blocks = range(self.x_smem.shape[1] // BLOCK_SIZE)
        return [(first_token, block) for first_token in first_tokens for block in blocks]

    def load(self, chunk: Array) -> Any:
        """Start loading a chunk into registers. Nothing waits for them before `store`."""
        (tokens, columns), inputs = self.x_ref.shape, self.x_smem.shape[1]
        if self.target.interpret:
            return self.x_ref[:, pl.ds(chunk * inputs, inputs)]
        itemsize = self.x_ref.dtype.itemsize
        text, results = "ld.global.nc.v2.b32 {$0, $1}, [$2];", [jnp.dtype(jnp.uint32)] * 2
        if self.x_ref.dtype == jnp.float32:
            text, results = "ld.global.nc.v4.f32 {$0, $1, $2, $3}, [$4];", [self.x_ref.dtype] * 4
        column = chunk.astype(jnp.uint32) * inputs + assembly.lane_index() * _LANE_INPUTS
        loaded = []
        for first_token, block in self._places():
            warp = assembly.warp_index()
            if first_token + WARPS > tokens:  # Spare warps take the last token again.
                warp = jnp.minimum(warp, tokens - 1 - first_token)
            offset = (first_token * columns + block * BLOCK_SIZE) * itemsize
            address = Address(self.x_ref, warp * columns + column, itemsize, offset)
            loaded.append(assembly.instruction(text, results, address))
        return loaded

    def store(self, loaded: Any) -> None:
        """Put the result of `load` into shared memory. Other threads may not see it yet."""
        if self.target.interpret:
            return self._store_in_plain_jax(loaded)
        row_bytes = 2 * self.x_smem.shape[1]
        lane = assembly.lane_index()
        for (first_token, block), values in zip(self._places(), loaded, strict=True):
            if self.x_ref.dtype == jnp.float16:
                values = [half for pair in values for half in _widen_float16(pair)]
            pairs = values if self.x_ref.dtype == jnp.bfloat16 else _to_pairs(values)
            if self.constants is not None:
                pairs = _rotate(pairs, self.constants)
            # Two lanes fill a piece of 16 bytes, and a block fills a row of two tiles.
            row = assembly.warp_index() + first_token % TILE_ROWS
            start = launch.swizzled_offset(row, lane >> 1, row_bytes) + (lane & 1) * 8
            offset = (first_token // TILE_ROWS * row_bytes + 2 * block * SWIZZLE_BYTES) * TILE_ROWS
            address = Address(self.x_smem, start, offset=offset, swizzled=True)
            assembly.instruction("st.shared.v2.b32 [$0], {$1, $2};", [], address, *pairs)
        return None

    def _store_in_plain_jax(self, x: Array) -> None:
        x = x.astype(jnp.bfloat16)
        if self.constants is not None:
            [signs] = self.constants
            blocks = x.reshape(-1, BLOCK_SIZE).astype(jnp.float32)
            x = (blocks @ signs.astype(np.float32)).reshape(x.shape).astype(jnp.bfloat16)
        self.x_smem[...] = jnp.pad(x, ((0, self.x_smem.shape[0] - len(x)), (0, 0)))
