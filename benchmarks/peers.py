"""The other encoders. llama.cpp's programs must be on the PATH, with its libraries beside them."""

import ctypes
import functools
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np


def llama(program: str, *words) -> subprocess.CompletedProcess:
    command = [f"llama-{program}", *map(str, words)]
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )
    if result.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
    return result


@functools.cache
def _quantize_chunk():
    if (program := shutil.which("llama-quantize")) is None:
        raise FileNotFoundError(
            "llama-quantize is not on the PATH; install conda-forge's llama.cpp"
        )
    library = next(Path(program).resolve().parents[1].glob("lib/libggml-base*"))
    function = ctypes.CDLL(str(library)).ggml_quantize_chunk
    function.argtypes = [
        ctypes.c_int,
        *[ctypes.c_void_p] * 2,
        *[ctypes.c_int64] * 3,
        ctypes.c_void_p,
    ]
    return function


def ggml_encode(w: np.ndarray, kind: str) -> np.ndarray:
    """llama.cpp's blocks for `[outputs, inputs]`, on all cores."""
    w, ggml_type = np.ascontiguousarray(w, np.float32), gguf.GGMLQuantizationType[kind]
    blocks, cores = (
        np.empty(gguf.quant_shape_to_byte_shape(w.shape, ggml_type), np.uint8),
        len(os.sched_getaffinity(0)),
    )

    def encode(rows: np.ndarray, into: np.ndarray) -> None:
        _quantize_chunk()(ggml_type, rows.ctypes.data, into.ctypes.data, 0, *rows.shape, None)

    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(encode, np.array_split(w, cores), np.array_split(blocks, cores)))
    return blocks


def matmul_nbits(outputs: int, inputs: int):
    """onnxruntime's product with random 4-bit weights in blocks of 128, and INT8 activations."""
    import onnx
    import onnxruntime

    rng, blocks = np.random.default_rng(0), inputs // 128
    initializers = {
        "codes": rng.integers(256, size=(outputs, blocks, 64), dtype=np.uint8),
        "scales": rng.random(outputs * blocks, np.float32),
    }
    options = {"K": inputs, "N": outputs, "bits": 4, "block_size": 128, "accuracy_level": 4}
    node = onnx.helper.make_node(
        "MatMulNBits", ["x", *initializers], ["y"], domain="com.microsoft", **options
    )
    graph = onnx.helper.make_graph(
        [node],
        "product",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [None, inputs])],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None, outputs])],
        [onnx.numpy_helper.from_array(array, name) for name, array in initializers.items()],
    )
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = len(os.sched_getaffinity(0))
    # Threads that spin on after a call would slow down the one whose turn is next.
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return lambda x: session.run(None, {"x": x})


def ggml_rounded(w: np.ndarray, kind: str) -> np.ndarray:
    return gguf.dequantize(ggml_encode(w, kind), gguf.GGMLQuantizationType[kind])


def comfy():
    from comfy_kitchen.backends.eager import w4a8_int8

    return w4a8_int8


def comfy_encode(w: np.ndarray, **options) -> dict:
    import torch

    parts = comfy().quantize_w4a8_int8_weight(torch.tensor(np.ascontiguousarray(w)), **options)
    return dict(zip(("qdata", "s_rel", "s_channel", "correction", "codebook"), parts, strict=True))


def comfy_decode(parts: dict, **options) -> np.ndarray:
    import torch

    return (
        comfy().dequantize_w4a8_int8_weight(**parts, **options, output_dtype=torch.float32).numpy()
    )


def comfy_round_trip(w: np.ndarray) -> tuple[np.ndarray, int]:
    """The values that W4 keeps of `[outputs, inputs]`, and the bytes that it takes."""
    parts = comfy_encode(w)
    return comfy_decode(parts), sum(part.nbytes for part in parts.values() if part is not None)


def qwix_gptq_round_trip(w: np.ndarray, hessian: np.ndarray) -> tuple[np.ndarray, int]:
    """The same for qwix's GPTQ to int4, with a scale for 128 inputs. It counts as 16 bits."""
    import jax.numpy as jnp
    import qwix
    from qwix.contrib import gptq_core

    how = gptq_core.qarray.HowToQuantize(qtype=jnp.int4, channelwise_axes=[0], tiled_axes={1: 128})
    q, _ = gptq_core.quantize_weight(jnp.asarray(w), jnp.asarray(hessian), how)
    return np.asarray(qwix.dequantize(q)), w.size // 2 + 2 * q.scale.size


def qwix_round_trip(w: np.ndarray) -> tuple[np.ndarray, int]:
    """The same for qwix's plain int4, with a bfloat16 scale for 128 inputs."""
    import jax.numpy as jnp
    import qwix

    tiles = {"channelwise_axes": [0], "tiled_axes": {1: 128}}
    q = qwix.quantize(jnp.asarray(w), jnp.int4, **tiles, scale_dtype=jnp.bfloat16)
    values = qwix.dequantize(q.replace(scale=q.scale.astype(jnp.float32)))
    return np.asarray(values), w.size // 2 + q.scale.nbytes
