"""The two promises: programs and files of a release keep working. And imports point one way."""

import ast
import graphlib
import json
import pickle
import re
import tomllib

import jax
import pytest

import gizquant_jax as gq
from gizquant_jax.cli import main
from tests.support.helpers import DATA, EVERY, ROOT, assert_same, dense, distance, gaussian
from tests.support.public_api import public_names

LAYERS = [
    "__init__ errors",
    "_core",
    "tiles rotation codebook",
    "_formats",
    "_trees pallas",
    "_backends",
    "_encoding",
    "_ops",
    "_attention _tracing _io rowblocks formats",
    "_transforms onnx",
    "torch",
    "models",
    "training",
    "_params_trees",
    "_convert _save_load",
    "cli",
    "__main__",
]


def public_words():
    yield from (f"format {name}" for name in EVERY)
    for name, command in main.commands.items():
        yield from (f"gizquant {name} {' '.join(option.opts)}" for option in command.params)
        for option in command.params:
            yield from (f"gizquant {name} {negation}" for negation in option.secondary_opts)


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


def test_a_weight_passes_between_processes():
    q = one_golden_weight_of_each_class()["q4"]
    data = pickle.dumps(q)
    assert_same(pickle.loads(data), q)
    assert b"gizquant_jax._ops.operators" in data  # Which gives the other process `@`.


def test_every_format_has_a_golden_weight():
    files = (DATA / "golden").glob("v1*.safetensors")
    tensors = [tensor for file in files for tensor in gq.load(file).values()]
    assert {q.format for q in tensors if isinstance(q, gq.Quantized)} == set(EVERY)


PACKAGE = ROOT / "gizquant_jax"


def modules():
    """Each module's file, by its name within the package."""
    paths = {path.relative_to(PACKAGE): path for path in PACKAGE.rglob("*.py")}
    paths |= {path.relative_to(ROOT): path for path in ROOT.glob("pallas/**/*.py")}
    return {
        ".".join(name.with_suffix("").parts).removesuffix(".__init__"): path
        for name, path in paths.items()
    }


def run_time_nodes(node):
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    yield node
    for child in ast.iter_child_nodes(node):
        yield from run_time_nodes(child)


def imports_in(path, known):
    """Our modules that a file imports, also within functions."""
    for node in run_time_nodes(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("gizquant_jax"):
            parent = node.module.partition(".")[2]
            for alias in node.names:
                child = f"{parent}.{alias.name}".lstrip(".")
                yield child if child in known else parent or "__init__"


def test_imports_point_one_way():
    files = modules()
    graph = {name: set(imports_in(path, files)) for name, path in files.items()}
    graphlib.TopologicalSorter(graph).prepare()  # It raises for a cycle.
    heights = {name: height for height, layer in enumerate(LAYERS) for name in layer.split()}
    edges = {(name.split(".")[0], other.split(".")[0]) for name in graph for other in graph[name]}
    assert len(edges) > 50
    assert [(a, b) for a, b in edges if a != b and heights[b] >= heights[a]] == []


def test_the_layout_shows_what_is_private():
    unmarked = {name.split(".")[0] for name in modules() if not name.startswith("_")}
    assert unmarked - set(gq.__all__) == {"cli", "errors", "pallas", "torch"}


def test_every_package_is_installed():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = [name for name, path in modules().items() if path.name == "__init__.py"]
    full_names = {f"gizquant_jax.{name}".removesuffix(".__init__") for name in packages}
    assert set(settings["tool"]["setuptools"]["packages"]) == full_names


def test_no_test_imports_another():
    imports = re.compile(r"(?m)^\s*(?:from|import) (tests\S*)")
    found = {
        name for path in ROOT.glob("tests/**/*.py") for name in imports.findall(path.read_text())
    }
    assert found and {name for name in found if not name.startswith("tests.support")} == set()
