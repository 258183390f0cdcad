"""Running a model to see what its dense weights are multiplied with."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array

from gizquant_jax import _trees
from gizquant_jax._tracing import trace
from gizquant_jax._tracing.interpreter import Interpreter
from gizquant_jax._tracing.product import Product
from gizquant_jax._tracing.rules import RULES


def _is_weight(path: trace.Path, leaf: Any) -> bool:
    return _trees.is_packed(leaf) or (trace.in_first_argument(path) and _trees.is_matrix(leaf))


class Watcher(Interpreter):
    """Follows the matrices of a function's first argument. Packed weights run as under `fuse`."""

    computes_result = False

    def __init__(self) -> None:
        super().__init__(RULES)

    @abc.abstractmethod
    def see(self, product: Product) -> None:
        """Take note of a product with a dense weight."""

    def multiply(self, product: Product) -> Array:
        if product.weight.packed:
            return product.packed()
        self.see(product)
        return product.dense()

    def watch(
        self, apply: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        return trace.run(self, trace.Call(apply, args, kwargs), _is_weight)


def split_off_static(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """A tree's arrays, which `jit` can take, and a function that rebuilds the tree from them."""
    leaves, structure = jax.tree.flatten(tree)
    arrays, merge = _trees.partition(leaves, _trees.is_tensor)
    return arrays, lambda arrays: jax.tree.unflatten(structure, merge(arrays))
