"""Viterbi's search and the product with a trellis's levels, in the terms of `cpp/trellis.cc`."""

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from gizquant_jax._backends.native.library import Call
from gizquant_jax._backends.native.linear import one_stack_axis
from gizquant_jax._core.token_groups import Groups
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.levels import TrellisLevels
from gizquant_jax._formats.quantized import Quantized


def unsupported(scheme: Format) -> str | None:
    """Why the product does not take this two-sided format, if it does not."""
    return None if scheme.decoding.is_trellis else f"the {scheme.name} are decoded already"


def search_call(targets: Array, levels: Array, bits: int) -> Call:
    """The codes `[1, rings, 256]` that `trellis_search.search` finds."""
    by_oldest_code = levels.reshape(1, 1 << bits, -1)
    codes = ShapeDtypeStruct((1, *targets.shape), jnp.int32)
    operands = {"targets": targets[None], "levels": by_oldest_code}
    return Call("viterbi", operands, {"codes": codes}, {"bits": bits})


def search(targets: Array, levels: Array, bits: int) -> Array:
    [codes] = search_call(targets, levels, bits).run()
    return codes[0]


def linear_call(x: Array, q: Quantized, groups: Groups = None) -> Call:
    """float32 `[stack, tokens, rows]` for `x` of `[stack, tokens, columns]`, both rotated."""
    levels = q.scheme.decoding.levels
    assert isinstance(levels, TrellisLevels)
    bounds = None if groups is None else groups.bounds
    operands = {"x": x, "codes": one_stack_axis(q).words, "bounds": bounds}
    options: dict[str, int | str] = {
        "bits": q.scheme.bits,
        "window": levels.window,
        "mixing": levels.hash.mixing.name.lower(),
        "multiplier": levels.hash.multiplier,
        "increment": levels.hash.increment,
    }
    y = ShapeDtypeStruct((*x.shape[:2], q.padded[0]), jnp.float32)
    return Call("trellis_linear", operands, {"y": y}, options)
