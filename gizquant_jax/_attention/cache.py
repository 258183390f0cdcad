"""The public `KVCache` and `attention`. They check their arguments and pad the heads."""

import dataclasses
import json
import math
import numbers
from typing import Any, NoReturn, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, NamedSharding, P
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from gizquant_jax._attention.operations import AppendOp, AttentionOp
from gizquant_jax._attention.pages import CacheFormat, Geometry, Storage
from gizquant_jax._backends import dispatch
from gizquant_jax._backends.dispatch import Implementation
from gizquant_jax._core import jax_compat
from gizquant_jax._ops import primitive
from gizquant_jax._ops.operands import pad_last_axis
from gizquant_jax.errors import GizquantError

_LONGEST = 1 << 29
"""Positions are int32, and sums of two of them have to fit too."""


def check_format(format: str) -> None:
    if format not in get_args(CacheFormat):
        raise GizquantError(f"a cache's format is one of {get_args(CacheFormat)}, not {format!r}")


def _checked_size(name: str, size: Any) -> int:
    if not isinstance(size, numbers.Integral) or not 1 <= int(size) <= _LONGEST:
        raise GizquantError(f"`{name}` is a whole number from 1 to {_LONGEST}, not {size!r}")
    return int(size)


@jax.custom_jvp
def _without_derivative(array: Array) -> Array:
    return array


@_without_derivative.defjvp
def _refuse_derivative(*_: Any) -> NoReturn:
    raise GizquantError(
        "a KVCache is for inference, and has no derivative; train with "
        "`jax.nn.dot_product_attention`"
    )


def _float32(array: Array, channels: int) -> Array:
    return pad_last_axis(_without_derivative(array).astype(jnp.float32), channels)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KVCache:
    """The keys and values of one attention layer, as a pytree. `KVCache.empty` makes one.

    A sequence's first 4 tokens and its latest 64 stay exact, and the others are packed. It needs no
    calibration. Its leaves are for `gq.attention` alone to read.

    Example:
        >>> cache = gq.KVCache.empty(batch=1, length=1024, heads=2, head_size=64, format="q4")
        >>> cache.append(jnp.ones((1, 5, 2, 64)), jnp.ones((1, 5, 2, 64))).lengths.tolist()
        [5]
    """

    pages: Array
    factors: Array | None
    exact: Array
    counts: Array
    geometry: Geometry = jax.tree.static()  # noqa: RUF009

    @classmethod
    def empty(
        cls,
        batch: int,
        length: int,
        heads: int,
        head_size: int,
        format: CacheFormat = "q8",
        *,
        value_size: int | None = None,
    ) -> "KVCache":
        """A cache without tokens.

        Args:
            batch: How many sequences it holds.
            length: The most tokens in each.
            heads: Of keys and values. Several heads of queries may share each.
            head_size: The size of a key, which is padded to a multiple of 16.
            format: "q8", "q4", "bfloat16" or "float32".
            value_size: The size of a value, if it is not that of a key.

        Returns:
            The cache, with all its memory.

        Raises:
            GizquantError: For another format, or a size below 1.

        Example:
            >>> gq.KVCache.empty(1, 4096, 8, 128).format
            'q8'
        """
        check_format(format)
        geometry = Geometry(
            format,
            _checked_size("length", length),
            _checked_size("head_size", head_size),
            _checked_size("value_size", head_size if value_size is None else value_size),
        )
        shapes = geometry.shapes(_checked_size("batch", batch), _checked_size("heads", heads))
        arrays = {name: jnp.zeros(each.shape, each.dtype) for name, each in shapes.items()}
        return cls(
            arrays["pages"], arrays.get("factors"), arrays["exact"], arrays["counts"], geometry
        )

    @property
    def format(self) -> str:
        """As it was given to `empty`."""
        return self.geometry.format

    @property
    def capacity(self) -> int:
        """The most tokens in a sequence."""
        return self.geometry.capacity

    @property
    def lengths(self) -> Array:
        """int32 `[batch]`: the tokens in each sequence, which is also its next position."""
        return self.counts[..., 0]

    @property
    def nbytes(self) -> int:
        """The bytes of all its leaves."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def append(
        self,
        keys: ArrayLike,
        values: ArrayLike,
        *,
        counts: ArrayLike | None = None,
        implementation: Implementation = None,
    ) -> "KVCache":
        """The cache with more tokens. Under `jit`, a donated cache is updated in place.

        Args:
            keys: `[batch, tokens, heads, head size]`, after any rotary embedding.
            values: Likewise.
            counts: `[batch]`: how many of the tokens each sequence takes, if not all. The rest are
                padding at its end.
            implementation: "native" or "xla". By default, the fastest that can run.

        Returns:
            A cache of the same shapes.

        Raises:
            GizquantError: If a shape or a count does not fit, or a sequence would pass the cache's
                end. Under `jit` that cannot be seen, and the sequence's attention is NaN instead.

        Example:
            >>> tokens = jnp.ones((2, 5, 1, 64))
            >>> cache = gq.KVCache.empty(2, 64, 1, 64)
            >>> cache.append(tokens, tokens, counts=[5, 3]).lengths.tolist()
            [5, 3]
        """
        geometry, keys, values = self.geometry, jnp.asarray(keys), jnp.asarray(values)
        batch, heads = self._batch_and_heads()
        tokens = keys.shape[1] if keys.ndim == 4 else "tokens"
        for name, array, size in (
            ("keys", keys, geometry.head_size),
            ("values", values, geometry.value_size),
        ):
            if array.shape != (batch, tokens, heads, size):
                raise GizquantError(
                    f"this cache takes {name} of [{batch}, {tokens}, {heads}, {size}], which is "
                    f"[batch, tokens, heads, head size], not {list(array.shape)}"
                )
        new_counts = self._counts_after(keys.shape[1], counts)
        if not keys.shape[1]:
            return self
        changed = primitive.apply(
            AppendOp(geometry=geometry, implementation=dispatch.choose(implementation)),
            0,
            Storage(self.pages, self.factors, self.exact, new_counts),
            _float32(keys, geometry.key_channels),
            _float32(values, geometry.value_channels),
        )
        return dataclasses.replace(self, counts=new_counts, **changed)

    def _batch_and_heads(self) -> tuple[int, int]:
        if self.pages.ndim != 4:
            raise GizquantError("this is a stack of caches; take it apart with `scan` or `vmap`")
        return self.pages.shape[0], self.pages.shape[1]

    def _counts_after(self, tokens: int, counts: ArrayLike | None) -> Array:
        taken = jnp.full_like(self.lengths, tokens) if counts is None else jnp.asarray(counts)
        if taken.shape != self.lengths.shape or not jnp.issubdtype(taken.dtype, jnp.integer):
            raise GizquantError(
                f"`counts` needs a whole number for each of {len(self.counts)} sequences"
            )
        is_valid = (taken >= 0) & (taken <= tokens)
        if not jax_compat.is_traced(is_valid) and not is_valid.all():
            raise GizquantError(f"`counts` must be from 0 to the {tokens} tokens, not {taken}")
        # A length past the end stays there, and marks the sequence as broken.
        lengths = jnp.where(is_valid, self.lengths + taken, self.capacity + 1)
        least = tokens if counts is None else 0
        longest = least if jax_compat.is_traced(lengths) else int(lengths.max())
        if longest > self.capacity:
            raise GizquantError(
                f"a sequence of {longest} tokens would pass the cache's {self.capacity}; give "
                "`KVCache.empty` a greater length, or use `grown`"
            )
        padding = jnp.where(is_valid, tokens - taken, 0)
        return jnp.stack([lengths, padding], axis=-1).astype(np.int32)

    def grown(self, length: int) -> "KVCache":
        """A copy with room for more tokens.

        Args:
            length: Its capacity, which is at least this one's.

        Returns:
            A cache with the same tokens.

        Raises:
            GizquantError: For a smaller length.

        Example:
            >>> gq.KVCache.empty(1, 64, 1, 64).grown(256).capacity
            256
        """
        if _checked_size("length", length) < self.capacity:
            raise GizquantError(f"a cache of {self.capacity} tokens cannot shrink to {length}")
        geometry = dataclasses.replace(self.geometry, capacity=int(length))
        more = geometry.shapes(*self._batch_and_heads())["pages"].shape[2] - self.pages.shape[2]
        pages, factors = jax.tree.map(
            lambda array: jnp.pad(array, [(0, 0), (0, 0), (0, more), (0, 0)]),
            (self.pages, self.factors),
        )
        # A sequence that has lost tokens past the old end stays broken.
        is_broken = (self.lengths > self.capacity)[:, None]
        counts = jnp.where(is_broken, geometry.capacity + 1, self.counts)
        return KVCache(pages, factors, self.exact, counts, geometry)

    def partition_specs(self, spec: PartitionSpec | NamedSharding) -> "KVCache":
        """How to split each leaf, given how keys `[batch, tokens, heads, head size]` are split.

        Args:
            spec: It may split the batch and the heads.

        Returns:
            A pytree like the cache, for `jax.device_put` or `shard_map`. Its leaves are of the type
            of `spec`.

        Raises:
            GizquantError: For a split of another axis.

        Example:
            >>> specs = gq.KVCache.empty(2, 64, 4, 64).partition_specs(jax.P("data", None, "model"))
            >>> specs.pages == jax.P("data", "model")
            True
        """
        entries = spec.spec if isinstance(spec, NamedSharding) else spec
        batch, tokens, heads, *others = (*entries, None, None, None)
        if tokens or any(others):
            raise GizquantError(
                f"a cache is split by batch and by heads alone, and not as {entries}"
            )
        specs = jax.tree.map(lambda _: P(batch, heads), self)
        specs = dataclasses.replace(specs, counts=P(batch))
        if isinstance(spec, NamedSharding):
            return jax.tree.map(lambda of_leaf: NamedSharding(spec.mesh, of_leaf), specs)
        return specs

    def __repr__(self) -> str:
        return f"KVCache({self.format}, {self.capacity} tokens, heads of {self.geometry.head_size})"


jax.export.register_pytree_node_serialization(
    KVCache,
    serialized_name="gizquant_jax.KVCache",
    serialize_auxdata=lambda static: json.dumps(dataclasses.asdict(*static)).encode(),
    deserialize_auxdata=lambda data: (Geometry(**json.loads(data)),),
    from_children=lambda static, children: KVCache(*children, *static),
)


def attention(
    queries: ArrayLike,
    cache: KVCache,
    *,
    scale: ArrayLike | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """Causal attention for the tokens last appended. The cache is never decoded whole.

    Args:
        queries: `[batch, tokens, query heads, head size]`, padded as the last keys were. The query
            heads are a multiple of the cache's, and neighbours share one.
        cache: It already has these tokens' own keys and values.
        scale: What multiplies the scores. By default, `head size ** -0.5`.
        window: How many tokens a query sees, its own included. By default, all.
        soft_cap: A score becomes `soft_cap * tanh(score / soft_cap)`, as in Gemma 2.
        sinks: `[query heads]`: one more score in each softmax, which has no value, as in gpt-oss.
        implementation: "native" or "xla". By default, the fastest that can run.

    Returns:
        `[batch, tokens, query heads, value size]` in the dtype of `queries`, with zeros for
        padding. Under `jit`, it is NaN for a sequence that passed the cache's end, or has too few
        tokens.

    Raises:
        GizquantError: If a shape or an option does not fit, or for a derivative.

    Example:
        >>> tokens = jnp.ones((1, 5, 2, 64))
        >>> cache = gq.KVCache.empty(1, 1024, 2, 64).append(tokens, tokens)
        >>> gq.attention(jnp.ones((1, 5, 8, 64)), cache).shape
        (1, 5, 8, 64)
    """
    queries, geometry = jnp.asarray(queries), cache.geometry
    _check_queries(queries, cache)
    if soft_cap is not None and not 0 < soft_cap < math.inf:
        raise GizquantError(f"`soft_cap` is a positive number or None, not {soft_cap!r}")
    batch, _, query_heads, _ = queries.shape
    if sinks is not None:
        sinks = _without_derivative(jnp.asarray(sinks, jnp.float32))
        if sinks.shape != (query_heads,):
            raise GizquantError(f"`sinks` needs the shape ({query_heads},), not {sinks.shape}")
        sinks = jnp.broadcast_to(sinks, (batch, query_heads))
    window = cache.capacity if window is None else _checked_size("window", window)
    operation = AttentionOp(
        geometry=geometry,
        window=min(window, cache.capacity),
        soft_cap=None if soft_cap is None else float(soft_cap),
        implementation=dispatch.choose(implementation),
    )
    factor = jnp.asarray(geometry.head_size**-0.5 if scale is None else scale, jnp.float32)
    scaled = _float32(queries * factor.reshape(()), geometry.key_channels)
    storage = Storage(cache.pages, cache.factors, cache.exact, cache.counts)
    y = primitive.apply(operation, 0, storage, scaled, sinks)
    return y[..., : geometry.value_size].astype(jnp.result_type(queries, float))


def _check_queries(queries: Array, cache: KVCache) -> None:
    (batch, heads), size = cache._batch_and_heads(), cache.geometry.head_size
    if queries.ndim != 4 or queries.shape[::3] != (batch, size) or queries.shape[2] % heads:
        raise GizquantError(
            f"this cache takes queries of [{batch}, tokens, a multiple of {heads}, {size}], not "
            f"{list(queries.shape)}"
        )
    appended = cache.counts.sum(axis=-1).min()
    if not jax_compat.is_traced(appended) and queries.shape[1] > appended:
        raise GizquantError(
            f"{queries.shape[1]} queries need as many tokens in the cache, which has {appended}; "
            "use the cache that `append` returns"
        )
