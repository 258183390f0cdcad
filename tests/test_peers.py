"""Real models, against transformers, llama.cpp, comfy-kitchen and onnxruntime."""

import argparse
import inspect
import json

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import gizquant_jax as gq
from benchmarks import peers
from benchmarks.common import GPT2, SMOL
from gizquant_jax import models
from tests.support.architectures import logits_by_transformers
from tests.support.helpers import dense, distance, formats_in, gaussian, run, squared_error

pytestmark = pytest.mark.peers
PROMPT = "The capital of France is"
AWKWARD = "It's 12345.6  naïve\n\n\tdef f(x): return x**2  # 日本語 🙂 I'LL "


def test_a_real_model_chats_as_it_does_in_transformers():
    import transformers

    tokenizer, question = transformers.AutoTokenizer.from_pretrained(SMOL), "Why is the sky blue?"
    messages = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    original = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    tokens = original.generate(**inputs, max_new_tokens=12, do_sample=False)[0]
    found = models.generate(models.load(SMOL), question, chat=True, max_tokens=12)
    assert found.prompt_tokens == inputs["input_ids"].shape[1]
    assert "".join(found) == tokenizer.decode(tokens[found.prompt_tokens :])


@pytest.mark.parametrize("source", [GPT2, SMOL])
def test_real_logits_equal_transformers(source):
    model = models.load(source)
    tokens = model.tokenizer.encode(AWKWARD)
    assert distance(model.logits([tokens]), logits_by_transformers(source, tokens)) < 1e-4


def completion(path):
    return peers.llama(
        "completion", "-m", path, "-p", PROMPT, "-n", 3, "--temp", 0, "-no-cnv"
    ).stdout


@pytest.mark.parametrize("source", [GPT2, SMOL])
def test_llama_cpp_runs_our_files_and_we_run_its(source, tmp_path):
    run("convert", source, "-o", half := tmp_path / "f16.gguf", "-f", "dense:float16")
    (sample := tmp_path / "sample.txt").write_text(AWKWARD)
    tokens = json.loads(peers.llama("tokenize", "-m", half, "-f", sample, "--ids").stdout)
    assert (
        tokens
        == models.load(source).tokenizer.encode(AWKWARD)
        == models.load(half).tokenizer.encode(AWKWARD)
    )
    run("convert", half, "-o", ours := tmp_path / "k4.gguf", "-f", "k4")
    peers.llama("quantize", half, theirs := tmp_path / "Q4_K_M.gguf", "Q4_K_M")
    assert {"k4", "k6"} < set(formats_in(theirs).values())
    for path in (ours, theirs):
        assert run("generate", path, "-p", PROMPT, "-n", 1).stdout.strip() in completion(path)


def test_gpt2_converts_with_the_promised_errors(tmp_path):
    said = run("convert", GPT2, "-o", tmp_path / "q4", "--format", "q4").stdout
    assert "48 in q4: 84,934,656 weights, 4.125 bits" in said and float(said.split()[-1]) < 0.0088
    w = np.asarray(gq.load(GPT2)["h.5.mlp.c_fc.weight"]).T
    rivals = {
        "k4": peers.ggml_rounded(w, "Q4_K"),
        "k6": peers.ggml_rounded(w, "Q6_K"),
        "w4": peers.comfy_decode(peers.comfy_encode(w)),
    }
    for format, theirs in rivals.items():
        assert squared_error(gq.encode(w, format), w) <= distance(theirs, w) ** 2


def test_comfy_kitchen_runs_our_file(gpt2, tmp_path):
    import torch
    from safetensors.torch import load_file

    run("convert", gpt2, "-o", path := tmp_path / "w4.safetensors", "-f", "w4")
    name, tensors, x = "h.0.attn.c_attn.weight", load_file(path), gaussian(5, 256)
    parts = {
        "qdata": tensors[name],
        **{k: tensors[f"{name}_{k}"] for k in ("s_rel", "s_channel", "codebook")},
    }
    q = gq.load(path)[name]
    assert distance(peers.comfy_decode(parts), dense(q).T) < 1e-6
    theirs = peers.comfy().w4a8_int8_linear(torch.tensor(x), **parts, out_dtype=torch.float32)
    assert distance(gq.linear(x, q, activations="int8"), theirs) < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"group_size": 32},
        {"codebook": False},
        {"scale_dtype": "float32"},
        {"bits": 5, "codebook": False},
        {"bits": 3},
    ],
    ids=str,
)
def test_we_read_comfy_kitchen_s_other_forms(options, tmp_path):
    import torch
    from safetensors.torch import save_file

    options = {k: getattr(torch, v) if k == "scale_dtype" else v for k, v in options.items()}
    parts, size = peers.comfy_encode(gaussian(24, 512), **options), options.get("group_size", 16)
    tensors = {
        f"a.weight_{k}".removesuffix("_qdata"): v.contiguous()
        for k, v in parts.items()
        if v is not None
    }
    marker = {"format": f"w{options.get('bits', 4)}a8_int8", "group_size": size}
    save_file(
        tensors,
        tmp_path / "m.safetensors",
        {"_quantization_metadata": json.dumps({"layers": {"a": marker}})},
    )
    assert (
        distance(
            dense(gq.load(tmp_path / "m.safetensors")["a.weight"]),
            peers.comfy_decode(parts, group_size=size),
        )
        < 1e-6
    )


def test_our_onnx_is_as_small_as_onnxruntime_s_and_closer(tmp_path):
    from benchmarks import embeddings

    sentences = [
        line.strip() for line in inspect.getsource(argparse).splitlines() if len(line) > 70
    ]
    found = embeddings.compare(sentences[:100], tmp_path)
    for format in ("int4", "uint4"):
        (size, cosine), (their_size, their_cosine) = found[format], found[f"onnxruntime {format}"]
        assert size < 1.001 * their_size and cosine >= their_cosine


def test_a_hub_id_can_name_one_file():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert formats_in("Xenova/all-MiniLM-L6-v2/onnx/model.onnx") == formats_in(path)
