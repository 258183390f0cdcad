"""`convert`, as a function."""

import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from gizquant_jax._convert import pipeline, text
from gizquant_jax._convert.options import Options
from gizquant_jax._convert.progress import Progress
from gizquant_jax._formats.registry import FormatLike
from gizquant_jax._io import reading, writing
from gizquant_jax._io.reading import Source
from gizquant_jax.errors import GizquantError

Axes = int | Sequence[int]


def convert(
    source: Source,
    output: Source,
    format: FormatLike | None = None,
    calibrate: Source | bool | None = None,
    *,
    container: Literal["compressed-tensors"] | None = None,
    rules: Mapping[str, FormatLike] | Iterable[tuple[str, FormatLike]] = (),
    input_axes: Mapping[str, Axes] | Iterable[tuple[str, Axes]] = (),
    embeddings: bool | None = None,
    plain: bool = False,
    windows: int = 16,
    gradients: bool | None = None,
    imatrix: Source | None = None,
    bits: float | None = None,
    size: int | None = None,
    shard_size: int = writing.SHARD_SIZE,
    overwrite: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
) -> str:
    """Quantize a checkpoint, or change its format or container, as `gizquant convert` does.

    A model that `models.load` can run is first calibrated quickly, on a built-in text. Tensors are
    read, converted and written one at a time. The output appears whole or not at all. Progress and
    notes go to standard error.

    Args:
        source: As for `load`.
        output: A folder, or a .safetensors, .gguf or .onnx file.
        format: A format, "keep" or "dense[:dtype]". By default "q4"; "k4" for GGUF; "int4" for ONNX
            and compressed-tensors; and "keep" for a source that is quantized already.
        calibrate: For the slow and thorough calibration: the path of a text, or True for the
            model's own samples.
        container: "compressed-tensors" writes a folder for transformers and vLLM.
        rules: Formats by shell patterns of whole names. The first match counts.
        input_axes: The axes that weights are summed over, by such patterns.
        embeddings: True packs the embeddings and the head in `format`, and False leaves them dense.
            By default, those of a language model are packed in a wider format.
        plain: Whether to round each weight to its nearest code, with no calibration.
        windows: How many windows of 512 tokens `calibrate` takes.
        gradients: Whether `calibrate` takes a backward pass, which takes a tenth off the loss and
            doubles the time. By default it does for trellis formats, up to 500 M weights.
        imatrix: The path of llama.cpp's importance matrix, in place of `calibrate`.
        bits: A budget: the most bits a packed weight, on average.
        size: A budget: the most bytes in all of the output's files.
        shard_size: The most bytes of data in each file of a folder.
        overwrite: Whether to replace an existing output, once the new one is whole.
        dry_run: Whether only to say what would become of each tensor.
        quiet: Whether to hide the progress. Notes still show.

    Returns:
        The report that the command prints. Of several JAX processes, only the first gets one.

    Raises:
        GizquantError: If the source cannot be read, the output exists, the options contradict each
            other, or the container cannot hold the format.

    Example:
        >>> gq.save("model", {"up.weight": jnp.ones((64, 256))})
        >>> report = gq.convert("model", "model-q3", "q3", quiet=True)
        >>> gq.load("model-q3")["up.weight"].format
        'q3'
    """
    output = reading.expanded(output)
    writing.check_container(output, container)
    if bits is not None and size is not None:
        raise GizquantError("give one budget: a number of --bits, or a --size")
    if calibrate and imatrix is not None:
        raise GizquantError("give --calibrate or --imatrix, not both")
    if plain and (calibrate or imatrix is not None):
        raise GizquantError("--plain turns calibration off; give it or --calibrate or --imatrix")
    if gradients and not calibrate:
        raise GizquantError("--gradients is a step of --calibrate; give that too")
    _check_number("windows", windows, numbers.Integral, 1, 4096)
    _check_number("shard_size", shard_size, numbers.Integral, 0)
    if bits is not None:
        _check_number("bits", bits, numbers.Real, 0, 64)
    if size is not None:
        _check_number("size", size, numbers.Integral, 0)
    sample = None
    if calibrate is not None and not isinstance(calibrate, bool):
        sample = text.read(_existing(calibrate))
    options = Options(
        format=format,
        container=container,
        rules=_pairs(rules),
        input_axes=tuple(
            (pattern, (axes,) if isinstance(axes, int) else tuple(axes))
            for pattern, axes in _pairs(input_axes)
        ),
        embeddings=embeddings,
        plain=plain,
        calibrate=bool(calibrate),
        text=sample,
        windows=windows,
        gradients=gradients,
        imatrix=None if imatrix is None else _existing(imatrix),
        bits=bits,
        size=size,
        shard_size=shard_size,
        overwrite=overwrite,
    )
    run = pipeline.dry_run if dry_run else pipeline.convert
    return run(source, output, options, Progress(quiet)) or ""


def _pairs(given: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> tuple[tuple[str, Any], ...]:
    return tuple(given.items() if isinstance(given, Mapping) else given)


def _check_number(
    name: str, value: Any, kind: type, least: int, most: float = float("inf")
) -> None:
    if not isinstance(value, kind) or not least <= value <= most:  # type: ignore[operator]
        whole = "whole " if kind is numbers.Integral else ""
        raise GizquantError(f"{name} takes a {whole}number from {least} to {most}, not {value!r}")


def _existing(name: Source) -> Path:
    path = reading.expanded(name)
    if not os.path.exists(path):  # noqa: PTH110 (`Path.exists` raises for a name that is too long.)
        raise GizquantError(f"{str(name)[:200]}: No such file or directory")
    return path
