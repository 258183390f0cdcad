"""What we understand of the operators that decode or multiply a weight."""

import dataclasses
from collections.abc import Collection

from gizquant_jax._io.checkpoint import require
from gizquant_jax._io.onnx.scopes import STANDARD_DOMAINS, Names, is_standard
from gizquant_jax._io.onnx.tensor import onnx
from gizquant_jax.errors import GizquantError

DEQUANTIZE = "DequantizeLinear"
NBITS = "MatMulNBits"
RUNTIME_DOMAIN = "com.microsoft"


@dataclasses.dataclass(frozen=True)
class _Signature:
    domains: tuple[str, ...]
    inputs: tuple[str, ...]
    attributes: tuple[str, ...]


_SIGNATURES = {
    DEQUANTIZE: _Signature(
        domains=(*STANDARD_DOMAINS, RUNTIME_DOMAIN),
        inputs=("codes", "scales", "zero_points"),
        attributes=("axis", "block_size", "output_dtype"),
    ),
    NBITS: _Signature(
        domains=(RUNTIME_DOMAIN,),
        inputs=("activations", "codes", "scales", "zero_points", "g_idx", "bias"),
        attributes=("K", "N", "bits", "block_size", "accuracy_level", "weight_prepacked"),
    ),
    # Before opset 7, `broadcast` says whether the bias may be smaller than the result.
    "Gemm": _Signature(
        STANDARD_DOMAINS, ("A", "B", "C"), ("alpha", "beta", "transA", "transB", "broadcast")
    ),
    "MatMul": _Signature(STANDARD_DOMAINS, ("A", "B"), ()),
}
_FLOAT_ATTRIBUTES = ("alpha", "beta")


def _understood(node: onnx.NodeProto) -> tuple[dict[str, str], dict[str, float]]:
    """A node's inputs by their role ("" if left out) and its attributes. All else is refused."""
    signature = _SIGNATURES[node.op_type]
    remedy = "export the model without it, or upgrade gizquant-jax"
    if node.domain not in signature.domains:
        raise GizquantError(f"{node.op_type} of the domain {node.domain!r} is unknown; {remedy}")
    for name in filter(None, node.input[len(signature.inputs) :]):
        raise GizquantError(f"{node.op_type}'s extra input {name!r} is unknown; {remedy}")
    require(len(node.output) == 1, f"{node.op_type} has {len(node.output)} outputs")
    attributes: dict[str, float] = {}
    for attribute in node.attribute:
        subject = f"{node.op_type}'s attribute {attribute.name!r}"
        if attribute.name not in signature.attributes:
            raise GizquantError(f"{subject} is unknown; {remedy}")
        is_float = attribute.name in _FLOAT_ATTRIBUTES
        expected_type = onnx.AttributeProto.FLOAT if is_float else onnx.AttributeProto.INT
        require(attribute.type == expected_type, f"{subject} has the wrong type")
        attributes[attribute.name] = attribute.f if is_float else attribute.i
    inputs = dict.fromkeys(signature.inputs, "")
    inputs.update(zip(signature.inputs, node.input, strict=False))
    return inputs, attributes


@dataclasses.dataclass(frozen=True)
class Decoding:
    """How DequantizeLinear or MatMulNBits gets a weight. Nodes that agree in it get the same."""

    op_type: str
    codes: str
    scales: str
    zero_points: str
    """Empty if there are none."""
    attributes: tuple[tuple[str, int], ...]

    @property
    def operands(self) -> list[str]:
        return [name for name in (self.codes, self.scales, self.zero_points) if name]


def codes_slot(node: onnx.NodeProto) -> int:
    """Which input of a DequantizeLinear or MatMulNBits has the codes. Scales and zeros follow."""
    return _SIGNATURES[node.op_type].inputs.index("codes")


def decoding_of(node: onnx.NodeProto, constants: Collection[str]) -> Decoding | None:
    """How a node decodes a weight, if it does so from constants alone."""
    if node.op_type not in (DEQUANTIZE, NBITS):
        return None
    codes, scales, zero_points = [*node.input[codes_slot(node) :], "", "", ""][:3]
    if not all(name in constants for name in (codes, scales, zero_points or scales)):
        return None
    inputs, attributes = _understood(node)
    if inputs.get("g_idx"):
        raise GizquantError("MatMulNBits with g_idx is not supported; export it without")
    if attributes.pop("weight_prepacked", 0):
        raise GizquantError(
            "MatMulNBits with weight_prepacked holds codes in one GPU's own order; "
            "export it without"
        )
    attributes.pop("accuracy_level", None)  # It concerns the activations.
    whole_numbers = sorted((key, int(value)) for key, value in attributes.items())
    return Decoding(node.op_type, codes, scales, zero_points, tuple(whole_numbers))


@dataclasses.dataclass(frozen=True)
class Product:
    """A MatMul, Gemm or MatMulNBits, as `alpha * activations @ weight + beta * bias`."""

    node: onnx.NodeProto
    activations: str
    summed_axis: int | None
    """The weight's: -2 or -1. None for MatMulNBits, whose codes have a fixed order."""
    transposes_activations: bool = False
    alpha: float = 1.0
    beta: float = 1.0
    bias: str = ""
    accuracy_level: int | None = None


def _product(node: onnx.NodeProto, weight: str) -> Product | None:
    is_nbits = node.op_type == NBITS and node.domain == RUNTIME_DOMAIN
    multiplies = is_nbits or is_standard(node, "MatMul") or is_standard(node, "Gemm")
    slots = [slot for slot, name in enumerate(node.input) if name == weight]
    if not multiplies or slots != [1]:
        return None
    inputs, attributes = _understood(node)
    if is_nbits:
        level = attributes.get("accuracy_level")
        accuracy_level = None if level is None else int(level)
        activations, bias = inputs["activations"], inputs["bias"]
        return Product(node, activations, None, bias=bias, accuracy_level=accuracy_level)
    return Product(
        node,
        activations=inputs["A"],
        summed_axis=-1 if attributes.get("transB") else -2,
        transposes_activations=bool(attributes.get("transA")),
        alpha=attributes.get("alpha", 1.0),
        beta=attributes.get("beta", 1.0),
        bias=inputs.get("C", ""),
    )


def products_with(weight: str, names: Names) -> list[Product]:
    """The products that have a value as their weight, or none if it has any other use too."""
    products = [_product(node, weight) for node in names.consumers[weight]]
    if weight in names.outputs or any(product is None for product in products):
        return []
    return [product for product in products if product]


def summed_axis(aliases: Collection[str], names: Names) -> int | None:
    """The axis over which every consumer multiplies a weight, which may have several names."""
    axes: set[int | None] = set()
    for name in aliases:
        axes |= {product.summed_axis for product in products_with(name, names)} or {None}
    return axes.pop() if len(axes) == 1 else None
