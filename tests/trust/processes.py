"""Runs a scenario in a Python of its own, where it may fork, be interrupted or hang."""

import os
import subprocess
import sys
import textwrap

from tests.paths import ROOT

PRELUDE = "import numpy as np, opreg, nd\nopreg.set_num_threads(4)\n"


def output_of(code, timeout=300, **environment):
    """What the code prints. It must end in time, with status 0 and nothing on stderr."""
    command = [sys.executable, "-Wignore::DeprecationWarning", "-c"]
    done = subprocess.run(
        [*command, PRELUDE + textwrap.dedent(code)],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()
