"""A model's special tokens, which its files name by text in some places and by id in others."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from gguf import Keys
from tokenizers import AddedToken

from gizquant_jax._io.checkpoint import Checkpoint, read_json
from gizquant_jax.errors import GizquantError
from gizquant_jax.models._settings import Settings, gguf_values

GGUF_ID_KEYS = {
    "bos": Keys.Tokenizer.BOS_ID,
    "eos": Keys.Tokenizer.EOS_ID,
    "eot": Keys.Tokenizer.EOT_ID,
    "eom": Keys.Tokenizer.EOM_ID,
    "unk": Keys.Tokenizer.UNK_ID,
    "sep": Keys.Tokenizer.SEP_ID,
    "pad": Keys.Tokenizer.PAD_ID,
    "mask": Keys.Tokenizer.MASK_ID,
}
END_ROLES = ("eos", "eot", "eom")
LLAMA_CPP_END_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"),
    *("<|end|>", "<end_of_turn>", "<EOT>"),
)
"""Tokens on which llama.cpp stops for their text alone."""

_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclasses.dataclass(frozen=True)
class SpecialTokens:
    """Each mapping is keyed by a role, such as "bos" or "eos"."""

    texts: dict[str, str]
    ids: dict[str, list[int]]
    """The ids that configs or GGUF keys give. A model may have several for "eos"."""
    added: tuple[AddedToken, ...] = ()
    """Tokens that are matched whole, in the order of their ids."""
    extra_texts: tuple[str, ...] = ()
    """Special tokens without a role."""
    end_texts: tuple[str, ...] = ()
    """Further tokens that end an answer, if the vocabulary has them."""


def has_gguf_tokenizer(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint's own keys rule over any tokenizer files beside it."""
    return Keys.Tokenizer.LIST in checkpoint.gguf_keys


def sidecar_json(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    path = checkpoint.sidecar_file(name)
    return read_json(path) if path else {}


def of_checkpoint(checkpoint: Checkpoint) -> SpecialTokens:
    if has_gguf_tokenizer(checkpoint):
        return _from_gguf(gguf_values(checkpoint))
    return _from_sidecars(checkpoint)


def _ids(settings: Settings, key: str) -> list[int]:
    value = settings.get(key, [])
    ids = value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in ids):
        raise settings.invalid(key, "a token's id, or a list of them")
    # Many configs say -1 for "none".
    return [token for token in ids if 0 <= token < 1 << 31]


def _from_gguf(keys: Mapping[str, Any]) -> SpecialTokens:
    settings = Settings(keys)
    tokens = keys[Keys.Tokenizer.LIST]
    if not isinstance(tokens, list):
        raise settings.invalid(Keys.Tokenizer.LIST, "a list")
    ids = {role: _ids(settings, key) for role, key in GGUF_ID_KEYS.items()}
    if keys.get(Keys.Tokenizer.MODEL) == "llama":
        for token, role in enumerate(("unk", "bos", "eos")):  # SentencePiece's own defaults.
            ids[role] = ids[role] or [token]
    texts = {role: str(tokens[i]) for role in ids for i in ids[role] if i < len(tokens)}
    return SpecialTokens(texts, ids, end_texts=LLAMA_CPP_END_TOKENS)


def _text(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    # JSON can spell half of a surrogate pair, which is no text.
    return text.encode(errors="replace").decode() if isinstance(text, str) and text else None


def _from_sidecars(checkpoint: Checkpoint) -> SpecialTokens:
    named = sidecar_json(checkpoint, "tokenizer_config.json")
    legacy = sidecar_json(checkpoint, "special_tokens_map.json")
    # transformers lets the older file win, unless the newer one lists its added tokens.
    named = legacy | named if "added_tokens_decoder" in named else named | legacy
    texts = {
        key.removesuffix("_token"): text
        for key, token in named.items()
        if key.endswith("_token") and (text := _text(token))
    }
    extras = named.get("extra_special_tokens") or named.get("additional_special_tokens")
    extra_texts = tuple(filter(None, map(_text, extras))) if isinstance(extras, list) else ()
    configs = [checkpoint.config, sidecar_json(checkpoint, "generation_config.json")]
    ids = {
        role: [token for config in configs for token in _ids(Settings(config), f"{role}_token_id")]
        for role in GGUF_ID_KEYS
    }
    try:
        added = tuple(_added_tokens(checkpoint, named, {*texts.values(), *extra_texts}))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise GizquantError(
            f"the added tokens in tokenizer_config.json or added_tokens.json are damaged "
            f"({error!r}); download the files again"
        ) from None
    return SpecialTokens(texts, ids, added, extra_texts)


def _added_tokens(
    checkpoint: Checkpoint, tokenizer_config: Mapping[str, Any], special_texts: set[str]
) -> Iterator[AddedToken]:
    if by_id := tokenizer_config.get("added_tokens_decoder"):
        for _, token in sorted(by_id.items(), key=lambda item: int(item[0])):
            flags = {flag: token[flag] for flag in _ADDED_TOKEN_FLAGS if flag in token}
            yield AddedToken(token["content"], **flags)
    else:
        id_of = sidecar_json(checkpoint, "added_tokens.json")
        for text in sorted(id_of, key=id_of.__getitem__):
            yield AddedToken(text, special=text in special_texts)
