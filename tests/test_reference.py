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


def documented(value):
    entries = reference.entries(reference.sections(value).get("Args", ""))
    return [name for names, _ in entries for name in names]


def taken(value):
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [stars.get(each.kind, "") + each.name for each in reference.parameters(value)]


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
