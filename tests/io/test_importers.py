"""Other programs' quantized checkpoints. Those in data/hub were written and decoded by them."""

import functools
import json
import re

import jax
import numpy as np
import pytest

import gizquant_jax as gq
from gizquant_jax._io import checkpoint, reading
from gizquant_jax._io.safetensors import comfy, container
from gizquant_jax._io.safetensors.methods import patterns, streams
from tests.support import hub_layers as hub
from tests.support.helpers import DATA, assert_same, dense, distance, formats_in, gaussian
from tests.support.hub_layers import BF16, E4M3, E5M2, E8M0

FIXTURES = sorted(path.name for path in (DATA / "hub").iterdir() if path.is_dir())
FLAG = np.zeros(0, E4M3)
ONE = np.ones(1, "f4")


def written(folder, layer, **config):
    return hub.write(folder, layer.named("fc"), layer.settings, **config)


def assert_means(q, weight, tolerance=1e-6):
    assert isinstance(q, gq.Quantized) and distance(dense(q), weight) < tolerance


@pytest.mark.parametrize("case", FIXTURES)
def test_the_owners_files(case, tmp_path):
    tensors = gq.load(DATA / "hub" / case)
    with np.load(DATA / "hub" / case / "expected.npz") as expected:
        for name, weight in expected.items():
            # GPTQModel decoded EXL3's, without rounding the levels to float16 as their owner does.
            assert_means(tensors[name], weight, 3e-4 if case.startswith("exl3") else 1e-6)
        assert all("input_" in name or "bias" in name for name in tensors.keys() - set(expected))
    gq.save(tmp_path / "ours", tensors, metadata_from=DATA / "hub" / case)
    assert_same(gq.load(tmp_path / "ours"), tensors)
    assert {file.name for file in (tmp_path / "ours").iterdir()} <= {
        "model.safetensors",
        "config.json",
    }
    for file in (tmp_path / "ours").glob("config.json"):
        said = {key: value for key, value in json.loads(file.read_text()).items() if "quant" in key}
        assert said == {"quantization_config": {"quant_method": "gizquant"}}


VARIANTS = {
    "gptq, 2 bits, groups of 16": lambda: hub.gptq(2, 16),
    "gptq, 3 bits": lambda: hub.gptq(3),
    "gptq, 4 bits": lambda: hub.gptq(4),
    "gptq, 8 bits, one group": lambda: hub.gptq(8, -1),
    "gptq v2, 3 bits": lambda: hub.gptq(3, v2=True),
    "gptq v2 by `format`": lambda: hub.gptq(v2=True).saying(
        checkpoint_format=None, format="gptq_v2"
    ),
    "gptq without g_idx": lambda: hub.gptq().having(g_idx=None),
    "gptq, act-order unannounced": lambda: hub.gptq(act_order=True).saying(desc_act=False),
    "gptq, act-order, short group": lambda: hub.gptq(act_order=True, shape=(32, 160)),
    "gptq, groups of 512": lambda: hub.gptq(4, 512, shape=(16, 1152)),
    "gptq with old keys": lambda: hub.gptq().saying(quant_method=None, bits=None, wbits=4),
    "gptq, matching override": lambda: hub.gptq(3).saying(
        bits=4, group_size=32, dynamic={"-:.*x": {}, "+:f.$": {"bits": 3, "group_size": 64}}
    ),
    "gptq, override for another prefix": lambda: hub.gptq(3).saying(
        bits=4, dynamic={"model.fc": {"bits": 3}}
    ),
    "gptq, override with a lookahead": lambda: hub.gptq(3, 96, shape=(32, 192)).saying(
        group_size=128, dynamic={"+:(?!head).*c": {"group_size": 96}}
    ),
    "awq": hub.awq,
    "awq, symmetric": lambda: hub.awq(symmetric=True),
    "awq, one group": lambda: hub.awq(-1),
    "auto-round as gptq v1": lambda: hub.auto_round(hub.gptq(), "auto_round:auto_gptq"),
    "auto-round as gptq v2": lambda: hub.auto_round(hub.gptq(v2=True), "auto_round"),
    "auto-round as awq": lambda: hub.auto_round(hub.awq(), "auto_round:auto_awq"),
    "auto-round as gptqmodel, with g_idx": lambda: hub.gptq(v2=True).saying(
        quant_method="auto-round", packing_format="auto_round:gptqmodel", checkpoint_format=None
    ),
    "auto-round, override": lambda: hub.auto_round(hub.gptq(3, v2=True), "auto_round").saying(
        bits=4, extra_config={"fc": {"bits": 3}}
    ),
    "ct, asymmetric": lambda: hub.ct_packed(symmetric=False),
    "ct, 3 bits, asymmetric": lambda: hub.ct_packed(3, symmetric=False),
    "ct, 3 bits, none straddling": lambda: hub.ct_packed(
        3, symmetric=False, straddle=False, shape=(16, 256)
    ),
    "ct, 7 bits, ragged": lambda: hub.ct_packed(7, "channel", symmetric=False, shape=(21, 75)),
    "ct, act-order": lambda: hub.ct_packed(symmetric=False, act_order=True),
    "ct, unset g_idx and zero points of 0": lambda: hub.ct_packed().having(
        weight_g_idx=np.full(256, -1, "i4"), weight_zero_point=np.zeros((32, 4), "i1")
    ),
    "ct, int8, asymmetric": lambda: hub.ct_int8(symmetric=False).saying(format="naive-quantized"),
    "ct, int8 for the tensor": lambda: hub.ct_int8("tensor", symmetric=False),
    "ct, 4 bits in bytes": lambda: hub.ct_int8(64, bits=4),
    "ct, fp8 for the tensor": lambda: hub.ct_fp8("tensor"),
    "ct, fp8 in groups": lambda: hub.ct_fp8(128),
    "ct, fp8 in edge blocks": lambda: hub.ct_fp8((128, 128), shape=(192, 144)),
    "ct, mxfp8": lambda: hub.ct_fp8(32, "u1"),
    "ct, format left to the tensors": lambda: hub.ct_nvfp4().saying(format="mixed-precision"),
    "fp8, edge blocks": lambda: hub.fp8(shape=(192, 144)),
    "fp8, oblong blocks of bfloat16": lambda: hub.fp8((16, 64), BF16),
    "fp8, E8M0": lambda: hub.fp8((32, 32), E8M0),
    "fp8, U8 named scale": lambda: hub.fp8((32, 32), "u1", "scale"),
    "fp8 for the tensor": lambda: hub.fp8(None, name="weight_scale"),
    "fp8, FP4 expert": hub.fp4_expert,
    "fp8, FP4 expert with float scales": lambda: hub.fp4_expert("f4"),
    "gpt-oss, square": hub.gpt_oss,
    "gpt-oss as OpenAI names it": lambda: hub.gpt_oss(joiner=""),
    "modelopt, pre_quant_scale": lambda: hub.modelopt_nvfp4(pre_quant_scale=True),
    "bnb, typed as bfloat16": lambda: hub.bnb("fp4", storage=BF16),
    "bnb, nested blocks that cross rows": lambda: hub.bnb(nested=True, shape=(110, 176)),
    "bnb, odd rows": lambda: hub.bnb(shape=(7, 33)),
    "bnb, int8 without weight_format": hub.bnb_int8,
    **{f"mlx, {bits} bits": lambda bits=bits: hub.mlx(bits, 32) for bits in (2, 3, 5, 6, 8)},
    **{
        f"mlx, {mode}": lambda mode=mode: hub.mlx_floats(mode)
        for mode in ("mxfp4", "nvfp4", "mxfp8")
    },
    "mlx, experts": lambda: hub.mlx(shape=(2, 32, 128)),
    "mlx, override of the same shapes": lambda: hub.mlx(8, 32).saying(
        bits=4, group_size=64, mode="mxfp4", fc={"bits": 8, "group_size": 32}
    ),
    "exl3, 3 bits, mcg": lambda: hub.exl3(3, "mcg"),
    "exl3, unmarked, with only signs": lambda: hub.exl3(2, "3inst", signs_only=True),
    "comfy, E5M2 as bytes": lambda: hub.comfy(
        hub.stored_as_bytes(hub.fp8(None, name="weight_scale", dtype=E5M2)), format="float8_e5m2"
    ),
    "comfy, several tiles": lambda: hub.comfy_nvfp4((160, 176)),
    "comfy, tiles without padding": lambda: hub.comfy_mxfp8(E8M0, (128, 256)),
    "comfy, scaled FP8": lambda: hub.fp8(None, name="scale_weight")._replace(settings=None),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_variants(variant, tmp_path):
    layer = VARIANTS[variant]()
    tensors = gq.load(written(tmp_path, layer))
    assert list(tensors) == ["fc.weight"]
    assert_means(tensors["fc.weight"], layer.weight)
    spec = reading.read(tmp_path).entries["fc.weight"].spec
    assert (spec.scheme, spec.nbytes) == (tensors["fc.weight"].scheme, tensors["fc.weight"].nbytes)
    gq.save(tmp_path / "ours", tensors)
    assert_same(gq.load(tmp_path / "ours"), tensors)


@pytest.mark.parametrize(
    ("packing_format", "backend", "layer"),
    [
        ("auto_round:gptq", None, hub.gptq()),
        ("auto_round:awq", None, hub.awq()),
        ("auto_round", "ipex", hub.gptq(v2=True)),
        (None, None, hub.gptq()),
        (None, "auto", hub.gptq()),
        (None, "gptq:exllamav2", hub.gptq()),
        (None, "auto_round:gptq:exllamav2", hub.gptq()),
        (None, "auto_round:exllamav2", hub.gptq(v2=True)),
        (None, "auto_round:awq", hub.awq()),
    ],
)
def test_auto_round_s_names_for_its_layouts(packing_format, backend, layer, tmp_path):
    layer = hub.auto_round(layer, packing_format).saying(backend=backend)
    assert_means(gq.load(written(tmp_path, layer))["fc.weight"], layer.weight)


@pytest.mark.parametrize("fmt", ["e4m3", "E4M3FN", "float8_e4m3fn", "torch.float8_e4m3fn", "fp8"])
def test_fp8_s_fmt_in_any_spelling(fmt, tmp_path):
    layer = hub.fp8().saying(fmt=fmt)
    assert_means(gq.load(written(tmp_path, layer))["fc.weight"], layer.weight)


def test_modelopt_s_recipe_goes_by_name_then_parent_then_tensors(tmp_path):
    layers = {
        "attn.q": hub.fp8(None, name="weight_scale"),
        "mlp.experts.0.up": hub.modelopt_nvfp4(),
        "mlp.shared": hub.fp8(),
        "renamed": hub.fp8((1, 32), "u1", "weight_scale"),
    }
    algorithms = {"attn.q": "FP8", "mlp.experts": "NVFP4", "mlp": "FP8_BLOCK_SCALES", "x": "MXFP8"}
    recipes = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    tensors = {k: v for name, layer in layers.items() for k, v in layer.named(name).items()}
    side_file = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": recipes}}
    (hub.write(tmp_path, tensors, None) / "hf_quant_config.json").write_text(json.dumps(side_file))
    loaded = gq.load(tmp_path)
    for name, layer in layers.items():
        assert_means(loaded[f"{name}.weight"], layer.weight)


def with_pattern(method, pattern):
    if method == "gptq":
        return hub.gptq().saying(dynamic={pattern: {"bits": 8}})
    groups = hub.ct_packed().settings["config_groups"]
    other = hub.ct_fp8().settings["config_groups"]["group_0"] | {"targets": [f"re:{pattern}"]}
    return hub.ct_packed().saying(config_groups=groups | {"group_1": other})


@pytest.mark.parametrize("method", ["gptq", "compressed-tensors"])
@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        (r"(.*\.?)*q_proj", None),
        (r"(\w+\.?)+\.q_proj$", None),
        (r"(.|..|\w)*\1\d", "takes too long"),
        (r"((a{1000}){1000}){1000}", "repeats too much"),
        ("(" * 30 + "a" + ")+" * 30, "repeats too much"),
    ],
)
def test_no_pattern_hangs(method, pattern, words, tmp_path, monkeypatch):
    monkeypatch.setattr(patterns, "_SPARE_SECONDS", 0.2)
    layer, name = with_pattern(method, pattern), "model.language_model.layers.10.self_attn.k_proj"
    hub.write(tmp_path, layer.named(name), layer.settings)
    if words:
        with pytest.raises(gq.GizquantError, match=f"the config's pattern .* {words}"):
            reading.read(tmp_path)
    else:
        assert reading.read(tmp_path).entries[f"{name}.weight"].spec.scheme.bits == 4


def test_stacked_fp8_experts_are_a_parameter_without_weight(tmp_path):
    layer = hub.fp8(shape=(2, 16, 256))
    tensors = {"up": layer.tensors["weight"], "up_scale_inv": layer.tensors["weight_scale_inv"]}
    loaded = gq.load(hub.write(tmp_path, tensors | {"up_activation_scale": ONE}, layer.settings))
    assert list(loaded) == ["up.weight", "up_activation_scale"]
    assert_means(loaded["up.weight"], layer.weight)


def test_comfy_s_padding_is_cut_where_the_marker_has_the_shape(tmp_path):
    layer = hub.comfy_nvfp4(orig_shape=[20, 250])
    assert_means(gq.load(written(tmp_path, layer))["fc.weight"], layer.weight[:20, :250])


def test_comfy_s_marker_may_be_in_the_header_under_another_prefix(tmp_path):
    layer = hub.comfy_nvfp4().having(comfy_quant=None)
    listing = json.dumps({"layers": {"fc": {"format": "nvfp4"}}})
    hub.write_tensors(path := tmp_path / "m.sft", layer.named("model.fc"), **{comfy.KEY: listing})
    assert_means(gq.load(path)["model.fc.weight"], layer.weight)


def test_exl3_s_padding_is_cut_to_the_config_s_sizes(tmp_path):
    layer, sizes = hub.exl3(), {"vocab_size": 100, "hidden_size": 192, "num_attention_heads": 3}
    q = gq.load(hub.write(tmp_path, layer.named("lm_head"), layer.settings, **sizes))[
        "lm_head.weight"
    ]
    assert_means(q, layer.weight[:100, :192])
    x = gaussian(2, 192)
    assert distance(gq.linear(x, q), x @ layer.weight[:100, :192].T) < 1e-5


def test_scaled_fp8_with_bytes_and_a_layer_left_dense(tmp_path):
    layer = hub.stored_as_bytes(hub.fp8(None, name="scale_weight", dtype=E5M2))
    others = {"head.weight": gaussian(4, 4), "fc.scale_input": ONE}
    flags = {"model.scaled_fp8": np.zeros(2, E5M2), "head.scale_weight": ONE}
    tensors = gq.load(hub.write(tmp_path, layer.named("fc") | others | flags, None))
    assert_means(tensors.pop("fc.weight"), layer.weight)
    assert_same(tensors, others)


def test_mixed_precision_goes_by_name_then_pattern_then_class(tmp_path):
    by_target = {"Linear": hub.ct_packed(), "re:.*b$": hub.ct_fp8(128), "ab": hub.ct_nvfp4()}
    groups = {
        target: layer.settings["config_groups"]["group_0"]
        | {"targets": [target], "format": layer.settings["format"]}
        for target, layer in by_target.items()
    }
    layers = dict(zip(["a", "bb", "ab"], by_target.values(), strict=True))
    tensors = {k: v for name, layer in layers.items() for k, v in layer.named(name).items()}
    settings = layers["a"].saying(format="mixed-precision", config_groups=groups).settings
    loaded = gq.load(hub.write(tmp_path, tensors, settings))
    for name, layer in layers.items():
        assert_means(loaded[f"{name}.weight"], layer.weight)


@pytest.mark.parametrize(
    ("layer", "file", "contents"),
    [
        (
            hub.gptq(v2=True),
            "quantize_config.json",
            {"bits": 4, "group_size": 64, "format": "gptq_v2"},
        ),
        (hub.awq(), "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
        (hub.modelopt_nvfp4(), "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        (hub.ct_packed(), "config.json", {"compression_config": hub.ct_packed().settings}),
        (hub.mlx(8, 32), "config.json", {"quantization": hub.mlx(8, 32).settings}),
        (hub.awq(), "config.json", {"text_config": {"quantization_config": hub.awq().settings}}),
    ],
)
def test_other_places_for_the_settings(layer, file, contents, tmp_path):
    source = written(tmp_path / "source", layer._replace(settings=None), model_type="llama")
    (source / file).write_text(json.dumps(contents))
    tensors = gq.load(source)
    assert_means(tensors["fc.weight"], layer.weight)
    assert not any(key in json.dumps(reading.read(source).config) for key in ("quant", "compress"))
    # Our own file is not taken for what the config beside it announces.
    gq.save(source / "model.safetensors", tensors, overwrite=True)
    assert_same(gq.load(source), tensors)


def test_a_stale_side_file_is_harmless_and_a_contrary_one_is_not(tmp_path):
    hub.write(tmp_path, {"fc.weight": gaussian(4, 4)}, None)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "checkpoint_format": "gptq"}')
    assert list(gq.load(tmp_path)) == ["fc.weight"]
    with pytest.raises(gq.GizquantError, match=r"quantize_config\.json says checkpoint_format"):
        gq.load(written(tmp_path, hub.gptq(v2=True)))


def test_a_layer_may_lie_across_shards_beside_what_stays_as_it_is(tmp_path):
    layer = hub.awq()
    plain = {"fc.bias": gaussian(32), "fc.input_scale": ONE, "attn.k_scale": ONE}
    plain |= {"head.weight": gaussian(4, 4), "act.scales": gaussian(32)}
    tensors = layer.named("fc") | plain
    shard_of = {name: f"{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for file in set(shard_of.values()):
        hub.write_tensors(
            tmp_path / file, {k: v for k, v in tensors.items() if shard_of[k] == file}
        )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": layer.settings}))
    loaded = gq.load(tmp_path)
    assert_means(loaded.pop("fc.weight"), layer.weight)
    assert_same(loaded, plain)


def _with_state(layer, **changes):
    name = "weight.quant_state.bitsandbytes__nf4"
    return layer.having(**{name: hub.as_bytes(json.loads(layer.tensors[name].tobytes()) | changes)})


GPTQ, AWQ, CT, FP8 = hub.gptq(), hub.awq(), hub.ct_packed(), hub.fp8(shape=(256, 256))
NVFP4, BNB, MLX, INT8 = hub.modelopt_nvfp4(), hub.bnb(), hub.mlx(), hub.ct_int8()
EXL3 = hub.exl3()
MIXED = NVFP4.saying(quant_algo="MIXED_PRECISION")
SYMMETRIC_V1 = GPTQ.having(qzeros=np.full((4, 4), 0x77777777, "i4")).saying(sym=True)
REFUSED = [
    *((name, GPTQ.saying(checkpoint_format=name)) for name in ("marlin", "bitblas", "gptq_p")),
    ("is_marlin_format", GPTQ.saying(is_marlin_format=True)),
    ("rotation", GPTQ.saying(rotation="hadamard")),
    ("pack_dtype", GPTQ.saying(pack_dtype="int16")),
    ("bits=5", GPTQ.saying(bits=5)),
    ("bits=8", GPTQ.saying(bits=8)),
    ("bits=8", GPTQ.saying(bits=8).having(g_idx=None)),
    ("bits=2", GPTQ.saying(dynamic={"f": {"bits": 2}})),
    ("pattern", GPTQ.saying(dynamic={"(": {}})),
    ("group_size=128", GPTQ.saying(group_size=128)),
    ("group_size=0", GPTQ.saying(group_size=0)),
    ("both checkpoint_format", GPTQ.saying(checkpoint_format="gptq", format="gptq_v2")),
    ("the other version", SYMMETRIC_V1.saying(checkpoint_format="gptq_v2")),
    ("g_idx", GPTQ.having(g_idx=np.arange(256, dtype="i4") % 3)),
    ("no qzeros", GPTQ.having(qzeros=None)),
    ("its weight,", GPTQ.having(weight=gaussian(32, 256))),
    ("no config says how", GPTQ._replace(settings=None)),
    ("GPTQ, but not as the config's fp8", GPTQ._replace(settings=FP8.settings)),
    ("its scales.*the gemm packing", GPTQ._replace(settings=AWQ.settings)),
    ("bits=4", AWQ._replace(settings=GPTQ.settings)),
    *((name, AWQ.saying(version=name)) for name in ("gemv", "gemv_fast", "marlin")),
    ("llm-awq", AWQ.saying(backend="llm-awq")),
    ("no qzeros", AWQ.saying(zero_point=False).having(qzeros=None)),
    ("bits=3", AWQ.saying(bits=3)),
    ("packing_format", hub.auto_round(GPTQ, "auto_round:llm_compressor")),
    ("backend", hub.auto_round(GPTQ, None).saying(backend="auto_round:gptq:marlin")),
    ("in doubt", hub.auto_round(hub.gptq(3), None).saying(backend="auto_round")),
    ("the other version", hub.auto_round(SYMMETRIC_V1, "auto_round:gptqmodel").saying(sym=True)),
    ("data_type", hub.auto_round(GPTQ, "auto_round").saying(data_type="mx_fp")),
    *((name, CT.saying(format=name)) for name in ("marlin-24", "mxfp6-pack-quantized", "lut-b")),
    ("transform_config", CT.saying(transform_config={"config_groups": {"u": {}}})),
    ("sparsity_config", CT.saying(sparsity_config={"format": "sparse-24-bitmask"})),
    ("num_bits=8", hub.with_weight_settings(CT, num_bits=8)),
    ("num_bits=4", hub.with_weight_settings(INT8, num_bits=4)),
    ("group_size=32", hub.with_weight_settings(CT, group_size=32)),
    ("actorder", hub.with_weight_settings(CT, actorder="group")),
    ("no weight_zero_point", hub.with_weight_settings(CT, symmetric=False)),
    ("symmetric", hub.with_weight_settings(hub.ct_packed(symmetric=False), symmetric=True)),
    ("symmetric", hub.with_weight_settings(hub.ct_int8(symmetric=False), symmetric=True)),
    ("type=", hub.with_weight_settings(INT8, type="float")),
    ("weight_shape", CT.having(weight_shape=np.array([16, 256]))),
    ("quantization_status", INT8.having(weight=gaussian(32, 256))),
    ("has no scales", INT8.having(weight_scale=None)),
    ("weight_global_scale is 0", hub.ct_nvfp4().having(weight_global_scale=0 * ONE)),
    ("weight_block_size", FP8.saying(weight_block_size=[64, 64])),
    ("weight_block_size", FP8.saying(weight_block_size=None)),
    ("e5m2", FP8.saying(fmt="e5m2")),
    ("fnuz", FP8.saying(fmt="float8_e4m3fnuz")),
    ("no weight_scale_inv", FP8.having(weight_scale_inv=None)),
    ("its weight is float32", FP8.having(weight=gaussian(256, 256))),
    ("its weight_scale,", FP8.having(weight_scale=ONE)),
    ("expert_dtype", hub.fp4_expert().saying(expert_dtype=None)),
    ("no scales", hub.gpt_oss().having(_scales=None)),
    ("W4A8_AWQ", NVFP4.saying(quant_algo="W4A8_AWQ")),
    ('quant_algo="FP8"', NVFP4.saying(quant_algo="FP8")),
    ("no quantized_layers", MIXED),
    ("W4A16_AWQ", MIXED.saying(quantized_layers={"fc": {"quant_algo": "W4A16_AWQ"}})),
    ('quant_algo="FP8"', MIXED.saying(quantized_layers={"fc": {"quant_algo": "FP8"}})),
    ("no weight_scale_2", NVFP4.having(weight_scale_2=None)),
    ("svdquant_lora_a", NVFP4.having(svdquant_lora_a=gaussian(4, 256))),
    ("load_in_8bit", BNB.saying(load_in_8bit=True)),
    ("bnb_4bit_quant_type", BNB.saying(load_in_4bit=True, bnb_4bit_quant_type="fp4")),
    ("blocksize=128", _with_state(BNB, blocksize=128)),
    ("not of the shape", _with_state(BNB, shape=[32, 128])),
    ("zeros in its quant_state", _with_state(BNB, zeros=1)),
    ("weight_format", hub.bnb_int8().having(weight_format=np.array(2, "u1"))),
    ("group_size=32", MLX.saying(group_size=32)),
    ("mode=", MLX.saying(mode="mxfp4", group_size=32)),
    ("mode=", hub.mlx_floats("mxfp4").saying(mode=None)),
    ("no biases", MLX.having(biases=None)),
    ("global_scale", hub.mlx_floats("nvfp4").having(global_scale=ONE)),
    *((name, hub.comfy(INT8, format=name)) for name in ("awq_w4a16", "svdquant_w4a4")),
    ("3.5 bits", EXL3.having(trellis=np.zeros((16, 8, 56), "i2"))),
    ("multiplier", EXL3.having(mul1=np.array(3, "i4"))),
    ("codebook=", EXL3.saying(codebook="mcg")),
    ("convrot in its marker", hub.comfy_nvfp4(convrot=True)),
    ("weight_scale is", hub.comfy(NVFP4, format="nvfp4")),
    (
        "other than 1",
        hub.Layer({"weight": ONE, "scale_weight": 2 * ONE, "scaled_fp8": FLAG}, None, 0),
    ),
    ("'fc.x.weight_scale' belongs to no", AWQ.having(**{"x.weight_scale": ONE})),
    ("'fc.x.pre_quant_scale' belongs to no", NVFP4.having(**{"x.pre_quant_scale": ONE})),
]


@pytest.mark.parametrize(("words", "layer"), REFUSED, ids=[words for words, _ in REFUSED])
def test_what_could_give_wrong_numbers_is_refused_by_name(words, layer, tmp_path):
    with pytest.raises(gq.GizquantError) as refusal:
        gq.load(written(tmp_path, layer))
    assert re.search(words, str(refusal.value).replace(str(tmp_path), ""))


@pytest.mark.parametrize("case", FIXTURES)
def test_inspect_reads_no_weights(case, monkeypatch):
    def only_headers(path, offset, shape, dtype):
        entry = checkpoint.on_disk(path, offset, shape, dtype)
        return (
            entry if len(shape) == 1 and dtype.kind in "iu" else checkpoint.Entry(entry.spec, None)
        )

    monkeypatch.setattr(container, "on_disk", only_headers)
    with np.load(DATA / "hub" / case / "expected.npz") as expected:
        assert set(expected) <= formats_in(DATA / "hub" / case).keys()


@pytest.mark.parametrize(
    "make",
    [
        *(functools.partial(hub.gptq, bits, size) for bits, size in [(2, 16), (2, 32), (3, 32)]),
        functools.partial(hub.gptq, act_order=True),
        functools.partial(hub.bnb, nested=True),
        *(hub.ct_nvfp4, hub.fp8, hub.mlx, hub.gpt_oss),
    ],
)
def test_memory_is_within_a_tenth_of_the_file_s(make, tmp_path):
    layer = make(shape=(256, 2048))
    held = reading.read(written(tmp_path, layer)).entries["fc.weight"].nbytes
    assert held <= 1.1 * sum(tensor.nbytes for tensor in layer.tensors.values())


def test_alike_layers_share_one_program(tmp_path):
    layer = hub.gptq(act_order=True)
    gq.load(written(tmp_path, layer))
    programs = streams.repack._cache_size()
    other = layer.having(g_idx=layer.tensors["g_idx"][::-1])
    assert (
        len(gq.load(hub.write(tmp_path, layer.named("a") | other.named("b"), layer.settings))) == 2
    )
    assert streams.repack._cache_size() == programs


@pytest.mark.parametrize("variant", ["ct, act-order", "modelopt, pre_quant_scale", "mlx, 3 bits"])
def test_loaded_weights_work_under_transformations(variant, tmp_path):
    layer, x = VARIANTS[variant](), gaussian(2, 3, hub.INPUTS)
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    by_rows = jax.NamedSharding(mesh, jax.P("model"))
    q = gq.load(written(tmp_path, layer), sharding=by_rows)["fc.weight"]
    assert q.codes.sharding.num_devices == 2 and not q.codes.sharding.is_fully_replicated

    @jax.jit
    def results(q, x):
        fused = gq.fuse(lambda w, x: (x @ w.T).sum())
        return jax.vmap(gq.linear, (0, None))(x, q), jax.grad(fused, 1)(q, x)

    y, gradient = results(q, x)
    assert distance(y, x @ layer.weight.T) < 1e-5
    assert distance(gradient, np.broadcast_to(layer.weight.sum(0), x.shape)) < 1e-5
