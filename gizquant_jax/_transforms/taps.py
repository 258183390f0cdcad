"""Running a block of a model with a *tap* on each matrix.

A tap records the product's inputs, its result, and the sum that the result is added into.
"""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxprs_in_params, primitives
from jax.tree_util import PyTreeDef

from gizquant_jax import _trees
from gizquant_jax._core import jax_compat
from gizquant_jax._ops.coding import straight_through
from gizquant_jax._tracing.dot_general import DotGeneral
from gizquant_jax._tracing.interpreter import Values, is_lazy
from gizquant_jax._tracing.product import Product
from gizquant_jax._transforms.watcher import Watcher

Results = Mapping[str, Array]
"""For the names of some tapped matrices, arrays like the results of their products."""

_INLINED_CALLS = (primitives.jit_p, primitives.remat_p)
"""The interpreter inlines these calls. A tap cannot carry values out of other bodies."""
_SUM_STEPS = (lax.add_p, lax.reshape_p, lax.convert_element_type_p)
"""These keep a product's elements in their order, and change them only by adding."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Block:
    """A function and its parameters as one pytree. Blocks of the same shapes compile once."""

    arrays: list[Any]
    """The leaves of the parameters, with None for each that is no array."""
    apply: Callable[[Any, Any], Any] = jax.tree.static()  # noqa: RUF009
    other_leaves: tuple[Hashable, ...] = jax.tree.static()
    structure: PyTreeDef = jax.tree.static()  # noqa: RUF009

    @classmethod
    def of(cls, apply: Callable[[Any, Any], Any], params: Any) -> "Block":
        leaves, structure = jax.tree.flatten(params)
        arrays = [leaf if _trees.is_tensor(leaf) else None for leaf in leaves]
        other_leaves = tuple(None if _trees.is_tensor(leaf) else leaf for leaf in leaves)
        return cls(arrays, apply, other_leaves, structure)

    @property
    def params(self) -> Any:
        pairs = zip(self.arrays, self.other_leaves, strict=True)
        return self.structure.unflatten(other if array is None else array for array, other in pairs)

    def with_weights(self, weights: Mapping[str, Any]) -> "Block":
        leaves, structure = _trees.flatten(self.params)
        return Block.of(self.apply, structure.unflatten({**leaves, **weights}.values()))


class Tap(NamedTuple):
    """One product with a whole matrix."""

    product: DotGeneral
    result: Array
    total: Array
    """The result plus whatever is then added to it, such as a bias and the residual stream."""
    joins_stream: bool = False
    """Whether anything that is added may differ from token to token, as a bias does not."""

    @property
    def inputs(self) -> Array:
        """`[tokens, inputs]`."""
        return self.product.rows(0, self.product.contracted_axes)


class _Tapper(Watcher):
    def __init__(self, perturbations: Results, known: Results) -> None:
        super().__init__()
        self.known = known
        self.perturbations = perturbations
        self.taps: dict[str, Tap] = {}
        self.untappable: set[str] = set()
        self._open_sums: set[str] = set()
        """The taps whose total nothing has used yet, so that more may be added to it."""
        self._enclosing_bodies = 0
        self._product: DotGeneral | None = None

    def see(self, product: Product) -> None:
        weight = product.weight
        is_whole = not weight.indices and product.contracts(0, product.contracted_axes)
        is_first_use = weight.name not in self.taps and not self._enclosing_bodies
        if isinstance(product, DotGeneral) and is_whole and is_first_use:
            self._product = product
        else:
            self.untappable.add(weight.name)

    def evaluate(self, equation: JaxprEqn, operands: Values) -> Values:
        primitive = jax_compat.primitive_of(equation)
        if any(map(is_lazy, operands)) and primitive in _INLINED_CALLS:
            return super().evaluate(equation, operands)
        has_body = any(True for _ in jaxprs_in_params(equation.params))
        self._enclosing_bodies += has_body
        results = super().evaluate(equation, operands)
        self._enclosing_bodies -= has_body
        if not self._enclosing_bodies:
            self._follow_sums(operands, results, primitive in _SUM_STEPS)
        return results if self._product is None else [self._tapped(*results)]

    def _tapped(self, result: Array) -> Array:
        assert self._product is not None
        name = self._product.weight.name
        if name in self.known:  # XLA then drops the product, but its derivative stays.
            result = straight_through(result, self.known[name])
        if name in self.perturbations:
            result += self.perturbations[name]
        self.taps[name] = Tap(self._product, result, result)
        self._open_sums.add(name)
        self._product = None
        return result

    def _follow_sums(self, operands: Values, results: Values, is_sum_step: bool) -> None:
        for name in list(self._open_sums):
            tap = self.taps[name]
            uses = sum(operand is tap.total for operand in operands)
            if uses == 1 and is_sum_step and results[0].size == tap.total.size:
                whole = sum(np.size(operand) == tap.total.size for operand in operands)
                joins_stream = tap.joins_stream or whole > 1
                self.taps[name] = tap._replace(total=results[0], joins_stream=joins_stream)
            elif uses:
                self._open_sums.remove(name)


def run_tapped(
    block: Block, x: Any, perturbations: Results | None = None, known: Results | None = None
) -> tuple[Any, dict[str, Tap]]:
    """A block's output, and a tap on each matrix that it uses once, whole and outside any loop.

    Each of the `perturbations` is added to its product's result. The gradient by a perturbation of
    zeros is therefore the gradient by that result. A result that is `known` is not computed again.
    """
    tapper = _Tapper(perturbations or {}, known or {})
    output = tapper.watch(block.apply, (block.params, x), {})
    return output, {name: tap for name, tap in tapper.taps.items() if name not in tapper.untappable}


@jax.jit
def _output(block: Block, x: Any, known: Results) -> Any:
    return run_tapped(block, x, known=known)[0]


def advance(block: Block, batches: Sequence[Any]) -> list[Any]:
    """The block's output for each batch."""
    return [_output(block, x, {}) for x in batches]


@jax.jit(static_argnums=0)
def _results(names: tuple[str, ...], block: Block, x: Any, known: Results) -> Results:
    _, taps = run_tapped(block, x, known=known)
    return {name: taps[name].result for name in names if name in taps}


class Passage(NamedTuple):
    """One batch on its way through a block. It keeps results, so that each product runs once."""

    x: Any
    known: Results

    def run(self, block: Block, perturbations: Results | None = None) -> tuple[Any, dict[str, Tap]]:
        return run_tapped(block, self.x, perturbations, self.known)

    def past(self, block: Block, names: tuple[str, ...]) -> "Passage":
        """With the results of these matrices too. They wait in the host's memory."""
        results = jax.device_get(_results(names, block, *self))
        return Passage(self.x, {**self.known, **results})

    def without(self, names: Collection[str]) -> "Passage":
        """With those results freed. They are computed again if anything still needs them."""
        return Passage(self.x, {name: self.known[name] for name in self.known if name not in names})

    def into_next(self, block: Block) -> "Passage":
        return Passage(_output(block, *self), {})
