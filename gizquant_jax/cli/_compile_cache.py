"""Keeping compiled programs between runs of the command."""

import os

import jax

from gizquant_jax.cli import _params


def enable() -> None:
    """Turn on JAX's persistent cache, in our own folder unless the user has chosen one."""
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        home = _params.path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "gizquant" / "programs"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
