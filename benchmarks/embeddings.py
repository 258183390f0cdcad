"""A sentence encoder in ONNX INT4, from us and from onnxruntime, at the same block size."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import tokenizers
from huggingface_hub import hf_hub_download
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from benchmarks.common import gizquant

MODEL = "Xenova/all-MiniLM-L6-v2"


def embed(path, sentences):
    session = onnxruntime.InferenceSession(path)
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    means = []
    for encoding in tokenizer.encode_batch(sentences):
        ids = np.array([encoding.ids])
        [states] = session.run(
            None, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        )
        means.append(states[0].mean(axis=0))
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def compare(sentences, folder: Path) -> dict:
    """The bytes of each model, and the mean cosine of its embeddings with the float model's."""
    source, paths = hf_hub_download(MODEL, "onnx/model.onnx"), {}
    logging.disable(logging.INFO)
    for format in ("int4", "uint4"):
        paths[format], paths[f"onnxruntime {format}"] = (
            folder / f"{format}.onnx",
            folder / f"ort-{format}.onnx",
        )
        gizquant("convert", source, "-o", paths[format], "-f", format, "--plain", "-q")
        quantizer = MatMulNBitsQuantizer(source, block_size=32, is_symmetric=format == "int4")
        quantizer.process()
        quantizer.model.save_model_to_file(str(paths[f"onnxruntime {format}"]))
    exact = embed(source, sentences)
    return {
        name: (Path(path).stat().st_size, (embed(path, sentences) * exact).sum(axis=1).mean())
        for name, path in {"float32": source, **paths}.items()
    }


def main(arguments):
    lines = [
        line for line in arguments.test.read_text(encoding="utf-8").splitlines() if len(line) > 80
    ]
    with tempfile.TemporaryDirectory() as folder:
        for name, (size, cosine) in compare(lines[:200], Path(folder)).items():
            print(f"{name:18} {size:11,} bytes, mean cosine {cosine:.4f}")
