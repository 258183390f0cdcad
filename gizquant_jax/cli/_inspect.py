"""`gizquant inspect`."""

import json
from collections.abc import Mapping
from typing import Any

import click

from gizquant_jax._core import display


def records_of(container: Any, entries: Mapping[str, Any]) -> list[dict[str, Any]]:
    from gizquant_jax._io.writing import stored_bytes
    from gizquant_jax._transforms.summary import record

    return [
        record(name, entry.spec, stored_bytes(container, name, entry))
        | ({"format": entry.origin[0].lower()} if entry.origin else {})
        for name, entry in entries.items()
    ]


@click.command()
@click.argument("source")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def inspect(source: str, as_json: bool) -> None:
    """List a checkpoint's tensors with their formats, bits and sizes."""
    from gizquant_jax._io import reading

    checkpoint = reading.read(source)
    records = records_of(checkpoint.container, checkpoint.entries)
    if as_json:
        totals = {key: sum(record[key] for record in records) for key in ("weights", "bytes")}
        found = {"container": checkpoint.container, **totals, "tensors": records}
        return click.echo(json.dumps({**found, "ties": checkpoint.ties}, indent=2))
    click.echo(display.tensor_table(records))
    for name, other in checkpoint.ties.items():
        click.echo(display.printable(f"{name} is tied to {other}"))
