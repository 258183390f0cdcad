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
from tests.support.helpers import ROOT, distance, run_as_typed, sampled
from tests.support.public_api import public_names

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(path.stem for path in ROOT.glob("notebooks/*.ipynb"))
QUICK_NOTEBOOKS = ["1-formats", "4-gguf-w4-onnx", "5-your-own-format"]
NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e[-+]\d+)?")

CLAIMS = {
    "README.md": {
        "# q4, bfloat16[576, 1536]": "'q4, bfloat16[576, 1536]' in repr(q)",
        "# It loads again without a template": (
            "(gq.fuse(apply)(gq.load('model.safetensors'), x) == y).all()"
        ),
    },
    "api.md": {
        "# The same as x @ q.T, and as x @ gq.decode(q).T": (
            "(y == x @ q.T).all() and distance(y, x @ gq.decode(q).T) < 1e-5"
        ),
        "# Arrays again": "distance(apply(rounded, x), y) < 1e-5",
        "# The tokens are sorted by expert": (
            "distance(y[3:], x[3:] @ gq.decode(experts)[2].T) < 1e-5"
        ),
        "# Each now has its hessian": "all(each.hessian.any() for each in linears.values())",
        "# Or nested=True, without a template": (
            "tree.keys() == gq.load('model.safetensors', nested=True).keys() == params.keys()"
        ),
    },
    "pytorch.md": {
        "# Any torch.nn.Module": "distance(y, module(torch.tensor(x)).detach().numpy()) < 0.15",
        "# Packed weights stay packed": "logits.shape[:2] == (1, 3)",
        "# Any Keras model": (
            "any(isinstance(w, gq.Quantized) for w in packed.values())"
            "and 0 < distance(y, model(inputs)) < 0.15"
        ),
    },
    "trellis.md": {
        "turns on error feedback": (
            "distance(y, x @ w.T) < distance(x @ gq.encode(w, 't4').T, x @ w.T)"
        )
    },
}
"""What a comment says of a result, as an expression that holds after its block of code."""


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def commands(page):
    lines = "".join(blocks(page, "sh")).replace(" &&\n", "\n").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("gizquant ")]


def pages_with_code():
    for page in PAGES:
        if blocks(page, "python") or commands(page):
            needs_peers = commands(page) or "gq.torch" in "".join(blocks(page, "python"))
            mark = pytest.mark.peers if needs_peers else pytest.mark.slow
            yield pytest.param(page, id=page.name, marks=mark)


@pytest.mark.parametrize("page", list(pages_with_code()))
def test_a_page_s_code_runs(page, gpt2, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    shutil.copy(text, "sample.txt")
    if page.name != "README.md":  # A small model under the same name keeps this quick.
        shutil.copytree(gpt2, "openai-community/gpt2")
    for words in commands(page):
        run_as_typed(*words)
    names, claims = {"distance": distance}, dict(CLAIMS.get(page.name, {}))
    for block in blocks(page, "python"):
        exec(block, names)
        for comment in [comment for comment in claims if comment in block]:
            assert eval(claims.pop(comment), names), comment
    assert not claims, "the page no longer says these"


def docstrings_with_examples():
    for description in public_names():
        name = re.match(r"[\w.]+", description)[0]
        value = functools.reduce(
            lambda owner, part: getattr(owner, part, None), name.split("."), gq
        )
        if callable(value) and ">>> " in (value.__doc__ or ""):
            mark = pytest.mark.peers if name.startswith("torch.") else pytest.mark.slow
            yield pytest.param(value.__doc__, id=name, marks=mark)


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


def shown(notebook):
    """What a notebook printed, as its words and its numbers. A model's quoted text is left out."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(
        output.text if output.get("name") == "stdout" else " ".join(sorted(output.get("data", ())))
        for output in outputs
    )
    printed = re.sub(r"' .*'", "", printed)
    return NUMBER.sub("", printed).split(), list(map(float, NUMBER.findall(printed)))


@pytest.mark.notebooks
@pytest.mark.parametrize("name", sampled(NOTEBOOKS, QUICK_NOTEBOOKS))
def test_a_notebook_shows_what_it_gives(name, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    if name not in QUICK_NOTEBOOKS:
        monkeypatch.delenv("XLA_FLAGS")  # Real models and training need XLA's optimizations.
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
    stored_words, stored_numbers = shown(notebook)
    words, numbers = shown(nbclient.execute(notebook, cwd=tmp_path))
    assert words == stored_words
    # Calibration and training round differently from one CPU to the next.
    assert numbers == pytest.approx(stored_numbers, rel=0.25, abs=1e-3)
