"""The `Decoder` of a surveyed model."""

import contextlib
import functools
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gizquant_jax._attention.cache import KVCache
from gizquant_jax._attention.pages import CacheFormat
from gizquant_jax._tracing.dependencies import Slicer
from gizquant_jax.errors import GizquantError
from gizquant_jax.models import _lora
from gizquant_jax.models._protocol import Params, Span, positions_of
from gizquant_jax.models._transformers import block_cache, calling
from gizquant_jax.models._transformers.block_cache import BlockCache, Floats, State
from gizquant_jax.models._transformers.survey import Survey
from gizquant_jax.torch._environment import to_torch

_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")
_PROBED_TOKENS = 8
_UNCACHEABLE = {
    "create_position_ids_from_input_ids": "its positions depend on the tokens, as RoBERTa's do",
    "attention_layers": "its local attention takes the cache's length for the sequence's",
}
"""Models that trace with a cache but would be wrong, by an attribute of one of their modules."""


class _Caching(NamedTuple):
    """How a block runs with a cache."""

    is_packed: bool
    """Whether our attention replaces the model's own."""
    needs_padding_mask: bool
    """Whether the model tells the cache's length only by an `attention_mask`."""
    needs_offset: bool = False
    """Whether it asks the cache for the position, so that sequences have to run one by one."""
    is_recurrent: bool = False


def _each_sequence(function: Callable[..., Any], *arguments: Any) -> Any:
    """A function of batches, for one sequence after another."""
    if len(jax.tree.leaves(arguments)[0]) == 1:
        return function(*arguments)
    batches_of_one = jax.tree.map(lambda leaf: leaf[:, None], arguments)
    results = lax.map(lambda each: function(*each), batches_of_one)
    return jax.tree.map(lambda leaf: leaf[:, 0], results)


def _each_token(
    step: Callable[..., Any], x: Array, span: Span, state: State
) -> tuple[Array, State]:
    """Padding must not reach a recurrent state, and only single tokens can be kept from it."""

    def advance(state: State, token: tuple[Array, Array]) -> tuple[State, Array]:
        stream, index = token
        counts = (index < span.counts).astype(jnp.int32)
        stream, state = step(stream[:, None], Span(span.starts + index, counts), state)
        return state, stream[:, 0]

    state, streams = lax.scan(advance, state, (x.swapaxes(0, 1), jnp.arange(x.shape[1])))
    return streams.swapaxes(0, 1), state


def _float_capacity(state: State | None, default: int) -> int:
    floats = [each for each in (state or {}).values() if isinstance(each, Floats)]
    return floats[0].keys.shape[2] if floats else default


class _Block:
    """One layer, which stands for all that are alike."""

    def __init__(self, decoder: "TransformersDecoder", survey: Survey, index: int) -> None:
        self._decoder, self._stages, self._index = decoder, survey.stages, index
        self._prefix = survey.stages.prefix(index)
        self._keys = {
            key.removeprefix(self._prefix): key
            for key, layer in survey.layer_of.items()
            if layer == index
        }
        self.empty = jax.jit(self._empty, static_argnums=range(3))

    def __call__(
        self, params: Params, x: Array, span: Span | None = None, cache: State | None = None
    ) -> tuple[Array, State | None]:
        params = {self._keys.get(part, self._prefix + part): params[part] for part in params}
        if span is None or cache is None:
            return self._stages.block(self._index, params, x), cache
        step: Any = functools.partial(self._step, self.caching, params)
        if self.caching.is_recurrent and x.shape[1] > 1:
            step = functools.partial(_each_token, step)
        if self.caching.needs_offset:
            return _each_sequence(step, x, span, cache)
        return step(x, span, cache)

    def _step(
        self,
        caching: _Caching,
        params: Params,
        x: Array,
        span: Span,
        state: State | None,
        capacity: int | None = None,
        format: CacheFormat = "float32",
        offset: Array | None = None,
    ) -> tuple[Array, State]:
        capacity = _float_capacity(state, capacity or self._decoder.context)
        cache = BlockCache(span, state, capacity, format, caching.is_packed)
        cache.offset = cache.offset if offset is None else offset
        with block_cache.serving(cache):
            options = self._decoder.options(caching, cache, x.shape[1])
            x = self._stages.block(self._index, params, x, **options)
        return x, cache.updated()

    def _specs(self, batch: int, tokens: int) -> tuple[dict[str, Any], jax.ShapeDtypeStruct, Span]:
        shapes = self._stages.weights.shapes
        params = {
            key: jax.ShapeDtypeStruct(shapes[key], jnp.float32) for key in self._keys.values()
        }
        x = jax.ShapeDtypeStruct((batch, tokens, math.prod(self._stages.token_shape)), jnp.float32)
        of_sequences = jax.ShapeDtypeStruct((batch,), jnp.int32)
        return params, x, Span(of_sequences, of_sequences)

    def _state_specs(
        self, caching: _Caching, batch: int, tokens: int, capacity: int, format: CacheFormat
    ) -> State:
        first_call = functools.partial(self._step, caching, capacity=capacity, format=format)
        return jax.eval_shape(first_call, *self._specs(batch, tokens), None)[1]

    def _empty(self, batch: int, capacity: int, format: CacheFormat) -> State:
        specs = self._state_specs(self.caching, 1, 1, capacity, format)
        return jax.tree.map(lambda spec: jnp.zeros((batch, *spec.shape[1:]), spec.dtype), specs)

    def _tried(self, caching: _Caching) -> _Caching:
        """Raises an error if the block cannot be traced in this way."""
        params, x, span = self._specs(1, 2)
        states: list[Any] = []

        def run(arrays: dict[str, Array]) -> Array:
            span, offset = Span(arrays["starts"], arrays["counts"]), arrays["offset"]
            own = {key: arrays[key] for key in params}
            y, state = self._step(
                caching, own, arrays["x"], span, None, _PROBED_TOKENS, offset=offset
            )
            states.extend(state.values())
            return y

        offset = jax.ShapeDtypeStruct((), jnp.int32)
        slicer = Slicer(
            run, params | {"x": x, "offset": offset, "starts": span.starts, "counts": span.counts}
        )
        return caching._replace(
            needs_offset="offset" in slicer.between(None, slicer.results).arguments,
            is_recurrent=any(not isinstance(each, KVCache | Floats) for each in states),
        )

    @functools.cached_property
    def caching(self) -> _Caching:
        """The first way that works. The last one's error says the most about the model."""
        module, errors = self._stages.weights.module, []
        for attribute, cause in _UNCACHEABLE.items():
            if any(hasattr(each, attribute) for each in module.modules()):
                raise self._decoder.cannot_generate(cause)
        for is_packed, needs_padding_mask in itertools.product((True, False), (False, True)):
            try:
                return self._tried(_Caching(is_packed, needs_padding_mask))
            except GizquantError as error:
                errors.append(error)
        raise self._decoder.cannot_generate(str(errors[-1])) from errors[-1]


@functools.partial(jax.jit, static_argnums=1)
def _grown(state: State, capacity: int) -> State:
    def grown(part: Any) -> Any:
        if isinstance(part, Floats):
            more = [(0, 0), (0, 0), (0, capacity - part.keys.shape[2]), (0, 0)]
            return Floats(*(jnp.pad(each, more) for each in part))
        return part.grown(capacity) if isinstance(part, KVCache) else part

    return {key: grown(part) for key, part in state.items()}


class TransformersDecoder:
    def __init__(self, survey: Survey, context: int) -> None:
        self._survey, self._stages = survey, survey.stages
        self.context = context
        kinds = {index: _Block(self, survey, index) for index in set(survey.first_alike)}
        self._blocks = [kinds[index] for index in survey.first_alike]
        # Under `jit`, a stage's dead code never runs.
        sublayers = {index: jax.jit(block.__call__, inline=True) for index, block in kinds.items()}
        self.blocks = [(sublayers[index],) for index in survey.first_alike]
        self.embed = jax.jit(self._embed, inline=True)
        self.head = jax.jit(self._head, inline=True)

    def _of_stage(self, params: Params, keys: frozenset[str]) -> dict[str, Array]:
        """Without the others, no product in a stage's dead code is taken for one of its own."""
        ties = self._stages.weights.ties
        return {
            key: value
            for key, value in params.items()
            if key in keys or key in ties or _lora.is_factor(key)
        }

    def _embed(self, params: Params, tokens: Array, span: Span | None = None) -> Array:
        embed = functools.partial(
            self._stages.embed, self._of_stage(params, self._survey.embed_keys)
        )
        if span is None:
            return embed(tokens)

        def embed_at(tokens: Array, span: Span) -> Array:
            caching = self._blocks[0].caching
            cache = BlockCache(span, {}, self.context, "float32", caching.is_packed)
            with block_cache.serving(cache):
                return embed(tokens, **self.options(caching, cache, tokens.shape[1]))

        return _each_sequence(embed_at, tokens, span)

    def _head(self, params: Params, x: Array) -> Array:
        return self._stages.head(self._of_stage(params, self._survey.head_keys), x)

    def cannot_generate(self, cause: str) -> GizquantError:
        model_type = self._stages.weights.module.config.model_type
        return GizquantError(
            f"model_type = {model_type!r} can be converted and evaluated, but has no cache to "
            f"generate with: {cause}"
        )

    def options(self, caching: _Caching, cache: BlockCache, tokens: int) -> Mapping[str, Any]:
        """Those of a stage that runs with this cache."""
        keywords = inspect.signature(self._stages.weights.module.forward).parameters
        keyword = next((each for each in _CACHE_KEYWORDS if each in keywords), None)
        if keyword is None:
            raise GizquantError("its `forward` takes none of transformers' caches")
        inputs = {keyword: cache, "use_cache": True}
        if "position_ids" in keywords:  # Padding may lie past the last position.
            positions = jnp.minimum(positions_of(cache.span, tokens), self.context - 1)
            inputs["position_ids"] = to_torch(positions)
        if caching.needs_padding_mask:
            shape = len(cache.span.starts), cache.capacity
            inputs["attention_mask"] = to_torch(jnp.ones(shape, jnp.int32))
        attention = block_cache.PACKED_ATTENTION if caching.is_packed else "eager"
        return {"inputs": inputs, "attention": attention}

    def check_is_causal(self) -> None:
        """Refuse a model whose masks let a token see later ones, such as BERT's."""
        span = Span(jnp.zeros(1, jnp.int32), jnp.ones(1, jnp.int32))
        cache = BlockCache(span, None, _PROBED_TOKENS, "float32", is_packed=True)

        def make_masks(tokens: Array) -> None:
            inputs = {"attention_mask": to_torch(jnp.ones_like(tokens))}
            options: Any = {"attention": block_cache.PACKED_ATTENTION, "inputs": inputs}
            # Without a cache, the call fails at its first attention, which is after the masks.
            with block_cache.serving(cache), contextlib.suppress(GizquantError):
                calling.run(self._stages.weights, {}, tokens, lambda: None, **options)

        jax.eval_shape(make_masks, jax.ShapeDtypeStruct((1, 2), jnp.int32))
        if cache.masks_are_causal and not any(cache.masks_are_causal):
            raise GizquantError(
                "its tokens see later ones, so it is no causal language model; open it with "
                "`gq.torch.load`"
            )

    def cache(
        self, layer: int, batch: int, length: int, format: CacheFormat, earlier: State | None = None
    ) -> State:
        if earlier is not None:
            return _grown(earlier, length)
        state = self._blocks[layer].empty(batch, length, format)
        if format in ("q4", "q8") and any(isinstance(part, Floats) for part in state.values()):
            warnings.warn(
                "this model's attention cannot read a packed cache, so its cache is float32",
                stacklevel=1,
            )
        return state
