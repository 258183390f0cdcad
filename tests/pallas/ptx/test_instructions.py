"""The interpreter on small handwritten kernels, against the PTX manual's own formulas."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.ptx import Fault, NotModelled, launching, parsing
from tests.support.ptx.memory import BUFFER_BITS, Buffer, Garbage

WORDS = 12
"""A thread starts with this many words in `%r0` onwards, and ends by storing them."""


def run(body, words=None, threads=64, blocks=1):
    """`%r20` is the thread's number, and `%r21` the address of its 16 bytes of shared memory.

    `%rd0` and `%rd1` point to its words in the input and the output, and `%rd3` to a counter.
    """
    loads = (f"ld.global.b32 %r{n}, [%rd0+{4 * n}];" for n in range(WORDS))
    stores = (f"st.global.b32 [%rd1+{4 * n}], %r{n};" for n in range(WORDS))
    kernel = parsing.parse(f"""
        .entry test(.param .u64 test_param_0, .param .u64 test_param_1, .param .u64 test_param_2) {{
        .reg .pred %p<2>; .reg .b32 %r<32>; .reg .b64 %rd<4>;
        mov.u32 %r20, %tid.x;
        mad.lo.u32 %r21, %r20, 16, __dynamic_shmem__0;
        mad.lo.u32 %r22, %ctaid.x, %ntid.x, %r20;
        mad.wide.u32 %rd0, %r22, {4 * WORDS}, test_param_0;
        mad.wide.u32 %rd1, %r22, {4 * WORDS}, test_param_1;
        ld.param.u64 %rd3, [test_param_2];
        {" ".join(loads)} {body} {" ".join(stores)} ret; }}""")
    inputs = np.zeros((blocks * threads, WORDS), np.uint32)
    if words is not None:
        inputs[:, : words.shape[1]] = words.view(np.uint32)
    garbage = Garbage(0xFF)
    buffers = [
        Buffer(inputs.nbytes, garbage, inputs.view(np.uint8).ravel(), writable=False),
        Buffer(inputs.nbytes, garbage),
        Buffer(4, garbage, 0),
    ]
    addresses = [number << BUFFER_BITS for number in (1, 2, 3)]
    launch = launching.Launch((blocks, 1, 1), threads, 16 * threads, addresses, {})
    launching.run(kernel, launch, buffers, garbage)
    assert not garbage.sightings, garbage.sightings
    return buffers[1].data.view(np.uint32).reshape(inputs.shape)


def random_words(count, threads=64):
    return np.random.default_rng(0).integers(1 << 32, size=(threads, count), dtype=np.uint32)


def signed(word, bits=32):
    return word - (word >> (bits - 1) << bits)


def dot_of_bytes(a, b, dtype):
    a, b = np.array([[a], [b]], np.uint32).view(dtype).astype(int)
    return int(a @ b)


def prmt(a, b, c):
    result = 0
    for target in range(4):
        control = (c >> (4 * target)) & 15
        byte = (((b << 32) | a) >> (8 * (control & 7))) & 255
        result |= (255 * (byte >> 7) if control & 8 else byte) << (8 * target)
    return result


@pytest.mark.parametrize(
    ("instruction", "model"),
    [
        ("prmt.b32 %r0, %r0, %r1, %r2", prmt),
        ("prmt.b32 %r0, %r0, %r1, 0x7351U", lambda a, b, c: prmt(a, b, 0x7351)),
        ("lop3.b32 %r0, %r0, %r1, %r2, 0xEA", lambda a, b, c: (a & b) | c),
        ("shr.s32 %r0, %r0, 28", lambda a, b, c: signed(a) >> 28),
        ("shr.s32 %r0, %r0, %r1", lambda a, b, c: signed(a) >> b),
        ("shl.b32 %r0, %r0, 32", lambda a, b, c: 0),
        ("shf.l.wrap.b32 %r0, %r0, %r1, %r2", lambda a, b, c: ((b << 32) | a) << c % 32 >> 32),
        ("bfe.s32 %r0, %r0, 8, 5", lambda a, b, c: signed((a >> 8) & 31, 5)),
        ("bfe.u32 %r0, %r0, 28, 8", lambda a, b, c: a >> 28),
        ("bfi.b32 %r0, %r0, %r1, 8, 4", lambda a, b, c: (b & ~0xF00) | ((a & 15) << 8)),
        ("mul.hi.s32 %r0, %r0, %r1", lambda a, b, c: signed(a) * signed(b) >> 32),
        ("dp4a.s32.s32 %r0, %r0, %r1, %r2", lambda a, b, c: dot_of_bytes(a, b, "i1") + c),
        ("dp4a.u32.u32 %r0, %r0, %r1, %r2", lambda a, b, c: dot_of_bytes(a, b, "u1") + c),
        ("div.s32 %r0, %r0, 1000", lambda a, b, c: int(signed(a) / 1000)),
        ("cvt.s32.s8 %r0, %r0", lambda a, b, c: signed(a & 255, 8)),
        ("cvt.sat.s8.s32 %r0, %r0", lambda a, b, c: max(-128, min(signed(a), 127))),
        ("cvt.rn.f32.s32 %r0, %r0", lambda a, b, c: int(np.float32(signed(a)).view(np.uint32))),
        ("cvt.rn.f32.u32 %r0, %r0", lambda a, b, c: int(np.float32(a).view(np.uint32))),
        # 1 + 2**-8 is a tie, which goes to the even 1. The first operand is the upper half.
        ("cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0fC0000000", lambda a, b, c: 0x3F80C000),
        ("fma.rn.bf16x2 %r0, 0x40003F80, 0x40404080, 0xBF803F80", lambda a, b, c: 0x40A040A0),
    ],
)
def test_arithmetic(instruction, model):
    words = random_words(3)
    expected = [model(*row) % 2**32 for row in words.tolist()]
    assert run(f"{instruction};", words)[:, 0].tolist() == expected


@pytest.mark.parametrize("kind", ["bf16", "s8"])
def test_mma_has_the_manuals_fragments(kind):
    rng = np.random.default_rng(0)
    depth, dtype, total = (16, ml_dtypes.bfloat16, "f32") if kind == "bf16" else (32, "i1", "s32")
    a, b, c = (rng.integers(-128, 128, shape) for shape in [(16, depth), (depth, 8), (16, 8)])
    words, expected = [], []
    for lane in range(32):
        group, thread = lane >> 2, lane % 4
        if kind == "bf16":
            of_a = [
                (group + 8 * (i in (2, 3, 6, 7)), 2 * thread + i % 2 + 8 * (i >= 4))
                for i in range(8)
            ]
            of_b = [(2 * thread + i % 2 + 8 * (i >= 2), group) for i in range(4)]
        else:
            of_a = [
                (group + 8 * (i % 8 >= 4), 4 * thread + i % 4 + 16 * (i >= 8)) for i in range(16)
            ]
            of_b = [(4 * thread + i % 4 + 16 * (i >= 4), group) for i in range(8)]
        of_c = [(group + 8 * (i >= 2), 2 * thread + i % 2) for i in range(4)]
        operands = np.array([a[at] for at in of_a] + [b[at] for at in of_b], dtype)
        addends = np.array([c[at] for at in of_c], "f4" if total == "f32" else "i4")
        words.append(np.concatenate([operands.view("u4"), addends.view("u4")]))
        expected.append([(a @ b + c)[at] for at in of_c])
    body = f"""mma.sync.aligned.m16n8k{depth}.row.col.{total}.{kind}.{kind}.{total}
        {{%r0, %r1, %r2, %r3}}, {{%r0, %r1, %r2, %r3}}, {{%r4, %r5}}, {{%r6, %r7, %r8, %r9}};"""
    assert run(body, np.array(words), threads=32)[:, :4].view(addends.dtype).tolist() == expected


STORE = "st.shared.v4.b32 [%r21], {%r0, %r1, %r2, %r3};"
COPY = "cp.async.cg.shared.global [%r21], [%rd0], 16; cp.async.commit_group;"
WAIT = "cp.async.wait_group 0;"
MEET = "bar.sync 0;"
READ_OTHER_WARP = "xor.b32 %r23, %r21, 512; ld.shared.b32 %r4, [%r23];"


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix(transposed):
    words = random_words(4, threads=32)
    name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    found = run(f"{STORE} {name} {{%r0, %r1, %r2, %r3}}, [%r21];", words, threads=32).view("u2")
    for lane, number, half in np.ndindex(32, 4, 2):
        matrix = words.view("u2")[8 * number : 8 * number + 8]
        matrix = matrix.T if transposed else matrix
        assert found[lane, 2 * number + half] == matrix[lane // 4, lane % 4 * 2 + half]


@pytest.mark.parametrize("write", [STORE, COPY + WAIT])
def test_warps_exchange_words_across_a_barrier(write):
    words = random_words(4)
    found = run(write + MEET + READ_OTHER_WARP, words)
    assert (found[:, 4] == np.roll(words[:, 0], 32)).all()


def test_threads_that_part_meet_again():
    """Each counts to its own number, and then takes its neighbour's count."""
    body = """again: setp.eq.u32 %p0, %r0, %r20; @%p0 bra done; add.u32 %r0, %r0, 1; bra.uni again;
        done: shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1;"""
    assert (run(body)[:, 0] == np.arange(64) ^ 1).all()


def test_each_warp_reduces_its_own_lanes():
    found = run("redux.sync.add.u32 %r0, %r20, -1;")[:, 0]
    assert found.tolist() == [sum(range(32))] * 32 + [sum(range(32, 64))] * 32


def test_pairs_of_float32():
    body = (
        "mov.b64 %rd2, {%r0, %r1}; fma.rn.f32x2 %rd2, %rd2, %rd2, %rd2; mov.b64 {%r0, %r1}, %rd2;"
    )
    assert run(body, np.float32([[2, -3]]))[0, :2].view(np.float32).tolist() == [6, 6]


def test_atomics_take_turns_across_batches():
    tickets = run("atom.global.add.u32 %r0, [%rd3], 1;", threads=1024, blocks=3)[:, 0]
    assert sorted(tickets) == list(range(3072))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (STORE + READ_OTHER_WARP, "races with another warp's write"),
        (COPY + MEET + WAIT + READ_OTHER_WARP, "races with another warp's write"),
        (STORE + MEET + READ_OTHER_WARP + COPY, "races with another warp's read"),
        (STORE + "shr.u32 %r24, %r20, 5; bar.sync %r24, 32;" + READ_OTHER_WARP, "races"),
        (COPY + "cp.async.wait_group 1;" + MEET + READ_OTHER_WARP, "still landing"),
        ("st.shared.b32 [__dynamic_shmem__0], %r20;", "races with another thread"),
        ("st.global.b32 [%rd3], %ctaid.x;", "races with another thread"),
        ("st.global.b32 [%rd3], 1; ld.global.b32 %r0, [%rd3];", "races with another block"),
        ("ld.shared.b32 %r0, [%r21+16];", "outside shared memory"),
        ("ld.shared.b32 %r0, [%r21+2];", "misaligned"),
        (f"ld.global.b32 %r0, [%rd0+{4 * WORDS}];", "outside global buffer"),
        ("ld.global.b32 %r0, [%rd0+-4];", "outside"),
        ("ld.global.b32 %r0, [%r21];", "outside global memory"),
        ("st.global.b32 [%rd0], 0;", "writes to an input"),
        ("bar.sync 0, 96;", "deadlock"),
    ],
)
def test_faults(body, message):
    with pytest.raises(Fault, match=message):
        run(body, random_words(4, threads=128), blocks=2)


@pytest.mark.parametrize(
    "body",
    [
        "sad.u32 %r0, %r0, %r1, %r2;",
        "add.sat.s32 %r0, %r0, %r1;",
        "prmt.b32.f4e %r0, %r0, %r1, %r2;",
        "cvt.rz.bf16x2.f32 %r0, %r0, %r1;",
        "mov.u32 %r0, %smid;",
        ".local .b8 stack[16];",
    ],
)
def test_what_is_not_modelled_is_refused(body):
    with pytest.raises(NotModelled):
        run(body)
