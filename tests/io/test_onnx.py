"""ONNX's integers against onnxruntime and the onnx package."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import gizquant_jax as gq
from tests.support.helpers import assert_same, dense, distance, formats_in, gaussian, run, weight
from tests.support.onnx_models import integers, model_of, runtime

TYPES = [jnp.int4, jnp.uint4, jnp.int2, jnp.uint2]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(), (0,), (1,), (3,), (3, 5), (256,)])
def test_packing_is_onnx_s(dtype, shape):
    values = np.asarray(integers(dtype, *shape))
    data = jax.jit(gq.onnx.pack)(values)
    assert np.asarray(data).tobytes() == numpy_helper.from_array(values).raw_data
    assert_same(jax.jit(gq.onnx.unpack, static_argnums=(1, 2))(data, dtype, shape), values)


@given(st.lists(st.integers(-8, 7), max_size=9))
def test_tensor_protos_in_every_form(numbers):
    values = np.array(numbers, np.int8).astype(jnp.int4)
    raw = gq.onnx.to_tensor_proto(values)
    assert_same(numpy_helper.to_array(raw), values)
    for byte in (np.uint8, np.int8):
        listed = TensorProto(
            data_type=TensorProto.INT4,
            dims=values.shape,
            int32_data=np.frombuffer(raw.raw_data, byte).tolist(),
        )
        assert_same(gq.onnx.from_tensor_proto(listed), values)
    raw.dims[0] += 2
    with pytest.raises(gq.GizquantError):
        gq.onnx.from_tensor_proto(raw)


def test_external_data_at_an_offset_and_only_inside_the_folder(tmp_path):
    tensor = gq.onnx.to_tensor_proto(values := integers(jnp.uint4, 3, 5))
    (folder := tmp_path / "model").mkdir()
    for home in (folder, tmp_path):
        (home / "data").write_bytes(b"junk" + tensor.raw_data + b"more")
    onnx.external_data_helper.set_external_data(tensor, "data", 4, 8)
    tensor.ClearField("raw_data")
    assert_same(gq.onnx.from_tensor_proto(tensor, folder), values)
    tensor.external_data[0].value = "../data"
    with pytest.raises(gq.GizquantError, match="leads out of"):
        gq.onnx.from_tensor_proto(tensor, folder)


def test_cast_rounds_to_even_and_wraps():
    x = np.array([0.5, 1.5, 2.5, 2.7, -0.5, -2.5, 7.5, 9, -9, 17, np.inf, np.nan], np.float32)
    assert gq.onnx.cast(x, jnp.int4).astype(int).tolist() == [0, 2, 2, 3, 0, -2, -8, -7, 7, 1, 0, 0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.slow
def test_the_onnx_package_s_node_cases():
    for name in ("cast", "quantizelinear", "dequantizelinear"):
        importlib.import_module(f"onnx.backend.test.case.node.{name}")
    words = ("int4", "int2", "blocked_asymmetric", "dequantizelinear_blocked", "_axis")
    cases = [
        case
        for case in onnx.backend.test.case.node._NodeTestCases
        if any(word in case.name.lower() for word in words)
    ]
    assert len(cases) >= 30
    for case in cases:
        [node], [(inputs, outputs)] = case.model.graph.node, case.data_sets
        *arrays, expected = (
            gq.onnx.from_tensor_proto(a) if isinstance(a, TensorProto) else a
            for a in (*inputs, *outputs)
        )
        options = {
            attribute.name: attribute.i
            for attribute in node.attribute
            if attribute.name in ("axis", "block_size")
        }
        if node.op_type == "QuantizeLinear":
            actual = gq.onnx.quantize_linear(*arrays, **options, dtype=expected.dtype)
        elif node.op_type == "DequantizeLinear":
            actual = gq.onnx.dequantize_linear(*arrays, **options)
        elif expected.dtype in TYPES:  # Out of range, these cases follow the installed ml_dtypes.
            held = (arrays[0] >= jnp.iinfo(expected.dtype).min) & (
                arrays[0] <= jnp.iinfo(expected.dtype).max
            )
            actual, expected = gq.onnx.cast(arrays[0][held], expected.dtype), expected[held]
        else:
            actual = jnp.asarray(arrays[0]).astype(expected.dtype)
        assert_same(actual, expected)


GRANULARITIES = [((), {}), ((20,), {"axis": 1}), ((4, 20), {"axis": 0, "block_size": 32})]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("scale_shape", "options"), GRANULARITIES)
def test_quantize_and_dequantize_equal_onnxruntime(dtype, scale_shape, options):
    x = np.round(gaussian(100, 20) * 16) / 8  # Many ties.
    constants = {
        "s": np.asarray(np.round(np.abs(gaussian(*scale_shape)) * 4 + 1) / 4, "f4"),
        "z": np.asarray(integers(dtype, *scale_shape)),
    }
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], **options),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"], **options),
    ]

    @jax.jit
    def ours(x, *parameters):
        return gq.onnx.dequantize_linear(
            gq.onnx.quantize_linear(x, *parameters, **options), *parameters, **options
        )

    assert np.array_equal(ours(x, *constants.values()), runtime(model_of(nodes, constants, x), x=x))


@pytest.mark.parametrize("scale_dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("wide_input", [False, True])
def test_the_scale_s_type_is_the_precision_of_the_division(scale_dtype, wide_input):
    x = 40 * gaussian(100, 20)
    x = x if wide_input else x.astype(scale_dtype)
    scale = np.linspace(0.7, 1.3, 20).astype(scale_dtype)
    expected = np.rint((x.astype(scale_dtype) / scale).astype("f4")).clip(-128, 127)
    in_float32 = np.rint(x.astype("f4") / scale.astype("f4")).clip(-128, 127)
    assert (expected != in_float32).any()
    quantize = jax.jit(gq.onnx.quantize_linear, static_argnames="dtype")
    assert np.array_equal(quantize(x, scale, dtype=jnp.int8), expected)


@pytest.mark.parametrize("dtype", TYPES[::3])
@pytest.mark.parametrize(("scale_shape", "options"), GRANULARITIES)
def test_dequantize_linear_weights_load_packed(dtype, scale_shape, options, tmp_path):
    constants, x = (
        {"s": np.asarray(gaussian(*scale_shape)), "z": np.asarray(integers(dtype, *scale_shape))},
        np.eye(100, dtype="f4"),
    )
    nodes = [
        helper.make_node(
            "Constant", [], ["w"], value=numpy_helper.from_array(integers(dtype, 100, 20))
        ),
        helper.make_node("DequantizeLinear", ["w", "s", "z"], ["d"], **options),
        helper.make_node("MatMul", ["x", "d"], ["y"]),
    ]
    onnx.save(model := model_of(nodes, constants, x), tmp_path / "m.onnx")
    [q] = gq.load(tmp_path / "m.onnx").values()
    assert np.array_equal(dense(q), runtime(model, x=x))


@pytest.mark.parametrize(("inputs", "zero_points"), [(100, None), (96, "packed"), (96, "float")])
def test_matmul_nbits_equals_onnxruntime(inputs, zero_points, tmp_path):
    rng, blocks, x = np.random.default_rng(0), -(-inputs // 32), gaussian(3, inputs)
    constants = {"w": rng.integers(256, size=(5, blocks, 16), dtype="u1"), "s": gaussian(5, blocks)}
    if zero_points:
        constants["z"] = (
            rng.integers(256, size=(5, 2), dtype="u1")
            if zero_points == "packed"
            else 8 + gaussian(5, blocks)
        )
    node = helper.make_node(
        "MatMulNBits",
        ["x", *constants],
        ["y"],
        domain="com.microsoft",
        K=inputs,
        N=5,
        bits=4,
        block_size=32,
    )
    onnx.save(model := model_of([node], constants, x), path := tmp_path / "m.onnx")
    assert distance(gq.linear(x, gq.load(path)["w"]), runtime(model, x=x)) < 1e-5
    run("convert", path, "-o", tmp_path / "dense.onnx", "-f", "dense")
    assert distance(runtime(tmp_path / "dense.onnx", x=x), runtime(model, x=x)) < 1e-5


@pytest.mark.parametrize(
    ("format", "dtype"), [("int4", "f4"), ("uint4:block_size=64", "f2"), ("int2", "f4")]
)
@pytest.mark.sample(1)
def test_a_converted_model_runs_in_onnxruntime(format, dtype, tmp_path, monkeypatch):
    x, constants = (
        gaussian(3, 100).astype(dtype),
        {"a": gaussian(100, 64).astype(dtype), "b": gaussian(48, 64).astype(dtype)},
    )
    nodes = [
        helper.make_node("MatMul", ["x", "a"], ["h"]),
        helper.make_node("Gemm", ["h", "b"], ["y"], transB=1),
    ]
    onnx.save(model_of(nodes, constants, x), tmp_path / "m.onnx", save_as_external_data=True)
    if format == "int2":
        monkeypatch.setattr("gizquant_jax._io.onnx.writer.EXTERNAL_FROM", 0)
    run("convert", tmp_path / "m.onnx", "-o", output := tmp_path / "out.onnx", "-f", format)
    assert [stored.split(":")[0] for stored in formats_in(output).values()] == 2 * [
        format.split(":")[0]
    ]
    a, b = (dense(gq.load(output)[name]) for name in "ab")
    assert distance(a, constants["a"]) < 0.4
    assert distance(runtime(output, x=x), x @ a @ b.T) < (1e-5 if dtype == "f4" else 5e-3)


def test_weights_alone_make_a_graph_that_yields_them(tmp_path):
    gq.save(path := tmp_path / "w.onnx", {"w": weight("uint4")})
    assert np.array_equal(runtime(path), dense(weight("uint4")))
    assert_same(gq.load(path), {"w": weight("uint4")})


def test_saving_a_model_s_weights_back_keeps_its_graph(tmp_path):
    w = gaussian(64, 16)
    vectors = [
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, size])
        for name, size in (("x", 64), ("y", 16))
    ]
    product = onnx.helper.make_node("MatMul", ["x", "w"], ["y"])
    initializers = [onnx.numpy_helper.from_array(w, "w")]
    graph = onnx.helper.make_graph([product], "g", vectors[:1], vectors[1:], initializers)
    onnx.save(onnx.helper.make_model(graph), path := tmp_path / "m.onnx")
    gq.save(path, {"w": 2 * gq.load(path)["w"]}, overwrite=True)
    assert list(onnx.load(path).graph.node) == [product]
    assert np.array_equal(gq.load(path)["w"], 2 * w)
