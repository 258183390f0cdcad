"""Calls of the native library, each with what XLA's reference makes of the same operands."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import gizquant_jax as gq
from gizquant_jax._backends.native import encode, linear
from gizquant_jax._backends.native.library import Call
from gizquant_jax._core import packing
from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.narrow_floats import E4M3
from gizquant_jax._core.token_groups import TokenGroups
from gizquant_jax._encoding import block_feedback
from gizquant_jax._formats import unpacked
from gizquant_jax._formats.activations import with_int8_codebook
from gizquant_jax._formats.base import TENSOR_SCALE
from gizquant_jax._formats.registry import spell
from gizquant_jax._formats.scalar import ScalarFormat
from gizquant_jax._ops.definitions import MatmulOp, as_matrix
from tests.support.helpers import distance, formats_of, gaussian, random_weight, weight

OPTIONS = [
    "q4:mirrored=false",
    "q6:mirrored=false",
    "w4:group_size=4:rotation_size=16",
    "w4:group_size=48:rotation_size=64",
    "w4:group_size=64:group_dtype=float32",
    "w4:correction_dtype=bfloat16",
    "w6:has_codebook=true",
    "w3:has_codebook=false",
    "int8_tensorwise:rotation_size=none",
    "int4:block_size=none:scale_dtype=float16",
    "int4:block_size=1",
    "int8:block_size=24:zero_points=integer",
    "uint4:block_size=256:zero_points=float:scale_dtype=bfloat16",
    "uint8:zero_points=none",
    "affine:code_bits=3:block_size=16:zero_points=packed:scale_dtype=float16",
    "affine:code_bits=7:block_size=none:zero_points=none:rotation_size=64",
    "affine:code_bits=8:scale_dtype=bfloat16",
    "mxfp4:block_size=128",
    "fp8:element=e5m2:block_size=none",
]
"""Each of these takes a branch of the kernels that no format takes by default."""
FORMATS = [*formats_of(ScalarFormat), *OPTIONS]

# With INT8, a sum in another order may move an activation to the next step.
TOLERANCES = {"float32": 2e-6, "int8": 1e-3, "bfloat16": 8e-3}


class Case(NamedTuple):
    name: str
    call: Call
    wanted: np.ndarray
    tolerance: float

    def failure(self, results):
        """What is wrong with these results, or None."""
        found = np.concatenate(results, axis=-1)[0, :, : self.wanted.shape[1]]
        if not np.array_equal(np.isnan(found), np.isnan(self.wanted)):
            return f"{self.name}: NaN in other places than the reference"
        if self.tolerance == 0:
            is_exact = np.array_equal(found, self.wanted, equal_nan=True)
            return None if is_exact else f"{self.name}: not exact"
        error = distance(np.nan_to_num(found), np.nan_to_num(self.wanted))
        return None if error <= self.tolerance else f"{self.name}: off by {error:.2g}"


def values_of(q):
    """The matrix with its padding, which a rotation mixes with the rest."""
    return np.asarray(gq.decode(as_matrix(q), "float32", "xla"), np.float64)


def int8_product(x, q):
    """The product of padded `x` with INT8 activations. NumPy spares it a program of its own."""
    decoding = q.scheme.decoding
    rotation = np.eye(1) if q.scheme.rotation is None else np.float64(q.scheme.rotation)
    rotated = x.reshape(-1, len(rotation)) @ rotation.T
    sharing = q.scheme.group_size if q.scheme.group_size in (16, 32, 64) else 128
    blocks = rotated.reshape(-1, x.shape[1] if decoding.on_int8_grid else sharing)
    scales = np.maximum(np.abs(blocks).max(axis=-1, keepdims=True) / 127, 1e-300)
    rounded = (np.rint(blocks / scales) * scales).reshape(rotated.shape) @ rotation
    q, gain = with_int8_codebook(q)
    return rounded.reshape(x.shape) @ values_of(q).T * (1 if gain is None else float(gain))


def cases_for(q, x, counts, modes=tuple(TOLERANCES)):
    """The products of `q` with the first rows of `x`, for each count of them."""
    stack_of_one = jax.tree.map(lambda leaf: np.asarray(leaf)[None], q)
    padded = np.pad(x, [(0, 0), (0, q.padded[1] - x.shape[1])])[None]
    exact = padded[0] @ values_of(q).T
    for mode in modes:
        int8 = mode == "int8" and "correction" not in q.scale_arrays
        wanted = (int8_product(padded[0], q) if int8 else exact)[:, : q.shape[0]]
        product = MatmulOp(scheme=q.scheme, layout=q.layout, int8=int8, bfloat16=True)
        typed = padded.astype(jnp.bfloat16 if mode == "bfloat16" else np.float32)
        call = product.native_call(typed, stack_of_one)
        for count in counts:
            first_tokens = call._replace(
                operands=call.operands | {"x": np.asarray(call.operands["x"])[:, :count]},
                results={"y": jax.ShapeDtypeStruct((1, count, q.padded[0]), np.float32)},
            )
            name = f"{spell(q.scheme)}{q.shape}, {count} tokens of {mode}"
            yield Case(name, first_tokens, wanted[:count], TOLERANCES[mode])


@functools.cache
def of_format(format):
    """Rows and inputs that end within a panel and a block, for one token and for several."""
    q = random_weight(format, 300, 600)
    return list(cases_for(q, gaussian(7, q.shape[1]), [1, 7]))


@functools.cache
def of_sizes():
    """Each count of tokens that has its own microkernel, and sizes that take tiles and threads."""
    return [
        *cases_for(random_weight("q4", 5, 100), gaussian(26, 100), range(2, 27)),
        *cases_for(random_weight("q4", 150, 128), gaussian(263, 128), [263]),
        *cases_for(random_weight("k6", 4200, 768), gaussian(2, 768), [1, 2], ["float32"]),
        # Tokens that the threads share out, and tiles of more than one chunk.
        *cases_for(random_weight("q4", 20, 128), gaussian(601, 128), [601], ["float32", "int8"]),
        *cases_for(random_weight("q4", 2560, 256), gaussian(1, 256), [1], ["int8"]),
        *cases_for(random_weight("q6", 512, 256), gaussian(1, 256), [1], ["int8"]),
        *cases_for(random_weight("k4", 600, 512), gaussian(1, 512), [1], ["int8"]),
        *of_slices(),
        *of_greatest_sums(),
        *of_cast_superblock_scales(),
        of_experts(),
        *of_parts(),
        *of_dense_weights(),
    ]


def of_slices():
    """GEMVs that are cut into two slices of unequal length, and into four."""
    for format, rows, inputs in [("q4", 576, 640), ("w4", 400, 768), ("k6", 1100, 1280)]:
        q = random_weight(format, rows, inputs)
        yield from cases_for(q, gaussian(1, inputs), [1], ["float32", "int8"])


def of_greatest_sums():
    """A row has one code throughout, and every input rounds to 127 or every one to -127.

    The GEMVs keep sums in 16 bits for as long as even these fit.
    """
    of_16_inputs = [f"affine:code_bits={bits}:block_size=16" for bits in (4, 5, 8)]
    of_32_inputs = [f"affine:code_bits={bits}:block_size=32" for bits in (2, 3, 6)]
    named = ["q4", "q6", "k4", "k5", "k6", "q2_k", "q3_k", "q4_0", "q5_0", "q8_0", "iq4_nl", "int4"]
    for format in [*named, *of_16_inputs, *of_32_inputs]:
        q = random_weight(format, 16, 256)
        count = 1 << q.scheme.bits
        extremes = np.resize([0, count // 2 - 1, count // 2, count - 1], (256, 16))
        q = q.replace(codes=np.asarray(packing.pack(extremes, q.scheme.bits)))
        rotation = np.eye(1) if q.scheme.rotation is None else np.asarray(q.scheme.rotation)
        x = np.float32(np.ones((256 // len(rotation), len(rotation))) @ rotation).reshape(1, 256)
        for sign in (1, -1):
            yield from cases_for(q, sign * x, [1], ["int8"])


def of_cast_superblock_scales():
    """The GEMV reads sub-scales itself only beside float16 scales, and a user may cast those."""
    q = random_weight("k4", 20, 256)
    for name in ("scales", "mins"):
        cast = q.replace(**{name: np.float32(q.scale_arrays[name])})
        yield from cases_for(cast, gaussian(1, 256), [1], ["int8"])


def of_parts():
    """Three weights in one call, each with a codebook of its own."""
    parts = [random_weight("q4", rows, 256) for rows in (576, 16, 208)]
    parts = [
        q.replace(codebook=np.asarray(q.codebook)[:: -1 if index == 1 else 1])
        for index, q in enumerate(parts)
    ]
    stacks = jax.tree.map(lambda leaf: np.asarray(leaf)[None], parts)
    for x in (gaussian(1, 256), gaussian(9, 256)):
        call = MatmulOp(scheme=parts[0].scheme, layout="cpu", int8=True).native_call_for_all(
            x[None], stacks
        )
        wanted = np.concatenate([int8_product(x, q) for q in parts], axis=1)
        yield Case(f"parts, {len(x)} tokens of int8", call, wanted, TOLERANCES["int8"])


def of_dense_weights():
    """Tokens, rows and inputs that fill no whole step of the kernel."""
    for dtype, rows, columns in [(jnp.bfloat16, 500, 301), (np.float16, 7, 5)]:
        x, w = gaussian(1, 9, columns), gaussian(1, rows, columns, seed=1).astype(dtype)
        wanted = x[0] @ np.float64(w[0]).T
        yield Case(f"dense {w.dtype}", linear.dense_call(x, w), wanted, TOLERANCES["float32"])


def of_experts():
    """Three experts, of which the second has no token."""
    q, x = random_weight("k4", 32, 256), gaussian(1, 6, 256)
    experts = jax.tree.map(lambda leaf: np.stack([leaf, 0 * leaf, np.roll(leaf, 1, -1)])[None], q)
    groups = TokenGroups(np.array([[[0, 1], [1, 1], [1, 6]]], np.int32))
    call = MatmulOp(scheme=q.scheme, layout=q.layout).native_call(x, experts, groups)
    of_first = x[0] @ values_of(q).T
    wanted = np.concatenate([of_first[:1], np.roll(of_first[1:], 1, -1)])
    return Case("k4 experts", call, wanted, TOLERANCES["float32"])


@functools.cache
def of_encoded_multipliers():
    """Random multipliers always need clamping, and an encoder's never do."""
    weights = [weight(format, 40) for format in ("w4", "w5")]
    return [case for q in weights for case in cases_for(q, gaussian(1, 256), [1], ["float32"])]


@functools.cache
def of_nans():
    """A NaN in a token spoils just that token, and one in a scale just that row."""
    cases = []
    for format, side in [("q4", "scales"), ("w4", "groups"), ("k6", "scales")]:
        q, x = random_weight(format, 20, 256), gaussian(3, 256)
        spoiled = np.array(q.scale_arrays[side])
        spoiled[0, 3] = np.nan
        cases += cases_for(q.replace(**{side: spoiled}), x, [1, 3], ["float32", "bfloat16"])
        x[0, 200] = np.nan
        cases += cases_for(q, x, [1, 3])
    return cases


@functools.cache
def of_every_byte():
    """Row `n` has the byte `n` as its codes or its scale, and has to come out exactly."""
    every_byte, cases = np.arange(256, dtype=np.uint8)[:, None], []
    ones, e2m1_ones = np.ones((256, 1), np.float32), np.full((256, 128), 2, np.uint8)
    for format, codes, scale_arrays in [
        ("fp8", every_byte.repeat(128, axis=1), {"scales": ones}),
        ("fp8:element=e5m2", every_byte.repeat(128, axis=1), {"scales": ones}),
        # Arithmetic takes the first scale for zero.
        ("mxfp4:block_size=128", e2m1_ones, {"scales": every_byte.clip(1)}),
        ("nvfp4:block_size=128", e2m1_ones, {"scales": every_byte.view(E4M3), TENSOR_SCALE: ones}),
    ]:
        scheme, view = gq.formats.parse_format(format), View((256, 128), (1,))
        q = unpacked.from_rows(scheme, view, np.dtype("float32"), codes, scale_arrays)
        x = np.full((2, 128), 1 / 128, np.float32)
        if (
            scheme.bits == 4
        ):  # Where the scale is least, its product with a small input would vanish.
            x = np.eye(2, 128, dtype=np.float32)
        cases += [case._replace(tolerance=0) for case in cases_for(q, x, [1, 2], ["float32"])]
    return cases


def encodings():
    """Calls of the encoder: each width, dtype and order of axes, with ragged edges and a NaN.

    Each comes without error feedback, and with it.
    """
    x = gaussian(1, 3, 200, 128) * np.exp(gaussian(128, seed=1))
    feedback = block_feedback.prepare_for_native(x.mT @ x, gq.formats.Codebook(4), 300)
    for bits, dtype, input_axis in [
        (2, jnp.float16, 1),
        (3, jnp.bfloat16, 0),
        (4, np.float32, 1),
        (5, np.float32, 0),
        (6, jnp.bfloat16, 1),
    ]:
        scheme, book = gq.formats.Codebook(bits).with_codebook(None)
        w = gaussian(1, 70, 300).astype(dtype)
        w[0, 5, 5], w[0, 9] = np.nan, 0
        w = w if input_axis else w.mT
        for given in (None, feedback):
            yield encode.call(w, book[None], scheme, View(w.shape[1:], (input_axis,)), given)
