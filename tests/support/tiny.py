"""Small random models, laid out as the hub has them."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import load_file, save_file

from tests.support.helpers import ROOT

TEXT = (ROOT / "LICENSE").read_text() * 4
WIDTH, VOCABULARY, CONTEXT = 256, 320, 64
EXPERTS = 4
MIXTURES = {
    "mixtral": ("block_sparse_moe", ("w1", "w3", "w2")),
    "qwen3_moe": ("mlp", ("gate_proj", "up_proj", "down_proj")),
}


def write_tokenizer(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 4,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))


def _write(folder, config, shapes):
    rng = np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    tensors = {
        name: 0.05 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()
    }
    tensors |= {k: v + 1 for k, v in tensors.items() if v.ndim == 1 and k.endswith("weight")}
    save_file(tensors, folder / "model.safetensors")
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    (folder / "config.json").write_text(json.dumps(tokens | config))
    write_tokenizer(folder)
    return folder


def gpt2(folder, **options):
    config = {
        "model_type": "gpt2",
        "n_embd": WIDTH,
        "n_head": 4,
        "n_layer": 2,
        "n_positions": CONTEXT,
        "n_inner": WIDTH,
    }
    block = {"ln_1": (WIDTH,), "ln_2": (WIDTH,), "attn.c_attn": (WIDTH, 3 * WIDTH)}
    block |= dict.fromkeys(("attn.c_proj", "mlp.c_fc", "mlp.c_proj"), (WIDTH, WIDTH))
    parts = {f"h.{n}.{k}": v for n in range(2) for k, v in block.items()} | {"ln_f": (WIDTH,)}
    shapes = {f"{k}.weight": v for k, v in parts.items()} | {
        f"{k}.bias": v[-1:] for k, v in parts.items()
    }
    return _write(
        folder,
        config | options,
        shapes | {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (CONTEXT, WIDTH)},
    )


def llama(folder, family="llama", **options):
    """`options` go into config.json. Those for the heads and for biases shape the tensors too."""
    config = {
        **{"model_type": family, "hidden_size": WIDTH, "intermediate_size": 320, "head_dim": 64},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2},
        **{"max_position_embeddings": CONTEXT, "rms_norm_eps": 1e-5, **options},
    }
    head_size = config["head_dim"]
    queries = config["num_attention_heads"] * head_size
    keys = config["num_key_value_heads"] * head_size
    block = {
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
        "self_attn.q_proj": (queries, WIDTH),
        "self_attn.k_proj": (keys, WIDTH),
        "self_attn.v_proj": (keys, WIDTH),
        "self_attn.o_proj": (WIDTH, queries),
        "mlp.gate_proj": (320, WIDTH),
        "mlp.up_proj": (320, WIDTH),
        "mlp.down_proj": (WIDTH, 320),
    }
    if family in MIXTURES:
        parent, (gate, up, down) = MIXTURES[family]
        block = {name: shape for name, shape in block.items() if not name.startswith("mlp.")}
        block[f"{parent}.gate"] = (EXPERTS, WIDTH)
        for expert in range(EXPERTS):
            shapes = {gate: (320, WIDTH), up: (320, WIDTH), down: (WIDTH, 320)}
            block |= {f"{parent}.experts.{expert}.{name}": shapes[name] for name in shapes}
        own = {"num_local_experts": EXPERTS}
        if family == "qwen3_moe":
            own = {"num_experts": EXPERTS, "moe_intermediate_size": 320, "intermediate_size": 96}
        config |= {"num_experts_per_tok": 2, **own, **options}
    if family.startswith("qwen3"):
        block |= {"self_attn.q_norm": (head_size,), "self_attn.k_norm": (head_size,)}
    biased = []
    if family == "qwen2":
        biased += [f"self_attn.{part}_proj" for part in "qkv"]
    if config.get("attention_bias"):
        biased += [f"self_attn.{part}_proj" for part in "qkvo"]
    if config.get("mlp_bias"):
        biased += [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    parts = {f"{name}.weight": shape for name, shape in block.items()}
    parts |= {f"{name}.bias": block[name][:1] for name in biased}
    shapes = {f"model.layers.{n}.{name}": shape for n in range(2) for name, shape in parts.items()}
    shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (VOCABULARY, WIDTH))
    return _write(folder, config, shapes | {"model.norm.weight": (WIDTH,)})


def model(folder, model_type, **options):
    return gpt2(folder, **options) if model_type == "gpt2" else llama(folder, model_type, **options)


def update_json(path, **values):
    before = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(before | values))


def edit_tensors(folder, edit):
    """Replace the model's tensors by what `edit` makes of them."""
    path = folder / "model.safetensors"
    save_file(edit({name: array.copy() for name, array in load_file(path).items()}), path)


SPLIT_PATTERNS = {
    "qwen2": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "llama-bpe": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "tekken": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}
TOKENIZERS = [*SPLIT_PATTERNS, "sentencepiece", "metaspace"]
AWKWARD = "It's the 12345.6  naïve theSoftware;\n/\n\tdef f(x): x**2  # 日本語 🙂 I'LL "


def _byte_level(kind):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=kind != "qwen2"))
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # Trained without its rule, it has merges across words, which a wrong rule would let happen.
    tokenizer.pre_tokenizer = to_bytes
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 4,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=to_bytes.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT] + ["12345", "eS", ";\n/"] * 99, trainer)
    words = tokenizers.pre_tokenizers.Split(tokenizers.Regex(SPLIT_PATTERNS[kind]), "isolated")
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([words, to_bytes])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


def _sentencepiece(kind):
    """As transformers converts one: each way to make a piece is a merge, in the pieces' order."""
    pieces = ["▁t", "he", "▁the", "th", "re", "ar", "are", "wa", "ware", "of", "▁of", "ft", "oft"]
    pieces += ["So", "▁S", "▁So", "▁▁", "de", "ef"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [*pieces, *"▁Sadefhnortw"]
    cuts = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    merges = [pair for pair in cuts if set(pair) <= set(tokens)]
    ids = {token: index for index, token in enumerate(tokens)}
    bpe = tokenizers.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    tokenizer = tokenizers.Tokenizer(bpe)
    tokenizer.add_special_tokens(tokens[:3])
    if kind == "metaspace":
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", "first", split=False)
    else:
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = tokenizers.normalizers.Sequence(steps)
    return tokenizer


def with_tokenizer(folder, kind):
    """A Llama with one of `TOKENIZERS`."""
    llama(folder, bos_token_id=1, eos_token_id=2)
    tokenizer = _byte_level(kind) if kind in SPLIT_PATTERNS else _sentencepiece(kind)
    if kind != "qwen2":
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 1)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
