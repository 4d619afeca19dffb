"""The CPU back end: explicit vector code, compiled in memory by llvmlite."""

from opreg.kernel.llvm import indices
from opreg.kernel.llvm.launching import Compiled, source_of
from opreg.kernel.llvm.replaying import compile_replay

compile_kernel = Compiled

__all__ = ["compile_kernel", "compile_replay", "indices", "source_of"]
