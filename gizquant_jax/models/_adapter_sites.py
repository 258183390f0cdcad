"""Where PEFT's names, which are transformers', lie among a model's parameters."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from gizquant_jax.models._config import IN_PAIRS, Config, TransformersConfig
from gizquant_jax.models._tensor_names import EMBEDDINGS, HEAD, hf_name

if TYPE_CHECKING:
    from gizquant_jax.torch._weights import Weights


class Layer(NamedTuple):
    """A linear layer or an embedding."""

    stem: str
    """What the names of its parameters start with."""
    shape: tuple[int, ...]
    """Of its weight."""
    input_axis: int
    """The axis of that which it sums over, or looks tokens up along."""
    is_embedding: bool = False


class Sites(NamedTuple):
    layers: dict[str, Layer]
    """By their paths."""
    parts: dict[str, str]
    """The parameter for each of transformers' tensors. One that is tied may be added."""
    ties: Mapping[str, str]
    """For each tensor that has no parameter of its own, the one that it is the same as."""


def of_weights(weights: "Weights", part_of: Callable[[str], str] = str) -> Sites:
    import torch

    layers = {}
    for path, module in weights.module.named_modules():
        is_embedding = isinstance(module, torch.nn.Embedding)
        is_transposed = type(module).__name__ == "Conv1D"
        if is_embedding or is_transposed or isinstance(module, torch.nn.Linear):
            input_axis = 0 if is_embedding or is_transposed else 1
            layers[path] = Layer(
                part_of(path), tuple(module.weight.shape), input_axis, is_embedding
            )
    parts = {name: part_of(name) for name in (*weights.shapes, *weights.ties)}
    return Sites(layers, parts, weights.ties)


def of_model(config: Config | TransformersConfig, parts: Mapping[str, Any]) -> Sites:
    """`parts` is the flattened `Model.params`."""
    if isinstance(config, TransformersConfig):
        sites = of_weights(config.weights, config.part_of)
        ties = {name: tied for name, tied in sites.ties.items() if sites.parts[name] not in parts}
        return sites._replace(ties=ties)
    shapes = {HEAD: parts[EMBEDDINGS].shape} | {part: parts[part].shape for part in parts}
    layers = {}
    for part, shape in shapes.items():
        stem = part.replace(IN_PAIRS, ".weight").removesuffix(".weight")
        # transformers' router, like its experts, is no layer that PEFT could wrap.
        if len(shape) == 2 and part.endswith(".weight") and not stem.endswith("ffn_gate_inp"):
            is_embedding = stem.endswith("_embd")
            is_transposed = config.inputs_first and stem.startswith("blk.")
            input_axis = 0 if is_embedding or is_transposed else 1
            layers[hf_name(config, stem)] = Layer(stem, shape, input_axis, is_embedding)
    ties = {} if HEAD in parts else {hf_name(config, HEAD): hf_name(config, EMBEDDINGS)}
    return Sites(layers, {hf_name(config, part): part for part in shapes}, ties)
