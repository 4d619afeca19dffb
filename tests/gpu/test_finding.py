"""What a user is told when CuPy, the driver or the device is missing."""

import copy
import pickle
import subprocess
import sys
import types

import pytest

import nd
import opreg
from tests.gpu import double


def cupy_with(status=None, driver=13000, count=0, version="14.2.0"):
    """As much of CuPy as finding the devices takes."""

    def device_count():
        if status:
            error = RuntimeError(f"cudaError {status}")
            error.status = status
            raise error
        return count

    runtime = types.SimpleNamespace(getDeviceCount=device_count, driverGetVersion=lambda: driver)
    cuda = types.SimpleNamespace(runtime=runtime)
    return types.SimpleNamespace(__version__=version, cuda=cuda, ndarray=type("ndarray", (), {}))


@pytest.mark.parametrize(
    ("cupy", "message"),
    [
        (None, r"needs CuPy, which is not installed; .*'\.\[cuda12\]' or '\.\[cuda13\]'"),
        (cupy_with(version="13.6.0", count=1), "needs CuPy 14.2 or later, not 13.6.0"),
        (cupy_with(version="14.1.9", count=1), "needs CuPy 14.2 or later, not 14.1.9"),
        (cupy_with(status=35, driver=0), "needs an NVIDIA driver, and none is installed"),
        (cupy_with(status=35, driver=12040), "driver supports CUDA 12.4, which is too old"),
        (cupy_with(status=100), "driver finds no GPU"),
        (cupy_with(status=999), "CUDA cannot start: cudaError 999"),
    ],
)
def test_the_missing_part_is_named(cupy, message):
    with double.installed(cupy=cupy):
        assert opreg.num_gpus() == 0
        with pytest.raises(opreg.OpregError, match=message):
            nd.zeros(3, opreg.gpu(0))
        with pytest.raises(opreg.OpregError, match=message):
            nd.ones(3).copyto(opreg.gpu(0))


def test_a_later_cupy_is_accepted():
    with double.installed(cupy=cupy_with(version="14.10.0rc1", count=3)):
        assert opreg.num_gpus() == 3


@pytest.mark.skipif(opreg.num_gpus() > 0, reason="there is a GPU")
def test_the_real_cupy_without_a_gpu():
    with pytest.raises(opreg.OpregError, match="NVIDIA driver"):
        nd.zeros(3, opreg.gpu(0))


def test_a_device_number_out_of_range(gpu):
    beyond = opreg.gpu(opreg.num_gpus())
    with pytest.raises(opreg.OpregError, match=rf"no gpu\({beyond.device_id}\).* only gpu\(0\)"):
        nd.array([1], beyond)


@pytest.mark.parametrize("number", [-1, 0.5, "0", None])
def test_a_device_number_that_is_none(number):
    with pytest.raises(opreg.OpregError, match="device"):
        opreg.gpu(number)


def test_every_spelling_of_the_host_is_the_host():
    host = opreg.cpu()
    assert copy.deepcopy(host) is pickle.loads(pickle.dumps(host)) is host
    assert pickle.loads(pickle.dumps(opreg.gpu(3))) == opreg.gpu(3)
    with opreg.Context("cpu", 1):
        assert nd.ones(2).context is opreg.current_context() is host


def test_cupy_is_not_imported_until_a_gpu_is_used():
    program = "import sys, nd, sym, opreg.kernel.cuda; nd.ones(2) + 1; opreg.gpu(0); nd.waitall()"
    subprocess.run(
        [sys.executable, "-c", f"{program}; sys.exit('cupy' in sys.modules)"], check=True
    )
