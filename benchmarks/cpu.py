"""Figures timed on this CPU, each beside its baseline from the same run."""

import functools
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import gizquant_jax as gq
from benchmarks import peers
from benchmarks.common import COMMAND, GPT2, medians, peak_memory, verdict
from gizquant_jax._ops.sample_weights import sample_weight

ERRORS = {
    "q2": 0.117,
    "q3": 0.033,
    "q4": 0.0088,
    "q5": 0.0023,
    "q6": 6e-4,
    "q7": 1.6e-4,
    "q8": 4e-5,
}


def gaussian(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


LINEAR_TARGETS = {("q4", 1): 3, ("q4", 16): 0.95, ("q4", 512): 0.95}
LINEAR_TARGETS |= {(format, 1): 2.5 for format in ("k4", "k6", "w4", "int4")}

HUB_FORMATS = {
    "GPTQ, AWQ": ("uint4:block_size=128:scale_dtype=float16", 2.5),
    "MLX": ("affine:scale_dtype=float16", 2.5),
    "W4A4": ("affine:block_size=none:zero_points=none:rotation_size=256", 2.5),
    **{format: (format, 2.5) for format in ("nf4", "mxfp4", "nvfp4", "q4_1")},
    **{format: (format, None) for format in ("q2_k", "q3_k", "fp8", "mxfp8")},
}
"""The format of each kind of checkpoint, and its target at one token."""


def dense_forms(w):
    return [(lambda x, w: x @ w.T, w), (lambda x, w: w @ x.T, w), (lambda x, w: x @ w, w.T)]


def linear():
    """`linear` at 8192 x 8192, beside the fastest of three dense float32 forms"""
    w = jnp.asarray(gaussian(8192, 8192))
    forms = dense_forms(w)
    packed = {format: gq.encode(w, format) for format in ("q4", "k4", "k6", "w4", "int4")}
    onnxruntime = peers.matmul_nbits(*w.shape)
    print(f"  {gq.plan(packed['q4']).reason}")
    for tokens, rounds in ((1, 100), (16, 25), (512, 7)):
        x = jnp.asarray(gaussian(tokens, 8192))
        calls = {
            n: functools.partial(jax.jit(form), x, weight) for n, (form, weight) in enumerate(forms)
        }
        calls |= {name: functools.partial(jax.jit(gq.linear), x, q) for name, q in packed.items()}
        with_int8 = jax.jit(functools.partial(gq.linear, activations="int8"))
        calls["int8"] = functools.partial(with_int8, x, packed["q4"])
        calls["onnxruntime"] = functools.partial(onnxruntime, np.asarray(x))
        times = medians(calls, rounds)
        dense = min(times[n] for n in range(len(forms)))
        print(f"  {tokens} tokens, dense {1e3 * dense:.1f} ms:")
        for format in packed:
            ratio = dense / times[format]
            print(
                f"    {format:4} {1e3 * times[format]:6.2f} ms, {ratio:.2f}x",
                verdict(ratio, least=LINEAR_TARGETS.get((format, tokens))),
            )
        ratio = times["onnxruntime"] / times["int8"]
        print(
            f"    q4 with INT8 activations {1e3 * times['int8']:.2f} ms, "
            f"{dense / times['int8']:.2f}x; {ratio:.2f}x onnxruntime's MatMulNBits",
            verdict(ratio, least=1),
        )


def many_tokens():
    """`linear` with 1,500 tokens at whisper-tiny's shapes, beside the fastest dense float32 form"""
    for outputs, inputs in ((384, 384), (1536, 384), (384, 1536)):
        w, x = jnp.asarray(gaussian(outputs, inputs)), jnp.asarray(gaussian(1500, inputs))
        forms = dense_forms(w)
        calls = {
            n: functools.partial(jax.jit(form), x, weight) for n, (form, weight) in enumerate(forms)
        }
        q, with_int8 = gq.encode(w, "q4"), functools.partial(gq.linear, activations="int8")
        calls["q4"] = functools.partial(jax.jit(gq.linear), x, q)
        calls["int8"] = functools.partial(jax.jit(with_int8), x, q)
        times = medians(calls, 40)
        dense = min(times[n] for n in range(len(forms)))
        ratio = dense / times["q4"]
        print(
            f"  {outputs} x {inputs}: {1e3 * times['q4']:.2f} ms, {ratio:.2f}x",
            f"({dense / times['int8']:.2f}x with INT8 activations)",
            verdict(ratio, least=1),
        )


def compare_with_dense(w, weights):
    """`weights` has a packed `w` and its target at one token, by name."""
    forms = [(jax.jit(form), weight) for form, weight in dense_forms(w)]
    linear = jax.jit(gq.linear)
    for tokens, rounds in ((1, 100), (16, 15)):
        x = jnp.asarray(gaussian(tokens, 8192))
        # The slowest dense form slows down whichever call comes next, so only the fastest stays.
        rivals = {n: functools.partial(form, x, weight) for n, (form, weight) in enumerate(forms)}
        trial = medians(rivals, 15)
        calls = {name: functools.partial(linear, x, q) for name, (q, _) in weights.items()}
        times = medians(calls | {"dense": rivals[min(trial, key=trial.get)]}, rounds)
        dense = times["dense"]
        print(f"  {tokens} tokens, dense {1e3 * dense:.1f} ms:")
        for name, (_, target) in weights.items():
            ratio = dense / times[name]
            print(
                f"    {name:9} {1e3 * times[name]:6.2f} ms, {ratio:.2f}x",
                verdict(ratio, least=target if tokens == 1 else None),
            )


def hub():
    """`linear` at 8192 x 8192 in the formats of the hub's checkpoints, beside dense float32"""
    w = jnp.asarray(gaussian(8192, 8192))
    compare_with_dense(
        w, {name: (gq.encode(w, format), target) for name, (format, target) in HUB_FORMATS.items()}
    )


def trellis():
    """t4 at 8192 x 8192: its encoder, and `linear` beside dense float32"""
    w = jnp.asarray(gaussian(8192, 8192))
    start = time.process_time()
    q = jax.block_until_ready(gq.encode(w, "t4"))
    rate = w.size / 1e6 / (time.process_time() - start)
    print(f"  {rate:.2f} million weights a CPU-second, with compiling", verdict(rate, least=1.5))
    compare_with_dense(w, {"t4": (q, 1.5)})


def experts():
    """`ragged_linear` for one token and 2 experts of 32, beside `linear` with just those two"""
    sizes = jnp.zeros(32, jnp.int32).at[jnp.array([5, 20])].set(1)
    both = jax.jit(lambda x, first, second: (gq.linear(x[:1], first), gq.linear(x[1:], second)))
    for outputs, inputs in ((768, 2048), (4096, 4096)):
        for format in ("q4", "k4", "t4"):
            expert, x = sample_weight(format, "cpu", outputs, inputs), jnp.ones((2, inputs))
            stack = jax.tree.map(lambda leaf: jnp.stack([leaf] * 32), expert)
            calls = {
                "ragged": functools.partial(jax.jit(gq.ragged_linear), x, stack, sizes),
                "alone": functools.partial(both, x, expert, jax.tree.map(jnp.copy, expert)),
            }
            times = medians(calls, 200)
            ratio = times["ragged"] / times["alone"]
            print(
                f"  {format}, {outputs} x {inputs}: {1e3 * times['ragged']:.2f} ms, {ratio:.2f}x",
                verdict(ratio, most=1.5),
            )


def encoders():
    """Encoding 4096 x 4096, in millions of weights a second on all cores"""
    w = gaussian(4096, 4096)
    rivals = {kind: functools.partial(peers.ggml_encode, w, kind) for kind in ("Q4_K", "Q6_K")}
    rivals["comfy-kitchen"] = functools.partial(peers.comfy_encode, w)
    pairs = {"q4": ("Q4_K", 6), "k4": ("Q4_K", 1), "k6": ("Q6_K", 1), "w4": ("comfy-kitchen", 10)}
    ours = {format: functools.partial(gq.encode, jnp.asarray(w), format) for format in pairs}
    rates = {name: w.size / 1e6 / duration for name, duration in medians(rivals | ours, 5).items()}
    for format, (rival, target) in pairs.items():
        ratio = rates[format] / rates[rival]
        print(
            f"  {format}: {rates[format]:.0f}, {rival} {rates[rival]:.1f}, {ratio:.1f}x",
            verdict(ratio, least=target),
        )


def errors():
    """Relative squared error on a Gaussian and on gpt2's 48 matrices"""
    matrices = [
        np.asarray(w).T
        for name, w in gq.load(GPT2).items()
        if name.startswith("h.") and w.ndim == 2
    ]

    def error(rounded, weights):
        return sum(np.square(rounded(w) - w).sum() for w in weights) / sum(
            np.square(w).sum() for w in weights
        )

    rivals = {
        "k4": functools.partial(peers.ggml_rounded, kind="Q4_K"),
        "k6": functools.partial(peers.ggml_rounded, kind="Q6_K"),
        "w4": lambda w: peers.comfy_decode(peers.comfy_encode(w)),
    }
    for format in (*ERRORS, *rivals):
        ours = functools.partial(gq.fake_quantize, format=format)
        plain, real = error(ours, [gaussian(2304, 768)]), error(ours, matrices)
        most = ERRORS.get(format) or float(f"{error(rivals[format], matrices):.4g}")
        print(
            f"  {format}: {plain:.3g} and {real:.4g}",
            verdict(real if format in rivals else max(plain, real), most=most),
        )


def convert():
    """Converting gpt2 plainly, and ten copies of it in one checkpoint"""
    tensors = {name: np.asarray(w) for name, w in gq.load(GPT2).items()}
    with tempfile.TemporaryDirectory() as folder:
        large = Path(folder, "large")
        gq.save(large, {f"{n}.{name}": w.view() for n in range(10) for name, w in tensors.items()})
        for source, copies in ((GPT2, 1), (large, 10)):
            words = (
                "convert",
                source,
                "-o",
                f"{folder}/{copies}",
                "-q",
                "--plain",
                "--no-embeddings",
            )
            start = time.perf_counter()
            peak = peak_memory([*COMMAND, *words])
            taken = time.perf_counter() - start
            size = copies * sum(w.nbytes for w in tensors.values())
            print(
                f"  {size / 1e6:.0f} MB: {taken:.1f} s, peak memory {peak / 1e6:.0f} MB",
                verdict(taken, most=30 if copies == 1 else None),
            )


def loading():
    """`load` of 24 matrices of 2048 x 4096 from the page cache, with checksums and without"""
    w = gaussian(2048, 4096)
    files = {
        "q4.safetensors": gq.encode(w, "q4"),
        "k4.gguf": gq.encode(w, "k4"),
        "bfloat16.safetensors": w.astype(jnp.bfloat16),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, weight in files.items():
            checked, unchecked = Path(folder, name), Path(folder, f"unchecked-{name}")
            gq.save(checked, [jax.tree.map(np.array, weight) for _ in range(24)])
            data = checked.read_bytes()
            checked.write_bytes(data)  # Both files then lie alike in the cache.
            unchecked.write_bytes(data.replace(b"gizquant.checksums", b"gizquant.unchecked", 1))
            times = medians(
                {path: functools.partial(gq.load, path) for path in (checked, unchecked)}, 40
            )
            cost = 1 - times[unchecked] / times[checked]
            print(
                f"  {name}: {1e3 * times[checked]:.0f} ms, {cost:.0%} of it",
                verdict(cost, most=0.1),
            )


def main(arguments):
    print(f"Timed on this CPU, with jax {jax.__version__}.")
    for section in (linear, many_tokens, hub, trellis, experts, encoders, errors, convert, loading):
        if not arguments.only or section.__name__ in arguments.only:
            print(f"{section.__doc__}:", flush=True)
            section()
