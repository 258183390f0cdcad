"""Finding a model's stages in one trace of it, and proving that each can run by itself."""

import collections
import dataclasses
import hashlib
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import Array

from gizquant_jax._tracing.dependencies import Slicer
from gizquant_jax.errors import GizquantError
from gizquant_jax.models._transformers import calling, stages
from gizquant_jax.models._transformers.stages import LayerStages, Stages, WholeStages
from gizquant_jax.torch._weights import Weights

_TOKENS = (2, 3)
_TOKENS_KEY = ""
"""No parameter has this name."""


@dataclasses.dataclass(frozen=True)
class Survey:
    stages: Stages
    embed_keys: frozenset[str]
    head_keys: frozenset[str]
    """The parameters that those two stages read."""
    layer_of: Mapping[str, int]
    """The block of each parameter that belongs to one."""
    first_alike: tuple[int, ...]
    """For each block, the first that computes the same function of its own parameters."""
    width: int
    vocabulary: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Call:
    """Of a layer, or of the head's last linear layer."""

    input: Any
    output: Any
    index: int = jax.tree.static()
    output_length: int | None = jax.tree.static()


class _Trace(NamedTuple):
    """Its arrays are variables of the slicer's jaxpr."""

    slicer: Slicer
    logits: Any
    head_calls: Sequence[_Call]
    layer_calls: Mapping[str, Sequence[_Call]]
    """By the path of their list."""


def _lists_of_layers(module: Any) -> dict[str, Any]:
    lists: dict[str, Any] = {}
    for path, child in module.named_modules():
        is_nested = any(path.startswith(f"{outer}.") for outer in lists)
        if isinstance(child, torch.nn.ModuleList) and not is_nested:
            lists[path] = child
    return lists


def _record(layer: Any, index: int, calls: list[_Call]) -> None:
    forward: Callable[..., Any] = layer.forward

    def recorded(*args: Any, **kwargs: Any) -> Any:
        stream = stages.stream_of(args, kwargs)
        output = forward(*args, **kwargs)
        length = None if isinstance(output, torch.Tensor) else len(output)
        calls.append(_Call(stream, stages.first_of(output), index, length))
        return output

    layer.forward = recorded


def _traced(weights: Weights) -> _Trace:
    module = weights.module

    def run(arrays: dict[str, Array]) -> tuple[Any, ...]:
        head_calls: list[_Call] = []
        layer_calls: dict[str, list[_Call]] = collections.defaultdict(list)
        with calling.calling(weights, arrays, "eager"):
            for path, layers in _lists_of_layers(module).items():
                for index, layer in enumerate(layers):
                    _record(layer, index, layer_calls[path])
            if (head := module.get_output_embeddings()) is not None:
                _record(head, 0, head_calls)
            logits = calling.logits_of(module, arrays[_TOKENS_KEY], {})
        return logits, head_calls, {path: calls for path, calls in layer_calls.items() if calls}

    specs = {key: jax.ShapeDtypeStruct(shape, jnp.float32) for key, shape in weights.shapes.items()}
    slicer = Slicer(run, specs | {_TOKENS_KEY: jax.ShapeDtypeStruct(_TOKENS, jnp.int32)})
    return _Trace(slicer, *slicer.results)


def _settings(layer: Any, index: int, config: Any) -> Hashable:
    """What might make a layer differ from another at a length that the trace does not have."""
    plain = (bool, int, float, str, tuple, type(None))
    attributes = [
        (path, type(module).__name__, name, repr(value))
        for path, module in layer.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, plain) and not (name.startswith("layer_") and type(value) is int)
    ]
    layer_types = getattr(config.get_text_config(), "layer_types", None) or ()
    return hashlib.sha256(repr((attributes, layer_types[index : index + 1])).encode()).digest()


def _is_one_stream(calls: Sequence[_Call], count: int) -> bool:
    """Whether each layer runs once, on the output of the one before it."""
    shapes = {stream.aval.shape for call in calls for stream in (call.input, call.output)}
    return (
        [call.index for call in calls] == list(range(count))
        and all(before.output is after.input for before, after in itertools.pairwise(calls))
        and len(shapes) == 1
        and shapes.pop()[:2] == _TOKENS
    )


def _by_layers(weights: Weights, trace: _Trace) -> Survey | None:
    """None if anything but the residual stream passes from one stage to a later one."""
    module, between = weights.module, trace.slicer.between
    if not trace.layer_calls:
        return None
    path = max(
        trace.layer_calls,
        key=lambda path: sum(map(torch.numel, module.get_submodule(path).parameters())),
    )
    calls, layers = trace.layer_calls[path], module.get_submodule(path)
    if not _is_one_stream(calls, len(layers)):
        return None
    token_shape = calls[0].input.aval.shape[2:]
    found = LayerStages(weights, path, tuple(call.output_length for call in calls), token_shape)
    layer_of = {
        key: int(recipe.targets[0].removeprefix(f"{path}.").partition(".")[0])
        for recipe in weights.recipes
        for key in recipe.keys
        if recipe.targets[0].startswith(f"{path}.")
    }
    embed_keys = frozenset(between(None, calls[0].input).arguments) - {_TOKENS_KEY}
    head_keys = frozenset(between(calls[-1].output, trace.logits).arguments)
    if not (embed_keys | head_keys).isdisjoint([_TOKENS_KEY, *layer_of]):
        return None
    first_of_kind: dict[Hashable, int] = {}
    first_alike = []
    for index, call in enumerate(calls):
        block, prefix = between(call.input, call.output), found.prefix(index)
        own = {key for key in layer_of if layer_of[key] == index}
        if not own.issuperset(block.arguments):
            return None
        used = tuple(key.removeprefix(prefix) for key in block.arguments)
        parts = frozenset(key.removeprefix(prefix) for key in own)
        kind = block.fingerprint, used, parts, _settings(layers[index], index, module.config)
        first_alike.append(first_of_kind.setdefault(kind, index))
    sizes = math.prod(token_shape), trace.logits.aval.shape[-1]
    return Survey(found, embed_keys, head_keys, layer_of, tuple(first_alike), *sizes)


def _as_one_block(weights: Weights, trace: _Trace) -> Survey | None:
    if len(trace.head_calls) != 1 or trace.head_calls[0].input.aval.shape[:-1] != _TOKENS:
        return None
    stream = trace.head_calls[0].input
    head_keys = frozenset(trace.slicer.between(stream, trace.logits).arguments)
    if _TOKENS_KEY in head_keys:
        return None
    block_keys = set(trace.slicer.between(None, stream).arguments) - {_TOKENS_KEY}
    # A converter takes its tensors together, even if the model reads only some of its results.
    recipes = (recipe for recipe in weights.recipes if not block_keys.isdisjoint(recipe.keys))
    layer_of = {key: 0 for recipe in recipes for key in recipe.keys}
    sizes = stream.aval.shape[-1], trace.logits.aval.shape[-1]
    return Survey(WholeStages(weights), frozenset(), head_keys, layer_of, (0,), *sizes)


def survey(weights: Weights) -> Survey:
    trace = _traced(weights)
    found = _by_layers(weights, trace) or _as_one_block(weights, trace)
    if found is None:
        raise GizquantError(
            f"the logits of {type(weights.module).__name__} do not come from one head on one "
            "residual stream; open it with `gq.torch.load`"
        )
    return found
