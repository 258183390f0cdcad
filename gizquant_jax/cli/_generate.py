"""`gizquant generate`."""

import warnings
from typing import TYPE_CHECKING, Any

import click

from gizquant_jax._core.display import printable
from gizquant_jax.cli import _params

if TYPE_CHECKING:
    from gizquant_jax.models._generation import Generation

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
@_params.activations_option
@_params.tokenizer_option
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
