"""help() of each class gives its formula, every argument, and an example that runs."""

import doctest
import inspect
import re

import pytest
import torch

import nd
import opreg
from tests.nd.optim.fronts import EVERY


@pytest.mark.parametrize("name", EVERY)
def test_help(front, name):
    kind = getattr(front.optim, name)
    assert re.search(r"(?m)^    w = ", kind.__doc__)
    described = re.findall(r"(?m)^    (\w+): \S", kind.__doc__)
    assert described == list(inspect.signature(kind).parameters)
    names = {"mx": opreg, "nd": nd, "torch": torch}
    example = doctest.DocTestParser().get_doctest(kind.__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > failed == 0
