"""A user's own format, from public names alone."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gizquant_jax as gq
from tests.support.helpers import assert_same, dense, distance, gaussian

W, X = gaussian(32, 256), gaussian(3, 256, seed=1)


@dataclasses.dataclass(frozen=True)
class Powers(gq.formats.ScalarFormat):
    """Signed powers of `ratio`, times a scale for each block."""

    bits: int = 3
    ratio: float = 0.5

    name = "powers"

    @property
    def scale_specs(self):
        return {"scales": gq.formats.ScaleSpec(jnp.float32)}

    def table(self, codebook):
        magnitudes = self.ratio ** np.arange(2 ** (self.bits - 1))
        return jnp.asarray(np.concatenate([-magnitudes, magnitudes]), jnp.float32)

    def fit_scales(self, values, fixed_leaves, importance):
        return {"scales": jnp.abs(values).reshape(len(values), -1, 128).max(axis=-1)}

    def nearest_codes(self, values, factors, codebook, threshold):
        distances = jnp.abs((values / factors[0])[..., None] - self.table(codebook)[None, None])
        return distances.argmin(axis=-1).astype(jnp.uint32)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(gq.formats.FORMATS, "powers", None)  # So that it is removed afterwards.
    gq.register_format(Powers())


def test_it_works_by_name_in_files_exports_and_summaries(tmp_path):
    spelling = "powers:bits=4:ratio=0.7"
    q = gq.encode(W, spelling)
    blocks = W.reshape(32, 2, 128)
    scales, levels = np.abs(blocks).max(axis=-1, keepdims=True), 0.7 ** np.arange(8)
    nearest = np.abs(np.abs(blocks / scales)[..., None] - levels).argmin(axis=-1)
    expected = (np.sign(blocks) * levels[nearest] * scales).reshape(W.shape)
    assert distance(dense(q), expected) < 1e-6
    assert distance(gq.linear(X, q), X @ expected.T) < 1e-5
    assert spelling in gq.summary({"w": q})
    gq.save(tmp_path / "m.safetensors", {"w": q})
    assert_same(gq.load(tmp_path / "m.safetensors"), {"w": q})
    program = jax.export.deserialize(jax.export.export(jax.jit(gq.linear))(X, q).serialize())
    assert distance(program.call(X, q), X @ expected.T) < 1e-5


def test_without_registering_the_error_says_so(tmp_path):
    tree = {"w": gq.encode(W, "powers:bits=4:ratio=0.7")}
    gq.save(tmp_path / "m.safetensors", tree)
    del gq.formats.FORMATS["powers"]
    for attempt in (
        lambda: gq.load(tmp_path / "m.safetensors"),
        lambda: gq.save(tmp_path / "other.safetensors", tree),
        lambda: gq.summary(tree),
    ):
        with pytest.raises(gq.GizquantError, match=r"'powers'.*register_format"):
            attempt()
    assert not (tmp_path / "other.safetensors").exists()


def variant(fields=(), **attributes):
    return dataclasses.make_dataclass(
        "Variant", fields, bases=(Powers,), namespace=attributes, frozen=True
    )()


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (Powers, "an instance"),
        (variant(name="q4"), "built in"),
        (variant(name="q4_k"), "built in"),
        (variant(name="My:Format"), "a word of a-z"),
        (variant(id=4), "`id` to None"),
        (variant([("levels", tuple, (1, 2))]), "option levels"),
        (variant([("mode", str, "Fast")]), "option mode"),
        (variant(scale_specs={"gains": gq.formats.ScaleSpec(jnp.float32)}), "'gains'"),
        (type("Undecorated", (Powers,), {})(), "frozen=True"),
    ],
)
def test_a_format_that_files_could_not_record_is_refused(scheme, message):
    with pytest.raises(gq.GizquantError, match=message):
        gq.register_format(scheme)
    assert gq.formats.FORMATS["powers"] == Powers()
