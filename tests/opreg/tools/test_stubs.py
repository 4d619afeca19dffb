"""The stubs match the registry, and a type checker can use them."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from opreg.tools.stubs import stubs

REFRESH = "run `python -m opreg.tools.stubs`"


@pytest.fixture(scope="module")
def texts():
    # Other tests register ops in this process, so a new one lists the built-in ops.
    code = "import opreg; print(*opreg.list_ops(aliases=True))"
    listing = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    return stubs(listing.stdout.split())


def test_stubs_are_fresh(texts):
    stale = [str(path) for path, text in texts.items() if Path(path).read_text() != text]
    assert not stale, REFRESH


def test_both_fronts_show_an_ops_inputs_and_parameters(texts):
    assert len(texts) == 2
    for text in texts.values():
        functions = {getattr(node, "name", ""): node for node in ast.parse(text).body}
        arguments = functions["adam_update"].args
        names = [argument.arg for argument in arguments.args + arguments.kwonlyargs]
        assert names[:6] == ["weight", "grad", "mean", "var", "lr", "beta1"]
        assert "out" in names
