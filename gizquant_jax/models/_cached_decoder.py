"""Running a decoder with a KV cache: prompts in pieces, and then token by token."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gizquant_jax import _trees
from gizquant_jax._attention.pages import CacheFormat
from gizquant_jax._backends import dispatch
from gizquant_jax._backends.dispatch import Chip
from gizquant_jax._ops import api as ops
from gizquant_jax.models._compiling import Activations, of_head
from gizquant_jax.models._protocol import Cache, Decoder, Params, Span
from gizquant_jax.models._sampling import Picked, Sampler
from gizquant_jax.models._token_loop import (
    MOST_TOKENS_IN_A_CALL,
    WIDE_VECTORS,
    Runner,
    State,
    token_loop,
)

# Each size of piece and of cache is compiled by itself, so there are few of them.
PIECE_SIZES = (256, 64, 16)
_SHORTEST_CACHE = 1024

# Handing a model's thousand arrays to a program takes much of a small model's token. So one call
# makes as many tokens as still let the text flow.
_SECONDS_IN_A_CALL = 0.15


def _pieces(tokens: int, sizes: Sequence[int]) -> Iterator[int]:
    """The sizes of a prompt's pieces. The last one may be filled up with padding."""
    for size in sizes:
        least = 1 if size == sizes[-1] else size * 7 // 8
        while tokens >= least:
            yield size
            tokens -= size


@functools.cache
def _outermost(block: Callable[..., Any], on_cpu: bool) -> Callable[..., Any]:
    """`jit` with options for XLA, which only a `jit` that no other encloses may have."""
    return jax.jit(block, donate_argnums=3, compiler_options=WIDE_VECTORS if on_cpu else None)


_embed = jax.jit(Runner.embed, static_argnums=0)
_pick = jax.jit(Runner.pick, static_argnums=0)


@jax.jit
def _last_streams(earlier: Array, x: Array, counts: Array) -> Array:
    """That of each sequence's last token, or the earlier one if it has none in this piece."""
    last = jnp.take_along_axis(x, jnp.maximum(counts - 1, 0)[:, None, None], axis=1)[:, 0]
    return jnp.where(counts[:, None] > 0, last, earlier)


def _runs_natively(blocks: Sequence[Params]) -> bool:
    """Whether the native library serves the cache and all packed weights of these blocks."""
    backend = dispatch.select(Chip.default(), dispatch.Request(None, dispatch.choose(None)))
    weights = {q.scheme: q for block in blocks for q in block.values() if _trees.is_packed(q)}
    is_served = (ops.runs_natively(ops.matmul_op(q)) for q in weights.values())
    return isinstance(backend, dispatch.Native) and all(is_served)


class Snapshot(NamedTuple):
    sequences: list[list[int]]
    caches: list[Cache]
    capacity: int


@jax.jit
def _copied(cache: Cache) -> Cache:
    return jax.tree.map(jnp.copy, cache)


def _copy_of(snapshot: Snapshot) -> Snapshot:
    sequences, caches, capacity = snapshot
    return Snapshot(list(map(list, sequences)), list(map(_copied, caches)), capacity)


class CachedDecoder:
    """A batch of sequences that grow together."""

    def __init__(
        self,
        decoder: Decoder,
        outer: Params,
        blocks: Sequence[Params],
        activations: Activations = None,
        cache_format: CacheFormat = "q8",
        piece_sizes: Sequence[int] = PIECE_SIZES,
    ) -> None:
        on_cpu = Chip.default().platform == "cpu"
        of_outer = of_head(activations, outer)
        self._runner = Runner(decoder, activations, of_outer, dispatch.choose(None), on_cpu)
        self._outer, self._blocks = outer, blocks
        self._cache_format, self._piece_sizes = cache_format, piece_sizes
        # XLA's CPU would take minutes to compile its own forms of all the products in one program.
        self._is_one_program = not on_cpu or _runs_natively(blocks)
        self.clear()

    def clear(self) -> None:
        self.sequences: list[list[int]] = []
        """The tokens that the caches have."""
        self._caches: list[Cache] = [None] * len(self._blocks)
        self._capacity = 0

    def snapshot(self) -> Snapshot:
        """A copy to go back to. A packed cache or a recurrent state cannot just be cut short."""
        return _copy_of(Snapshot(self.sequences, self._caches, self._capacity))

    def restore(self, snapshot: Snapshot) -> None:
        self.clear()  # So that only two copies take memory at once.
        self.sequences, self._caches, self._capacity = _copy_of(snapshot)

    def reserve(self, batch: int, positions: int) -> None:
        """Make room for sequences of this length."""
        if positions <= self._capacity:
            return
        decoder = self._runner.decoder
        self.sequences = self.sequences or [[] for _ in range(batch)]
        rounded = max(_SHORTEST_CACHE, 1 << (positions - 1).bit_length())
        self._capacity = min(rounded, decoder.context)
        for layer, cache in enumerate(self._caches):
            self._caches[layer] = decoder.cache(
                layer, batch, self._capacity, self._cache_format, cache
            )

    @property
    def _lengths(self) -> np.ndarray:
        return np.array(list(map(len, self.sequences)), np.int32)

    def read(self, prompts: Sequence[Sequence[int]], piece_sizes: Sequence[int] = ()) -> Array:
        """Append one or more tokens to each sequence. Returns their last residual streams.

        Here each block is a call of its own, so that alike blocks are compiled once.
        """
        runner, counts = self._runner, np.array(list(map(len, prompts)), np.int32)
        sizes = list(_pieces(counts.max(), piece_sizes or self._piece_sizes))
        padded = np.array([[*each, *[0] * (sum(sizes) - len(each))] for each in prompts], np.int32)
        self.reserve(len(prompts), 1)
        self.reserve(len(prompts), int((self._lengths + counts).max()))
        last: Any = None
        offset = 0
        for size in sizes:
            starts = self._lengths + np.minimum(offset, counts)
            span = jax.device_put(Span(starts, np.clip(counts - offset, 0, size)))
            x = _embed(runner, self._outer, padded[:, offset : offset + size], span)
            for layer, params in enumerate(self._blocks):
                block = _outermost(runner.block(layer), runner.on_cpu)
                x, self._caches[layer] = block(params, x, span, self._caches[layer])
            last = np.zeros(x.shape[::2], x.dtype) if last is None else last
            # Waiting keeps the pieces of a long prompt from all taking memory at once.
            last = _last_streams(last, x.block_until_ready(), span.counts)
            offset += size
        for sequence, prompt in zip(self.sequences, prompts, strict=True):
            sequence += prompt
        return last

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        sampler: Sampler,
        count: int,
        ends: Sequence[int] = (),
    ) -> Iterator[Picked]:
        """Up to `count` times the next tokens, in NumPy, until each sequence has had one of `ends`.

        The caches take all but the last.
        """
        if not count:
            return
        first, sampler = _pick(self._runner, self._outer, sampler, self.read(prompts))
        latest = jax.device_get(first)
        yield latest
        has_ended, at_once, count = np.isin(latest.tokens, ends), 1, count - 1
        while count and not has_ended.all():
            start = time.perf_counter()
            if self._is_one_program:
                sampler, picks = self._next_picks(
                    sampler, latest.tokens, has_ended, min(at_once, count), ends
                )
            else:
                x = self.read(latest.tokens[:, None].tolist(), piece_sizes=[1])
                picked, sampler = _pick(self._runner, self._outer, sampler, x)
                picks = [jax.device_get(picked)]
            in_time = int(len(picks) * _SECONDS_IN_A_CALL / (time.perf_counter() - start))
            at_once, count = min(max(in_time, 1), MOST_TOKENS_IN_A_CALL), count - len(picks)
            for latest in picks:
                has_ended = has_ended | np.isin(latest.tokens, ends)
                yield latest

    @functools.cached_property
    def _loop(self) -> Callable[..., tuple[State, Array, Picked]]:
        has_packed_blocks = any(_trees.is_packed(q) for each in self._blocks for q in each.values())
        return token_loop(self._runner, self._outer, self._blocks, has_packed_blocks)

    def _next_picks(
        self, sampler: Sampler, tokens: Array, has_ended: np.ndarray, most: int, ends: Sequence[int]
    ) -> tuple[Sampler, list[Picked]]:
        """What follows the latest `tokens`, from one call."""
        lengths = self._lengths
        self.reserve(len(tokens), int(lengths.max()) + 1)
        limits = np.int32(min(most, self._capacity - lengths.max())), np.array(ends, np.int32)
        state = State(self._caches, sampler, *jax.device_put((tokens, lengths, has_ended)))
        state, *outputs = self._loop(state, *limits)
        self._caches, (made, picks) = state.caches, jax.device_get(outputs)
        for row, sequence in enumerate(self.sequences):
            sequence += [int(tokens[row]), *picks.tokens[: made - 1, row].tolist()]
        return state.sampler, list(map(Picked, *(each[:made] for each in picks)))
