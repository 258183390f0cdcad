"""A checkpoint as a `TransformersDecoder`, and the part that each of its tensors plays there."""

import functools
import tomllib
from pathlib import Path
from typing import Any

from gizquant_jax._io.checkpoint import Checkpoint
from gizquant_jax.errors import GizquantError
from gizquant_jax.models._config import TransformersConfig
from gizquant_jax.models._tensor_names import Roles
from gizquant_jax.models._transformers.decoder import TransformersDecoder
from gizquant_jax.models._transformers.stages import LayerStages
from gizquant_jax.models._transformers.survey import Survey, survey
from gizquant_jax.torch import _pretrained
from gizquant_jax.torch._weights import Weights

_LISTS = tomllib.loads(Path(__file__).with_name("checked.toml").read_text(encoding="utf-8"))
CHECKED = frozenset(_LISTS["generate"] + _LISTS["evaluate"])
"""The model types that the tests have compared with transformers."""

_CONTEXT_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len")
_CONTEXT_WITHOUT_LIMIT = 1 << 17


def _rope_sections(config: Any) -> list[dict[str, Any]]:
    parameters = getattr(config, "rope_parameters", None) or {}
    return [parameters, *(each for each in parameters.values() if isinstance(each, dict))]


def _context(module: Any) -> int:
    config = module.config.get_text_config()
    limits = (getattr(config, key, None) for key in _CONTEXT_KEYS)
    context = next((limit for limit in limits if limit and limit > 0), _CONTEXT_WITHOUT_LIMIT)
    if any(hasattr(each, "create_position_ids_from_input_ids") for each in module.modules()):
        context -= config.pad_token_id + 1  # RoBERTa's first position follows that token's.
    for rope in _rope_sections(config):
        # LongRoPE changes the angles of all tokens once they pass its original context.
        if rope.get("rope_type") == "longrope":
            context = min(context, rope["original_max_position_embeddings"])
    return context


def _fix_dynamic_frequencies(module: Any) -> None:
    """They change only past the context, by a branch that cannot be traced."""
    for each in module.modules():
        kind = getattr(each, "rope_type", None)
        if kind == "dynamic":
            each.rope_type = "default"
        elif isinstance(kind, dict):
            each.rope_type = {key: name.replace("dynamic", "default") for key, name in kind.items()}


def _head_name(found: Survey) -> str:
    module = found.stages.weights.module
    head = module.get_output_embeddings()
    return next(f"{path}.weight" for path, each in module.named_modules() if each is head)


def _part_of(found: Survey, name: str) -> str:
    """A block's tensors and modules are named "blk.N.", and then as within their layer."""
    if isinstance(found.stages, LayerStages) and name.startswith(f"{found.stages.path}."):
        return "blk" + name.removeprefix(found.stages.path)
    layer = found.layer_of.get(name, found.layer_of.get(f"{name}.weight"))
    return name if layer is None else f"blk.{layer}.{name}"


@functools.lru_cache(maxsize=4)
def _described(weights: Weights) -> tuple[Survey, TransformersConfig]:
    module = weights.module
    _fix_dynamic_frequencies(module)
    found = survey(weights)
    context = _context(module)
    decoder = TransformersDecoder(found, context)
    decoder.check_is_causal()
    config = TransformersConfig(
        architecture=module.config.model_type,
        layers=len(decoder.blocks),
        width=found.width,
        context=context,
        vocabulary=min(found.vocabulary, module.get_input_embeddings().weight.shape[0]),
        decoder=decoder,
        weights=weights,
        part_of=functools.partial(_part_of, found),
    )
    return found, config


def roles_of(checkpoint: Checkpoint) -> Roles:
    """Any experts must be stacked."""
    mapped = _pretrained.mapped(checkpoint, causal=True)
    found, config = _described(mapped.weights)
    if (model_type := checkpoint.config["model_type"]) not in CHECKED:
        raise GizquantError(
            f"model_type = {model_type!r} is no causal language model whose results were checked; "
            "open it with `gq.torch.load`, and compare its logits with torch's"
        )
    names = {config.part_of(key): name for key, name in mapped.names.items()}
    # A head that shares its weight with a block has it once more, under its own name.
    for alias, key in mapped.weights.ties.items():
        if key in found.head_keys and key in found.layer_of and alias == _head_name(found):
            names[alias] = mapped.names[key]
    used = {*found.layer_of, *found.embed_keys, *found.head_keys}
    return Roles(
        config,
        names,
        config.vocabulary,
        activation_scales=mapped.unplaced,
        idle_parts=frozenset(mapped.names.keys() - used),
        ignored=mapped.ignored,
    )
