"""A small transformer trained from scratch in each way, and the memory of a step of LoRA."""

import functools
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import gizquant_jax as gq
from benchmarks.common import verdict

WIDTH, LAYERS, CONTEXT, BATCH, STEPS = 128, 2, 64, 8, 1000


class Transformer(nn.Module):
    """It predicts the next byte."""

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(256, WIDTH)(tokens) + nn.Embed(CONTEXT, WIDTH)(jnp.arange(CONTEXT))
        for _ in range(LAYERS):
            heads = nn.Dense(3 * WIDTH)(nn.LayerNorm()(x)).reshape(*x.shape[:2], 12, -1)
            mixed = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
            x += nn.Dense(WIDTH)(mixed.reshape(x.shape))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(256)(nn.LayerNorm()(x))


def windows(path, *shape):
    data = np.frombuffer(path.read_bytes(), np.uint8).astype(np.int32)
    starts = np.random.default_rng(0).integers(len(data) - CONTEXT, size=(*shape, 1))
    return data[starts + np.arange(CONTEXT + 1)]


def cross_entropy(logits, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def nbytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def in_float(params, tokens, key):
    return Transformer().apply(params, tokens)


def by_us(format, params, tokens, key):
    return gq.training.low_precision(Transformer().apply, format, key=key)(params, tokens)


def by_qwix(dtype, params, tokens, key):
    import qwix

    rule = qwix.QtRule(
        module_path=".*Dense.*",
        weight_qtype=dtype,
        act_qtype=dtype,
        bwd_qtype=dtype,
        bwd_stochastic_rounding="uniform" if dtype == jnp.int8 else None,
    )
    model = qwix.quantize_model(Transformer(), qwix.QtProvider([rule]))
    return model.apply(params, tokens, rngs={"stochastic_rounding": key})


RUNS = {
    # How the model runs, the bits of AdamW's moments, and the most loss aimed for beside float's.
    "float": (in_float, None, None),
    "int8": (functools.partial(by_us, "int8"), None, 1.02),
    "fp8": (functools.partial(by_us, "fp8"), None, 1.02),
    "qwix int8": (functools.partial(by_qwix, jnp.int8), None, None),
    "qwix fp8": (functools.partial(by_qwix, jnp.float8_e4m3fn), None, None),
    "8-bit state": (in_float, 8, 1.02),
    "4-bit state": (in_float, 4, None),
}


def train(apply, state_bits, batches, test):
    """The held-out loss of the model as it was trained, and the bytes of the optimizer's state."""
    optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 3e-3, 50, STEPS))
    if state_bits:
        optimizer = gq.training.quantized_state(optimizer, state_bits)

    def loss(params, tokens, key):
        return cross_entropy(apply(params, tokens[:, :-1], key), tokens)

    @jax.jit
    def step(params, state, tokens, key):
        updates, state = optimizer.update(jax.grad(loss)(params, tokens, key), state, params)
        return optax.apply_updates(params, updates), state

    params = jax.jit(Transformer().init)(jax.random.key(0), test[:1, :-1])
    state = optimizer.init(params)
    for tokens, key in zip(batches, jax.random.split(jax.random.key(1), STEPS), strict=True):
        params, state = step(params, state, tokens, key)
    return float(jax.jit(loss)(params, test, key)), nbytes(state)


def losses(arguments):
    """Held-out loss after training on the calibration text"""
    batches, test = windows(arguments.calibration, STEPS, BATCH), windows(arguments.test, 512)
    baseline = None
    for name, (apply, state_bits, most) in RUNS.items():
        start = time.perf_counter()
        loss, state_bytes = train(apply, state_bits, batches, test)
        baseline = baseline or (loss, state_bytes)
        ratio = loss / baseline[0]
        print(
            f"  {name:12} {loss:.4f}, {ratio:.4f} of float's;",
            f"state {state_bytes / baseline[1]:.3f}; {time.perf_counter() - start:.0f} s",
            verdict(ratio, most=most),
            flush=True,
        )


def llama_loss(params, tokens, adapters=None):
    """Llama 2 7B under `scan` and `remat`, without its rotary step. Adapters are float LoRA's."""

    @jax.checkpoint
    def block(x, layer):
        weights, low_rank = layer

        def linear(name, x):
            y = x @ weights[name]
            if low_rank is not None:
                y += x @ low_rank[f"blocks.{name}.down"] @ low_rank[f"blocks.{name}.up"]
            return y

        normed = jax.nn.standardize(x)
        heads = (linear(name, normed).reshape(*x.shape[:2], 32, -1) for name in "qkv")
        x += linear("o", jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape))
        normed = jax.nn.standardize(x)
        return x + linear("down", jax.nn.silu(linear("gate", normed)) * linear("up", normed)), None

    x, _ = jax.lax.scan(block, params["embeddings"][tokens[:, :-1]], (params["blocks"], adapters))
    return cross_entropy(jax.nn.standardize(x) @ params["head"], tokens)


def lora(_):
    """Peak memory of a step of LoRA at rank 16, 512 tokens and 7B weights, as XLA allocates it"""
    blocks = dict.fromkeys("qkvo", (4096, 4096)) | dict.fromkeys(("gate", "up"), (4096, 11008))
    blocks["down"] = (11008, 4096)
    floats = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    params = {
        "blocks": {name: floats((32, *shape)) for name, shape in blocks.items()},
        "embeddings": floats((32000, 4096)),
        "head": floats((4096, 32000)),
    }
    tokens, optimizer = np.zeros((1, 513), np.int32), optax.adamw(1e-4)
    linears = gq.find_linears(llama_loss, params, tokens)
    del linears["head"]
    packed = jax.eval_shape(lambda params: gq.quantize(params, "q4", linears), params)
    adapters = jax.eval_shape(lambda: gq.training.init_adapters(packed, jax.random.key(0), 16))

    def report(name, loss, base):
        @jax.jit(donate_argnums=(1, 2))
        def step(base, adapters, state):
            gradients = jax.grad(loss, 1)(base, adapters, tokens)
            updates, state = optimizer.update(gradients, state, adapters)
            return optax.apply_updates(adapters, updates), state

        state = jax.eval_shape(optimizer.init, adapters)
        memory = step.lower(base, adapters, state).compile().memory_analysis()
        peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
        print(f"  {name}: {peak / 1e9:.1f} GB, of which the base is {nbytes(base) / 1e9:.1f} GB")

    report("float32", lambda params, adapters, tokens: llama_loss(params, tokens, adapters), params)
    report("q4", gq.training.with_adapters(llama_loss, strict=True), packed)


def main(arguments):
    for section in (losses, lora):
        if not arguments.only or section.__name__ in arguments.only:
            print(f"{section.__doc__}:", flush=True)
            section(arguments)
