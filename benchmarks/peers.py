"""Installs the peers, once, in environments of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

HOME = Path(os.environ.get("OPREG_BENCHMARK_HOME") or Path.home() / ".cache" / "opreg-benchmarks")
RETIRED = ("MXNet", "Caffe2")
_INSTALLS = {
    "current": [
        ["torch==2.13.0", "numpy", "jax", "optax", "fbgemm-gpu-cpu==1.8.0", "torchao==0.18.0"],
        # DeepSpeed's set-up imports PyTorch. It compiles its optimizer at first use.
        ["wheel", "ninja", "psutil", "py-cpuinfo"],
        ["--no-build-isolation", "deepspeed==0.20.3"],
    ],
    "retired": [
        ["--upgrade", "pip"],
        ["mxnet==1.9.1", "numpy==1.23.5", "scipy", "protobuf<3.21", "future", "six"],
        ["--no-deps", "torch==1.8.1", "typing_extensions"],  # Caffe2 shipped inside PyTorch.
    ],
}


def python_for(library: str) -> str | None:
    """The interpreter that has a library. None for a retired one, if there is no Python 3.8."""
    if library == "opreg":
        return sys.executable
    kind = "retired" if library in RETIRED else "current"
    python, stamp = HOME / kind / "bin" / "python", HOME / kind / "installed"
    if not (stamp.exists() and stamp.read_text() == repr(_INSTALLS[kind])):
        base = sys.executable if kind == "current" else _old_python()
        if base is None:
            return None
        print(f"Installing the {kind} peers in {HOME / kind}", file=sys.stderr)
        subprocess.run([base, "-m", "venv", HOME / kind], check=True)
        for arguments in _INSTALLS[kind]:
            command = [python, "-m", "pip", "install", "--quiet", *arguments]
            subprocess.run(command, check=True, env=environment_for(str(python)))
        stamp.write_text(repr(_INSTALLS[kind]))
    return str(python)


def environment_for(python: str) -> dict[str, str]:
    """DeepSpeed needs to find ninja, and to be told that there is no GPU."""
    path = os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", os.defpath)])
    return {**os.environ, "PATH": path, "DS_ACCELERATOR": "cpu"}


def _old_python() -> str | None:
    from_pyenv = map(str, Path.home().glob(".pyenv/versions/3.8*/bin/python"))
    return os.environ.get("PYTHON38") or next(from_pyenv, None) or shutil.which("python3.8")
