"""The GPU back end: CUDA C++, compiled and launched by CuPy."""

from opreg.kernel.cuda.drivers import source_of
from opreg.kernel.cuda.launching import compile_kernel
from opreg.kernel.cuda.replaying import compile_replay

__all__ = ["compile_kernel", "compile_replay", "source_of"]
