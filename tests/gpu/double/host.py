"""The double's RawKernel: g++ compiles the CUDA source, and the host runs its grid."""

import ctypes
import functools
import itertools
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np

from opreg.kernel.cuda.drivers import PRELUDE
from tests.gpu.double import devices
from tests.gpu.programs import program_of
from tests.needs import needs

HERE = Path(__file__).parent
FLAGS = ["-std=c++17", "-fPIC", "-pipe", "-w", "-fno-exceptions", "-ffp-contract=off"]
FLAGS += ["-fno-threadsafe-statics"]
_LAUNCHER = """
extern "C" const char* launch_{0}(void* argument, unsigned long size, unsigned blocks,
                                  unsigned threads, bool cooperative) {{
  return launch(space_{0}::kernel_{0}, argument, size, blocks, threads, cooperative);
}}
"""
_Launcher = ctypes.CFUNCTYPE(
    ctypes.c_char_p, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_uint, ctypes.c_uint, ctypes.c_bool
)
_launchers = {}
_numbers = itertools.count()
_one_at_a_time = threading.RLock()


def _library(source, mode=ctypes.RTLD_LOCAL):
    needs("g++ and GNU's linker", sys.platform == "linux" and shutil.which("g++"))
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/library{next(_numbers)}.so"
        command = ["g++", *FLAGS, "-shared", "-nodefaultlibs", "-Wl,-Bsymbolic", "-o", path]
        command += ["-x", "c++", "-", "-lm", "-lc", "-lgcc"]
        done = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
        if done.returncode:
            raise RuntimeError(done.stderr[:4000])
        return ctypes.CDLL(path, mode)


@functools.cache
def _scheduler():
    return _library((HERE / "warp.cpp").read_text(), ctypes.RTLD_GLOBAL)


def _anonymous(source):
    return re.sub(r"\bopreg_\w+(?=\(const Batch)", "opreg_kernel", source)


def compile_ahead(sources):
    """Compiles many kernels in one go, which is several times quicker than each at its launch."""
    fresh = list(dict.fromkeys(s for s in map(_anonymous, sources) if s not in _launchers))
    if fresh:
        _scheduler()
        parts = [(HERE / "host.h").read_text(), program_of(fresh)]
        parts += map(_LAUNCHER.format, range(len(fresh)))
        library = _library("".join(parts))
        for number, source in enumerate(fresh):
            _launchers[source] = _Launcher((f"launch_{number}", library))


class RawKernel:
    def __init__(self, code, name, options=()):
        if f"\n{name}(" not in code or not isinstance(options, tuple):
            raise ValueError(f"there is no kernel {name}, or the options are no tuple")
        self.name, self._source = name, _anonymous(code)
        self._cooperative = bool(
            re.search(r"team\.(reduce|meet|claim)", code.removeprefix(PRELUDE))
        )

    def __call__(self, grid, block, args):
        (blocks,), (threads,), (batch,) = grid, block, args
        if not (0 < blocks < 2**31 and 0 < threads <= 1024):
            raise RuntimeError("CUDA_ERROR_INVALID_VALUE: the grid or the block")
        if not isinstance(batch, np.ndarray) or batch.size != 1 or batch.nbytes > 4096:
            raise TypeError("only a NumPy array of one record, up to 4 KB, passes by value")
        devices.check_stream(self.name)
        place = devices.Device().id, devices.get_current_stream()
        devices.launches.append(devices.Launched(self.name, *place, blocks))
        run = functools.partial(self._run, batch.tobytes(), blocks, threads)
        if place[1].is_capturing():
            place[1].captured.append(run)
        else:
            run()

    def _run(self, argument, blocks, threads):
        with _one_at_a_time:
            if self._source not in _launchers:
                compile_ahead([self._source])
            launcher = _launchers[self._source]
            fault = launcher(argument, len(argument), blocks, threads, self._cooperative)
        if fault:
            raise RuntimeError(f"{self.name}: {fault.decode()}")
