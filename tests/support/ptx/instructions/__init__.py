"""The instructions, a module for each family. Importing one fills the table."""

from tests.support.ptx.instructions import (  # noqa: F401
    copies,
    floats,
    integers,
    ordering,
    tensor_cores,
    transfers,
)
from tests.support.ptx.instructions.table import decode

__all__ = ["decode"]
