"""`gizquant convert`."""

import math
import os
from collections import Counter
from pathlib import Path
from typing import Any

import click

from gizquant_jax._core import display
from gizquant_jax.cli import _params
from gizquant_jax.cli._inspect import records_of

_OWN_SAMPLES = "\0"


@click.command()
@click.argument("source")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    help="A folder, or a .safetensors, .gguf or .onnx file.",
)
@click.option(
    "-f",
    "--format",
    help="q2 to q8, f8, bf16, f16, w4, k4, k6, int4 and more; or keep, or dense[:DTYPE]. "
    "[default: q4, k4 for GGUF, int4 for ONNX]",
)
@click.option(
    "--rule",
    "rules",
    multiple=True,
    type=_params.rule,
    metavar="PATTERN=FORMAT",
    help="Another format for some tensors, as in '*.mlp.*=q3'. The first match counts.",
)
@click.option(
    "--input-axis",
    "input_axes",
    multiple=True,
    type=_params.axes,
    metavar="PATTERN=AXES",
    help="The axes that some weights are summed over, as in '*.w=0'.",
)
@click.option("--embeddings", is_flag=True, help="Pack the embeddings and the head too.")
@click.option(
    "--calibrate",
    is_flag=False,
    flag_value=_OWN_SAMPLES,
    metavar="[FILE]",
    help="Round for the least change on a text, or on the model's own samples.",
)
@click.option(
    "--windows",
    default=16,
    type=click.IntRange(1, 4096),
    show_default=True,
    help="Windows of 512 tokens to calibrate on.",
)
@click.option(
    "--imatrix", type=click.Path(path_type=Path), help="Round by llama.cpp's importance matrix."
)
@click.option(
    "--bits",
    type=click.FloatRange(0, 64),
    help="Choose widths for at most this many bits a packed weight.",
)
@click.option(
    "--size",
    type=_params.size,
    metavar="SIZE",
    help="Choose widths for an output of at most this size, such as 60MB.",
)
@click.option(
    "--shard-size",
    default="2GB",
    type=_params.size,
    metavar="SIZE",
    show_default=True,
    help="The size of a folder's shards.",
)
@click.option(
    "--overwrite", is_flag=True, help="Replace an existing output, once the new one is whole."
)
@click.option(
    "--coordinator",
    metavar="HOST:PORT",
    help="Share the work among processes that see the same disk. This is the first one's address.",
)
@click.option("--processes", type=click.IntRange(1), help="How many processes there are.")
@click.option("--process-id", type=click.IntRange(0), help="Which of them this is, from 0.")
@click.option("-q", "--quiet", is_flag=True, help="Show no progress.")
def convert(
    source: str,
    output: Path,
    calibrate: str | None,
    coordinator: str | None,
    processes: int | None,
    process_id: int | None,
    quiet: bool,
    **settings: Any,
) -> None:
    """Quantize a checkpoint, or change its format or container."""
    if settings["bits"] is not None and (
        settings["size"] is not None or math.isnan(settings["bits"])
    ):
        raise click.UsageError("give one budget: a number of --bits, or a --size")
    if calibrate is not None and settings["imatrix"] is not None:
        raise click.UsageError("give --calibrate or --imatrix, not both")
    sample = None if calibrate in (None, _OWN_SAMPLES) else _params.read_text(str(calibrate))
    if quiet:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if (coordinator, processes, process_id) != (None, None, None):
        _join(coordinator, processes, process_id)
    from gizquant_jax._convert import pipeline
    from gizquant_jax._convert.options import Options
    from gizquant_jax._convert.progress import Progress

    options = Options(calibrate=calibrate is not None, text=sample, **settings)
    if report := pipeline.convert(source, output.expanduser(), options, Progress(quiet)):
        click.echo(_summary(output, report))


def _join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    if coordinator is None or processes is None or process_id is None or process_id >= processes:
        raise click.UsageError("give --coordinator, --processes and a lower --process-id together")
    if not coordinator.rpartition(":")[2].isdecimal():
        raise click.UsageError("--coordinator takes a host and a port, as in 127.0.0.1:9876")
    import jax

    # Tensors travel by disk, so the CPU backend need not open its own connections.
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        coordinator_bind_address=coordinator,
        cluster_detection_method="deactivate",
    )


def _summary(output: Path, report: Any) -> str:
    sizes = f"{display.size(report.output_bytes)}, from {display.size(report.source_bytes)}"
    records = records_of(report.container, report.changed)
    if not records:
        return display.printable(f"{output}: {sizes}; every tensor is as it was")
    kinds = Counter(record["format"] for record in records)
    counts = ", ".join(f"{count} in {kind}" for kind, count in sorted(kinds.items()))
    weights, total = (sum(record[key] for record in records) for key in ("weights", "bytes"))
    return (
        f"{display.printable(str(output))}: {sizes}\n"
        f"{counts}: {weights:,} weights, {8 * total / max(weights, 1):.3f} bits a weight, "
        f"relative squared error {report.error:.3g}"
    )
