"""Finding a model's layers in one trace of it, and proving that it can run a layer at a time."""

import collections
import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from gizquant_jax._tracing.dependencies import Slice, Slicer
from gizquant_jax.errors import GizquantError
from gizquant_jax.models._transformers import stages
from gizquant_jax.models._transformers.stages import Stages
from gizquant_jax.torch._weights import Weights

_TOKENS = (2, 3)
_TOKENS_KEY = ""
"""No parameter has this name."""


@dataclasses.dataclass(frozen=True)
class Survey:
    stages: Stages
    embed_keys: frozenset[str]
    head_keys: frozenset[str]
    layer_of: Mapping[str, int]
    """The layer of each parameter that belongs to one."""
    first_alike: tuple[int, ...]
    """For each layer, the first that computes the same function of its own parameters."""
    vocabulary: int


@dataclasses.dataclass(frozen=True)
class _LayerCall:
    index: int
    input: Array
    output: Array
    output_length: int | None


def _lists_of_layers(module: Any) -> dict[str, Any]:
    lists: dict[str, Any] = {}
    for path, child in module.named_modules():
        is_nested = any(path.startswith(f"{outer}.") for outer in lists)
        if isinstance(child, torch.nn.ModuleList) and not is_nested:
            lists[path] = child
    return lists


def _recording(forward: Callable[..., Any], index: int, calls: list[_LayerCall]) -> Any:
    def recorded(*args: Any, **kwargs: Any) -> Any:
        stream = stages.stream_of(args, kwargs)
        output = forward(*args, **kwargs)
        length = None if isinstance(output, torch.Tensor) else len(output)
        calls.append(_LayerCall(index, stream, stages.first_of(output), length))
        return output

    return recorded


def _refusal(weights: Weights, cause: str) -> GizquantError:
    return GizquantError(
        f"{type(weights.module).__name__} cannot run a layer at a time, since {cause}; open it "
        "with `gq.torch.load`"
    )


def _traced(weights: Weights) -> tuple[Slicer, Stages]:
    """The whole model, whose results are its logits and the stream around each layer."""
    module, found = weights.module, []
    lists = _lists_of_layers(module)

    def run(arrays: dict[str, Array]) -> dict[str, Any]:
        calls: dict[str, list[_LayerCall]] = collections.defaultdict(list)
        with stages.calling(weights, arrays, "eager"):
            for path, layers in lists.items():
                for index, layer in enumerate(layers):
                    layer.forward = _recording(layer.forward, index, calls[path])
            logits = stages.logits_of(module, arrays[_TOKENS_KEY], {})
        sizes = {
            path: sum(map(torch.numel, lists[path].parameters())) for path in lists if calls[path]
        }
        if not sizes:
            raise _refusal(weights, "it has no list of layers")
        path = max(sizes, key=sizes.__getitem__)
        if [call.index for call in calls[path]] != list(range(len(lists[path]))):
            raise _refusal(weights, f"it does not run each of {path!r} once and in order")
        shapes = {stream.shape for call in calls[path] for stream in (call.input, call.output)}
        if len(shapes) > 1 or (shape := shapes.pop())[:2] != _TOKENS:
            raise _refusal(weights, "its layers have no residual stream of [batch, tokens, width]")
        lengths = tuple(call.output_length for call in calls[path])
        found.append(Stages(weights, path, lengths, shape[2:]))
        inputs, outputs = zip(*((call.input, call.output) for call in calls[path]), strict=True)
        return {"inputs": inputs, "outputs": outputs, "logits": logits}

    specs = {key: jax.ShapeDtypeStruct(shape, jnp.float32) for key, shape in weights.shapes.items()}
    return Slicer(run, specs | {_TOKENS_KEY: jax.ShapeDtypeStruct(_TOKENS, jnp.int32)}), found[0]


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


def _check_within(weights: Weights, part: Slice, allowed: Callable[[str], bool], what: str) -> None:
    if stray := sorted(key for key in part.arguments if not allowed(key)):
        source = "the tokens" if stray[0] == _TOKENS_KEY else repr(stray[0])
        raise _refusal(weights, f"{what} depends on {source} other than by the residual stream")


def survey(weights: Weights) -> Survey:
    slicer, found = _traced(weights)
    inputs: Sequence[Any] = slicer.results["inputs"]
    outputs: Sequence[Any] = slicer.results["outputs"]
    if any(before is not after for before, after in zip(outputs, inputs[1:], strict=False)):
        raise _refusal(weights, "it changes the residual stream between its layers")
    layer_of = {
        key: int(recipe.targets[0].removeprefix(f"{found.path}.").partition(".")[0])
        for recipe in weights.recipes
        for key in recipe.keys
        if recipe.targets[0].startswith(f"{found.path}.")
    }
    embed, head = (
        slicer.between(None, inputs[0]),
        slicer.between(outputs[-1], slicer.results["logits"]),
    )
    _check_within(weights, embed, lambda key: key not in layer_of, "its embedding")
    _check_within(weights, head, lambda key: key not in (_TOKENS_KEY, *layer_of), "its head")
    first_of_kind: dict[Hashable, int] = {}
    first_alike = []
    for index, layer in enumerate(found.layers):
        block = slicer.between(inputs[index], outputs[index])
        own = {key for key in layer_of if layer_of[key] == index}
        _check_within(weights, block, own.__contains__, f"layer {index}")
        prefix = f"{found.path}.{index}."
        used = tuple(key.removeprefix(prefix) for key in block.arguments)
        parts = frozenset(key.removeprefix(prefix) for key in own)
        kind = block.fingerprint, used, parts, _settings(layer, index, weights.module.config)
        first_alike.append(first_of_kind.setdefault(kind, index))
    return Survey(
        found,
        embed_keys=frozenset(embed.arguments) - {_TOKENS_KEY},
        head_keys=frozenset(head.arguments),
        layer_of=layer_of,
        first_alike=tuple(first_alike),
        vocabulary=slicer.results["logits"].aval.shape[-1],
    )
