"""Sphinx's settings. `sphinx-build -W docs site` builds the manual."""

import importlib
import inspect
import re
from pathlib import Path

from sphinx.util import logging

import gizquant_jax as gq

project = "gizquant-jax"
release = gq.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
default_role = "code"
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_preserve_defaults = True
add_module_names = False

_LOGGER = logging.getLogger(__name__)
_RELEASED = Path(__file__).parents[1] / "tests" / "data" / "api.txt"


def public_names():
    """Those of api.txt, which a test holds equal to the package's, less formats and flags."""
    lines = _RELEASED.read_text().splitlines()
    names = [line for line in lines if not line.startswith(("format ", "gizquant "))]
    return [re.match(r"[\w.]+", name)[0] for name in names]


def resolve(name):
    value = importlib.import_module("gizquant_jax")
    for part in name.split("."):
        value = getattr(value, part, None)
    return value


def missing_sections(value):
    """What the docstring of a function or class fails to give."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return
    docstring = inspect.getdoc(value) or ""
    if ">>> " not in docstring:
        yield "an example"
    if value in (
        gq.Quantized,
        gq.Format,
        gq.KVCache,
        gq.models.Generation,
    ):  # Users do not construct these.
        return
    for parameter in inspect.signature(value).parameters:
        if parameter != "self" and not re.search(rf"(?m)^ +\*{{0,2}}{parameter}: ", docstring):
            yield f"the argument {parameter}"


def check_reference(app, environment):
    entries = environment.domains["py"].objects
    for name in public_names():
        value = resolve(name)
        under_another_name = name.startswith("formats.") and value in (gq.Quantized, gq.Format)
        if f"gizquant_jax.{name}" not in entries and not under_another_name:
            _LOGGER.warning("%s has no entry in reference.rst", name)
        for missing in missing_sections(value):
            _LOGGER.warning("the docstring of %s lacks %s", name, missing)


def setup(app):
    app.connect("env-check-consistency", check_reference)
