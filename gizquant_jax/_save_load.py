"""`save` and `load`."""

import dataclasses
import functools
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Sharding

from gizquant_jax import _params_trees, _trees
from gizquant_jax._io import atomic, manifest, reading, writing
from gizquant_jax._io.checkpoint import Checkpoint, Entry, Spec, parse_json
from gizquant_jax._io.compressed_tensors import writer as compressed_tensors
from gizquant_jax._io.placement import placed
from gizquant_jax._io.reading import Source
from gizquant_jax.errors import GizquantError, error_context

Placement = Sharding | Mapping[str, Sharding] | Callable[[str, Any], Sharding | None] | None

_NUMBERS = (bool, int, float)
_RNG_KEYS = f"{manifest.KEY}.rng_keys"
"""The metadata that names the generator of each tensor that holds the data of RNG keys."""
_BRANCHES = f"{manifest.KEY}.branches"
"""The metadata that lists the branches of a tree which its leaves' paths do not tell."""


def _checkpoint_of(tree: Any) -> Checkpoint:
    entries: dict[str, Entry] = {}
    ties: dict[str, str] = {}
    generators: dict[str, str] = {}
    first_names: dict[int, str] = {}
    leaves, _ = _trees.flatten(tree)
    for name, leaf in leaves.items():
        if isinstance(leaf, _NUMBERS):
            entries[name] = Entry.of(np.asarray(leaf))
        elif id(leaf) in first_names:
            ties[name] = first_names[id(leaf)]
        elif _trees.is_tensor(leaf):
            first_names[id(leaf)] = name
            if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                generators[name] = str(jax.random.key_impl(leaf))
            with error_context(repr(name)):
                entries[name] = Entry.of(jax.random.key_data(leaf) if name in generators else leaf)
        elif not callable(leaf):
            raise GizquantError(
                f"{name!r} is neither a plain array nor a packed weight; leave it out"
            )
    paths = {name: path for name, path in _trees.key_paths(tree).items() if path != name.split(".")}
    metadata = {_RNG_KEYS: json.dumps(generators)} if generators else {}
    if branches := _trees.unusual_branches(tree):
        metadata[_BRANCHES] = json.dumps({"branches": branches})
    return Checkpoint(entries, ties=ties, paths=paths, metadata=metadata)


def _with_metadata_of(source: Checkpoint, contents: Checkpoint) -> Checkpoint:
    of_tree = (_RNG_KEYS, _BRANCHES)
    metadata = {key: text for key, text in source.metadata.items() if key not in of_tree}
    return dataclasses.replace(
        source,
        entries=contents.entries,
        ties=contents.ties,
        paths=contents.paths,
        metadata=metadata | contents.metadata,
    )


def _model_at(output: Path) -> Checkpoint | None:
    """The model whose description stays when only its weights are overwritten."""
    try:
        return reading.read(output) if output.exists() else None
    except GizquantError:  # What does not open has no description to keep to.
        return None


@contextmanager
def _checkpoint_for(
    output: Path, tree: Any, metadata_from: Source | None, overwrite: bool, container: str | None
) -> Iterator[Checkpoint]:
    if metadata_from is not None:
        source: Checkpoint | None = reading.read(metadata_from, headers_only=True)
    else:
        source = _model_at(output) if overwrite else None
    if source and _params_trees.is_params(tree) and _params_trees.describes_model(source):
        with _params_trees.checkpoint_for(output, tree, source, bool(container)) as checkpoint:
            yield checkpoint
        return
    checkpoint = _checkpoint_of(tree)
    if source is not None:
        with error_context(str(output)):
            _params_trees.check_names(output, checkpoint, source)
        if metadata_from is not None:
            checkpoint = _with_metadata_of(source, checkpoint)
        else:
            checkpoint = writing.with_keys_and_graph_of(output, checkpoint)
    yield checkpoint


def save(
    path: Source,
    tree: Any,
    *,
    overwrite: bool = False,
    metadata_from: Source | None = None,
    shard_size: int = writing.SHARD_SIZE,
    container: Literal["compressed-tensors"] | None = None,
) -> None:
    """Write any pytree of arrays and packed weights. The output appears whole or not at all.

    Args:
        path: Its suffix chooses .safetensors, .gguf or .onnx. Any other name becomes a folder of
            safetensors.
        tree: Its leaves are arrays, packed weights, RNG keys or Python numbers. One that stands
            twice is stored once. Functions, which Equinox keeps among its leaves, are left to
            `load(like=...)`.
        overwrite: Whether to replace the weights that are there. A folder's config, tokenizer and
            other files stay, unless `metadata_from` brings another model's. So do the GGUF keys or
            the ONNX graph of a checkpoint whose tensors are all replaced.
        metadata_from: A checkpoint whose GGUF keys, ONNX graph, or config and tokenizer go along.
            It may be `path` itself. If `tree` is a `Model`'s `params`, they are written as
            `Model.save` would.
        shard_size: The most bytes of data in each file of a folder, unless one tensor is larger.
        container: "compressed-tensors" writes a folder for transformers and vLLM. It needs their
            names for the leaves, and `metadata_from` for the config.

    Raises:
        GizquantError: If the output exists, if the container cannot hold a leaf, or if a packed
            weight's leaves were replaced by values that its format cannot store.

    Example:
        >>> gq.save("model.safetensors", {"w": gq.encode(jnp.ones((64, 256)), "q4")})
        >>> gq.load("model.safetensors")["w"].format
        'q4'
    """
    output = reading.expanded(path)
    writing.check_container(output, container)
    with _checkpoint_for(output, tree, metadata_from, overwrite, container) as checkpoint:
        if container:
            checkpoint, notes = compressed_tensors.prepared(checkpoint)
            for note in notes + compressed_tensors.check(checkpoint):
                warnings.warn(note, stacklevel=2)
        write = compressed_tensors.write if container else writing.write
        with (
            atomic.staged(output, writing.is_folder(output), overwrite) as stage,
            error_context(str(output)),
        ):
            write(stage, checkpoint, shard_size)


def _key_spec(name: str, data: Spec, generator: Any) -> Spec:
    try:
        return jax.eval_shape(functools.partial(jax.random.wrap_key_data, impl=generator), data)
    except (TypeError, ValueError):
        raise GizquantError(
            f"{name!r} is not the data of {generator!r} keys, though {_RNG_KEYS} says so; "
            "write the file again"
        ) from None


def load(
    source: Source, *, like: Any = None, nested: bool = False, sharding: Placement = None
) -> Any:
    """Read a checkpoint. Packed weights stay packed, and checksums are verified.

    Args:
        source: A safetensors, GGUF or ONNX file, an index of shards, a folder, or a hub id:
            `owner/name[@revision][/file or subfolder]`.
        like: A pytree whose leaves the tensors replace, be those dense, packed or only shapes.
        nested: Whether to rebuild the dicts, lists and tuples in which the tensors were saved.
            Any other container becomes a dict.
        sharding: Places each shard straight on its device. It is one `Sharding`, a dict of them
            by name, or a function of a name and of something with the tensor's shape and dtype.

    Returns:
        A dict of arrays and packed weights by name, or the tree that `like` or `nested` asks for.
        64-bit tensors stay NumPy arrays, which JAX would narrow.

    Raises:
        GizquantError: If the source is missing, damaged, or quantized in a form that cannot be
            read, or if it does not fit `like` or `sharding`.

    Example:
        >>> gq.save("model", {"layers": [{"bias": jnp.zeros(2)}]})
        >>> list(gq.load("model"))
        ['layers.0.bias']
        >>> gq.load("model", nested=True)
        {'layers': [{'bias': Array([0., 0.], dtype=float32)}]}
    """
    checkpoint = reading.read(source)
    if _params_trees.is_params(like) or (nested and _params_trees.was_params(checkpoint)):
        with error_context(str(source)):
            checkpoint = _params_trees.as_params(checkpoint)
    stored_names = {name: name for name in checkpoint.entries} | checkpoint.ties
    if isinstance(sharding, Mapping) and (unknown := sorted(set(sharding) - set(stored_names))):
        raise GizquantError(f"{source} has no {unknown[0]!r}, which `sharding` names")
    with error_context(str(source)):
        generators = parse_json(checkpoint.metadata.get(_RNG_KEYS, "{}"), _RNG_KEYS)
        specs = {name: entry.spec for name, entry in checkpoint.entries.items()}
        for name in generators.keys() & specs.keys():
            specs[name] = _key_spec(name, specs[name], generators[name])
        if like is not None:
            _check_like(like, {name: specs[stored] for name, stored in stored_names.items()})

    tensors = {}
    for name, entry in checkpoint.entries.items():
        value = entry.read()
        with error_context(repr(name)):
            tensors[name] = placed(value, _sharding_of(name, specs[name], sharding))
        if name in generators:
            tensors[name] = jax.random.wrap_key_data(tensors[name], impl=generators[name])
    leaves = {name: tensors[stored] for name, stored in stored_names.items()}
    if like is not None:
        return _fill(like, leaves)
    if not nested:
        return leaves
    with error_context(str(source)):
        branches = parse_json(checkpoint.metadata.get(_BRANCHES, "{}"), _BRANCHES)
        return _trees.nest(leaves, checkpoint.paths, branches.get("branches", []))


def _sharding_of(name: str, spec: Spec, placement: Placement) -> Sharding | None:
    if isinstance(placement, Mapping):
        return placement.get(name)
    return placement(name, spec) if callable(placement) else placement


def _fill(like: Any, tensors: Mapping[str, Any]) -> Any:
    leaves, structure = _trees.flatten(like)
    for name, tensor in tensors.items():
        leaves[name] = tensor.item() if isinstance(leaves[name], _NUMBERS) else tensor
    return structure.unflatten(leaves.values())


def _check_like(like: Any, specs: Mapping[str, Spec]) -> None:
    leaves, _ = _trees.flatten(like)
    templates = {
        name: leaf
        for name, leaf in leaves.items()
        if _trees.is_tensor(leaf) or isinstance(leaf, _NUMBERS)
    }
    if missing := sorted(templates.keys() - specs.keys()):
        raise GizquantError(f"it lacks {len(missing)} leaves of `like`, such as {missing[0]!r}")
    if extra := sorted(specs.keys() - templates.keys()):
        raise GizquantError(f"`like` has no place for {len(extra)} tensors, such as {extra[0]!r}")
    for name, template in templates.items():
        shape = getattr(template, "shape", ())
        if specs[name].shape != shape:
            raise GizquantError(
                f"{name!r} has the shape {specs[name].shape}, but {shape} in `like`"
            )
