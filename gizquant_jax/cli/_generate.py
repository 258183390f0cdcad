"""`gizquant generate` and `gizquant chat`."""

import contextlib
import json
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import click

from gizquant_jax._core.display import printable
from gizquant_jax.cli import _params
from gizquant_jax.errors import GizquantError

if TYPE_CHECKING:
    from gizquant_jax.models import Generation, Model
    from gizquant_jax.models._generation_config import Choices

_MAX_CHAT_TOKENS = 512
_CHOICES = ("max_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "stop")


def _template_option(text: str) -> tuple[str, Any]:
    """A value is JSON or Python's True or False, or else a text."""
    name, value = _params.rule(text)
    with contextlib.suppress(ValueError):
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    return name, value


_SHARED_OPTIONS = [
    click.argument("model"),
    click.option("--system", help="A system prompt for the chat."),
    click.option("--temperature", type=click.FloatRange(0), help="0 takes the likeliest token."),
    click.option(
        "--top-k",
        type=click.IntRange(0),
        help="For a temperature above 0: draw from this many of the likeliest tokens.",
    ),
    click.option(
        "--top-p",
        type=click.FloatRange(0, 1, min_open=True),
        help="Likewise, from the likeliest tokens that add up to this.",
    ),
    click.option(
        "--seed",
        default=0,
        type=click.IntRange(0, 2**31 - 1),
        show_default=True,
        help="For a temperature above 0.",
    ),
    click.option(
        "--repetition-penalty",
        type=click.FloatRange(0, min_open=True),
        help="Above 1, tokens that have occurred become less likely.",
    ),
    click.option("--stop", multiple=True, metavar="TEXT", help="End before this text. Repeatable."),
    click.option(
        "--template-option",
        "template_options",
        multiple=True,
        type=_template_option,
        metavar="NAME=VALUE",
        help="A variable of the chat template, such as enable_thinking=false. Repeatable.",
    ),
    click.option(
        "--generation-config/--no-generation-config",
        default=True,
        help="Whether the model's generation_config.json decides what these options leave open.",
    ),
    click.option(
        "--cache",
        default="q8",
        type=_params.cache_format,
        show_default=True,
        help="The format of the KV cache.",
    ),
    _params.activations_option,
    _params.tokenizer_option,
    _params.adapters_option,
]


def _shared_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_SHARED_OPTIONS):
        command = option(command)
    return command


def _load(model: str, tokenizer: str | None, settings: dict[str, Any]) -> tuple["Model", "Choices"]:
    from gizquant_jax import models
    from gizquant_jax.cli import _compile_cache
    from gizquant_jax.models._generation_config import choices_of

    _compile_cache.enable()
    loaded = models.load(model, tokenizer=tokenizer, adapters=settings.pop("adapters"))
    chosen = {name: settings[name] for name in _CHOICES}
    choices = choices_of(loaded, settings["generation_config"], **chosen)
    for name in ("top_k", "top_p"):
        if settings[name] is not None and choices.temperature == 0:
            flag = "--" + name.replace("_", "-")
            warnings.warn(f"{flag} has no effect without a --temperature above 0", stacklevel=1)
    return loaded, choices


def _stream(pieces: Iterable[str]) -> None:
    for piece in pieces:
        click.echo(printable(piece, "\n\t"), nl=False)
    click.echo()


def _speeds(generation: "Generation") -> str:
    parts = {
        "prompt": (generation.prompt_tokens, generation.prompt_seconds),
        "answer": (generation.answer_tokens, generation.answer_seconds),
    }
    speeds = [
        f"{name}: {tokens} tokens, {tokens / seconds:.1f} tokens/s"
        for name, (tokens, seconds) in parts.items()
        if tokens
    ]
    return "; ".join([*speeds, f"compiling: {generation.compiling_seconds:.1f} s"])


@click.command()
@click.option("-p", "--prompt", required=True, help="The text to go on from.")
@click.option("--chat", is_flag=True, help="Answer the prompt, by the model's own chat template.")
@click.option(
    "-n",
    "--max-tokens",
    type=click.IntRange(1),
    help=f"The most tokens to add. [default: 64, or {_MAX_CHAT_TOKENS} with --chat]",
)
@_shared_options
def generate(
    model: str, prompt: str, system: str | None, tokenizer: str | None, **settings: Any
) -> None:
    """Stream the text that follows a prompt."""
    from gizquant_jax import models

    if not settings["chat"] and (system is not None or settings["template_options"]):
        raise GizquantError("--system and --template-option are for a chat; add --chat")
    loaded, choices = _load(model, tokenizer, settings)
    if settings["chat"] and choices.max_tokens is None:
        settings["max_tokens"] = min(_MAX_CHAT_TOKENS, loaded.decoder.context // 2)
    settings["template_options"] = dict(settings["template_options"])
    messages = [{"role": "system", "content": system or ""}, {"role": "user", "content": prompt}]
    generation = models.generate(loaded, prompt if system is None else messages, **settings)
    if not settings["chat"]:
        click.echo(printable(prompt, "\n\t"), nl=False)
    _stream(generation)
    click.echo(_speeds(generation), err=True)


@click.command()
@click.option(
    "-n",
    "--max-tokens",
    type=click.IntRange(1),
    help="The most tokens in an answer, up to half the context. [default: 1024]",
)
@click.option(
    "--context",
    default=4096,
    type=click.IntRange(16),
    show_default=True,
    help="The most tokens to remember, up to the model's own limit.",
)
@_shared_options
def chat(model: str, tokenizer: str | None, **settings: Any) -> None:
    """Hold a conversation. Ctrl-C ends an answer, and Ctrl-D the conversation."""
    from gizquant_jax.models._conversation import Conversation

    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with contextlib.suppress(ImportError):  # Windows edits a line by itself.
            import readline  # noqa: F401
        click.echo("Loading. Ctrl-C ends an answer, and Ctrl-D the conversation.", err=True)
    loaded, choices = _load(model, tokenizer, settings)
    conversation = Conversation(
        loaded,
        choices,
        template_options=dict(settings["template_options"]),
        **{name: settings[name] for name in ("context", "system", "seed", "activations", "cache")},
    )
    while True:
        try:
            message = input("\n> " if is_terminal else "")
        except (EOFError, KeyboardInterrupt):
            return click.echo(nl=is_terminal)
        except UnicodeDecodeError:
            raise GizquantError("the input is not UTF-8; check the terminal's encoding") from None
        try:
            if message.strip():
                _stream(conversation.answer(message))
        except KeyboardInterrupt:
            click.echo()
        except GizquantError as error:
            if not is_terminal:
                raise
            click.echo(f"Error: {printable(str(error))}", err=True)
