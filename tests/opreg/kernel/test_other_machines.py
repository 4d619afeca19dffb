"""The kernels on processors other than this one, and without LLVM."""

import os
import platform
import re
import subprocess
import sys

import pytest
from llvmlite import binding

from opreg.kernel.llvm.drivers import render
from tests.gpu.cases import batches, every_case, rotating_cases
from tests.paths import ROOT

RUN_TIME_HELPERS = re.compile(r"\b(?:bl|callq?)\s+(__\w+)")  # which a JIT may not find


def rerun(tests, **settings):
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-m", "not slow", *tests]
    environment = {**os.environ, **settings}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="it is not x86-64")
def test_the_kernel_tests_pass_on_baseline_x86_64():
    rerun(
        ["tests/opreg/kernel/test_kernels.py", "tests/operators/test_updates.py"],
        OPREG_CPU="baseline",
    )


def test_the_kernel_tests_and_the_recorded_updates_pass_on_numpy():
    recorded = "tests/conformance/test_recorded.py::test_family"
    families = [f"{recorded}[{name}]" for name in ("card_updates", "learning_rate")]
    rerun(
        ["tests/opreg/kernel/test_kernels.py", "tests/operators/test_updates.py", *families],
        OPREG_BACKEND="numpy",
    )


@pytest.mark.parametrize(
    "cases", [*batches(rotating_cases()), *batches(every_case(), pytest.mark.slow, size=400)]
)
def test_kernels_compile_for_aarch64(cases):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine()
    except RuntimeError:
        pytest.skip("this build of llvmlite has no AArch64 target")
    for case in cases:
        assembly = machine.emit_assembly(binding.parse_assembly(render(case.kernel, "k", True)))
        assert re.search(r"\bst[rp1]\s", assembly), case
        assert RUN_TIME_HELPERS.findall(assembly) == [], case


def test_without_llvm_numpy_takes_over_with_one_warning():
    code = (
        "import sys; sys.modules['llvmlite'] = None; import nd; w = nd.ones(3)\n"
        "for _ in range(2): nd.signsgd_update(w, w * 2, lr=0.25, out=w)\n"
        "print(w.asnumpy())"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "[0.5 0.5 0.5]\n", done.stderr
    assert done.stderr.count("LLVM cannot be used here") == 1
