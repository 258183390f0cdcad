"""What a tensor is for, as far as a checkpoint's names and shapes tell.

A name is read as parts between dots, and a part as whole words: `stablelm` holds no "table". The
innermost named part decides, since `norm1.linear.weight` belongs to a linear layer, not to a norm.
"""

import enum
import re
from collections.abc import Mapping

Shape = tuple[int, ...]
Words = tuple[str, ...]


class Kind(enum.StrEnum):
    """Each value is shown to users as the reason that such a tensor stays dense."""

    LINEAR = "linear weight"
    EMBEDDING = "embedding or head"
    POSITIONS = "position table"
    ROUTER = "router"
    ELEMENTWISE = "norm, bias or other elementwise parameter"
    TABLE = "fixed table or mask"


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Parts that only say "the parameter of this module", in PyTorch, Flax, Haiku and Keras.
_GENERIC_PARTS = {"weight", "weights", "kernel", "value", "w"}
_LINEAR_WORDS = {
    *("proj", "project", "projection", "projections", "projector"),
    *("linear", "dense", "fc", "mlp", "mapping"),
}
_EMBEDDING_WORDS = {
    *("emb", "embd", "embs", "embed", "embeds", "embedding", "embeddings"),
    *("wte", "unembed", "unembedding"),
}
_EMBEDDING_PARTS = {("shared",), ("embedder",), ("token", "embedder")}
# In diffusion models, `time_embed.0` and `emb_layers.1` are linear layers that make embeddings.
_EMBEDDING_NETWORK_WORDS = {"time", "timestep", "layers"}
_HEAD_WORDS = {"head", "heads", "out", "output", "logits", "decoder", "vocab", "generator"}
_POSITION_WORDS = {
    *("wpe", "pos", "position", "positions", "positional", "posemb", "posembed"),
    *("rel", "relative", "rotary", "rope"),
}
_FACTOR_WORDS = {"bias", "biases", "scale", "scales", "gamma", "beta"}
_NORM_WORDS = {"ln", "norm", "layernorm", "rmsnorm", "groupnorm", "batchnorm", "qknorm", "subln"}
_TABLE_WORDS = {"table", "tables", "mask", "codebook", "freqs", "cached", "filters", "latents"}
# Mamba's decay rates and short convolutions, and RWKV's mixing factors with their low-rank updates.
_RECURRENT_PARAMETER = re.compile(
    r"(^|[._])(a_log|ssm_a|r_k)$|(^|[._])conv1d[._]|(^|\.)time_[^.]*$|\.att\.[wavg][012]$",
    re.IGNORECASE,
)
_GATE_PARTS = {("gate",), ("gating",), ("wg",), ("w", "gate"), ("gate", "weight")}
_ROUTER_PHRASES = ("router", "gate inp", "gate wg", "moe gate", "expert gate", "gating network")
_MOST_EXPERTS = 1024


def words_of(text: str) -> Words:
    """The words in lower case, split at punctuation, digits and capitals."""
    return tuple(word.lower() for word in _WORD.findall(text))


def _has_phrase(words: Words, phrase: str) -> bool:
    return f" {phrase} " in f" {' '.join(words)} "


def _module_and_parent(name: str) -> tuple[Words, Words]:
    """The last two parts that say something, the innermost first."""
    parts = [part for part in re.split(r"[./]", name) if _WORD.search(part)]
    while len(parts) > 1 and parts[-1].lower() in _GENERIC_PARTS:
        parts.pop()
    parent, module = map(words_of, ["", "", *parts][-2:])
    return module, parent


def _outputs_first(name: str, shape: Shape) -> Shape:
    return shape[::-1] if "kernel" in words_of(name) else shape


def _is_router(name: str, shapes: Mapping[str, Shape]) -> bool:
    module, parent = _module_and_parent(name)
    is_gate = module in _GATE_PARTS or parent in _GATE_PARTS
    shape = shapes[name]
    if is_gate and "gate" in name and shapes.get(name.replace("gate", "up")) == shape:
        return False  # The gate of a gated MLP has a twin.
    if module[-2:] in (("gate", "proj"), ("up", "proj")):  # As in `shared_expert.gate_proj`.
        return False
    if any(_has_phrase(parent + module, phrase) for phrase in _ROUTER_PHRASES):
        return True
    if not is_gate or len(shape) != 2 or {"att", "attn", "attention"} & set(parent):
        return False
    outputs, inputs = _outputs_first(name, shape)
    return outputs <= min(inputs, _MOST_EXPERTS)


def _kind_of_part(part: Words) -> Kind | None:
    words = set(part)
    # As in `up_proj_bias` and `weight_scale_inv`.
    if _FACTOR_WORDS & set(part[-1:]) or part[-2:] == ("scale", "inv"):
        return Kind.ELEMENTWISE
    if words & _LINEAR_WORDS:
        return Kind.LINEAR
    if words & _POSITION_WORDS or any(_has_phrase(part, f"token {x}") for x in ("type", "types")):
        return Kind.POSITIONS
    if words & (_NORM_WORDS | _FACTOR_WORDS):
        return Kind.ELEMENTWISE
    if words & _EMBEDDING_WORDS:
        return Kind.LINEAR if words & _EMBEDDING_NETWORK_WORDS else Kind.EMBEDDING
    if part in _EMBEDDING_PARTS or _has_phrase(part, "lm head") or _has_phrase(part, "lm heads"):
        return Kind.EMBEDDING
    return Kind.TABLE if words & _TABLE_WORDS else None


def _kind_by_name(name: str, shapes: Mapping[str, Shape]) -> Kind:
    is_vector = sum(size > 1 for size in shapes[name]) < 2
    if is_vector or _RECURRENT_PARAMETER.search(name):
        return Kind.ELEMENTWISE
    module, parent = _module_and_parent(name)
    kind = _kind_of_part(module)
    if kind is not Kind.ELEMENTWISE and _is_router(name, shapes):
        return Kind.ROUTER
    if not parent and module in (("output",), ("head",)):
        return Kind.EMBEDDING
    in_embedding = _EMBEDDING_WORDS & set(parent) or parent in (("lm", "head"), ("wte",), ("wpe",))
    if kind in (None, Kind.TABLE) and in_embedding:  # As in `embed.W_E` and `embedding.table`.
        kind = _kind_of_part(parent)
    return kind or Kind.LINEAR


def kinds_of(shapes: Mapping[str, Shape]) -> dict[str, Kind]:
    """The kind of each tensor of a model, from the names and shapes of them all."""
    kinds = {name: _kind_by_name(name, shapes) for name in shapes}
    # A head may be named like any layer (Whisper's is `proj_out`), but has the embedding's shape.
    embedding_shapes = {
        _outputs_first(name, shapes[name]) for name in shapes if kinds[name] is Kind.EMBEDDING
    }
    for name, shape in shapes.items():
        if kinds[name] is not Kind.LINEAR or _outputs_first(name, shape) not in embedding_shapes:
            continue
        is_in_layer = re.search(r"[._/]\d+[./]", name)
        is_square = shape[0] == shape[1]
        if _HEAD_WORDS & set(words_of(name)) and not is_in_layer and not is_square:
            kinds[name] = Kind.EMBEDDING
    return kinds


def would_grow(size: int, dense_bits: int, padded_size: int, packed_bits: float) -> bool:
    """Whether padding makes a packed matrix at least as large as the dense one.

    Args:
        size: The matrix's number of weights.
        dense_bits: The bits of its dtype.
        padded_size: Its number of weights once the format has padded its rows and inputs.
        packed_bits: The bits of the format's codes.
    """
    # Nobody chooses a 16-bit format to shrink a 16-bit matrix, so there a little padding is fine.
    return padded_size * packed_bits >= size * max(dense_bits, 2 * packed_bits)
