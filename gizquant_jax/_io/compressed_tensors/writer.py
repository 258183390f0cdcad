"""Writing a model as a compressed-tensors folder, which transformers loads and vLLM serves."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.tensor_kinds import Kind, kinds_of
from gizquant_jax._formats.base import TENSOR_SCALE, Format
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.registry import spell
from gizquant_jax._formats.scaled import NVFP4
from gizquant_jax._io import model_folder
from gizquant_jax._io.checkpoint import Checkpoint, Entry
from gizquant_jax._io.compressed_tensors.for_vllm import (
    VLLM_GROUP_SIZES,
    check_experts,
    fused_groups,
    model_dtype,
    target_names,
)
from gizquant_jax._io.compressed_tensors.tensors import (
    FP8,
    INTEGERS,
    Settings,
    check_zero_points,
    settings_of,
    tensors_of,
)
from gizquant_jax._io.nvfp4_scales import matrix_scales
from gizquant_jax._io.safetensors.methods.layers import is_for_activations
from gizquant_jax.errors import GizquantError

_HEAD = "lm_head.weight"


def prepared(checkpoint: Checkpoint) -> tuple[Checkpoint, list[str]]:
    """The tensors that the output holds, in its order, and notes on those that it leaves out."""
    if "model_type" not in checkpoint.config:
        raise GizquantError(
            "compressed-tensors needs the config.json of a transformers model; start from such a "
            "folder, which `save` takes as `metadata_from`"
        )
    entries = checkpoint.entries | {
        alias: checkpoint.entries[name] for alias, name in checkpoint.ties.items()
    }
    has_tied_copy = _HEAD in (*checkpoint.ties, *checkpoint.ties.values())
    if has_tied_copy and checkpoint.config.get("tie_word_embeddings"):
        del entries[_HEAD]
    notes = []
    if left_out := [name for name in entries if is_for_activations(name)]:
        notes.append(
            f"activations will not be quantized, so {len(left_out)} of their scales are left out, "
            f"such as {left_out[0]!r}"
        )
    kept = (name for name in entries if not is_for_activations(name))
    entries = {name: entries[name] for group in fused_groups(kept) for name in group}
    return dataclasses.replace(checkpoint, entries=entries, ties={}, paths={}), notes


def check_format(scheme: Format, subject: str) -> Settings:
    settings = settings_of(scheme)
    if settings is None:
        is_mapped = scheme.decoding.maps_inputs
        described = f"{scheme.name} with permuted or scaled inputs" if is_mapped else spell(scheme)
        raise GizquantError(
            f"compressed-tensors cannot hold {subject} in {described}; use the format int4, uint4, "
            "int8, fp8, nvfp4, mxfp4 or mxfp8"
        )
    return settings


def _check_weight(name: str, weight: Quantized, is_embedding: bool) -> None:
    group_size = check_format(weight.scheme, repr(name)).group_size
    is_linear = weight.ndim == 2 and weight.view == View.of(weight.shape, -1) and weight.size
    if is_embedding:
        cause = "embeddings and a tied head have to stay dense"
    elif not is_linear or not name.endswith(".weight"):
        cause = (
            "only a torch Linear's `LAYER.weight` of [outputs, inputs] can be packed, which "
            "GPT-2's transposed layers and stacks of experts are not; keep it dense, or use "
            "another container"
        )
    elif group_size and weight.view.inputs % group_size:
        cause = f"its {weight.view.inputs} inputs do not fill blocks of {group_size}; keep it dense"
    else:
        return
    raise GizquantError(f"compressed-tensors cannot hold {name!r} in {weight.format}: {cause}")


def check(checkpoint: Checkpoint) -> list[str]:
    """Refuse what cannot be written exactly or served. Returns notes on vLLM's other limits."""
    entries = checkpoint.entries
    weights = {name: entry.packed_spec for name, entry in entries.items() if entry.packed}
    if not weights:
        raise GizquantError("no weight is packed; leave compressed-tensors out, or give a format")
    kinds = kinds_of({name: tuple(entry.spec.shape) for name, entry in entries.items()})
    for name, weight in weights.items():
        is_own_head = name == _HEAD and not checkpoint.config.get("tie_word_embeddings")
        is_table = kinds[name] in (Kind.EMBEDDING, Kind.POSITIONS)
        _check_weight(name, weight, is_table and not is_own_head)
    check_experts(entries)
    schemes = dict.fromkeys(weight.scheme for weight in weights.values())
    notes = [note for scheme in schemes for note in _notes_on(scheme, model_dtype(checkpoint))]
    for group in fused_groups(entries):
        if (
            len({settings_of(weights[name].scheme) if name in weights else None for name in group})
            > 1
        ):
            notes.append(f"vLLM needs one format for {' and '.join(map(repr, group))}")
            break
    return notes


def _notes_on(scheme: Format, dtype: str) -> Iterable[str]:
    settings = check_format(scheme, "a weight")
    if settings.format == INTEGERS:
        if settings.group_size not in (*VLLM_GROUP_SIZES, None):
            yield f"vLLM's usual kernels need a block_size of 32, 64 or 128, unlike {spell(scheme)}"
        if settings.num_bits == 8 and not settings.symmetric:
            yield "vLLM's usual kernels take no zero points at 8 bits; int8 has none"
    elif settings.format == FP8 and settings.group_size:
        yield "vLLM cannot serve fp8 in blocks of a row; it needs fp8:block_size=none"
    scale_dtype = np.dtype(scheme.scale_specs["scales"].dtype)
    if scale_dtype.itemsize > 1 and dtype not in (scale_dtype.name, "float32"):
        yield f"loaders will round the {scale_dtype} scales of {scheme.name} to the model's {dtype}"


def _quantization_config(entries: Mapping[str, Entry]) -> dict[str, Any]:
    layers_by_settings: dict[Settings, list[str]] = defaultdict(list)
    ignored = [] if _HEAD in entries else [_HEAD.removesuffix(".weight")]
    for name, entry in entries.items():
        if entry.packed:
            settings = check_format(entry.packed_spec.scheme, repr(name))
            layers_by_settings[settings] += target_names(name)
        elif name.endswith(".weight") and entry.spec.ndim == 2:
            ignored += target_names(name)
    # In vLLM a head is no Linear, and a class would win over the names of a fused layer's parts.
    by_class = len(layers_by_settings) == 1 and _HEAD.removesuffix(".weight") in ignored
    formats = {settings.format for settings in layers_by_settings}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{index}": settings.config_group(["Linear"] if by_class else layers)
            for index, (settings, layers) in enumerate(layers_by_settings.items())
        },
        "ignore": ignored,
        "kv_cache_scheme": None,
    }


def _with_one_tensor_scale(weights: Mapping[str, Quantized]) -> dict[str, Quantized]:
    """The same nvfp4 values under the largest of their tensor scales.

    vLLM takes a single one for a fused layer, whatever its parts have.
    """
    own_scales = {name: matrix_scales(name, weight) for name, weight in weights.items()}
    shared = max(own_scales.values())
    aligned = {}
    for name, weight in weights.items():
        block_scales = np.asarray(weight.leaves["scales"])
        wanted = block_scales.astype(np.float64) * own_scales[name]
        stored = (wanted / (shared or 1)).astype(block_scales.dtype)
        if not shared > 0 or not np.array_equal(stored.astype(np.float64) * shared, wanted):
            raise GizquantError(
                f"vLLM needs one positive tensor scale for {' and '.join(map(repr, weights))}; "
                "encode them with the same `peak`, the largest magnitude of them all"
            )
        tensor_scale = np.full_like(weight.leaves[TENSOR_SCALE], shared)
        aligned[name] = weight.replace(scales=stored, **{TENSOR_SCALE: tensor_scale})
    return aligned


def _plain_entries(layers: Mapping[str, Entry]) -> dict[str, Entry]:
    """The tensors of packed weights that are read together. Each can be read once."""
    unwritten: dict[str, np.ndarray] = {}

    def tensors(weights: Mapping[str, Quantized], abstract: bool) -> dict[str, Any]:
        return {
            name.removesuffix("weight") + part: tensor
            for name, weight in weights.items()
            for part, tensor in tensors_of(weight, abstract).items()
        }

    def read(name: str) -> np.ndarray:
        if not unwritten:
            weights = {name: entry.read() for name, entry in layers.items()}
            for weight_name, weight in weights.items():
                check_zero_points(weight_name, weight)
            if all(weight.scheme == NVFP4 for weight in weights.values()):
                weights = _with_one_tensor_scale(weights)
            unwritten.update(tensors(weights, abstract=False))
        return unwritten.pop(name)

    specs = tensors({name: entry.packed_spec for name, entry in layers.items()}, abstract=True)
    return {
        name: Entry(jax.ShapeDtypeStruct(spec.shape, spec.dtype), functools.partial(read, name))
        for name, spec in specs.items()
    }


def write(folder: Path, checkpoint: Checkpoint, shard_size: int) -> None:
    """Write a checkpoint that has been `prepared` and has passed `check`."""
    entries: dict[str, Entry] = {}
    for names in fused_groups(checkpoint.entries):
        group = {name: checkpoint.entries[name] for name in names}
        shares_scale = all(
            each.packed and each.packed_spec.scheme == NVFP4 for each in group.values()
        )
        for part in [group] if shares_scale else [{name: group[name]} for name in names]:
            tensors = _plain_entries(part) if next(iter(part.values())).packed else part
            if clashes := sorted(tensors.keys() & entries.keys()):
                raise GizquantError(
                    f"{clashes[0]!r} names both a tensor and a part of one; rename it"
                )
            entries |= tensors
    plain = dataclasses.replace(checkpoint, entries=entries, metadata={"format": "pt"})
    model_folder.write(folder, plain, shard_size, _quantization_config(checkpoint.entries))
