"""Times nets and their schedules beside Caffe2's: python -m benchmarks.nets [NAME ...]."""

import argparse
from typing import Any

from benchmarks import racing
from benchmarks.report import duration
from benchmarks.workloads import Entry, Workload

STEPS = {"policy": "step", "stepsize": 1000, "gamma": 0.999}


def _race(description: str, contender: str, *arguments: Any) -> Workload:
    libraries = {"opreg": "sym", "Caffe2": "caffe2.python.core"}
    entries = {
        name: Entry(each, f"nets.{contender}", arguments) for name, each in libraries.items()
    }
    return Workload(description, 1, entries)


WORKLOADS = {
    "rate": _race(
        "the counter and an `inv` schedule", "rate", {"policy": "inv", "gamma": 0.1, "power": 0.5}
    ),
    "adam-1": _race("Adam on one array of 1,024", "dense", "AdamOptimizer", STEPS, 1, 1024),
    "adam-100": _race("Adam on 100 of them", "dense", "AdamOptimizer", STEPS, 100, 1024),
    "sgd-100": _race("SGD on the same", "dense", "SgdOptimizer", STEPS, 100, 1024),
    "adagrad-1M": _race("Adagrad on 2^20 floats", "dense", "AdagradOptimizer", STEPS, 1, 1 << 20),
    "slices-64": _race(
        "feeding 64 rows of 32, and Adagrad on them", "slices", "AdagradOptimizer", STEPS, [64]
    ),
    "slices-4096": _race(
        "the same on 4,096 rows, row-wise", "slices", "AdagradOptimizer", {"rowWise": True}, [4096]
    ),
    "slices-ragged": _race(
        "Adagrad on another number of rows each step, near 4,096",
        "slices",
        "AdagradOptimizer",
        STEPS,
        list(range(4000, 4200, 10)),
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.names) - WORKLOADS.keys():
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    for name in args.names or WORKLOADS:
        result = racing.race(WORKLOADS[name], args.rounds)
        times = ", ".join(f"{who} {duration(took)}" for who, took in result.seconds.items())
        print(f"{name}: {WORKLOADS[name].description}: {result.ratio:.2f}x ({times})", flush=True)
