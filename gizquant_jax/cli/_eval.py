"""`gizquant eval`."""

import json
import sys
from typing import Any

import click

from gizquant_jax._core.display import table
from gizquant_jax.cli import _params


@click.command("eval")
@click.argument("model")
@click.option("--against", metavar="ORIGINAL", help="The model to measure KL and agreement from.")
@click.option("--text", required=True, metavar="FILE", help="UTF-8 text.")
@click.option(
    "--windows",
    default=8,
    type=click.IntRange(1, 4096),
    show_default=True,
    help="How many windows to take from its start.",
)
@click.option(
    "--length", default=512, type=click.IntRange(2), show_default=True, help="Tokens in a window."
)
@_params.activations_option
@click.option("--cache", type=_params.cache_format, help="Measure with a KV cache in this format.")
@_params.tokenizer_option
@_params.adapters_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def evaluate(
    model: str,
    against: str | None,
    text: str,
    tokenizer: str | None,
    adapters: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Measure perplexity, and KL and top-1 agreement with the original."""
    sample = _params.read_text(text)
    from gizquant_jax import models
    from gizquant_jax._convert.progress import Progress
    from gizquant_jax.models._model import on_disk

    loaded = models.load(model, tokenizer=tokenizer, adapters=adapters)
    original = None if against is None else on_disk(against, tokenizer=tokenizer)
    scores = models.evaluate(
        loaded,
        sample,
        original,
        **settings,
        progress=lambda windows: Progress(as_json).over(windows, "scoring"),
    )
    measured = {key: value for key, value in vars(scores).items() if value is not None}
    if as_json:
        click.echo(_as_json(measured))
    else:
        rows = [(key.replace("_", " "), f"{value:.6g}") for key, value in measured.items()]
        click.echo(table(rows))


def _as_json(scores: dict[str, float]) -> str:
    """JSON has no infinity, so a score that is too large for a float becomes the largest one."""
    finite = {key: min(value, sys.float_info.max) for key, value in scores.items()}
    return json.dumps(finite, allow_nan=False)
