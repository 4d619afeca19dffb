"""A strict stand-in for CuPy, with two devices, that computes on the host."""

import contextlib
import sys

import pytest

from opreg.device import gpus
from tests.gpu.double import devices, modules


@contextlib.contextmanager
def installed(**replacements):
    """Inside the block, importing CuPy gives the double. A replacement of None cannot be found."""
    with pytest.MonkeyPatch.context() as patch:
        for name, module in (modules.MODULES | replacements).items():
            patch.setitem(sys.modules, name, module)
        # As in a program that has already used its first device.
        devices.current.device, devices.contexts = 0, {0}
        patch.setattr(gpus, "in_use", set())
        gpus._found.cache_clear()
        try:
            yield
        finally:
            gpus._found.cache_clear()
