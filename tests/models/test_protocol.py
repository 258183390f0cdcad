"""A model that is no transformer generates, is scored and is calibrated, through the protocol."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from gizquant_jax import models
from gizquant_jax.models import _decoder
from gizquant_jax.models._protocol import positions_of
from tests.support import tiny
from tests.support.helpers import formats_in, run


class RunningMean:
    """It mixes each token with the mean of those before it, and borrows a Llama's tensors."""

    context = 32

    def __init__(self):
        self.blocks = [(self.mix,)] * 2

    def embed(self, params, tokens, span=None):
        return 20 * params["token_embd.weight"][tokens]

    def mix(self, params, x, span=None, cache=None):
        sums = jnp.cumsum(x, axis=1)
        seen = None  # The cache is the sum of the earlier tokens.
        if cache is not None:
            is_real = jnp.arange(x.shape[1]) < span.counts[:, None]
            sums, seen = sums + cache[:, None], cache + (x * is_real[..., None]).sum(axis=1)
        means = sums / (positions_of(span, x.shape[1])[..., None] + 1)
        return x + jnp.tanh(means @ params["ffn_up.weight"].T) @ params["ffn_down.weight"].T, seen

    def head(self, params, x):
        return x @ params["output.weight"].T

    def cache(self, layer, batch, length, format, earlier=None):
        assert earlier is None
        return jnp.zeros((batch, tiny.WIDTH))


@pytest.fixture
def decoder(monkeypatch):
    decoder = RunningMean()
    monkeypatch.setattr(_decoder, "built_in", lambda config: decoder)
    return decoder


def logits_in_numpy(params, tokens):
    x = 20 * np.asarray(params["token_embd.weight"], float)[tokens]
    for block in params["blk"]:
        means = np.cumsum(x, axis=0) / np.arange(1, len(x) + 1)[:, None]
        up, down = (np.asarray(block[f"ffn_{name}.weight"]) for name in ("up", "down"))
        x = x + np.tanh(means @ up.T) @ down.T
    return x @ np.asarray(params["output.weight"]).T


def test_it_generates_and_is_scored(decoder, llama):
    model = models.load(llama)
    model = dataclasses.replace(model, tokenizer=dataclasses.replace(model.tokenizer, ends=()))
    tokens = model.tokenizer.encode("the Software")
    prompt = len(tokens)
    for _ in range(4):
        tokens.append(int(logits_in_numpy(model.params, tokens)[-1].argmax()))
    generation = models.generate(model, "the Software", max_tokens=4)
    assert "".join(generation) == model.tokenizer.inner.decode(tokens[prompt:])
    assert generation.tokens == tokens[prompt:]

    tokens = model.tokenizer.encode(tiny.TEXT)[: decoder.context]
    odds = np.exp(logits_in_numpy(model.params, tokens))[:-1]
    loss = -np.log(odds[range(len(odds)), tokens[1:]] / odds.sum(axis=1)).mean()
    scores = models.evaluate(model, tiny.TEXT, windows=1)
    assert scores.perplexity == pytest.approx(np.exp(loss), rel=1e-4)


@pytest.mark.slow
def test_it_is_calibrated_within_a_budget(decoder, llama, text, tmp_path):
    unused = [f"--rule=*.{name}_proj.weight=keep" for name in ("[qkvo]", "gate")]
    run("convert", llama, "-o", tmp_path / "plain", "-f", "q3", *unused)
    budget = "-f", "q3", "--bits", 3.7, "--calibrate", text
    run("convert", llama, "-o", tmp_path / "calibrated", *budget, *unused)
    assert formats_in(tmp_path / "calibrated")["model.layers.1.mlp.up_proj.weight"][0] == "q"
    plain, calibrated = (
        models.evaluate(models.load(tmp_path / name), tiny.TEXT, models.load(llama)).kl
        for name in ("plain", "calibrated")
    )
    assert calibrated < plain / 2
