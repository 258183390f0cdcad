"""What one value of a traced function depends on, and whether two are computed alike."""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from gizquant_jax._core import jax_compat

_ADDRESS = re.compile(r"0x[0-9a-f]+")


class Slice(NamedTuple):
    arguments: tuple[str, ...]
    """The function's arguments that it reads, in the order of their first use."""
    fingerprint: bytes
    """Equal for slices with the same equations and constants, on whichever arguments."""


def _digest(constant: Any) -> str:
    return hashlib.sha256(np.asarray(constant).tobytes()).hexdigest()


class Slicer:
    """The jaxpr of a function of one dict of arrays."""

    def __init__(self, function: Callable[..., Any], specs: Mapping[str, Any]) -> None:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(dict(specs))
        self._jaxpr, constants = jax_compat.open_jaxpr(closed)
        self._names = dict(zip(self._jaxpr.invars, sorted(specs), strict=True))
        self._constants = dict(zip(self._jaxpr.constvars, constants, strict=True))
        self.results = jax.tree.unflatten(jax.tree.structure(shapes), self._jaxpr.outvars)
        """What the function returns, with the jaxpr's variable in place of each array."""

    def between(self, start: Any, end: Any) -> Slice:
        """All that computes the variable `end`, if the variable `start` is given."""
        needed, equations = {end} - {start}, []
        for equation in reversed(self._jaxpr.eqns):
            if not needed.isdisjoint(equation.outvars):
                equations.append(equation)
                needed |= {var for var in equation.invars if not isinstance(var, Literal)} - {start}
        numbers = {start: 0}

        def described(var: Any) -> Any:
            if isinstance(var, Literal):
                return _digest(var.val), var.aval
            if var in self._constants:
                return _digest(self._constants[var]), var.aval
            return numbers.setdefault(var, len(numbers)), var.aval

        fingerprint = hashlib.sha256()
        for equation in reversed(equations):
            operands = list(map(described, (*equation.invars, *equation.outvars)))
            line = repr((equation.primitive.name, equation.params, operands))
            fingerprint.update(_ADDRESS.sub("", line).encode())
        arguments = tuple(self._names[var] for var in numbers if var in self._names)
        return Slice(arguments, fingerprint.digest())
