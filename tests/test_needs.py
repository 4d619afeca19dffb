"""A missing tool is a skip with its reason on a laptop, and a failure in CI."""

import os
import subprocess
import sys

import pytest

from tests.paths import ROOT

FILES = {
    "test_tool.py": "from tests.needs import needs\ndef test(): needs('a lathe', False)",
    "test_library.py": "import pytest\npytest.importorskip('no_such_library')",
    "test_machine.py": "import pytest\ndef test(): pytest.skip('there is no GPU')",
}


@pytest.mark.parametrize(
    ("ci", "outcome"), [("", "3 skipped"), ("true", "1 failed, 1 skipped, 1 error")]
)
def test_what_becomes_of_a_missing_tool(ci, outcome, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    options = ["-rs", "-p", "tests.conftest", "--continue-on-collection-errors"]
    settings = {"CI": ci, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command, environment = [sys.executable, "-m", "pytest", *options], os.environ | settings
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert outcome in done.stdout
    assert "needs a lathe" in done.stdout
