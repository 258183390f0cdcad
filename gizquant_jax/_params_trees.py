"""How `save` and `load` treat a `Model`'s `params`, which no container stores as they are.

`models` is imported only for such a tree, since that takes a while.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gizquant_jax._io import experts, manifest, writing
from gizquant_jax._io.checkpoint import Checkpoint
from gizquant_jax.errors import GizquantError

_GGUF_EMBEDDINGS = "token_embd.weight"
_HF_EMBEDDINGS = re.compile(r"(.*\.)?(embed_tokens|wte)\.weight")


def is_params(tree: Any) -> bool:
    has_embeddings = isinstance(tree, Mapping) and _GGUF_EMBEDDINGS in tree
    return has_embeddings and isinstance(tree.get("blk"), list | tuple)


def was_params(checkpoint: Checkpoint) -> bool:
    """Whether `checkpoint_for` made it."""
    return [_GGUF_EMBEDDINGS] in checkpoint.paths.values() and describes_model(checkpoint)


def describes_model(checkpoint: Checkpoint) -> bool:
    """Whether it has a model's GGUF keys, or a config and tensors that are named to go with it."""
    has_config = "model_type" in checkpoint.config and _GGUF_EMBEDDINGS not in checkpoint.entries
    return has_config or manifest.gguf_architecture(checkpoint) is not None


@contextmanager
def checkpoint_for(
    output: Path, params: Any, source: Checkpoint, separate_packed_experts: bool
) -> Iterator[Checkpoint]:
    """The model of `source` with these parameters."""
    from gizquant_jax.models import _orientation, _origin, _saving, _tensor_names

    source = experts.stacked(source)
    roles = _tensor_names.roles_of(source)
    origin = _origin.Origin.of(source, roles, _orientation.parts_of(source, roles)[0])
    with _saving.checkpoint_for(output, params, origin, separate_packed_experts) as checkpoint:
        embeddings = next(filter(_is_embeddings, checkpoint.entries), "lm_head.weight")
        yield dataclasses.replace(checkpoint, paths={embeddings: [_GGUF_EMBEDDINGS]})


def as_params(checkpoint: Checkpoint) -> Checkpoint:
    """A model's tensors with the names, the paths and the order of rows that `params` has."""
    if not describes_model(checkpoint):
        return checkpoint
    from gizquant_jax.models import _orientation, _tensor_names

    checkpoint = experts.stacked(checkpoint)
    _, parts = _orientation.parts_of(checkpoint, _tensor_names.roles_of(checkpoint))
    return Checkpoint(parts, paths={part: _orientation.path_of(part) for part in parts})


def _is_embeddings(name: str) -> bool:
    return name == _GGUF_EMBEDDINGS or bool(_HF_EMBEDDINGS.fullmatch(name))


def check_names(output: Path, checkpoint: Checkpoint, source: Checkpoint) -> None:
    """Refuse a model's tensors that would not open with the description that they are given."""
    if not describes_model(source) or not any(map(_is_embeddings, checkpoint.entries)):
        return
    has_gguf_names = any(name.startswith((_GGUF_EMBEDDINGS, "blk.")) for name in checkpoint.entries)
    if has_gguf_names != bool(manifest.gguf_architecture(source)):
        namer = "GGUF" if has_gguf_names else "transformers"
        cause = f"the tensors are named as in {namer}, unlike those of the config or keys"
    elif writing.container_of(output) == "gguf" and not has_gguf_names:
        cause = "a GGUF has no place for config.json"
    else:
        return
    raise GizquantError(
        f"{cause}, so this would not open as a model; use `Model.save` or `convert`"
    )
