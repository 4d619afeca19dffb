"""The docstrings of the public classes and functions, and the reference that is made of them."""

import inspect
import os
import re
import subprocess
import sys

import pytest

from docs import write_reference as reference
from tests.paths import ROOT
from tests.public_api import MODULES

pytest.importorskip("torch")

NAMED = {names[0][1]: value for value, names in reference.public().items()}
# Users get these from opreg, and never call their constructors.
NOT_CONSTRUCTED = {
    *("nd.NDArray", "nd.CSRNDArray", "nd.RowSparseNDArray", "nd.sparse.BaseSparseNDArray"),
    *("mx.Tensor", "mx.State", "mx.RowState", "mx.ColumnState", "mx.TensorState"),
    *("mx.GlobalState", "sym.Symbol", "sym.Executor"),
}


def documented(value):
    entries = reference.entries(reference.sections(value).get("Args", ""))
    return sorted(name for names, _ in entries for name in names)


def taken(value, skipped=0):
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    parameters = reference.parameters(value)[skipped:]
    return sorted(stars.get(each.kind, "") + each.name for each in parameters)


def test_each_class_and_function_has_a_summary_and_an_example():
    parts = {name: reference.sections(value) for name, value in NAMED.items()}
    assert [name for name, each in parts.items() if not each[""]] == []
    assert [name for name, each in parts.items() if ">>>" not in each.get("Example", "")] == []


def test_the_documented_arguments_are_those_of_the_signature():
    wanted = {name: [] if name in NOT_CONSTRUCTED else taken(v) for name, v in NAMED.items()}
    assert {name: documented(value) for name, value in NAMED.items()} == wanted


def test_so_are_those_of_each_method_that_lists_any():
    found, wanted = {}, {}
    for name, cls in NAMED.items():
        for key, member in reference.members(cls).items():
            if member not in reference.public() and (names := documented(member)):
                found[name, key] = names
                wanted[name, key] = taken(member, skipped=reference.is_bound(cls, key))
    assert found and found == wanted


def test_the_examples_run(tmp_path):
    # A process of its own, since examples register ops.
    done = subprocess.run(
        [sys.executable, "-m", "tests.doctests"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_public_module_is_covered():
    for package, modules in MODULES.items():
        for place in [package, *(f"{package}.{module}" for module in modules)]:
            missing = {
                n for n, value in reference.exported(place) if value not in reference.public()
            }
            assert not missing, "Add the module to PAGES in docs/write_reference.py."


def test_the_pages_are_current():
    stored = {path.name: path.read_text("utf-8") for path in reference.FOLDER.iterdir()}
    pages = reference.pages()
    stale = [name for name in stored | pages if stored.get(name) != pages.get(name)]
    assert stale == [], "Run `make generated`."


def test_links_lead_to_files():
    targets = re.findall(r"\]\(([\w./-]+\.md)", "".join(reference.pages().values()))
    assert {target for target in targets if not (reference.FOLDER / target).exists()} == set()
