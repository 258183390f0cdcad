"""What a conversion does by default to a language model, whether or not we can run it."""

import re

from gizquant_jax._formats.base import Format
from gizquant_jax._formats.ggml import GGUF_FORMATS
from gizquant_jax._formats.registry import parse_format
from gizquant_jax._io.checkpoint import Checkpoint, Container

_LANGUAGE_MODEL_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_STORE_MASKS = ("gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "codegen")
"""The model types whose old checkpoints hold causal masks, which transformers no longer reads."""
_MASK = re.compile(r".*\.(attn|attention)\.(bias|masked_bias|causal_mask)")

_EXTRA_TABLE_BITS = 2
"""No later layer can make up for the head's errors, so it needs more bits than other matrices."""
_WIDEST_CODEBOOK_BITS = 6
"""q7 and q8 are slow to decode."""


def is_language_model(checkpoint: Checkpoint) -> bool:
    from gizquant_jax.models._config import FAMILIES

    if checkpoint.gguf_keys and "token_embd.weight" in checkpoint.entries:
        return True
    config = checkpoint.config
    classes = config.get("architectures")
    return str(config.get("model_type")) in FAMILIES or (
        isinstance(classes, list)
        and any(str(name).endswith(_LANGUAGE_MODEL_CLASSES) for name in classes)
    )


def stored_masks(checkpoint: Checkpoint) -> set[str]:
    if str(checkpoint.config.get("model_type")) not in _STORE_MASKS:
        return set()
    return set(filter(_MASK.fullmatch, checkpoint.entries))


def table_format(scheme: Format, container: Container, calibrated: bool) -> Format:
    """The format of the embeddings and the head, beside matrices in `scheme`."""
    if scheme.bits > 8:
        return scheme
    # A few of the head's inputs can be huge, and only feedback keeps errors away from those.
    # Without it, a table in q6 more than doubles the loss of gpt2 in q4.
    if not calibrated or scheme.bits >= _WIDEST_CODEBOOK_BITS:
        return parse_format("q8_0")
    if container == "gguf" or scheme in GGUF_FORMATS.values():
        return parse_format("k6")
    return parse_format(f"q{min(scheme.bits + _EXTRA_TABLE_BITS, _WIDEST_CODEBOOK_BITS)}")
