"""Packing, tiles, rotations and codebooks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gizquant_jax as gq
from gizquant_jax import codebook, formats, rotation, rowblocks, tiles
from gizquant_jax._core import packing
from tests.support import oracle
from tests.support.helpers import dense, distance, gaussian, weight

seeds = st.integers(0, 2**31)


@pytest.mark.parametrize("width", [2, 3, 4, 5, 6, 7, 8, 16])
@settings(max_examples=5)
@given(seed=seeds)
def test_codes_take_exactly_their_bits_where_the_docs_say(width, seed):
    codes = np.random.default_rng(seed).integers(1 << width, size=(256, 32), dtype=np.uint32)
    words = jax.jit(packing.pack, static_argnums=1)(codes, width)
    assert words.nbytes * 8 == codes.size * width
    assert np.array_equal(jax.jit(packing.unpack, static_argnums=1)(words, width), codes)
    assert np.array_equal(oracle.codes_of(tiles.to_tiles(np.asarray(words)), width), codes.T)


@given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 4))
def test_tile_order_is_a_permutation(stack, slabs, row_blocks):
    words = np.arange(stack * slabs * row_blocks * 64).reshape(stack, 4 * slabs, 16 * row_blocks)
    assert np.array_equal(tiles.from_tiles(tiles.to_tiles(words)), words)


def test_a_lane_finds_all_its_values_in_its_own_words():
    places = set()
    for g, q in np.ndindex(8, 4):
        lane_values = [(tiles.tile_row(g, j), tiles.tile_col(q, j)) for j in range(8)]
        codes = np.zeros((128, 16), np.uint32)
        codes[[col for _, col in lane_values], [row for row, _ in lane_values]] = 15
        stored = np.asarray(tiles.to_tiles(packing.pack(jnp.array(codes), 4)))
        assert set(np.nonzero(stored)[2]) == {4 * g + q, 32 + 4 * g + q}
        places |= set(lane_values)
    assert len(places) == 256


@given(seeds)
def test_rotate_is_the_butterfly_after_the_signs(seed):
    v = gaussian(128, seed=seed)
    expected = (v * rotation.signs()).reshape([2] * 7)
    for axis in range(7):
        low, high = np.split(expected, 2, axis)
        expected = np.concatenate([low + high, low - high], axis)
    assert distance(rotation.rotate(v), expected.ravel() / np.sqrt(128)) < 1e-6
    assert distance(rotation.unrotate(rotation.rotate(v)), v) < 1e-6


def test_the_regular_rotation_is_a_kronecker_power():
    h4 = np.array([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]]) / 2
    assert np.array_equal(rotation.regular_hadamard(), np.kron(np.kron(h4, h4), np.kron(h4, h4)))


def test_host_weights_take_inputs_as_int8_rows_gives_them():
    q, x = weight("w4"), gaussian(3, 256, seed=1)
    codes, scales = map(np.asarray, gq.int8_rows(x))
    y = codes @ rowblocks.host_weights(q).T * scales * np.asarray(q.scale)
    assert distance(y, x @ dense(q).T) < 0.015


@pytest.mark.parametrize("bits", range(2, 9))
def test_host_value_is_the_codebook_s_own_value(bits):
    codes = np.arange(1 << bits)
    for values in (codebook.gaussian(bits), np.sort(gaussian(1 << bits))):
        assert np.array_equal(rowblocks.host_value(bits, codes, values), values)
    assert rowblocks.host_value(bits, 0) == codebook.gaussian(bits)[0]
    assert rowblocks.host_value("f8", 0x38, values) == 1
    with pytest.raises(gq.GizquantError, match="integers from 0"):
        rowblocks.host_value(bits, -1)


def test_host_value_gives_the_levels_of_other_formats():
    assert rowblocks.host_value("int2", np.arange(4)).tolist() == [0, 1, -2, -1]
    assert rowblocks.host_value("nf4", [0, 7, 15]).tolist() == [-1, 0, 1]
    assert rowblocks.host_value("mxfp4", [7, 15]).tolist() == [6, -6]
    assert rowblocks.host_value("bf16", 0x3F80) == 1


def test_k_value_refuses_a_place_outside_the_row_block():
    block = rowblocks.k_packed(bytes(144), 1, "k4")
    for row, col in [(16, 0), (0, 256)]:
        with pytest.raises(gq.GizquantError, match="outside"):
            rowblocks.k_value("k4", block, row, col, 1)


def test_the_gaussian_books_are_max_s():
    assert np.allclose(codebook.gaussian(2)[2:], [0.4528, 1.510], atol=1e-3)
    assert np.allclose(codebook.gaussian(3)[4:], [0.2451, 0.7560, 1.344, 2.152], atol=1e-3)


@pytest.mark.parametrize("width", [2, 4, 6])
def test_a_fitted_book_has_converged(width):
    samples = gaussian(2_000_000)
    book = codebook.fit(samples, width)
    cells = np.searchsorted(np.asarray(codebook.thresholds(book)), samples)
    errors = [
        np.mean((levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, samples)] - samples) ** 2)
        for levels in (book, codebook.gaussian(width))
    ]
    assert np.allclose(np.bincount(cells, samples - book[cells]), 0, atol=0.05)
    assert errors[0] < 1.02 * errors[1]
    assert len(codebook.thresholds(book)) % 16 == 0


def test_formats_by_name_and_number():
    for spelling, name in [
        ("Q4_K", "k4"),
        (4, "q4"),
        ("4", "q4"),
        (18, "f8"),
        ("asym_w4a8_int8", "w4"),
        ("BF16", "bf16"),
    ]:
        assert formats.parse_format(spelling).name == name
    assert [formats.parse_format(name).id for name in ("bf16", "f16", "f8", "k4", "k6")] == [
        16,
        17,
        18,
        20,
        22,
    ]
    assert formats.parse_format("int4:block_size=64") == formats.Integer(4, block_size=64)
    assert formats.is_k("k6") and not formats.is_k("q4") and not formats.is_format("q9")
    assert formats.k_format_of("Q6_K").name == "k6" and formats.k_format_of("Q8_0") is None
    with pytest.raises(gq.GizquantError, match="did you mean int4"):
        formats.parse_format("itn4")


def test_a_row_block_decodes_by_the_docs():
    rows = gaussian(5, 128)
    block = rowblocks.packed(rows, "f8")
    leaves = {
        "codes": np.frombuffer(block.codes, "<u4").reshape(1, 8, 64),
        "scales": oracle.bfloat16(np.frombuffer(block.scales, "<u2")).reshape(1, 16),
    }
    decoded = oracle.matrix_of({"format": "f8"}, leaves, rotation.signs())
    assert distance(decoded[:5], rows) < 0.04 and not decoded[5:].any()
    assert (np.abs(oracle.e4m3(oracle.codes_of(leaves["codes"], 8)))[:5].max(axis=1) == 448).all()


def test_every_e4m3_byte_has_its_value():
    codes = np.arange(256)
    assert np.array_equal(rowblocks.host_value("f8", codes), oracle.e4m3(codes), equal_nan=True)
