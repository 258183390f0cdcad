"""A format that codes two inputs together, as a user might write one."""

import dataclasses

import jax.numpy as jnp
import numpy as np

import gizquant_jax as gq
from gizquant_jax._core import packing
from gizquant_jax._formats.decoding import ScaleSpec

_INDEX = np.arange(256)
_RADIUS = 1.4 * np.sqrt(-2 * np.log(1 - (_INDEX + 0.5) / 256))
POINTS = np.float32(_RADIUS * [np.cos(2.4 * _INDEX), np.sin(2.4 * _INDEX)]).T


@dataclasses.dataclass(frozen=True)
class Pairs(gq.Format):
    """Each two inputs share an 8-bit index, of which each holds a nibble."""

    name = "pairs"
    bits = 4
    vector_size = 2

    @property
    def scale_specs(self):
        return {"scales": ScaleSpec(jnp.float32)}

    def fit_scales(self, values, fixed_leaves, importance):
        return {"scales": values.reshape(len(values), -1, 128).std(axis=-1)}

    def quantize_block(self, targets, factors, codebook, threshold):
        pairs = (targets / factors[0]).reshape(-1, 1, 2)
        index = ((pairs - POINTS) ** 2).sum(axis=-1).argmin(axis=-1)
        codes = jnp.stack([index & 15, index >> 4], axis=-1).reshape(targets.shape)
        values = jnp.asarray(POINTS)[index].reshape(targets.shape) * factors[0]
        return codes.astype(jnp.uint32), values

    def decode_block(self, words, factors, codebook):
        codes = packing.unpack(words, self.bits)
        pairs = jnp.asarray(POINTS)[codes[0::2] | codes[1::2] << 4]
        return pairs.swapaxes(1, 2).reshape(codes.shape) * jnp.repeat(factors[0], 128, axis=0)
