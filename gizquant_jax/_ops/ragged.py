"""The product with a stack of experts, of which each takes its own group of tokens."""

import dataclasses
import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from gizquant_jax._backends.dispatch import Chip, Implementation
from gizquant_jax._core import jax_compat
from gizquant_jax._core.token_groups import TokenGroups
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._ops import products, sharding
from gizquant_jax._ops.definitions import EXPERT, Kernels, MatmulOp, labels_of
from gizquant_jax._ops.operands import product_type
from gizquant_jax.errors import GizquantError


@dataclasses.dataclass(frozen=True, kw_only=True)
class RaggedMatmulOp(MatmulOp):
    """The weight has an axis of experts, which `x` has not.

    A shard of the experts gives zeros for the tokens of the others, so the shards' results add up.
    """

    takes_tokens = False
    loops_over_batches = True

    def labels(self, x: Array, q: Quantized, groups: Any) -> tuple[Any, Any]:
        summed, other = ("out", "in") if self.transposed else ("in", "out")
        of_weight = jax.tree.map(lambda labels: f"{EXPERT} {labels}", labels_of(q))
        of_groups = jax.tree.map(lambda _: f"{EXPERT} -", groups)
        return (f"- {summed}", of_weight, of_groups), f"- {other}"

    def sizes(self, *operands: Any) -> dict[str, int]:
        return super().sizes(*operands) | {EXPERT: operands[1].stack[0]}

    def by_xla(self, chip: Chip, x: Array, q: Quantized, groups: Any = None) -> Array:
        product = functools.partial(super().by_xla, chip)
        return groups.multiply(product, x, q, self.result(x, q).shape[1])

    def by_pallas(self, kernels: Kernels, x: Array, q: Quantized, groups: Any = None) -> Array:
        if not kernels.takes_layout_of(q):
            q = lax.map(kernels.reordered, q)
        # Scales that follow the kernel could turn a zero into NaN.
        return groups.only_routed(super().by_pallas(kernels, x, q, groups))

    def by_native(self, x: Array, q: Quantized, groups: Any = None) -> Array:
        return jax.vmap(TokenGroups.only_routed)(groups, super().by_native(x, q, groups))


def _ragged_op(operation: MatmulOp) -> RaggedMatmulOp:
    return RaggedMatmulOp(**vars(operation))


def _checked_sizes(given: ArrayLike, experts: int, tokens: int) -> Array:
    # Known sizes are checked in NumPy, since JAX would wrap 64-bit integers to 32 bits.
    is_traced = any(map(jax_compat.is_traced, jax.tree.leaves(given)))
    sizes = jnp.asarray(given) if is_traced else np.asarray(given)
    if sizes.shape != (experts,) or not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise GizquantError(
            f"group_sizes is {sizes.dtype}{list(sizes.shape)}; give one integer for each of the "
            f"{experts} experts"
        )
    if not is_traced and isinstance(tokens, int):
        counts = sizes.tolist()
        if min(counts, default=0) < 0 or sum(counts) > tokens:
            raise GizquantError(
                f"group_sizes must be counts that add up to at most the {tokens} tokens of x, but "
                f"they add up to {sum(counts)} and the smallest is {min(counts)}"
            )
    return jnp.asarray(given)


def ragged_linear(
    x: ArrayLike,
    q: Quantized,
    group_sizes: ArrayLike,
    implementation: Implementation = None,
    *,
    activations: Literal["int8"] | None = None,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
) -> Array:
    """`linear` for a mixture of experts, as `lax.ragged_dot` is for dense ones.

    The first `group_sizes[0]` tokens meet expert 0, the next `group_sizes[1]` expert 1, and so on.
    An expert whose group is empty is not read.

    Args:
        x: `[tokens, *inputs]`, sorted by expert.
        q: A packed weight with one stack axis, such as `[experts, outputs, inputs]`.
        group_sizes: Integers `[experts]`. Tokens beyond their sum give zeros.
        implementation: As for `linear`.
        activations: As for `linear`.
        dtype: As for `linear`.
        precision: As for `linear`.

    Returns:
        `[tokens, *outputs]`.

    Raises:
        GizquantError: If the shapes do not fit, or the implementation cannot run. For sizes that
            are negative or exceed the tokens, which under `jit` are cut to fit instead.

    Example:
        >>> experts = gq.encode(jnp.ones((4, 64, 256)))
        >>> gq.ragged_linear(jnp.ones((8, 256)), experts, jnp.array([3, 0, 5, 0])).shape
        (8, 64)
    """
    operation = _ragged_op(products.matmul_op(q, implementation, activations, precision))
    x = jnp.asarray(x)
    if len(q.stack) != 1:
        raise GizquantError(
            f"a weight of shape {q.shape} has {len(q.stack)} stack axes, where only the experts' "
            "belongs; encode it with `stack_dims=1`, or use `vmap` or `scan` for the others"
        )
    if x.ndim == 0 or x.shape[1:] != q.view.input_shape:
        raise GizquantError(
            f"x of shape {x.shape} must be tokens by {q.view.input_shape}, the input axes "
            f"{q.input_axes} of a weight of shape {q.shape}. If those are the wrong axes, encode "
            "it with other `input_axes`"
        )
    sizes = _checked_sizes(group_sizes, q.stack[0], x.shape[0])
    return _ragged_linear(x, q, sizes, operation, product_type(x, q, dtype))


@jax.jit(static_argnums=(3, 4))
def _ragged_linear(
    x: Array, q: Quantized, sizes: Array, operation: RaggedMatmulOp, dtype: np.dtype
) -> Array:
    tokens = x.shape[0]
    y = _multiply(x.reshape(tokens, math.prod(x.shape[1:])), q, sizes, operation)
    return y.reshape(tokens, *q.view.output_shape).astype(dtype)


def _multiply(x: Array, q: Quantized, sizes: Array, operation: RaggedMatmulOp) -> Array:
    groups = TokenGroups.of(sharding.replicated(sizes), x.shape[-2])
    return products.padded_product(x, q, operation, groups)


def multiply_ragged(
    x: Array,
    q: Quantized,
    group_sizes: Array,
    *,
    transposed: bool,
    precision: lax.PrecisionLike,
    implementation: Implementation,
    activations: Literal["int8"] | None,
) -> Array:
    """As `multiply`, where `q` and `group_sizes` have an axis of experts after the stack of `x`."""
    forward = products.matmul_op(q, implementation, None if transposed else activations, precision)
    operation = dataclasses.replace(_ragged_op(forward), transposed=transposed)
    return _multiply(x, q, group_sizes, operation)
