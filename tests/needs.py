"""A test skips where a tool is missing, as on a laptop. conftest.py makes that a failure in CI."""

import os

import pytest

PREFIXES = ("needs ", "could not import ")
"""The second is that of `pytest.importorskip`."""


def needs(tool, found):
    if not found:
        pytest.skip(PREFIXES[0] + tool, allow_module_level=True)


def needs_table_files():
    needs("posix_fallocate, for tables in files", hasattr(os, "posix_fallocate"))
