"""A kernel is compared with XLA's path before its first use. The faults here are planted."""

import collections
import dataclasses
import functools
import json
import os
import socket
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractDevice, AxisType

import gizquant_jax as gq
from gizquant_jax._backends import dispatch, verdicts
from gizquant_jax._backends.chips import Chip
from gizquant_jax._backends.verdicts import Verdict
from gizquant_jax._core import jax_compat
from gizquant_jax._core.matrix_view import View
from gizquant_jax._core.token_groups import TokenGroups
from gizquant_jax._ops import selftest, trials
from gizquant_jax._ops.definitions import DecodeOp, Kernels, MatmulOp, RelayoutOp, RotateOp
from gizquant_jax._ops.ragged import RaggedMatmulOp
from gizquant_jax.pallas.tpu_target import TpuTarget
from tests.support import planted_kernels
from tests.support.helpers import FAMILIES, ROOT, gaussian, run, weight
from tests.support.planted_kernels import path_taken

X = gaussian(4, 256)


@pytest.fixture
def q():
    return weight("int8")


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Each call stands for a new process on the same disk, whose kernels have this fault."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(jax_compat, "VERSION", min(jax_compat.VERSION, dispatch.NEWEST_CHECKED_JAX))

    def start(*fault, **when):
        kernels = planted_kernels.Kernels(*fault, **when)
        monkeypatch.setattr(dispatch, "BACKENDS", (planted_kernels.backend_of(kernels),))
        monkeypatch.setattr(trials, "_verdicts", {})
        monkeypatch.setattr(trials, "_warned", set())
        jax.clear_caches()
        return kernels

    yield start
    jax.clear_caches()


def path(q, x=X, *implementation):
    return path_taken(gq.linear(x, q, *implementation), x, q)


def verdict_files():
    return list(verdicts.folder(jax.devices()[0]).glob("*.json"))


def test_a_sound_kernel_is_tried_once_and_then_used(start, q):
    kernels = start()
    assert path(q) == path(q, X[:3]) == path(weight("int8", 48)) == "pallas"
    assert "passed its trial" in gq.plan(q, x=X).reason
    assert kernels.trials == 1
    kernels = start()
    assert (path(q), kernels.trials) == ("pallas", 0)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("wrong", "by 5.1e-02"),
        ("one value", "differs"),
        ("nan", "by nan"),
        ("refused", "Mosaic cannot lower this"),
    ],
)
def test_a_faulty_kernel_gives_way_with_one_warning(start, q, fault, cause):
    start(fault)
    with pytest.warns(gq.DenseWarning, match=f"{cause}.*MatmulOp.*cpu.*report") as caught:
        assert path(q) == path(q, X[:3]) == "xla"
    assert len(caught) == 1
    kernels = start()  # The next process does not run the kernel again.
    plan = gq.plan(q, x=X)
    assert (plan.implementation, cause in plan.reason, kernels.trials) == ("xla", True, 0)


def test_a_faulty_kernel_that_was_asked_for_is_an_error(start, q):
    start("wrong")
    for call in (gq.plan, functools.partial(gq.linear, X)):
        with pytest.raises(gq.GizquantError, match="failed its trial"):
            call(q, "pallas")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("when", "other"),
    [
        (lambda x, q: len(x) > 512, lambda q: (q, gaussian(600, 256))),
        (lambda x, q: x.dtype == jnp.float16, lambda q: (q, X.astype(np.float16))),
        (lambda x, q: q.scheme.group_size == 64, lambda q: (weight("int8:block_size=64"), X)),
        (lambda x, q: q.padded[1] > 8192, lambda q: (weight("int8", 16, 8320), gaussian(4, 8320))),
    ],
    ids=["tokens", "dtype", "option", "inputs"],
)
@pytest.mark.sample(2)
def test_a_pass_says_nothing_of_another_kind_of_kernel(start, q, when, other):
    start("wrong", when=when)
    assert path(q) == "pallas"
    other_q, other_x = other(q)
    assert gq.plan(other_q, x=other_x).implementation == "xla"


def test_the_backward_pass_has_a_trial_of_its_own(start, q):
    start("wrong", when=lambda x, q: x.shape[1] == q.padded[0])
    with pytest.warns(gq.DenseWarning, match="transposed=True"):
        y, pullback = jax.vjp(lambda x: gq.linear(x, q), X)
        [gradient] = pullback(y)
    assert path_taken(y, X, q) == "pallas"
    np.testing.assert_allclose(gradient, y @ gq.decode(q, implementation="xla"), atol=1e-2)


def _on_mesh(axis_type, x, q):
    mesh = jax.make_mesh((2,), ("model",), (axis_type,))
    with jax.set_mesh(mesh):
        q = jax.device_put(q, gq.partition_specs(q, jax.NamedSharding(mesh, jax.P("model"))))
        return jax.jit(gq.linear)(x, q)


def _with_strict_options(x, q):
    """Options that are set for the whole process reach the trial's thread."""
    options = {
        "jax_transfer_guard_host_to_device": "disallow_explicit",
        "jax_numpy_rank_promotion": "raise",
        "jax_numpy_dtype_promotion": "strict",
        "jax_debug_nans": True,
        "jax_enable_x64": True,
    }
    x, before = jnp.asarray(x), {name: jax.config.values[name] for name in options}
    try:
        for name, value in options.items():
            jax.config.update(name, value)
        with jax.transfer_guard("allow"), jax.numpy_dtype_promotion("standard"):
            return jax.jit(gq.linear)(x, q)
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


@pytest.mark.parametrize(
    "program",
    [
        jax.jit(jax.vmap(gq.linear, (0, None))),
        functools.partial(_on_mesh, AxisType.Explicit),
        functools.partial(_on_mesh, AxisType.Auto),
        _with_strict_options,
    ],
    ids=["vmap", "shard_map", "automatic axes", "strict options"],
)
def test_a_trial_runs_while_any_program_is_lowered(start, q, program):
    kernels = start()
    assert (path_taken(program(X, q), X, q), kernels.trials) == ("pallas", 1)


def test_a_chip_that_is_absent_gets_no_trial_and_the_plan_says_so(q):
    plan = gq.plan(q, "pallas", device=AbstractDevice("TPU v6 lite", 1, "tpu"))
    assert (plan.implementation, "no trial" in plan.reason) == ("pallas", True)


def test_a_corrupt_verdict_is_reached_again(start):
    def reach(failure):
        return verdicts.reach(
            jax.devices()[0], "a kernel", lambda: lambda: Verdict(failure)
        ).failure

    assert reach(None) is reach("ignored") is None
    [file] = verdict_files()
    record = json.loads(file.read_text())
    changed = [record | {"kernel": "another"}, record | {"failure": 0}, {}, [], None]
    for contents in (b"", b"\xff\x00", *(json.dumps(value).encode() for value in changed)):
        file.write_bytes(contents)
        assert reach("wrong") == "wrong"


def test_another_jax_or_library_has_other_verdicts(start, monkeypatch):
    folders = {verdicts.folder(jax.devices()[0])}
    for change in [(jax, "__version__", "9"), (verdicts, "_library_digest", lambda: "other")]:
        monkeypatch.setattr(*change)
        folders.add(verdicts.folder(jax.devices()[0]))
    assert len(folders) == 3


def test_a_format_of_the_user_s_is_tried_by_each_process(start):
    @dataclasses.dataclass(frozen=True)
    class Own(gq.formats.ScalarFormat):
        name, bits = "own", 4

        def nearest_codes(self, values, factors, codebook, threshold):
            return jnp.clip(jnp.round(values * 100), 0, 15).astype(jnp.uint32)

        def apply_factors(self, level, *factors):
            return level / 100

    q = gq.encode(gaussian(16, 128), Own())
    start()
    assert gq.plan(q).implementation == "pallas"
    start("wrong")
    assert gq.plan(q).implementation == "xla"


def test_trials_need_no_disk(start, q, tmp_path, caplog):
    (tmp_path / "gizquant").write_text("A file is in the folder's place.")
    start()
    assert path(q) == "pallas"
    start("wrong")
    assert gq.plan(q, x=X).implementation == "xla"
    assert caplog.text.count("XDG_CACHE_HOME") == 1


def test_a_lack_of_memory_is_no_lasting_verdict(start, q):
    start("out of memory")
    assert gq.plan(q).implementation == "xla"
    start()
    assert gq.plan(q).implementation == "pallas"


def test_a_kernel_that_hangs_is_given_up_and_not_run_again(start, q, monkeypatch):
    def hang_from_now_on(x, q):
        waiting.set()
        return True

    def patience(future, seconds):
        while not future.done():
            if waiting.wait(0.01):
                raise TimeoutError
        return result(future)

    waiting, result = threading.Event(), verdicts.Future.result
    with monkeypatch.context() as patch:
        patch.setattr(verdicts.Future, "result", patience)
        start("hang", when=hang_from_now_on)
        assert "did not finish" in gq.plan(q).reason
    kernels = start()
    assert (gq.plan(q).implementation, kernels.trials) == ("xla", 0)


@pytest.mark.slow
def test_selftest_clears_the_verdicts(start, q, monkeypatch):
    start("wrong")
    assert gq.plan(q).implementation == "xla"
    start()
    cases = [case for case in selftest.cases(["int8"]) if case.kernel == "linear, few tokens"]
    monkeypatch.setattr(selftest, "cases", lambda formats: cases)
    assert "all passed" in run("selftest").stdout
    assert gq.plan(q).implementation == "pallas"


def _process(cache, *arguments):
    command = [sys.executable, "-m", planted_kernels.__name__, *map(str, arguments)]
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)


def _outcomes(*processes):
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [json.loads(output.splitlines()[-1]) if output else None for output in outputs]


@pytest.mark.slow
def test_a_kernel_that_aborts_kills_only_one_process(tmp_path):
    assert _outcomes(_process(tmp_path, "abort")) == [None]
    [[outcome]] = _outcomes(_process(tmp_path, "abort"))
    [warning] = outcome["warnings"]
    assert (outcome["path"], "process died" in warning) == ("xla", True)


@pytest.mark.slow
def test_the_processes_of_a_job_never_take_different_paths(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    sound, faulty = _outcomes(
        _process(tmp_path / "0", "none", port, 0), _process(tmp_path / "1", "wrong", port, 1)
    )
    assert sound[0] == faulty[0]
    assert (sound[0]["path"], "IMPLEMENTATION=pallas" in sound[0]["reason"]) == ("xla", True)
    assert sound[1]["path"] == "pallas"
    assert "xla on every process" in faulty[1]["error"]


def _operands(format, layout, tokens, experts=0, transposed=False):
    scheme, stack = gq.formats.parse_format(format), (experts,) if experts else ()
    q = scheme.abstract(View((32, 256), (1,)), "float32", stack)
    q = jax.eval_shape(lambda q: gq.relayout(q, layout, "xla"), q)
    groups = TokenGroups(jax.ShapeDtypeStruct((experts, 2), jnp.int32)) if experts else None
    x = jax.ShapeDtypeStruct((tokens, q.padded[0 if transposed else 1]), jnp.float32)
    kind = RaggedMatmulOp if experts else MatmulOp
    return kind(scheme=scheme, layout=layout, transposed=transposed), (x, q, groups)


def _steps(jaxpr):
    """The kernels of a program, and the types that their products take."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "wgmma", "pallas_call", "mpmd_map"):
            yield equation.primitive.name, str([value.aval.dtype for value in equation.invars])
        for inner in jaxprs_in_params(equation.params):
            yield from _steps(inner)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["TPU v6 lite", "NVIDIA H100"])
@pytest.mark.parametrize("format", ["q4", "w4"])
@pytest.mark.sample(1)
def test_a_trial_has_the_steps_of_every_call_in_its_range_of_tokens(format, chip):
    chip = Chip.named(chip)
    if chip.gpu and jax_compat.VERSION < (0, 11, 2):
        pytest.skip("the GPU kernels need jax 0.11.2")
    kernels = Kernels(*dispatch.select(chip, dispatch.Request(None, "pallas")).kernels())

    def steps(tokens):
        operation, operands = _operands(format, chip.layout, tokens)
        program = jax.make_jaxpr(functools.partial(operation.by_pallas, kernels))(*operands)
        return collections.Counter(_steps(program.jaxpr))

    ends = [end for end in trials._TOKENS if end != np.inf]
    found = set()
    for first, last in zip([0, *ends], [*ends, 2000], strict=True):
        tried = steps(trials.Case.like(*_operands(format, chip.layout, last)).tokens)
        assert steps(first + 1).keys() == steps(last).keys() == tried.keys(), (first, last)
        found.add(frozenset(tried.items()))
    assert len(found) > 1 or (format, chip.platform) == ("q4", "tpu")


@pytest.mark.parametrize("experts", [1, 4, 8, 256])
def test_a_ragged_trial_has_tiles_like_the_call_s(experts):
    def tile_range(tokens, experts):
        tile = TokenGroups(np.empty((experts, 2))).aligned_tile(tokens)
        return trials._trial_size(tile, trials._TOKENS), tokens > 16

    for tokens in (1, 9, 16, 17, 40, 100, 700, 5000, 100_000):
        case = trials.Case.like(*_operands("int8", "tpu", tokens, experts))
        assert tile_range(case.tokens, trials._EXPERTS) == tile_range(tokens, experts)


@pytest.mark.interpreter
@pytest.mark.parametrize("format", FAMILIES)
@pytest.mark.sample(2)
def test_the_real_tpu_kernels_pass_their_trials(format):
    """A false alarm would cost a user the kernel."""
    from gizquant_jax.pallas import tpu

    product, (x, q, _) = _operands(format, "tpu", 3)
    options = {"scheme": product.scheme, "layout": "tpu"}
    calls = [(product, (x, q, None)), (RelayoutOp(**options, target="gpu"), (q,))]
    if format in ("q4", "w4", "k4", "t4"):
        calls += [
            (MatmulOp(**options, int8=True), (x, q, None)),
            _operands(format, "tpu", 3, transposed=True),
            _operands(format, "tpu", 20, experts=8),
        ]
        for dtype in map(np.dtype, ["float32", "bfloat16", "int8"][: 2 + (format == "w4")]):
            calls += [(DecodeOp(**options, dtype=dtype), (q,))]
            calls += [(RotateOp(**options, dtype=dtype), (x,))]
    kernels, device = Kernels(tpu, TpuTarget(True, True)), jax.devices()[0]
    for operation, operands in calls:
        if not operation.unsupported()["pallas"]:
            trial = trials.Case.like(operation, operands).prepare(Chip("tpu"), kernels, device)
            assert trial().failure is None, operation
