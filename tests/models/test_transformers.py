"""Language models that run through transformers' code, beside transformers."""

import re
import tomllib

import jax
import numpy as np
import pytest

import gizquant_jax as gq
from gizquant_jax import models
from tests.support import tiny
from tests.support.helpers import ROOT, distance, formats_in, run, sampled

pytestmark = pytest.mark.peers

CHECKED = tomllib.loads((ROOT / "gizquant_jax/models/_transformers/checked.toml").read_text())
UNCHECKED = tomllib.loads((ROOT / "tests/data/unchecked_models.toml").read_text())
IN_CI = ["gemma3_text", "gpt_oss", "deepseek_v3", "lfm2", "gpt_neo", "jetmoe"]
"""Sliding windows, sinks, latent attention, a recurrent state, and both refusals."""


@pytest.fixture(scope="module")
def tt():
    from tests.support import tiny_transformers

    return tiny_transformers


def test_the_lists_are_transformers_and_the_manual_s(tt):
    lists = [*CHECKED.values(), *UNCHECKED.values()]
    assert sorted(name for names in lists for name in names) == tt.MODEL_TYPES
    page = (ROOT / "docs" / "pytorch.md").read_text().partition("## Checked models")[2]
    cells = re.findall(r"(?m)^\| [^|]+ \| (\d+) \| (.+) \|$", page)
    assert [(int(count), names.split(", ")) for count, names in cells] == [
        (len(names), names) for names in lists
    ]


@pytest.mark.filterwarnings("ignore:this model's attention cannot read a packed cache")
@pytest.mark.parametrize(
    "model_type",
    sampled([*CHECKED["generate"], *CHECKED["evaluate"], *UNCHECKED["refused"]], IN_CI),
)
def test_a_converted_model_gives_transformers_results_or_is_refused(tt, model_type, tmp_path):
    source = tt.write(tmp_path / "source", model_type)
    if model_type in UNCHECKED["refused"]:
        with pytest.raises(gq.GizquantError, match=r"ForCausalLM|LMHead|no causal language model"):
            models.load(source)
        return
    model, reference = tt.converted(source, tmp_path)
    tt.check_logits(model, reference)
    if model_type in CHECKED["generate"]:
        tt.check_greedy_tokens(model, reference)
    else:
        with pytest.raises(gq.GizquantError, match=f"'{model_type}(_text)?' .* has no cache"):
            models.generate(model, "the")


def test_alike_layers_are_one_function_and_read_the_packed_cache(tt, tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 2
    model = models.load(tt.write(tmp_path, "gemma2", num_hidden_layers=4, layer_types=kinds))
    first, second, *others = model.decoder.blocks
    assert first != second and others == [first, second]
    [cache] = model.decoder.cache(0, 1, 128, "q4").values()
    assert isinstance(cache, gq.KVCache) and cache.format == "q4"
    tokens = np.arange(100)[None]
    assert 1e-6 < distance(model.logits(tokens, cache="q8"), model.logits(tokens)) < 0.02


def test_layers_that_share_keys_run_as_one_block_and_are_saved(tt, tmp_path):
    source = tt.write(tmp_path / "source", "gemma4_text", **tt.SHARED_KEYS)
    model = models.load(source)
    assert len(model.decoder.blocks) == 1
    with pytest.warns(UserWarning, match="its cache is float32"):
        models.generate(model, "the")
    tt.check_greedy_tokens(model, tt.from_pretrained(source), count=2)
    model.save(tmp_path / "copy")
    tt.check_logits(model, tt.from_pretrained(tmp_path / "copy"))
    untied = model.with_params(
        model.params | {"lm_head.weight": 2 * model.params["lm_head.weight"]}
    )
    with pytest.raises(gq.GizquantError, match="is tied to"):
        untied.save(tmp_path / "untied")


def test_a_setting_that_the_built_in_decoder_lacks_goes_through_transformers(tt, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0}
    folder = tiny.llama(tmp_path, hidden_act="gelu", rope_scaling=rope)
    model, tokens = models.load(folder), np.arange(tiny.CONTEXT)[None]
    wanted = tt.logits(tt.from_pretrained(folder), tokens)
    assert distance(jax.jit(model.apply)(model.params, tokens), wanted) < 1e-4


def test_long_rope_ends_where_its_angles_would_change(tt, tmp_path):
    factors = {"short_factor": [1.5] * 16, "long_factor": [4.0] * 16}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    folder = tt.write(tmp_path, "phi3", num_hidden_layers=1, rope_parameters=rope)
    model, reference = models.load(folder), tt.from_pretrained(folder)
    assert model.config.context == tt.CONTEXT // 2
    tt.check_greedy_tokens(model, reference, count=2)
    params, apply = gq.torch.load(folder)
    tokens = np.arange(tt.CONTEXT)[None]
    assert distance(jax.jit(apply)(params, tokens).logits, tt.logits(reference, tokens)) < 1e-4


def test_a_model_that_is_not_causal_is_refused(tt, tmp_path):
    folder = tt.write(tmp_path, "bert", is_decoder=False, num_hidden_layers=1)
    with pytest.raises(gq.GizquantError, match="its tokens see later ones"):
        models.load(folder)


def test_an_unchecked_model_is_refused(tt, tmp_path, monkeypatch):
    from gizquant_jax.models._transformers import roles

    monkeypatch.setattr(roles, "CHECKED", frozenset())
    with pytest.raises(gq.GizquantError, match=r"'olmo2' .* whose results were checked"):
        models.load(tt.write(tmp_path, "olmo2", num_hidden_layers=1))


@pytest.mark.parametrize("model_type", sampled(["olmo2", "olmoe", "gemma3", "lfm2"], ["olmo2"]))
def test_calibration_and_a_budget_beat_plain_rounding(tt, model_type, text, tmp_path):
    source = tt.write(tmp_path / "source", model_type)
    run("convert", source, "-o", tmp_path / "plain", "-f", "q3", "--plain", "--no-embeddings")
    budget = "-f", "q3", "--bits", 3.4, "--calibrate", text, "--no-embeddings"
    run("convert", source, "-o", tmp_path / "calibrated", *budget)
    assert formats_in(tmp_path / "calibrated").keys() == formats_in(tmp_path / "plain").keys()
    plain, calibrated = (
        models.evaluate(models.load(tmp_path / name), tiny.TEXT, source, windows=2).kl
        for name in ("plain", "calibrated")
    )
    assert calibrated < 0.7 * plain
