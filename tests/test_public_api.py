"""No signature that the manual shows changes unnoticed, nor one that a stored graph may hold."""

import json
import subprocess
import sys
from pathlib import Path

import opreg

TESTS = Path(__file__).parent


def test_the_public_signatures_are_the_pinned_ones():
    # A process of its own, since other tests register ops.
    command = [sys.executable, "-m", "tests.public_api"]
    found = set(subprocess.check_output(command, cwd=TESTS.parent, text=True).splitlines())
    pinned = set((TESTS / "public_api.txt").read_text("utf-8").splitlines())
    assert sorted(pinned - found) == [], (
        "The manual showed these. If old calls break, give the upgrade step in CHANGELOG.md."
    )
    assert sorted(found - pinned) == [], "If these are meant to be public, run `make generated`."


def test_every_op_that_a_stored_graph_may_name_still_takes_its_inputs_and_parameters():
    for line in (TESTS / "stored" / "ops.jsonl").read_text("utf-8").splitlines():
        names, inputs, params = json.loads(line)
        for op in map(opreg.get_op, names):
            assert [item.name for item in op.inputs][: len(inputs)] == inputs, op
            assert set(params) <= set(op.params_by_name), op
