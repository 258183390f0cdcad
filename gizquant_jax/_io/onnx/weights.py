"""Finding the packed weights of a model, which are spread over constants and nodes."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gizquant_jax._core.numbers import FLOAT_DTYPES
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._io.checkpoint import Entry
from gizquant_jax._io.onnx import dequantize_linear, matmul_nbits, operators, scopes
from gizquant_jax._io.onnx.formats import is_onnx_format
from gizquant_jax._io.onnx.operators import NBITS, Decoding
from gizquant_jax._io.onnx.scopes import Names
from gizquant_jax._io.onnx.tensor import onnx
from gizquant_jax.errors import GizquantError, error_context


class PackedWeight(NamedTuple):
    """Codes, with the nodes that all decode them in the same way. Nothing else takes them."""

    decoding: Decoding
    nodes: list[onnx.NodeProto]

    @property
    def outputs(self) -> list[str]:
        return [node.output[0] for node in self.nodes]


def _decoders(
    model: onnx.ModelProto, constants: Mapping[str, Entry]
) -> Iterator[tuple[Decoding, onnx.NodeProto]]:
    functions = {(function.domain, function.name) for function in model.functions}
    for node in scopes.nodes_in(model.graph):
        if node.op_type in (operators.DEQUANTIZE, NBITS):
            if (node.domain, node.op_type) in functions:
                continue
            codes = [*node.input, "", ""][operators.codes_slot(node)]
            with error_context(repr(codes)):
                decoding = operators.decoding_of(node, constants)
            if decoding is None or not constants[codes].spec.size:
                continue
            if node.op_type == NBITS or dequantize_linear.can_pack(constants[codes]):
                yield decoding, node


def input_slots(decoders: Iterable[onnx.NodeProto], offsets: Sequence[int]) -> set[tuple[int, int]]:
    """Pairs of a node's `id` and an input's index. Offsets 0 to 2 are codes, scales and zeros."""
    return {
        (id(node), operators.codes_slot(node) + offset) for node in decoders for offset in offsets
    }


def other_uses(
    name: str, names: Names, known_slots: set[tuple[int, int]]
) -> list[tuple[onnx.NodeProto, int]]:
    """Each node that takes a value outside the `known_slots`, with the index of that input."""
    return [
        (node, slot)
        for node in names.consumers[name]
        for slot, input_name in enumerate(node.input)
        if input_name == name and (id(node), slot) not in known_slots
    ]


def find(
    model: onnx.ModelProto, constants: Mapping[str, Entry]
) -> tuple[dict[str, PackedWeight], dict[str, str]]:
    """The packed weights by the name of their codes, and the codes that each alias stands for.

    One tensor of codes may be decoded in several ways, or also be used as plain integers. Each use
    but the first is then given an alias in the graph, so that it can be replaced by itself.
    """
    uses: defaultdict[str, dict[Decoding, list[onnx.NodeProto]]] = defaultdict(dict)
    for decoding, node in _decoders(model, constants):
        uses[decoding.codes].setdefault(decoding, []).append(node)
    names = Names(model.graph)
    weights: dict[str, PackedWeight] = {}
    aliases: dict[str, str] = {}

    def alias_of(codes: str, stem: str) -> str:
        alias = names.fresh(stem)
        aliases[alias] = codes
        return alias

    for codes, nodes_by_decoding in uses.items():
        decoders = [node for nodes in nodes_by_decoding.values() for node in nodes]
        plain_uses = other_uses(codes, names, input_slots(decoders, offsets=[0]))
        is_output = codes in names.outputs  # Then the plain integers have to keep the name.
        if plain_uses and not is_output:
            alias = alias_of(codes, f"{codes}_codes")
            for node, slot in plain_uses:
                node.input[slot] = alias
        for decoding, nodes in nodes_by_decoding.items():
            name = alias_of(codes, codes) if is_output or codes in weights else codes
            for node in nodes:
                node.input[operators.codes_slot(node)] = name
            weights[name] = PackedWeight(decoding, nodes)
    return weights, aliases


def entry_of(
    weight: PackedWeight, constants: Mapping[str, Entry], names: Names, saved: Quantized | None
) -> Entry:
    """A weight in the dtype that the graph gives it. `saved` is what the manifest says of it."""
    decoding = weight.decoding
    codes, scales = constants[decoding.codes], constants[decoding.scales]
    zero_points = constants[decoding.zero_points] if decoding.zero_points else None
    attributes = dict(decoding.attributes)
    if decoding.op_type == NBITS:
        entry = matmul_nbits.from_operands(codes, scales, zero_points, attributes)
    else:
        summed_axis = operators.summed_axis(weight.outputs, names)
        entry = dequantize_linear.from_operands(
            codes, scales, zero_points, attributes, summed_axis, saved
        )
    stored = entry.packed_spec
    if stored.dtype.name not in FLOAT_DTYPES:
        raise GizquantError(f"its output_dtype is {stored.dtype}, and not one of {FLOAT_DTYPES}")
    if saved is None or _matrix_shape(saved) != _matrix_shape(stored):
        return entry
    if decoding.op_type == NBITS:
        takes_saved_view = saved.ndim == 2  # MatMulNBits holds a matrix of either orientation.
    else:
        takes_saved_view = _is_merged(stored, saved, weight.outputs, names)
    if not takes_saved_view:
        return entry
    return Entry(stored.with_view(saved.view), lambda: entry.read().with_view(saved.view))


def _matrix_shape(q: Quantized) -> tuple[int, ...]:
    return (*q.stack, q.view.outputs, q.view.inputs)


def _is_merged(stored: Quantized, saved: Quantized, outputs: list[str], names: Names) -> bool:
    """Whether the writer merged a weight's input axes, and a Reshape gives them back."""
    consumers = [node for name in outputs for node in names.consumers[name]]
    only_reshaped = all(scopes.is_standard(node, "Reshape") for node in consumers)
    is_hidden = only_reshaped and not names.outputs.intersection(outputs)
    same_order = dequantize_linear.inputs_are_last(saved) and stored.shape == _matrix_shape(saved)
    return is_hidden and same_order and dequantize_linear.inputs_are_last(stored)


def with_saved_dtypes(entry: Entry, saved: Quantized | None, sealed: bool) -> Entry:
    """A weight in the types that the manifest gives, unless another tool has changed them.

    That undoes the exact changes of type that the writer makes for onnxruntime's sake.
    """
    stored = entry.spec
    if saved is None or not isinstance(stored, Quantized) or not is_onnx_format(saved.scheme):
        return entry
    scheme = dequantize_linear.integer_scheme(stored)
    if sealed:
        scheme = dataclasses.replace(scheme, scale_dtype=saved.scheme.scale_dtype)
        if scheme.zero_points and saved.scheme.zero_points == "float":
            scheme = dataclasses.replace(scheme, zero_points="float")
    elif not saved.scheme.scale_dtype == scheme.scale_dtype == stored.dtype.name:
        return entry

    def read() -> Quantized:
        q = entry.read()
        scale_arrays = {
            name: array.astype(scheme.scale_specs[name].dtype)
            for name, array in q.scale_arrays.items()
        }
        return q.replace(scheme=scheme, dtype=saved.dtype, **scale_arrays)

    return Entry(scheme.abstract(stored.view, saved.dtype, stored.stack), read)
