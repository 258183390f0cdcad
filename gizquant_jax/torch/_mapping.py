"""Which of a checkpoint's tensors make which of a module's, by transformers' own mapping.

transformers renames, stacks, joins and splits tensors as it loads them. Here only the renaming is
done then. The rest is traced with the model, so that packed weights stay as they were stored.
"""

import copy
import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from transformers import conversion_mapping
from transformers import core_model_loading as loading

from gizquant_jax._io import experts
from gizquant_jax.errors import GizquantError
from gizquant_jax.torch._environment import dtype_of, environment, to_torch
from gizquant_jax.torch._joined import Joined
from gizquant_jax.torch._weights import Recipe, Weights

Shape = tuple[int, ...]

_OLD_CONSTANTS = (
    r"rotary_emb\.inv_freq",
    r"(^|\.)position_ids$",
    r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$",
)
"""Old checkpoints have these, which transformers now computes for itself."""
_REMEDY = "take the weights that go with this config.json"


@dataclasses.dataclass(frozen=True)
class _Source:
    """One tensor of the checkpoint."""

    name: str
    key: str
    """Its name among the parameters: the module's own, unless it is converted."""
    target: str
    pattern: str | None
    """The pattern by which a converter takes it."""
    is_stack: bool
    is_transposed: bool = False
    """Whether the module has its last two axes the other way round."""


@dataclasses.dataclass(frozen=True)
class Mapped:
    weights: Weights
    names: dict[str, str]
    """The checkpoint's name for each parameter."""
    unplaced: tuple[str, ...]
    """The checkpoint's tensors that the module has no place for, and does not say to ignore."""
    ignored: tuple[str, ...]


class _Mapper:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.slots = module.state_dict()
        transforms = conversion_mapping.get_model_conversion_mapping(module)
        self.renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        self.converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]

    def source(self, name: str, is_stack: bool) -> _Source | None:
        """None if the module has no place for it."""
        spelling = experts.member_name(name, 0) if is_stack else name
        prefix = self.module.base_model_prefix
        for renamings, converters in ((self.renamings, self.converters), ([], [])):
            rename = functools.partial(loading.rename_source_key, spelling, renamings)
            target, pattern = rename(converters, prefix, self.slots)
            if target not in self.slots:
                continue
            key = target
            if pattern is not None:
                key, _ = rename([])
                # A checkpoint of the base model lacks the prefix that one with a head has.
                key = key.removeprefix(f"{prefix}.")
                key = f"{prefix}.{key}" if target.startswith(f"{prefix}.") else key
            key = experts.stack_name(key) if is_stack else key
            return _Source(name, key, target, pattern, is_stack)
        return self._imported_stack(name)

    def _imported_stack(self, name: str) -> _Source | None:
        """An importer gives gpt-oss's `down_proj` as a `down_proj.weight` with its inputs last."""
        target = name.removesuffix(".weight")
        if target not in self.slots or self.slots[target].ndim != 3:
            return None
        owner = self.module.get_submodule(target.rpartition(".")[0])
        if not hasattr(owner, "is_transposed"):
            return None
        return _Source(name, name, target, None, False, is_transposed=owner.is_transposed)

    def recipe(self, sources: Sequence[_Source], shapes: Mapping[str, Shape]) -> Recipe:
        """For all the tensors that one converter takes at once, or for a single one."""
        first, target = sources[0], sources[0].target
        if len({source.key for source in sources}) < len(sources):
            raise GizquantError(f"{first.name!r} and {sources[1].name!r} are one; remove either")
        converter = None
        if first.pattern is not None:
            converter = next(c for c in self.converters if first.pattern in c.source_patterns)
            order = converter.source_patterns
            sources = sorted(sources, key=lambda source: order.index(source.pattern))
        elif first.is_stack:
            return self._unstacking(first, shapes[first.name])
        operations = _remaining_operations(converter, first)

        def converted(tensors: Sequence[Any]) -> dict[str, Any]:
            if not operations:
                [tensor] = tensors
                return {target: tensor.transpose(-1, -2) if first.is_transposed else tensor}
            fresh: Any = copy.deepcopy(converter)
            fresh.operations = operations
            for source, tensor in zip(sources, tensors, strict=True):
                fresh.add_tensor(target, source.name, source.pattern, tensor.clone)
            results = fresh.convert(target, model=self.module, config=self.module.config)
            return {name: t[0] if isinstance(t, list) else t for name, t in results.items()}

        try:
            results = converted([torch.empty(shapes[s.name], device="meta") for s in sources])
        except Exception as error:  # Its operations raise whatever torch does for wrong shapes.
            raise GizquantError(
                f"transformers cannot make {target!r} of {first.name!r} ({error}); {_REMEDY}"
            ) from None
        self._check_shapes(first.name, results)

        def convert(arrays: Sequence[Array]) -> Sequence[Any]:
            if [type(operation) for operation in operations] == [loading.Concatenate]:
                return [Joined(arrays, operations[0].dim, environment())]
            return list(converted(to_torch(arrays)).values())

        keys = tuple(source.key for source in sources)
        return Recipe(keys, tuple(results), dtype_of(self.slots[next(iter(results))]), convert)

    def _unstacking(self, source: _Source, shape: Shape) -> Recipe:
        """For a model that keeps a module for each expert."""
        targets = tuple(experts.member_name(source.key, index) for index in range(shape[0]))
        self._check_shapes(
            source.name, dict.fromkeys(targets, torch.empty(shape[1:], device="meta"))
        )
        dtype = dtype_of(self.slots[source.target])
        return Recipe((source.key,), targets, dtype, lambda stack: to_torch(jnp.unstack(*stack)))

    def _check_shapes(self, name: str, tensors: Mapping[str, Any]) -> None:
        for target, tensor in tensors.items():
            if target not in self.slots:
                raise GizquantError(f"{name!r} makes {target!r}, which the model lacks; {_REMEDY}")
            if tensor.shape != self.slots[target].shape:
                raise GizquantError(
                    f"{name!r} makes {target!r} {list(tensor.shape)}, where the config says "
                    f"{list(self.slots[target].shape)}; {_REMEDY}"
                )

    def ties(self, made: set[str]) -> dict[str, str]:
        """As in transformers, any of some tied tensors stands in for those that are not stored."""
        pairs = self.module.all_tied_weights_keys
        ties = {}
        for name in self.slots.keys() - made:
            root = pairs.get(name, name)
            tied = [root, *(alias for alias in pairs if pairs[alias] == root)]
            stored = next((each for each in tied if each in made), None)
            if stored is not None:
                ties[name] = stored
        return ties


def _remaining_operations(converter: Any, source: _Source) -> list[Any]:
    """Those of a converter, without the stacking of experts that are stacked already."""
    operations = [] if converter is None else converter.operations
    if not source.is_stack:
        return operations
    if not operations or type(operations[0]) is not loading.MergeModulelist or operations[0].dim:
        raise GizquantError(
            f"transformers does not run {source.name!r} as one stack of experts, so JAX cannot "
            "trace this model"
        )
    return operations[1:]


def _matches(name: str, patterns: Any) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


def mapped(module: Any, shapes: Mapping[str, Shape], stacks: frozenset[str]) -> Mapped:
    """How tensors of these names and shapes fill a module. The `stacks` are of separate experts."""
    mapper = _Mapper(module)
    groups: dict[str, list[_Source]] = {}
    left_over = []
    for name in sorted(shapes, key=loading.dot_natural_key):
        if source := mapper.source(name, name in stacks):
            groups.setdefault(source.target, []).append(source)
        else:
            left_over.append(name)
    recipes = [mapper.recipe(sources, shapes) for sources in groups.values()]
    made = {target for recipe in recipes for target in recipe.targets}
    ties = mapper.ties(made)
    if absent := [name for name in mapper.slots if name not in made and name not in ties]:
        stray = f", and has no place for {left_over[0]!r}" if left_over else ""
        raise GizquantError(f"{type(module).__name__} lacks {absent[0]!r}{stray}; {_REMEDY}")
    names = {source.key: source.name for sources in groups.values() for source in sources}
    patterns = (*_OLD_CONSTANTS, *(module._keys_to_ignore_on_load_unexpected or ()))
    return Mapped(
        Weights(module, recipes, {key: shapes[name] for key, name in names.items()}, ties),
        names,
        unplaced=tuple(name for name in left_over if not _matches(name, patterns)),
        ignored=tuple(name for name in left_over if _matches(name, patterns)),
    )
