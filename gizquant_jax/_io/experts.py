"""A mixture's experts as one stack for each projection, and as the hub's separate tensors.

The stack `mlp.experts.up_proj.weight` stands for `mlp.experts.0.up_proj.weight` and the rest.
"""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from gizquant_jax._formats.quantized import TILE_LAYOUT
from gizquant_jax._formats.registry import spell
from gizquant_jax._io.checkpoint import Checkpoint, Entry, require
from gizquant_jax._ops.definitions import reordered
from gizquant_jax.errors import GizquantError

_USUAL_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_PROJECTIONS = {"mixtral": ("w1", "w3", "w2"), "qwen3_moe": _USUAL_PROJECTIONS}
"""Each model type's names for the gate, up and down projections."""
_PROJECTION = r"(?:gate_proj|up_proj|down_proj|w[123])\.(?:weight|bias)"
_SEPARATE = re.compile(rf"(.*\.experts)\.(0|[1-9]\d*)\.({_PROJECTION})")
_STACK = re.compile(rf"(.*\.experts)\.({_PROJECTION})")
_FUSED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
"""How transformers holds them in memory, and saves them on request."""
_MLX_STACK = re.compile(r"(.*)\.switch_mlp\.(gate_proj|up_proj|down_proj)\.weight")
"""mlx-lm stacks them as we do, and has these names in every model."""


def _is_mixture(checkpoint: Checkpoint) -> bool:
    return not checkpoint.gguf_keys and str(checkpoint.config.get("model_type")) in _PROJECTIONS


def stacks_in(checkpoint: Checkpoint) -> list[str]:
    """The names of its stacks of experts, which are `[experts, outputs, inputs]`."""
    names = [name for name in checkpoint.entries if _STACK.fullmatch(name)]
    if names and _is_mixture(checkpoint):
        return names
    return [name for name in names if name in checkpoint.stacks]


def member_name(stack: str, index: int) -> str:
    head, _, tail = stack.rpartition(".experts.")
    return f"{head}.experts.{index}.{tail}"


def stack_name(member: str) -> str:
    return re.sub(r"\.experts\.\d+\.", ".experts.", member)


def members_of_stacks(checkpoint: Checkpoint, of_any_model: bool = False) -> dict[str, list[str]]:
    """For each stack that `stacked` would make, the names of its tensors in order."""
    if not of_any_model and not _is_mixture(checkpoint):
        return {}
    own_names = _PROJECTIONS.get(str(checkpoint.config.get("model_type")), _USUAL_PROJECTIONS)
    by_index: dict[str, dict[int, str]] = defaultdict(dict)
    for name in (*checkpoint.entries, *checkpoint.ties):
        if match := _SEPARATE.fullmatch(name):
            by_index[f"{match[1]}.{match[3]}"][int(match[2])] = name
    stacks = {}
    for stack, members in by_index.items():
        if missing := sorted(set(range(len(members))) - members.keys()):
            raise GizquantError(f"{stack!r} lacks expert {missing[0]}; download the model again")
        stacks[stack] = [members[index] for index in sorted(members)]
    for match in filter(None, map(_MLX_STACK.fullmatch, checkpoint.entries)):
        projection = own_names[_USUAL_PROJECTIONS.index(match[2])]
        stacks.setdefault(f"{match[1]}.experts.{projection}.weight", []).append(match[0])
    for stack, names in stacks.items():
        if stack in checkpoint.entries or (len(names) > 1 and _MLX_STACK.fullmatch(names[-1])):
            raise GizquantError(f"{stack!r} is there in two forms; remove one of them")
    return stacks


def stacked(checkpoint: Checkpoint, of_any_model: bool = False) -> Checkpoint:
    """The same model with its experts stacked. Packed ones stay packed.

    By default, only the mixtures that the built-in decoder runs are changed.
    """
    members = members_of_stacks(checkpoint, of_any_model)
    stack_of = {name: stack for stack, names in members.items() for name in names}
    entries: dict[str, Entry] = {}
    for name, entry in checkpoint.entries.items():
        fused = _FUSED.fullmatch(name)
        if fused and entry.spec.ndim == 3 and not entry.packed and _is_mixture(checkpoint):
            gate, up, down = (
                f"{fused[1]}.{projection}.weight"
                for projection in _PROJECTIONS[checkpoint.config["model_type"]]
            )
            entries |= {down: entry} if fused[2] == "down_proj" else _halves(gate, up, entry)
        elif name not in stack_of:
            entries[name] = entry
        elif _MLX_STACK.fullmatch(name):
            entries[stack_of[name]] = entry
        elif (stack := stack_of[name]) not in entries:
            tensors = (checkpoint.entries[checkpoint.ties.get(n, n)] for n in members[stack])
            entries[stack] = _stack(dict(zip(members[stack], tensors, strict=True)))
    ties = {alias: name for alias, name in checkpoint.ties.items() if alias not in stack_of}
    paths = {name: path for name, path in checkpoint.paths.items() if name not in stack_of}
    stacks = checkpoint.stacks | frozenset(() if _is_mixture(checkpoint) else members)
    return dataclasses.replace(checkpoint, entries=entries, ties=ties, paths=paths, stacks=stacks)


def _described(entry: Entry) -> str:
    kind = spell(entry.packed_spec.scheme) if entry.packed else entry.spec.dtype
    return f"{kind}{list(entry.spec.shape)}"


def _stack(members: Mapping[str, Entry]) -> Entry:
    (first_name, first), *others = members.items()
    for name, entry in others:
        if _described(entry) != _described(first) or entry.spec.dtype != first.spec.dtype:
            raise GizquantError(
                f"{name!r} is {_described(entry)}, but {first_name!r} is {_described(first)}; a "
                "layer's experts run as one stack, so convert them to one format"
            )
    spec = jax.tree.map(lambda leaf: leaf.update(shape=(len(members), *leaf.shape)), first.spec)

    def read() -> Any:
        stacks = [np.empty(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(spec)]
        for index, entry in enumerate(members.values()):
            expert = reordered(entry.read(), TILE_LAYOUT) if entry.packed else entry.read()
            for stack, leaf in zip(stacks, jax.tree.leaves(expert), strict=True):
                stack[index] = leaf
        return jax.tree.unflatten(jax.tree.structure(spec), stacks)

    return Entry(spec, read)


def _halves(gate: str, up: str, entry: Entry) -> dict[str, Entry]:
    experts, rows, inputs = entry.spec.shape
    require(rows % 2 == 0, f"{gate!r} and {up!r} cannot share {rows} rows")
    spec = jax.ShapeDtypeStruct((experts, rows // 2, inputs), entry.spec.dtype)
    return {
        gate: Entry(spec, lambda: entry.read()[:, : rows // 2].copy()),
        up: Entry(spec, lambda: entry.read()[:, rows // 2 :].copy()),
    }


def separated(checkpoint: Checkpoint, packed_too: bool) -> Checkpoint:
    """The same model with a tensor for each expert, which is how other programs read it."""
    stacks = set(stacks_in(checkpoint))
    entries: dict[str, Entry] = {}
    for name, entry in checkpoint.entries.items():
        if name not in stacks or (
            entry.packed and not packed_too and name not in checkpoint.stacks
        ):
            entries[name] = entry
            continue
        spec = jax.tree.map(lambda leaf: leaf.update(shape=leaf.shape[1:]), entry.spec)
        read_expert = _reader_of_experts(entry)
        for index in range(entry.spec.shape[0]):
            entries[member_name(name, index)] = Entry(spec, functools.partial(read_expert, index))
    return dataclasses.replace(checkpoint, entries=entries, stacks=frozenset())


def _reader_of_experts(entry: Entry) -> Callable[[int], Any]:
    """The stack is read once, and is let go when each of its experts has been."""
    unread: dict[int, Any] = {}

    def expert_of(stack: Any, index: int) -> Any:
        return jax.tree.map(lambda leaf: leaf[index], stack)

    def read(index: int) -> Any:
        if index not in unread:
            stack = jax.device_get(entry.read())
            unread.update({each: expert_of(stack, each) for each in range(stack.shape[0])})
        return unread.pop(index)

    return read
