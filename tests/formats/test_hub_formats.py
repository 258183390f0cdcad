"""The formats that hold the hub's checkpoints: affine, the tables and the floats in blocks."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gizquant_jax as gq
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats import affine, unpacked
from gizquant_jax._formats.base import ScaleSpec
from gizquant_jax._formats.levels import CustomLevels
from gizquant_jax._formats.registry import spell
from gizquant_jax._formats.scalar import ScalarFormat
from tests.support import oracle
from tests.support.helpers import (
    DATA,
    NEEDS_NATIVE,
    assert_same,
    dense,
    distance,
    gaussian,
    random_weight,
    squared_error,
)

VARIANTS = [
    "affine",
    "affine:code_bits=2:block_size=16:zero_points=packed:scale_dtype=float16",
    "affine:code_bits=5:block_size=24:zero_points=integer:scale_dtype=bfloat16",
    "affine:code_bits=7:block_size=none:zero_points=none:rotation_size=64",
    "nf4:block_size=4",
    "mxfp4",
    "nvfp4",
    "fp8:block_size=none:scale_dtype=bfloat16:element=e5m2",
    "mxfp8",
]


@pytest.mark.parametrize("format", VARIANTS)
def test_a_file_decodes_as_the_docs_say(format, tmp_path):
    q = random_weight(format, 20, 200)
    assert spell(q.scheme) == format
    if q.codebook is not None:
        q = q.replace(codebook=jnp.asarray(gaussian(16)))  # A file's table need not be sorted.
    gq.save(path := tmp_path / "w.safetensors", {"w": q})
    assert distance(dense(q), oracle.decode(path, "w")) < 2e-7
    assert_same(gq.load(path), {"w": q})


def from_rows(format, codes, **scale_arrays):
    scheme, view = gq.formats.parse_format(format), View(codes.shape, (1,))
    return unpacked.from_rows(scheme, view, np.dtype("float32"), codes, scale_arrays)


@pytest.mark.parametrize(("element", "levels"), [("e4m3", oracle.e4m3), ("e5m2", oracle.e5m2)])
def test_every_8_bit_float_is_exact(element, levels):
    """Each row holds one code, so that nothing larger hides a subnormal."""
    codes = np.zeros((256, 128), np.uint8)
    codes[:, 0] = np.arange(256)
    q = from_rows(f"fp8:element={element}", codes, scales=np.ones((256, 1), np.float32))
    with np.errstate(invalid="ignore"):  # Some of the NaNs signal.
        wanted = levels(codes[:, 0])
    np.testing.assert_array_equal(dense(q)[:, 0], wanted)


def test_every_e8m0_scale_is_exact():
    """The least is a subnormal float32, though twice it is not. The greatest byte is NaN."""
    exponents = np.arange(256, dtype=np.uint8)[:, None]
    codes = np.where(exponents < 128, 4, 2) * np.eye(1, 128, dtype=np.uint8)  # The levels 2 and 1.
    q = from_rows("mxfp4:block_size=128", codes, scales=exponents)
    wanted = (oracle.e2m1(codes) * oracle.e8m0(exponents))[:, 0]
    np.testing.assert_array_equal(dense(q)[:, 0], wanted)
    assert not q.scheme.is_finite(q)


def bits_held(scheme):
    view = View((4096, 11008), (1,))
    return gq.formats.parse_format(scheme).abstract(view, "float32").bits_per_weight


@pytest.mark.parametrize("bits", range(2, 9))
def test_integers_take_at_most_a_tenth_more_than_gptq_s_file(bits):
    for block_size in (16, 32, 64, 128, 1024, None):
        in_file = bits + (16 + bits) / (block_size or 11008)
        assert bits_held(affine.integers(bits, block_size, "float16", True)) < 1.1 * in_file


@pytest.mark.parametrize(
    ("format", "in_file"),
    [
        ("nf4", 4 + 8 / 64 + 32 / 64 / 256),  # With double quantization.
        ("nvfp4", 4.5),
        ("mxfp4", 4.25),
        ("fp8", 8),
        ("affine:code_bits=2:block_size=32:scale_dtype=float16", 3),
    ],
)
def test_the_others_take_at_most_a_tenth_more_than_their_files(format, in_file):
    assert in_file <= bits_held(format) < 1.1 * in_file


def test_integers_stay_onnx_s_types_where_they_can():
    assert spell(affine.integers(4, 128, "float16", True)).startswith("uint4:")
    assert spell(affine.integers(3, 128, "float16", True)).startswith("affine:")


@pytest.mark.parametrize(
    ("format", "complaint"),
    [
        ("affine:code_bits=9", "code_bits"),
        ("affine:zero_points=float", "zero_points"),
        ("affine:zero_points=packed:block_size=128", "divides 64"),
        ("affine:zero_points=packed:code_bits=5", "at most 4 bits"),
        ("affine:rotation_size=128", "power of 4"),
        ("nf4:block_size=0", "block_size"),
        ("mxfp4:scale_dtype=int8", "scale_dtype"),
        ("fp8:element=e3m4", "element"),
    ],
)
def test_a_wrong_option_is_named(format, complaint):
    with pytest.raises(gq.GizquantError, match=complaint):
        gq.formats.parse_format(format)


def test_a_table_takes_a_user_s_codebook_in_any_unit():
    w, codebook = gaussian(32, 256), 1e-3 * gq.codebook.gaussian(4)
    assert squared_error(gq.encode(w, "nf4", codebook=codebook), w) < 0.008
    with pytest.raises(gq.GizquantError, match="own codebook"):
        gq.encode(w, "nf4:scale_dtype=float8_e4m3fn", codebook=codebook)


def with_outlier_row(*shape):
    w = 0.02 * gaussian(*shape)
    w[..., -1, :] *= 100
    return w


def assert_one_tensor_scale(q, w):
    """It is the least power of two at which the largest scale and level reach the peak."""
    peaks = np.abs(w).max(axis=(-2, -1), keepdims=True)
    wanted = np.broadcast_to(2 ** np.ceil(np.log2(peaks / (448 * 6))), q.tensor_scale.shape)
    np.testing.assert_array_equal(q.tensor_scale, wanted)
    assert (np.float32(q.scales) >= 0).all() and squared_error(q, w) < 0.02


def test_nvfp4_has_one_scale_for_each_matrix_in_any_number_of_chunks():
    w = with_outlier_row(2, 2048, 512) * np.float32([1, 1e-6])[:, None, None]
    assert_one_tensor_scale(jax.vmap(functools.partial(gq.encode, format="nvfp4"))(w), w)


def test_nvfp4_has_one_scale_in_shards_and_with_any_rounding():
    w, mesh = with_outlier_row(64, 256), jax.make_mesh((4,), ("model",))
    with jax.set_mesh(mesh):
        sharded = gq.encode(jax.device_put(w, jax.P("model")), "nvfp4")
    assert_one_tensor_scale(jax.device_get(sharded), w)
    assert_one_tensor_scale(gq.encode(w, "nvfp4", key=jax.random.key(0)), w)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8:block_size=none", VARIANTS[1]])
@pytest.mark.sample(1)
def test_a_hessian_lowers_the_error_of_the_outputs(format):
    w = 0.02 * gaussian(64, 256)
    x = gaussian(1024, 32, seed=1) @ gaussian(32, 256, seed=2) + gaussian(1024, 256, seed=3)
    plain, q = gq.encode(w, format), gq.encode(w, format, hessian=x.T @ x / len(x))
    assert distance(x @ dense(q).T, x @ w.T) < 0.6 * distance(x @ dense(plain).T, x @ w.T)
    if format == "nvfp4":
        assert_one_tensor_scale(q, w)


def test_they_pass_through_export_and_orbax(tmp_path):
    import orbax.checkpoint as ocp

    weights = {name: random_weight(name, 20, 200) for name in ("affine", "mxfp4", "nvfp4")}
    exported = jax.export.export(jax.jit(lambda weights: weights))(weights)
    assert_same(jax.export.deserialize(exported.serialize()).call(weights), weights)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "weights", weights)
        checkpointer.wait_until_finished()
        template = jax.tree.map(jnp.zeros_like, weights)
        assert_same(checkpointer.restore(tmp_path / "weights", template), weights)


@dataclasses.dataclass(frozen=True)
class Cubes(gq.formats.Integer):
    """Other levels than its parent has promised the kernels."""

    def computed_levels(self, msb_aligned_codes):
        return super().computed_levels(msb_aligned_codes) ** 3

    def apply_factors(self, level, scale):
        return level * scale + 1


def test_a_subclass_that_decodes_otherwise_takes_no_fast_path():
    q, x = random_weight(Cubes(), 20, 200), gaussian(1, 200)
    assert (q.scheme.decoding.levels, q.scheme.decoding.factors) == (CustomLevels(), None)
    assert distance(gq.linear(x, q), x @ dense(q).T) < 1e-5
    renamed = type("Renamed", (gq.formats.Integer,), {"name": "renamed"})
    assert renamed().decoding == gq.formats.Integer().decoding
    with pytest.raises(gq.GizquantError, match="derive it from Format"):
        type("Repacked", (gq.formats.Integer,), {"pack": None})


@NEEDS_NATIVE
def test_a_user_s_table_with_scales_runs_natively():
    @dataclasses.dataclass(frozen=True)
    class Powers(ScalarFormat):
        name, bits, group_size, nearest_codes = "powers", 3, 64, None
        scale_specs = property(lambda _: {"scales": ScaleSpec(jnp.float16, 2)})

        def table(self, codebook):
            return jnp.array([-27, -9, -3, -1, 1, 3, 9, 27], jnp.float32)

    q, x = random_weight(Powers(), 20, 200), gaussian(1, 200)
    assert distance(gq.linear(x, q, "native"), x @ dense(q).T) < 2e-6


def test_the_golden_file_opens_whole(tmp_path):
    """It is never written again. Beside it is each weight's product with a vector."""
    wanted = json.loads((DATA / "golden" / "products-hub.json").read_text())
    found = gq.load(DATA / "golden" / "v1-hub.safetensors")
    assert {name: spell(q.scheme) for name, q in found.items()} == {name: name for name in wanted}
    for name, q in found.items():
        assert distance(dense(q) @ gaussian(q.shape[1]), wanted[name]) < 1e-5, name
    gq.save(tmp_path / "copy.safetensors", found)
    assert_same(gq.load(tmp_path / "copy.safetensors"), found)
