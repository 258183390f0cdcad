"""Whole ONNX models through `load`, `save` and `convert`, against onnxruntime."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

import gizquant_jax as gq
from gizquant_jax._core.matrix_view import View
from gizquant_jax._io import reading
from tests.support.helpers import EVERY, assert_same, dense, distance, gaussian, refusal, run
from tests.support.onnx_models import integers, model_of, runtime, session

SIZE = 32
"""Nearly all weights here are square and of this size, so that they share compiled programs."""
X = gaussian(3, SIZE, seed=9)
W = gaussian(SIZE, SIZE)
INTEGER_FORMATS = [n for n in EVERY if isinstance(gq.formats.parse_format(n), gq.formats.Integer)]


def slow_except(cases, quick):
    return [pytest.param(case, marks=[] if case in quick else pytest.mark.slow) for case in cases]


def value(name, data_type=TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, data_type, shape)


def saved(model, path, **options):
    onnx.save(model, path, **options)
    return path


def resaved(source, output, change=lambda weights: weights):
    gq.save(output, change(gq.load(source)), metadata_from=source)
    return output


def packed_names(path):
    return {name for name, entry in reading.read(path).entries.items() if entry.packed}


def assert_same_outputs(path, expected, tolerance=1e-5):
    for actual, reference in zip(session(path).run(None, {"x": X}), expected, strict=True):
        assert actual.dtype == reference.dtype
        assert distance(actual, reference) <= tolerance


class RandomModel:
    """A chain of layers that draw their tensors from the few names that are visible to them."""

    NAMES = ("codes", "codes", "other_codes", "scales", "other_scales", "zeros", "matrix")

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.counter = itertools.count()

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def tensor(self, name):
        if "codes" in name:
            return self.rng.integers(-8, 8, (SIZE, SIZE)).astype(np.int8)
        if "scales" in name:
            return self.rng.uniform(0.02, 0.06, SIZE).astype(np.float32)
        if name == "zeros":
            return self.rng.integers(-2, 3, SIZE).astype(np.int8)
        return (self.rng.standard_normal((SIZE, SIZE)) / 6).astype(np.float32)

    def add(self, nodes, op_type, *inputs, **attributes):
        output = f"t{next(self.counter)}"
        nodes.append(make_node(op_type, inputs, [output], **attributes))
        return output

    def decoded(self, nodes, codes, **attributes):
        inputs = [codes, self.pick("scales", "other_scales"), *self.pick([], ["zeros"])]
        return self.add(nodes, "DequantizeLinear", *inputs, **attributes)

    def layer(self, nodes, x, depth):
        kind = self.pick("decoded", "decoded", "dense", "gather", "function", "nbits", "branch")
        codes = self.pick("codes", "other_codes")
        if kind == "branch" and depth < 2:
            first = next(self.counter)
            branches = {}
            for key in ("then_branch", "else_branch"):
                last = next(self.counter)
                self.counter = itertools.count(first)  # Siblings repeat each other's names.
                branches[key] = self.branch(x, depth + 1)
                self.counter = itertools.count(max(last, next(self.counter)))
            return self.add(nodes, "If", self.pick("yes", "no"), **branches)
        if kind == "gather":
            rows = self.add(nodes, "Gather", codes, "ids")
            return self.add(nodes, "Add", x, self.decoded(nodes, rows, axis=1))
        if kind == "function":
            return self.add(nodes, "MatMul", x, codes, "scales", domain="local")
        if kind == "nbits":
            inputs = [x, "bytes", self.pick("scales", "other_scales")]
            inputs += self.pick([], ["", "", "scales"])
            sizes = {"K": SIZE, "N": SIZE, "bits": 4, "block_size": 32}
            return self.add(nodes, "MatMulNBits", *inputs, domain="com.microsoft", **sizes)
        weight = "matrix" if kind == "dense" else self.decoded(nodes, codes, axis=self.pick(0, 1))
        if self.pick(True, False):
            return self.add(nodes, "MatMul", x, weight)
        return self.add(nodes, "Gemm", x, weight, "scales", transB=self.pick(0, 1), beta=2.0)

    def branch(self, x, depth):
        shadowed = {self.pick(*self.NAMES) for _ in range(2)}
        constants = [numpy_helper.from_array(self.tensor(name), name) for name in sorted(shadowed)]
        nodes = []
        for _ in range(2):
            x = self.layer(nodes, x, depth)
        return helper.make_graph(nodes, "branch", [], [value(x)], constants)

    def build(self):
        constants = {name: self.tensor(name) for name in self.NAMES}
        constants |= {"yes": np.array(True), "no": np.array(False), "ids": np.array([5, 0, 9])}
        constants["last"] = self.tensor("matrix")  # So that there is always something to convert.
        constants["bytes"] = self.rng.integers(256, size=(SIZE, 1, 16), dtype=np.uint8)
        nodes, x = [], "x"
        for _ in range(5):
            x = self.layer(nodes, x, depth=0)
        nodes.append(make_node("MatMul", [x, "last"], ["y"]))
        decoded = self.decoded(nodes, "codes", axis=1)
        model = model_of(nodes, constants, X, opset=21)
        extra_outputs = [value(decoded), value("codes", TensorProto.INT8), value("scales")]
        model.graph.output.extend(output for output in extra_outputs if self.rng.random() < 0.3)
        body = [
            make_node("Constant", [], ["matrix"], value=numpy_helper.from_array(W / 6)),
            make_node("DequantizeLinear", ["codes", "scales"], ["decoded"]),
            make_node("Add", ["decoded", "matrix"], ["sum"]),
            make_node("MatMul", ["a", "sum"], ["b"]),
        ]
        opsets = [helper.make_opsetid("", 21)]
        inputs = ["a", "codes", "scales"]
        model.functions.append(helper.make_function("local", "MatMul", inputs, ["b"], body, opsets))
        model.opset_import.add(domain="local", version=1)
        return model


@pytest.mark.parametrize("seed", slow_except(range(60), range(12)))
@pytest.mark.sample(12)
@pytest.mark.slow
def test_random_graphs_with_shared_and_nested_tensors_keep_their_outputs(seed, tmp_path):
    model = RandomModel(seed).build()
    expected = session(model).run(None, {"x": X})
    (tmp_path / "in").mkdir()
    external = {"save_as_external_data": seed % 2, "convert_attribute": True}
    source = saved(model, tmp_path / "in" / "m.onnx", **external)

    same = resaved(source, tmp_path / "same.onnx")
    assert_same_outputs(same, expected, tolerance=0)
    assert_same(gq.load(same), gq.load(source))

    rng = np.random.default_rng(seed)

    def decode_some(weights):
        chosen = [name for name in sorted(packed_names(source)) if rng.random() < 0.5]
        return weights | {name: dense(weights[name]) for name in chosen}

    assert_same_outputs(resaved(source, tmp_path / "some.onnx", decode_some), expected)

    # Rounding changes the outputs, so that model is compared with its own dense form.
    run("convert", source, "-o", recoded := tmp_path / "recoded.onnx", "-f", "int8")
    assert_same_outputs(recoded, expected, tolerance=0.03)
    run("convert", recoded, "-o", decoded := tmp_path / "decoded.onnx", "-f", "dense")
    assert not packed_names(decoded)
    assert_same_outputs(decoded, session(recoded).run(None, {"x": X}))


def dequantized_product(**attributes):
    nodes = [
        make_node("DequantizeLinear", ["w", "s"], ["d"], **attributes),
        make_node("MatMul", ["x", "d"], ["y"]),
    ]
    constants = {"w": integers(np.int8, SIZE, SIZE), "s": gaussian(SIZE)}
    return model_of(nodes, constants, X)


def nbits_product(*more_inputs, domain="com.microsoft", **attributes):
    attributes |= {"K": SIZE, "N": SIZE, "block_size": 32, "domain": domain}
    node = make_node("MatMulNBits", ["x", "w", "s", *more_inputs], ["y"], **attributes)
    constants = {"w": integers(np.uint8, SIZE, 1, 16), "s": gaussian(SIZE, 1)}
    return model_of([node], constants, X)


def dense_product(op_type="MatMul", opset=21, **attributes):
    return model_of([make_node(op_type, ["x", "w"], ["y"], **attributes)], {"w": W}, X, opset)


def test_each_use_of_shared_codes_is_an_entry_and_they_stay_shared(tmp_path):
    model = dequantized_product()
    model.graph.node.append(make_node("DequantizeLinear", ["w", "s"], ["e"], axis=0))
    model.graph.node.append(make_node("Cast", ["w"], ["f"], to=TensorProto.FLOAT))
    model.graph.node.append(make_node("Neg", ["s"], ["g"]))
    model.graph.output.extend(map(value, "defg"))
    _, *expected = session(model).run(None, {"x": X})
    weights = gq.load(source := saved(model, tmp_path / "m.onnx"))
    assert weights.keys() == {"w", "w_1", "w_codes", "s"}
    actual = [dense(weights["w"]), dense(weights["w_1"]), weights["w_codes"], -weights["s"]]
    assert all(map(np.array_equal, actual, expected))
    assert len(onnx.load(resaved(source, tmp_path / "same.onnx")).graph.initializer) == 2

    doubled = resaved(source, tmp_path / "doubled.onnx", lambda w: w | {"s": 2 * w["s"]})
    _, *actual = session(doubled).run(None, {"x": X})
    assert all(map(np.array_equal, actual, [*expected[:3], 2 * expected[3]]))


@pytest.mark.parametrize("other_branch_takes", ["w", "v"])
def test_a_branch_that_shadows_a_weight(other_branch_takes, tmp_path):
    def branch(weight, *constants):
        nodes = [make_node("MatMul", ["x", weight], ["product"])]
        return helper.make_graph(nodes, "branch", [], [value("product")], constants)

    shadowing = branch("w", numpy_helper.from_array(-W, "w"))
    node = make_node(
        "If", ["yes"], ["h"], then_branch=shadowing, else_branch=branch(other_branch_takes)
    )
    nodes = [node, make_node("MatMul", ["h", "v"], ["g"]), make_node("MatMul", ["g", "w"], ["y"])]
    model = model_of(nodes, {"w": W, "v": W.T, "yes": np.array(True)}, X)
    source = saved(model, tmp_path / "m.onnx")
    assert np.array_equal(gq.load(source)["w_1"], -W)
    run("convert", source, "-o", output := tmp_path / "out.onnx", "-f", "int8")
    assert_same_outputs(output, [runtime(model, x=X)], tolerance=0.02)
    if other_branch_takes == "v":
        assert packed_names(output) == {"v", "w", "w_1"}
    else:
        assert packed_names(output) == {"v"}
        with pytest.raises(gq.GizquantError, match="'w_1': one branch shadows"):
            resaved(source, tmp_path / "new.onnx", lambda weights: weights | {"w_1": W})


def test_a_loop_s_input_that_shadows_a_weight_is_left_alone(tmp_path):
    body = helper.make_graph(
        [make_node("Identity", ["go"], ["again"]), make_node("MatMul", ["w", "w"], ["square"])],
        "body",
        [value("i", TensorProto.INT64, []), value("go", TensorProto.BOOL, []), value("w")],
        [value("again", TensorProto.BOOL), value("square")],
    )
    nodes = [
        make_node("MatMul", ["x", "w"], ["h"]),
        make_node("Loop", ["count", "", "start"], ["power"], body=body),
        make_node("MatMul", ["h", "power"], ["y"]),
    ]
    constants = {"w": W, "count": np.array(2), "start": W.T / 6}
    source = saved(model_of(nodes, constants, X), tmp_path / "m.onnx")
    run("convert", source, "-o", output := tmp_path / "out.onnx", "-f", "int8")
    expected = X @ dense(gq.load(output)["w"]) @ np.linalg.matrix_power(W.T / 6, 4)
    assert distance(runtime(output, x=X), expected) < 1e-5


@pytest.mark.parametrize(
    ("model", "word"),
    [
        (nbits_product(weight_prepacked=1), "weight_prepacked"),
        (nbits_product("", "s"), "g_idx"),
        (nbits_product("", "", "", "s"), "extra input 's'"),
        (nbits_product(shuffled=1), "shuffled"),
        (nbits_product(domain="vendor"), "vendor"),
        (dequantized_product(offset=1), "offset"),
        (dequantized_product(axis=1.0), "axis"),
        (dequantized_product(domain="vendor"), "vendor"),
        (dequantized_product(output_dtype=TensorProto.INT32), "output_dtype"),
        (dense_product(transB=1), "transB"),
        (dense_product("Gemm", activation="Relu"), "activation"),
    ],
    ids=lambda parameter: parameter if isinstance(parameter, str) else "",
)
def test_what_is_not_understood_is_refused_by_name(model, word, tmp_path):
    with pytest.raises(gq.GizquantError, match=f"m.onnx: 'w': .*{word}"):
        gq.load(saved(model, tmp_path / "m.onnx"))


def test_attributes_that_leave_the_weight_alone_go_along(tmp_path):
    source = saved(nbits_product(weight_prepacked=0, accuracy_level=1), tmp_path / "m.onnx")
    run("convert", source, "-o", output := tmp_path / "out.onnx", "-f", "int8")
    assert helper.get_node_attr_value(onnx.load(output).graph.node[0], "accuracy_level") == 1


def test_output_dtype_is_the_weight_s_dtype(tmp_path):
    model = dequantized_product(output_dtype=TensorProto.FLOAT)
    scales = gaussian(SIZE).astype(np.float16)
    model.graph.initializer[1].CopyFrom(numpy_helper.from_array(scales, "s"))
    source = saved(model, tmp_path / "m.onnx")
    assert gq.load(source)["w"].dtype == np.float32
    run("convert", source, "-o", output := tmp_path / "out.onnx", "-f", "dense")
    expected = X @ (integers(np.int8, SIZE, SIZE) * scales.astype(np.float32))
    assert distance(runtime(output, x=X), expected) < 1e-5


GEMM_FORMATS = ["int8", "int4:block_size=none", "int2"]


@pytest.mark.parametrize("opset", [9, 13, 17, 21])
@pytest.mark.parametrize("format", slow_except(GEMM_FORMATS, GEMM_FORMATS[:2]))
@pytest.mark.sample(5)
def test_a_gemm_converts_at_any_opset(opset, format, tmp_path):
    nodes = [
        make_node("Gemm", ["x", "a", "c"], ["h"], alpha=0.5, beta=-2.0),
        make_node("Softmax", ["h"], ["p"]),
        make_node("ReduceMean", ["p"], ["mean"]) if opset > 17 else
        make_node("ReduceMean", ["p"], ["mean"], axes=[0]),
        make_node("Transpose", ["p"], ["t"]),
        make_node("Gemm", ["t", "b", "mean"], ["y"], transA=1, transB=1),
    ]  # fmt: skip
    constants = {"a": W / 4, "b": W.T, "c": gaussian(3, 1)}
    source = saved(model_of(nodes, constants, X, opset), tmp_path / "m.onnx")
    run("convert", source, "-o", output := tmp_path / "out.onnx", "-f", format)
    assert packed_names(output) == {"a", "b"}
    weights = gq.load(output)
    decoded = constants | {name: dense(weights[name]) for name in "ab"}
    assert_same_outputs(output, [runtime(model_of(nodes, decoded, X, opset), x=X)])


def test_an_opset_is_not_raised_past_a_change_of_meaning(tmp_path):
    model = dense_product(opset=11)
    model.graph.node.append(make_node("Hardmax", ["y"], ["z"]))
    source = saved(model, tmp_path / "m.onnx")
    options = ["-o", tmp_path / "out.onnx", "-f", "int4:block_size=none"]
    assert "Hardmax" in refusal("convert", source, *options)


def random_integer_weight(scheme, dtype):
    """Without `encode`, which would compile for each set of options."""
    outline = scheme.abstract(View(W.shape, (0,)), dtype)
    rng = np.random.default_rng(0)
    leaves = {"codes": rng.integers(1 << 32, size=outline.codes.shape, dtype=np.uint32)}
    leaves["scales"] = rng.uniform(0.01, 0.02, outline.scales.shape).astype(scheme.scale_dtype)
    if scheme.zero_points:
        points = rng.integers(*scheme.limits, outline.zero_points.shape)
        leaves["zero_points"] = points.astype(outline.zero_points.dtype)
    return outline.replace(**leaves)


OPTIONS = [
    "zero_points=float",
    "zero_points=float:scale_dtype=float16",
    "zero_points=integer:block_size=16",
    "zero_points=none:block_size=256:scale_dtype=bfloat16",
    "zero_points=float:block_size=none",
    "zero_points=none:block_size=8:scale_dtype=float16",
]
SPELLINGS = [f"{format}:{options}" for format in INTEGER_FORMATS for options in OPTIONS]


@pytest.mark.parametrize(
    "format", slow_except(SPELLINGS, [f"uint8:{OPTIONS[0]}", f"int4:{OPTIONS[1]}"])
)
@pytest.mark.sample(7)
def test_onnxruntime_takes_what_we_write(format, tmp_path):
    scheme = gq.formats.parse_format(format)
    dtype = np.float16 if scheme.scale_dtype == "float16" else np.float32
    q, x = random_integer_weight(scheme, dtype), X.astype(dtype)
    model = model_of([make_node("MatMul", ["x", "w"], ["y"])], {"w": W.astype(dtype)}, x)
    source = saved(model, tmp_path / "m.onnx")
    gq.save(product := tmp_path / "product.onnx", {"w": q}, metadata_from=source)
    gq.save(alone := tmp_path / "alone.onnx", {"w": q})
    expected = dense(q)
    assert distance(runtime(product, x=x), x @ expected) < 3e-3
    assert distance(runtime(alone), expected) < 1e-3
    assert gq.load(alone)["w"].scheme.scale_dtype == scheme.scale_dtype


def test_fractional_zero_points_are_refused_where_onnxruntime_has_none(tmp_path):
    q = random_integer_weight(gq.formats.parse_format("uint8:zero_points=float"), np.float32)
    weights = {"w": q.replace(zero_points=q.zero_points + 0.5)}
    for source in (saved(dense_product(), tmp_path / "m.onnx"), None):
        with pytest.raises(gq.GizquantError, match=r"'w': .* no fractional zero points"):
            gq.save(tmp_path / "out.onnx", weights, metadata_from=source)


def test_what_could_not_be_read_back_is_not_written(tmp_path):
    vector = gq.formats.Integer(8).abstract(View((SIZE,), (0,)), np.float32)
    vector = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), vector)
    for tensor, word in [(vector, "only matrices"), (np.ones(3, jnp.float8_e4m3), "no type")]:
        with pytest.raises(gq.GizquantError, match=f"'w': .*{word}"):
            gq.save(tmp_path / "out.onnx", {"w": tensor})


def convolution(kernel, scales, **attributes):
    nodes = [
        make_node("DequantizeLinear", ["w", "s"], ["d"], **attributes),
        make_node("Conv", ["x", "d"], ["y"]),
    ]
    x = gaussian(1, 128, 3, 3)
    constants = {"w": integers(np.int8, 128, 128, kernel, kernel), "s": scales}
    return model_of(nodes, constants, x, opset=21 if attributes else 13), x


@pytest.mark.parametrize(
    ("scales", "attributes"),
    [(np.array(0.5, np.float32), {}), (gaussian(128, 4, 1, 1), {"axis": 1, "block_size": 32})],
)
def test_a_quantized_1_by_1_convolution_loads_at_about_its_size(scales, attributes, tmp_path):
    model, _ = convolution(1, scales, **attributes)
    q = gq.load(source := saved(model, tmp_path / "m.onnx"))["w"]
    assert q.nbytes < 1.1 * source.stat().st_size
    expected = gq.onnx.dequantize_linear(integers(np.int8, *q.shape), scales, **attributes)
    assert np.array_equal(dense(q), expected)


@pytest.mark.slow
def test_a_quantized_convolution_converts_to_blocks(tmp_path):
    model, x = convolution(2, np.array(0.5, np.float32))
    source = saved(model, tmp_path / "m.onnx")
    run("convert", source, "-o", output := tmp_path / "out.onnx", "-f", "int8")
    assert gq.load(output)["w"].shape == (128, 128, 2, 2)
    assert distance(runtime(output, x=x), runtime(model, x=x)) < 0.01
    run("convert", output, "-o", decoded := tmp_path / "dense.onnx", "-f", "dense")
    assert distance(runtime(decoded, x=x), runtime(output, x=x)) < 1e-5


def test_external_data_counts_as_the_source(tmp_path):
    options = {"save_as_external_data": True, "location": "w.safetensors"}
    source, data = (
        saved(dense_product(), tmp_path / "m.onnx", **options),
        tmp_path / "w.safetensors",
    )
    assert reading.read(source).files == (source, data)
    assert "source" in refusal("convert", source, "-o", data, "--overwrite")
    assert data.read_bytes() == W.tobytes()


@pytest.fixture
def ours(tmp_path):
    """A file of ours with a packed weight, and a dense one that was only copied."""
    nodes = [make_node("MatMul", ["x", "w"], ["h"]), make_node("Add", ["h", "bias"], ["y"])]
    model = model_of(nodes, {"w": W, "bias": gaussian(3, SIZE)}, X, opset=21)
    source = saved(model, tmp_path / "m.onnx")

    def write(name, format="int8"):
        run("convert", source, "-o", tmp_path / name, "-f", format)
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", ["w", "w_scales", "bias"])
@pytest.mark.parametrize("external", [False, True])
def test_a_flipped_bit_is_noticed(name, external, ours, monkeypatch):
    if external:
        monkeypatch.setattr("gizquant_jax._io.onnx.writer.EXTERNAL_FROM", 0)
        monkeypatch.setattr("gizquant_jax._io.onnx.editor._SMALLEST_EXTERNAL", 0)
    path = ours("out.onnx")
    [tensor] = [tensor for tensor in onnx.load(path).graph.initializer if tensor.name == name]
    file = path.with_name("out.onnx.data") if external else path
    data = bytearray(file.read_bytes())
    data[data.index(tensor.raw_data) + 5] ^= 1
    file.write_bytes(data)
    with pytest.raises(gq.GizquantError, match=f"out.onnx.*'{name}' does not match its checksum"):
        gq.load(path)
    output = path.with_name("again.onnx")
    assert "checksum" in refusal("convert", path, "-o", output, "-f", "int8")


def test_a_model_that_another_tool_edited_loads(ours, tmp_path):
    model = onnx.load(ours("out.onnx"))
    [bias] = [tensor for tensor in model.graph.initializer if tensor.name == "bias"]
    bias.raw_data = bytes(len(bias.raw_data))
    edited = saved(model, tmp_path / "edited.onnx")
    assert not gq.load(edited)["bias"].any()
    assert not gq.load(resaved(edited, tmp_path / "again.onnx"))["bias"].any()


def test_a_model_that_onnxruntime_optimized_loads(tmp_path):
    """Its optimizer fuses DequantizeLinear and MatMul, and gives the weight another name."""
    source = saved(dequantized_product(), tmp_path / "m.onnx")
    run("convert", source, "-o", path := tmp_path / "out.onnx", "-f", "int4")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(path, options)
    [(name, q)] = gq.load(tmp_path / "optimized.onnx").items()
    assert name != "w"
    assert np.array_equal(dense(q).T, dense(gq.load(path)["w"]))


def test_one_array_may_stand_for_two_of_a_graph_s_tensors(tmp_path):
    nodes = [make_node("MatMul", ["x", "a"], ["h"]), make_node("MatMul", ["h", "b"], ["y"])]
    source = saved(model_of(nodes, {"a": W, "b": W}, X), tmp_path / "m.onnx")
    tied = jnp.asarray(W.T)
    gq.save(output := tmp_path / "out.onnx", {"a": tied, "b": tied}, metadata_from=source)
    assert distance(runtime(output, x=X), X @ W.T @ W.T) < 1e-5
