"""NVRTC compiles the generated source, as CuPy would have it do, and its output is inspected."""

import functools
import re
import shutil
import subprocess

import numpy as np
import pytest
from cupy.cuda import nvrtc

import nd
import opreg
from nd.tables.catch_up import catch_up_kernel
from opreg.core.dtypes import FLOAT32, FLOAT_NAMES, named
from opreg.kernel.cuda import launching, routines, source_of
from opreg.kernel.cuda.drivers import PRELUDE, symbol_of
from opreg.kernel.cuda.launching import OPTIONS
from opreg.kernel.cuda.replaying import closed
from opreg.kernel.cuda.tasks import TaskLayout
from opreg.kernel.expression import Level
from opreg.kernel.primitives import PRIMITIVES
from opreg.tools.cli import main
from tests.gpu import double
from tests.gpu.cases import batches, every_case, rotating_cases
from tests.gpu.programs import program_of
from tests.gpu.rules import driver_cases
from tests.gpu.scenes import optimizer_names, training
from tests.needs import needs

ARCHITECTURES = (80, 90)
FRONT_END = "--fdevice-syntax-only"
LIBRARY = {name for name, row in PRIMITIVES.items() if row.llvm.startswith("libm")}
# CUDA's own code for these keeps a small table in local memory, for huge angles.
ANGLES = {"sin", "cos", "tan"}


def compiled(source, target, *options):
    """The PTX and, for an sm_ target, the machine code."""
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        try:
            nvrtc.compileProgram(program, [*OPTIONS, *options, "-ftz=true", f"-arch={target}"])
        except nvrtc.NVRTCError:
            pytest.fail(nvrtc.getProgramLog(program))
        machine_code = nvrtc.getCUBIN(program) if target.startswith("sm_") else None
        return nvrtc.getPTX(program).decode(), machine_code
    finally:
        nvrtc.destroyProgram(program)


def check(cases, target, batched=False):
    kernels = [case.kernel for case in cases]
    sources = [source_of(k, TaskLayout(k).capacity if batched else 1) for k in kernels]
    ptx, machine_code = compiled(program_of(sources), target)
    assert f".target sm_{target[-2:]}" in ptx
    assert machine_code is None or machine_code.startswith(b"\x7fELF")
    entries = dict(re.findall(r"\.entry kernel_(\d+)\((.*?)(?=\.entry|\.func|\Z)", ptx, re.DOTALL))
    for number, case in enumerate(cases):
        text, used = entries[str(number)], {node.name for node in case.kernel.nodes}
        stored = {case.kernel.operands[at].level for at in case.kernel.written}
        assert Level.ELEMENT not in stored or "st.global.v4.u32" in text, case
        assert "load" not in used or "ld.global.v4.u32" in text, case
        assert used & ANGLES or ".local" not in text, case
        assert not re.search(r"\b(atom|red)\.", text), case
        assert used & LIBRARY or not re.search(r"\.ftz|\.approx|\bfma\.", text), case


@pytest.mark.parametrize("cases", batches(every_case(), size=128))
def test_every_kernel_passes_the_front_end(cases):
    """That takes a tenth of the time of the rest. No source asks which architecture it is for."""
    sources = [source_of(case.kernel) for case in cases]
    assert not any("__CUDA_ARCH__" in source for source in sources)
    for turn, architecture in enumerate(ARCHITECTURES):
        compiled(program_of(sources[turn::2]), f"compute_{architecture}", FRONT_END)


def test_the_front_end_sees_into_a_kernels_loop():
    broken = source_of(adam_kernel()).replace("in1.at[lane]", "in1.beside[lane]")
    with pytest.raises(pytest.fail.Exception, match='no member "beside"'):
        compiled(broken, "compute_80", FRONT_END)


@pytest.mark.parametrize("cases", batches(rotating_cases()))
def test_each_op_compiles_to_wide_accesses_and_no_local_memory(cases):
    for turn, architecture in enumerate(ARCHITECTURES):
        check(cases[turn::2], f"compute_{architecture}")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("cases", batches([*every_case(), *driver_cases()]))
def test_every_kernel_compiles_for_every_architecture(cases, architecture):
    check(cases, f"compute_{architecture}")


@pytest.mark.parametrize("turn", range(len(ARCHITECTURES)))
def test_batches_and_all_kinds_of_operand_compile_to_machine_code(turn):
    check(driver_cases()[turn::9], f"sm_{ARCHITECTURES[turn]}", batched=True)


def launched_by(work):
    """The sources of the kernels that some work on the double asks for. None of them runs."""
    sources = {}

    def note(grid):
        sources[source_of(grid.executable.kernel, grid.capacity)] = None

    with double.installed(), opreg.gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(launching._Grid, "__call__", note)
        work()
    return list(sources)


HANDLED = {"capturable": True, "max_grad_norm": 1, "skip_nonfinite": True, "state_dtype": "int8"}


@pytest.mark.parametrize(
    ("options", "stype", "target"),
    [
        ({}, "default", ("compute_90", FRONT_END)),
        *(
            pytest.param(options, stype, ("compute_90",), marks=pytest.mark.slow)
            for options in ({}, HANDLED)
            for stype in ("default", "row_sparse")
        ),
    ],
)
def test_all_that_each_optimizer_launches_compiles(options, stype, target):
    def step_each():
        for name in optimizer_names():
            params = [nd.ones((4, 40)), nd.ones((40, 3))]
            for param in params:
                param.grad = param.tostype(stype)
            own = {"capturable": False} if name == "AdamWScheduleFree" else {}  # It refuses that.
            training(name, params, **options | own).step()

    sources = launched_by(step_each)
    assert len(sources) >= 15
    compiled(program_of(sources), *target)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_so_does_all_that_a_table_launches(dtype):
    def train():
        ids, factors = np.arange(2000) % 3, nd.ones(2000, dtype=dtype)
        factors.attach_grad()
        for make in (nd.optim.AdamW, functools.partial(nd.optim.SGD, momentum=0.9)):
            optimizer = make([table := nd.Table(9, 8, dtype=dtype)])
            for _ in range(2):
                with nd.autograd.record():
                    loss = table.pool(ids, [0, 5], factors).sum() + table(ids).sum()
                loss.backward()
                optimizer.step()

    sources = launched_by(train)
    for name in ("catch_up", "sum_spans", "gather_rows", "sum_rows", "paired_dots"):
        assert any(f"opreg_{name}_kernel(" in source for source in sources), name
    compiled(program_of(sources), "compute_90")


def adam_kernel(name="adam_update"):
    op = opreg.get_op("adam_update")
    return op.rule.kernel(name, op.parse({"lr": 0.1}), [FLOAT32] * 4, None)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["adam_update", "signum_update --rows", "tanh"])
def test_nvcc_takes_the_printed_source_as_it_is(arguments, tmp_path, capsys):
    needs("nvcc", shutil.which("nvcc"))
    name, *options = arguments.split()
    assert main(["kernel", name, "--backend", "cuda", *options]) == 0
    (tmp_path / "op.cu").write_text(capsys.readouterr().out)
    subprocess.run(["nvcc", "-c", "-Werror=all-warnings", "op.cu"], cwd=tmp_path, check=True)
    assert f"opreg_{name}_kernel".encode() in (tmp_path / "op.o").read_bytes()


@pytest.mark.parametrize("name", ["x(){} /*", 'a"\n#error b\\', "größe", "", "__global__"])
def test_the_name_of_an_op_changes_nothing_but_the_symbol(name):
    kernel, usual = adam_kernel(name), adam_kernel()
    assert re.fullmatch(r"opreg(_[A-Za-z0-9]+)+", symbol_of(kernel))
    assert source_of(kernel) == source_of(usual).replace(symbol_of(usual), symbol_of(kernel))


def test_the_source_needs_no_header():
    assert "#include" not in source_of(adam_kernel())
    assert source_of(adam_kernel()).startswith(PRELUDE)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_kernels_around_a_lookup_compile_to_machine_code(architecture):
    fixed = [each for each in vars(routines).values() if isinstance(each, routines.Routine)]
    own = [*fixed, *(routines.copier(named(name)) for name in FLOAT_NAMES)]
    stale = closed(catch_up_kernel((("squares",), "mean", "squares"), FLOAT32))
    sources = [each.source for each in own] + [source_of(stale, TaskLayout(stale).capacity)]
    ptx, machine_code = compiled(program_of(sources), f"sm_{architecture}")
    assert (len(fixed), machine_code[:4]) == (5, b"\x7fELF")
    assert ".local" not in ptx
    assert (
        len(re.findall(r"\batom\.[\w.]*exch", ptx)) == len(re.findall(r"\b(atom|red)\.", ptx)) == 1
    )
