"""The `gizquant` command. JAX is imported only once a command runs, so that help comes at once."""

import errno
import warnings
from typing import Any

import click

from gizquant_jax import __version__
from gizquant_jax._core.display import printable
from gizquant_jax.cli import _convert, _eval, _generate, _inspect, _selftest
from gizquant_jax.errors import GizquantError, out_of_memory


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    click.echo(f"warning: {printable(str(message))}", err=True)


class _Commands(click.Group):
    """Turns a user's mistake into one line, in which no name from a file can steer a terminal."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except GizquantError as error:
            raise click.ClickException(printable(str(error))) from None
        except (MemoryError, RuntimeError) as error:
            if refusal := out_of_memory(error):
                raise click.ClickException(printable(str(refusal))) from None
            raise
        except click.UsageError as error:
            message = printable(error.format_message())
            raise click.UsageError(message) from None
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise
            remedy = "; free some space and run it again" if error.errno == errno.ENOSPC else ""
            cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            raise click.ClickException(printable(cause + remedy)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="gizquant")
def main() -> None:
    """Convert, inspect and run quantized models.

    A SOURCE or MODEL is a safetensors, GGUF or ONNX file, a folder, or a Hugging Face id such as
    openai-community/gpt2.
    """


main.add_command(_convert.convert)
main.add_command(_inspect.inspect)
main.add_command(_eval.evaluate)
main.add_command(_generate.generate)
main.add_command(_generate.chat)
main.add_command(_selftest.selftest)
