"""What is special about t2 to t6. The tests over every format cover the rest."""

import functools
import itertools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType

import gizquant_jax as gq
from gizquant_jax._core.matrix_view import View
from gizquant_jax._formats import trellis_search
from gizquant_jax._formats.registry import spell
from gizquant_jax._formats.trellis import Trellis
from tests.support import trellis_oracle
from tests.support.helpers import (
    DATA,
    NEEDS_NATIVE,
    assert_same,
    dense,
    distance,
    formats_in,
    gaussian,
    random_weight,
    refusal,
    run,
    squared_error,
    weight,
)

WIDTHS = range(2, 7)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "format", ["t3", "t4", "exl3:width=5", *map(slow, ["t2", "t5", "t6", "exl3:codebook=mcg"])]
)
def test_any_bits_decode_as_the_manual_says(format):
    q = random_weight(format, 100, 150)
    assert distance(dense(q), trellis_oracle.decode(q)) < 1e-6
    tiled = gq.relayout(q, "gpu")
    assert np.array_equal(trellis_oracle.decode(tiled), trellis_oracle.decode(q))


def test_the_golden_file_opens_whole(tmp_path):
    """It is never written again. Beside it is each weight's product with a vector."""
    wanted = json.loads((DATA / "golden" / "products-trellis.json").read_text())
    found = gq.load(DATA / "golden" / "v1-trellis.safetensors")
    assert [spell(found[name].scheme) for name in wanted] == list(wanted)
    for name, q in found.items():
        assert distance(gq.linear(gaussian(100), q), wanted[name]) < 1e-5, name
    gq.save(tmp_path / "copy.safetensors", found)
    assert_same(gq.load(tmp_path / "copy.safetensors"), found)


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_step_for_kernels_gives_the_manual_s_windows(bits):
    scheme = Trellis(bits)
    ring = np.random.default_rng(0).integers(0, 1 << 32, (8, bits), np.uint32)
    words = [np.roll(ring[:, -1], 1), *ring.T]
    wanted = trellis_oracle.windows_of(ring.reshape(1, 1, -1), bits, scheme.level_kind.window)
    # Strands 0 to 7 have the upper rows at their first four places, and the lower at the next.
    by_place = wanted.reshape(2, 8, 2, 4, 2).transpose(3, 0, 2, 4, 1).reshape(32, 8)
    assert np.array_equal(
        [scheme.level_kind.window_at(words, place, bits) for place in range(32)], by_place
    )
    assert scheme.level_kind.hash.multiplier % (1 << bits) == 0


def test_the_search_finds_the_best_ring_that_closes_as_its_own_does():
    bits, window, places = 2, 5, 7
    levels, targets = np.round(100 * gaussian(1 << window)), np.round(100 * gaussian(40, places))
    found = jax.jit(trellis_search.search, static_argnums=(2, 3))(targets, levels, bits, 3)

    def windows(codes):
        return (16 * np.roll(codes, 2, -1) + 4 * np.roll(codes, 1, -1) + codes) % (1 << window)

    every_ring = windows(np.array(list(itertools.product(range(4), repeat=places))))
    regrets = []
    for target, ring in zip(targets, windows(np.asarray(found)), strict=True):
        errors = np.square(levels[every_ring] - target).sum(axis=1)
        closes_alike = every_ring[:, -1] % 8 == ring[-1] % 8
        assert np.square(levels[ring] - target).sum() == errors[closes_alike].min()
        regrets.append(errors[closes_alike].min() - errors.min())
    assert np.mean(np.equal(regrets, 0)) > 0.3  # By chance, the seam would be right in 1 of 8.


@NEEDS_NATIVE
@pytest.mark.slow
def test_xla_s_encoder_writes_the_native_one_s_bytes(monkeypatch):
    w = gaussian(70, 130)
    assert "gizquant_viterbi" in jax.jit(lambda w: gq.encode(w, "t3")).lower(w).as_text()
    native = gq.encode(w, "t3")
    monkeypatch.setenv("GIZQUANT_IMPLEMENTATION", "xla")
    by_xla = gq.encode(w, "t3")
    # Targets may differ in their last bit between two programs, and so may a rare ring.
    assert np.mean(native.codes == by_xla.codes) > 0.95
    assert squared_error(by_xla, w) == pytest.approx(squared_error(native, w), 1e-3)


@pytest.mark.parametrize("bits", WIDTHS)
def test_576_is_not_padded(bits):
    q = Trellis(bits).abstract(View((576, 576), (1,)), "float32")
    assert q.padded == (576, 576) and bits < q.bits_per_weight <= bits + 0.06


def test_uneven_matrices_have_no_more_than_the_usual_error():
    rng = np.random.default_rng(0)
    spread = np.exp(gaussian(256, 1, seed=1) + gaussian(1, 256, seed=2))
    cases = [
        gaussian(256, 256) * spread,
        rng.standard_t(2, (256, 256)),
        np.eye(256),
        np.ones((256, 256)),
        gaussian(256, 2) @ gaussian(2, 256, seed=1),
    ]
    errors = [squared_error(gq.encode(np.float32(w), "t4"), w) for w in cases]
    assert max(errors[:2]) < 0.0055 and max(errors) < 0.015, errors


def outlier_columns(count, factor):
    """A weight whose outlier columns meet activations that are as much smaller."""
    sizes = np.ones(256, np.float32)
    sizes[np.random.default_rng(count).choice(256, count, replace=False)] = factor
    return gaussian(256, 256) * sizes, gaussian(256, 256, seed=1) / sizes


def low_rank(rank, noise):
    w = gaussian(256, rank, seed=1) @ gaussian(rank, 256, seed=2) / np.float32(np.sqrt(rank))
    return w + noise * gaussian(256, 256), np.eye(256)


@pytest.mark.parametrize("bits", [4, slow(2), slow(3), slow(5), slow(6)])
@pytest.mark.sample(1)
def test_uneven_weights_multiply_as_well_as_in_the_codebook_of_their_width(bits):
    blocks = np.repeat(np.float32([1e-6, 1]), 128)
    cases = {
        "a large column": outlier_columns(1, 300),
        "a huge column": outlier_columns(1, 1e6),
        "several large columns": outlier_columns(6, 50),
        "small columns": outlier_columns(3, 1e-3),
        "small blocks": (gaussian(256, 256) * blocks, gaussian(256, 256, seed=1) / blocks),
        "rank 1": low_rank(1, 0.1),
        "rank 3": low_rank(3, 0),
        "a large mean": (1 + gaussian(256, 256) / 10, np.eye(256)),
    }
    for kind, (w, x) in cases.items():
        trellis, codebook = (dense(gq.encode(w, f"{family}{bits}")) for family in "tq")
        assert distance(x @ trellis.T, x @ w.T) < 1.1 * distance(x @ codebook.T, x @ w.T), kind


def correlated_inputs(tokens, inputs):
    mixing = gaussian(inputs, inputs, seed=3) * np.logspace(0, -2, inputs, dtype="f4")[:, None]
    return gaussian(tokens, inputs, seed=4) @ mixing


@pytest.mark.parametrize("format", ["t4", slow("t2")])
def test_feedback_lowers_the_layer_s_error(format):
    w, x = gaussian(256, 256), correlated_inputs(2048, 256)

    def loss(q):
        return distance(x @ dense(q).T, x @ w.T) ** 2

    assert loss(gq.encode(w, format, hessian=x.T @ x)) < 0.5 * loss(weight(format, 256))
    for useless in (np.zeros((256, 256)), -np.eye(256)):
        error = squared_error(gq.encode(w, format, hessian=useless), w)
        assert error < 1.02 * squared_error(weight(format, 256), w)


@pytest.mark.slow
def test_ragged_stacks_with_inputs_first_take_importance_and_hessians():
    w, x = gaussian(2, 1100, 130), gaussian(3, 1100, seed=1)
    importance = np.where(np.arange(1100) % 4, 0.01, 1)
    for options in ({}, {"importance": importance}, {"hessian": np.diag(importance)}):
        q = gq.encode(w, "t3", input_axes=1, **options)
        errors = np.square(dense(q) - w).mean(axis=(0, 2))
        assert q.padded == (192, 1152) and errors[::4].mean() < (0.009 if options else 0.0195)
        assert distance(gq.linear(x, q), np.einsum("ti,eio->teo", x, dense(q))) < 1e-5


def test_weights_near_the_end_of_float32_are_refused():
    with pytest.raises(gq.GizquantError, match="cannot hold"):
        gq.encode(gaussian(256, 256) * np.float32(5e37), "t4")


def test_a_key_is_refused():
    with pytest.raises(gq.GizquantError, match="t4 has no stochastic rounding"):
        gq.encode(gaussian(64, 64), "t4", key=jax.random.key(0))


def test_int8_activations_take_half_a_block():
    q, x = random_weight("t4", 100, 150), gaussian(3, 150)
    assert 1e-3 < distance(gq.linear(x, q, activations="int8"), x @ dense(q).T) < 0.012


def test_gradients_reach_both_scales_through_products_and_lookups():
    q, x, ids = random_weight("t4", 100, 150), gaussian(3, 150), np.array([99, 3])
    scales = {name: q.leaves[name].astype("float32") for name in ("row_scales", "column_scales")}
    unscaled = trellis_oracle.matrix_of(trellis_oracle.levels_of(q), np.ones(128), np.ones(192), 64)

    def model(w):
        return jnp.square(x @ w.T).mean() + 1000 * jnp.square(w[ids]).mean()

    def by_oracle(scales):
        return model((unscaled * scales["row_scales"].T * scales["column_scales"])[:100, :150])

    found = jax.jit(jax.grad(lambda scales: gq.fuse(model)(q.replace(**scales))))(scales)
    wanted = jax.jit(jax.grad(by_oracle))(scales)
    assert max(distance(found[name], wanted[name]) for name in scales) < 1e-5


@pytest.mark.parametrize("layout", ["cpu", slow("gpu")])
def test_lookups_and_slices_under_fuse(layout):
    q, x = gq.relayout(random_weight("t3", 320, 100), layout), gaussian(2, 100)

    def model(w, few, many):
        return w.at[few].get(mode="fill", fill_value=7), w[many], x @ w[64:192].T

    arguments = np.array([319, 0, 400, 77]), np.arange(100) * 3
    found = jax.jit(gq.fuse(model, strict=True))(q, *arguments)
    wanted = jax.jit(model)(np.float32(trellis_oracle.decode(q)), *arguments)
    assert max(map(distance, found, wanted)) < 1e-5


def test_a_product_with_a_slice_that_cuts_a_block_warns():
    q, x = random_weight("t4", 100, 150), gaussian(3, 150)
    with pytest.warns(gq.DenseWarning, match="whole blocks of outputs"):
        found = jax.jit(gq.fuse(lambda w: x @ w[10:74].T))(q)
    assert distance(found, x @ dense(q)[10:74].T) < 1e-5


def test_a_lookup_decodes_only_the_blocks_of_its_rows():
    q = Trellis(4).abstract(View((1 << 16, 512), (1,)), "float32")
    lookup = jax.jit(gq.fuse(lambda w, ids: w[ids])).lower(q, np.zeros(16, np.int32))
    assert lookup.compile().memory_analysis().temp_size_in_bytes < q.size / 4


@pytest.mark.parametrize(
    ("axis_type", "spec"),
    [
        (AxisType.Explicit, P(None, "m")),
        (AxisType.Auto, P("m", None)),
        slow(AxisType.Explicit, P("m", None)),
        slow(AxisType.Auto, P(None, "m")),
    ],
)
def test_shards_multiply_and_decode_by_themselves(axis_type, spec):
    mesh, whole = jax.make_mesh((4,), ("m",), (axis_type,)), random_weight("t3", 256, 256)
    q = jax.device_put(whole, gq.partition_specs(whole, NamedSharding(mesh, spec)))
    x, y, w = gaussian(3, 256), gaussian(2, 256), trellis_oracle.decode(whole)
    with jax.set_mesh(mesh):
        program = jax.jit(lambda q: (gq.linear(x, q), y @ q, gq.decode(q))).lower(q).compile()
        assert max(map(distance, program(q), (x @ w.T, y @ w, w))) < 1e-5
    assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_encoding_and_lookups_under_a_mesh(axis_type):
    mesh, whole = jax.make_mesh((4,), ("m",), (axis_type,)), weight("t4", 256)
    by_rows = NamedSharding(mesh, P("m"))
    ids = np.arange(64) * 4
    with jax.set_mesh(mesh):
        encoded = gq.encode(jax.device_put(gaussian(256, 256), by_rows), "t4")
        q = jax.device_put(whole, gq.partition_specs(whole, by_rows))
        split = {"out_sharding": P("m")} if axis_type == AxisType.Explicit else {}
        lookup = gq.fuse(lambda w, ids: w.at[ids].get(**split), strict=True)
        rows = jax.jit(lookup)(q, jax.device_put(ids, by_rows))
    assert_same(jax.device_get(encoded), whole)
    assert distance(rows, dense(whole)[ids]) < 1e-5


def test_a_split_within_a_block_is_refused():
    sharding = NamedSharding(jax.make_mesh((4,), ("m",)), P("m"))
    with pytest.raises(gq.GizquantError, match="would cut a block of 64"):
        gq.partition_specs(random_weight("t4", 100, 150), sharding)


@pytest.mark.slow
def test_a_model_converts_with_its_embeddings_and_runs(llama, tmp_path):
    run("convert", llama, "-o", tmp_path / "t6", "-f", "t6", "--embeddings")
    assert "t6" in formats_in(tmp_path / "t6").values()
    tokens = [list(range(1, 20))]
    original, converted = (gq.models.load(path) for path in (llama, tmp_path / "t6"))
    assert distance(converted.logits(tokens), original.logits(tokens)) < 0.1


@pytest.mark.parametrize("suffix", ["gguf", "onnx"])
def test_other_containers_refuse_a_trellis(suffix, llama, tmp_path):
    assert "t4" in refusal("convert", llama, "-o", tmp_path / f"model.{suffix}", "-f", "t4")
    with pytest.raises(gq.GizquantError, match="t4"):
        gq.save(tmp_path / f"w.{suffix}", {"w": random_weight("t4", 100, 150)})
