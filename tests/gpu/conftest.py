"""Gives the tests a GPU: a real one if there is one, and otherwise the double."""

import pytest

import opreg
from opreg.device.gpus import cuda_device

pytest.importorskip("cupy")

from tests.gpu import double
from tests.gpu.double import devices, host

REAL_GPUS = opreg.num_gpus()


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="fail rather than use the double")
    parser.addoption("--shard", metavar="I/N", help="run every Nth test, from number I")


def pytest_configure(config):
    if config.getoption("--real-gpu", False):
        try:
            cuda_device(0)
        except opreg.OpregError as error:
            raise pytest.UsageError(f"there is no GPU to test: {error}") from None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """A shard may run out of time, so its slow tests come last."""
    if shard := config.getoption("--shard", None):
        first, step = map(int, shard.split("/"))
        items[:] = sorted(items, key=lambda item: bool(item.get_closest_marker("slow")))[
            first::step
        ]


def pytest_report_header():
    return f"GPU tests run on {'a real device' if REAL_GPUS else 'the double of CuPy'}"


@pytest.fixture
def gpu():
    """The last device. Where there are several it is not the current one, which code may forget."""
    if REAL_GPUS:
        yield opreg.gpu(REAL_GPUS - 1)
        return
    with double.installed():
        yield opreg.gpu(devices.COUNT - 1)


@pytest.fixture
def record(gpu):
    """The double's lists of waits and launches, both empty."""
    if REAL_GPUS:
        pytest.skip("only the double keeps a record")
    devices.waits.clear()
    devices.launches.clear()
    return devices


@pytest.fixture(scope="session")
def compile_ahead():
    """Takes sources that are about to be launched. Only the double gains by that."""
    return (lambda sources: None) if REAL_GPUS else host.compile_ahead
