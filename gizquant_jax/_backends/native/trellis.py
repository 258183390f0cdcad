"""Viterbi's search and the product with a trellis's levels, in the terms of `cpp/trellis.h`."""

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from gizquant_jax._backends.native.library import Call
from gizquant_jax._backends.native.linear import bounds_of, one_stack_axis
from gizquant_jax._core.token_groups import Groups
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.trellis import RingFormat


def unsupported(scheme: Format) -> str | None:
    """Why the product does not take this two-sided format, if it does not."""
    return None if isinstance(scheme, RingFormat) else f"the {scheme.name} are decoded already"


def search_call(targets: Array, levels: Array, bits: int) -> Call:
    """The codes `[1, rings, 256]` that `trellis_search.search` finds."""
    by_oldest_code = levels.reshape(1, 1 << bits, -1)
    codes = ShapeDtypeStruct((1, *targets.shape), jnp.int32)
    return Call("viterbi", [targets[None], by_oldest_code], [codes], [bits])


def search(targets: Array, levels: Array, bits: int) -> Array:
    [codes] = search_call(targets, levels, bits).run()
    return codes[0]


def linear_call(x: Array, q: Quantized, groups: Groups = None) -> Call:
    """float32 `[stack, tokens, rows]` for `x` of `[stack, tokens, columns]`, both rotated."""
    scheme = q.scheme
    assert isinstance(scheme, RingFormat)
    result = ShapeDtypeStruct((*x.shape[:2], q.padded[0]), np.float32)
    operands = [x, one_stack_axis(q).words, bounds_of(groups)]
    return Call("trellis_linear", operands, [result], [scheme.bits, scheme.window, *scheme.hash])
