"""A model's chat template. It is code from a stranger, so it runs in Jinja's sandbox."""

import dataclasses
import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from gizquant_jax._io.checkpoint import Checkpoint, read_json
from gizquant_jax.errors import GizquantError

GGUF_KEY = "tokenizer.chat_template"
MAX_ADDED_CHARACTERS = 1_000_000
"""The most text that a template may put around a message."""

# GGUF has keys for only three end tokens. Like llama.cpp, we know the usual ones by their text.
_GGUF_END_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>")
_GGUF_SPECIAL_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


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


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: Mapping[str, str]
    """The template's variables, such as `bos_token`."""
    end_tokens: tuple[str, ...]
    """Those that end an answer, besides the ones that the model's config numbers."""

    def render(self, prompt: str) -> str:
        """A conversation of one message from the user, up to where the answer starts."""
        variables = {
            **self.special_tokens,
            "messages": [{"role": "user", "content": prompt}],
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }
        pieces, room = [], len(prompt) + MAX_ADDED_CHARACTERS
        try:
            for piece in _sandbox().from_string(self.source).generate(variables):
                pieces.append(piece)
                room -= len(piece)
                if room < 0:
                    _raise_exception(f"it adds over {MAX_ADDED_CHARACTERS:,} characters")
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise GizquantError(
                f"the model's chat template failed ({error}); mend it, or generate without chat"
            ) from None
        return "".join(pieces)


def _tokenizer_config(checkpoint: Checkpoint) -> dict[str, Any]:
    path = checkpoint.sidecar_file("tokenizer_config.json")
    return read_json(path) if path else {}


def sources_of(checkpoint: Checkpoint) -> dict[str, str]:
    """The text of each template of a Hugging Face model, by name. The usual one is "default"."""
    if path := checkpoint.sidecar_file("chat_template.jinja"):
        try:
            return {"default": path.read_text(encoding="utf-8-sig")}
        except UnicodeDecodeError:
            raise GizquantError(f"{path} is not UTF-8; save it as that") from None
    templates = _tokenizer_config(checkpoint).get("chat_template") or []
    if isinstance(templates, str):
        return {"default": templates}
    try:
        return {template["name"]: template["template"] for template in templates}
    except (KeyError, TypeError):
        raise GizquantError(
            "chat_template in tokenizer_config.json is neither a text nor a list of named "
            "templates; download the file again"
        ) from None


def _from_gguf(checkpoint: Checkpoint) -> ChatTemplate:
    keys = {key: value for key, (_, value) in checkpoint.gguf_keys.items()}
    tokens = dict(enumerate(keys.get("tokenizer.ggml.tokens", ())))
    special_tokens = {
        f"{name}_token": token
        for name, gguf_name in _GGUF_SPECIAL_TOKENS.items()
        if (token := tokens.get(keys.get(f"tokenizer.ggml.{gguf_name}_token_id", -1)))
    }
    return ChatTemplate(keys[GGUF_KEY], special_tokens, _GGUF_END_TOKENS)


def _special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    legacy = checkpoint.sidecar_file("special_tokens_map.json")
    special_tokens = {}
    for settings in (read_json(legacy) if legacy else {}, _tokenizer_config(checkpoint)):
        for name, value in settings.items():
            token = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(token, str):
                special_tokens[name] = token
    return special_tokens


def template_of(checkpoint: Checkpoint) -> ChatTemplate:
    if GGUF_KEY in checkpoint.gguf_keys:
        return _from_gguf(checkpoint)
    source = sources_of(checkpoint).get("default")
    if source is None:
        raise GizquantError(
            "the model has no chat template; take its Instruct version, or generate without chat"
        )
    special_tokens = _special_tokens(checkpoint)
    end_tokens = (special_tokens["eos_token"],) if "eos_token" in special_tokens else ()
    return ChatTemplate(source, special_tokens, end_tokens)
