"""Gives the tests a GPU: a real one if there is one, and otherwise the double."""

import pytest

import opreg
from opreg.device.gpus import on_device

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
            on_device(0)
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
    """The double's lists of waits, launches and CuPy's own calls, all empty."""
    if REAL_GPUS:
        pytest.skip("only the double keeps a record")
    devices.waits.clear()
    devices.launches.clear()
    devices.calls.clear()
    return devices


@pytest.fixture
def cuda(gpu):
    """What stands for torch.cuda, under which CPU tensors count as the GPU's."""
    if REAL_GPUS:
        pytest.skip("only the double stands in for torch.cuda")
    pytest.importorskip("torch")
    from tests.gpu.double.pytorch import tensors_on

    with tensors_on(gpu) as stand_in:
        yield stand_in


@pytest.fixture
def device(gpu, request):
    """PyTorch's name for the GPU."""
    torch = pytest.importorskip("torch")
    if not REAL_GPUS:
        request.getfixturevalue("cuda")
        return torch.device("cpu")
    assert torch.cuda.is_available(), f"PyTorch {torch.__version__} cannot use the GPU"
    return torch.device("cuda", gpu.device_id)


@pytest.fixture(scope="session")
def compile_ahead():
    """Takes sources that are about to be launched. Only the double gains by that."""
    return (lambda sources: None) if REAL_GPUS else host.compile_ahead
