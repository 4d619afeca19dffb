"""The GPU back end: CUDA C++, compiled and launched by CuPy."""

from opreg.kernel.cuda.drivers import source_of
from opreg.kernel.cuda.launching import compile_kernel

__all__ = ["compile_kernel", "source_of"]
