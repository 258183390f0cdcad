"""Without the extra `torch`, which the tests that are not the peers' never see."""

import subprocess
import sys

import pytest

import gizquant_jax as gq
from tests.support import tiny
from tests.support.helpers import refusal, run_as_typed

INSTALL = 'pip install "gizquant-jax[torch]"'


def test_each_way_in_says_how_to_install_it(tmp_path):
    folder = tiny.llama(tmp_path / "m", model_type="granite")
    for call in (gq.torch.from_module, gq.torch.load, gq.models.load):
        with pytest.raises(gq.GizquantError) as caught:
            call(folder)
        assert INSTALL in str(caught.value)
    message = refusal("generate", folder, "-p", "the")
    assert "'granite'" in message and INSTALL in message
    assert INSTALL in run_as_typed("convert", folder, "-o", tmp_path / "out", "--dry-run").stderr


@pytest.mark.peers
def test_nothing_else_imports_it(llama, tmp_path):
    code = f"""from gizquant_jax import *
import sys, gizquant_jax.torch
convert({str(llama)!r}, {str(tmp_path / "out")!r}, dry_run=True)
models.load({str(llama)!r})
assert not {{"torch", "torchax", "transformers"}} & {{*sys.modules, *globals()}}"""
    subprocess.run([sys.executable, "-c", code], check=True)
