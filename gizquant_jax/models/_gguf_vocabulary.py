"""A vocabulary and its rules for cutting text: from a GGUF file's keys, and into such keys."""

import dataclasses
import json
import re
import warnings
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tokenizers
from gguf import Keys, TokenType
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from gizquant_jax.errors import GizquantError

_BYTE_LEVEL, _SENTENCEPIECE = "gpt2", "llama"
"""The values of `tokenizer.ggml.model`."""

_SPACE = "▁"
_BYTE_TOKENS = tuple(f"<0x{byte:02X}>" for byte in range(256))
_LONGEST_PIECE = 256
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>")
"""Added tokens that llama.cpp's converter takes for control tokens, whatever their flag says."""

_NO_WORD = r"[^\r\n\p{L}\p{N}]"
_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|" + _NO_WORD + r"?\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"{_NO_WORD}?{_UPPER}*{_LOWER}+|{_NO_WORD}?{_UPPER}+{_LOWER}*"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


@dataclasses.dataclass(frozen=True)
class _Rule:
    """How a byte-level BPE cuts text into words."""

    pattern: tuple[str, ...] = ()
    """The alternatives of a regular expression, if it is not GPT-2's."""
    single_digits: bool = False
    whole_words: bool = False
    """Whether a word that is a token is taken without merging."""
    adds_begin: bool = False
    nfc: bool = False
    """Whether the original normalizes its text, which llama.cpp leaves to the user."""

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not self.pattern)
        if self.pattern:
            words = pre_tokenizers.Split(Regex("|".join(self.pattern)), "isolated")
            return pre_tokenizers.Sequence([words, to_bytes])
        if self.single_digits:
            digits = pre_tokenizers.Digits(individual_digits=True)
            return pre_tokenizers.Sequence([digits, to_bytes])
        return to_bytes


_RULES = {
    "gpt-2": _Rule(),
    "smollm": _Rule(single_digits=True),
    "qwen2": _Rule((_WORD, r"\p{N}", _SYMBOLS + r"[\r\n]*", _SPACES), nfc=True),
    "llama-bpe": _Rule(
        (_WORD, r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _SPACES), whole_words=True, adds_begin=True
    ),
    "tekken": _Rule(
        (_CASED_WORD, r"\p{N}", _SYMBOLS + r"[\r\n/]*", _SPACES), whole_words=True, adds_begin=True
    ),
}
"""By their names in `tokenizer.ggml.pre`."""
_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2"}


def read(keys: Mapping[str, Any]) -> tuple[tokenizers.Tokenizer, bool]:
    """The tokenizer, and whether llama.cpp starts a text with a token where no key says."""
    kind = keys.get(Keys.Tokenizer.MODEL)
    rule_name = str(keys.get(Keys.Tokenizer.PRE, "gpt-2"))
    rule = _RULES.get(_ALIASES.get(rule_name, rule_name))
    if kind != _SENTENCEPIECE and (kind != _BYTE_LEVEL or rule is None):
        raise GizquantError(
            f"its tokenizer ({kind}, {rule_name}) is not built in; name a tokenizer.json"
        )
    if kind == _BYTE_LEVEL and Keys.Tokenizer.PRE not in keys:
        message = f"the GGUF lacks {Keys.Tokenizer.PRE}, so words are cut as in GPT-2"
        warnings.warn(f"{message}; if that is wrong, name a tokenizer.json", stacklevel=1)
    try:
        tokens = keys[Keys.Tokenizer.LIST]
        ids = {token: index for index, token in enumerate(tokens)}
        if kind == _BYTE_LEVEL and rule is not None:
            inner = _byte_level(ids, keys[Keys.Tokenizer.MERGES], rule)
            adds_begin = rule.adds_begin
        else:
            adds_space = keys.get(Keys.Tokenizer.ADD_PREFIX, True)
            inner = _sentencepiece(ids, keys[Keys.Tokenizer.SCORES], adds_space)
            adds_begin = True
        inner.add_tokens(list(_matched_whole(tokens, keys.get(Keys.Tokenizer.TOKEN_TYPE, ()))))
    except Exception as error:  # The tokenizers package raises nothing narrower.
        raise GizquantError(f"its tokenizer is damaged ({error}); name a tokenizer.json") from None
    return inner, adds_begin


def _matched_whole(tokens: Sequence[str], types: Sequence[int]) -> Iterator[AddedToken]:
    for token, token_type in zip(tokens, types, strict=False):
        if token_type in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED):
            yield AddedToken(token, special=token_type != TokenType.USER_DEFINED, normalized=False)


def _byte_level(ids: dict[str, int], merges: Sequence[str], rule: _Rule) -> tokenizers.Tokenizer:
    pairs = [merge.partition(" ")[::2] for merge in merges]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(ids, pairs, ignore_merges=rule.whole_words))
    inner.pre_tokenizer = rule.pre_tokenizer()
    inner.decoder = decoders.ByteLevel()
    return inner


def _all_merges(tokens: Iterable[str], pieces: Container[str]) -> list[tuple[str, str]]:
    """Every way to make each of the tokens from two others."""
    return [
        (token[:cut], token[cut:])
        for token in tokens
        for cut in range(1, min(len(token), _LONGEST_PIECE))
        if token[:cut] in pieces and token[cut:] in pieces
    ]


def _sentencepiece(
    ids: dict[str, int], scores: Sequence[float], adds_space: bool
) -> tokenizers.Tokenizer:
    """SentencePiece joins the neighbours whose union scores best, which is an order of merges."""
    best_first = sorted(ids, key=lambda token: -scores[ids[token]])
    model = tokenizers.models.BPE(ids, _all_merges(best_first, ids), byte_fallback=True)
    inner = tokenizers.Tokenizer(model)
    prefix = [normalizers.Prepend(_SPACE)] if adds_space else []
    inner.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    inner.decoder = decoders.Sequence([decoders.Replace(_SPACE, " "), decoders.ByteFallback()])
    return inner


def values_of(inner: tokenizers.Tokenizer, count: int) -> dict[str, Any]:
    """The GGUF keys of a tokenizer, but for its special ids, filled up to `count` tokens."""
    described = json.loads(inner.to_str())
    model = described["model"]
    extras = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
    if model["type"] != "BPE" or any(model[extra] for extra in extras):
        raise _cannot_export("it is no plain BPE")
    if max(model["vocab"].values(), default=count) >= count:
        raise _cannot_export(f"its tokens do not fit the model's {count}")
    tokens, types = _tokens_and_types(inner, model, count)
    values = {Keys.Tokenizer.LIST: tokens, Keys.Tokenizer.TOKEN_TYPE: list(map(int, types))}
    if model["byte_fallback"]:
        return _sentencepiece_values(described, tokens, types) | values
    return _byte_level_values(inner, described) | values


def _cannot_export(reason: str) -> GizquantError:
    return GizquantError(
        f"its tokenizer cannot be carried over to GGUF, as {reason}; write a float GGUF with "
        "llama.cpp's convert_hf_to_gguf.py, and convert that"
    )


def _warn_inexact(tokens: Sequence[str]) -> None:
    if tokens:
        warnings.warn(
            f"llama.cpp can form {len(tokens)} tokens, such as {tokens[0]!r}, in ways that "
            "tokenizer.json cannot, so it may cut some words differently",
            stacklevel=1,
        )


def _tokens_and_types(
    inner: tokenizers.Tokenizer, model: Mapping[str, Any], count: int
) -> tuple[list[str], list[TokenType]]:
    tokens = [f"[PAD{index}]" for index in range(count)]
    types = [TokenType.UNUSED] * count
    byte_tokens = set(_BYTE_TOKENS) if model["byte_fallback"] else set()
    for token, index in model["vocab"].items():
        tokens[index] = token
        types[index] = TokenType.BYTE if token in byte_tokens else TokenType.NORMAL
    for index, added in inner.get_added_tokens_decoder().items():
        if index >= count:
            message = f"the model has no embedding for the token {added.content!r}: left out"
            warnings.warn(message, stacklevel=1)
        elif added.content not in byte_tokens:
            tokens[index] = added.content
            is_control = added.special or _LOOKS_SPECIAL.fullmatch(added.content)
            types[index] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    if model["byte_fallback"] and model["unk_token"] in model["vocab"]:
        types[model["vocab"][model["unk_token"]]] = TokenType.UNKNOWN
    return tokens, types


def _steps(stage: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    """The steps of a normalizer or pre-tokenizer, without the settings that change no token."""
    if stage is None:
        return []
    if stage["type"] == "Sequence":
        children = stage.get("normalizers") or stage.get("pretokenizers") or []
        return [step for child in children for step in _steps(child)]
    return [{key: value for key, value in stage.items() if key != "trim_offsets"}]


def _byte_level_values(inner: tokenizers.Tokenizer, described: Mapping[str, Any]) -> dict[str, Any]:
    model = described["model"]
    normalizer = _steps(described["normalizer"])
    for name, rule in _RULES.items():
        pre_tokenizer = json.loads(rule.pre_tokenizer().__getstate__())
        if _steps(pre_tokenizer) != _steps(described["pre_tokenizer"]):
            continue
        if normalizer and not (rule.nfc and normalizer == [{"type": "NFC"}]):
            raise _cannot_export("it normalizes its text")
        if model["ignore_merges"] and not rule.whole_words:
            raise _cannot_export("it has ignore_merges")
        if rule.whole_words and not model["ignore_merges"]:
            added = {token["content"] for token in described["added_tokens"]}
            words = (token for token in model["vocab"] if token not in added)
            _warn_inexact([word for word in words if len(inner.model.tokenize(word)) > 1])
        if not model["merges"]:
            raise _cannot_export("it has no merges")
        return {
            Keys.Tokenizer.MODEL: _BYTE_LEVEL,
            Keys.Tokenizer.PRE: name,
            Keys.Tokenizer.MERGES: [" ".join(pair) for pair in model["merges"]],
        }
    raise _cannot_export(f"it cuts words by none of the rules {', '.join(_RULES)}")


def _adds_space(described: Mapping[str, Any]) -> bool:
    """Whether a SentencePiece tokenizer puts a space before its text."""
    steps = _steps(described["normalizer"]) + _steps(described["pre_tokenizer"])
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    if steps == [replace]:
        return False
    if steps == [{"type": "Prepend", "prepend": _SPACE}, replace]:
        return True
    if len(steps) == 1 and steps[0]["type"] == "Metaspace" and steps[0]["replacement"] == _SPACE:
        # Cutting at each space changes nothing if no token has one after its start.
        spans_words = any(_SPACE in token[1:] for token in described["model"]["vocab"])
        if not (steps[0]["split"] and spans_words):
            return steps[0]["prepend_scheme"] != "never"
    raise _cannot_export("it prepares its text otherwise than SentencePiece")


def _sentencepiece_values(
    described: Mapping[str, Any], tokens: Sequence[str], types: Sequence[TokenType]
) -> dict[str, Any]:
    model = described["model"]
    adds_space = _adds_space(described)
    if not all(token in model["vocab"] for token in _BYTE_TOKENS):
        raise _cannot_export("it lacks a token for some bytes")
    merges = [(left, right) for left, right in model["merges"]]
    # tokenizer.json has no scores, but only their order counts, and the merges are in that order.
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    normal = [token for token, kind in zip(tokens, types, strict=True) if kind == TokenType.NORMAL]
    unlisted = set(_all_merges(normal, set(normal))) - set(merges)
    _warn_inexact(sorted({left + right for left, right in unlisted}))
    return {
        Keys.Tokenizer.MODEL: _SENTENCEPIECE,
        Keys.Tokenizer.PRE: "default",
        Keys.Tokenizer.SCORES: [-float(ranks.get(token, len(ranks))) for token in tokens],
        Keys.Tokenizer.ADD_PREFIX: adds_space,
    }
