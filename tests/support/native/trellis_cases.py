"""Calls of the trellis kernels, each with what it should give."""

import functools

import jax
import numpy as np

from gizquant_jax._backends.native import trellis
from gizquant_jax._formats import trellis_search
from gizquant_jax._formats.trellis import Trellis
from tests.support import trellis_oracle
from tests.support.helpers import gaussian, random_weight
from tests.support.native.cases import Case

_EXL3 = [f"exl3:width={width}" for width in (1, 3, 8)]
FORMATS = ["t2", "t3", "t4", "t5", "t6", *_EXL3, "exl3:codebook=mcg", "exl3:width=7:codebook=3inst"]


def _products(q, counts):
    levels = trellis_oracle.levels_of(q).astype(float)
    stack_of_one = jax.tree.map(lambda leaf: np.asarray(leaf)[None], q)
    for count in counts:
        x = gaussian(1, count, q.padded[1])
        call = trellis.linear_call(x, stack_of_one)
        yield Case(f"{q.scheme}{q.shape}, {count} tokens", call, x[0] @ levels.T, 1e-6)


def products(format):
    return list(_products(random_weight(format, 100, 150), [1, 19]))


def products_of_sizes():
    """Each count of tokens that has its own microkernel, and sizes that take several tasks."""
    return [
        *_products(random_weight("t4", 64, 64), [2, 3, 6, 12, 263]),
        *_products(random_weight("t3", 2500, 256), [1, 40]),
    ]


@functools.cache
def search(bits):
    """A call with ordinary rings, a ring of ties and one that clips; and the codes of XLA."""
    targets = np.round(520 * gaussian(5, 256))
    targets[3], targets[4] = 0, np.sign(targets[4]) * 2048
    levels = 4 * np.asarray(jax.jit(Trellis(bits).every_level)())
    wanted = jax.jit(trellis_search.search, static_argnums=2)(targets, levels, bits)
    return trellis.search_call(targets, levels, bits), np.asarray(wanted)[None]
