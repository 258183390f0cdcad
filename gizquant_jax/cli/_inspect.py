"""`gizquant inspect`."""

import json

import click

from gizquant_jax._core import display
from gizquant_jax.cli import _params


@click.command()
@click.argument("source", type=_params.source)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def inspect(source: str, as_json: bool) -> None:
    """List a checkpoint's tensors with their formats, bits and sizes."""
    from gizquant_jax._convert.report import records_of
    from gizquant_jax._io import reading

    checkpoint = reading.read(source, headers_only=True)
    records = records_of(checkpoint.container, checkpoint.entries)
    if as_json:
        weights, nbytes = display.totals(records)
        description = {
            "container": checkpoint.container,
            "weights": weights,
            "bytes": nbytes,
            "tensors": records,
            "ties": checkpoint.ties,
        }
        click.echo(json.dumps(description, indent=2))
        return
    click.echo(display.tensor_table(records))
    for alias, name in checkpoint.ties.items():
        click.echo(display.printable(f"{alias} is tied to {name}"))
