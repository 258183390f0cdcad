"""Writing weights into their ONNX model or, where there is none, into a graph that yields them."""

import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._io import manifest
from gizquant_jax._io.checkpoint import Checkpoint, Entry
from gizquant_jax._io.onnx import graph as onnx_graph
from gizquant_jax._io.onnx import weights as onnx_weights
from gizquant_jax._io.onnx.graph import NBITS
from gizquant_jax._io.onnx.tensor import entry_of, onnx, proto_of
from gizquant_jax.errors import GizquantError, error_context

EXTERNAL_FROM = 1 << 30
"""Bytes of weights from which they go to a file of their own, NAME.onnx.data."""

_RUNTIME = "com.microsoft"


class _Editor:
    """A model whose weights can be swapped. Nodes are edited in place, and new ones go first."""

    def __init__(self, model: Any, data: BinaryIO | None) -> None:
        self.model, self.data = model, data
        self.graphs = list(onnx_graph.graphs_in(model.graph))
        self.nodes = [list(graph.node) for graph in self.graphs]  # Held, so that their ids last.
        self.consumers = onnx_graph.consumers_in(model)
        self.outputs = {value.name for graph in self.graphs for value in graph.output}
        self.taken = {*self.consumers, *self.outputs}
        self.tensors: list[Any] = []
        self.before: dict[int | None, list[Any]] = {}
        """New nodes, by the id of the node that they precede, or under None."""
        self.dropped: set[str] = set()
        self.loose: set[str] = set()
        """Constants to drop unless something still uses them."""

    def fresh(self, name: str) -> str:
        name = next(
            candidate
            for n in itertools.count()
            if (candidate := f"{name}{n or ''}") not in self.taken
        )
        self.taken.add(name)
        return name

    def add(self, name: str, values: np.ndarray) -> str:
        self.tensors.append(self.stored(proto_of(values, name)))
        return name

    def stored(self, tensor: Any) -> Any:
        if self.data is not None and len(raw := tensor.raw_data) >= 1024:
            self.data.write(bytes(-self.data.tell() % 4096))
            onnx.external_data_helper.set_external_data(
                tensor, Path(self.data.name).name, self.data.tell(), len(raw)
            )
            self.data.write(raw)
            tensor.ClearField("raw_data")
        return onnx.TensorProto.FromString(tensor.SerializeToString())  # Gives the bytes back.

    def add_all(self, name: str, arrays: Sequence[np.ndarray]) -> list[str]:
        names = [name, self.fresh(f"{name}_scales"), self.fresh(f"{name}_zero_points")]
        return [self.add(*pair) for pair in zip(names, arrays, strict=False)]

    def put_before(self, node: Any, *described: Any, **attributes: Any) -> None:
        new = onnx.helper.make_node(*described, **attributes)
        self.before.setdefault(None if node is None else id(node), []).append(new)

    def rewrite(self, node: Any, kind: str, inputs: Sequence[str], **attributes: Any) -> None:
        node.CopyFrom(
            onnx.helper.make_node(kind, inputs, list(node.output), node.name, **attributes)
        )

    def unpack_sites(self, name: str, spec: Quantized) -> None:
        """Have the nodes that decoded a weight take it dense."""
        for node in self.consumers[name]:
            inputs = list(node.input)
            self.loose.update(inputs)
            if node.op_type != NBITS:
                self.rewrite(node, "Identity", [name])
                continue
            turned = name if spec.input_axes == (0,) else self.fresh(f"{name}_transposed")
            if turned != name:
                self.put_before(node, "Transpose", [name], [turned])
            if any(inputs[5:]):
                self.put_before(
                    node, "MatMul", [inputs[0], turned], [product := self.fresh(f"{name}_product")]
                )
                self.rewrite(node, "Add", [product, inputs[5]])
            else:
                self.rewrite(node, "MatMul", [inputs[0], turned])

    def to_nbits(self, name: str, q: Quantized) -> None:
        arrays, attributes = onnx_weights.to_matmul_nbits(q)
        names = self.add_all(name, [arrays[0], *(_as_type(array, q.dtype) for array in arrays[1:])])
        for node in self.consumers[name]:
            inputs = list(node.input)
            self.loose.update(inputs[2:])
            kept = {
                k: v for k, v in onnx_graph.attributes_of(node).items() if k == "accuracy_level"
            }
            node_inputs = (
                [inputs[0], *[*names, "", ""][:4], *inputs[5:]]
                if any(inputs[5:])
                else [inputs[0], *names]
            )
            self.rewrite(node, NBITS, node_inputs, domain=_RUNTIME, **attributes, **kept)
        if all(opset.domain != _RUNTIME for opset in self.model.opset_import):
            self.model.opset_import.add(domain=_RUNTIME, version=1)

    def to_dequantize(self, name: str, q: Quantized) -> str:
        """The name of the decoded weight."""
        arrays, attributes = onnx_weights.to_dequantize(q)
        needed = {2: 25, 4: 21, 8: 21 if "block_size" in attributes or q.dtype != "f4" else 13}[
            q.scheme.bits
        ]
        if (
            opset := max(
                opset.version
                for opset in self.model.opset_import
                if opset.domain in ("", "ai.onnx")
            )
        ) < needed:
            raise GizquantError(
                f"it would need DequantizeLinear of opset {needed}, and the model has {opset}; "
                "keep it dense, or raise the opset with onnx.version_converter"
            )
        self.model.ir_version = max(self.model.ir_version, {25: 13, 21: 10, 13: 7}[needed])
        arrays[1] = _as_type(arrays[1], q.dtype)
        decoded = self.fresh(f"{name}_dequantized")
        for node in [*self.consumers[name], *itertools.chain(*self.before.values())]:
            node.input[:] = [
                decoded if input_name == name else input_name for input_name in node.input
            ]
        self.put_before(
            None, "DequantizeLinear", self.add_all(name, arrays), [decoded], **attributes
        )
        return decoded

    def swap(self, name: str, old: Entry, new: Entry) -> None:
        if (old.spec.shape, old.spec.dtype) != (new.spec.shape, new.spec.dtype):
            raise GizquantError(
                f"the graph takes it as {old.spec.dtype}{list(old.spec.shape)}; keep that"
            )
        self.dropped.add(name)
        if new.packed and name in self.outputs:
            raise GizquantError("it is an output of the graph; keep it dense")
        if old.packed:
            multiplied = all(node.op_type == NBITS for node in self.consumers[name])
            axes = old.spec.input_axes
        else:
            multiplied = all(
                node.op_type == "MatMul" and node.input[0] != name for node in self.consumers[name]
            )
            axes = (0,)
        if (
            new.packed
            and onnx_weights.suits_matmul_nbits(new.spec)
            and self.consumers[name]
            and multiplied
            and new.spec.input_axes == axes
        ):
            return self.to_nbits(name, new.read())
        if old.packed:
            self.unpack_sites(name, old.spec)
        if new.packed:
            self.to_dequantize(name, new.read())
        else:
            self.add(name, np.asarray(new.read()))

    def finish(self, folder: Path) -> None:
        used = {
            name
            for nodes in (*self.nodes, *self.before.values())
            for node in nodes
            for name in node.input
        }
        dropped = self.dropped | (self.loose - used - self.outputs)
        # Inner graphs come first, since rebuilding a graph's nodes copies them.
        for graph, nodes in reversed(list(zip(self.graphs, self.nodes, strict=True))):
            constants = {name for name, _ in onnx_graph.constants_in(graph) if name in dropped}
            for name, tensor in onnx_graph.constants_in(graph):
                if name not in dropped:
                    if tensor.data_location == onnx.TensorProto.EXTERNAL:
                        tensor.CopyFrom(proto_of(entry_of(tensor, folder).read(), tensor.name))
                    tensor.CopyFrom(self.stored(tensor))
            kept = [
                node
                for node in nodes
                if node.op_type != "Constant" or node.output[0] not in constants
            ]
            first = self.before.get(None, []) if graph is self.graphs[0] else []
            _assign(
                graph.node,
                [
                    *first,
                    *(placed for node in kept for placed in (*self.before.get(id(node), []), node)),
                ],
            )
            for field in (graph.initializer, graph.input, graph.value_info):
                for place in reversed(
                    [at for at, item in enumerate(field) if item.name in constants]
                ):
                    del field[place]
        self.model.graph.initializer.extend(self.tensors)
        self.model.ir_version = max(self.model.ir_version, 4)  # Before, initializers were inputs.


def _assign(field: Any, items: Sequence[Any]) -> None:
    count = len(field)
    field.extend(items)
    del field[:count]


def _as_type(side: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if side.dtype not in (np.uint8, dtype):
        raise GizquantError(
            f"ONNX keeps the scales of a {dtype} weight in {dtype}; "
            f"encode it with scale_dtype={dtype}"
        )
    return side


def _new_model(entries: dict[str, Entry]) -> Any:
    narrow = any(entry.packed and entry.spec.scheme.bits == 2 for entry in entries.values())
    opsets, graph = (
        [onnx.helper.make_opsetid("", 25 if narrow else 21)],
        onnx.GraphProto(name="weights"),
    )
    return onnx.helper.make_model(
        graph, opset_imports=opsets, ir_version=10, producer_name=manifest.KEY
    )


def _add_outputs(editor: _Editor, entries: dict[str, Entry]) -> None:
    editor.taken.update(entries)
    for name, entry in entries.items():
        with error_context(repr(name)):
            value = entry.read()
            if entry.packed:
                value = (
                    value.replace(dtype=value.scale_arrays["scales"].dtype)
                    if "scales" in value.scale_arrays
                    else value
                )
            output_name = (
                editor.to_dequantize(name, value) if entry.packed else editor.add(name, value)
            )
        kind = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        editor.model.graph.output.append(
            onnx.helper.make_tensor_value_info(output_name, kind, value.shape)
        )


def write(path: Path, checkpoint: Checkpoint) -> None:
    entries, graph = checkpoint.entries, checkpoint.graph
    if graph is not None and (odd := sorted(set(entries) ^ set(graph.entries))):
        raise GizquantError(f"{odd[0]!r} is not both among the tensors and in the ONNX graph")
    model = onnx.ModelProto()
    model.CopyFrom(_new_model(entries) if graph is None else graph.model)
    large = sum(entry.nbytes for entry in entries.values()) >= EXTERNAL_FROM
    with (
        path.with_name(f"{path.name}.data").open("wb")
        if large
        else contextlib.nullcontext() as data
    ):
        editor = _Editor(model, data)
        if graph is None:
            _add_outputs(editor, entries)
        for name, entry in entries.items() if graph else ():
            if entry is not graph.entries[name]:
                with error_context(repr(name)):
                    editor.swap(name, graph.entries[name], entry)
        editor.finish(path.parent if graph is None else graph.folder)
    onnx.helper.set_model_props(
        model, {**checkpoint.metadata, manifest.KEY: manifest.describe(entries, checkpoint)}
    )
    path.write_bytes(model.SerializeToString())
