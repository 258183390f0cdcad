"""The `Decoding` record is the only thing that code outside `_formats/` asks a format."""

import ast
import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gizquant_jax as gq
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats.levels import CustomLevels
from tests.support.helpers import EVERY, ROOT, distance, gaussian

CODES = np.random.default_rng(0).integers(16, size=(256, 16))
SCALES = np.random.default_rng(1).choice([0.5, 1, 1.5], size=(2, 16))
ROTATION = np.kron(np.eye(2), gq.rotation.signed_hadamard())
CODEBOOK = np.arange(1.0, 9.0)
LEVELS = np.concatenate([CODEBOOK, -CODEBOOK])[CODES]
BY_INPUT = SCALES.repeat(128, axis=0)


def test_only_the_formats_of_gizml_with_block_scales_are_scaled():
    scaled = [name for name in EVERY if gq.formats.FORMATS[name].scaled]
    assert scaled == [*(f"q{bits}" for bits in range(2, 9)), "f8"]


def test_a_rotation_is_known_by_its_entries():
    def kind_of(matrix):
        return type("Rotated", (gq.formats.Float8,), {"rotation": matrix})().decoding.rotation.kind

    assert kind_of(gq.rotation.signed_hadamard().copy()) == "signed"
    assert kind_of(gq.rotation.regular_hadamard(16).copy()) == "regular"
    assert kind_of(gq.rotation.hadamard(128)) == "sylvester"
    assert kind_of(-gq.rotation.signed_hadamard()) == "other"


OVERRIDES = {
    "table": (lambda self, codebook: codebook * codebook, LEVELS * abs(LEVELS) * BY_INPUT),
    "levels": (
        lambda self, codebook, codes: (codes >> 28).astype(jnp.float32),
        CODES * BY_INPUT,
    ),
    "factors": (lambda self, read, group: (read("scales") ** 2,), LEVELS * BY_INPUT**2),
    "apply_factors": (lambda self, level, scale: level * scale + 1, LEVELS * BY_INPUT + 1),
}


@pytest.mark.parametrize("step", OVERRIDES)
@pytest.mark.slow
def test_a_step_that_a_subclass_of_q4_overrides_is_followed(step):
    method, rotated = OVERRIDES[step]
    subclass = dataclasses.make_dataclass(
        "Own", [], bases=(gq.formats.Codebook,), namespace={step: method}, frozen=True
    )
    scheme = subclass(4)
    assert scheme.decoding.levels == CustomLevels()
    leaves = {
        "codes": jax.jit(scheme.pack)(CODES),
        "scales": jnp.asarray(SCALES, jnp.bfloat16),
        "codebook": jnp.asarray(CODEBOOK, jnp.bfloat16),
    }
    q, x = scheme.from_leaves(leaves, View((16, 256), (1,)), "float32", "cpu"), gaussian(1, 256)
    for implementation in (None, "xla"):
        assert distance(gq.linear(x, q, implementation), x @ ROTATION.T @ rotated) < 1e-5


def test_a_subclass_of_q4_encodes_by_its_own_search():
    @dataclasses.dataclass(frozen=True)
    class Fixed(gq.formats.Codebook):
        def fit_scales(self, values, fixed_leaves, importance):
            return {"scales": jnp.full((len(values), 1), 3, jnp.bfloat16)}

    q = gq.encode(gaussian(16, 128), Fixed(4))
    assert q.scheme == Fixed(4) and (np.asarray(q.scales, np.float32) == 3).all()


def subclasses_of(cls):
    for subclass in cls.__subclasses__():
        yield subclass.__name__
        yield from subclasses_of(subclass)


def class_tests_in(source, families):
    """Uses of `isinstance`, `issubclass` and patterns on these classes, and `type` of a format."""
    for node in ast.walk(ast.parse(source)):
        called = ast.unparse(node.func) if isinstance(node, ast.Call) else None
        if called in ("isinstance", "issubclass") or isinstance(node, ast.MatchClass):
            classes = ast.unparse(node.args[1] if called else node.cls)
            if families.intersection(re.findall(r"\w+", classes)):
                yield ast.unparse(node)
        elif called == "type" and ast.unparse(node.args[0]).endswith("scheme"):
            yield ast.unparse(node)


def test_nothing_outside_the_formats_asks_for_a_format_s_or_a_weight_s_class():
    families = {*subclasses_of(gq.Format), *subclasses_of(gq.Quantized)}
    sample = "isinstance(q, int | m.W4Weight)\ntype(q.scheme)\nmatch scheme:\n case W4(): pass"
    assert len(list(class_tests_in(sample, families))) == 3
    paths = [*(ROOT / "gizquant_jax").rglob("*.py"), *(ROOT / "pallas").rglob("*.py")]
    outside = [path for path in paths if "_formats" not in path.relative_to(ROOT).parts]
    found = {path: list(class_tests_in(path.read_text(), families)) for path in outside}
    assert {path: tests for path, tests in found.items() if tests} == {}
