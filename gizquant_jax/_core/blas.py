"""Keeping LAPACK on one thread while we factor hessians.

On a CPU, JAX hands Cholesky factors and triangular solves to OpenBLAS. Its threads spin
while they wait for each other, so when other programs hold the cores, a call takes ten times as
long as it would on one thread.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import threadpoolctl

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _SharedLimit:
    """A process has one thread count. The first caller lowers it, and the last restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callers = 0
        self._restore = contextlib.ExitStack()

    @functools.cached_property
    def _libraries(self) -> threadpoolctl.ThreadpoolController:
        # JAX loads its BLAS when it first lowers a call. That must not depend on the caller's mesh.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            jax.jit(jnp.linalg.cholesky).lower(jax.ShapeDtypeStruct((2, 2), jnp.float32))
        return threadpoolctl.ThreadpoolController()

    def __enter__(self) -> None:
        with self._lock:
            if not self._callers:
                self._restore.enter_context(self._libraries.limit(limits=1, user_api="blas"))
            self._callers += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._callers -= 1
            if not self._callers:
                self._restore.close()


_LIMIT = _SharedLimit()


def single_threaded(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """The function, run to its end with BLAS on one thread. XLA's own threads are not limited."""

    @functools.wraps(function)
    def limited(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with _LIMIT:
            return jax.block_until_ready(function(*args, **kwargs))

    return limited
