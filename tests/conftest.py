import os
from importlib.metadata import version
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# Most programs here run once, so optimizing them would take longer than it saves.
_QUICK_COMPILING = "--xla_backend_optimization_level=0"
if version("jaxlib").startswith("0.10."):  # Its newer code generator takes half as long again.
    _QUICK_COMPILING += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _QUICK_COMPILING)
# Compiling is most of the tests' time, so workers, subprocesses and later runs share its results.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

import collections
import gc
import random

import hypothesis
import jax
import pytest

from gizquant_jax.torch import _extra
from tests.support import tiny

gc.set_threshold(100_000)  # Tracing makes many objects, and few cycles.
jax.config.update("jax_num_cpu_devices", 4)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case of every test")


def usual_cases(items):
    """The cases without the mark `full`. Of a test with `sample(n)`, always the same n."""
    by_test = collections.defaultdict(list)
    for item in items:
        if not item.get_closest_marker("full"):
            by_test[item.path.name, item.originalname].append(item)
    for (_, name), cases in by_test.items():
        if mark := cases[0].get_closest_marker("sample"):
            cases = random.Random(name).sample(cases, min(*mark.args, len(cases)))
        yield from cases


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        usual = set(usual_cases(items))
        config.hook.pytest_deselected(items=[item for item in items if item not in usual])
        items[:] = [item for item in items if item in usual]
    # One worker takes all of this file's tests of a format, so that the other compiles none of it.
    for item in items:
        format = getattr(item, "callspec", None) and item.callspec.params.get("format")
        if isinstance(format, str) and item.path.name == "test_every_format.py":
            item.add_marker(pytest.mark.xdist_group(format))


@pytest.fixture(autouse=True, scope="module")
def _forget_programs():
    """Each compiled program holds memory maps, of which a process may only have so many."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _without_the_torch_extra(request, monkeypatch):
    """Only the peers' tests may count on it, so the others behave alike with it and without."""
    if not request.node.get_closest_marker("peers"):
        monkeypatch.setattr(_extra, "missing", lambda packages=("torch",): list(packages))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return tiny.gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(tiny.TEXT)
    return path
