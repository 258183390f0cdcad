"""The inputs that a model's linear layers see."""

from collections.abc import Callable
from typing import Any

from jax import Array

from gizquant_jax._tracing.product import Product
from gizquant_jax._transforms.watcher import Watcher


class _InputRecorder(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.inputs: dict[str, Array] = {}

    def see(self, product: Product) -> None:
        if product.contracts(0, product.contracted_axes):
            self.inputs[product.weight.name] = product.rows(0, product.contracted_axes)


def inputs_seen(apply: Callable[..., Any], params: Any, *args: Any) -> dict[str, Array]:
    """`[tokens, inputs]` for each matrix, in a function without loops that uses it once."""
    recorder = _InputRecorder()
    recorder.watch(apply, (params, *args), {})
    return recorder.inputs
