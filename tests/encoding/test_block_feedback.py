"""Error feedback from only the diagonal blocks of a hessian."""

import functools

import jax
import numpy as np
import pytest

import gizquant_jax as gq
from gizquant_jax._formats.activations import keeps_codebook_in_int8, with_int8_codebook
from tests.support.helpers import ENCODED, NEEDS_NATIVE, assert_same, dense, distance, gaussian
from tests.support.vector_format import Pairs

OUTPUTS, INPUTS = 40, 320


def activations(tokens, inputs=INPUTS, seed=0):
    """Correlated inputs of unequal sizes. Each seed gives other tokens of the same kind."""
    shared = gaussian(tokens, 24, seed=10 + seed) @ gaussian(24, inputs, seed=1) / 3
    return (shared + gaussian(tokens, inputs, seed=100 + seed)) * np.exp(gaussian(inputs, seed=2))


def in_blocks(rows, size):
    """`[blocks, rows, size]`, with zeros past the last input."""
    padded = np.pad(np.float64(rows), [(0, 0), (0, -rows.shape[1] % size)])
    return padded.reshape(len(rows), padded.shape[1] // size, size).swapaxes(0, 1)


def block_hessians(x, size):
    return in_blocks(x, size).mT @ in_blocks(x, size) / max(len(x), 1)


def block_losses(q, w, hessians):
    """`[blocks, outputs]`."""
    errors = in_blocks(dense(q) - np.float64(w), hessians.shape[-1])
    return (errors @ hessians * errors).sum(axis=-1)


def output_error(q, w, x):
    return np.square(x @ (dense(q) - w).T).mean()


@pytest.mark.parametrize(
    "format",
    [
        *(name if name == "k4" else pytest.param(name, marks=pytest.mark.slow) for name in ENCODED),
        pytest.param("int4:block_size=none", marks=pytest.mark.slow),
        pytest.param("w4:group_size=48:rotation_size=64", marks=pytest.mark.slow),
        pytest.param(Pairs(), marks=pytest.mark.slow, id="pairs"),
    ],
)
@pytest.mark.sample(6)
def test_blocks_lower_the_error_on_unseen_tokens(format):
    scheme = gq.formats.parse_format(format)
    inputs = INPUTS if scheme.fallback(INPUTS) == scheme else 768
    w, hessians = gaussian(OUTPUTS, inputs), block_hessians(activations(2000, inputs), 256)
    # A zero hessian stands for plain rounding here, which saves compiling that.
    plain, q = (gq.encode(w, scheme, hessian=given) for given in (0 * hessians, hessians))
    unseen = activations(500, inputs, seed=1)
    assert output_error(q, w, unseen) < 0.7 * output_error(plain, w, unseen)


@pytest.mark.parametrize("format", ["q2", "q3", "q4", "q5", "q6"])
@pytest.mark.sample(2)
def test_int8_products_keep_a_codebook_that_feedback_chose_codes_for(format):
    w, hessians = gaussian(OUTPUTS, INPUTS), block_hessians(activations(2000), 128)
    plain, q = gq.encode(w, format), gq.encode(w, format, hessian=0 * hessians)
    assert keeps_codebook_in_int8(q)
    assert not keeps_codebook_in_int8(plain)
    whole_numbers, gain = with_int8_codebook(q)
    assert np.array_equal(np.float32(whole_numbers.codebook) * gain, np.float32(q.codebook))
    assert distance(dense(q), w) < 1.03 * distance(dense(plain), w)


@pytest.mark.parametrize("format", ["q4", pytest.param("uint4", marks=pytest.mark.slow)])
def test_no_block_of_a_row_gets_worse_and_a_zero_hessian_rounds_plainly(format):
    w = gaussian(OUTPUTS, INPUTS) * np.logspace(-20, 20, OUTPUTS, dtype=np.float32)[:, None]
    w[7] = 0
    plain = gq.encode(w, format, codebook=gq.formats.parse_format(format).feedback_codebook)
    # The second hessian offers so little that feedback often loses.
    for x in (activations(8), gaussian(300, INPUTS)):
        hessians = block_hessians(x, 128)
        losses = block_losses(gq.encode(w, format, hessian=hessians), w, hessians)
        plain_losses = block_losses(plain, w, hessians)
        assert (losses <= 1.001 * plain_losses).all()
        assert (losses < 0.99 * plain_losses).mean() > 0.5
    assert_same(gq.encode(w, format, hessian=0 * hessians), plain)


@NEEDS_NATIVE
@pytest.mark.parametrize(
    "format", ["q4", *(pytest.param(f"q{bits}", marks=pytest.mark.slow) for bits in (2, 3, 5, 6))]
)
def test_the_native_encoder_does_as_xla_does(format, monkeypatch):
    w = gaussian(OUTPUTS, INPUTS) * np.logspace(-20, 20, OUTPUTS, dtype=np.float32)[:, None]
    hessians = block_hessians(activations(500), 128)
    hessians[1] = 0
    encode = functools.partial(gq.encode, format=format, hessian=hessians)
    assert "gizquant_encode" in jax.jit(encode).lower(w).as_text()
    native = encode(w)
    monkeypatch.setenv("GIZQUANT_IMPLEMENTATION", "xla")
    by_xla = encode(w)
    # Where sums in another order change one code, the rest of that block changes too.
    assert np.mean(native.codes == by_xla.codes) > 0.95
    assert np.mean(native.scales == by_xla.scales) > 0.95


def test_blocks_of_any_size_give_what_they_have():
    w, x = gaussian(OUTPUTS, INPUTS), np.round(activations(256))  # Its sums are exact.
    hessians = block_hessians(x, 128)
    assert_same(gq.encode(w, hessian=block_hessians(x, 256)), gq.encode(w, hessian=hessians))
    hessians[:, :64, 64:] = hessians[:, 64:, :64] = 0
    assert_same(gq.encode(w, hessian=block_hessians(x, 64)), gq.encode(w, hessian=hessians))


@pytest.mark.slow
def test_each_matrix_of_a_stack_has_its_own_blocks():
    w = gaussian(2, OUTPUTS, INPUTS)
    hessians = np.stack([block_hessians(x, 128) for x in (activations(500), gaussian(9, INPUTS))])
    stacked = dense(gq.encode(w.mT, input_axes=1, stack_dims=1, hessian=hessians)).mT
    for index in range(2):
        alone = dense(gq.encode(w[index], hessian=hessians[index]))
        assert np.isclose(stacked[index], alone, atol=1e-5).mean() > 0.95


def test_no_array_is_as_large_as_a_whole_hessian():
    w, hessians = np.zeros((16, 8192), np.float32), np.zeros((64, 128, 128), np.float32)
    for format in ("q4", "t3"):
        program = jax.jit(gq.encode, static_argnums=1).lower(w, format, hessian=hessians).as_text()
        assert "128x128" in program and "8192x8192" not in program


@pytest.mark.parametrize(
    ("stack", "shape", "message"),
    [
        ((), (2, 128, 128), r"blocks of 128 .* shape \(3, 128, 128\)"),
        ((), (3, 64, 128), r"shape \(3, 128, 128\)"),
        ((), (3, 0, 0), r"shape \(320, 320\)"),
        ((3,), (3, 128, 128), r"shape \(3, 320, 320\)"),
        ((3,), (2, 3, 128, 128), r"shape \(3, 3, 128, 128\)"),
    ],
)
def test_other_shapes_are_refused(stack, shape, message):
    with pytest.raises(gq.GizquantError, match=message):
        gq.encode(np.ones((*stack, OUTPUTS, INPUTS)), hessian=np.ones(shape))


def mixture(params, x):
    """A stack of layers in a loop, and then three experts, of which the second gets no token."""
    x, _ = jax.lax.scan(lambda x, w: (x @ w, None), x, params["layers"])
    return jax.lax.ragged_dot(x, params["experts"], np.array([30, 0, len(x) - 30], np.int32))


def test_calibrate_measures_the_blocks_of_stacks_and_experts():
    params = {"layers": gaussian(2, INPUTS, INPUTS) / 18, "experts": gaussian(3, INPUTS, OUTPUTS)}
    x = activations(400)
    linears = gq.calibrate(mixture, params, [x], block_size=128)
    second = x @ params["layers"][0]
    last = second @ params["layers"][1]
    for name, inputs in {
        "layers": [x, second],
        "experts": [last[:30], last[:0], last[30:]],
    }.items():
        wanted = [block_hessians(rows, 128) for rows in inputs]
        assert distance(linears[name].hessian, wanted) < 1e-5
        assert linears[name].tokens.tolist() == list(map(len, inputs))

    experts = params["experts"]
    packed = dense(gq.quantize(params, {"experts": "q4"}, linears)["experts"])
    codebook = gq.formats.Codebook(4).feedback_codebook
    plain = dense(gq.encode(experts, input_axes=1, stack_dims=1, codebook=codebook))
    assert np.array_equal(packed[1], plain[1])
    exact = last @ experts[2]
    assert distance(last @ packed[2], exact) < 0.8 * distance(last @ plain[2], exact)


def test_blocks_of_few_tokens_do_no_harm():
    w, unseen = gaussian(OUTPUTS, INPUTS), activations(500, seed=1)
    plain = gq.encode(w)

    def encoded(x):
        return gq.Linear((1,), hessian=block_hessians(x, 128), tokens=len(x)).encode(w, "q4")

    for tokens in (1, 4, 16, 64, 256):
        error = output_error(encoded(activations(tokens)), w, unseen)
        assert error <= (1 if tokens < 64 else 0.5) * output_error(plain, w, unseen)
        assert_same(encoded(gaussian(tokens, INPUTS, seed=3)), plain)  # This is all noise.
    with pytest.raises(gq.GizquantError, match="NaN or infinite"):
        encoded(np.full((4, INPUTS), np.nan))


@pytest.mark.parametrize("block_size", [0, -128, 128.0])
def test_calibrate_refuses_other_block_sizes(block_size):
    with pytest.raises(gq.GizquantError, match="`block_size` is a positive integer"):
        gq.calibrate(mixture, {}, [activations(4)], block_size=block_size)
