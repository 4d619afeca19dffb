"""The CPU back end: explicit vector code, compiled in memory by llvmlite."""

from opreg.kernel.llvm import indices
from opreg.kernel.llvm.launching import compile_kernel, relocating, source_of, together

__all__ = ["compile_kernel", "indices", "relocating", "source_of", "together"]
