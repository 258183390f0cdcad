"""`gq.torch.from_module`, beside torch."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import gizquant_jax as gq
from tests.support.helpers import distance, gaussian

pytestmark = pytest.mark.peers


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def module_of(function):
    import torch

    return type("Custom", (torch.nn.Module,), {"forward": staticmethod(function)})()


def in_torch(module, *args):
    import torch

    with torch.no_grad():
        return module.eval()(*map(torch.tensor, args)).numpy()


def in_jax(module, *args):
    params, apply = gq.torch.from_module(module)
    return jax.jit(apply)(params, *args)


def test_a_module_is_calibrated_packed_saved_and_trained(torch, tmp_path):
    layer = torch.nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
    module, x = torch.nn.Sequential(layer, torch.nn.Linear(128, 32)), gaussian(4, 64, 128)
    params, apply = gq.torch.from_module(module)
    assert params.keys() == module.state_dict().keys()
    y = jax.jit(apply)(params, x)
    assert module.training and isinstance(module[1].weight, torch.nn.Parameter)
    assert distance(y, in_torch(module, x)) < 1e-5

    linears = gq.calibrate(apply, params, [x])
    assert linears.keys() == {name for name in params if params[name].ndim == 2}
    gq.save(tmp_path / "m.safetensors", gq.quantize(params, "q4", linears))
    packed = gq.load(tmp_path / "m.safetensors")
    rounded = {name: torch.tensor(np.asarray(w)) for name, w in gq.dequantize(packed).items()}
    module.load_state_dict(rounded)
    assert distance(jax.jit(gq.fuse(apply, strict=True))(packed, x), in_torch(module, x)) < 1e-5
    with pytest.raises(gq.GizquantError, match=r"is packed; call `gq.fuse"):
        apply(packed, x)

    def loss(adapters):
        return jnp.square(gq.training.with_adapters(apply)(packed, adapters, x)).mean()

    adapters = gq.training.init_adapters(packed, jax.random.key(0), names=["1.weight"])
    module(torch.tensor(x)).square().mean().backward()
    wanted = module[1].weight.grad.numpy() @ adapters["1.weight.down"]
    assert distance(jax.jit(jax.grad(loss))(adapters)["1.weight.up"], wanted.T) < 1e-4


def test_ties_and_buffers(torch):
    table, head = torch.nn.Embedding(16, 8), torch.nn.Linear(8, 16, bias=False)
    head.weight = table.weight
    module, tokens = torch.nn.Sequential(table, torch.nn.BatchNorm1d(8), head), np.arange(5)
    module(torch.tensor(tokens))  # This gives it running statistics.
    params, apply = gq.torch.from_module(module)
    assert set(params) == {"0.weight", "1.weight", "1.bias", "1.running_mean", "1.running_var"}
    gradients = jax.grad(lambda params: jnp.square(apply(params, tokens)).sum())(params)
    module.eval()(torch.tensor(tokens)).square().sum().backward()
    assert distance(gradients["0.weight"], table.weight.grad.numpy()) < 1e-5
    assert not gradients["1.running_mean"].any()
    for wrong, message in [
        (params | {"2.weight": params["0.weight"]}, "'2.weight' has no place"),
        (params | {"1.bias": jnp.zeros(1)}, r"'1.bias' is \[1\]"),
        ({"0.weight": params["0.weight"]}, "lacks '1."),
    ]:
        with pytest.raises(gq.GizquantError, match=message):
            apply(wrong, tokens)


def steps(torch):
    """Each maps `[4, 6, 8]` to the same shape."""
    functional = torch.nn.functional
    hidden = torch.tensor(np.tri(6, k=-1, dtype=bool))  # The first query sees nothing.

    def assigned(x):
        y = x.clone()
        y[:, 1:3] = x[:, :2] * 2
        y[0].add_(1)
        return y

    def cast(x):
        counts = (x > 0).long()
        return counts.type_as(x) + counts.div(2, rounding_mode="floor") + x

    return {
        "assigned": assigned,
        "cast": cast,
        "copied": lambda x: torch.empty_like(x).copy_(x[0, 0]) + x,
        "made on the CPU": lambda x: x * torch.arange(8) + torch.ones(6, 1),
        "masked": lambda x: functional.scaled_dot_product_attention(x, x, x, hidden) + x,
        "causal": lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True),
        "gelu": functional.gelu,
        "gelu by tanh": lambda x: functional.gelu(x, approximate="tanh"),
        "norm": lambda x: functional.layer_norm(x, (6, 8)),
        "alpha": lambda x: torch.add(x, x.flip(1), alpha=0.5),
        "addmm": lambda x: torch.addmm(
            x[0, 0], x.flatten(0, 1), x.flatten(0, 1)[:8], beta=2, alpha=0.1
        ).view_as(x),
        "searched": lambda x: (
            x
            + torch.searchsorted(
                torch.arange(3).expand(4, 6, 3).contiguous(), (x > 0).long(), right=True
            )
        ),
    }


@hypothesis.given(st.data())
def test_chains_of_operations_give_torch_s_results(data):
    import torch

    by_name = steps(torch)
    names = data.draw(st.lists(st.sampled_from(sorted(by_name)), min_size=1, max_size=4))

    def chain(x):
        for name in names:
            x = by_name[name](x)
        return x

    x = gaussian(4, 6, 8)
    assert distance(in_jax(module_of(chain), x), in_torch(module_of(chain), x)) < 1e-5


def test_what_cannot_run_is_named(torch):
    def through_a_view(x):
        x.view(-1).add_(1)
        return x

    def into_the_cpu(x):
        return torch.zeros(4).add_(x)

    for function, message in [
        (lambda x: torch.special.airy_ai(x), "torchax lacks the operation `aten::special_airy_ai`"),
        (lambda x: x if x.sum() > 0 else -x, r"test_modules.py, line \d+.*depends on a tensor's"),
        (lambda x: x + torch.randn_like(x), "random numbers"),
        (lambda x: x + torch.randn(4), "random numbers"),
        (lambda x: x * torch.tensor([1 << 40]), "need 64 bits"),
        (through_a_view, "another view of it in place"),
        (into_the_cpu, "made without a `device`"),
    ]:
        with pytest.raises(gq.GizquantError, match=message):
            in_jax(module_of(function), gaussian(4))
