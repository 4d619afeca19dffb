"""opreg against the answers recorded from MXNet, Caffe2 and PyTorch."""

import pytest

from tests.conformance import harness


# Some cases provoke warnings on purpose, such as those about dense fallbacks.
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", harness.family_names())
def test_family(name):
    family, cases = harness.family(name), harness.read(harness.HERE / "cases" / f"{name}.jsonl.gz")
    differences = {}
    for case in cases:
        expected = case.pop("expect")
        found = harness.stored_form(family.run(case, peer=False))
        tolerances = case.get("rtol", 2e-5), case.get("atol", 2e-6)
        differences[case["id"]] = harness.difference(found, expected, *tolerances)
    assert cases
    assert {name: text for name, text in differences.items() if text} == {}
