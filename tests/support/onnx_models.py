"""Small ONNX models, and onnxruntime to run them."""

import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def model_of(nodes, constants, x, opset=25):
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    ends = [
        [helper.make_tensor_value_info(name, kind, shape)]
        for name, shape in (("x", x.shape), ("y", None))
    ]
    graph = helper.make_graph(
        nodes, "test", *ends, [numpy_helper.from_array(v, k) for k, v in constants.items()]
    )
    return helper.make_model(
        graph,
        ir_version=13,
        opset_imports=[helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)],
    )


def session(model):
    options = onnxruntime.SessionOptions()
    # Its fusions would quantize the activations too.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(source, options)


def runtime(model, **inputs):
    return session(model).run(None, inputs)[0]


def integers(dtype, *shape):
    info = jnp.iinfo(dtype)
    return (
        np.random.default_rng(0)
        .integers(info.min, info.max + 1, shape)
        .astype(np.int8)
        .astype(dtype)
    )
