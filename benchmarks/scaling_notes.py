"""How a conversion's notes and its planning grow with the number of tensors."""

import time

import jax
import numpy as np

from gizquant_jax._convert import plan
from gizquant_jax._convert.options import Options
from gizquant_jax._io.checkpoint import Checkpoint

# SmolLM2-135M, whose width of 576 is no multiple of the 256 that k4 needs.
LAYERS = 30
BLOCK = {
    **dict.fromkeys(("attn_q", "attn_output"), (576, 576)),
    **dict.fromkeys(("attn_k", "attn_v"), (192, 576)),
    **dict.fromkeys(("ffn_gate", "ffn_up"), (1536, 576)),
    **dict.fromkeys(("attn_norm", "ffn_norm"), (576,)),
    "ffn_down": (576, 1536),
}


def notes() -> None:
    """Print the lines of notes and the time to plan `k4` for SmolLM2, and for ten times its layers.

    The lines should not grow at all, and the time no faster than the number of tensors.
    """
    for layers in (LAYERS, 10 * LAYERS):
        entries = {
            f"blk.{layer}.{part}.weight": plan.abstract_entry(
                jax.ShapeDtypeStruct(shape, np.float16)
            )
            for layer in range(layers)
            for part, shape in BLOCK.items()
        }
        start = time.perf_counter()
        lines = plan.make(Checkpoint(entries), "gguf", Options("k4"), aliases={}).notes
        seconds = time.perf_counter() - start
        print(f"{len(entries):5} tensors: {len(lines)} line(s) of notes, {seconds:.2f} s to plan")
