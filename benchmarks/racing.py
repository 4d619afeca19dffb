"""Races one workload: checks that the contenders agree, then times them in turns."""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import opreg
from benchmarks.peers import environment_for, python_for
from benchmarks.workloads import Workload

ROOT = Path(__file__).resolve().parent.parent
REST = 0.2  # seconds for the last contender's threads to stop spinning


class Result(NamedTuple):
    seconds: dict[str, float]
    fastest: str
    ratios: list[float]
    """The fastest peer's time over opreg's, in each round."""
    losses: dict[str, float]
    """At the last of the checked steps, for contenders that train a model."""

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)


class _Worker:
    def __init__(
        self, name: str, python: str, workload: Workload, stack: contextlib.ExitStack
    ) -> None:
        self.name = name
        self.log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        order = json.dumps([workload.checked_steps, workload.one_core, *workload.entries[name]])
        command = [python, "-m", "benchmarks.contenders.worker", order]
        environment = {**environment_for(python), "OMP_NUM_THREADS": str(opreg.get_num_threads())}
        if workload.one_core:  # MXNet's other engines defer their work to threads.
            environment |= {"OMP_NUM_THREADS": "1", "MXNET_ENGINE_TYPE": "NaiveEngine"}
        self.rest = 0 if workload.one_core else REST
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
        self.process = subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **pipes)
        stack.enter_context(self.process)
        stack.callback(self.process.kill)

    def reply(self):
        if line := self.process.stdout.readline():
            return json.loads(line)
        self.log.seek(0)
        sys.exit(f"{self.name} failed:\n{self.log.read()}")

    def timed(self) -> float:
        time.sleep(self.rest)
        print(file=self.process.stdin, flush=True)
        return self.reply()


def race(workload: Workload, rounds: int) -> Result:
    pythons = {name: python for name in workload.entries if (python := python_for(name))}
    for name in workload.entries.keys() - pythons.keys():
        print(f"  {name} is left out: it needs Python 3.8; set PYTHON38", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        workers, changes, losses = [], {}, {}
        for name, python in pythons.items():  # One by one, or their threads would wait for cores.
            workers.append(_Worker(name, python, workload, stack))
            changes[name], loss = workers[-1].reply()
            losses |= {} if loss is None else {name: loss}
        if workload.tolerance is not None:
            for name in pythons:
                _check_alike(name, changes, workload.tolerance)
                if losses:
                    _check_alike(name, losses, workload.tolerance)
        turns = [{worker.name: worker.timed() for worker in workers} for _ in range(rounds)]
    seconds = {name: statistics.median(turn[name] for turn in turns) for name in pythons}
    fastest = min(seconds.keys() - {"opreg"}, key=seconds.__getitem__)
    return Result(seconds, fastest, [turn[fastest] / turn["opreg"] for turn in turns], losses)


def _check_alike(name: str, results: Mapping[str, ArrayLike], tolerance: float) -> None:
    gap = np.linalg.norm(np.subtract(results[name], results["opreg"]))
    if not (share := gap / np.linalg.norm(results["opreg"])) <= tolerance:
        sys.exit(f"{name} and opreg computed different things: they are {share:.1e} apart")
