"""Programs written against a release keep working, so no public signature changes unnoticed."""

import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent


def test_the_public_signatures_are_the_pinned_ones():
    # A process of its own, since other tests register ops.
    command = [sys.executable, "-m", "tests.public_api"]
    found = set(subprocess.check_output(command, cwd=TESTS.parent, text=True).splitlines())
    pinned = set((TESTS / "public_api.txt").read_text("utf-8").splitlines())
    assert sorted(pinned - found) == [], "These were promised. Old calls must keep working."
    assert sorted(found - pinned) == [], "If these are meant to be public, run `make generated`."
