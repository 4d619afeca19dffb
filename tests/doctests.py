"""Runs the examples in the public docstrings, in the current folder. Prints those that fail."""

import doctest
import sys
import warnings

import numpy as np
import torch

import opreg as mx
from docs.write_reference import members, public

FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def imports():
    """What docs/reference/README.md says that the examples start with."""
    return {"__name__": "__main__", "mx": mx, "nd": mx.nd, "sym": mx.sym, "np": np, "torch": torch}


def docstrings():
    """Each text once, with a name to report it by."""
    found = {}
    for value, ((_, name), *_) in public().items():
        found.setdefault(value.__doc__ or "", name)
        for key, member in members(value).items():
            found.setdefault(member.__doc__ or "", f"{name}.{key}")
    return found


if __name__ == "__main__":
    warnings.simplefilter("error", mx.OpregWarning)
    parser, runner = doctest.DocTestParser(), doctest.DocTestRunner(optionflags=FLAGS)
    for text, name in docstrings().items():
        runner.run(parser.get_doctest(text, imports(), name, None, None))
    sys.exit(runner.failures > 0 or runner.tries == 0)
