"""Appending and attending as `Operation`s, in XLA and in the terms of `cpp/kv_cache.h`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from gizquant_jax import rotation
from gizquant_jax._attention import blockwise, pages
from gizquant_jax._attention.pages import Geometry, Storage
from gizquant_jax._backends.dispatch import Chip, Kind
from gizquant_jax._backends.native.library import Call
from gizquant_jax._ops.definitions import Operation

_TOKENS = "batch - head -"
_ARRAYS = {"pages": "batch head - -", "factors": "batch head - -", "exact": "batch head -"}
"""The arrays of a cache that an append changes, with their labels."""


def _arrays(storage: Storage) -> dict[str, Array]:
    return {name: array for name in _ARRAYS if (array := getattr(storage, name)) is not None}


def _labels(storage: Storage) -> dict[str, Any]:
    return {name: _ARRAYS[name] for name in _arrays(storage)}


def _by_sequence(tokens: Array) -> Array:
    """`[stack, batch, tokens, heads, channels]` as `[sequences, tokens, heads * channels]`."""
    return lax.collapse(lax.collapse(tokens, 3), 0, 2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _CacheOperation(Operation):
    """Its first operand is a `Storage`, whose sharding the others follow."""

    geometry: Geometry

    def unsupported(self) -> dict[Kind, str | None]:
        return {"pallas": "no Pallas kernel reads a cache", "native": None}

    def storage_labels(self, storage: Storage) -> Storage:
        labels: dict[str, Any] = {"counts": "batch -", **_labels(storage)}
        return storage._replace(**labels)

    def call(self, handler: str, storage: Storage, **operands: Any) -> Call:
        """A call without results, on a cache that has a stack axis."""
        # Without a stack these keep their shapes. XLA would copy a reshaped array to update it.
        arrays = {name: lax.collapse(array, 0, 2) for name, array in _arrays(storage).items()}
        operands |= {
            "counts": storage.counts.reshape(-1, 1, 2),
            "signs": rotation.signs()[None, None],
        }
        options: dict[str, int | str] = {
            "format": self.geometry.format,
            "capacity": self.geometry.capacity,
            "key_size": self.geometry.key_channels,
            "value_size": self.geometry.value_channels,
        }
        return Call(handler, arrays | operands, {}, options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AppendOp(_CacheOperation):
    """The changed arrays of a cache, by name. Its `counts` already include the new tokens."""

    def labels(self, storage: Storage, keys: Array, values: Array) -> tuple[Any, Any]:
        return (self.storage_labels(storage), _TOKENS, _TOKENS), _labels(storage)

    def result(self, storage: Storage, *_: Array) -> dict[str, Array]:
        return _arrays(storage)

    def by_xla(self, chip: Chip, storage: Storage, keys: Array, values: Array) -> dict[str, Array]:
        return _arrays(pages.append(storage, self.geometry, keys, values))

    def native_call(self, storage: Storage, keys: Array, values: Array) -> Call:
        call = self.call(
            "append_to_cache", storage, keys=_by_sequence(keys), values=_by_sequence(values)
        )
        changed = {name: call.operands[name] for name in _arrays(storage)}
        results = {name: ShapeDtypeStruct(each.shape, each.dtype) for name, each in changed.items()}
        return call._replace(results=results)

    def by_native(self, storage: Storage, keys: Array, values: Array) -> dict[str, Array]:
        pairs = zip(
            _arrays(storage).items(), self.native_call(storage, keys, values).run(), strict=True
        )
        return {name: changed.reshape(array.shape) for (name, array), changed in pairs}


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionOp(_CacheOperation):
    """Its operands are those of `blockwise.attend`."""

    window: int
    soft_cap: float | None

    def labels(self, storage: Storage, queries: Array, sinks: Array | None) -> tuple[Any, Any]:
        of_sinks = None if sinks is None else "batch head"
        return (self.storage_labels(storage), _TOKENS, of_sinks), _TOKENS

    def result(self, storage: Storage, queries: Array, sinks: Array | None) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((*queries.shape[:-1], self.geometry.value_channels), jnp.float32)

    def by_xla(self, chip: Chip, storage: Storage, queries: Array, sinks: Array | None) -> Array:
        return blockwise.attend(storage, self.geometry, queries, sinks, self.window, self.soft_cap)

    def native_call(self, storage: Storage, queries: Array, sinks: Array | None) -> Call:
        rows, heads = _by_sequence(queries), queries.shape[-2]
        call = self.call(
            "attention",
            storage,
            queries=rows,
            sinks=None if sinks is None else sinks.reshape(-1, 1, heads),
            soft_cap=np.full((1, 1, 1), self.soft_cap, np.float32) if self.soft_cap else None,
        )
        y = ShapeDtypeStruct((*rows.shape[:2], heads * self.geometry.value_channels), jnp.float32)
        return call._replace(results={"y": y}, options={**call.options, "window": self.window})

    def by_native(self, storage: Storage, queries: Array, sinks: Array | None) -> Array:
        [y] = self.native_call(storage, queries, sinks).run()
        return y.reshape(self.result(storage, queries, sinks).shape)
