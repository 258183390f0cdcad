"""What a conversion tells its user along the way."""

import dataclasses
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from gizquant_jax._core.display import printable


@dataclasses.dataclass(frozen=True)
class Progress:
    quiet: bool = False

    def over(self, items: Iterable[Any] | None, what: str, total: int | None = None) -> Any:
        pause = 0.1 if sys.stderr.isatty() else 10  # A log needs few lines.
        return tqdm(items, what, total, disable=self.quiet, mininterval=pause, unit="")

    def note(self, message: str) -> None:
        """Notes say where the result is not what was asked for, so they show even when quiet."""
        tqdm.write(f"note: {printable(message)}", sys.stderr)
