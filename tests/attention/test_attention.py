"""What `gq.attention` gives, by the native kernels and by XLA."""

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies

import gizquant_jax as gq
from tests.support.attention import (
    ERRORS,
    FORMATS,
    empty_for,
    exact_attention,
    in_pieces,
    sequence,
    step,
)
from tests.support.helpers import NEEDS_NATIVE, assert_same, distance, gaussian

IMPLEMENTATIONS = [pytest.param("native", marks=NEEDS_NATIVE), "xla"]
TOKENS, PIECE = 600, 150
"""More pages than one task or one step of a loop takes, and a last page that is not full."""


def test_the_oracle_is_jax_s_attention():
    q, k, v = sequence(20)
    wanted = jax.jit(
        lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True, local_window_size=(4, 0))
    )
    assert distance(exact_attention(q, k, v, window=5), wanted(q, k, v)) < 1e-6


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("format", FORMATS)
def test_any_cutting_gives_attention_and_the_same_cache(format, implementation):
    q, k, v = sequence(TOKENS)
    wanted = exact_attention(q, k, v)
    first_cache, _ = in_pieces(q, k, v, format, [PIECE] * 4, implementation=implementation)

    @hypothesis.settings(max_examples=4)
    @hypothesis.given(strategies.lists(strategies.integers(0, TOKENS), max_size=6))
    @hypothesis.example([1, 3, 5, 63, 64, 65, 67, 69, 128, 599])
    def check(cuts):
        # One piece stays whole, so that all cuttings are padded to it.
        ends = sorted({*cuts, *range(0, 451, PIECE), TOKENS} - set(range(301, 450)))
        cache, y = in_pieces(q, k, v, format, np.diff(ends), implementation=implementation)
        assert distance(y, wanted) < ERRORS[format]
        assert distance(y[:, -1], wanted[:, -1]) < 1.3 * ERRORS[format]
        assert_same([cache.pages, cache.exact], [first_cache.pages, first_cache.exact])

    check()


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(("format", "window"), [("float32", 70), ("q8", 3)])
def test_options_and_odd_sizes(format, window, implementation):
    q, k, v = sequence(300, batch=2, query_heads=6, size=41, value_size=24)
    options = {
        "scale": 0.4,
        "window": window,
        "soft_cap": 3.0,
        "sinks": np.float32([2, -1, 0, 5, -np.inf, 1]),
    }
    _, y = in_pieces(q, k, v, format, [200, 99, 1], implementation=implementation, **options)
    assert distance(y, exact_attention(q, k, v, **options)) < ERRORS[format]


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("format", ["q8", "q4"])
def test_keys_with_an_offset_and_outlier_channels(format, implementation):
    """As Qwen's. The offset turns slowly, as under a rotary embedding."""
    q, k, v = sequence(TOKENS)
    angles = np.arange(TOKENS)[:, None] / 400
    k[..., :3] *= 20
    k[..., 3], k[..., 19] = k[..., 3] + 30 * np.cos(angles), k[..., 19] + 30 * np.sin(angles)
    q[..., [0, 1, 2, 3, 19]] /= 20
    _, y = in_pieces(q, k, v, format, [PIECE] * 4, implementation=implementation)
    assert distance(y, exact_attention(q, k, v)) < ERRORS[format]


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_query_sees_its_first_and_latest_tokens_exact(implementation):
    q, k, v = sequence(TOKENS)
    for position, is_exact in [(3, True), (4, False), (TOKENS - 65, False), (TOKENS - 64, True)]:
        q[:, -1] = 20 * k[:, position].repeat(2, axis=1)  # It then attends to that token alone.
        _, y = in_pieces(q, k, v, "q4", [PIECE] * 4, implementation=implementation)
        assert (distance(y[:, -1], v[:, position].repeat(2, axis=1)) < 0.004) == is_exact


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_sequences_of_unequal_length_and_what_lies_past_them(implementation):
    q, k, v = sequence(140, batch=3)
    cache, lengths = empty_for(k, v, "float32", 1000), np.zeros(3, int)
    cache.pages[:] = np.nan  # Nothing may be read from a page that was never written.
    wanted = exact_attention(q, k, v)
    for counts in np.array([[70, 3, 0], [70, 0, 66]]):
        piece = (
            np.stack([part[row, start : start + 70] for row, start in enumerate(lengths)])
            for part in (q, k, v)
        )
        cache, y = step(cache, *piece, counts, implementation=implementation)
        for row, (start, count) in enumerate(zip(lengths, counts, strict=True)):
            found = np.asarray(y)[row]
            np.testing.assert_allclose(found[:count], wanted[row, start : start + count], atol=1e-5)
            assert not found[count:].any()
        lengths += counts
    assert cache.lengths.tolist() == [140, 3, 66]

    # Under `jit`, a count that cannot be spoils its own sequence and no other.
    cache, y = step(
        cache, q[:, :70], k[:, :70], v[:, :70], np.array([1, 71, -1]), implementation=implementation
    )
    assert np.isnan(y).all(axis=(1, 2, 3)).tolist() == [False, True, True]


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("format", ["q8", "q4"])
def test_a_nan_or_a_full_cache_shows(format, implementation):
    q, k, v = sequence(TOKENS)
    options = {"implementation": implementation}
    full, _ = in_pieces(q, k, v, format, [PIECE] * 4, **options)
    assert np.isnan(
        step(full, q[:, :PIECE], k[:, :PIECE], v[:, :PIECE], np.array([1]), **options)[1]
    ).all()
    k[0, 100, 0, 5] = v[0, 200, 1, 7] = np.nan
    assert np.isnan(in_pieces(q, k, v, format, [PIECE] * 4, **options)[1][0, -1, :, 7]).all()


def test_refusals():
    q, k, v = sequence(5)
    empty = gq.KVCache.empty(1, 8, 2, 32)
    cache = empty.append(k, v)
    for call, message in [
        (lambda: cache.append(k, v), "10 tokens would pass the cache's 8"),
        (lambda: jax.jit(gq.KVCache.append)(empty, *sequence(9)[1:]), "9 tokens would pass"),
        (lambda: cache.append(k.swapaxes(1, 2), v), r"keys of \[1, 2, 2, 32\]"),
        (lambda: cache.append(k, v, counts=[6]), "from 0 to the 5"),
        (lambda: cache.append(k, v, counts=1), "for each of 1"),
        (lambda: cache.grown(4), "cannot shrink"),
        (lambda: cache.partition_specs(jax.P(None, "x")), "by batch and by heads"),
        (lambda: gq.KVCache.empty(1, 8, 2, 32, "q5"), "one of"),
        (lambda: gq.KVCache.empty(1, 0, 2, 32), "`length`"),
        (lambda: gq.attention(q, empty), "the cache that `append` returns"),
        (lambda: gq.attention(q[:, :, :3], cache), "a multiple of 2"),
        (lambda: gq.attention(q, cache, window=0), "`window`"),
        (lambda: gq.attention(q, cache, soft_cap=0), "`soft_cap`"),
        (lambda: gq.attention(q, cache, sinks=gaussian(2)), "`sinks`"),
        (lambda: gq.attention(q, cache, implementation="pallas"), "no Pallas kernel"),
        (lambda: jax.grad(lambda k: gq.attention(q, empty.append(k, v)).sum())(k), "no derivative"),
    ]:
        with pytest.raises(gq.GizquantError, match=message):
            call()
