import argparse
import importlib
import os
from pathlib import Path

PARTS = {
    "cpu": "products, encoders, errors, conversion and memory on this CPU",
    "generate": "SmolLM2's tokens a second beside llama.cpp, and the time to the first token",
    "cache": "KL with each KV cache, beside llama.cpp's",
    "memory": "peak memory and time of the commands for SmolLM2-1.7B, and for a random 8B model",
    "pytorch": "SmolLM2 through transformers' own code, beside the built-in decoder",
    "scaling": "memory, time and downloads at a usual size and at ten times it",
    "embeddings": "all-MiniLM-L6-v2 in ONNX, beside onnxruntime's quantizer",
    "quality": "KL against bits for gpt2 and SmolLM2, beside the peers, with a plot",
    "training": "loss with 8-bit products or moments, beside float and qwix; QLoRA's memory",
    "tpu": "weights a bundle in the v5e compiler's schedule (needs libtpu, but no TPU)",
    "sass": "launches, and instructions a weight, for each GPU (needs CUDA's compiler, no GPU)",
    "gpu": "the whole check and the timings on a GPU, without a network",
}

parser = argparse.ArgumentParser(
    "python -m benchmarks", formatter_class=argparse.RawTextHelpFormatter
)
parser.add_argument("part", choices=PARTS, help="\n".join(f"{k}: {v}" for k, v in PARTS.items()))
parser.add_argument(
    "only", nargs="*", help="run only the sections, rows or formats with these words"
)
parser.add_argument(
    "--test",
    type=Path,
    help="quality, cache, memory, embeddings, training: the text to measure on",
)
parser.add_argument("--calibration", type=Path, help="quality, training: the text to learn from")
parser.add_argument(
    "--keep",
    type=Path,
    help="generate, cache, memory, pytorch: a folder for converted models, which later runs reuse",
)
arguments = parser.parse_intermixed_args()
if arguments.part != "gpu":
    os.environ["JAX_PLATFORMS"] = "cpu"
if not arguments.test and arguments.part in (
    "quality",
    "cache",
    "memory",
    "embeddings",
    "training",
):
    parser.error("--test is needed")
if not arguments.calibration and arguments.part in ("quality", "training"):
    parser.error("--calibration is needed")
importlib.import_module(f"benchmarks.{arguments.part}").main(arguments)
