"""Holds one contender in a process of its own, and times it whenever a line comes in."""

import importlib
import json
import os
import statistics
import sys
import time

import numpy as np

from benchmarks.contenders.inputs import Timed

SAMPLES = 50_000


def seconds_per_call(function, budget=0.3, clock=time.perf_counter):
    """The median over batches of calls that each last a few milliseconds."""
    began = time.perf_counter()
    if isinstance(own := function(), Timed):
        return own
    calls, batches = max(1, round(0.003 / (time.perf_counter() - began))), []
    while len(batches) < 5 or time.perf_counter() < began + budget:
        start = clock()
        for _ in range(calls):
            function()
        batches.append((clock() - start) / calls)
    return statistics.median(batches)


def main(checked_steps, one_core, library, contender, arguments):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Some libraries greet on standard output.
    module, name = contender.split(".")
    setup = getattr(importlib.import_module(f"benchmarks.contenders.with_{module}"), name)
    step, read, *loss = setup(importlib.import_module(library), *arguments)

    def sample():
        weights = read().reshape(-1)
        return weights[:: weights.size // SAMPLES + 1].astype(np.float64)

    before = sample()
    for _ in range(checked_steps):
        step()
    print(json.dumps([(sample() - before).tolist(), loss[0]() if loss else None]), file=replies)
    clock = time.process_time if one_core else time.perf_counter
    for _ in sys.stdin:
        print(seconds_per_call(step, clock=clock), file=replies)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
