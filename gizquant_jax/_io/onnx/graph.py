"""Reading an ONNX model as a checkpoint."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from gizquant_jax import _trees
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._io import manifest
from gizquant_jax._io.checkpoint import Checkpoint, Entry, check_count, require
from gizquant_jax._io.onnx import operators, scopes, weights
from gizquant_jax._io.onnx import tensor as tensors
from gizquant_jax._io.onnx.scopes import Names
from gizquant_jax._io.onnx.tensor import onnx
from gizquant_jax._io.onnx.weights import PackedWeight
from gizquant_jax.errors import GizquantError, error_context

MAX_MODEL = 2**31
"""Bytes in an .onnx file, as protobuf has it. External data is not counted."""


@dataclasses.dataclass(frozen=True)
class Graph:
    """What a writer needs to put other weights into a model that was read."""

    model: onnx.ModelProto
    """Without its external data, and with a name of its own for each value."""
    folder: Path
    sealed: bool
    """Whether the file is as we wrote it, so that its checksums hold."""
    aliases: dict[str, str]
    """Names that `model` uses and does not define, and the codes that they stand for."""
    ambiguous: dict[str, str]
    """Tensors that have to stay as they are. See `scopes.make_names_unique`."""
    entries: dict[str, Entry]
    """As they were read. A writer leaves those alone that have not changed."""
    dtypes: dict[str, np.dtype]
    """In which the nodes take each entry."""
    operands: dict[str, list[str]]
    """The constants that each packed weight is made of."""
    input_axes: dict[str, int]
    """Of the dense weights of MatMul and Gemm."""


def _parse(path: Path) -> tuple[onnx.ModelProto, bool]:
    """The model, and whether it is sealed."""
    from google.protobuf.message import DecodeError

    if path.stat().st_size > MAX_MODEL:
        raise GizquantError("it is over protobuf's limit of 2 GiB; save it with external data")
    data = path.read_bytes()
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        model = onnx.ModelProto()
    require(model.HasField("graph") and model.opset_import, "it is cut off, or no ONNX model")
    if any(graph.sparse_initializer for graph in scopes.graphs_in(model.graph)):
        raise GizquantError("sparse initializers are not supported; make them dense")
    has_manifest = any(pair.key == manifest.KEY for pair in model.metadata_props)
    return model, has_manifest and data.endswith(tensors.seal(model))


def _constants(model: onnx.ModelProto, path: Path, sealed: bool) -> dict[str, Entry]:
    protos: dict[str, onnx.TensorProto] = {}
    for name, tensor in scopes.all_constants(model.graph):
        first = protos.setdefault(name, tensor)
        require(first is tensor or first == tensor, f"two tensors are named {name!r}")
    check_count(len(protos))
    return {
        name: _naming(path, tensors.entry_of(tensor, path.parent, verify=sealed))
        for name, tensor in protos.items()
        if tensors.is_numeric(tensor)
    }


def _naming(path: Path, entry: Entry) -> Entry:
    """An entry whose errors name the model, though it is read later."""
    return Entry(entry.spec, error_context(str(path))(entry.read))


def _absorbed(packed: Mapping[str, PackedWeight], names: Names) -> set[str]:
    """The scales and zero points that have no use outside the packed weights."""
    decoders = [node for weight in packed.values() for node in weight.nodes]
    slots = weights.input_slots(decoders, offsets=[1, 2])
    candidates = {name for weight in packed.values() for name in weight.decoding.operands[1:]}
    return {
        name for name in candidates - names.outputs if not weights.other_uses(name, names, slots)
    }


def _entries(
    model: onnx.ModelProto,
    constants: Mapping[str, Entry],
    aliases: Mapping[str, str],
    packed: Mapping[str, PackedWeight],
    saved: Mapping[str, Quantized],
) -> dict[str, Entry]:
    names = Names(model.graph)
    absorbed = _absorbed(packed, names)
    initializers = {
        tensor.name for graph in scopes.graphs_in(model.graph) for tensor in graph.initializer
    }
    entries = {}
    for name in [*constants, *aliases]:
        source = aliases.get(name, name)
        if name in packed:
            with error_context(repr(source)):
                entries[name] = weights.entry_of(packed[name], constants, names, saved.get(name))
            continue
        # Most Constant nodes hold shapes and indices, which are no weights.
        is_listed = source in initializers or _trees.is_matrix(constants[source].spec)
        if is_listed and name not in absorbed:
            entries[name] = constants[source]
    return entries


def read(path: Path) -> Checkpoint:
    """The initializers, and the matrices in Constant nodes. Scales fold into their weights."""
    with error_context(str(path)):
        model, sealed = _parse(path)
        metadata = {pair.key: pair.value for pair in model.metadata_props}
        description = manifest.Description()
        description.add(metadata.pop(manifest.KEY, None))
        saved = description.weights

        ambiguous = scopes.make_names_unique(model.graph)
        pinned = {*ambiguous, *ambiguous.values()}
        constants = _constants(model, path, sealed)
        replaceable = {name: constants[name] for name in constants if name not in pinned}
        packed, aliases = weights.find(model, replaceable)
        stored = _entries(model, constants, aliases, packed, saved)
        entries = {
            name: weights.with_saved_dtypes(entry, saved.get(name), sealed)
            for name, entry in stored.items()
        }
        _keep_what_applies(description, entries, sealed)
        files = (path, *_external_files(model, path.parent))
        checkpoint = description.applied(Checkpoint(entries, "onnx", files, metadata=metadata))
        graph = Graph(
            model,
            folder=path.parent,
            sealed=sealed,
            aliases=aliases,
            ambiguous=ambiguous,
            entries=checkpoint.entries,
            dtypes={name: entry.spec.dtype for name, entry in stored.items()},
            operands={name: weight.decoding.operands for name, weight in packed.items()},
            input_axes=_input_axes(model, entries, pinned),
        )
    return dataclasses.replace(checkpoint, graph=graph)


def _keep_what_applies(
    description: manifest.Description, entries: Mapping[str, Entry], sealed: bool
) -> None:
    """Trim the manifest. The graph rules, since an optimizer may rename or remove weights."""
    if sealed:
        for name, saved in description.weights.items():
            entry = entries.get(name)
            is_there = entry is not None and entry.packed and entry.spec.shape == saved.shape
            require(is_there, f"the weight {name!r} is missing, or has another shape")
    else:
        description.ties = {
            name: other
            for name, other in description.ties.items()
            if str(other) in entries and name not in entries
        }
    description.weights = {}  # The entries already have their views and types.


def _external_files(model: onnx.ModelProto, folder: Path) -> list[Path]:
    external = filter(tensors.is_external, scopes.tensors_in(model))
    return sorted({tensors.external_file(tensor, folder) for tensor in external})


def _input_axes(
    model: onnx.ModelProto, entries: Mapping[str, Entry], pinned: set[str]
) -> dict[str, int]:
    names = Names(model.graph)
    axes = {}
    for name, entry in entries.items():
        if _trees.is_matrix(entry.spec) and name not in pinned:
            with error_context(repr(name)):
                axis = operators.summed_axis([name], names)
            if axis is not None:
                axes[name] = axis
    return axes
