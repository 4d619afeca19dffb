"""Writes the measured parts of docs/performance.md, and its chart."""

import platform
import re
from collections.abc import Iterable, Sequence

from llvmlite import binding
from matplotlib.figure import Figure

import opreg
from benchmarks.racing import ROOT, Result
from benchmarks.workloads import WORKLOADS

PAGE, CHART = ROOT / "docs" / "performance.md", ROOT / "docs" / "performance.png"


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} us" if seconds < 9.995e-4 else f"{seconds * 1e3:.3g} ms"


def race_row(name: str, result: Result) -> list[str]:
    workload = WORKLOADS[name]
    peers = sorted(result.seconds.keys() - {"opreg"}, key=result.seconds.__getitem__)
    return [
        f"{name}: {workload.description}",
        duration(result.seconds["opreg"]),
        ", ".join(f"{peer} {duration(result.seconds[peer])}" for peer in peers),
        f"**{result.ratio:.2f}x** ({min(result.ratios):.2f} to {max(result.ratios):.2f})",
        f"{workload.target:g}x" + (" missed" if result.ratio < workload.target else ""),
    ]


def write_races(results: dict[str, Result]) -> None:
    header = ["Workload", "opreg", "Peers", "Speed-up (range of rounds)", "Target"]
    machine = (
        f"Measured on {opreg.get_num_threads()} {platform.machine()} cores "
        f"({binding.get_host_cpu_name()}), with Python {platform.python_version()}.\n\n"
    )
    _replace("races", machine + _table(header, (race_row(*item) for item in results.items())))

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes, names = figure.subplots(), [f"{name} ({r.fastest})" for name, r in results.items()]
    ratios, targets = [r.ratio for r in results.values()], [WORKLOADS[n].target for n in results]
    colours = ["#4c78a8" if r >= t else "#f58518" for r, t in zip(ratios, targets, strict=True)]
    axes.bar_label(axes.barh(names, ratios, color=colours), fmt="%.2fx", padding=14)
    axes.plot(targets, names, "k|", markersize=14, label="target (orange bars miss it)")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xlabel="speed-up over the fastest peer", xlim=(0, 1.15 * max(ratios + targets)))
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(CHART, dpi=90)


def write_limits(rows: Iterable[Sequence[str]]) -> None:
    _replace("limits", _table(["Measure", "Result"], rows))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def _replace(section: str, text: str) -> None:
    between = f"(?s)(?<=<!-- {section} -->\n).*(?=<!-- end of {section} -->)"
    PAGE.write_text(re.sub(between, lambda _: text + "\n", PAGE.read_text()))
