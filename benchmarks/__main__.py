"""Times opreg beside its peers. A run of all races, calls or limits rewrites their table."""

import argparse

from benchmarks import limits, racing, report
from benchmarks.calls import CALLS
from benchmarks.workloads import WORKLOADS, Workload

GROUPS = ["races", "calls", "limits"]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", help=f"some of: {', '.join([*GROUPS, *WORKLOADS, *CALLS])}")
parser.add_argument("--rounds", type=int, default=5)
args = parser.parse_args()
names = args.names or GROUPS
if unknown := set(names) - {*GROUPS, *WORKLOADS, *CALLS}:
    parser.error(f"unknown: {', '.join(sorted(unknown))}")


def raced(group: str, workloads: dict[str, Workload]) -> dict[str, racing.Result]:
    results = {}
    for name, workload in workloads.items():
        if name in names or group in names:
            results[name] = racing.race(workload, args.rounds)
            print(name, *report.race_row(name, results[name])[1:], sep=" | ", flush=True)
    return results


if results := raced("races", WORKLOADS):
    print(report.summary(results))
    if "races" in names:
        report.write_races(results)
if results := raced("calls", CALLS):
    print(report.summary_of_calls(results))
    if "calls" in names:
        report.write_calls(results)
if "limits" in names:
    rows = []
    for measure in limits.MEASURES:
        rows.append(measure(args.rounds))
        print(*rows[-1], sep=": ", flush=True)
    report.write_limits(rows)
