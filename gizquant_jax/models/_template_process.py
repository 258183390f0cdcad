"""A script that renders one chat template in Jinja's sandbox: JSON in, UTF-8 text out.

The sandbox bounds what a template can reach, but not its time or memory. A process of its own does.
"""

import datetime
import faulthandler
import functools
import json
import sys
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

_MAX_BYTES = 1 << 30


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks an assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _sandbox() -> jinja2.Environment:
    """The settings and functions that transformers gives to templates."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    # Jinja's own filter would escape for HTML.
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return sandbox


def _render(source: str, variables: dict[str, Any], max_added: int, options: list[str]) -> str:
    sandbox = _sandbox()
    names = {node.name for node in sandbox.parse(source).find_all(jinja2.nodes.Name)}
    if unused := [option for option in options if option not in names]:
        _raise_exception(f"it has no option {unused[0]!r}")
    room = len(json.dumps(variables, ensure_ascii=False)) + max_added
    pieces = []
    for piece in sandbox.from_string(source).generate(variables):
        pieces.append(piece)
        room -= len(piece)
        if room < 0:
            _raise_exception(f"it adds over {max_added:,} characters")
    return "".join(pieces)


def _main() -> None:
    request = json.load(sys.stdin.buffer)
    # This ends the process even if its parent was killed.
    faulthandler.dump_traceback_later(2 * request.pop("seconds"), exit=True)
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    try:
        sys.stdout.buffer.write(_render(**request).encode())
    except Exception as error:  # A template can raise whatever Python's operators do.
        sys.exit(str(error) or type(error).__name__)


if __name__ == "__main__":
    _main()
