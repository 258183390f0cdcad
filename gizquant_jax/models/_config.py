"""The records that describe a decoder: its family, and its sizes and settings."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from gizquant_jax.errors import GizquantError
from gizquant_jax.models._protocol import Decoder
from gizquant_jax.models._rope import UNSCALED, Scaling, frequencies

if TYPE_CHECKING:
    from gizquant_jax.torch._weights import Weights

IN_PAIRS = "_in_pairs.weight"
"""Ends the name of a trellis weight for queries or keys whose rows had to stay in GGUF's order."""

FAMILIES = {
    "gpt2": "gpt2",
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
}
"""The GGUF architecture of each Hugging Face model type."""


@dataclasses.dataclass(frozen=True)
class Architecture:
    """What a family of decoders has in common. `_architectures.py` lists the families."""

    name: str
    """Its `general.architecture` in GGUF."""
    matrices: tuple[str, ...] = dataclasses.field(repr=False)
    """The matrices of a block, such as "attn_q"."""
    rms_norm: bool = True
    """Whether norms are RMSNorm, rather than LayerNorm with a bias."""
    rope: bool = True
    """Whether positions are rotary, rather than a learned table."""
    fused_qkv: bool = False
    """Whether one matrix gives the queries, keys and values."""
    qk_norm: bool = False
    """Whether each head's queries and keys are normalized."""
    gated: bool = True
    """Whether the feed-forward network is SwiGLU, rather than GELU."""
    hf_inputs_first: bool = False
    """Whether transformers holds the blocks' matrices as `[inputs, outputs]`."""
    gguf_biases: tuple[str, ...] = ()
    """The matrices to which llama.cpp can add a bias."""
    gguf_rope_pairs: bool = False
    """Whether llama.cpp rotates neighbours together, where transformers rotates the two halves."""
    gguf_rope_divisors: bool = False
    """Whether llama.cpp takes a tensor with a divisor for each rotary frequency."""
    gguf_free_head_size: bool = False
    """Whether llama.cpp takes heads whose sizes do not add up to the width."""


@dataclasses.dataclass(frozen=True)
class Config:
    """The sizes and settings of one decoder. It is hashable, and so can be static under `jit`."""

    family: Architecture
    layers: int
    width: int
    hidden: int
    """The width inside the feed-forward network, or inside each expert."""
    heads: int
    kv_heads: int
    head_size: int
    context: int
    epsilon: float
    tied: bool = True
    """Whether the embeddings serve as the head."""
    biases: tuple[str, ...] = ()
    """The matrices of a block that have a bias."""
    rope_base: float = 10000.0
    rope_scaling: Scaling = UNSCALED
    rope_pairs: bool = False
    """Whether neighbours rotate together, as in a llama GGUF, rather than the two halves."""
    window: int | None = None
    """How many of the latest tokens attention sees, if not all."""
    inputs_first: bool = False
    """Whether the blocks' matrices are `[inputs, outputs]`."""
    experts: int = dataclasses.field(default=0, kw_only=True)
    active_experts: int = dataclasses.field(default=0, kw_only=True)
    """How many of them the router picks for each token."""
    normalizes_router_weights: bool = dataclasses.field(default=True, kw_only=True)
    """Whether the router's probabilities of those are normalized again."""

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise GizquantError(
                f"{self.heads} heads cannot share {self.kv_heads} key heads; correct the config"
            )
        if self.active_experts > self.experts:
            raise GizquantError(
                f"a token cannot take {self.active_experts} of {self.experts} experts; correct "
                "the config"
            )
        if self.family.rope and self.head_size % 2:
            raise GizquantError(f"heads of {self.head_size} are not pairs; correct the config")
        if self.family.fused_qkv and self.heads * self.head_size != self.width:
            raise GizquantError(
                f"{self.heads} heads cannot share a width of {self.width}; correct the config"
            )

    @property
    def architecture(self) -> str:
        return self.family.name

    @property
    def frequencies(self) -> np.ndarray:
        """The angle per position of each rotary pair."""
        return frequencies(self.rope_base, self.head_size) / np.array(self.rope_scaling.divisors)


@dataclasses.dataclass(frozen=True)
class TransformersConfig:
    """In place of a `Config`, for a model that runs through transformers' code."""

    architecture: str
    """Its `model_type`."""
    layers: int
    width: int
    context: int
    vocabulary: int
    decoder: Decoder = dataclasses.field(repr=False)
    weights: "Weights" = dataclasses.field(repr=False)
    part_of: Callable[[str], str] = dataclasses.field(repr=False)
    """Gives transformers' name for a tensor or a module as it is in the flattened parameters."""
