"""The whole check and benchmark on a GPU, in 8 minutes and without a network.

This process never touches the GPU. The most important jobs start first, and the last lines say
what failed and what there was no time for.
"""

import collections
import itertools
import operator
import os
import sys
import tempfile
import time
from typing import NamedTuple

import jax

import gizquant_jax as gq
from benchmarks import workers
from benchmarks.gpu_jobs import Check, Product, Stream
from gizquant_jax._backends import dispatch
from gizquant_jax._ops import selftest

LARGE, SQUARE = (8192, 28672), (4096, 4096)
FEW_TOKENS, MANY_TOKENS = (1, 4, 16), 2048
TRANSPOSED_TOKENS = (16, 512, MANY_TOKENS)
"""512 is the most that the fused kernel takes."""
TARGETS = {LARGE: 3.3, SQUARE: 2.0}
"""For q4 with few tokens on an H100, in times the speed of XLA's bfloat16 product."""
MANY_TOKENS_TARGET = 0.8

TIME_LIMIT_SECONDS = 460
JOB_SECONDS = 120
CHECK_BYTES, TIMING_BYTES = 3 << 29, 8 << 30
"""The GPU's memory to allow for a worker."""

_FIRST_FORMATS = ("q4", "k4", "w4")
_STREAMS = {"q4": ("rotate", "decode", "relayout"), "w4": ("rotate", "int8_rows", "decode_int8")}


class Machine(NamedTuple):
    description: str
    family: str | None
    """None if it has no kernels, and then the description says why."""
    memory_bytes: int = 0


def describe_machine() -> Machine:
    device = jax.devices()[0]
    if device.platform != "gpu":
        return Machine("JAX sees no GPU; `python -m benchmarks sass` needs none", None)
    request = dispatch.Request("gpu", "pallas", binding=False)
    plan = dispatch.select(dispatch.Chip.default(), request).plan()
    if plan.family is None:
        return Machine(plan.reason, None)
    description = f"Timed on {device.device_kind}, with jax {jax.__version__} and {plan.family}."
    return Machine(description, plan.family, device.memory_stats()["bytes_limit"])


def jobs_for(formats: list[str], hopper: bool) -> list[workers.Job]:
    """All jobs, from the most important down. Hopper also runs the other GPUs' kernels."""

    def checks(formats: list[str], mma: bool) -> list[Check]:
        # These kernels are the same in both families.
        shared = ("rotate", "int8_rows", "relayout") if mma else ()
        return [Check(case, mma) for case in selftest.cases(formats) if case.kernel not in shared]

    def targets(mma: bool) -> list[Product]:
        cases = [(shape, count, TARGETS[shape]) for shape in TARGETS for count in FEW_TOKENS]
        if not mma:  # With many tokens, the product is XLA's in both families.
            cases += [(shape, MANY_TOKENS, MANY_TOKENS_TARGET) for shape in TARGETS]
        return [
            Product("q4", shape, count, mma=mma, target=target if hopper and not mma else None)
            for shape, count, target in cases
        ]

    first = [format for format in _FIRST_FORMATS if format in formats]
    formats = first + [format for format in formats if format not in first]
    headlines = targets(mma=False) + (targets(mma=True) if hopper else [])
    headlines += [Product("q4", LARGE, count, transposed=True) for count in TRANSPOSED_TOKENS]
    families = (False, True) if hopper else (False,)
    streams = [Stream(name, LARGE, kernel) for name in first for kernel in _STREAMS.get(name, ())]
    in_order = [
        *(headlines if "q4" in formats else []),
        *(check for names in (first, formats) for mma in families for check in checks(names, mma)),
        *streams,
        *(Product(format, LARGE, 16) for format in formats if format != "q4"),
    ]
    return list(dict.fromkeys(in_order))


def run(jobs: list[workers.Job], memory_bytes: int, deadline: float) -> workers.Summary:
    """Each stretch of checks or of timings gets as many workers as the GPU's memory allows."""
    summary = workers.Summary([], [], [])
    for are_checks, stretch in itertools.groupby(jobs, lambda job: isinstance(job, Check)):
        fitting = memory_bytes // (CHECK_BYTES if are_checks else TIMING_BYTES)
        count = max(min(len(os.sched_getaffinity(0)), fitting), 1)
        part = workers.run(list(stretch), count, deadline, JOB_SECONDS)
        summary = workers.Summary(*map(operator.add, summary, part))
    return summary


def conclude(summary: workers.Summary) -> int:
    """Prints what is amiss, and gives the exit status."""
    print("{} passed, {} failed, {} left out.".format(*map(len, summary)))
    for job in summary.failed:
        print(f"FAILED: {job}")
    left_out = collections.defaultdict(dict)
    for job in summary.left_out:
        left_out["checks" if isinstance(job, Check) else "timings"][job.format] = None
    for kind, formats in left_out.items():
        print(f"No time for some {kind} of these; name them to go on: {' '.join(formats)}")
    return 1 if summary.failed or "checks" in left_out else 0


def main(arguments):
    deadline = time.monotonic() + TIME_LIMIT_SECONDS
    try:
        schemes = {name: gq.formats.parse_format(name) for name in arguments.only}
    except gq.GizquantError as error:
        sys.exit(str(error))
    schemes = schemes or gq.formats.FORMATS
    formats = [name for name, scheme in schemes.items() if selftest.cases([scheme])]
    if without_kernels := [name for name in schemes if name not in formats]:
        print(f"These have no kernels, and are left out: {' '.join(without_kernels)}")
    if not formats:
        sys.exit("there is nothing to run")

    with tempfile.TemporaryDirectory() as cache:
        # The workers share the GPU's memory, and whatever one of them has compiled.
        os.environ.update(
            XLA_PYTHON_CLIENT_PREALLOCATE="false",
            JAX_COMPILATION_CACHE_DIR=cache,
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        )
        scout = workers.Worker()
        machine = scout.ask(describe_machine, JOB_SECONDS)
        scout.stop()
        if isinstance(machine, workers.Report):
            sys.exit(machine.text)
        if machine.family is None:
            sys.exit(machine.description)
        print(machine.description, flush=True)
        jobs = jobs_for(formats, hopper=machine.family == "wgmma")
        sys.exit(conclude(run(jobs, machine.memory_bytes, deadline)))
