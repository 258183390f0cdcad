"""The code in the README, the docs and the notebooks runs."""

import doctest
import functools
import re
import shlex
import shutil

import jax
import numpy as np
import pytest

import gizquant_jax as gq
from gizquant_jax.cli import main
from tests.support.helpers import ROOT, run_as_typed
from tests.support.public_api import public_names

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("gizquant ")]


def pages_with_code():
    for page in PAGES:
        if blocks(page, "python") or commands(page):
            yield pytest.param(
                page, id=page.name, marks=[pytest.mark.peers] if commands(page) else []
            )


@pytest.mark.parametrize("page", list(pages_with_code()))
def test_a_page_s_code_runs(page, gpt2, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(text, "sample.txt")
    if page.name != "README.md":  # A small model under the same name keeps this quick.
        shutil.copytree(gpt2, "openai-community/gpt2")
    for words in commands(page):
        run_as_typed(*words)
    exec("\n".join(blocks(page, "python")), {})


def docstrings_with_examples():
    for description in public_names():
        name = re.match(r"[\w.]+", description)[0]
        value = functools.reduce(
            lambda owner, part: getattr(owner, part, None), name.split("."), gq
        )
        if callable(value) and ">>> " in (value.__doc__ or ""):
            yield pytest.param(value.__doc__, id=name)


@pytest.mark.slow
@pytest.mark.parametrize("docstring", list(docstrings_with_examples()))
def test_a_docstring_s_example_holds(docstring, gpt2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(gpt2, "openai-community/gpt2")
    names = {"gq": gq, "jax": jax, "jnp": jax.numpy, "np": np}
    example = doctest.DocTestParser().get_doctest(docstring, names, "example", None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert attempted > 0 and failed == 0


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CONTRIBUTING.md"]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_every_option_is_documented():
    manual = (ROOT / "docs" / "command.md").read_text()
    options = {option.opts[-1] for command in main.commands.values() for option in command.params}
    assert {
        option for option in options if option.startswith("--") and option not in manual
    } == set()


@pytest.mark.notebooks
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, 4)
    stored = nbformat.writes(notebook).count("image/png")
    nbclient.execute(notebook, cwd=tmp_path)
    assert nbformat.writes(notebook).count("image/png") == stored > 0
