"""Which tensors `convert` packs, and what it says of the others."""

import fnmatch
import re

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import gizquant_jax as gq
from gizquant_jax._convert.rules import NameIndex
from gizquant_jax._core import expert_stacks
from gizquant_jax._core.tensor_kinds import Kind, kinds_of
from tests.support import tiny
from tests.support.helpers import assert_same, formats_in, gaussian, refusal, run, weight

SQUARE, WIDE, NARROW, VOCABULARY = (768, 768), (3072, 768), (8, 768), (32000, 768)
REAL_NAMES = {
    Kind.LINEAR: {
        "stablelm.layers.0.mlp.up_proj.weight": WIDE,
        "ensemble.members.0.query.weight": SQUARE,
        "decoder.upscaler.weight": SQUARE,
        "layers.0.normal_head.weight": SQUARE,
        "model.layers.0.mlp.experts.0.gate_proj.weight": (256, 768),
        "model.layers.0.mlp.shared_expert.gate_proj.weight": (256, 768),
        "model.layers.1.mlp.gate.weight": WIDE,
        "moe.experts.0.gate.weight": (256, 768),
        "moe.experts.0.up.weight": (256, 768),
        "blk.0.ffn_gate.weight": (256, 768),
        "blk.0.ffn_gate_exps.weight": (8, 256, 768),
        "blk.0.time_mix_key.weight": SQUARE,
        "blocks.0.att.gate.weight": SQUARE,
        "blocks.0.att.output.weight": SQUARE,
        "backbone.layers.0.mixer.dt_proj.weight": (1536, 48),
        "encoder.block.0.layer.1.DenseReluDense.wi_0.weight": WIDE,
        "bert.encoder.layer.0.attention.output.dense.weight": SQUARE,
        "albert.encoder.embedding_hidden_mapping_in.weight": (768, 128),
        "lm_head.dense.weight": SQUARE,
        "encoder.layers.0.self_attn.linear_pos.weight": SQUARE,
        "layers.0.pos_ffn.w_1.weight": WIDE,
        "transformer_blocks.0.norm1.linear.weight": WIDE,
        "time_embedding.linear_1.weight": WIDE,
        "time_embed.0.weight": WIDE,
        "context_embedder.weight": WIDE,
        "attn.in_proj_weight": WIDE,
        "params.Dense_0.kernel": SQUARE,
    },
    Kind.EMBEDDING: dict.fromkeys(
        [
            *("model.embed_tokens.weight", "transformer.wte.weight", "shared.weight"),
            *("bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"),
            *("gpt_neox.embed_in.weight", "embed_out.weight", "emb.weight", "head.weight"),
            *("token_embd.weight", "output.weight", "lm_head.weight", "lm_head.decoder.weight"),
            *("proj_out.weight", "transformer.output_layer.weight", "embed.W_E"),
            *("params.Embed_0.embedding", "embedder.input_embedding", "tok_embeddings.weight"),
        ],
        VOCABULARY,
    )
    | {"decoder.logits_dense.kernel": VOCABULARY[::-1]},
    Kind.POSITIONS: {
        "wpe.weight": (1024, 768),
        "model.encoder.embed_positions.weight": (1500, 768),
        "bert.embeddings.token_type_embeddings.weight": (2, 768),
        "vit.embeddings.position_embeddings": (1, 197, 768),
        "encoder.rel_embeddings.weight": (512, 768),
        "blocks.0.attn.relative_position_bias_table": (169, 12),
        "rotary_emb.cos_cached": (2048, 64),
        "token_types.weight": (2, 768),
    },
    Kind.ROUTER: dict.fromkeys(
        [
            *("layers.0.mlp.gate.wg.weight", "layers.0.block_sparse_moe.gate.weight"),
            *("layers.0.mlp.gate.weight", "layers.0.mlp.router.classifier.weight"),
            *("layers.0.feed_forward.router.weight", "blk.0.ffn_gate_inp.weight"),
            *("layers.0.ffn.router.layer.weight", "layers.0.moe.gate.linear.weight"),
        ],
        NARROW,
    )
    | {"layers_0.MoeBlock_0.gate.kernel": NARROW[::-1]},
    Kind.ELEMENTWISE: {
        "encoder.block.0.layer.0.SelfAttention.query.bias": (12, 64),
        "layers.0.self_attn.q_norm.weight": (12, 64),
        "params.LayerNorm_0.scale": (12, 768),
        "layers.0.mlp.experts.gate_up_proj_bias": (32, 768),
        "layers.0.mlp.up_proj.weight_scale_inv": (24, 6),
        "backbone.layers.0.mixer.A_log": (1536, 16),
        "backbone.layers.0.mixer.conv1d.weight": (1536, 1, 4),
        "blocks.0.att.time_faaaa": (12, 64),
        "rwkv.blocks.0.attention.time_decay_w1": (768, 64),
        "blocks.0.att.w1": (768, 64),
        "transformer_blocks.0.scale_shift_table": (6, 768),
        "cls_token": (1, 1, 768),
    },
    Kind.TABLE: {"causal_mask": (1024, 1024), "quantizer.codebook.weight": (1024, 256)},
}


def test_real_architectures_names():
    shapes = {name: shape for names in REAL_NAMES.values() for name, shape in names.items()}
    assert kinds_of(shapes) == {name: kind for kind, names in REAL_NAMES.items() for name in names}


def write_gguf(path, shapes):
    writer = gguf.GGUFWriter(path, "rwkv6")
    for name, shape in shapes.items():
        writer.add_tensor(name, gaussian(*shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def planned(*words):
    """The format and the reason of each tensor in a dry run's table."""
    rows = [re.split("  +", line) for line in run(*words, "--dry-run").stdout.splitlines()[1:]]
    return {row[0]: (row[1], *row[3:-1]) for row in rows if len(row) > 1}


@pytest.mark.parametrize(
    ("words", "format"),
    [([], "k4"), (["--rule", "*=q8_0"], "q8_0"), (["-f", "dense:float16"], "float16")],
)
def test_what_llama_quantize_keeps_is_kept(words, format, tmp_path):
    kept = [
        *("blk.0.time_mix_first.weight", "blk.0.time_mix_w1.weight", "blk.0.time_mix_g2.weight"),
        *("blk.0.time_mix_decay_w2.weight", "blk.0.time_mix_lerp_fused.weight"),
        *("blk.0.shortconv.conv.weight", "blk.0.altup_router.weight", "blk.0.laurel_l.weight"),
        *("per_layer_model_proj.weight", "enc.blk.0.attn_rel_b.weight", "blk.0.ssm_d"),
    ]
    shapes = dict.fromkeys([*kept, "blk.0.time_mix_key.weight"], (32, 256))
    source, output = write_gguf(tmp_path / "in.gguf", shapes), tmp_path / "out.gguf"
    run("convert", source, "-o", output, *words)
    assert list(formats_in(output).values()) == ["float32"] * len(kept) + [format]


def test_a_rule_for_just_such_a_tensor_is_followed_with_a_warning(tmp_path):
    source = write_gguf(tmp_path / "in.gguf", {"blk.0.time_mix_first.weight": (32, 256)})
    result = run("convert", source, "-o", tmp_path / "out.gguf", "--rule", "*first*=k4")
    assert "llama.cpp may fail" in result.stderr and "1 in k4" in result.stdout


def test_one_line_for_each_kind_of_note(tmp_path):
    shapes = {f"blk.{n}.ffn_up.weight": (32, 320) for n in range(30)}
    shapes |= {f"blk.{n}.ffn_down.weight": (32, 100 + n) for n in range(20)}
    source = write_gguf(tmp_path / "in.gguf", shapes)
    fallbacks, misfits = run(
        "convert", source, "-o", tmp_path / "out.gguf", "--dry-run"
    ).stderr.splitlines()
    assert "30 tensors, such as 'blk.0.ffn_up.weight', fall back to q5_0" in fallbacks
    assert "20 tensors, such as 'blk.0.ffn_down.weight', stay as they are" in misfits


@pytest.mark.parametrize("name", ["out", "out.gguf"])
@pytest.mark.slow
def test_a_dry_run_foretells_the_output_from_headers_alone(name, gpt2, tmp_path, monkeypatch):
    words = "convert", gpt2, "-o", tmp_path / name
    with monkeypatch.context() as patch:
        patch.delattr(np, "fromfile")
        table, last_line = planned(*words), run(*words, "--dry-run").stdout.splitlines()[-1]
    assert not list(tmp_path.iterdir())
    run(*words)
    assert {name: row[0] for name, row in table.items()} == formats_in(tmp_path / name)
    assert all((len(row) == 2) == (row[0] == "float32") for row in table.values())
    written = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
    foretold = float(re.search(r"would take about (\S+) kB", last_line)[1])
    assert 1000 * foretold == pytest.approx(written, rel=0.01)


def test_a_dry_run_does_not_compare_a_tied_head(tmp_path, monkeypatch):
    source = tiny.llama(tmp_path / "in", tie_word_embeddings=True)
    monkeypatch.delattr(np, "fromfile")
    table = planned("convert", source, "-o", tmp_path / "out.gguf", "--embeddings")
    assert table["token_embd.weight"] == ("k4",) and "output.weight" not in table


def test_a_dry_run_leaves_a_budget_open(gpt2, tmp_path):
    words = "convert", gpt2, "-o", tmp_path / "out", "--size", "900kB", "--dry-run"
    table = run(*words).stdout
    assert table.count("by budget") == 8 and table.endswith("would take at most 900.0 kB\n")


def test_convert_and_summary_say_what_stayed_dense(tmp_path):
    tensors = {
        "stablelm.up_proj.weight": gaussian(32, 256),
        "mlp.gate.wg.weight": gaussian(8, 256),
        "embed.weight": gaussian(24, 256),
    }
    save_file(tensors, source := tmp_path / "in.safetensors")
    report = run("convert", source, "-o", output := tmp_path / "out").stdout
    assert report.splitlines()[1] == (
        "2 stayed dense: 8,192 weights (50.0%), 32.8 kB "
        "(embedding or head: 24.6 kB; router: 8.2 kB)"
    )
    subtotals = [" ".join(row.split()) for row in gq.summary(gq.load(output)).splitlines()[-3:-1]]
    assert subtotals == [
        "1 dense: embedding or head 6,144 32.000 24.6 kB",
        "1 dense: router 2,048 32.000 8.2 kB",
    ]


@pytest.mark.parametrize(
    ("name", "shape", "value"),
    [
        ("norm.weight", (256,), np.nan),
        ("norm.weight", (256,), -np.inf),
        ("embed.weight", (8, 256), np.inf),
        ("attn.mask", (8, 8), np.nan),
    ],
)
def test_a_copied_tensor_that_is_not_finite_is_named(name, shape, value, tmp_path):
    broken = np.ones(shape, np.float16)
    broken.flat[5] = value
    save_file({"a.weight": gaussian(32, 256), name: broken}, source := tmp_path / "in.safetensors")
    words = "convert", source, "-o", tmp_path / "out"
    assert f"{name!r} has NaN or infinite values" in refusal(*words)
    assert list(tmp_path.iterdir()) == [source]
    assert f"{name!r} has NaN" in run(*words, "--rule", f"{name}=keep").stderr


@pytest.mark.parametrize("words", [[], ["--rule", "*=dense:float16"]])
def test_a_mask_may_hold_minus_infinity(words, tmp_path):
    mask = np.triu(np.full((8, 8), -np.inf, np.float32), 1)
    save_file({"a.weight": gaussian(32, 256), "attn_mask": mask}, tmp_path / "in.safetensors")
    output = tmp_path / "out.safetensors"
    assert not run("convert", tmp_path / "in.safetensors", "-o", output, "-q", *words).stderr
    assert np.array_equal(load_file(output)["attn_mask"], mask)


@pytest.mark.parametrize(
    ("source", "format", "output"),
    [
        *(("in.gguf", "q2_k", output) for output in ("out", "out.safetensors", "out.gguf")),
        *(("in.onnx", "int8", output) for output in ("out", "out.onnx")),
        *(("in", format, "out") for format in ("q3", "w4")),
        ("in.safetensors", "k6", "out.gguf"),
    ],
)
def test_a_quantized_source_is_not_rounded_again_unasked(source, format, output, tmp_path):
    gq.save(tmp_path / source, {"a.weight": weight(format), "b.weight": gaussian(32, 256)})
    assert "kept so" in run("convert", tmp_path / source, "-o", tmp_path / output).stderr
    assert_same(gq.load(tmp_path / output), gq.load(tmp_path / source))


def test_rules_and_embeddings_round_only_what_they_name(tmp_path):
    tree = {"a.weight": weight("q3"), "b.weight": weight("q5"), "c.weight": gaussian(32, 256)}
    tables = {"embed.weight": gaussian(32, 256), "lm_head.weight": weight("q8")}
    gq.save(source := tmp_path / "in", tree | tables)
    table = planned("convert", source, "-o", tmp_path / "out", "--embeddings", "--rule", "b.*=q2")
    assert [row[0] for row in table.values()] == ["q3", "q2", "float32", "q4", "q8"]


def test_a_container_that_cannot_keep_the_source_needs_a_format(llama, tmp_path):
    name = "model.layers.0.self_attn.k_proj.weight"
    tensors = gq.load(llama) | {name: weight("q4", 128, 256)}
    gq.save(source := tmp_path / "in", tensors, metadata_from=llama)
    for output in ("out.gguf", "out.onnx"):
        assert f"cannot hold {name!r} in q4" in refusal("convert", source, "-o", tmp_path / output)
    said = run("convert", source, "-o", tmp_path / "out.gguf", "-f", "k4", "--dry-run").stderr
    assert "quantized twice" in said


@pytest.mark.parametrize(("dtype", "format"), [(np.float16, "float16"), (np.float32, "q4")])
def test_a_weight_that_would_grow_stays_dense(dtype, format, tmp_path):
    tensors = {"thin.weight": gaussian(4, 128).astype(dtype), "a.weight": gaussian(32, 256)}
    save_file(tensors, source := tmp_path / "in.safetensors")
    assert planned("convert", source, "-o", tmp_path / "out")["thin.weight"][0] == format


E, H, F = 4, 256, 128  # Experts, the model's width, and that of an expert's hidden layer.
STACKS = {
    "gpt-oss": (1, {"experts.gate_up_proj": (E, H, 2 * H), "experts.down_proj": (E, H, H)}),
    "Llama 4": (1, {"experts.gate_up_proj": (E, H, 2 * F), "experts.down_proj": (E, F, H)}),
    "Qwen3.5": (2, {"experts.gate_up_proj": (E, 2 * F, H), "experts.down_proj": (E, H, F)}),
    "OpenAI's": (2, {"mlp1_weight": (E, 2 * H, H), "mlp2_weight": (E, H, H)}),
    "Granite": (2, {"input_linear.weight": (E, 2 * F, H), "output_linear.weight": (E, H, F)}),
    "Aria": (1, {"experts.fc1.weight": (E, H, 2 * F), "experts.fc2.weight": (E, F, H)}),
    "MLX": (2, {"switch_mlp.up_proj.weight": (E, F, H), "switch_mlp.down_proj.weight": (E, H, F)}),
    "MaxText": (1, {"wi_0": (E, H, F), "wi_1": (E, H, F), "wo": (E, F, H)}),
    "square": (None, {"experts.up_proj": (E, H, H), "experts.down_proj": (E, H, H)}),
    "convolutions": (None, {"fc1.weight": (F, H, 3), "fc2.weight": (H, F, 3)}),
}


@pytest.mark.parametrize("model", STACKS)
def test_stacks_of_experts_are_packed_along_their_inputs_or_named(model, tmp_path):
    axis, stacks = STACKS[model]
    stacks = {f"layers.0.mlp.{name}": shape for name, shape in stacks.items()}
    shapes = stacks | {"layers.0.mlp.router.weight": (E, H), "layers.0.q_proj.weight": (32, H)}
    assert expert_stacks.input_axes(shapes) == (dict.fromkeys(stacks, axis) if axis else {})
    source = tmp_path / "in.safetensors"
    save_file({name: np.zeros(shape, np.float16) for name, shape in shapes.items()}, source)
    words = "convert", source, "-o", tmp_path / "out"
    assert {planned(*words)[name][0] for name in stacks} == {"q4" if axis else "float16"}
    assert ("--input-axis" in run(*words, "--dry-run").stderr) == (axis is None)


@pytest.mark.peers
@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4_text", "granitemoe", "olmoe"])
@pytest.mark.sample(2)
def test_the_experts_that_transformers_saves_are_packed(model_type, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 32}
    counts = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 1}
    experts = "num_experts" if model_type == "olmoe" else "num_local_experts"
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=64, pad_token_id=0, **sizes, **counts, **{experts: 2}
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path / "in", save_original_format=False)
    run("convert", tmp_path / "in", "-o", tmp_path / "out")
    stacks = {name: q for name, q in gq.load(tmp_path / "out").items() if q.ndim == 3}
    inputs = {name.split(".")[-1]: q.shape[q.input_axes[0]] for name, q in stacks.items()}
    assert inputs == {"gate_up_proj": 128, "down_proj": 256}
    assert all(q.stack == (2,) for q in stacks.values())


PIECES = st.lists(st.sampled_from(["layer.", "1", "12", ".up", "[", "]", "!"]), max_size=4)
WILD = st.lists(
    st.sampled_from(["layer.", "1", ".up", "*", "?", "[12]", "[!1]", "[", "]"]), max_size=4
)


@given(st.lists(PIECES.map("".join), min_size=20), st.lists(WILD.map("".join), min_size=20))
def test_the_index_of_names_matches_as_the_shell_does(names, patterns):
    index = NameIndex(names)
    for pattern in (*patterns, *names, *(f"*{name[1:]}" for name in names)):
        wanted = {name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)}
        assert set(index.matching(pattern)) == wanted


@pytest.mark.parametrize("pattern", ["model.layers.{}.up.weight", "*.{}.up.*", "*layers.{}.*"])
def test_a_rule_for_each_tensor_tries_few_names(pattern, monkeypatch):
    tried, plain_filter = [], fnmatch.filter

    def counting_filter(names, pattern):
        tried.append(len(names))
        return plain_filter(names, pattern)

    monkeypatch.setattr(fnmatch, "filter", counting_filter)
    names = [f"model.layers.{number}.up.weight" for number in range(1000)]
    index = NameIndex(names)
    assert all(index.matching(pattern.format(n)) == [name] for n, name in enumerate(names))
    assert sum(tried) < 3 * len(names)
