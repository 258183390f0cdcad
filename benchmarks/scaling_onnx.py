"""What a quantized convolution in an ONNX model costs once it is loaded."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import gizquant_jax as gq
from benchmarks.common import verdict


def _model(outputs: int, inputs: int) -> onnx.ModelProto:
    codes = np.random.default_rng(0).integers(-127, 128, (outputs, inputs, 1, 1), dtype=np.int8)
    graph = helper.make_graph(
        [
            helper.make_node("DequantizeLinear", ["w", "scale"], ["decoded"]),
            helper.make_node("Conv", ["x", "decoded"], ["y"]),
        ],
        "convolution",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, inputs, None, None])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1, outputs, None, None])],
        [numpy_helper.from_array(codes, "w"), numpy_helper.from_array(np.float32(0.01), "scale")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)])


def convolution() -> None:
    """Print the bytes in the file and in memory of a 1 x 1 convolution with one scale.

    It has 128 x 128 INT8 weights, and then ten times as many.
    """
    for outputs in (128, 1280):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.onnx"
            onnx.save(_model(outputs, 128), path)
            stored, loaded = path.stat().st_size, gq.load(path)["w"].nbytes
        print(
            f"1 x 1 convolution, {outputs} x 128: {stored:,} bytes load as {loaded:,}, "
            f"{loaded / stored:.2f}x; {verdict(loaded / stored, most=1.1)}"
        )
