"""The command line."""

import json
import subprocess
import sys

import llvmlite.binding
import pytest

import nd
import opreg
from opreg.tools.cli import main
from tests.nd.files.making import STORED, call, graph, variable
from tests.paths import ROOT


@pytest.fixture
def run(capsys):
    def command(*arguments, status=0):
        try:
            found = main(list(map(str, arguments)))
        except SystemExit as stop:
            found = stop.code
        out, err = capsys.readouterr()
        assert found == status, err
        if status:
            assert (out, err.count("\n")) == ("", 1)
        return err if status else out

    return command


def test_version(run):
    assert run("--version") == f"opreg {opreg.__version__}\n"


def test_the_operator_reference_is_current():
    """In a fresh process, which has none of the ops that other tests register."""
    command = [sys.executable, "-X", "utf8", "-m", "opreg", "ops", "--markdown"]
    generated = subprocess.run(command, capture_output=True, check=True, cwd=ROOT).stdout
    stale = generated != (ROOT / "docs" / "operators.md").read_bytes()
    assert not stale, "run: opreg ops --markdown > docs/operators.md"


def test_ops(run):
    names = [line.split()[0] for line in run("ops").splitlines()[2:]]
    assert {"adam_update", "Embedding", "learning_rate"} <= set(names)
    assert not [name for name in names if name.startswith("_")]
    text = run("ops", "signum_update")
    assert text.startswith("signum_update(weight, grad, mom!; lr, momentum=0.0, ")
    assert nd.signum_update.__doc__ in text


def test_every_traced_op_prints_its_kernels(run):
    ops = map(opreg.get_op, opreg.list_ops())
    names = [
        op.name for op in ops if op.rule and op.rule.function.__module__.startswith("operators")
    ]
    assert "adam_update" in names
    for name in names:
        llvmlite.binding.parse_assembly(run("kernel", name)).verify()
        assert "__global__" in run("kernel", name, "--backend", "cuda")


def test_settings_and_rows_pick_the_kernel(run):
    def kernel(*arguments):
        return run("kernel", "add_n", *arguments)

    assert kernel("num_args=3") == kernel("--backend", "llvm", "num_args=3") != kernel()
    assert run("kernel", "adam_update", "--rows") != run("kernel", "adam_update")


def test_inspect_arrays(run):
    assert run("inspect", STORED / "arrays.npz").splitlines()[2:] == [
        "Name        Shape   Type     Storage     Elements  Bytes",
        "----------  ------  -------  ----------  --------  -----",
        "arg:weight  (2, 3)  float32  default            6     24",
        "aux:count   (2,)    int64    default            2     16",
        "rows        (4, 3)  float32  row_sparse        12     40",
        "matrix      (4, 3)  float32  csr               12     76",
        "",
        "Arrays: 4; elements: 32; bytes: 156",
    ]


def test_inspect_layers(run, tmp_path):
    dense = call("FullyConnected", "fc", 0, 1, num_hidden="300", no_bias="True")
    document = graph(variable("x"), variable("w"), dense, call("Future", "new", 2))
    (tmp_path / "a.params").write_text(json.dumps(document), "utf-16")
    assert run("inspect", tmp_path / "a.params", "--shape", "x=2,5").splitlines()[4:] == [
        "x      input                2x5                    0",
        "fc     FullyConnected       2x300              1,500  x",
        "new    Future (cannot run)  ?                      0  fc",
        "",
        "Total params: 1500",
        "Missing ops: Future",
    ]


def test_names_cannot_steer_the_terminal(run, tmp_path):
    nd.save(tmp_path / "a", {"\x1b]0;title\x07": nd.ones(1)})
    assert r"\x1b]0;title\x07" in run("inspect", tmp_path / "a")
    assert r"two\nlines: No such file" in run("inspect", "two\nlines", status=1)


def test_convert_never_overwrites_unasked(run, tmp_path):
    source, target = STORED / "arrays.safetensors", tmp_path / "a.params"
    target.write_text("precious")
    assert "use --force" in run("convert", source, target, status=1)
    assert target.read_text() == "precious"
    run("convert", source, target, "--force")
    assert target.read_bytes() == (STORED / "arrays.params").read_bytes()
    run("convert", source, tmp_path / "b.bin", "--format", "npz")
    assert "b.bin: npz" in run("inspect", tmp_path / "b.bin")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "required: COMMAND"),
        (["ops", "adam_updte"], 1, "did you mean 'adam_update'"),
        (["kernel", "Embedding"], 1, "has no traced kernel"),
        (["kernel", "relu", "--rows"], 1, "--rows is for update ops"),
        (["kernel", "adam_update", "beta=1"], 1, "no parameter 'beta'"),
        (["kernel", "adam_update", "beta1"], 2, "NAME=VALUE"),
        (["kernel", "adam_update", "--backend", "metal"], 2, "invalid choice"),
        (["inspect", ROOT / "setup.cfg"], 1, "setup.cfg: not a .params"),
        (["inspect", STORED / "arrays.npz", "--shape", "x=1"], 1, "--shape is for symbols"),
        (["inspect", STORED / "step.json", "--shape", "w=big"], 1, "expected int"),
        (["convert", STORED / "step.json", "out.npz"], 1, "not a file of arrays"),
        (["convert", STORED / "arrays.npz", "out.h5"], 1, "end the name in .params"),
    ],
)
def test_an_error_is_one_line(run, monkeypatch, tmp_path, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    assert message in run(*arguments, status=status)
    assert not list(tmp_path.iterdir())
