"""What one block remembers, behind transformers' interfaces for caches, masks and attention."""

import contextlib
import contextvars
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import jax.numpy as jnp
import torch
import transformers
from jax import Array
from transformers import masking_utils

from gizquant_jax._attention.cache import KVCache
from gizquant_jax._attention.pages import CacheFormat
from gizquant_jax.errors import GizquantError
from gizquant_jax.models._cached_attention import attend_to_cache
from gizquant_jax.models._protocol import Span
from gizquant_jax.torch._environment import is_in_jax, to_jax, to_torch

PACKED_ATTENTION = "gizquant"
"""The name under which transformers calls our attention and our masks."""
_FAR_POSITION = 1 << 20

State = dict[str, Any]
"""`KVCache`s, `Floats` and recurrent states, each under a key that says where it is used."""


class Floats(NamedTuple):
    """Keys and values for a model's own attention, each `[batch, heads, capacity, size]`."""

    keys: Array
    values: Array


@dataclasses.dataclass(frozen=True)
class _Mask:
    """In place of a mask's tensor. Code that takes it for one fails, as it has to."""

    function: Callable[..., Any]
    window: int | None


def _visible(function: Callable[..., Any], positions: Any) -> Any:
    """A mask's function at some positions, on torch's CPU."""
    zero = torch.zeros((), dtype=torch.long)
    return function(zero, zero, positions[:, None], positions[None])


class BlockCache(transformers.Cache):
    """It serves one call of one block. Without a `state`, it makes the one that the block needs."""

    def __init__(
        self, span: Span, state: State | None, capacity: int, format: CacheFormat, is_packed: bool
    ) -> None:
        super().__init__(layers=[])
        self.span, self.capacity, self.format, self.is_packed = span, capacity, format, is_packed
        self.is_first_call = state is None
        self.state: State = dict(state or {})
        self.offset = span.starts[0]
        """transformers knows only one for all sequences."""
        self.masks_are_causal: list[bool] = []
        """For each mask that the model has asked for."""
        self.unattended: tuple[Any, Any] | None = None
        """The keys and values between `update` and our attention."""
        self._attentions = 0
        self._recurrent: dict[str, Any] = {}

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return to_torch(self.offset)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.capacity, 0

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self.capacity

    def update(self, keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if self.is_packed:
            if self.unattended:
                raise GizquantError("its attention does not use transformers' interface")
            self.unattended = keys, values
            return keys, values
        key, new = f"floats.{layer_idx}", Floats(*to_jax((keys, values)))
        if self.is_first_call:
            dtype = jnp.bfloat16 if self.format == "bfloat16" else jnp.float32
            shapes = ((*each.shape[:2], self.capacity, each.shape[3]) for each in new)
            self.state[key] = Floats(*(jnp.zeros(shape, dtype) for shape in shapes))
        offsets = jnp.arange(new.keys.shape[2])
        positions = jnp.where(offsets < self.span.counts[0], self.offset + offsets, self.capacity)
        self.state[key] = Floats(
            *(
                old.at[:, :, positions].set(added.astype(old.dtype), mode="drop")
                for old, added in zip(self.state[key], new, strict=True)
            )
        )
        return tuple(to_torch(each.astype(jnp.float32)) for each in self.state[key])

    def attend(self, queries: Array, keys: Array, values: Array, **options: Any) -> Array:
        """All are `[batch, tokens, heads, head size]`."""
        key, self.unattended = f"packed.{self._attentions}", None
        self._attentions += 1
        if self.is_first_call:
            batch, _, heads, size = keys.shape
            self.state[key] = KVCache.empty(
                batch, self.capacity, heads, size, self.format, value_size=values.shape[-1]
            )
        mixed, self.state[key] = attend_to_cache(
            queries, keys, values, self.span, self.state[key], **options
        )
        return mixed

    def has_previous_state(
        self, layer_idx: int | None = None, state_idx: int | None = None
    ) -> bool:
        """A state of zeros stands for none."""
        return not self.is_first_call

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """The span counts the tokens."""

    def _tensor(self, key: str) -> Any:
        """The model may change it in place."""
        if key not in self._recurrent and not self.is_first_call:
            self._recurrent[key] = to_torch(self.state[key])
        return self._recurrent.get(key)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Any:
        return self._tensor(f"convolution.{layer_idx}.{state_idx}")

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Any:
        return self._tensor(f"recurrent.{layer_idx}.{state_idx}")

    def update_conv_state(
        self,
        conv_states: Any,
        layer_idx: int,
        state_idx: int = 0,
        conv_kernel_size: int | None = None,
        **kwargs: Any,
    ) -> Any:
        key, new = f"convolution.{layer_idx}.{state_idx}", to_jax(conv_states)
        if self.is_first_call:
            old = jnp.zeros((*new.shape[:-1], conv_kernel_size or new.shape[-1]), new.dtype)
        else:
            old = to_jax(self._tensor(key))
        joined = jnp.concatenate([old, new], axis=-1)
        self._recurrent[key] = to_torch(joined[..., -old.shape[-1] :])
        return to_torch(joined)

    def update_recurrent_state(
        self, recurrent_states: Any, layer_idx: int, state_idx: int = 0, **kwargs: Any
    ) -> Any:
        key = f"recurrent.{layer_idx}.{state_idx}"
        self._recurrent[key] = to_torch(to_jax(recurrent_states))
        return self._recurrent[key]

    def _refuse_compression(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise GizquantError("its attention is sparse or compressed, which our cache is not")

    get_compression_tail = update_compressed_states = _refuse_compression

    def updated(self) -> State:
        """The state after the call. A recurrent one ignores a token that is padding."""
        if self.unattended:
            raise GizquantError("its attention does not use transformers' interface")
        state = dict(self.state)
        for key, new in to_jax(self._recurrent).items():
            is_real = jnp.expand_dims(self.span.counts > 0, range(1, new.ndim))
            state[key] = jnp.where(is_real, new, state.get(key, new))
        return state


_CURRENT: contextvars.ContextVar[BlockCache] = contextvars.ContextVar("cache")


@contextlib.contextmanager
def serving(cache: BlockCache) -> Iterator[None]:
    """Within it, our masks and attention belong to this cache. transformers passes them none."""
    token = _CURRENT.set(cache)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def _mask(mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> _Mask:
    seen = _visible(mask_function, torch.arange(2))
    _CURRENT.get().masks_are_causal.append(is_in_jax(seen) or not seen.expand(2, 2)[0, 1])
    return _Mask(mask_function, local_size)


def _check_mask(mask: Any) -> None:
    """Ours is causal, within a window or not."""
    if not isinstance(mask, _Mask):
        raise GizquantError("it makes its own mask")
    edge = mask.window or _FAR_POSITION
    positions = torch.tensor([0, 1, edge - 1, edge, edge + 1, 2 * edge - 1, 2 * edge])
    distances = positions[:, None] - positions[None]
    seen = _visible(mask.function, positions)
    wanted = (distances >= 0) & (distances < (mask.window or torch.inf))
    if is_in_jax(seen) or not torch.equal(seen, wanted):
        raise GizquantError("its mask is more than a causal one with a sliding window")


def _attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Any = None,
    position_ids: Any = None,
    **others: Any,
) -> tuple[Any, None]:
    _check_mask(attention_mask)
    cache = _CURRENT.get()
    if unknown := [name for name, other in others.items() if isinstance(other, torch.Tensor)]:
        raise GizquantError(f"its attention also takes `{unknown[0]}`")
    # Latent attention expands what it has cached, but each token by itself.
    is_as_cached = cache.unattended and cache.unattended[0] is key and cache.unattended[1] is value
    if not is_as_cached and not (cache.unattended and hasattr(module, "kv_lora_rank")):
        raise GizquantError("it attends to other keys and values than it caches")
    eager = sys.modules[type(module).__module__].eager_attention_forward
    mixed = cache.attend(
        *(to_jax(tensor).swapaxes(1, 2) for tensor in (query, key, value)),
        scale=scaling,
        window=attention_mask.window,
        soft_cap=softcap if "softcap" in inspect.signature(eager).parameters else None,
        sinks=to_jax(s_aux),
    )
    return to_torch(mixed), None


transformers.AttentionInterface.register(PACKED_ATTENTION, _attention)
masking_utils.AttentionMaskInterface.register(PACKED_ATTENTION, _mask)
