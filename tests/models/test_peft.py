"""PEFT's adapters in both directions, beside peft itself."""

import json
import sys

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import gizquant_jax as gq
from gizquant_jax import models
from tests.support import tiny
from tests.support.helpers import distance, gaussian, refusal, run, sampled

TOKENS = np.arange(1, 25).reshape(2, 12)
QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"

OPTIONS = {
    "usual": {"target_modules": "all-linear", "lora_alpha": 16, "lora_dropout": 0.1},
    "patterns": {
        "target_modules": r".*(proj|c_fc)",
        "use_rslora": True,
        "rank_pattern": {"q_proj": 2, "0.mlp.c_fc": 2},
        "alpha_pattern": {r"1\.mlp\..*": 3},
    },
    "some layers": {
        "target_modules": ["v_proj", "c_attn"],
        "layers_to_transform": [1],
        "bias": "all",
    },
    "tables": {"target_modules": ["embed_tokens", "wte", "lm_head"]},
    "own head": {"target_modules": ["v_proj", "c_attn"], "modules_to_save": ["lm_head", "norm"]},
    "own embeddings": {
        "target_modules": ["v_proj", "c_attn"],
        "modules_to_save": ["embed_tokens", "wte"],
    },
}


@pytest.fixture(scope="module")
def tt():
    with pytest.MonkeyPatch.context() as patch:
        # peft remembers this answer. With gptqmodel, it would ask for more packages.
        patch.setitem(sys.modules, "gptqmodel", None)
        from peft.import_utils import is_gptqmodel_available

        is_gptqmodel_available()
    from tests.support import tiny_transformers

    return tiny_transformers


@pytest.fixture(scope="module")
def bases(tt, tmp_path_factory):
    """For each model type, a packed folder, and a dense one with the same values."""
    made = {}

    def of(model_type):
        if model_type not in made:
            folder = tmp_path_factory.mktemp(model_type)
            tt.convert(tt.write(folder / "source", model_type), folder / "packed", plain=True)
            tt.convert(folder / "packed", folder / "dense", "dense:float32")
            made[model_type] = folder / "packed", folder / "dense"
        return made[model_type]

    return of


def logits_by_peft(tt, base, adapter):
    import peft

    return tt.logits(peft.PeftModel.from_pretrained(tt.from_pretrained(base), adapter), TOKENS)


CASES = [f"{model}:{name}" for model in ("llama", "gpt2", "gemma", "gemma4") for name in OPTIONS]
IN_CI = [*(f"gpt2:{name}" for name in OPTIONS), "llama:usual", "gemma:tables", "gemma:usual"]


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize("case", sampled(CASES, IN_CI))
def test_an_adapter_of_peft_s_gives_its_logits(tt, bases, case, tmp_path):
    import peft

    model_type, name = case.split(":")
    packed, dense = bases(model_type)
    config = peft.LoraConfig(r=4, task_type="CAUSAL_LM", **OPTIONS[name])
    trained = peft.get_peft_model(tt.from_pretrained(dense), config)
    for index, tensor in enumerate(p for p in trained.parameters() if p.requires_grad):
        tensor.detach().numpy()[...] += 0.1 * gaussian(*tensor.shape, seed=index)
    trained.save_pretrained(tmp_path)
    wanted = logits_by_peft(tt, dense, tmp_path)
    assert distance(models.load(packed, adapters=tmp_path).logits(TOKENS), wanted) < 1e-4
    assert distance(models.load(packed).logits(TOKENS), wanted) > 0.01


def trained_adapters(params):
    adapters = gq.training.init_adapters(params, jax.random.key(0), rank=4)
    return {name: x + 0.03 * gaussian(*x.shape) for name, x in adapters.items()}


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize("model_type", sampled(["llama", "gpt2", "gemma", "gemma4"], ["gpt2"]))
def test_our_adapters_give_peft_our_logits(tt, bases, model_type, tmp_path):
    packed, dense = bases(model_type)
    model = models.load(packed)
    adapters = trained_adapters(model.params)
    gq.training.save_adapters(tmp_path, model.params, adapters, model)
    ours = jax.jit(gq.training.with_adapters(model.apply))(model.params, adapters, TOKENS)
    assert distance(ours, logits_by_peft(tt, dense, tmp_path)) < 1e-4
    assert distance(models.load(packed, adapters=tmp_path).logits(TOKENS), ours) < 1e-4


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore:::peft")
def test_adapters_on_a_module_s_function_give_peft_our_logits(tt, bases, tmp_path):
    packed, dense = bases("gemma")
    params, apply = gq.torch.load(packed)
    adapters = trained_adapters(params)
    gq.training.save_adapters(tmp_path, params, adapters, apply)
    ours = jax.jit(gq.training.with_adapters(apply))(params, adapters, TOKENS).logits
    assert distance(ours, logits_by_peft(tt, dense, tmp_path)) < 1e-4


def write_adapter(folder, tensors=(), **options):
    folder.mkdir(exist_ok=True)
    factors = {"lora_A": gaussian(2, tiny.WIDTH), "lora_B": gaussian(tiny.WIDTH, 2)}
    named = {f"{QUERIES}.{name}.weight": factor for name, factor in factors.items()}
    save_file(named | dict(tensors), folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 1, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config | options), encoding="utf-8-sig")
    return folder


@pytest.mark.slow
def test_the_commands_apply_an_adapter_as_merging_would(llama, text, tmp_path):
    adapter, merged = write_adapter(tmp_path / "adapter"), tiny.llama(tmp_path / "merged")
    name, update = "model.layers.0.self_attn.q_proj.weight", gaussian(256, 2) @ gaussian(2, 256) / 2
    tiny.edit_tensors(merged, lambda tensors: tensors | {name: tensors[name] + update})
    options = "--against", merged, "--text", text, "--windows", 1, "--json"
    assert json.loads(run("eval", llama, "--adapters", adapter, *options).stdout)["kl"] < 1e-6
    assert json.loads(run("eval", llama, *options).stdout)["kl"] > 1e-3
    texts = [
        run("generate", *model, "-p", "the Software is", "-n", 8).stdout
        for model in ([llama, "--adapters", adapter], [merged], [llama])
    ]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"use_dora": True}, "use_dora = True"),
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"layer_replication": [[0, 1]]}, "layer_replication ="),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters ="),
        ({"a_later_option": 1}, "a_later_option = 1"),
        ({"r": 4}, "has a rank of 2"),
        ({"lora_alpha": "8"}, "lora_alpha in adapter_config.json is '8'"),
        ({"target_modules": ["v_proj"]}, "does not target"),
        ({"target_modules": 5}, "target_modules in adapter_config.json"),
        ({"layers_to_transform": 1}, "does not target"),
        ({"tensors": {f"{QUERIES}.lora_A.weight": gaussian(2, 9)}}, "leads from 9 to 256"),
        ({"tensors": {f"{QUERIES}.lora_A.weight": np.nan * gaussian(2, 256)}}, "has NaN"),
        ({"tensors": {f"{QUERIES}.lora_magnitude_vector": gaussian(2)}}, "has no place"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(llama, options, message, tmp_path):
    with pytest.raises(gq.GizquantError, match=message):
        models.load(llama, adapters=write_adapter(tmp_path, **options))


def test_no_adapter_is_unpickled_or_lost(llama, tmp_path):
    adapter = write_adapter(tmp_path / "adapter")
    with pytest.raises(gq.GizquantError, match="has an adapter"):
        models.load(llama, adapters=adapter).save(tmp_path / "model")
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    assert "is a pickle" in refusal("generate", llama, "-p", "a", "--adapters", adapter)
    assert "no folder with" in refusal("generate", llama, "-p", "a", "--adapters", llama)
