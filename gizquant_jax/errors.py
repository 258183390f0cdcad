"""The error and the warning that this library gives for a user's mistake or a bad file."""

from collections.abc import Iterator
from contextlib import contextmanager


class GizquantError(ValueError):
    """A request or file that cannot be served. The message gives the cause and the remedy."""


class DenseWarning(UserWarning):
    """A weight is decoded whole, stays dense, or takes a slow path. The results are still right."""


def out_of_memory(error: BaseException) -> GizquantError | None:
    """Our own error in place of NumPy's or XLA's, if that says that the memory ran out."""
    is_xla_s = isinstance(error, RuntimeError) and "out of memory" in str(error).lower()
    if not is_xla_s and not isinstance(error, MemoryError):
        return None
    first_line = str(error).partition("\n")[0].rstrip(".")
    detail = f" ({first_line})" if first_line else ""
    return GizquantError(f"the memory ran out{detail}; free some, or use a machine with more")


@contextmanager
def error_context(subject: str) -> Iterator[None]:
    """Put the name of a file or tensor in front of any error raised inside."""
    try:
        yield
    except GizquantError as error:
        raise GizquantError(f"{subject}: {error}") from error.__cause__
    except (MemoryError, RuntimeError) as error:
        if refusal := out_of_memory(error):
            raise GizquantError(f"{subject}: {refusal}") from None
        raise
