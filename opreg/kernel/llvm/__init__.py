"""The CPU back end: explicit vector code, compiled in memory by llvmlite."""

from opreg.kernel.llvm import indices
from opreg.kernel.llvm.launching import compile_kernel, source_of

__all__ = ["compile_kernel", "indices", "source_of"]
