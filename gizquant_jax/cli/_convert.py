"""`gizquant convert`."""

import os
from pathlib import Path
from typing import Any

import click

from gizquant_jax.cli import _params

_SAMPLE_FROM_MODEL = "\0"
"""The value of a bare `--calibrate`. No file has this name."""


@click.command()
@click.argument("source", type=_params.source)
@click.option(
    "-o",
    "--output",
    required=True,
    type=_params.path,
    metavar="PATH",
    help="A folder, or a .safetensors, .gguf or .onnx file.",
)
@click.option(
    "-f",
    "--format",
    help="q2 to q8, f8, bf16, f16, w4, k4, k6, int4 and more; or keep, or dense[:DTYPE]. "
    "[default: q4, k4 for GGUF, int4 for ONNX and compressed-tensors; "
    "a quantized source is kept]",
)
@click.option(
    "--container",
    type=click.Choice(["compressed-tensors"]),
    help="Write a folder for transformers and vLLM, in int4, fp8 or nvfp4.",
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
@click.option(
    "--embeddings/--no-embeddings",
    default=None,
    help="Pack the embeddings and the head in --format, or leave them dense. "
    "[default: those of a language model get a wider format]",
)
@click.option(
    "--plain", is_flag=True, help="Round to the nearest codes, without the quick calibration."
)
@click.option(
    "--calibrate",
    is_flag=False,
    flag_value=_SAMPLE_FROM_MODEL,
    metavar="[FILE]",
    help="Calibrate slowly and thoroughly, on a text or on the model's own samples.",
)
@click.option(
    "--windows",
    default=16,
    type=click.IntRange(1, 4096),
    show_default=True,
    help="Windows of 512 tokens for --calibrate.",
)
@click.option(
    "--gradients/--no-gradients",
    default=None,
    help="A backward pass in --calibrate: a tenth less loss, in twice the time. "
    "[default: for trellis formats, up to 500 M weights]",
)
@click.option(
    "--imatrix", type=_params.path, metavar="PATH", help="Round by llama.cpp's importance matrix."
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
    "--dry-run",
    is_flag=True,
    help="Only show each tensor's format or why it stays dense, and the size to come.",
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
    dry_run: bool,
    coordinator: str | None,
    processes: int | None,
    process_id: int | None,
    quiet: bool,
    **settings: Any,
) -> None:
    """Quantize a checkpoint, or change its format or container."""
    if quiet:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if (coordinator, processes, process_id) != (None, None, None) and not dry_run:
        _join_processes(coordinator, processes, process_id)
    from gizquant_jax._convert import api

    sample: Path | bool = calibrate is not None
    if calibrate is not None and calibrate != _SAMPLE_FROM_MODEL:
        sample = _params.path(calibrate)
    report = api.convert(source, output, calibrate=sample, dry_run=dry_run, quiet=quiet, **settings)
    if report:
        click.echo(report)


def _join_processes(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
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
