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
        return self._bar(items, label, total, unit="")

    def in_weights(self, label: str, total: int) -> Any:
        """A bar to update by counts of weights, which tell the time to come better than tensors."""
        return self._bar(None, label, total, unit=" weights", unit_scale=True)

    def _bar(self, *arguments: Any, **style: Any) -> Any:
        interval = 0.1 if sys.stderr.isatty() else 10  # A log needs few lines.
        return tqdm(*arguments, disable=self.quiet, mininterval=interval, **style)

    def note(self, message: str) -> None:
        """Notes say where the result is not what was asked for, so they show even when quiet."""
        tqdm.write(f"note: {printable(message)}", sys.stderr)
