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

    def over(self, items: Iterable[Any] | None, label: str, total: int | None = None) -> Any:
        """A progress bar to iterate over or, without items, to update."""
        interval = 0.1 if sys.stderr.isatty() else 10  # A log needs few lines.
        return tqdm(items, label, total, disable=self.quiet, mininterval=interval, unit="")

    def note(self, message: str) -> None:
        """Notes say where the result is not what was asked for, so they show even when quiet."""
        tqdm.write(f"note: {printable(message)}", sys.stderr)
