"""Picks the back end for a kernel, and compiles each kernel once."""

import contextvars
import functools
import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any

from opreg.core.dtypes import is_float
from opreg.core.errors import OpregRuntimeError, OpregValueError, warn
from opreg.core.scopes import setting
from opreg.device.context import CPU, Context
from opreg.kernel.program import Batch, Executable, Kernel, Launch
from opreg.kernel.replaying import Replayed

# Each module offers compile_kernel and compile_replay. Some offer source_of(kernel) and indices.
_MODULES = {
    "numpy": "opreg.kernel.arrays",
    "llvm": "opreg.kernel.llvm",
    "cuda": "opreg.kernel.cuda",
}
_override = contextvars.ContextVar[str | None]("CPU back end", default=None)
overriding_backend = _override.get


@functools.cache
def backend(name: str) -> Any:
    return importlib.import_module(_MODULES[name])


@functools.cache
def _default_cpu_backend() -> str:
    name = os.environ.get("OPREG_BACKEND") or "llvm"
    if name not in ("llvm", "numpy"):
        raise OpregValueError(f"OPREG_BACKEND must be llvm or numpy, not {name!r}")
    try:
        backend(name)
    except (ImportError, OSError, RuntimeError) as error:
        if os.environ.get("OPREG_BACKEND"):
            raise OpregRuntimeError(
                f"OPREG_BACKEND is {name}, which cannot load: {error}"
            ) from None
        warn(f"LLVM cannot be used here ({error}), so kernels run on NumPy, more slowly")
        return "numpy"
    return name


def cpu_backend(name: str) -> setting[str | None]:
    """Picks the back end for plans made inside the block. Plans made before it keep theirs."""
    return setting(_override, name)


def executable_for(kernel: Kernel, ctx: Context) -> Executable:
    """The kernel, compiled for ctx. Integers are left to the array module."""
    if not is_float(kernel.real):
        return _compiled(kernel, "numpy")
    return _compiled(kernel, _backend_name(ctx))


def run_together(steps: Sequence[Callable[[], None]]) -> None:
    """Runs steps that do not depend on each other: in one native call, where they can be."""
    batches: dict[type[Batch], list[Launch]] = {}
    for step in steps:
        if isinstance(step, Launch) and len(steps) > 1:
            batches.setdefault(step.executable.batch, []).append(step)
        else:
            step()
    for batch, launches in batches.items():
        batch.run_once(launches)


def native_indices(ctx: Context) -> Any:
    """The back end's own checked_indices and group_rows, or None if it has none."""
    return getattr(backend(_backend_name(ctx)), "indices", None)


def native_routines(name: str, ctx: Context) -> Any:
    """One of the LLVM back end's modules of routines, or None where that back end is not in use."""
    return _llvm_module(name) if _backend_name(ctx) == "llvm" else None


@functools.cache
def _llvm_module(name: str) -> Any:
    return importlib.import_module(f"{_MODULES['llvm']}.{name}")


def _backend_name(ctx: Context) -> str:
    return (_override.get() or _default_cpu_backend()) if ctx is CPU else "cuda"


@functools.cache
def _compiled(kernel: Kernel, name: str) -> Executable:
    module = backend(name)
    compiler = module.compile_replay if isinstance(kernel, Replayed) else module.compile_kernel
    executable: Executable = compiler(kernel)
    return executable
