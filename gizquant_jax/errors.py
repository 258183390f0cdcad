"""The error and the warning that this library gives for a user's mistake or a bad file."""

from collections.abc import Iterator
from contextlib import contextmanager


class GizquantError(ValueError):
    """A request or file that cannot be served. The message gives the cause and the remedy."""


class DenseWarning(UserWarning):
    """A weight is decoded whole, stays dense, or takes a slow path. The results are still right."""


@contextmanager
def error_context(subject: str) -> Iterator[None]:
    """Put the name of a file or tensor in front of any error raised inside."""
    try:
        yield
    except GizquantError as error:
        raise GizquantError(f"{subject}: {error}") from error.__cause__
