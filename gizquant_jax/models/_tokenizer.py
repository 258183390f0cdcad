"""A model's tokenizer: from tokenizer.json, from a GGUF file's keys, and into such keys."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from gizquant_jax._io.checkpoint import Checkpoint, read_json, read_json_bytes
from gizquant_jax.errors import GizquantError

_PREFIX = "tokenizer.ggml."
_END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _splitters() -> dict[str, Any]:
    """How text is cut into words, by llama.cpp's name for the rule."""

    def by_pattern(numbers: str) -> Any:
        words = pre_tokenizers.Split(Regex(_WORDS % numbers), "isolated")
        return pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])

    plain = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return {
        "gpt-2": plain,
        "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), plain]),
        "qwen2": by_pattern(r"\p{N}"),
        "llama-bpe": by_pattern(r"\p{N}{1,3}"),
    }


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    inner: tokenizers.Tokenizer
    begin: int | None
    """The token that starts a document."""
    ends: tuple[int, ...]
    adds_begin: bool

    def encode(self, text: str, *, begin: bool = True) -> list[int]:
        """The text's tokens, after the token that the model expects first, if there is one."""
        first = [self.begin] if begin and self.adds_begin and self.begin is not None else []
        return first + self.inner.encode(text, add_special_tokens=False).ids

    def stream(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of tokens that follow a prompt, as soon as it is whole characters."""
        stream = decoders.DecodeStream(list(prompt), skip_special_tokens=True)
        return filter(None, (stream.step(self.inner, token) for token in tokens))


def of_checkpoint(checkpoint: Checkpoint) -> Tokenizer:
    if path := checkpoint.sidecar_file("tokenizer.json"):
        generation = checkpoint.sidecar_file("generation_config.json")
        return from_file(
            path, {**checkpoint.config, **(read_json(generation) if generation else {})}
        )
    keys = {key.removeprefix(_PREFIX): value for key, (_, value) in checkpoint.gguf_keys.items()}
    if "tokens" not in keys:
        raise GizquantError("it has no tokenizer.json; put the model's own beside its weights")
    try:
        return _from_gguf(keys)
    except GizquantError:
        raise
    except Exception as error:  # The tokenizers package raises nothing narrower.
        raise GizquantError(f"its tokenizer is damaged ({error}); name a tokenizer.json") from None


def from_file(path: Path, config: Mapping[str, Any]) -> Tokenizer:
    data = read_json_bytes(path)
    try:
        inner = tokenizers.Tokenizer.from_str(data.decode(json.detect_encoding(data)))
    except Exception as error:
        raise GizquantError(f"{path} is no tokenizer ({error}); download it again") from None
    inner.no_truncation()
    inner.no_padding()
    probe, ends = inner.encode("a"), config.get("eos_token_id")
    adds_begin = probe.special_tokens_mask[:1] == [1]
    begin = probe.ids[0] if adds_begin else config.get("bos_token_id")
    ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
    return Tokenizer(inner, begin, tuple(ends), adds_begin)


def _from_gguf(keys: Mapping[str, Any]) -> Tokenizer:
    tokens, kind, rule = keys["tokens"], keys.get("model"), keys.get("pre", "gpt-2")
    vocabulary = {token: index for index, token in enumerate(tokens)}
    if kind == "gpt2" and rule in _splitters():
        merges = [tuple(merge.split(" ", 1)) for merge in keys["merges"]]
        model = tokenizers.models.BPE(vocabulary, merges, ignore_merges=rule == "llama-bpe")
        inner = tokenizers.Tokenizer(model)
        inner.pre_tokenizer, inner.decoder = _splitters()[rule], decoders.ByteLevel()
    elif kind == "llama":
        inner = _sentencepiece(vocabulary, keys["scores"], keys.get("add_space_prefix", True))
    else:
        raise GizquantError(
            f"its tokenizer ({kind}, {rule}) is not built in; name a tokenizer.json"
        )
    for token, token_type in zip(tokens, keys.get("token_type", ()), strict=False):
        if token_type in (_UNKNOWN, _CONTROL, _USER_DEFINED):
            inner.add_tokens(
                [AddedToken(token, special=token_type != _USER_DEFINED, normalized=False)]
            )
    ends = tuple(keys[key] for key in _END_KEYS if key in keys)
    adds_begin = keys.get("add_bos_token", kind == "llama" or rule == "llama-bpe")
    return Tokenizer(inner, keys.get("bos_token_id"), ends, adds_begin)


def _sentencepiece(vocabulary: dict[str, int], scores: Sequence[float], spaced: bool) -> Any:
    """SentencePiece joins the neighbours whose union scores best, which is an order of merges."""
    ranked = sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
    cuts = ((token[:at], token[at:]) for token in ranked for at in range(1, min(len(token), 256)))
    merges = [pair for pair in cuts if pair[0] in vocabulary and pair[1] in vocabulary]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    before = [normalizers.Prepend("▁")] if spaced else []
    inner.normalizer = normalizers.Sequence([*before, normalizers.Replace(" ", "▁")])
    inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    return inner


def _rule_of(described: Mapping[str, Any]) -> str | None:
    """llama.cpp's name for a byte-level BPE tokenizer, if it has the very same one."""

    def essence(splitter: Any) -> Any:
        parts = (splitter or {}).get("pretokenizers", [splitter or {}])
        return [
            {key: value for key, value in part.items() if key != "trim_offsets"} for part in parts
        ]

    model = described["model"]
    extras = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
    for rule, splitter in _splitters().items():
        # Like llama.cpp's own converter, this leaves it to the user to type Qwen's text in NFC.
        normal = (None, {"type": "NFC"}) if rule == "qwen2" else (None,)
        if (
            essence(json.loads(splitter.__getstate__())) == essence(described["pre_tokenizer"])
            and described["normalizer"] in normal
            and model["type"] == "BPE"
            and model["ignore_merges"] == (rule == "llama-bpe")
            and not any(model[extra] for extra in extras)
        ):
            return rule
    return None


def gguf_values(tokenizer: Tokenizer, count: int) -> dict[str, Any]:
    """The GGUF keys of a tokenizer, filled up to `count` tokens."""
    described, ids = json.loads(tokenizer.inner.to_str()), tokenizer.inner.get_vocab()
    if (rule := _rule_of(described)) is None or max(ids.values()) >= count:
        raise GizquantError(
            "its tokenizer cannot be carried over to GGUF exactly; write a float GGUF with "
            "llama.cpp's convert_hf_to_gguf.py, and convert that"
        )
    tokens, types = [f"[PAD{index}]" for index in range(count)], [_UNUSED] * count
    for token, index in ids.items():
        tokens[index], types[index] = token, _NORMAL
    for index, added in tokenizer.inner.get_added_tokens_decoder().items():
        types[index] = _CONTROL if added.special else _USER_DEFINED
    values = {
        **{"model": "gpt2", "pre": rule, "tokens": tokens, "token_type": types},
        "merges": [" ".join(pair) for pair in described["model"]["merges"]],
        **{"add_bos_token": tokenizer.adds_begin, "bos_token_id": tokenizer.begin},
        **dict(zip(_END_KEYS, tokenizer.ends, strict=False)),
    }
    return {_PREFIX + key: value for key, value in values.items() if value is not None}
