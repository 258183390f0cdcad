"""torchax, set up so that torch's code either runs in JAX as it would in torch, or says why not."""

import contextlib
import functools
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchax.tensor
from jax import Array
from torch.utils import _pytree
from torchax.ops import mappings
from torchax.view import View

from gizquant_jax._formats.quantized import Quantized
from gizquant_jax.errors import GizquantError, out_of_memory
from gizquant_jax.torch import _aliases
from gizquant_jax.torch._joined import Joined
from gizquant_jax.torch._operators import OPERATORS, TAKE_WEIGHTS

_IN_JAX = (torchax.tensor.Tensor, View)
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_DRAW = (torch.randn, torch.randint)
"""Drawn on torch's CPU, their numbers would be constants of the compiled program."""
_LOCK = threading.RLock()
"""A module has another call's tensors for as long as that call runs."""

# torchax's own `type_as` casts its tensor in place.
torchax.tensor.Tensor.type_as = lambda tensor, other: tensor.to(other.dtype)
# Importing torchax makes "jax" torch's accelerator. peft would then load tensors onto it.
torchax.device_module.is_available = lambda: False


def dtype_of(tensor: Any) -> np.dtype:
    """JAX's dtype for a tensor of torch's."""
    return jax.dtypes.canonicalize_dtype(mappings.t2j_dtype(tensor.dtype))


def copied(tensor: Any) -> Array:
    """An ordinary tensor of torch's as an array, which is concrete even under `jit`."""
    if tensor.is_meta:
        raise GizquantError("a tensor is on the meta device, and has no values; load its weights")
    with torch._C.DisableTorchFunction(), torch.utils._mode_utils.no_dispatch():
        flat = tensor.detach().cpu().resolve_conj().contiguous().reshape(-1)
        values = flat.view(torch.uint8).numpy().view(mappings.t2j_dtype(tensor.dtype))
        shape = tuple(tensor.shape)
    narrowed = values.astype(dtype_of(tensor))
    if values.dtype.kind in "iu" and (narrowed != values).any():
        raise GizquantError("a tensor's integers need 64 bits; turn on `jax_enable_x64`")
    with jax.ensure_compile_time_eval():
        return jax.device_put(narrowed.reshape(shape))


def to_jax(tree: Any) -> Any:
    """Each tensor as an array."""

    def array_of(tensor: Any) -> Array:
        if not isinstance(tensor, _IN_JAX):
            return copied(tensor)
        _aliases.check_current(tensor)
        return tensor.jax()

    return _pytree.tree_map_only(torch.Tensor, array_of, tree)


def to_torch(tree: Any) -> Any:
    """Each array, and each ordinary tensor, as a tensor that computes in JAX."""

    def tensor_of(leaf: Any) -> Any:
        if isinstance(leaf, Quantized):
            jnp.asarray(leaf)  # It raises the error that says to use `fuse`.
        if isinstance(leaf, torch.Tensor) and not isinstance(leaf, _IN_JAX):
            leaf = copied(leaf)
        is_array = isinstance(leaf, Array | np.ndarray)
        return torchax.tensor.Tensor(jnp.asarray(leaf), environment()) if is_array else leaf

    return _pytree.tree_map(tensor_of, tree)


def is_in_jax(value: Any) -> bool:
    return isinstance(value, _IN_JAX)


def _on_tensors(function: Callable[..., Any], takes_weight: bool) -> Callable[..., Any]:
    def operator(*args: Any, **kwargs: Any) -> Any:
        arrays = [
            to_torch(value) if takes_weight and index == 1 else to_jax(value)
            for index, value in enumerate(args)
        ]
        named = {
            name: to_torch(value) if takes_weight and name == "weight" else to_jax(value)
            for name, value in kwargs.items()
        }
        return to_torch(function(*arrays, **named))

    return operator


def _copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
    """torchax's own `copy_` does not broadcast."""
    old, new = to_jax((target, source))
    new = jnp.broadcast_to(new, jnp.broadcast_shapes(old.shape, jnp.shape(new))).astype(old.dtype)
    if isinstance(target, View):
        target.update(new)
    else:
        target.apply_jax_(lambda _: new)
    return target


class _Environment(torchax.tensor.Environment):
    """One of our own, so that other users of torchax keep theirs."""

    def __init__(self) -> None:
        super().__init__()
        for operator, function in OPERATORS.items():
            self.override_op_definition(operator, _on_tensors(function, operator in TAKE_WEIGHTS))
        self.override_op_definition(torch.ops.aten.copy_.default, _copy, is_view_op=True)

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        leaves = _pytree.tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        is_operator = isinstance(func, torch._ops.OpOverload)
        if func in _DRAW or (is_operator and torch.Tag.nondeterministic_seeded in func.tags):
            self.get_and_rotate_prng_key()
        if is_operator or func is torch.Tensor.__getitem__:
            for tensor in filter(is_in_jax, tensors):
                _aliases.check_current(tensor)
            if any(map(is_in_jax, tensors)) and not all(map(is_in_jax, tensors)):
                if is_operator and func._schema.is_mutable and not is_in_jax(args[0]):
                    raise GizquantError(
                        f"`{func}` changes a tensor that was made without a `device`; give it the "
                        "device of the module's inputs"
                    )
                args, kwargs = _pytree.tree_map_only(torch.Tensor, to_torch, (args, kwargs))
        result = super().dispatch(func, types, args, kwargs)
        if is_operator and func.is_view and is_in_jax(args[0]) and not isinstance(args[0], Joined):
            _aliases.link(args[0], filter(is_in_jax, _pytree.tree_leaves(result)))
        return result

    def t2j_iso(self, tensors: Any) -> Any:
        """Tensors that the code made on torch's CPU join in as constants."""
        return to_jax(tensors)

    def _is_same_device(self, tensor: Any, device: Any) -> bool:
        """Nothing that JAX traces can move to another of torch's devices."""
        return is_in_jax(tensor) or super()._is_same_device(tensor, device)

    def get_and_rotate_prng_key(self, generator: Any = None) -> NoReturn:
        raise GizquantError("it draws random numbers even in `eval()`; pass them in as inputs")


@functools.cache
def environment() -> Any:
    with jax.ensure_compile_time_eval():  # It holds an array, and may be made under `jit`.
        return _Environment()


def _place_of(error: BaseException) -> str:
    """The innermost line of the module's own code."""
    libraries = [Path(str(package.__file__)).parent for package in (jax, torch, torchax)]
    libraries.append(Path(__file__).parents[1])
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.name != "contextlib.py" and not any(map(path.is_relative_to, libraries)):
            return f"{path.name}, line {frame.lineno}, `{frame.line}`"
    return "torch's own code"


def _cause_of(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    if isinstance(error, GizquantError):
        return first_line
    if isinstance(error, torchax.tensor.OperatorNotFound):
        name = first_line.removeprefix("Operator with name ").removesuffix(" has no lowering")
        return f"torchax lacks the operation `{name}`; write it with others"
    if isinstance(error, _NEEDS_VALUES):
        return "a shape or a branch depends on a tensor's values, which JAX cannot trace"
    return f"{type(error).__name__}: {first_line:.300}"


@contextlib.contextmanager
def running(name: str) -> Iterator[None]:
    """Within it, torch's code computes in JAX. Any error gets the `name` and the line at fault."""
    try:
        with _LOCK, warnings.catch_warnings(), torch.no_grad(), environment():
            # torch's integers have 64 bits, and JAX warns at each that it narrows.
            warnings.filterwarnings("ignore", "Explicitly requested dtype")
            yield
    except Exception as error:
        if out_of_memory(error):
            raise
        message = f"{name} cannot run in JAX ({_place_of(error)}): {_cause_of(error)}"
        raise GizquantError(message) from error
