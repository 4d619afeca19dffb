"""Times opreg beside its peers. A run of all races, or of the limits, rewrites their table."""

import argparse

from benchmarks import limits, racing, report
from benchmarks.workloads import WORKLOADS

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", help=f"races, limits, or some of: {', '.join(WORKLOADS)}")
parser.add_argument("--rounds", type=int, default=5)
args = parser.parse_args()
names = args.names or ["races", "limits"]
if unknown := set(names) - {"races", "limits", *WORKLOADS}:
    parser.error(f"unknown: {', '.join(sorted(unknown))}")

results = {}
for name, workload in WORKLOADS.items():
    if name in names or "races" in names:
        results[name] = racing.race(workload, args.rounds)
        print(name, *report.race_row(name, results[name])[1:], sep=" | ", flush=True)
if results:
    print(report.summary(results))
if "races" in names:
    report.write_races(results)
if "limits" in names:
    rows = []
    for measure in limits.MEASURES:
        rows.append(measure(args.rounds))
        print(*rows[-1], sep=": ", flush=True)
    report.write_limits(rows)
