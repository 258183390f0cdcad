"""A `dot_general` with a lazy weight, as a product of stacked matrices."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from gizquant_jax._backends.dispatch import Implementation
from gizquant_jax._ops import api as ops
from gizquant_jax._tracing.lazy_weight import Atom, Lazy, sizes


@dataclasses.dataclass(frozen=True)
class Product:
    x: Array
    weight: Lazy
    summed: tuple[Sequence[int], Sequence[int]]
    """The contracted axes of `x` and of the weight."""
    batch: tuple[Sequence[int], Sequence[int]]
    weight_first: bool
    precision: Any

    @property
    def summed_axes(self) -> tuple[int, ...] | None:
        """The contracted axes of the weight's source, unless one is contracted only in part."""
        summed = self.weight.atoms(self.summed[1])
        axes = {atom.axis for atom in summed}
        whole = all(atom in summed for atom in self.weight.atoms() if atom.axis in axes)
        return tuple(sorted(axes)) if whole else None

    @property
    def batch_axes(self) -> set[int]:
        return {atom.axis for atom in self.weight.atoms(self.batch[1])}

    @property
    def _token_dims(self) -> list[int]:
        return [dim for dim in range(self.x.ndim) if dim not in (*self.summed[0], *self.batch[0])]

    def _of_axes(self, axes: Sequence[int]) -> list[Atom]:
        return [atom for axis in axes for atom in sorted(self.weight.atoms()) if atom.axis == axis]

    def rows(self, stack_dims: int, input_axes: Sequence[int]) -> Array | None:
        """`x` as `[*stack, tokens, inputs]`, if the product sums over just these inputs."""
        weight, tokens = self.weight, self._token_dims
        stack, inputs = self._of_axes(range(stack_dims)), self._of_axes(input_axes)
        batch, summed = weight.atoms(self.batch[1]), weight.atoms(self.summed[1])
        if not set(batch) <= set(stack) or set(summed) - set(stack) != set(inputs):
            return None
        missing = [atom for atom in stack if atom not in batch + summed]
        count = math.prod(self.x.shape[dim] for dim in tokens)
        labels = [*batch, None, *summed, *missing]
        x = self.x.transpose([*self.batch[0], *tokens, *self.summed[0]])
        x = x.reshape(*sizes(batch), count, *sizes(summed), *[1] * len(missing))
        x = x.transpose([labels.index(label) for label in [*stack, None, *inputs]])
        x = jnp.broadcast_to(x, (*sizes(stack), count, *sizes(inputs)))
        return x.reshape(*weight.source.shape[:stack_dims], count, math.prod(sizes(inputs)))

    def packed(
        self, implementation: Implementation = None, activations: Literal["int8"] | None = None
    ) -> Array | None:
        """The result, from the packed weight. It may be summed over its inputs or its outputs."""
        q, weight = self.weight.source, self.weight
        outputs = [len(q.stack) + axis for axis in q.view.output_axes]
        for contracted, other in ((q.input_axes, outputs), (outputs, q.input_axes)):
            if (rows := self.rows(len(q.stack), contracted)) is not None:
                y = ops.multiply(
                    rows,
                    q,
                    transposed=contracted is outputs,
                    precision=self.precision,
                    implementation=implementation,
                    activations=activations,
                )
                return self._arranged(
                    y, self._of_axes(range(len(q.stack))), self._of_axes(other), weight
                )
        return None

    def _arranged(self, y: Array, stack: list[Atom], kept: list[Atom], weight: Lazy) -> Array:
        y = y.reshape(*sizes(stack), y.shape[-2], *sizes(kept))
        summed = weight.atoms(self.summed[1])
        if over := [place for place, atom in enumerate(stack) if atom in summed]:
            y = y.sum(axis=over)
        labels = [label for label in [*stack, None, *kept] if label not in summed]
        free = [d for d in range(len(weight.dims)) if d not in (*self.summed[1], *self.batch[1])]
        parts: list[tuple[list[Any], list[int]]] = [
            ([None], [self.x.shape[dim] for dim in self._token_dims]),
            (weight.atoms(free), [weight.shape[dim] for dim in free]),
        ]
        first, second = parts[::-1] if self.weight_first else parts
        order = [*weight.atoms(self.batch[1]), *first[0], *second[0]]
        shape = [*(weight.shape[dim] for dim in self.batch[1]), *first[1], *second[1]]
        return y.transpose([labels.index(label) for label in order]).reshape(shape)
