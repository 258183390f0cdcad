"""`low_precision`: an unmodified model whose linear layers multiply in 8 bits."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Collection
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax import Array

from gizquant_jax import _trees
from gizquant_jax._tracing import trace
from gizquant_jax._tracing.dot_general import DotGeneral
from gizquant_jax._tracing.explicit_axes import reshape
from gizquant_jax._tracing.interpreter import Interpreter
from gizquant_jax._tracing.lazy_weight import NeedsDense
from gizquant_jax._tracing.product import Product
from gizquant_jax._tracing.rules import RULES
from gizquant_jax._transforms.find_linears import run_finder
from gizquant_jax.errors import DenseWarning, GizquantError
from gizquant_jax.training import _products
from gizquant_jax.training._products import OperandFormat


class _Narrower(Interpreter):
    def __init__(self, format: OperandFormat, key: Array | None) -> None:
        super().__init__(RULES)
        self.format = format
        self.seeds = None if key is None else jax.random.bits(key, (_products.SEEDS,), jnp.uint32)
        self.product_numbers = itertools.count()
        self.narrowed: set[str] = set()

    def multiply(self, product: Product) -> Array:
        if not isinstance(product, DotGeneral) or product.weight.rows_selected:
            raise NeedsDense
        self.narrowed.add(product.weight.name)
        x, contracting, batch = product.x, product.contracting, product.batch
        x_rows, batch_shape, token_shape = _as_rows(x, batch.x, contracting.x)
        w_rows, _, output_shape = _as_rows(product.weight.dense(), batch.weight, contracting.weight)
        # Multiples of the golden ratio keep the seeds of different products far apart.
        offset = jnp.uint32(next(self.product_numbers) * 0x9E3779B9 % (1 << 32))
        seeds = None if self.seeds is None else self.seeds + offset
        y = _products.linear(x_rows, w_rows, self.format, seeds)
        if product.weight_first:
            return reshape(y.mT, [*batch_shape, *output_shape, *token_shape])
        return reshape(y, [*batch_shape, *token_shape, *output_shape])


def _as_rows(
    operand: Array, batch: tuple[int, ...], contracted: tuple[int, ...]
) -> tuple[Array, list[int], list[int]]:
    """An operand as `[batch, free, contracted]`, with the shapes of its batch and its free dims."""
    free = [dim for dim in range(operand.ndim) if dim not in (*batch, *contracted)]
    shapes = [[operand.shape[dim] for dim in dims] for dims in (batch, free, contracted)]
    ordered = operand.transpose(*batch, *free, *contracted)
    return reshape(ordered, [math.prod(shape) for shape in shapes]), shapes[0], shapes[1]


def _check_weights(params: Any, linears: Collection[str] | None) -> None:
    leaves, _ = _trees.flatten(params)
    for name, leaf in leaves.items():
        if _trees.is_packed(leaf):
            raise GizquantError(
                f"{name!r} is packed, and `low_precision` trains float weights; `dequantize` it, "
                "or train adapters on it with `with_adapters`"
            )
    for name in linears or ():
        if not _trees.is_matrix(leaves.get(name)):
            raise GizquantError(f"{name!r} is no dense floating-point matrix of `params`")


def low_precision(
    apply: Callable[..., Any],
    format: OperandFormat = "int8",
    *,
    key: Array | None = None,
    linears: Collection[str] | None = None,
) -> Callable[..., Any]:
    """Make a model multiply by its weights in 8 bits, in the forward and both backward products.

    The weights themselves stay floats. Products of two activations, as in attention, stay in float
    too. So do convolutions, ragged products and weights that are changed before their product,
    which a `DenseWarning` names. Call this inside the training step, with that step's key.

    Args:
        apply: The model, called as `apply(params, *args, **kwargs)`. It should take a whole batch,
            since the product for a weight's gradient sums over the tokens of one call.
        format: "int8", or "fp8" for E4M3.
        key: A PRNG key. The backward products then round stochastically, and are unbiased.
        linears: The names of the weights to do this for, or a dict from `find_linears`. By default,
            all matrices of `params`.

    Returns:
        A function like `apply`. It has reverse-mode derivatives only.

    Raises:
        GizquantError: For another format. The returned function raises it for a packed weight, an
            unknown name, a model without such a product, or one that changes a module in place and
            does not return it.

    Example:
        >>> def loss(params, x, key):
        ...     model = gq.training.low_precision(lambda p, x: x @ p["w"], "int8", key=key)
        ...     return model(params, x).sum()
        >>> params = {"w": jnp.ones((128, 16))}
        >>> jax.grad(loss)(params, jnp.ones((32, 128)), jax.random.key(0))["w"].shape
        (128, 16)
    """
    if format not in get_args(OperandFormat):
        raise GizquantError(f'the format of low_precision is "int8" or "fp8", not {format!r}')

    def is_chosen(name: str) -> bool:
        return linears is None or name in linears

    def is_weight(path: trace.Path, leaf: Any) -> bool:
        is_matrix = trace.in_first_argument(path) and _trees.is_matrix(leaf)
        return is_matrix and is_chosen(trace.name_of(path))

    @functools.wraps(apply, updated=())
    def in_8_bits(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_weights(params, linears)
        narrower = _Narrower(format, key)
        result = trace.run(narrower, trace.Call(apply, (params, *args), kwargs), is_weight)
        if not narrower.narrowed:
            raise GizquantError(
                "the model multiplies by no matrix of its first argument, so nothing would be in "
                "8 bits; pass the parameters or the module first"
            )
        finder = run_finder(apply, (params, *args), kwargs)
        in_products = filter(is_chosen, {*finder.linears, *finder.unfollowed})
        if in_float := sorted(set(in_products) - narrower.narrowed):
            warnings.warn(
                f"the products with {', '.join(map(repr, in_float))} stay in float: only `@` and "
                "`einsum` with an unchanged weight run in 8 bits; leave them out of `linears`",
                DenseWarning,
                stacklevel=2,
            )
        return result

    return in_8_bits
