"""`gizquant selftest`."""

import time
from collections.abc import Sequence

import click

from gizquant_jax.errors import GizquantError


@click.command()
@click.option(
    "-f",
    "--format",
    "formats",
    multiple=True,
    help="Check only this format. [default: q2 to q8, the floats, k4, k6, int4, uint4, w4]",
)
def selftest(formats: Sequence[str]) -> None:
    """Compare the kernels with XLA on this device. A CPU interprets them, slowly."""
    from gizquant_jax._ops import selftest as checks

    failures, start = 0, time.monotonic()
    for outcome in checks.run(formats or checks.FORMATS):
        failures += not outcome.passed
        click.echo(outcome)
    if failures:
        raise GizquantError(
            f'{failures} checks failed; pass implementation="xla", and report this output'
        )
    click.echo(f"all passed in {time.monotonic() - start:.0f} s")
