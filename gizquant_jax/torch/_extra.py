"""The optional packages. This module and `_api` import without them; the others here do not."""

import importlib.util

from gizquant_jax.errors import GizquantError

INSTALL = 'install the extra with `pip install "gizquant-jax[torch]"`'


def missing(packages: tuple[str, ...] = ("torch", "torchax", "transformers")) -> list[str]:
    return [name for name in packages if importlib.util.find_spec(name) is None]


def require(purpose: str, *packages: str) -> None:
    if absent := missing(packages):
        raise GizquantError(f"{purpose} needs {' and '.join(absent)}; {INSTALL}")
