"""Raising a model's opset to the one that its new DequantizeLinear nodes need."""

from gizquant_jax._io.onnx import scopes
from gizquant_jax._io.onnx import tensor as tensors
from gizquant_jax._io.onnx.tensor import onnx
from gizquant_jax.errors import GizquantError

_MARK = "gizquant.opset"
_IR_VERSIONS = {13: 7, 21: 10, 25: 13}
"""What each opset that we write needs."""

_FIRST_TRUSTED_OPSET = 13
# fmt: off
_SAME_MEANING = frozenset({
    "Abs", "Add", "AveragePool", "BatchNormalization", "Cast", "Clip", "Concat", "Constant",
    "ConstantOfShape", "Conv", "CumSum", "DequantizeLinear", "Div", "Dropout", "Equal", "Erf",
    "Exp", "Expand", "Flatten", "Gather", "Gemm", "GlobalAveragePool", "Greater", "Identity", "If",
    "LeakyRelu", "Less", "Log", "Loop", "MatMul", "Max", "MaxPool", "Min", "Mul", "Neg", "Not",
    "Pow", "QuantizeLinear", "Range", "ReduceMax", "ReduceMean", "ReduceSum", "Relu", "Reshape",
    "Shape", "Sigmoid", "Slice", "Softmax", "Split", "Sqrt", "Squeeze", "Sub", "Tanh", "Tile",
    "Transpose", "Unsqueeze", "Where",
})
# fmt: on
"""The operators that we let onnx's converter take from older opsets. Others, such as Resize and
Hardmax, changed their meaning there."""


def version_of(model: onnx.ModelProto) -> int:
    imports = [opset for opset in model.opset_import if opset.domain in scopes.STANDARD_DOMAINS]
    return max((opset.version for opset in imports), default=0)


def mark(node: onnx.NodeProto, opset: int) -> None:
    """Note the opset that a new node is written for. Until `settle`, it has a domain of its own.

    That keeps onnx's converter from taking it for a node of the model's old opset.
    """
    node.domain = f"{_MARK}{opset}"


def _marked_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in model.graph.node if node.domain.startswith(_MARK)]


def settle(model: onnx.ModelProto) -> None:
    """Make the marked nodes standard ones, and bring the model up to their opset."""
    domains = {node.domain for node in _marked_nodes(model)}
    if not domains:
        return
    needed = max(int(domain.removeprefix(_MARK)) for domain in domains)
    model.ir_version = max(model.ir_version, _IR_VERSIONS[needed])
    if not version_of(model):
        model.opset_import.add(domain="", version=needed)
    if version_of(model) < needed:
        _convert(model, needed, domains)
    for node in _marked_nodes(model):
        node.ClearField("domain")


def _obstacle(model: onnx.ModelProto) -> str | None:
    if model.functions:
        return f"its function {model.functions[0].name!r} has an opset of its own"
    if version_of(model) < _FIRST_TRUSTED_OPSET:
        for node in scopes.nodes_in(model.graph):
            if node.domain in scopes.STANDARD_DOMAINS and node.op_type not in _SAME_MEANING:
                return f"its {node.op_type} might change its meaning"
    return None


def _convert(model: onnx.ModelProto, needed: int, marked_domains: set[str]) -> None:
    def refusal(cause: str) -> GizquantError:
        weight = _marked_nodes(model)[0].input[0]
        return GizquantError(
            f"{weight!r} needs DequantizeLinear of opset {needed}, and the model cannot be raised "
            f"from opset {version_of(model)}: {cause}. Keep it dense, or export at opset {needed}"
        )

    if cause := _obstacle(model):
        raise refusal(cause)
    source = onnx.ModelProto(ir_version=model.ir_version, graph=model.graph)
    source.opset_import.extend(model.opset_import)
    source.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in marked_domains)
    try:
        converted = onnx.version_converter.convert_version(source, needed)
    except Exception as error:  # Its C++ part raises errors of several unrelated classes.
        raise refusal(str(error).strip().partition("\n")[0]) from None
    _restore_tensors(converted, model)
    model.graph.CopyFrom(converted.graph)
    for opset in model.opset_import:
        if opset.domain in scopes.STANDARD_DOMAINS:
            opset.version = needed


def _restore_tensors(converted: onnx.ModelProto, original: onnx.ModelProto) -> None:
    """Give the tensors their checksums, which the converter drops. It also adds a few tensors."""
    originals = dict(scopes.all_constants(original.graph))
    constants = scopes.all_constants(converted.graph)  # Held, so that their ids last.
    name_of = {id(tensor): name for name, tensor in constants}
    for tensor in filter(tensors.is_numeric, scopes.tensors_in(converted)):
        if (name := name_of.get(id(tensor))) in originals:
            tensor.CopyFrom(originals[name])
        else:
            data = tensors.raw_data_of(tensor, None, verify=False)
            tensor.CopyFrom(tensors.header_of(tensor, data))
            tensor.raw_data = data
