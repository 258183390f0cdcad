"""How a tensor of any shape is seen as a matrix of outputs by inputs."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from jax import Array

from gizquant_jax.errors import GizquantError


@dataclasses.dataclass(frozen=True)
class View:
    """The shape of one weight, without its stack axes, and the axes that a product sums over."""

    shape: tuple[int, ...]
    input_axes: tuple[int, ...]

    @classmethod
    def of(
        cls, shape: Sequence[int], input_axes: int | Sequence[int], stack_dims: int | None = None
    ) -> "View":
        """The view of a tensor whose first `stack_dims` axes count separate weights.

        By default those are all the axes before the inputs, less one for the outputs if no axis
        follows the inputs.
        """
        rank = len(shape)
        given = (input_axes,) if isinstance(input_axes, int | np.integer) else tuple(input_axes)
        if rank == 0 and given == (-1,):
            given = ()
        axes = tuple(int(axis) % rank for axis in given if -rank <= axis < rank)
        if len(set(axes)) != len(given):
            raise GizquantError(
                f"input_axes={input_axes} must be distinct axes of the shape {tuple(shape)}"
            )
        first_input = min(axes, default=rank)
        if stack_dims is None:
            inputs_last = first_input + len(axes) == rank
            stack_dims = max(first_input - 1, 0) if inputs_last else first_input
        if not 0 <= stack_dims <= first_input:
            raise GizquantError(
                f"stack_dims={stack_dims} must be from 0 to {first_input}: "
                "stack axes come before every input axis"
            )
        return cls(tuple(shape[stack_dims:]), tuple(axis - stack_dims for axis in axes))

    @property
    def output_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.input_axes)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.input_axes)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.output_axes)

    @property
    def inputs(self) -> int:
        return math.prod(self.input_shape)

    @property
    def outputs(self) -> int:
        return math.prod(self.output_shape)

    @property
    def inputs_first(self) -> bool:
        """Whether the tensor flattens to `[inputs, outputs]` without moving any value."""
        return self.input_axes == tuple(range(len(self.input_axes)))

    def erase_sizes(self, rows: int, columns: int) -> "View":
        """The view without the sizes that a matrix of this padded size tells anyway.

        The first output axis and the first input axis become -1, unless padding hides their size.
        So `[64, 100]` in `[64, 128]` becomes `[-1, 100]`, and so does each shard of its rows.
        """
        shape = list(self.shape)
        if self.output_axes and 0 < self.outputs == rows:
            shape[self.output_axes[0]] = -1
        if self.input_axes and 0 < self.inputs == columns:
            shape[self.input_axes[0]] = -1
        return View(tuple(shape), self.input_axes)

    def restore_sizes(self, rows: int, columns: int) -> "View":
        """The inverse of `erase_sizes`."""
        shape = list(self.shape)
        # With a -1 among its axes, a count is minus the product of the other axes.
        if self.outputs < 0:
            shape[self.output_axes[0]] = rows // -self.outputs
        if self.inputs < 0:
            shape[self.input_axes[0]] = columns // -self.inputs
        return View(tuple(shape), self.input_axes)

    def to_matrix(self, tensor: Array) -> Array:
        """The tensor as `[outputs, inputs]`."""
        ordered = tensor.transpose(self.output_axes + self.input_axes)
        return ordered.reshape(self.outputs, self.inputs)

    def from_matrix(self, matrix: Array) -> Array:
        """The inverse of `to_matrix`."""
        ordered = matrix.reshape(self.output_shape + self.input_shape)
        return ordered.transpose(np.argsort(self.output_axes + self.input_axes).tolist())
