"""Walking a model's nested graphs, and making each name in them stand for one value."""

import itertools
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from gizquant_jax._io.checkpoint import require
from gizquant_jax._io.onnx.tensor import onnx

STANDARD_DOMAINS = ("", "ai.onnx")


def is_standard(node: onnx.NodeProto, op_type: str) -> bool:
    """Whether a node is one of ONNX's own operators, and not a namesake from another domain."""
    return node.op_type == op_type and node.domain in STANDARD_DOMAINS


def _subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    """The bodies of loops and branches, one level down."""
    for node in nodes:
        for attribute in node.attribute:
            yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph and all that are nested in it, each before those that it contains."""
    yield graph
    for subgraph in _subgraphs(graph.node):
        yield from graphs_in(subgraph)


def nodes_in(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for nested in graphs_in(graph):
        yield from nested.node


def constants_in(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """One graph's initializers and the tensors of its Constant nodes, with their names."""
    for tensor in graph.initializer:
        yield tensor.name, tensor
    for node in graph.node:
        if is_standard(node, "Constant") and node.output:
            for attribute in node.attribute:
                if attribute.name == "value":
                    yield node.output[0], attribute.t


def all_constants(main_graph: onnx.GraphProto) -> list[tuple[str, onnx.TensorProto]]:
    """`constants_in` a graph and all that are nested in it."""
    return [pair for graph in graphs_in(main_graph) for pair in constants_in(graph)]


def tensors_in(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor that may have external data: also those in attributes and in functions."""
    function_nodes = [node for function in model.functions for node in function.node]
    roots = [model.graph, *_subgraphs(function_nodes)]
    graphs = [graph for root in roots for graph in graphs_in(root)]
    for graph in graphs:
        yield from graph.initializer
    nodes = [*function_nodes, *(node for graph in graphs for node in graph.node)]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    attributes += [default for function in model.functions for default in function.attribute_proto]
    for attribute in attributes:
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        if attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)


def _defined_in(graph: onnx.GraphProto) -> list[str]:
    names = [value.name for value in (*graph.input, *graph.initializer)]
    names += [name for node in graph.node for name in node.output]
    return [name for name in dict.fromkeys(names) if name]


def rename_inputs(nodes: Iterable[onnx.NodeProto], old_name: str, new_name: str) -> None:
    for node in nodes:
        node.input[:] = [new_name if name == old_name else name for name in node.input]


class Names:
    """The names in a model's graphs, and the nodes that take each. Functions have their own."""

    def __init__(self, main_graph: onnx.GraphProto) -> None:
        graphs = list(graphs_in(main_graph))
        self.outputs = {value.name for graph in graphs for value in graph.output}
        self.consumers: defaultdict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in nodes_in(main_graph):
            self.add_consumer(node)
        self.taken = {*self.outputs, *self.consumers}
        self.taken.update(name for graph in graphs for name in _defined_in(graph))
        require(all(isinstance(name, str) for name in self.taken), "a name is not UTF-8")

    def add_consumer(self, node: onnx.NodeProto) -> None:
        for name in dict.fromkeys(node.input):
            self.consumers[name].append(node)

    def remove_consumer(self, node: onnx.NodeProto) -> None:
        for name in set(node.input):
            self.consumers[name] = [other for other in self.consumers[name] if other is not node]

    def redirect(self, old_name: str, new_name: str) -> None:
        """Have all nodes that take one value take another."""
        nodes = self.consumers.pop(old_name, [])
        self.consumers[new_name] += [node for node in nodes if new_name not in node.input]
        rename_inputs(nodes, old_name, new_name)

    def is_used(self, name: str) -> bool:
        return bool(self.consumers[name]) or name in self.outputs

    def fresh(self, stem: str) -> str:
        """Take a name that nothing has yet: `stem`, or else `stem_1`, `stem_2` and so on."""
        numbered = (f"{stem}_{number}" for number in itertools.count(1))
        name = next(name for name in itertools.chain([stem], numbered) if name not in self.taken)
        self.taken.add(name)
        return name


def _taken_from_outside(graph: onnx.GraphProto) -> set[str]:
    used = {name for node in graph.node for name in node.input}
    used.update(*map(_taken_from_outside, _subgraphs(graph.node)))
    return used.difference(_defined_in(graph))


def make_names_unique(main_graph: onnx.GraphProto) -> dict[str, str]:
    """Rename the values of subgraphs that shadow an outer value, or repeat a sibling's name.

    Afterwards a name alone tells a value, in any graph. Equal constants keep their common name.

    Returns:
        The ambiguous shadows, by their new name, with the outer name that each hid. Where one
        branch shadows a value that the other branch takes, onnxruntime may use either in the
        first. A writer has to leave both alone, and to call `restore_shadows`.
    """
    names = Names(main_graph)
    first_definitions: dict[str, onnx.TensorProto | None] = {}
    ambiguous: dict[str, str] = {}

    def visit(graph: onnx.GraphProto, outer: ChainMap[str, str], siblings_take: set[str]) -> None:
        constants = dict(constants_in(graph))
        renames = outer.new_child()
        for name in _defined_in(graph):
            constant = constants.get(name)
            is_new = name not in first_definitions
            first = first_definitions.setdefault(name, constant)
            is_equal_constant = constant is not None and first == constant
            is_contested = name in siblings_take and name in outer
            if is_new or (is_equal_constant and (not is_contested or outer[name] == name)):
                renames[name] = name
            elif is_contested:
                hidden = ambiguous.get(outer[name], outer[name])
                renames[name] = names.fresh(hidden)
                ambiguous[renames[name]] = hidden
            else:
                renames[name] = names.fresh(name)
        if graph is not main_graph:
            _apply_renames(graph, renames)
        for node in graph.node:
            branches = list(_subgraphs([node]))
            taken = set().union(*map(_taken_from_outside, branches))
            for branch in branches:
                visit(branch, renames, taken)

    visit(main_graph, ChainMap(), set())
    return ambiguous


def restore_shadows(main_graph: onnx.GraphProto, ambiguous: Mapping[str, str]) -> None:
    for graph in list(graphs_in(main_graph))[1:]:
        _apply_renames(graph, ambiguous)


def _apply_renames(graph: onnx.GraphProto, renames: Mapping[str, str]) -> None:
    for values in (graph.input, graph.output, graph.value_info, graph.initializer):
        for value in values:
            if value.name in renames:
                value.name = renames[value.name]
    for node in graph.node:
        node.input[:] = [renames.get(name, name) for name in node.input]
        node.output[:] = [renames.get(name, name) for name in node.output]
