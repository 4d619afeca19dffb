"""The CPU back end: explicit vector code, compiled in memory by llvmlite."""

from opreg.kernel.llvm import indices
from opreg.kernel.llvm.launching import Compiled, source_of
from opreg.kernel.llvm.replaying import compile_replay
from opreg.kernel.llvm.stale_rows import StaleRows

compile_kernel = Compiled

__all__ = ["StaleRows", "compile_kernel", "compile_replay", "indices", "source_of"]
