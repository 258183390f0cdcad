"""`python -m benchmarks gpu` gets few chances on a chip, so its logic is rehearsed without one."""

import argparse
import os
import time

import pytest

from benchmarks import gpu, gpu_jobs, workers
from benchmarks.gpu_jobs import Check, Product, Stream
from gizquant_jax._core import jax_compat
from gizquant_jax._ops import selftest
from tests.support.pretended_jobs import Pretend


def run(jobs, count=1, seconds=600, job_seconds=600):
    return workers.run(jobs, count, time.monotonic() + seconds, job_seconds)


def test_a_job_that_raises_or_dies_does_not_end_the_run(capsys):
    jobs = [Pretend("raise"), Pretend("die"), Pretend("pass")]
    assert run(jobs) == (jobs[2:], jobs[:2], [])
    assert capsys.readouterr().out.splitlines() == [
        "raise: FAILED ValueError: on purpose",
        "die: FAILED, and its process died",
        "pass",
    ]


def test_a_job_that_hangs_fails_and_the_deadline_leaves_jobs_out():
    jobs = [Pretend("hang"), Pretend("pass")]
    assert run(jobs[:1], job_seconds=0.2) == ([], jobs[:1], [])
    assert run(jobs, seconds=0.2) == ([], [], jobs)


def test_a_timing_has_the_machine_to_itself(tmp_path):
    jobs = [Pretend("time" if index % 2 else "pass", tmp_path) for index in range(12)]
    assert len(run(jobs, count=3).passed) == len(jobs)


def test_the_jobs_cover_the_selftest_in_both_families_and_the_targets_come_first():
    formats = ["k5", "w4", "q4"]
    jobs = gpu.jobs_for(formats, hopper=True)
    has_target = [getattr(job, "target", None) is not None for job in jobs]
    assert has_target[0] and has_target == sorted(has_target, reverse=True)
    assert Product("q4", (4096, 4096), 16, mma=True) in jobs
    for case in selftest.cases(formats[::-1]):
        assert Check(case) in jobs
        assert Check(case, mma=True) in jobs or "linear" not in case.kernel
    assert not any(getattr(job, "mma", False) for job in gpu.jobs_for(formats, hopper=False))


def test_the_last_lines_say_what_is_amiss(capsys):
    check, timing = Check(selftest.cases(["k4"])[0]), Product("q3", gpu.LARGE, 16)
    assert gpu.conclude(workers.Summary([check], [], [timing])) == 0
    assert gpu.conclude(workers.Summary([], [timing], [])) == 1
    assert gpu.conclude(workers.Summary([], [], [check])) == 1
    printed = capsys.readouterr().out
    assert "FAILED: q3 linear" in printed
    assert "some checks of these; name them to go on: k4" in printed


@pytest.mark.slow
def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with pytest.raises(SystemExit, match="JAX sees no GPU"):
        gpu.main(argparse.Namespace(only=["q4"]))


@pytest.mark.interpreter
@pytest.mark.skipif(jax_compat.VERSION < (0, 12), reason="the GPU interpreter needs jax 0.12")
def test_the_timings_run_and_refuse_a_wrong_result(monkeypatch):
    for name, value in {"SWEPT_BYTES": 1, "_QUEUED_CALLS": 2, "_ROUNDS": 1}.items():
        monkeypatch.setattr(gpu_jobs, name, value)
    measure = Product("int4", (16, 128), 2, transposed=True, target=1e9)()
    assert measure().text.endswith("MISSED")
    assert "of a copy's" in Stream("int4", (16, 128), "relayout")()().text
    monkeypatch.setattr(gpu_jobs, "_TOLERANCE", 0)
    assert not measure().passed
