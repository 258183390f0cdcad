"""A model's tokenizer, from its tokenizer.json and the files beside it, or from GGUF keys."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import tokenizers
from gguf import Keys

from gizquant_jax._io.checkpoint import Checkpoint, read_json_bytes
from gizquant_jax.errors import GizquantError
from gizquant_jax.models import _gguf_vocabulary, _special_tokens
from gizquant_jax.models._settings import Settings, gguf_values
from gizquant_jax.models._special_tokens import SpecialTokens


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    inner: tokenizers.Tokenizer
    begin: int | None
    """The token that starts a document."""
    ends: tuple[int, ...]
    """The tokens that end one, with the main one first."""
    adds_begin: bool

    def encode(self, text: str, *, begin: bool = True) -> list[int]:
        """The text's tokens, after the token that the model expects first, if there is one."""
        first = [self.begin] if begin and self.adds_begin and self.begin is not None else []
        return first + self.inner.encode(text, add_special_tokens=False).ids

    def decoder_after(self, prompt: Sequence[int]) -> Callable[[int], str]:
        """A function from each token that follows a prompt to the whole characters that it adds."""
        stream = tokenizers.decoders.DecodeStream(list(prompt), skip_special_tokens=True)
        return lambda token: stream.step(self.inner, token) or ""


def of_checkpoint(checkpoint: Checkpoint, replacement: Path | None = None) -> Tokenizer:
    """The model's own tokenizer or, with the model's special tokens, another tokenizer.json."""
    special = _special_tokens.of_checkpoint(checkpoint)
    if replacement is None and _special_tokens.has_gguf_tokenizer(checkpoint):
        keys = gguf_values(checkpoint)
        inner, usually_adds_begin = _gguf_vocabulary.read(keys)
        begin = next(iter(special.ids["bos"]), None)
        adds_begin = Settings(keys).flag(Keys.Tokenizer.ADD_BOS, usually_adds_begin)
        return Tokenizer(inner, begin, _ends(inner, special), adds_begin)

    path = replacement or checkpoint.sidecar_file("tokenizer.json")
    if path is None:
        raise GizquantError("it has no tokenizer.json; put the model's own beside its weights")
    inner = _read_file(path)
    if replacement is None:
        _add_tokens(inner, special)
    # As in transformers, the file's post-processor decides whether a text starts with a token.
    probe = inner.encode("a")
    adds_begin = probe.special_tokens_mask[:1] == [1]
    begin = probe.ids[0] if adds_begin else next(iter(ids_of(inner, special, "bos")), None)
    return Tokenizer(inner, begin, _ends(inner, special), adds_begin)


def ids_of(inner: tokenizers.Tokenizer, special: SpecialTokens, role: str) -> list[int]:
    """A role's tokens. As in llama.cpp's converter, the one that is named by text comes first."""
    named = inner.token_to_id(special.texts[role]) if role in special.texts else None
    return special.ids[role] if named is None else [named, *special.ids[role]]


def _ends(inner: tokenizers.Tokenizer, special: SpecialTokens) -> tuple[int, ...]:
    ends = [token for role in _special_tokens.END_ROLES for token in ids_of(inner, special, role)]
    ends += [token for token in map(inner.token_to_id, special.end_texts) if token is not None]
    return tuple(dict.fromkeys(ends))


def _read_file(path: Path) -> tokenizers.Tokenizer:
    data = read_json_bytes(path)
    try:
        inner = tokenizers.Tokenizer.from_str(data.decode(json.detect_encoding(data)))
        inner.no_truncation()
        inner.no_padding()
        inner.encode("a")
    except Exception as error:  # The tokenizers package raises nothing narrower.
        raise GizquantError(f"{path} is no tokenizer ({error}); download it again") from None
    return inner


def _add_tokens(inner: tokenizers.Tokenizer, special: SpecialTokens) -> None:
    """Add the tokens that only the files beside tokenizer.json list, as transformers does."""

    def listed() -> set[str]:
        return {token.content for token in inner.get_added_tokens_decoder().values()}

    in_file = listed()
    inner.add_tokens([token for token in special.added if token.content not in in_file])
    known = listed()
    texts = [*special.texts.values(), *special.extra_texts]
    inner.add_special_tokens([text for text in texts if text not in known])
