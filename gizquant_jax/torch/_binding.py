"""Lending a module other tensors for one call."""

import contextlib
import itertools
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch

from gizquant_jax.torch._environment import is_in_jax, to_torch
from gizquant_jax.torch._kernels import KERNELS


def _tables(module: Any) -> tuple[dict[str, Any], ...]:
    """Where a module keeps tensors and all else that a call may change."""
    return vars(module), module._parameters, module._buffers


def _kernels_of(modules: list[Any]) -> dict[tuple[ModuleType, str], Any]:
    """The functions in these modules' source files that we have in JAX."""
    files = {type(module).__module__ for module in modules}
    sources = [sys.modules[file] for file in files if file.startswith("transformers.models.")]
    pairs = itertools.product(sources, KERNELS)
    return {(source, name): vars(source)[name] for source, name in pairs if name in vars(source)}


@contextlib.contextmanager
def bound(root: Any, tensors: Mapping[str, Any]) -> Iterator[None]:
    """The module in `eval()` with these tensors. Its other tensors become constants.

    All its attributes are put back afterwards, since no tracer may stay behind.
    """
    modules = list(root.modules())
    saved = [(table, dict(table)) for module in modules for table in _tables(module)]
    kernels = _kernels_of(modules)
    try:
        for source, name in kernels:
            setattr(source, name, KERNELS[name])
        for name, tensor in tensors.items():
            path, _, attribute = name.rpartition(".")
            module = root.get_submodule(path)
            table = module._buffers if attribute in module._buffers else module._parameters
            table[attribute] = tensor
        for table, _ in saved:
            for key, value in table.items():
                if isinstance(value, torch.Tensor) and not is_in_jax(value) and not value.is_meta:
                    table[key] = to_torch(value)
        for module in modules:
            module.training = False
        yield
    finally:
        for (source, name), own in kernels.items():
            setattr(source, name, own)
        for table, contents in saved:
            table.clear()
            table.update(contents)
