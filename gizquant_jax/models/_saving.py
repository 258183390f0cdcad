"""A decoder's parameters as the checkpoint that a container's readers expect."""

import dataclasses
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gguf import Keys

from gizquant_jax import _trees
from gizquant_jax._io import experts, file_names, writing
from gizquant_jax._io.checkpoint import CONFIG, Checkpoint, Entry
from gizquant_jax.errors import DenseWarning, GizquantError, error_context
from gizquant_jax.models import (
    _gguf_config,
    _gguf_export,
    _hf_export,
    _lora,
    _orientation,
    _routes,
    _tokenizer,
)
from gizquant_jax.models._config import Config
from gizquant_jax.models._finite import check_finite
from gizquant_jax.models._orientation import Parts
from gizquant_jax.models._origin import Origin, formats_of
from gizquant_jax.models._protocol import Params
from gizquant_jax.models._special_tokens import has_gguf_tokenizer
from gizquant_jax.models._tensor_names import EMBEDDINGS, HEAD, are_equal, hf_name, roles_of

_FLOAT16_ERROR = 2.0**-10
"""Twice what rounding to float16 costs a tensor, in norm, if its values are in float16's range."""


@contextmanager
def checkpoint_for(
    output: Path, params: Params, origin: Origin, separate_packed_experts: bool = False
) -> Iterator[Checkpoint]:
    """The model with these parameters, for a folder, a GGUF or, with GGUF's keys, safetensors."""
    with tempfile.TemporaryDirectory() as folder:
        with error_context(str(output)):
            parts = _parts(params, origin)
            described = origin.restored(Path(folder))
            if not isinstance(origin.config, Config):
                checkpoint = _as_it_came(output, parts, origin, described, Path(folder))
                checkpoint = experts.separated(checkpoint, separate_packed_experts)
            elif writing.is_folder(output):
                checkpoint = _for_transformers(parts, origin, described, Path(folder))
                checkpoint = experts.separated(checkpoint, separate_packed_experts)
            elif writing.container_of(output) == "gguf":
                checkpoint = _for_llama_cpp(parts, origin, described, Path(folder))
            elif writing.container_of(output) == "safetensors" and has_gguf_tokenizer(described):
                checkpoint = _with_own_keys(_orientation.for_gguf(origin.config, parts), origin)
                roles_of(checkpoint)
            else:
                raise GizquantError(
                    f"a {output.suffix} file has no place for the model's config and tokenizer; "
                    "name a folder or a .gguf"
                )
        yield checkpoint


def _parts(params: Params, origin: Origin) -> Parts:
    parts = {}
    for part, tensor in _trees.flatten(params)[0].items():
        if _lora.is_factor(part):
            raise GizquantError(
                "this model has an adapter, which its files have no place for; keep the adapter's "
                "folder beside the model that was loaded without it"
            )
        check_finite(part, tensor)
        with error_context(repr(part)):
            parts[part] = Entry.of(tensor)
        if not parts[part].packed and part in origin.dtypes:
            # A CPU holds all dense tensors in float32. One that training changed has to stay so.
            parts[part] = _narrowed(parts[part], origin.dtypes[part], tolerance=0)
    return parts


def _narrowed(entry: Entry, dtype: np.dtype, tolerance: float) -> Entry:
    """A dense entry in another dtype, unless its relative error would pass the tolerance."""
    if entry.spec.dtype.itemsize <= dtype.itemsize:
        return entry
    values = entry.read()
    with np.errstate(over="ignore"):
        error = values.astype(dtype).astype(values.dtype) - values
    if not np.abs(error).max(initial=0) <= tolerance * np.abs(values).max(initial=0):
        return entry
    spec = entry.spec.update(dtype=dtype)  # type: ignore[union-attr]
    return Entry(spec, lambda: entry.read().astype(dtype))


def _config(parts: Parts, origin: Origin) -> Config:
    """Adding a head to the parameters unties it, and removing it ties the embeddings."""
    assert isinstance(origin.config, Config)
    return dataclasses.replace(origin.config, tied=HEAD not in parts)


def _with_dtype(values: dict[str, Any], entries: Mapping[str, Entry]) -> dict[str, Any]:
    """transformers rounds every tensor to the config's dtype, which can undo a small fine-tune."""
    dtypes = {entry.spec.dtype.name for entry in entries.values() if not entry.packed}
    dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
    return values | dict.fromkeys({"dtype", "torch_dtype"} & values.keys() or ["dtype"], dtype)


def _as_it_came(
    output: Path, parts: Parts, origin: Origin, described: Checkpoint, folder: Path
) -> Checkpoint:
    """A model that runs through transformers, with its tensors under their stored names."""
    if not writing.is_folder(output):
        raise GizquantError(
            f"a {origin.config.architecture} model can only be saved as a folder; name one"
        )
    if odd := sorted(parts.keys() ^ origin.names.keys()):
        raise GizquantError(f"{odd[0]!r} was added to the parameters, or removed; undo that")
    entries: dict[str, Entry] = {}
    for part, name in origin.names.items():
        if not are_equal(entries.setdefault(name, parts[part]), parts[part]):
            raise GizquantError(f"{part!r} is tied to {name!r}, but differs; give both one value")
    if origin.ignored:
        warnings.warn(
            f"{len(origin.ignored)} tensors that transformers does not load are left out, such as "
            f"{origin.ignored[0]!r}",
            stacklevel=1,
        )
    (folder / CONFIG).write_bytes(_hf_export.json_bytes(_with_dtype(described.config, entries)))
    checkpoint = dataclasses.replace(
        described, entries=entries, metadata={"format": "pt"}, stacks=origin.stacks
    )
    _routes.roles_of(checkpoint)  # It refuses parameters that do not fit the config.
    return checkpoint


def _for_transformers(
    parts: Parts, origin: Origin, described: Checkpoint, folder: Path
) -> Checkpoint:
    config = _config(parts, origin)
    own_names = origin.names if described.config else {}
    if len(set(own_names.values())) < len(own_names) or own_names.keys() != parts.keys():
        own_names = {}
    entries = {
        own_names.get(part) or hf_name(config, part): entry
        for part, entry in _orientation.for_transformers(config, parts).items()
    }
    files = {}
    values = described.config
    if not values or has_gguf_tokenizer(described):
        replacement = described.sidecar_file("tokenizer.json")
        tokenizer = _tokenizer.of_checkpoint(described, replacement)
        values = (values or _hf_export.config_values(config)) | _hf_export.token_ids(tokenizer)
        if has_gguf_tokenizer(described):
            files = _hf_export.tokenizer_files(tokenizer, described)
    if config != origin.config:
        values["tie_word_embeddings"] = config.tied
    if EMBEDDINGS in parts:
        values["vocab_size"] = parts[EMBEDDINGS].spec.shape[0]
    files[CONFIG] = _hf_export.json_bytes(_with_dtype(values, entries))
    for name, contents in files.items():
        (folder / name).write_bytes(contents)
    sidecar_files = tuple(folder / name for name in file_names.sidecars({*origin.sidecars, *files}))
    checkpoint = Checkpoint(entries, sidecar_files=sidecar_files, metadata={"format": "pt"})
    roles_of(checkpoint)  # It refuses parameters that do not fit the config.
    return checkpoint


def _for_llama_cpp(parts: Parts, origin: Origin, described: Checkpoint, folder: Path) -> Checkpoint:
    config = _config(parts, origin)
    parts = _with_gguf_types(config, parts)
    if described.config or not has_gguf_tokenizer(described):
        return _gguf_export.as_gguf(_for_transformers(parts, origin, described, folder))
    checkpoint = _with_own_keys(_gguf_export.entries_of(config, parts), origin)
    roles_of(checkpoint)
    return checkpoint


def _with_gguf_types(config: Config, parts: Parts) -> Parts:
    """Rounding to one of GGUF's grids would change the model, so other formats become floats."""
    foreign = {
        part: entry.packed_spec.format
        for part, entry in parts.items()
        if entry.packed and not _gguf_export.stays_packed(config, part, entry.packed_spec)
    }
    if foreign:
        counts = Counter(foreign.values()).most_common()
        warnings.warn(
            f"llama.cpp cannot run {' and '.join(f'{n} weights in {name}' for name, n in counts)}, "
            "so they are written as floats; `gizquant convert` makes a smaller GGUF of this one",
            DenseWarning,
            stacklevel=1,
        )
    return parts | {
        part: _narrowed(_orientation.decoded(parts[part]), np.dtype(np.float16), _FLOAT16_ERROR)
        for part in foreign
    }


def _with_own_keys(entries: Mapping[str, Entry], origin: Origin) -> Checkpoint:
    """The tensors under the keys of the GGUF that the model came from."""
    entries, keys = dict(entries), dict(origin.gguf_keys)
    if origin.rope_divisors is not None:
        entries[_gguf_config.ROPE_DIVISORS] = Entry.of(origin.rope_divisors)
    if formats_of(entries) != origin.formats:
        keys.pop(Keys.General.FILE_TYPE, None)  # The writer names the new commonest type.
    vocabulary = len(keys[Keys.Tokenizer.LIST][1])
    if EMBEDDINGS in entries and entries[EMBEDDINGS].spec.shape[0] != vocabulary:
        raise GizquantError(
            f"llama.cpp needs an embedding for each of the {vocabulary} tokens, and no more; "
            "save the model as a folder"
        )
    return Checkpoint(entries, gguf_keys=keys)
