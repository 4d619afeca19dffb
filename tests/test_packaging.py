"""opreg as it is installed: away from the checkout, beside users' modules and plug-ins."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.paths import ROOT
from tests.test_docs import snippets

PLUGIN = """
from opreg import Tensor, update_op

@update_op
def halving_update(weight: Tensor, grad: Tensor) -> Tensor:
    return weight - grad / 2
"""


def run(*command, cwd, env=None):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_package_adds_ops_through_an_entry_point(tmp_path):
    (tmp_path / "halving.py").write_text(PLUGIN)
    (about := tmp_path / "halving-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: halving\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text("[opreg.operators]\nhalving = halving\n")
    code = "import nd; print(float(nd.halving_update(nd.ones(1), nd.ones(1))))"
    assert run(sys.executable, "-c", code, cwd=tmp_path) == "0.5\n"
    assert "halving_update" in run(sys.executable, "-m", "opreg", "ops", cwd=tmp_path)


@pytest.mark.parametrize(
    ("name", "code"),
    [("nd", "import sym"), ("sym", "import opreg; opreg.sym"), ("operators", "import nd")],
)
def test_a_users_module_that_hides_ours_is_named_by_its_path(name, code, tmp_path):
    (tmp_path / f"{name}.py").write_text("")
    command = [sys.executable, "-c", code]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert f"{tmp_path / name}.py shadows opreg's package {name!r}" in said


def test_an_update_imports_no_heavy_library(tmp_path):
    code = (
        "import nd, sym, sys; nd.signsgd_update(nd.ones(1), nd.ones(1), lr=1); print(*sys.modules)"
    )
    loaded = set(run(sys.executable, "-c", code, cwd=tmp_path).split())
    assert loaded & {"cupy", "matplotlib", "ml_dtypes", "mpi4py", "scipy", "torch"} == set()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_an_install_into_an_empty_venv_runs_the_first_steps(form, tmp_path):
    """It installs what is committed, and needs a package index."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def here(*command):
        return run(*command, cwd=tmp_path, env=environment)

    here("git", "clone", "--quiet", ROOT, "source")
    target = f"git+{(tmp_path / 'source').as_uri()}"
    if form != "git":
        here(sys.executable, "-m", "build", f"--{form}", "--outdir", "built", "source")
        (target,) = (tmp_path / "built").iterdir()
    here(sys.executable, "-m", "venv", "venv")
    python = tmp_path / "venv" / "bin" / "python"
    here(python, "-m", "pip", "install", "--quiet", target)
    shutil.copy(tmp_path / "source" / "examples" / "word_vectors.py", tmp_path)
    shutil.rmtree(tmp_path / "source")

    without_torch = [each for each in snippets(ROOT / "README.md") if "torch" not in each]
    assert "0.929" in here(python, "-c", "\n".join(without_torch))
    command = python.with_name("opreg")
    assert "signum_update" in here(command, "ops")
    assert "__global__" in here(command, "kernel", "adam_update", "--backend", "cuda")
    assert "held-out loss" in here(python, "word_vectors.py", "--steps", "20")
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    marked = {path.parent.name for path in packages.glob("*/py.typed")}
    assert {"opreg", "operators", "nd", "sym"} <= marked
    assert (packages / "nd" / "op.pyi").exists()
    assert not (packages / "tests").exists()


def test_every_module_that_opreg_offers_can_be_imported_as_the_same_object(tmp_path):
    code = """if True:
        import importlib, inspect, pkgutil
        import opreg.optimizer
        from opreg.ndarray.sparse import row_sparse_array
        from opreg.torch_optim.lr_scheduler import StepLR
        import nd, torch
        assert row_sparse_array is nd.sparse.row_sparse_array
        assert StepLR is torch.optim.lr_scheduler.StepLR
        for name in dir(opreg):
            if inspect.ismodule(module := getattr(opreg, name)):
                assert importlib.import_module(f"opreg.{name}") is module
                assert module.__spec__.name == module.__name__
                for _, below, _ in pkgutil.iter_modules(getattr(module, "__path__", ())):
                    real = importlib.import_module(f"{module.__name__}.{below}")
                    assert importlib.import_module(f"opreg.{name}.{below}") is real
        for name in ("opreg.nothing", "opreg.nd.nothing", "opreg.AttrScope"):
            try:
                importlib.import_module(name)
            except ModuleNotFoundError as error:
                print(error.name)
    """
    missing = run(sys.executable, "-c", code, cwd=tmp_path).split()
    assert missing == ["opreg.nothing", "opreg.nd.nothing", "opreg.AttrScope"]
