"""The GPU back end: CUDA C++, compiled and launched by CuPy."""

from opreg.kernel.cuda import routines
from opreg.kernel.cuda.drivers import source_of
from opreg.kernel.cuda.launching import compile_kernel
from opreg.kernel.cuda.replaying import StaleRows, compile_replay

__all__ = ["StaleRows", "compile_kernel", "compile_replay", "routines", "source_of"]
