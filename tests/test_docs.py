"""The manual: its snippets run, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest

from tests.needs import needs_table_files
from tests.paths import ROOT

MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]


def snippets(page):
    """Blocks marked `python notest` need something that a test lacks, and are left out."""
    return re.findall(r"(?ms)^```python\n(.*?)^```$", page.read_text("utf-8"))


@pytest.mark.parametrize("page", [p for p in PAGES if snippets(p)], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path):
    if page.name == "large-tables.md":
        needs_table_files()
    # A process of its own, since pages register ops.
    (tmp_path / "page.py").write_text("\n".join(snippets(page)), "utf-8")
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text("utf-8"))
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in readme] == []
