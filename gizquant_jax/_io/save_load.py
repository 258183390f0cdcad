"""`save` and `load`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from gizquant_jax import _trees
from gizquant_jax._backends.dispatch import Chip
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._io import atomic, reading, writing
from gizquant_jax._io.checkpoint import Checkpoint, Entry
from gizquant_jax._io.reading import Source
from gizquant_jax._ops.definitions import reordered
from gizquant_jax._ops.sharding import partition_specs
from gizquant_jax.errors import GizquantError, error_context

Placement = Sharding | Mapping[str, Sharding] | Callable[[str, Any], Sharding | None] | None

_NUMBERS = (bool, int, float)


def _checkpoint(tree: Any) -> Checkpoint:
    entries: dict[str, Entry] = {}
    ties: dict[str, str] = {}
    first_names: dict[int, str] = {}
    for name, leaf in _trees.flatten(tree)[0].items():
        if isinstance(leaf, _NUMBERS):
            entries[name] = Entry.of(np.asarray(leaf))
        elif id(leaf) in first_names:
            ties[name] = first_names[id(leaf)]
        elif _trees.is_tensor(leaf) and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            with error_context(repr(name)):
                entries[name], first_names[id(leaf)] = Entry.of(leaf), name
        elif not callable(leaf):
            remedy = "save its `jax.random.key_data`" if _trees.is_tensor(leaf) else "leave it out"
            raise GizquantError(f"{name!r} is neither a plain array nor a packed weight; {remedy}")
    steps = {name: path for name, path in _trees.key_paths(tree).items() if path != name.split(".")}
    return Checkpoint(entries, ties=ties, paths=steps)


def save(
    path: Source,
    tree: Any,
    *,
    overwrite: bool = False,
    metadata_from: Source | None = None,
    shard_size: int = writing.SHARD_SIZE,
) -> None:
    """Write any pytree of arrays and packed weights. The output appears whole or not at all.

    The suffix chooses .safetensors, .gguf or .onnx. Any other name becomes a folder of safetensors
    shards of about `shard_size` bytes. A leaf that stands twice in the tree is stored once, and
    functions, which Equinox keeps among its leaves, are left to `load(like=...)`.

    `metadata_from` is a checkpoint whose GGUF keys, ONNX graph, or config and tokenizer go along.

        save("model.safetensors", {"w": encode(jnp.ones((64, 256)))})
    """
    path, checkpoint = Path(path).expanduser(), _checkpoint(tree)
    if metadata_from is not None:
        contents = {"entries": checkpoint.entries, "ties": checkpoint.ties, "paths": {}}
        checkpoint = dataclasses.replace(reading.read(metadata_from), **contents)  # type: ignore[arg-type]
    with atomic.staged(path, writing.is_folder(path), overwrite) as stage, error_context(str(path)):
        writing.write(stage, checkpoint, shard_size)


def _put(array: np.ndarray, sharding: Sharding | None) -> Any:
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array  # JAX would narrow it.
    if sharding is None:
        return jax.device_put(array)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__, array.dtype)


def placed(value: Any, sharding: Sharding | None = None) -> Any:
    """What an entry read, on its devices and in their layout."""
    value = jax.device_get(value)
    if not isinstance(value, Quantized):
        return _put(value, sharding)
    device: Any = sharding and next(iter(sharding.device_set))
    chip = Chip.default() if device is None else Chip(device.platform)
    q = reordered(value, chip.layout)
    if isinstance(sharding, jax.NamedSharding):
        return jax.tree.map(_put, q, partition_specs(q, sharding))
    return jax.tree.map(lambda leaf: _put(leaf, sharding), q)


def load(
    source: Source, *, like: Any = None, nested: bool = False, sharding: Placement = None
) -> Any:
    """The tensors of a file, a folder or a hub id, as `{name: array or packed weight}`.

    With `nested`, they come in the dicts and lists in which they were saved. With `like`, they
    replace the leaves of that pytree, be those dense, packed or only shapes. 64-bit tensors stay
    NumPy arrays, which JAX would narrow.

    `sharding` places each shard straight on its device. It is one `Sharding`, a dict of them by
    name, or a function of a name and of something with the tensor's shape and dtype.

        weights = load("openai-community/gpt2")
    """
    checkpoint = reading.read(source)
    names = {**{name: name for name in checkpoint.entries}, **checkpoint.ties}
    if isinstance(sharding, Mapping) and (unknown := sorted(set(sharding) - set(names))):
        raise GizquantError(f"{source} has no {unknown[0]!r}, which `sharding` names")

    @functools.cache
    def tensor(name: str) -> Any:
        entry = checkpoint.entries[name]
        placement = sharding.get(name) if isinstance(sharding, Mapping) else sharding
        value = entry.read()
        with error_context(repr(name)):
            return placed(value, placement(name, entry.spec) if callable(placement) else placement)

    if like is None:
        leaves = {name: tensor(stored_name) for name, stored_name in names.items()}
        return _trees.nest(leaves, checkpoint.paths) if nested else leaves
    leaves, structure = _trees.flatten(like)
    wanted = {k: v for k, v in leaves.items() if _trees.is_tensor(v) or isinstance(v, _NUMBERS)}
    with error_context(str(source)):
        _check_like(
            wanted, {name: checkpoint.entries[stored_name] for name, stored_name in names.items()}
        )
    for name, leaf in wanted.items():
        value = tensor(names[name])
        leaves[name] = value.item() if isinstance(leaf, _NUMBERS) else value
    return structure.unflatten(leaves.values())


def _check_like(wanted: Mapping[str, Any], entries: Mapping[str, Entry]) -> None:
    if missing := sorted(set(wanted) - set(entries)):
        raise GizquantError(f"it lacks {len(missing)} leaves of `like`, such as {missing[0]!r}")
    if extra := sorted(set(entries) - set(wanted)):
        raise GizquantError(f"`like` has no place for {len(extra)} tensors, such as {extra[0]!r}")
    for name, leaf in wanted.items():
        if (shape := entries[name].spec.shape) != getattr(leaf, "shape", ()):
            raise GizquantError(f"{name!r} has the shape {shape}, but {np.shape(leaf)} in `like`")
