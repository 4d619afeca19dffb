"""Writes the measured parts of docs/performance.md, and the charts."""

import platform
import re
from collections.abc import Iterable, Sequence

from llvmlite import binding
from matplotlib.figure import Figure

import opreg
from benchmarks.calls import CALLS, MEAN_TARGET, MOST, mean_of
from benchmarks.racing import ROOT, Result
from benchmarks.workloads import WORKLOADS

PAGE, CHART = ROOT / "docs" / "performance.md", ROOT / "docs" / "performance.png"
TABLES_CHART = CHART.with_name("tables.png")
TABLE_RACES = {
    "tables-dense-adamw": "Dense AdamW on two tables of a million rows",
    "bags-adam": "Lazy Adam on 26 tables of bags",
    "bags-adagrad": "Row-wise Adagrad on the same",
}


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} us" if seconds < 9.995e-4 else f"{seconds * 1e3:.3g} ms"


def race_row(name: str, result: Result) -> list[str]:
    def entry(library: str) -> str:
        loss = f" (loss {result.losses[library]:.4f})" if result.losses else ""
        return duration(result.seconds[library]) + loss

    workload = WORKLOADS.get(name) or CALLS[name]
    peers = sorted(result.seconds.keys() - {"opreg"}, key=result.seconds.__getitem__)
    return [
        f"{name}: {workload.description}",
        entry("opreg"),
        ", ".join(f"{peer} {entry(peer)}" for peer in peers),
        f"**{result.ratio:.2f}x** ({min(result.ratios):.2f} to {max(result.ratios):.2f})",
        f"{workload.target:g}x" + (" missed" if result.ratio < workload.target else ""),
    ]


def summary(results: dict[str, Result]) -> str:
    missed = [name for name, result in results.items() if result.ratio < WORKLOADS[name].target]
    lost = [name for name, result in results.items() if result.ratio < 1]
    return (
        f"opreg is the fastest in {len(results) - len(lost)} of {len(results)} races"
        + (f", and loses {', '.join(lost)}" if lost else "")
        + (f". It misses its target in {', '.join(missed)}." if missed else ".")
    )


def write_races(results: dict[str, Result]) -> None:
    header = ["Workload", "opreg", "Peers", "Speed-up (range of rounds)", "Target"]
    processor = (
        f"{opreg.get_num_threads()} {platform.machine()} cores ({binding.get_host_cpu_name()})"
    )
    lead = f"Measured on {processor}, with Python {platform.python_version()}.\n{summary(results)}"
    _replace("races", f"{lead}\n\n" + _table(header, (race_row(*each) for each in results.items())))
    _draw(dict(sorted(results.items(), key=lambda item: item[1].ratio)), processor)
    _draw_tables(results)


def _draw(results: dict[str, Result], processor: str) -> None:
    figure = Figure(figsize=(8, 1 + len(results) / 4.2), layout="constrained")
    axes, names = figure.subplots(), [f"{name} ({r.fastest})" for name, r in results.items()]
    ratios, targets = [r.ratio for r in results.values()], [WORKLOADS[n].target for n in results]
    colours = ["#4c78a8" if r >= t else "#f58518" for r, t in zip(ratios, targets, strict=True)]
    axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.plot(targets, names, "k|", markersize=10, label="target (orange bars miss it)")
    for name, ratio, target in zip(names, ratios, targets, strict=True):
        axes.text(1.06 * max(ratio, target), name, f"{ratio:.3g}x", verticalalignment="center")
    axes.set(xscale="log", xlabel=f"speed-up over the fastest peer, on {processor}")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50, 100], [f"{tick}x" for tick in ticks])
    axes.set(xlim=(0.9 * min(1, *ratios), 1.6 * max(ratios + targets)), ylim=(-1, len(names)))
    axes.legend(loc="lower right")
    figure.savefig(CHART, dpi=90)


def _draw_tables(results: dict[str, Result]) -> None:
    """The short chart of the README."""
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    panels = figure.subplots(len(TABLE_RACES), sharex=True)
    for axes, (name, title) in zip(panels, TABLE_RACES.items(), strict=True):
        libraries = ["opreg", results[name].fastest]
        times = [1000 * results[name].seconds[library] for library in libraries]
        bars = axes.barh(libraries, times, color=["#4c78a8", "#bab0ac"])
        axes.bar_label(bars, fmt="%.3g ms", padding=4)
        axes.set_title(title, loc="left", fontsize="medium", pad=3)
        axes.set(xticks=[], frame_on=False, xmargin=0.1)
        axes.tick_params(left=False)
    cores = opreg.get_num_threads()
    figure.suptitle(
        f"Time of a training step on {cores} CPU cores, to the same weights", weight="bold"
    )
    figure.savefig(TABLES_CHART, dpi=100)


def summary_of_calls(results: dict[str, Result]) -> str:
    mean = mean_of(result.ratio for result in results.values())
    low = [name for name, result in results.items() if result.ratio < CALLS[name].target]
    return (
        f"The geometric mean of {len(results)} calls, each counted up to {MOST}x, is {mean:.2f}x; "
        f"the target is {MEAN_TARGET}x. Below their floor: {', '.join(low) or 'none'}."
    )


def write_calls(results: dict[str, Result]) -> None:
    header = ["Call", "opreg", "Peer", "Speed-up (range of rounds)", "Floor"]
    lead = f"Measured on one core ({binding.get_host_cpu_name()}).\n{summary_of_calls(results)}"
    _replace("calls", f"{lead}\n\n" + _table(header, (race_row(*each) for each in results.items())))


def write_limits(rows: Iterable[Sequence[str]]) -> None:
    _replace("limits", _table(["Measure", "Result"], rows))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def _replace(section: str, text: str) -> None:
    between = f"(?s)(?<=<!-- {section} -->\n).*(?=<!-- end of {section} -->)"
    PAGE.write_text(re.sub(between, lambda _: text + "\n", PAGE.read_text()))
