"""Turns LLVM's text into code for this machine."""

import itertools
import os
import threading
from typing import Any

from llvmlite import binding

from opreg.core.errors import OpregValueError

binding.initialize_native_target()
binding.initialize_native_asmprinter()
binding.check_jit_execution()


def _processor() -> tuple[str, str]:
    """The CPU's name and features. OPREG_CPU=baseline leaves out all optional instructions."""
    choice = os.environ.get("OPREG_CPU") or "host"
    if choice not in ("host", "baseline"):
        raise OpregValueError(f"OPREG_CPU must be host or baseline, not {choice!r}")
    if choice == "baseline":
        return "", ""
    try:
        return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list the features on every system.
        return binding.get_host_cpu_name(), ""


_CPU, _FEATURES = _processor()
_TRIPLE: str = binding.get_process_triple()
CONVERTS_HALVES = "+f16c" in _FEATURES or _TRIPLE.startswith(("aarch64", "arm64"))
"""Without this, LLVM's float16 conversions call a helper that may be missing, and crash."""
VECTOR_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16

_machine = binding.Target.from_triple(_TRIPLE).create_target_machine(_CPU, _FEATURES, jit=True)
_engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine)
_numbers = itertools.count()
_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child must not inherit a half-finished compilation.
    _release: Any = _compiling.release
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_release, after_in_child=_release
    )


def fresh_symbol(name: str) -> str:
    return f"{name}_{next(_numbers)}"


def compile_functions(source: str, *symbols: str, unrolled: bool = False) -> list[int]:
    """The addresses of functions that source defines under fresh symbols.

    The drivers already emit vector loops with their invariants hoisted, so no optimiser runs,
    except to unroll the loops whose bounds are constant.
    """
    with _compiling:
        module = binding.parse_assembly(source)
        module.triple = _TRIPLE
        module.verify()
        if unrolled:
            _unroll(module)
        _engine.add_module(module)
        _engine.finalize_object()
        return [int(_engine.get_function_address(symbol)) for symbol in symbols]


def _unroll(module: binding.ModuleRef) -> None:
    """None of these passes rewrites arithmetic, so the results keep every bit."""
    passes = binding.create_new_module_pass_manager()
    passes.add_sccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_loop_unroll_pass()
    passes.add_sccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_sroa_pass()
    options = binding.create_pipeline_tuning_options(speed_level=3)
    passes.run(module, binding.create_pass_builder(_machine, options))
