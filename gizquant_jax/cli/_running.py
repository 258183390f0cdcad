"""`generate`, `eval` and `selftest`."""

import dataclasses
import json
import time
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from gizquant_jax._core.display import printable, table
from gizquant_jax.cli import _params
from gizquant_jax.errors import GizquantError

if TYPE_CHECKING:
    from gizquant_jax.models._generation import Generation

_tokenizer = click.option(
    "--tokenizer", metavar="FILE", help="A tokenizer.json to use in place of the model's own."
)


_activations = click.option(
    "--activations",
    type=click.Choice(["int8"], case_sensitive=False),
    help="Round the inputs of packed products, which is faster on a CPU.",
)
_MAX_TOKENS, _MAX_CHAT_TOKENS = 64, 512


def _speeds(generation: "Generation") -> str:
    parts = {
        "prompt": (generation.prompt_tokens, generation.prompt_seconds),
        "answer": (generation.answer_tokens, generation.answer_seconds),
    }
    return "; ".join(
        f"{name}: {tokens} tokens, {tokens / seconds:.1f} tokens/s"
        for name, (tokens, seconds) in parts.items()
        if tokens
    )


@click.command()
@click.argument("model")
@click.option("-p", "--prompt", required=True, help="The text to go on from.")
@click.option("--chat", is_flag=True, help="Answer the prompt, by the model's own chat template.")
@click.option(
    "-n",
    "--max-tokens",
    type=click.IntRange(1),
    help=f"The most tokens to add. [default: {_MAX_TOKENS}, or {_MAX_CHAT_TOKENS} with --chat]",
)
@click.option(
    "--temperature",
    default=0.0,
    type=click.FloatRange(0),
    show_default=True,
    help="0 takes the likeliest token.",
)
@click.option(
    "--top-p",
    default=1.0,
    type=click.FloatRange(0, 1, min_open=True),
    show_default=True,
    help="For a temperature above 0: draw from the likeliest tokens that add up to this.",
)
@click.option(
    "--seed",
    default=0,
    type=click.IntRange(0, 2**31 - 1),
    show_default=True,
    help="For a temperature above 0.",
)
@_activations
@_tokenizer
def generate(
    model: str,
    prompt: str,
    chat: bool,
    max_tokens: int | None,
    tokenizer: str | None,
    **settings: Any,
) -> None:
    """Stream text from a GPT-2 or Llama-family model."""
    from gizquant_jax import models
    from gizquant_jax.cli import _compile_cache

    if prompt != prompt.encode(errors="replace").decode():
        raise GizquantError("the prompt is not UTF-8; check the terminal's encoding")
    if settings["top_p"] < 1 and settings["temperature"] == 0:
        warnings.warn("--top-p has no effect without a --temperature above 0", stacklevel=1)
    _compile_cache.enable()
    loaded = models.load(model, tokenizer=tokenizer)
    chat_tokens = min(_MAX_CHAT_TOKENS, loaded.config.context // 2)
    max_tokens = max_tokens or (chat_tokens if chat else _MAX_TOKENS)
    generation = models.generate(loaded, prompt, chat=chat, max_tokens=max_tokens, **settings)
    if not chat:
        click.echo(printable(prompt, "\n\t"), nl=False)
    for piece in generation:
        click.echo(printable(piece, "\n\t"), nl=False)
    click.echo()
    click.echo(_speeds(generation), err=True)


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
@_activations
@_tokenizer
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def evaluate(
    model: str,
    against: str | None,
    text: str,
    tokenizer: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Measure perplexity, and KL and top-1 agreement with the original."""
    sample = _params.read_text(text)
    from gizquant_jax import models
    from gizquant_jax._convert.progress import Progress

    loaded = models.load(model, tokenizer=tokenizer)
    original = None if against is None else models.load(against, tokenizer=tokenizer)
    scores = models.evaluate(
        loaded,
        sample,
        original,
        **settings,
        progress=lambda windows: Progress(as_json).over(windows, "scoring"),
    )
    found = {key: value for key, value in dataclasses.asdict(scores).items() if value is not None}
    rows = [(key.replace("_", " "), f"{value:.6g}") for key, value in found.items()]
    click.echo(json.dumps(found) if as_json else table(rows))


@click.command()
@click.option(
    "-f",
    "--format",
    "formats",
    multiple=True,
    help="Check only this format. [default: all that have kernels]",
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
