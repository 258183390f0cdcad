"""Refusing what cannot fit into memory and would get the process killed, and giving some back."""

import ctypes
import functools
import os
import platform
import sys
from pathlib import Path

from gizquant_jax._core import display
from gizquant_jax.errors import GizquantError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@functools.cache
def limit() -> int:
    """The bytes of memory that the machine has, or that its container may use."""
    if not hasattr(os, "sysconf"):  # Windows refuses an allocation that it cannot back.
        return sys.maxsize
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    quota = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return physical if quota == "max" else min(physical, int(quota))


def release_freed() -> None:
    """glibc keeps freed arrays of up to 32 MB for each thread, and no larger array can use them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def check_fits(nbytes: int, subject: str, remedy: str) -> None:
    if nbytes > limit():
        raise GizquantError(
            f"{subject} takes at least {display.size(nbytes)} of memory, and there is only "
            f"{display.size(limit())}; {remedy}"
        )
