"""The nodes that give a graph a weight in another form, and leave its results as they were."""

from collections.abc import Sequence

import numpy as np
from jax import ShapeDtypeStruct

from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._io.onnx import dequantize_linear, matmul_nbits, operators, opsets
from gizquant_jax._io.onnx.dequantize_linear import Operands
from gizquant_jax._io.onnx.editor import Editor
from gizquant_jax._io.onnx.operators import DEQUANTIZE, NBITS, RUNTIME_DOMAIN, Product
from gizquant_jax._io.onnx.tensor import onnx
from gizquant_jax.errors import GizquantError

_FIRST_BROADCASTING_OPSET = 7


def replace_weight(
    editor: Editor,
    name: str,
    old: ShapeDtypeStruct | Quantized,
    new: np.ndarray | Quantized,
    dtype: np.dtype,
) -> None:
    """Replace the weight whose spec is `old`. The nodes take it in `dtype`."""
    was_dequantized = isinstance(old, Quantized) and _bypass_dequantize_linear(editor, name)
    # MatMulNBits does not say which way up its weight is. The entry that was read does.
    nbits_axis = old.input_axes[0] if isinstance(old, Quantized) and not was_dequantized else None
    products = operators.products_with(name, editor.names)
    if isinstance(new, Quantized) and _fits_nbits(new, products, nbits_axis):
        # Gemm and DequantizeLinear are standard, so they stay where the opset allows it.
        opset = opsets.version_of(editor.model)
        is_standard = was_dequantized or any(p.node.op_type == "Gemm" for p in products)
        needs_newer_opset = opset < dequantize_linear.least_opset(new, dtype)
        if not is_standard or (needs_newer_opset and opset >= _FIRST_BROADCASTING_OPSET):
            _use_nbits(editor, name, new, dtype, products)
            return
    if nbits_axis is not None:
        for product in products:
            _use_matmul(editor, name, product, transposed=nbits_axis == 1)
    if isinstance(new, Quantized):
        if name in editor.names.outputs:
            raise GizquantError("it is an output of the graph; keep it dense")
        decoded = editor.names.fresh(f"{name}_dequantized")
        editor.names.redirect(name, decoded)
        add_dequantize_linear(editor, name, new, dtype, decoded)
    elif isinstance(old, Quantized):
        editor.define(name, new.astype(dtype))
    else:
        editor.overwrite(name, new)


def _bypass_dequantize_linear(editor: Editor, name: str) -> bool:
    """Have the consumers of a decoded weight take `name` itself. False if there was no decoder."""
    decoders = [node for node in editor.names.consumers[name] if node.op_type == DEQUANTIZE]
    for node in decoders:
        decoded = node.output[0]
        editor.forget_shape(decoded)
        if decoded in editor.names.outputs:
            editor.replace(node, [onnx.helper.make_node("Identity", [name], [decoded], node.name)])
        else:
            editor.replace(node, [])
            editor.names.redirect(decoded, name)
    return bool(decoders)


def _fits_nbits(q: Quantized, products: Sequence[Product], nbits_axis: int | None) -> bool:
    if not products or not matmul_nbits.can_hold(q):
        return False
    axes = {nbits_axis if p.summed_axis is None else p.summed_axis % 2 for p in products}
    return axes == set(q.input_axes)


def _define_operands(editor: Editor, name: str, operands: Operands, dtype: np.dtype) -> list[str]:
    """Add a weight's constants, and give their names. The codes take the weight's own."""

    def in_graph_dtype(array: np.ndarray) -> np.ndarray:
        if array.dtype != dtype and dtype != np.float32:  # float32 holds the others exactly.
            raise GizquantError(
                f"ONNX keeps the scales of a {dtype} weight in {dtype}; "
                f"encode it with scale_dtype={dtype}"
            )
        return array.astype(dtype)

    editor.define(name, operands.codes)
    names = [name, editor.add_constant(f"{name}_scales", in_graph_dtype(operands.scales))]
    if (zero_points := operands.zero_points) is not None:
        if zero_points.dtype == operands.scales.dtype:
            zero_points = in_graph_dtype(zero_points)
        names.append(editor.add_constant(f"{name}_zero_points", zero_points))
    return names


def add_dequantize_linear(
    editor: Editor, name: str, q: Quantized, dtype: np.dtype, decoded: str
) -> None:
    """Store a weight as `name`, with the nodes that make the value `decoded` of it."""
    operands = dequantize_linear.to_operands(q)
    inputs = _define_operands(editor, name, operands, dtype)
    is_merged = operands.codes.shape != q.shape
    output = editor.names.fresh(f"{name}_matrix") if is_merged else decoded
    node = onnx.helper.make_node(DEQUANTIZE, inputs, [output], **operands.attributes)  # type: ignore[arg-type]
    opsets.mark(node, dequantize_linear.least_opset(q, dtype))
    editor.prepend(node)
    if is_merged:
        shape = editor.add_constant(f"{name}_shape", np.array(q.shape, np.int64))
        editor.prepend(onnx.helper.make_node("Reshape", [output, shape], [decoded]))


class _Chain:
    """New nodes for the place of an old one. The last gets its output and its name."""

    def __init__(self, editor: Editor, old_node: onnx.NodeProto) -> None:
        self._editor, self._old_node = editor, old_node
        self._nodes: list[onnx.NodeProto] = []

    def add(self, op_type: str, *inputs: str, **attributes: object) -> str:
        output = self._editor.names.fresh(f"{self._old_node.output[0]}_{op_type}")
        self._nodes.append(onnx.helper.make_node(op_type, inputs, [output], **attributes))  # type: ignore[arg-type]
        return output

    def scaled(self, value: str, factor: float, dtype: np.dtype) -> str:
        if factor == 1:
            return value
        constant = self._editor.add_constant(f"{value}_factor", np.array(factor, dtype))
        return self.add("Mul", value, constant)

    def finish(self) -> None:
        self._nodes[-1].output[0] = self._old_node.output[0]
        self._nodes[-1].name = self._old_node.name
        self._editor.replace(self._old_node, self._nodes)


def _use_nbits(
    editor: Editor, name: str, q: Quantized, dtype: np.dtype, products: Sequence[Product]
) -> None:
    operands = matmul_nbits.to_operands(q)
    weight_inputs = _define_operands(editor, name, operands, dtype)
    editor.import_domain(RUNTIME_DOMAIN)
    for product in products:
        chain = _Chain(editor, product.node)
        activations = product.activations
        if product.transposes_activations:
            activations = chain.add("Transpose", activations)
        inputs = [activations, *weight_inputs]
        # MatMulNBits' own bias is a vector. Gemm's may have any shape that broadcasts.
        has_own_bias = product.node.op_type == NBITS and product.bias
        if has_own_bias:
            zero_points = weight_inputs[2] if operands.zero_points is not None else ""
            inputs = [*inputs[:3], zero_points, "", product.bias]
        result = chain.add(
            NBITS,
            *inputs,
            domain=RUNTIME_DOMAIN,
            accuracy_level=product.accuracy_level,
            **operands.attributes,
        )
        result = chain.scaled(result, product.alpha, dtype)
        if product.bias and product.beta and not has_own_bias:
            chain.add("Add", result, chain.scaled(product.bias, product.beta, dtype))
        chain.finish()


def _use_matmul(editor: Editor, name: str, product: Product, transposed: bool) -> None:
    """Turn a MatMulNBits into standard nodes that take the weight dense."""
    chain = _Chain(editor, product.node)
    weight = chain.add("Transpose", name) if transposed else name
    result = chain.add("MatMul", product.activations, weight)
    if product.bias:
        chain.add("Add", result, product.bias)
    chain.finish()
