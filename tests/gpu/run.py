"""Runs the GPU's benchmark and tests, and writes the results to a folder.

It installs nothing, ends in time, and goes on past a failure. Each part is a process of its own,
since one CUDA error spoils all that follows it. Without a GPU it runs over the stand-in.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LIBRARIES = ["numpy", "scipy", "llvmlite", "ml_dtypes", "cupy", "torch", "pytest"]
NO_GPU = "THIS WAS NO GPU: it all ran on the CPU, over a stand-in for CuPy. The times mean nothing."
BENCHMARK_SHARE = 0.4  # of the time
GRACE = 5  # seconds in which a process that is out of time can say where it was, and what failed
FAILURE = re.compile(r"(?m)^(tests/gpu/\S+::.*?) (?:FAILED|ERROR) ")

PROBE = """
import json, benchmarks.gpu as benchmark, opreg
print(json.dumps([benchmark.device_name() if opreg.num_gpus() else None, list(benchmark.SECTIONS)]))
"""
VERSIONS = f"""
import importlib, sys
print("Python", sys.version.split()[0])
for name in {LIBRARIES}:
    try:
        print(name, importlib.import_module(name).__version__)
    except Exception as error:
        print(name, "cannot be imported:", error)
import opreg
try:
    opreg.nd.zeros(1, opreg.gpu())
except opreg.OpregError as error:
    print(error)
"""
OVER_THE_DOUBLE = """
import os
os.environ["OMP_NUM_THREADS"] = "1"
from benchmarks import gpu
from tests.gpu import double
with double.installed():
    gpu.main(stand_in=True)
"""


class Part:
    """A Python process, whose output goes to a file as it comes."""

    def __init__(self, folder, name, *arguments):
        self.name, self.log = name, folder / f"{name}.txt"
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
        if not importlib.util.find_spec("llvmlite"):
            environment["OPREG_BACKEND"] = "numpy"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that its compilers can be stopped with it
            )

    def finish(self, deadline):
        try:
            status = self.process.wait(max(0, deadline - time.monotonic()))
            self.outcome = f"FAILED with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            self.outcome = "OUT OF TIME"
            self.process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(max(0, deadline + GRACE - time.monotonic()))
        finally:
            self.stop()
        self.output = self.log.read_text(errors="replace").strip()
        print(f"{self.name}: {self.outcome}", flush=True)
        return self

    def stop(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    @property
    def last_line(self):
        return self.output.rpartition("\n")[2].strip("= ")


def benchmark(folder, sections, on_device, deadline):
    """One section at a time, each with an equal share of the time that is left."""
    small = ["--elements", "2048", "--calls", "1"]
    command = ["-m", "benchmarks.gpu"] if on_device else ["-c", OVER_THE_DOUBLE, *small]
    for done, section in enumerate(sections):
        share = (deadline - time.monotonic()) / (len(sections) - done)
        part = Part(folder, f"benchmark-{section}", *command, section)
        yield part.finish(time.monotonic() + share)


def tests(folder, on_device, jobs, more, deadline):
    """All of tests/gpu but test_nvrtc.py, for which a device makes no difference."""
    command = ["-m", "pytest", "tests/gpu", "--ignore=tests/gpu/test_nvrtc.py", "-v", "--tb=short"]
    command += ["-p", "no:cacheprovider", "--continue-on-collection-errors"]
    command += ["--real-gpu"] if on_device else ["-m", "not slow"]
    parts = [
        Part(folder, f"tests-{job}", *command, f"--shard={job}/{jobs}", *more)
        for job in range(jobs)
    ]
    try:
        return [part.finish(deadline) for part in parts]
    finally:
        for part in parts:
            part.stop()


def tally(part):
    """From the lines of single tests, which are there even if the process did not end well."""
    words = ("PASSED", "FAILED", "ERROR", "SKIPPED")
    lines = [line for line in part.output.splitlines() if line.startswith("tests/gpu/")]
    counts = {word: sum(f" {word} " in line for line in lines) for word in words}
    return ", ".join(f"{count} {word.lower()}" for word, count in counts.items() if count)


def trouble(part):
    """What a part that did not pass has said, without the lines of its single tests."""
    said = re.sub(r"(?m)^tests/gpu/\S+::.* (PASSED|SKIPPED) .*\n", "", part.output)
    return f"\n## {part.name}: {part.outcome}\n\n```\n{said}\n```"


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="the folder")
    parser.add_argument("--seconds", type=float, default=460, help="the time for all of it")
    parser.add_argument("--jobs", type=int, default=min(8, len(os.sched_getaffinity(0))))
    args, more = parser.parse_known_args()
    if args.jobs < 1 or not args.seconds > 0:
        parser.error("--jobs and --seconds must be positive")
    start, folder = time.monotonic(), args.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "summary.md").write_text("The run has not reached its end.\n")

    versions = Part(folder, "versions", "-c", VERSIONS)
    probe = Part(folder, "probe", "-c", PROBE).finish(start + args.seconds / 4)
    versions.finish(start + args.seconds / 4)
    device, sections = json.loads(probe.last_line) if probe.outcome == "passed" else (None, [])
    timed = list(benchmark(folder, sections, device, start + BENCHMARK_SHARE * args.seconds))
    tested = tests(folder, device, args.jobs, more, start + args.seconds)

    parts = [probe, *timed, *tested]
    lines = [f"# {device or NO_GPU}", "", "| Part | Outcome | Tests |", "|---|---|---|"]
    lines += [f"| {part.name} | {part.outcome} | {tally(part)} |" for part in parts]
    lines += ["", f"It took {time.monotonic() - start:.0f} s.", "", "```", versions.output, "```"]
    lines += [f"\n{part.output}" for part in timed if device and part.outcome == "passed"]
    troubles = [trouble(part) for part in parts if part.outcome != "passed"]
    (folder / "summary.md").write_text("\n".join([*lines, *troubles, ""]))
    lines += [f"FAILED {name}" for part in tested for name in FAILURE.findall(part.output)]
    print("", *lines, "", f"The results are in {folder}.", device or NO_GPU, sep="\n")
    sys.exit(any(part.outcome != "passed" for part in parts))


if __name__ == "__main__":
    main()
