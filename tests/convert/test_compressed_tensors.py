"""Writing compressed-tensors, against our reader and against transformers."""

import json

import numpy as np
import pytest
from safetensors import safe_open

import gizquant_jax as gq
from gizquant_jax import models
from tests.support import tiny
from tests.support.helpers import (
    DATA,
    assert_same,
    dense,
    distance,
    formats_in,
    gaussian,
    refusal,
    run,
)

CONTAINER = ("--container", "compressed-tensors")
ATTENTION = "model.layers.0.self_attn"
QKV = [f"{ATTENTION}.{part}_proj" for part in "qkv"]
TOKENS = [[1, 5, 200, 7, 31, 9]]


def small_llama(folder, tied, **options):
    """Its attention's matrices have one shape, so that one program encodes them all."""
    tiny.llama(folder, num_key_value_heads=4, tie_word_embeddings=tied, **options)

    def edit(tensors):
        tensors[f"{QKV[0]}.weight"] *= 5  # Alone, it would get another global scale.
        return {name: tensors[name] for name in tensors if not (tied and "lm_head" in name)}

    tiny.edit_tensors(folder, edit)
    return folder


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def global_scales(folder):
    with safe_open(folder / "model.safetensors", "numpy") as file:
        return {file.get_tensor(f"{layer}.weight_global_scale").item() for layer in QKV}


def test_the_default_is_what_vllm_takes(tmp_path):
    source = small_llama(tmp_path / "source", tied=True, torch_dtype="float16")
    options = ["--shard-size", "400kB", "--rule", "*.mlp.[gu]*=keep"]
    output = tmp_path / "int4"
    notes = run("convert", source, "-o", output, *CONTAINER, *options).stderr
    assert "fall back to int4:block_size=64:scale_dtype=float16" in notes
    assert (output / "tokenizer.json").exists() and len(list(output.glob("model-*"))) > 1
    settings = settings_in(output)
    assert {"lm_head", "model.layers.1.mlp.up_proj"} < set(settings["ignore"])
    assert {
        group["weights"]["group_size"]: len(group["targets"])
        for group in settings["config_groups"].values()
    } == {128: 8, 64: 2}
    name = f"{QKV[0]}.weight"
    wanted = gq.encode(gq.load(source)[name], "int4:block_size=128:scale_dtype=float16")
    assert np.array_equal(dense(gq.load(output)[name]), dense(wanted))


@pytest.mark.parametrize(
    "format",
    [
        *("uint4", "int8:block_size=none", "fp8:block_size=none", "nvfp4"),
        *(
            pytest.param(format, marks=pytest.mark.slow)
            for format in ("mxfp4", "mxfp8", "int4:zero_points=integer")
        ),
    ],
)
@pytest.mark.sample(3)
def test_a_saved_weight_comes_back_with_its_values(format, llama, tmp_path):
    q = gq.encode(gaussian(20, 160), format)
    gq.save(tmp_path / "m", {"a.weight": q}, metadata_from=llama, container="compressed-tensors")
    assert settings_in(tmp_path / "m")["config_groups"]["group_0"]["targets"] == ["Linear"]
    assert np.array_equal(dense(gq.load(tmp_path / "m")["a.weight"]), dense(q))


def test_a_zero_point_is_not_cut_to_fit(llama, tmp_path):
    q = gq.encode(gaussian(20, 160), "uint4")
    tree = {"a.weight": q.replace(zero_points=q.zero_points.at[0, 0].set(16))}
    with pytest.raises(gq.GizquantError, match="zero point outside 0 to 15"):
        gq.save(tmp_path / "m", tree, metadata_from=llama, container="compressed-tensors")


def test_saving_gives_fused_layers_one_global_scale_or_refuses(llama, tmp_path):
    def save(name, factor):
        tree = {
            f"{layer}.weight": gq.encode(gaussian(20, 160) * np.float32(factor**index), "nvfp4")
            for index, layer in enumerate(QKV)
        }
        gq.save(tmp_path / name, tree, metadata_from=llama, container="compressed-tensors")
        return tree

    tree = save("near", 3)
    assert len(global_scales(tmp_path / "near")) == 1
    for name, q in gq.load(tmp_path / "near").items():
        assert np.array_equal(dense(q), dense(tree[name]))
    with pytest.raises(gq.GizquantError, match="the same `peak`"):
        save("far", 1000)


def test_what_it_cannot_hold_is_refused_before_the_work(llama, gpt2, tmp_path):
    for source, words, options in [
        (llama, "in q4; use the format int4", ["-f", "q4"]),
        (llama, "embeddings and a tied head have to stay dense", ["--embeddings"]),
        (llama, "a budget cannot choose", ["--bits", 4]),
        (llama, "no weight is packed", ["-f", "keep"]),
        (gpt2, "GPT-2's transposed layers", []),
    ]:
        assert words in refusal("convert", source, "-o", tmp_path / "m", *CONTAINER, *options)
    assert "is a folder" in refusal("convert", llama, "-o", tmp_path / "m.gguf", *CONTAINER)
    assert not list(tmp_path.iterdir())
    with pytest.raises(gq.GizquantError, match="metadata_from"):
        gq.save(tmp_path / "m", {"a.weight": gaussian(2, 2)}, container="compressed-tensors")


def test_notes_say_what_vllm_would_not_take(llama, tmp_path):
    rules = ["--rule", "*.k_proj.weight=fp8:block_size=128", "--rule", "*.o_proj.*=uint8"]
    notes = run("convert", llama, "-o", tmp_path / "m", *CONTAINER, *rules, "--dry-run").stderr
    for words in ("needs fp8:block_size=none", "no zero points at 8 bits", "needs one format for"):
        assert words in notes


def formats_as_vllm_finds_them(folder, layer, projections):
    """The group of each projection of a layer's first expert, or None for an ignored one."""
    settings = settings_in(folder)
    groups = settings["config_groups"].items()
    group_of = {target: name for name, group in groups for target in group["targets"]}
    names = [f"{layer}.experts.0.{projection}" for projection in projections]
    return [
        None if name in settings["ignore"] else group_of.get(name) or group_of["Linear"]
        for name in names
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "is_packed"), [("*.o_proj.weight=int8", True), ("*.experts.*=keep", False)]
)
def test_vllm_finds_one_format_for_mixtral_s_experts(rule, is_packed, tmp_path):
    source = tiny.llama(tmp_path / "source", "mixtral")  # Only 64 divides both 256 and 320.
    run("convert", source, "-o", tmp_path / "m", *CONTAINER, "--rule", rule)
    names = ["w1", "w3", "w2", "gate_proj", "up_proj", "down_proj"]
    found = formats_as_vllm_finds_them(tmp_path / "m", "model.layers.1.block_sparse_moe", names)
    assert len(set(found)) == 1 and (found[0] is not None) == is_packed
    stack = models.load(tmp_path / "m").params["blk"][1]["ffn_down_exps.weight"]
    assert isinstance(stack, gq.Quantized) == is_packed


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_experts_that_vllm_would_refuse_are_refused_before_the_work(family, tmp_path):
    source, down = tiny.llama(tmp_path / "source", family), tiny.MIXTURES[family][1][2]
    for words, options in [
        ("experts in fp8", ["-f", "fp8"]),
        ("one format for a layer's experts", ["--rule", f"*.{down}.weight=int8"]),
        ("one format for a layer's experts", ["--rule", f"*.{down}.weight=keep"]),
        ("one format for a layer's experts", ["--rule", "*.experts.2.*=int8"]),
        ("one format for a layer's experts", ["-f", "int4:block_size=128"]),
    ]:
        assert words in refusal("convert", source, "-o", tmp_path / "m", *CONTAINER, *options)
    assert not (tmp_path / "m").exists()
    for remedy in ([], ["-f", "fp8", "--rule", "*.experts.*=int8"]):
        said = run("convert", source, "-o", tmp_path / "m", *CONTAINER, *remedy, "--dry-run")
        assert "fall back" not in said.stderr


def test_another_tool_s_checkpoint_is_kept_unless_a_format_is_given(tmp_path):
    source = DATA / "hub" / "ct_nvfp4"
    weights = {name: q for name, q in gq.load(source).items() if isinstance(q, gq.Quantized)}
    assert "is kept so" in run("convert", source, "-o", tmp_path / "ours").stderr
    assert_same(gq.load(tmp_path / "ours"), gq.load(source))
    assert "scales are left out" in run("convert", source, "-o", tmp_path / "ct", *CONTAINER).stderr
    assert_same(gq.load(tmp_path / "ct"), weights)
    assert "quantized twice" in run("convert", source, "-o", tmp_path / "q4", "-f", "q4").stderr


def test_the_function_does_what_the_command_does(llama, tmp_path):
    options = ["-f", "k4", "--rule", "*.mlp.*=dense:float16", "--input-axis", "*.q_proj.weight=1"]
    said = run("convert", llama, "-o", tmp_path / "m", *options, "--dry-run").stdout
    assert said.strip() == gq.convert(
        llama,
        tmp_path / "m",
        gq.formats.GGML("Q4_K"),
        rules={"*.mlp.*": "dense:float16"},
        input_axes={"*.q_proj.weight": 1},
        embeddings=False,
        dry_run=True,
    )
    for words, mistake in [
        ("No such file", {"calibrate": tmp_path / "nothing.txt"}),
        ("size takes a whole number", {"size": "60MB"}),
        ("bits takes a number", {"bits": float("nan")}),
        ("the container 'gguf'", {"container": "gguf"}),
    ]:
        with pytest.raises(gq.GizquantError, match=words):
            gq.convert(llama, tmp_path / "m", **mistake)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int4", {"rules": {"lm_head.weight": "int8", "*.o_proj.weight": "uint4"}}),
        ("fp8", {"shard_size": 500_000, "plain": True}),
        ("nvfp4", {"calibrate": True, "windows": 1}),
        ("mxfp4", {"rules": {"*.o_proj.weight": "mxfp8"}, "plain": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_transformers_gives_our_logits(format, options, tmp_path):
    pytest.importorskip("compressed_tensors")
    import torch
    import transformers

    source = small_llama(tmp_path / "source", tied=format == "fp8")
    options = options | {"rules": options.get("rules", {}) | {"*.mlp.*": "keep"}}
    gq.convert(source, output := tmp_path / "m", format, container="compressed-tensors", **options)
    assert len(set(formats_in(output).values())) > 1
    if format == "nvfp4":
        assert len(global_scales(output)) == 1
    theirs, loading = transformers.AutoModelForCausalLM.from_pretrained(
        output, dtype="float32", output_loading_info=True
    )
    assert not any(loading.values())
    # FP4 and MXFP8 are always decompressed to bfloat16, which holds these values exactly.
    theirs.hf_quantizer.compressor.decompress_model(theirs)
    with torch.no_grad():
        wanted = torch.nn.Module.float(theirs)(torch.tensor(TOKENS)).logits.numpy()
    assert distance(models.load(output).logits(TOKENS), wanted) < 1e-4
