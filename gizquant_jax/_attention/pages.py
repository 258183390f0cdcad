"""The arrays of a KV cache, and how tokens get into them. `cpp/kv_cache.cc` does the same.

Each head keeps its latest 64 tokens exact, in a *ring* where a token's slot is its position modulo
64. Whenever the ring holds a whole *page* of 64 positions, that page is packed. So the cache does
not depend on how a sequence was cut into appends. The first 4 tokens draw much of the attention and
are unlike all others, so they stay exact too.

To pack a page, each channel of its keys is given a mean of 0 and a spread of 1, which removes their
offsets and outlier channels. Each key and value is then rotated, and rounded with its own scale.

Keys are stored as `[channels, tokens]`, and values as `[tokens, channels]`.
"""

import dataclasses
import math
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from gizquant_jax import rotation, tiles
from gizquant_jax._core.numbers import ceil_div
from gizquant_jax._formats.scale_search import divide

CacheFormat = Literal["q8", "q4", "bfloat16", "float32"]

PAGE_TOKENS = 64
FIRST_TOKENS = 4
_CHANNEL_MULTIPLE = 16
_WIDEST_ROTATION = 128


class Storage(NamedTuple):
    """bfloat16 numbers are held as uint16, since XLA's CPU would convert an array to update it."""

    pages: Array
    """`[batch, heads, pages, n]`: keys and then values. A q8 code is its level plus 128. In q4, the
    bytes' low halves have the first half of the keys or values, and their high halves the rest."""
    factors: Array | None
    """`[batch, heads, pages, n]`, in a packed format: the fields of `Factors`, in their order."""
    exact: Array
    """`[batch, heads, n]`: the ring's keys and values, and then those of the first tokens."""
    counts: Array
    """int32 `[batch, 2]`: each sequence's length, and the padding after its last tokens."""


class Factors(NamedTuple):
    """The first two have a number for each token of a page, and the others one for each channel."""

    key_scales: Array
    value_scales: Array
    key_means: Array
    key_spreads: Array


class Tokens(NamedTuple):
    """float32 `[..., tokens, channels]`."""

    keys: Array
    values: Array


@dataclasses.dataclass(frozen=True)
class Geometry:
    format: CacheFormat
    capacity: int
    head_size: int
    value_size: int

    @property
    def is_packed(self) -> bool:
        return self.format in ("q8", "q4")

    @property
    def key_channels(self) -> int:
        return tiles.round_up(self.head_size, _CHANNEL_MULTIPLE)

    @property
    def value_channels(self) -> int:
        return tiles.round_up(self.value_size, _CHANNEL_MULTIPLE)

    @property
    def exact_dtype(self) -> type:
        return np.float32 if self.format in ("q8", "float32") else np.uint16

    def shapes(self, batch: int, heads: int) -> dict[str, ShapeDtypeStruct]:
        """The arrays of `Storage`. A last page that cannot fill up needs no room."""
        channels = self.key_channels + self.value_channels
        pages = batch, heads, max(self.capacity // PAGE_TOKENS, 1)
        width = PAGE_TOKENS * channels // (2 if self.format == "q4" else 1)
        exact = batch, heads, (PAGE_TOKENS + FIRST_TOKENS) * channels
        shapes = {
            "pages": ShapeDtypeStruct(
                (*pages, width), np.uint8 if self.is_packed else self.exact_dtype
            ),
            "exact": ShapeDtypeStruct(exact, self.exact_dtype),
            "counts": ShapeDtypeStruct((batch, 2), np.int32),
        }
        if self.is_packed:
            factors = 2 * (PAGE_TOKENS + self.key_channels)
            shapes["factors"] = ShapeDtypeStruct((*pages, factors), np.uint16)
        return shapes


def _floats(stored: Array) -> Array:
    return stored.view(jnp.bfloat16).astype(jnp.float32) if stored.dtype == np.uint16 else stored


def _stored(values: Array, dtype: type) -> Array:
    return values.astype(jnp.bfloat16).view(np.uint16) if dtype == np.uint16 else values


def _to_bfloat16(values: Array) -> Array:
    """Still float32. XLA may skip a cast that the next one undoes, but not this."""
    return lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)


def _flat(tokens: Tokens) -> Array:
    return jnp.concatenate([lax.collapse(part, -2) for part in (tokens.keys.mT, tokens.values)], -1)


def _unflattened(flat: Array, geometry: Geometry) -> Tokens:
    count = flat.shape[-1] // (geometry.key_channels + geometry.value_channels)
    keys, values = jnp.split(flat, [count * geometry.key_channels], axis=-1)
    leading = flat.shape[:-1]
    return Tokens(keys.reshape(*leading, -1, count).mT, values.reshape(*leading, count, -1))


def rotated(values: Array, inverse: bool = False) -> Array:
    """Along the last axis, in blocks of the largest power of 2 that divides it."""
    size = math.gcd(values.shape[-1], _WIDEST_ROTATION)
    matrix = rotation.hadamard(size) * rotation.signs()[:size]
    return rotation.transform(values, matrix.T if inverse else matrix)


def _q4_levels(codes: Array) -> Array:
    """A cubic that is close to the best 16 levels for a Gaussian, and needs no lookup."""
    distance = codes - 7.5
    return distance * (0.25 + 0.00195 * distance * distance)


def _rounded(vectors: Array, format: CacheFormat) -> tuple[Array, Array]:
    """The codes of vectors along the last axis, and the scale of each."""
    if format == "q8":
        # A CPU's `max` may drop a NaN, and the sum keeps it.
        scales = _to_bfloat16(jnp.abs(vectors).max(axis=-1) / 127 + (0 * vectors).sum(axis=-1))
        return jnp.rint(divide(vectors, scales[..., None])).clip(-127, 127) + 128, scales
    energies = jnp.square(vectors).mean(axis=-1)
    targets = divide(vectors, jnp.sqrt(energies)[..., None])
    levels = _q4_levels(jnp.arange(16))
    codes = (targets[..., None] > (levels[1:] + levels[:-1]) / 2).sum(axis=-1)
    # This scale keeps a vector's norm. The least-squares one would shrink every score.
    return codes, jnp.sqrt(energies / jnp.square(_q4_levels(codes)).mean(axis=-1))


def _packed(page: Tokens, geometry: Geometry) -> tuple[Array, Array]:
    """The rows of `Storage.pages` and of `Storage.factors`."""
    means = _to_bfloat16(page.keys.mean(axis=-2))
    centred = page.keys - means[..., None, :]
    spreads = _to_bfloat16(jnp.sqrt(jnp.square(centred).mean(axis=-2)))
    keys, key_scales = _rounded(rotated(divide(centred, spreads[..., None, :])), geometry.format)
    values, value_scales = _rounded(rotated(page.values), geometry.format)
    codes = _flat(Tokens(keys, values)).astype(np.uint8)
    if geometry.format == "q4":
        parts = jnp.split(codes, [PAGE_TOKENS * geometry.key_channels], axis=-1)
        halves = [jnp.split(part, 2, axis=-1) for part in parts]
        codes = jnp.concatenate([low | high << 4 for low, high in halves], axis=-1)
    factors = jnp.concatenate(Factors(key_scales, value_scales, means, spreads), axis=-1)
    return codes, _stored(factors, np.uint16)


def levels_of(pages: Array, geometry: Geometry) -> Tokens:
    """What some rows of `Storage.pages` hold, before any factor or rotation is undone."""
    if geometry.format == "q4":
        parts = jnp.split(pages, [PAGE_TOKENS * geometry.key_channels // 2], axis=-1)
        halves = [half for part in parts for half in (part & 15, part >> 4)]
        return _unflattened(
            _q4_levels(jnp.concatenate(halves, axis=-1).astype(np.float32)), geometry
        )
    flat = pages.astype(np.float32) - 128 if geometry.format == "q8" else _floats(pages)
    return _unflattened(flat, geometry)


def factors_of(rows: Array, geometry: Geometry) -> Factors:
    ends = np.cumsum([PAGE_TOKENS, PAGE_TOKENS, geometry.key_channels])
    return Factors(*jnp.split(_floats(rows), ends, axis=-1))


def ring_and_first_tokens(exact: Array, geometry: Geometry) -> tuple[Tokens, Tokens]:
    end_of_ring = PAGE_TOKENS * (geometry.key_channels + geometry.value_channels)
    ring, first = jnp.split(_floats(exact), [end_of_ring], axis=-1)
    return _unflattened(ring, geometry), _unflattened(first, geometry)


def ring_positions(lengths: Array) -> Array:
    """`[batch, 64]`: the position in each slot of the ring. It is negative for an empty one."""
    last = lengths[:, None] - 1
    return last - (last - jnp.arange(PAGE_TOKENS)[None]) % PAGE_TOKENS


def append(storage: Storage, geometry: Geometry, keys: Array, values: Array) -> Storage:
    """For `[batch, tokens, heads, channels]`, which `storage.counts` already includes."""
    (batch, count, heads, _), (lengths, padding) = keys.shape, storage.counts.T
    starts = lengths - (count - padding)
    ring, first = ring_and_first_tokens(storage.exact, geometry)
    new = Tokens(keys.swapaxes(1, 2), values.swapaxes(1, 2))
    if geometry.exact_dtype == np.uint16:
        new = Tokens(*map(_to_bfloat16, new))
    at_hand = [jnp.concatenate(parts, axis=2) for parts in zip(ring, first, new, strict=True)]

    def tokens_at(positions: Array, old_places: Array) -> Tokens:
        """For positions `[batch, n]`. Those that are not new lie at `old_places` of `at_hand`."""
        is_new = (starts[:, None] <= positions) & (positions < lengths[:, None])
        new_places = PAGE_TOKENS + FIRST_TOKENS + positions - starts[:, None]
        places = jnp.where(is_new, new_places, old_places)[:, None, :, None]
        return Tokens(*(jnp.take_along_axis(part, places, 2, mode="clip") for part in at_hand))

    first_positions = jnp.arange(FIRST_TOKENS)[None]
    exact = [
        tokens_at(ring_positions(lengths), jnp.arange(PAGE_TOKENS)[None]),
        tokens_at(first_positions, PAGE_TOKENS + first_positions),
    ]
    flat_exact = jnp.concatenate([_flat(part) for part in exact], axis=-1)
    storage = storage._replace(exact=_stored(flat_exact, geometry.exact_dtype))

    # These pages may have been completed. Those that were not get an index that drops them.
    indices = starts[:, None] // PAGE_TOKENS + jnp.arange(ceil_div(count, PAGE_TOKENS))[None]
    positions = (indices[..., None] * PAGE_TOKENS + jnp.arange(PAGE_TOKENS)[None, None]).reshape(
        batch, -1
    )
    # The first tokens would spoil their page's statistics, so their neighbours stand in for them.
    positions += jnp.where(positions < FIRST_TOKENS, FIRST_TOKENS, 0)
    candidates = tokens_at(positions, positions % PAGE_TOKENS)
    page = Tokens(
        *(part.reshape(batch, heads, indices.shape[1], PAGE_TOKENS, -1) for part in candidates)
    )
    indices = jnp.where(indices < lengths[:, None] // PAGE_TOKENS, indices, storage.pages.shape[2])

    def written(array: Array, rows: Array) -> Array:
        numbers = lax.ScatterDimensionNumbers(
            update_window_dims=(1, 3),
            inserted_window_dims=(2,),
            scatter_dims_to_operand_dims=(2,),
            operand_batching_dims=(0,),
            scatter_indices_batching_dims=(0,),
        )
        return lax.scatter(array, indices[..., None], rows, numbers, mode="drop")

    if storage.factors is None:
        rows = _stored(_flat(page), geometry.exact_dtype)
        return storage._replace(pages=written(storage.pages, rows))
    codes, factors = _packed(page, geometry)
    return storage._replace(
        pages=written(storage.pages, codes), factors=written(storage.factors, factors)
    )
