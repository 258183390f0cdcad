"""Finding the weights in an ONNX model."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gizquant_jax import _trees
from gizquant_jax._io import manifest
from gizquant_jax._io.checkpoint import Checkpoint, Entry, check_count, require
from gizquant_jax._io.onnx import weights as onnx_weights
from gizquant_jax._io.onnx.tensor import entry_of, onnx
from gizquant_jax.errors import GizquantError, error_context

MAX_MODEL = 2**31
"""Bytes in an .onnx file, as protobuf has it. External data is not counted."""
NBITS = "MatMulNBits"


def graphs_in(graph: Any) -> Iterator[Any]:
    """The graph, and the bodies of its loops and branches."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from graphs_in(inner)


def attributes_of(node: Any) -> dict[str, Any]:
    """A node's whole-number attributes."""
    return {
        attribute.name: attribute.i
        for attribute in node.attribute
        if attribute.type == onnx.AttributeProto.INT
    }


def constants_in(graph: Any) -> Iterator[tuple[str, Any]]:
    """The name and TensorProto of each of one graph's initializers and Constant nodes."""
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        if node.op_type == "Constant" and node.output:
            yield from (
                (node.output[0], attribute.t)
                for attribute in node.attribute
                if attribute.name == "value"
            )


def consumers_in(model: Any) -> dict[str, list[Any]]:
    consumers = defaultdict(list)
    for graph in graphs_in(model.graph):
        for node in graph.node:
            for name in dict.fromkeys(node.input):
                consumers[name].append(node)
    return consumers


def weight_of(node: Any) -> str | None:
    """The name of the codes that a node decodes."""
    place = {"DequantizeLinear": 0, NBITS: 1}.get(node.op_type)
    return None if place is None or len(node.input) < place + 2 else node.input[place]


def summed_axis(name: str, consumers: Mapping[str, list[Any]]) -> int | None:
    """The axis over which all of a value's consumers multiply it as their weight."""

    def axis(node: Any) -> int | None:
        if list(node.input[1:2]) != [name] or node.op_type not in ("MatMul", "Gemm"):
            return None
        return -1 if attributes_of(node).get("transB") else -2

    axes = {axis(node) for node in consumers.get(name, [])}
    return axes.pop() if len(axes) == 1 else None


@dataclasses.dataclass(frozen=True)
class Graph:
    model: Any
    """The ModelProto, without its external data."""
    folder: Path
    entries: dict[str, Entry]
    """As they were read. A writer leaves those alone that are still these."""
    input_axes: dict[str, int]
    """Of the dense weights of MatMul and Gemm."""


def _parse(path: Path) -> Any:
    from google.protobuf.message import DecodeError

    if path.stat().st_size > MAX_MODEL:
        raise GizquantError("it is over protobuf's limit of 2 GiB; save it with external data")
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        model = None
    require(
        model and model.HasField("graph") and model.opset_import, "it is cut off, or no ONNX model"
    )
    return model


def _packed(
    node: Any, constants: Mapping[str, Entry], consumers: Mapping[str, list[Any]]
) -> tuple[Entry, list[str]] | None:
    """The weight that a node decodes and the constants that hold it, if all are constant."""
    nbits = node.op_type == NBITS
    names = [*node.input[nbits : nbits + 3], ""][:3]
    if not all(name in constants for name in names[:2]) or (names[2] and names[2] not in constants):
        return None
    codes, scales, zero = constants[names[0]], constants[names[1]], constants.get(names[2])
    if nbits:
        if any(node.input[4:5]):
            raise GizquantError("MatMulNBits with g_idx is not supported; export it without")
        return onnx_weights.from_matmul_nbits(codes, scales, zero, attributes_of(node)), names
    if (
        codes.spec.ndim < 2
        or not codes.spec.size
        or codes.spec.dtype.name not in onnx_weights.CODE_TYPES
    ):
        return None
    axis = summed_axis(next(iter(node.output), ""), consumers) or -1
    return onnx_weights.from_dequantize(codes, scales, zero, attributes_of(node), axis), names


def read(path: Path) -> Checkpoint:
    """The initializers, and the matrices in Constant nodes. Scales fold into their weights."""
    with error_context(str(path)):
        model = _parse(path)
        graphs, consumers = list(graphs_in(model.graph)), consumers_in(model)
        tensors: dict[str, Any] = {}
        for graph in graphs:
            if graph.sparse_initializer:
                raise GizquantError("sparse initializers are not supported; make them dense")
            for name, tensor in constants_in(graph):
                require(isinstance(name, str), "a name is not UTF-8")
                if (
                    tensors.setdefault(name, tensor) is not tensor
                    and tensors[name] != tensor
                    and len(tensor.dims) > 1
                ):
                    raise GizquantError(f"two different tensors are named {name!r}; rename one")
        check_count(len(tensors))
        numeric = {
            k: tensor
            for k, tensor in tensors.items()
            if tensor.data_type != onnx.TensorProto.STRING
        }
        constants = {name: entry_of(tensor, path.parent) for name, tensor in numeric.items()}
        listed = {tensor.name for graph in graphs for tensor in graph.initializer}
        packed, parts = {}, set()
        for node in (node for graph in graphs for node in graph.node):
            with error_context(repr(name := weight_of(node) or "")):
                if name and (found := _packed(node, constants, consumers)):
                    packed[name] = found[0]
                    parts.update(found[1])
        entries = {
            name: packed.get(name, entry)
            for name, entry in constants.items()
            if name in packed
            or (name not in parts and (name in listed or _trees.is_matrix(entry.spec)))
        }
        described, metadata = (
            manifest.Description(),
            {prop.key: prop.value for prop in model.metadata_props},
        )
        described.add(metadata.pop(manifest.KEY, None))
        checkpoint = described.applied(Checkpoint(entries, "onnx", (path,), metadata=metadata))
    axes = {name: axis for name in entries if (axis := summed_axis(name, consumers))}
    return dataclasses.replace(
        checkpoint, graph=Graph(model, path.parent, checkpoint.entries, axes)
    )
