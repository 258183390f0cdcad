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
    help="Check only this format. [default: every format that has kernels]",
)
def selftest(formats: Sequence[str]) -> None:
    """Compare the kernels with XLA on this device. A CPU interprets them, slowly.

    It then clears the device's verdicts, so that each kernel gets a new trial at its next use.
    """
    from gizquant_jax._backends import chips, verdicts
    from gizquant_jax._formats.registry import FORMATS
    from gizquant_jax._ops import selftest as checks

    for format in formats:
        if not checks.cases([format]):
            raise GizquantError(
                f"{format} has no kernels to check, since XLA runs it; name another"
            )
    cases = checks.cases(formats or FORMATS)
    start = time.monotonic()
    failures = 0
    for number, case in enumerate(cases, 1):
        outcome = checks.outcome_of(case)
        click.echo(f"{number:3}/{len(cases)} {outcome}")
        if not outcome.passed:
            failures += 1
    # Not earlier: if a kernel aborts this command, its verdict must still protect other programs.
    verdicts.forget(chips.default_device())
    if failures:
        raise GizquantError(
            f"{failures} checks failed; set GIZQUANT_IMPLEMENTATION=xla, and report this output"
        )
    click.echo(f"all passed in {time.monotonic() - start:.0f} s")
