"""Python's operators for `Quantized`, whose own module knows no operation."""

from typing import Any

from gizquant_jax._formats.quantized import Quantized as Quantized
from gizquant_jax._ops.products import matmul


def _unpickled(weight_type: type[Quantized], fields: dict[str, Any]) -> Quantized:
    """Naming this function makes a pickle import this module, and so bring the operators along."""
    return weight_type(**fields)


_METHODS = {
    "__matmul__": matmul,
    "__rmatmul__": lambda q, x: matmul(x, q),
    "__reduce__": lambda q: (_unpickled, (type(q), vars(q))),
}
for _name, _method in _METHODS.items():
    setattr(Quantized, _name, _method)
