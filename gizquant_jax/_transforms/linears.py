"""Finding the weights that a model multiplies by, and what they are multiplied with."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gizquant_jax import _trees
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._formats.registry import FormatLike
from gizquant_jax._ops import api as ops
from gizquant_jax._tracing import trace
from gizquant_jax._tracing.dot_general import Product
from gizquant_jax._tracing.interpreter import Interpreter
from gizquant_jax.errors import GizquantError


@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    """How a weight is multiplied. The fields are `encode`'s arguments of the same names."""

    input_axes: tuple[int, ...]
    stack_dims: int = 0
    hessian: Array | None = dataclasses.field(default=None, repr=False)
    """The mean of `x x.T` over the weight's inputs: `[*stack, inputs, inputs]`."""

    def encode(self, w: Array, format: FormatLike) -> Quantized:
        return ops.encode(w, format, self.input_axes, self.hessian, stack_dims=self.stack_dims)


class _Watcher(Interpreter):
    faithful = False

    def multiply(self, product: Product) -> Array | None:
        if product.weight.packed:
            return product.packed()
        self.see(product)
        return None

    def see(self, product: Product) -> None:
        raise NotImplementedError

    def watch(
        self, apply: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        def is_weight(path: Sequence[Any], leaf: Any) -> bool:
            in_params = (
                (path[0].idx, getattr(path[1], "idx", None)) == (1, 0) if path[1:] else False
            )
            return _trees.is_packed(leaf) or (in_params and _trees.is_matrix(leaf))

        trace.call(self, apply, args, kwargs, is_weight)


class _Finder(_Watcher):
    def __init__(self) -> None:
        self.found: dict[str, Linear] = {}
        self.uses: dict[str, list[Product]] = {}

    def see(self, product: Product) -> None:
        weight, axes = product.weight, product.summed_axes
        if not axes or set(axes) & set(weight.picks):
            return
        most = min(axes[0], weight.source.ndim - len(axes) - 1)
        stack_dims = max(
            (a + 1 for a in {*weight.picks, *product.batch_axes} if a < most), default=0
        )
        known = self.found.get(weight.name, Linear(axes))
        if known.input_axes == axes and most >= 0 and all(a < most for a in product.batch_axes):
            self.found[weight.name] = Linear(axes, max(stack_dims, known.stack_dims))
            self.uses.setdefault(weight.name, []).append(product)

    def inputs_of(self, name: str) -> Hashable:
        """Equal for weights that see the very same inputs."""
        linear, uses = self.found[name], self.uses[name]

        def places(use: Product) -> Hashable:
            picks = [use.weight.picks.get(axis) for axis in range(linear.stack_dims)]
            return tuple(
                pick.tobytes() if isinstance(pick, np.ndarray) else id(pick) for pick in picks
            )

        def pairing(use: Product) -> Hashable:
            atoms = [use.weight.atoms(pair[1]) for pair in (use.batch, use.summed)]
            ranks = [tuple(sorted(group).index(atom) for atom in group) for group in atoms]
            return tuple(use.batch[0]), tuple(use.summed[0]), *ranks

        stack = uses[0].weight.source.shape[: linear.stack_dims]
        return stack, *((id(use.x), places(use), pairing(use)) for use in uses)


def _jittable(function: Callable[..., Any], tree: Any) -> tuple[Callable[..., Any], list[Any]]:
    """`function(tree, ...)` as a function of the tree's arrays, and those arrays."""
    leaves, structure = jax.tree.flatten(tree)
    static = [None if _trees.is_tensor(leaf) else leaf for leaf in leaves]

    def of_arrays(arrays: Sequence[Any], *rest: Any) -> Any:
        merged = [
            other if array is None else array for array, other in zip(arrays, static, strict=True)
        ]
        return function(jax.tree.unflatten(structure, merged), *rest)

    return of_arrays, [leaf if _trees.is_tensor(leaf) else None for leaf in leaves]


def _find(apply: Callable[..., Any], *args: Any, **kwargs: Any) -> _Finder:
    finder = _Finder()
    jax.eval_shape(*_jittable(lambda arguments: finder.watch(apply, *arguments), (args, kwargs)))
    return finder


def find_linears(
    apply: Callable[..., Any], params: Any, /, *args: Any, **kwargs: Any
) -> dict[str, Linear]:
    """The dense leaves of `params` that `apply(params, *args, **kwargs)` multiplies by, by name.

    Nothing is computed, so shapes may stand in for arrays.

        linears = find_linears(lambda p, x: x @ p["w"], params, x)  # {"w": Linear((0,))}
    """
    return _find(apply, params, *args, **kwargs).found


class _Tap(_Watcher):
    def __init__(self) -> None:
        self.rows: dict[str, Any] = {}

    def see(self, product: Product) -> None:
        self.rows[product.weight.name] = product.rows(0, product.summed_axes or ())


def inputs_seen(apply: Callable[..., Any], params: Any, *args: Any) -> dict[str, Array]:
    """`[tokens, inputs]` for each matrix, in a function without loops that uses it once."""
    tap = _Tap()
    tap.watch(apply, (params, *args), {})
    return tap.rows


class _Gatherer(_Watcher):
    def __init__(self, linears: Mapping[str, Linear], totals: Mapping[str, Any]) -> None:
        self.linears, self.totals = linears, totals

    def see(self, product: Product) -> None:
        weight = product.weight
        linear = self.linears.get(weight.name)
        if (
            weight.name not in self.totals
            or not linear
            or set(linear.input_axes) & set(weight.picks)
        ):
            return
        if (rows := product.rows(linear.stack_dims, linear.input_axes)) is None:
            return
        rows, (sums, counts) = rows.astype(jnp.float32), self.totals[weight.name]
        moments = jnp.matmul(rows.mT, rows, precision=lax.Precision.HIGHEST)
        stack = [weight.picks.get(axis, np.arange(n)) for axis, n in enumerate(rows.shape[:-2])]
        places = jnp.ix_(*map(jnp.asarray, stack))
        sums[...] = sums[...].at[places].add(moments)
        counts[...] = counts[...].at[places].add(rows.shape[-2])


def calibrate(apply: Callable[..., Any], params: Any, batches: Iterable[Any]) -> dict[str, Linear]:
    """`find_linears`, with each weight's `hessian` over `apply(params, batch)` for all batches.

    Weights with the same input share one array. Every position counts, so leave padding out.

        qparams = quantize(params, "q4", calibrate(apply, params, batches))
    """
    if _trees.is_tensor(batches):
        raise GizquantError("`batches` is one array; pass a list of batches, such as `[x]`")
    totals = None
    for batch in batches:
        if totals is None:
            finder, firsts = _find(apply, params, batch), dict[Hashable, str]()
            owners = {
                name: firsts.setdefault(finder.inputs_of(name), name) for name in finder.found
            }
            leaves = _trees.flatten(params)[0]
            totals = {
                name: _zeros(leaves[name].shape, finder.found[name]) for name in firsts.values()
            }
            step, arrays = _jittable(_adder(apply, finder.found), params)
            step = jax.jit(step, donate_argnums=2)
        totals = step(arrays, batch, totals)
    if totals is None:
        raise GizquantError("`batches` is empty; calibration needs at least one")
    means = {name: sums / jnp.maximum(n, 1)[..., None, None] for name, (sums, n) in totals.items()}
    return {
        k: dataclasses.replace(linear, hessian=means[owners[k]])
        for k, linear in finder.found.items()
    }


def _zeros(shape: Sequence[int], linear: Linear) -> tuple[Array, Array]:
    stack, inputs = shape[: linear.stack_dims], math.prod(shape[axis] for axis in linear.input_axes)
    return jnp.zeros((*stack, inputs, inputs), jnp.float32), jnp.zeros(stack, jnp.float32)


def _adder(apply: Callable[..., Any], linears: Mapping[str, Linear]) -> Callable[..., Any]:
    def add(params: Any, batch: Any, totals: Any) -> Any:
        refs = jax.tree.map(jax.new_ref, totals)
        _Gatherer(linears, refs).watch(apply, (params, batch), {})
        return jax.tree.map(lambda ref: ref[...], refs)

    return add
