"""What a conversion was asked to do."""

import dataclasses
from pathlib import Path

from gizquant_jax._formats.registry import FormatLike
from gizquant_jax._io.writing import SHARD_SIZE


@dataclasses.dataclass(frozen=True)
class Options:
    format: FormatLike | None = None
    """A format, "keep" or "dense[:dtype]". By default 4 bits, unless it is quantized."""
    container: str | None = None
    """Either "compressed-tensors", or None for what the output's name says."""
    rules: tuple[tuple[str, FormatLike], ...] = ()
    """Patterns of names, with what they become. The first that matches counts."""
    input_axes: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """Patterns of names, with the axes that those weights are summed over."""
    embeddings: bool | None = None
    """Whether to pack them in `format`. By default, a language model's get a wider one."""
    plain: bool = False
    calibrate: bool = False
    text: str | None = None
    """What to calibrate on. Without it, text is sampled from the model."""
    windows: int = 16
    gradients: bool | None = None
    """Whether calibration takes a backward pass. By default, only where that pays."""
    imatrix: Path | None = None
    bits: float | None = None
    """A budget: the most bits a packed weight, on average."""
    size: int | None = None
    """A budget: the most bytes in all of the output's files."""
    shard_size: int = SHARD_SIZE
    overwrite: bool = False

    @property
    def budgeted(self) -> bool:
        return self.bits is not None or self.size is not None

    @property
    def calibrates_quickly(self) -> bool:
        return not (self.plain or self.calibrate or self.imatrix)

    @property
    def asks_to_round(self) -> bool:
        """Whether something says what is to become even of weights that are quantized already."""
        return bool(self.format or self.calibrate or self.imatrix or self.budgeted)
