"""Editing the nodes and constants of a model in which each name stands for one value."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from gizquant_jax._io.onnx import scopes
from gizquant_jax._io.onnx import tensor as tensors
from gizquant_jax._io.onnx.tensor import onnx

_SMALLEST_EXTERNAL = 1024
"""Bytes. Smaller tensors stay in the model, since shape inference has to see shapes and axes."""
_ALIGNMENT = 4096
"""Of external data, so that it can be mapped."""


class Editor:
    """Collects changes to a model. `finish` puts the new nodes and constants into it."""

    def __init__(self, model: onnx.ModelProto, data_file: BinaryIO | None) -> None:
        self.model = model
        self._data_file = data_file
        self._graphs = list(scopes.graphs_in(model.graph))
        # Held for as long as the editor lives, so that `id` tells the nodes apart.
        self._nodes = [list(graph.node) for graph in self._graphs]
        self.names = scopes.Names(model.graph)
        self._constants = {name for name, _ in scopes.all_constants(model.graph)}

        self._new_constants: list[onnx.TensorProto] = []
        self._leading_nodes: list[onnx.NodeProto] = []
        self._replacements: dict[int, Sequence[onnx.NodeProto]] = {}
        self._dropped: set[str] = set()
        self._dropped_if_unused: set[str] = set()
        self._reshaped: set[str] = set()
        self._overwritten: dict[str, onnx.TensorProto] = {}

    def _stored(self, tensor: onnx.TensorProto, data: bytes) -> onnx.TensorProto:
        """A tensor as the new file holds it: with a checksum, and external if it is large."""
        stored = tensors.header_of(tensor, data)
        if self._data_file is None or len(data) < _SMALLEST_EXTERNAL:
            stored.raw_data = data
            return stored
        self._data_file.write(bytes(-self._data_file.tell() % _ALIGNMENT))
        stored.data_location = onnx.TensorProto.EXTERNAL
        stored.external_data.add(key="location", value=Path(self._data_file.name).name)
        stored.external_data.add(key="offset", value=str(self._data_file.tell()))
        stored.external_data.add(key="length", value=str(len(data)))
        self._data_file.write(data)
        return stored

    def _stored_array(self, name: str, values: np.ndarray) -> onnx.TensorProto:
        tensor = tensors.proto_of(values, name)
        return self._stored(tensor, tensor.raw_data)

    def define(self, name: str, values: np.ndarray) -> None:
        """Make `name` an initializer of the main graph, in place of any constant of that name."""
        self._dropped.add(name)
        self._new_constants.append(self._stored_array(name, values))

    def add_constant(self, stem: str, values: np.ndarray) -> str:
        """Define a constant under a new name, which is returned."""
        name = self.names.fresh(stem)
        self.define(name, values)
        return name

    def overwrite(self, name: str, values: np.ndarray) -> None:
        """Give a constant other values of the same shape and type, and leave it in its graph."""
        if name in self._constants:
            self._overwritten[name] = self._stored_array(name, values)
        else:
            self.define(name, values)

    def prepend(self, node: onnx.NodeProto) -> None:
        """Add a node that takes only constants. It goes before the main graph's own."""
        self._leading_nodes.append(node)
        self.names.add_consumer(node)

    def replace(self, node: onnx.NodeProto, replacements: Sequence[onnx.NodeProto]) -> None:
        """Put nodes in the place of one. Constants that only it took are dropped."""
        self._replacements[id(node)] = replacements
        self._dropped_if_unused.update(node.input)
        self.names.remove_consumer(node)
        for replacement in replacements:
            self.names.add_consumer(replacement)

    def forget_shape(self, name: str) -> None:
        """Drop what shape inference noted of a value that is gone or has another shape now."""
        self._reshaped.add(name)

    def import_domain(self, domain: str) -> None:
        if all(opset.domain != domain for opset in self.model.opset_import):
            self.model.opset_import.add(domain=domain, version=1)

    def finish(self, source_folder: Path | None, verify: bool) -> None:
        """Apply the changes, and bring along the data of the tensors that stay."""
        unused = {name for name in self._dropped_if_unused if not self.names.is_used(name)}
        dropped = self._dropped | (unused & self._constants)
        # Inner graphs come first, since rebuilding a graph's nodes copies the graphs in them.
        for graph, nodes in reversed(list(zip(self._graphs, self._nodes, strict=True))):
            if graph is self._graphs[0]:
                nodes = [*self._leading_nodes, *nodes]
            kept = [node for node in self._replaced(nodes) if not _is_constant_in(node, dropped)]
            old_count = len(graph.node)
            graph.node.extend(kept)
            del graph.node[:old_count]
            _remove_named(graph.initializer, dropped)
            _remove_named(graph.input, dropped)
            _remove_named(graph.value_info, dropped | self._reshaped)
        self._store_kept_tensors(source_folder, verify)
        self.model.graph.initializer.extend(self._new_constants)

    def _replaced(self, nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
        for node in nodes:
            if id(node) in self._replacements:
                yield from self._replaced(self._replacements[id(node)])
            else:
                yield node

    def _store_kept_tensors(self, source_folder: Path | None, verify: bool) -> None:
        constants = scopes.all_constants(self.model.graph)  # Held, so that their ids last.
        name_of = {id(tensor): name for name, tensor in constants}
        # Equal constants of one name in several graphs share their data, and so stay equal.
        stored_by_name = dict(self._overwritten)
        for tensor in filter(tensors.is_numeric, scopes.tensors_in(self.model)):
            name = name_of.get(id(tensor), "")
            stored = stored_by_name.get(name)
            if stored is None:
                stored = self._stored(tensor, tensors.raw_data_of(tensor, source_folder, verify))
            tensor.CopyFrom(stored)
            if name:
                stored_by_name[name] = tensor


def _is_constant_in(node: onnx.NodeProto, names: Collection[str]) -> bool:
    return scopes.is_standard(node, "Constant") and any(name in names for name in node.output)


def _remove_named(repeated_field: Any, names: Collection[str]) -> None:
    for index in reversed(range(len(repeated_field))):
        if repeated_field[index].name in names:
            del repeated_field[index]
