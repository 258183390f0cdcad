"""The two promises: programs and files of a release keep working. And imports point one way."""

import ast
import inspect
import json
import types

import jax
import pytest

import gizquant_jax as gq
from gizquant_jax.cli import main
from tests.helpers import DATA, EVERY, ROOT, assert_same, dense, distance, gaussian

MEMBERS = {
    "Quantized": (
        "T bits_per_weight format input_axes leaves mT nbytes ndim replace shape size stack"
    ),
    "Format": "code_dtype id name scaled",
    "models.Model": "apply logits with_params",
}
LAYERS = [
    "errors",
    "_core",
    "tiles rotation codebook",
    "_formats",
    "_trees pallas",
    "_backends",
    "_encoding",
    "_ops",
    "_tracing _io rowblocks formats",
    "_transforms onnx",
    "models",
    "_convert",
    "cli",
    "__main__",
]


def described(name, value):
    if not callable(value):
        return f"{name} = {value}" if type(value) is int else name
    if value in (gq.Quantized, gq.Format, gq.GizquantError, gq.DenseWarning):
        return name
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
    ]
    return f"{name}{inspect.Signature(parameters)}"


def public_names(module=gq, prefix=""):
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, types.ModuleType):
            yield from public_names(value, f"{name}.")
        else:
            yield described(prefix + name, value)
            for member in MEMBERS.get(prefix + name, "").split():
                yield described(f"{prefix}{name}.{member}", getattr(value, member))


def public_words():
    yield from (f"format {name}" for name in EVERY)
    for name, command in main.commands.items():
        yield from (f"gizquant {name} {' '.join(option.opts)}" for option in command.params)


def test_public_names_and_signatures():
    """Lines may be added to api.txt. A line may change only by gaining an optional argument."""
    assert sorted([*public_names(), *public_words()]) == (DATA / "api.txt").read_text().splitlines()


@pytest.mark.parametrize("name", ["v1.safetensors", "v1-shards", "v1.gguf", "v1.onnx"])
def test_golden_files_open_whole(name, tmp_path):
    """These files are never written again. Beside them is each tensor's product with a vector."""
    wanted = json.loads((DATA / "golden" / "products.json").read_text())[name]
    found = gq.load(DATA / "golden" / name)
    assert found.keys() == wanted.keys()
    for key, tensor in found.items():
        values = dense(tensor) if isinstance(tensor, gq.Quantized) else tensor
        assert distance(values @ gaussian(values.shape[-1]), wanted[key]) < 1e-5, key
    gq.save(tmp_path / name, found)
    assert_same(gq.load(tmp_path / name), found)


def one_golden_weight_of_each_class():
    weights = {q.format: q for q in gq.load(DATA / "golden" / "v1.safetensors").values()}
    return {k: weights[k] for k in ("q4", "f8", "bf16", "w4", "int8_tensorwise", "k4", "uint4")}


def test_a_golden_exported_program_runs():
    weights, x = one_golden_weight_of_each_class(), gaussian(1, 256)
    program = jax.export.deserialize(bytearray((DATA / "golden" / "v1.exported").read_bytes()))
    products = program.call(x, weights)
    for format, q in weights.items():
        assert distance(products[format], x @ dense(q).T) < 1e-5, format


def test_a_golden_orbax_checkpoint_restores():
    import orbax.checkpoint as ocp

    weights = one_golden_weight_of_each_class()
    template = jax.tree.map(jax.numpy.zeros_like, weights)
    with ocp.StandardCheckpointer() as checkpointer:
        assert_same(checkpointer.restore(DATA / "golden" / "v1-orbax", template), weights)


def test_every_format_has_a_golden_weight():
    assert {q.format for q in gq.load(DATA / "golden" / "v1.safetensors").values()} == set(EVERY)


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("gizquant_jax"):
            yield from (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)


def test_imports_point_one_way():
    heights = {name: height for height, layer in enumerate(LAYERS) for name in layer.split()}
    package, against = ROOT / "gizquant_jax", set()
    for top in (path for path in package.iterdir() if path.stem in heights):
        for path in top.rglob("*.py") if top.is_dir() else [top]:
            others = set(imports_in(path)) - {top.stem, "__version__"}
            against |= {
                (top.stem, other) for other in others if heights[other] >= heights[top.stem]
            }
    assert against == set()
    modules = [*package.glob("*.py"), *(path.parent for path in package.glob("*/__init__.py"))]
    assert {path.stem for path in modules} - set(heights) == {"__init__"}
