"""Each instruction set against XLA, whatever this machine's own, and under AddressSanitizer."""

import functools

import numpy as np
import pytest

from tests.support.helpers import assert_same
from tests.support.native import attention_cases, cases, runner, trellis_cases

pytestmark = pytest.mark.emulated

ARM_GCC, ARM_CLANG = (
    ["aarch64-linux-gnu-g++", "-static"],
    ["clang++", "--target=aarch64-linux-gnu", "-static"],
)
AMAZON_LINUX = "-march=armv8.2-a+crypto"
# Optimizing takes most of a build's time. An unoptimized build also inlines least, so it is the
# likeliest to call a function that was compiled for a newer CPU.
BUILDS = {
    "sanitized": [
        *("g++", "-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
        *("-DGIZQUANT_EMULATE_AVX512", "-Wno-psabi"),
    ],
    "arm": ARM_GCC,
    "clang": ["clang++", "-O0"],
    "amazon_gcc": [*ARM_GCC, AMAZON_LINUX, "-O0"],
    "amazon_clang": [*ARM_CLANG, AMAZON_LINUX, "-O0"],
}
HASWELL, GRAVITON_2 = ["qemu-x86_64", "-cpu", "Haswell"], ["qemu-aarch64", "-cpu", "neoverse-n1"]
RUNS = {
    "portable": ("sanitized", []),
    "avx2": ("sanitized", []),
    "avx512": ("sanitized", []),
    "avx512_vnni": ("sanitized", []),
    "avx512_bf16": ("sanitized", []),
    "neon": ("arm", ["qemu-aarch64", "-cpu", "cortex-a53"]),
    "neon_dotprod": ("arm", GRAVITON_2),
}
"""For each instruction set, the build that has it and the emulator that runs it."""
EXTENSIONS = {"avx512_vnni": "int8", "avx512_bf16": "bfloat16", "neon_dotprod": "int8"}
"""Each of these differs from the one before it only for such activations."""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    @functools.cache
    def built(name):
        rest_from = built("arm") if name.startswith("amazon") else None
        return runner.build(tmp_path_factory.mktemp(name), *BUILDS[name], rest_from=rest_from)

    return built


def failures(command, instruction_set, chosen):
    results = runner.run(command, instruction_set, [case.call for case in chosen])
    return list(filter(None, map(cases.Case.failure, chosen, results)))


@pytest.mark.parametrize("instruction_set", RUNS)
def test_products_in_every_format(program, instruction_set):
    build, emulator = RUNS[instruction_set]
    chosen = [case for format in cases.FORMATS for case in cases.of_format(format)]
    chosen += cases.of_sizes() + cases.of_encoded_multipliers() + cases.of_nans()
    chosen += cases.of_every_byte()
    if activations := EXTENSIONS.get(instruction_set):
        chosen = [case for case in chosen if case.name.endswith(f" of {activations}")]
    assert len(chosen) > len(cases.FORMATS)
    assert failures([*emulator, program(build)], instruction_set, chosen) == []


@pytest.mark.parametrize("instruction_set", RUNS)
def test_the_encoder_writes_the_same_bytes(program, instruction_set):
    build, emulator = RUNS[instruction_set]
    calls = list(cases.encodings())
    found = runner.run([*emulator, program(build)], instruction_set, calls)
    assert_same(found, [list(call.run()) for call in calls])


@pytest.mark.parametrize("instruction_set", ["portable", "avx2", "avx512", "neon"])
def test_the_trellis_kernels(program, instruction_set):
    build, emulator = RUNS[instruction_set]
    command = [*emulator, program(build)]
    chosen = [case for format in trellis_cases.FORMATS for case in trellis_cases.products(format)]
    assert failures(command, instruction_set, chosen + trellis_cases.products_of_sizes()) == []
    calls, wanted = zip(*map(trellis_cases.search, range(2, 7)), strict=True)
    assert_same(runner.run(command, instruction_set, calls), [[codes] for codes in wanted])


@pytest.mark.parametrize("instruction_set", ["portable", "avx2", "avx512", "neon"])
@pytest.mark.parametrize("format", ["float32", "bfloat16", "q8", "q4"])
def test_the_cache_s_kernels(program, instruction_set, format):
    build, emulator = RUNS[instruction_set]
    command = [*emulator, program(build)]
    assert failures(command, instruction_set, attention_cases.attentions(format)) == []
    call, wanted, _ = attention_cases.filled(format)
    [found] = runner.run(command, instruction_set, [call])
    for name, array in zip(call.results, found, strict=True):
        # A sum in another order may round a factor the other way, and then some of its codes.
        assert np.mean(array == getattr(wanted, name)) > 0.97, name


def test_no_instruction_set_goes_untested(program):
    on_x86 = runner.instruction_sets([program("sanitized")])
    on_arm = runner.instruction_sets([*GRAVITON_2, program("arm")])
    assert {*on_x86, *on_arm} == set(RUNS)


@pytest.mark.parametrize(
    ("build", "emulator", "best"),
    [
        ("clang", ["qemu-x86_64", "-cpu", "Nehalem"], "portable"),
        ("clang", HASWELL, "avx2"),
        ("arm", RUNS["neon"][1], "neon"),
        ("amazon_gcc", GRAVITON_2, "neon_dotprod"),
        ("amazon_clang", GRAVITON_2, "neon_dotprod"),
    ],
)
def test_each_compiler_s_build_runs_the_best_instructions_of_a_cpu_and_no_newer(
    program, build, emulator, best
):
    command = [*emulator, program(build)]
    assert runner.instruction_sets(command)[-1] == best
    assert failures(command, best, cases.of_format("q4") + cases.of_format("w4")) == []
