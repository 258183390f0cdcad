"""What holds for every format: error, size, degenerate input, shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gizquant_jax as gq
from gizquant_jax._core.matrix_view import View
from gizquant_jax._ops import coding
from tests.support.helpers import (
    CODEBOOKS,
    ENCODED,
    EVERY,
    FAMILIES,
    assert_same,
    dense,
    distance,
    formats_of,
    gaussian,
    squared_error,
    temporaries,
    weight,
)

# The most squared error on a Gaussian, and the bits a weight at 256 x 256 without any codebook.
PROMISED = {
    **{"q2": (0.117, 2.125), "q3": (0.033, 3.125), "q4": (0.0088, 4.125), "q5": (0.0023, 5.125)},
    **{"q6": (0.0006, 6.125), "q7": (0.00016, 7.125), "q8": (0.00004, 8.125)},
    **{"f8": (0.0008, 8.125), "bf16": (3e-6, 16), "f16": (5e-8, 16)},
    **{"w3": (0.03, 3.625), "w4": (0.00531, 4.625), "w5": (0.002, 5.625), "w6": (0.0006, 6.625)},
    **{
        "int8_tensorwise": (6e-5, 8.125),
        "k4": (0.00536, 4.5),
        "k5": (0.0014, 5.5),
        "k6": (0.00034, 6.5625),
    },
    **{"q4_0": (0.0074, 4.5), "q5_0": (0.0019, 5.5), "q5_1": (0.0015, 6), "q8_0": (3e-5, 8.5)},
    **{"iq4_nl": (0.006, 4.5), "iq4_xs": (0.0062, 4.25)},
    **{"int2": (0.14, 3), "int4": (0.0074, 5), "int8": (3e-5, 9)},
    **{"uint2": (0.14, 3.25), "uint4": (0.0066, 5.25), "uint8": (3e-5, 9.25)},
    **{"q4_1": (0.0062, 5), "q2_k": (0.088, 2.625), "q3_k": (0.0239, 3.4375)},
    **{"affine": (0.007, 5), "nf4": (0.0073, 4.5), "bnb_fp4": (0.0135, 4.5)},
    **{"mxfp4": (0.013, 4.25), "nvfp4": (0.007, 4.625)},
    **{"fp8": (0.00058, 8.25), "mxfp8": (0.00072, 8.25)},
    **{"t2": (0.075, 2.125), "t3": (0.0195, 3.125), "t4": (0.0052, 4.125)},
    **{"t5": (0.00135, 5.125), "t6": (0.00039, 6.125)},
}


@pytest.mark.parametrize("format", ENCODED)
def test_error_and_size_are_as_promised(format, tmp_path):
    q, (error, bits) = weight(format, 256), PROMISED[format]
    assert (q.format, q.shape, q.dtype) == (format, (256, 256), np.float32)
    assert squared_error(q, gaussian(256, 256)) <= error
    assert q.nbytes == bits * 256 * 256 / 8 + (0 if q.codebook is None else q.codebook.nbytes)
    gq.save(path := tmp_path / "w.safetensors", {"w": q})
    assert 0 < path.stat().st_size - q.nbytes < 1000
    assert_same(gq.load(path), {"w": q})


@pytest.mark.parametrize("format", ENCODED)
def test_degenerate_rows_stay_finite(format):
    w = gaussian(256, 256)
    w[:6] = np.array([0, -0.0, 1e-38, 1e-30, 0, 3])[:, None]
    w[4, 7] = 2
    decoded = dense(gq.encode(w, format))
    assert np.isfinite(decoded).all() and not decoded[:2].any()
    assert np.abs(decoded[2:4]).max() < 1e-20
    # A spike and a constant row are far from the Gaussian that a format is made for.
    assert max(distance(decoded[row], w[row]) for row in (4, 5)) ** 2 < 4 * PROMISED[format][0]
    assert not dense(gq.encode(0 * w, format)).any()


@pytest.mark.parametrize("format", ENCODED)
@pytest.mark.sample(9)
def test_any_scale_has_the_usual_error_or_is_refused(format):
    held = []
    for scale in (1e-20, 1e-9, 1e-6, 0.02, 1e5, 1e9, 1e20):
        w = gaussian(256, 256) * np.float32(scale)
        try:
            q = gq.encode(w, format)
        except gq.GizquantError as error:
            assert "cannot hold" in str(error)
        else:
            held.append(scale)
            assert squared_error(q, w) < 1.3 * PROMISED[format][0], scale
    has_halves = format == "f16" or isinstance(gq.formats.FORMATS[format], gq.formats.GGML)
    assert 0.02 in held and (1e9 not in held if has_halves else len(held) == 7)


def spoiled_weights():
    for bad in (np.nan, np.inf, -np.inf):
        w = gaussian(256, 256)
        w[3, 5] = bad
        yield w


@pytest.mark.parametrize("format", ENCODED)
@pytest.mark.sample(9)
def test_nan_is_refused_or_unchecked_stays_visible(format, monkeypatch):
    for w in spoiled_weights():
        with pytest.raises(gq.GizquantError, match="NaN or infinite"):
            gq.encode(w, format)
    # This is what happens under `jit`, but by the programs that are already compiled.
    monkeypatch.setattr(coding, "_check_range", lambda *_: None)
    for w in spoiled_weights():
        assert not np.isfinite(dense(gq.encode(w, format))[3, 5])


@pytest.mark.parametrize("format", ["q4", "int4", "mxfp4"])
def test_under_jit_nan_stays_visible(format):
    through = jax.jit(lambda w: gq.decode(gq.encode(w, format)))
    for w in spoiled_weights():
        assert not np.isfinite(through(w)[3, 5])


@pytest.mark.parametrize("format", EVERY)
@pytest.mark.sample(7)
def test_xla_s_linear_equals_the_decoded_product(format):
    q = weight(format, 256)
    # One token has a decoder of its own. More of them decode as `decode` does, in any format.
    for tokens in (1, 17) if format in FAMILIES else (1,):
        x = gaussian(tokens, 256, seed=1)
        assert distance(gq.linear(x, q, "xla"), x @ dense(q).T) < 1e-5


@pytest.mark.parametrize("format", FAMILIES)
def test_every_layout_holds_the_same_weight(format):
    q = weight(format, 256)
    tiled = gq.relayout(q, "gpu")
    assert np.array_equal(dense(tiled), dense(q))
    assert_same(gq.relayout(gq.relayout(tiled, "tpu"), "cpu"), q)


@pytest.mark.parametrize(
    ("format", "shape", "nbytes"),
    [
        ("q4", (1, 100), 16 * 66 + 16),
        ("q3", (17, 576), 32 * 5 * 50 + 8),
        ("q4", (50257, 100), 50272 * 66 + 16),
        ("f8", (17, 896), 32 * 7 * 130),
        ("w4", (17, 576), 32 * (768 // 2 + 768 // 16 + 4) + 64),
        ("int4", (17, 100), 32 * (64 + 4 * 4)),
        ("uint4", (1, 2688), 16 * 84 * (16 + 4 + 1)),
        ("q5_0", (17, 576), 32 * 20 * 22),
        ("k4", (1100, 256), 1104 * 144),
    ],
)
@pytest.mark.sample(2)
def test_ragged_shapes_work_and_report_their_padding(format, shape, nbytes):
    w, x = gaussian(*shape), gaussian(2, shape[1], seed=1)
    q = gq.encode(w, format)
    assert squared_error(q, w) < 1.5 * PROMISED[format][0]
    for implementation in (None, "xla"):
        assert distance(gq.linear(x, q, implementation), x @ dense(q).T) < 1e-5
    assert q.bits_per_weight == 8 * nbytes / w.size


UNUSUAL_OPTIONS = [
    "q3:mirrored=false",
    "w4:correction_dtype=float16:group_dtype=float32",
    "int4:block_size=none:scale_dtype=float16",
    "uint4:zero_points=float:scale_dtype=bfloat16",
    "affine:code_bits=3:block_size=16:zero_points=packed",
]
OTHER_WIDTHS = {"q3", "q5", "q6", "q7", "w5", "w6", "k5", "q5_0", "q5_1", "int2", "uint8"}
"""Each differs from another format in nothing but its width."""
TAKE_A_KEY = [name for name in formats_of(gq.formats.ScalarFormat) if name in ENCODED]


@pytest.mark.parametrize(
    "format", [*(f for f in TAKE_A_KEY if f not in OTHER_WIDTHS), *UNUSUAL_OPTIONS]
)
@pytest.mark.sample(4)
def test_stochastic_rounding_is_unbiased(format):
    """Each row draws by itself, so copies of a row are that many draws."""
    rows = gaussian(4, 256)
    rows[1], rows[2], rows[3, 5] = np.abs(rows[1]) + 3, -np.abs(rows[2]), 40
    copies = np.repeat(rows, 1024, axis=0)
    decoded = np.asarray(
        jax.jit(gq.fake_quantize, static_argnums=1)(copies, format, key=jax.random.key(0))
    )
    for row, draws in zip(rows, decoded.reshape(4, 1024, 256), strict=True):
        covariance = np.cov(draws.T) / 1024
        squared_bias = np.square(draws.mean(axis=0, dtype=float) - row).sum()
        # Chance alone gives it the covariance's trace on average, give or take 1.4 of its norm.
        by_chance = np.trace(covariance) + 8 * np.linalg.norm(covariance)
        assert squared_bias < by_chance + 1e-12 * np.square(row).sum()
    usual_error, _ = PROMISED[format.partition(":")[0]]
    assert distance(decoded[:1024], copies[:1024]) ** 2 < 9 * usual_error


def test_k4_on_the_wrong_width_names_axis_and_remedy():
    with pytest.raises(gq.GizquantError, match=r"axis 1 of \[16, 320\] has 320; use q5_0"):
        gq.encode(gaussian(16, 320), "k4")


@pytest.mark.parametrize("format", FAMILIES)
def test_huge_activations_are_summed_in_float32(format):
    q = weight(format, 256)
    half = np.zeros((1, 256), np.float16)
    half[0, :32] = 3000
    single = np.eye(1, 256, dtype=np.float32) * 1e5
    for x in (half, single):
        assert distance(gq.linear(x, q), x.astype("f4") @ dense(q).T) < 1e-5


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_weights_keep_their_dtype(dtype):
    w = jnp.asarray(0.02 * gaussian(32, 256), dtype)
    q = gq.encode(w, "q4")
    assert gq.decode(q).dtype == gq.linear(w[:2], q).dtype == dtype
    assert squared_error(q, w) < 0.0088


@pytest.mark.parametrize("shape", [(), (300,), (0, 128), (4, 0), (2, 3, 5, 7)])
def test_any_shape_comes_back(shape):
    w = gaussian(*shape)
    assert distance(gq.decode(gq.encode(w, "q8")), w) < 0.02


@pytest.mark.parametrize("format", CODEBOOKS[::3])
def test_any_sorted_codebook_works(format):
    w, width = gaussian(32, 256), int(format[1])
    lopsided = np.sort(gq.codebook.gaussian(width) + 0.01)
    q = gq.encode(w, format, codebook=lopsided)
    assert q.codebook.shape == (2**width,) and squared_error(q, w) < 1.5 * PROMISED[format][0]
    assert distance(gq.linear(w[:1], q), w[:1] @ dense(q).T) < 1e-5
    with pytest.raises(gq.GizquantError, match="sort"):
        gq.encode(w, format, codebook=lopsided[::-1])


def test_xla_keeps_one_token_products_in_computations_of_their_own():
    """In one computation, a model's products would take memory by their square to compile."""
    product = jax.jit(lambda x, q: gq.linear(x, q, "xla"))
    assert " conditional(" in product.lower(gaussian(1, 256), weight("q4")).compile().as_text()


@pytest.mark.parametrize("format", FAMILIES)
@pytest.mark.sample(2)
def test_temporaries_do_not_grow_with_the_rows(format):
    def sizes(rows):
        w = jax.ShapeDtypeStruct((rows, 2048), "float32")
        q = jax.eval_shape(lambda w: gq.encode(w, format), w)
        return temporaries(lambda w: gq.encode(w, format), w), q

    (small, _), (large, q) = sizes(512), sizes(5120)
    assert large < 2 * small + q.nbytes
    for tokens in (1, 16):
        by_xla = temporaries(lambda x, q: gq.linear(x, q, "xla"), gaussian(tokens, 2048), q)
        assert by_xla < 4 * q.size / 10


@pytest.mark.parametrize(
    "use",
    [
        lambda q: q.astype("float32"),
        lambda q: q.reshape(-1),
        lambda q: q[0],
        lambda q: q * 2,
        lambda q: jnp.ones(128) + q,
        lambda q: np.ones(128) * q,
    ],
)
def test_using_a_weight_as_an_array_names_the_remedy(use):
    q = gq.formats.parse_format("q4").abstract(View((16, 128), (1,)), "float32")
    with pytest.raises(gq.GizquantError, match=r"is no array.*fuse"):
        use(q)
    assert not hasattr(q, "astype")
