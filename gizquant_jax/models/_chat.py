"""A model's chat template. It is code from a stranger, so it runs in a sandbox of its own."""

import dataclasses
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gguf import Keys

from gizquant_jax._io.checkpoint import Checkpoint, read_json_bytes
from gizquant_jax.errors import GizquantError
from gizquant_jax.models import _special_tokens
from gizquant_jax.models._settings import gguf_values

Messages = Sequence[Mapping[str, Any]]
"""A conversation. Each message has a "role" and, usually, a "content"."""

MAX_ADDED_CHARACTERS = 1_000_000
"""The most text that a template may put around the messages."""
MAX_SECONDS = 10.0

_SCRIPT = Path(__file__).with_name("_template_process.py")


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: Mapping[str, str]
    """The template's variables, such as `bos_token`."""

    def render(self, prompt: str | Messages, options: Mapping[str, Any] | None = None) -> str:
        """A conversation, or one message from the user, up to where the answer starts."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        variables = {
            **self.special_tokens,
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
            **(options or {}),
            "messages": [dict(message) for message in messages],
        }
        request = {
            "source": self.source,
            "variables": variables,
            "max_added": MAX_ADDED_CHARACTERS,
            "seconds": MAX_SECONDS,
            "options": list(options or ()),
        }
        try:
            request_bytes = json.dumps(request, ensure_ascii=False).encode()
        except (TypeError, ValueError) as error:
            raise GizquantError(
                f"messages and template options must be JSON in UTF-8 ({error})"
            ) from None
        try:
            process = subprocess.run(
                [sys.executable, "-P", _SCRIPT],
                input=request_bytes,
                capture_output=True,
                timeout=MAX_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            cause = f"it takes over {MAX_SECONDS:g} seconds"
        else:
            if process.returncode == 0:
                return process.stdout.decode()
            cause = process.stderr.decode(errors="replace").strip()
        raise GizquantError(
            f"the model's chat template failed ({cause:.500}); mend it, or generate without chat"
        )


def _read_text(path: Path) -> str:
    data = read_json_bytes(path)
    try:
        # Templates start with ASCII, as JSON does, so the same rule tells UTF-8 from UTF-16.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise GizquantError(f"{path} is not UTF-8; save it as that") from None
    return text.replace("\r\n", "\n")


def sources_of(checkpoint: Checkpoint) -> dict[str, str]:
    """The text of each template of a Hugging Face model, by name. The usual one is "default"."""
    if path := checkpoint.sidecar_file("chat_template.jinja"):
        return {"default": _read_text(path)}
    tokenizer_config = _special_tokens.sidecar_json(checkpoint, "tokenizer_config.json")
    templates = tokenizer_config.get("chat_template") or {}
    try:
        if isinstance(templates, str):
            templates = {"default": templates}
        elif isinstance(templates, list):
            templates = {template["name"]: template["template"] for template in templates}
        for name, source in templates.items():
            (name + source).encode()
    except (AttributeError, KeyError, TypeError, UnicodeEncodeError):
        raise GizquantError(
            "chat_template in tokenizer_config.json is neither a text nor named texts; "
            "download the file again"
        ) from None
    return templates


def _default_source(checkpoint: Checkpoint) -> str:
    """Empty if the model has no template."""
    source = gguf_values(checkpoint).get(Keys.Tokenizer.CHAT_TEMPLATE)
    if source is None and not _special_tokens.has_gguf_tokenizer(checkpoint):
        source = sources_of(checkpoint).get("default")
    return source if isinstance(source, str) else ""


def has_template(checkpoint: Checkpoint) -> bool:
    return bool(_default_source(checkpoint))


def template_of(checkpoint: Checkpoint) -> ChatTemplate:
    source = _default_source(checkpoint)
    if not source:
        raise GizquantError(
            "the model has no chat template; take its Instruct version, or generate without chat"
        )
    texts = _special_tokens.of_checkpoint(checkpoint).texts
    return ChatTemplate(source, {f"{role}_token": text for role, text in texts.items()})
