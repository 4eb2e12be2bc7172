"""Tables and plots of the results."""

from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.case import Case
from benchmarks.judge import Verdict
from benchmarks.results import Results
from benchmarks.runner import Measurement

HEADERS = ["case", "library", "cold s", "first s", "warm s", "calls", "memory MB", "floor s", "note"]


def machine_text(machine: dict[str, Any]) -> str:
    rates = ", ".join(f"{rate / 1e9:.0f} GFLOP/s in {dtype}" for dtype, rate in machine["flops"].items())
    return "\n".join([
        f"- {machine['cpu']}, {machine['cores']} cores, {machine['memory'] / 1e9:.0f} GB; device: {machine['device']}",
        f"- BLAS: {'; '.join(machine['blas'])}",
        "- Settings: " + ", ".join(f"{name}={value}" for name, value in sorted(machine["settings"].items())),
        f"- Matrix products: {rates}",
        "- " + ", ".join(f"{name} {version}" for name, version in sorted(machine["versions"].items())),
    ])  # fmt: skip


def _note(measurement: Measurement) -> str:
    if measurement["status"] != "ok":
        return ": ".join(filter(None, [measurement["status"], measurement.get("detail", "")[:120]]))
    answer = measurement["answer"]
    return ", ".join(f"{key} {answer[key][0]:.6g}" for key in ("loss", "error") if key in answer)


def progress_line(case: Case, library: str, measurement: Measurement) -> str:
    times = "".join(f"{clock} {measurement[clock]:<9.3g}" for clock in ("first", "warm") if clock in measurement)
    return f"{case.name:<32} {library:<12} {times}{_note(measurement)}"


def measurement_table(results: Results, cases: list[Case]) -> str:
    rows = []
    for case in cases:
        for library, measurement in results.of(case).items():
            cells = ["", f">{measurement['at_least']:.3g}" if "at_least" in measurement else "", "", "", "", ""]
            if measurement["status"] == "ok":
                cells = [f"{measurement[clock]:.3g}" for clock in ("cold", "first", "warm")]
                floor = results.floor(case, measurement)
                cells += [str(measurement["calls"]), f"{measurement['memory'] / 1e6:.0f}", f"{floor:.3g}"]
            rows.append([case.name, library, *cells, _note(measurement)])
    return tabulate(rows, HEADERS, tablefmt="github", disable_numparse=True)


def worst_first(verdicts: list[Verdict]) -> list[Verdict]:
    unmeasured = {"WRONG": -2, "FAILED": -1}
    return sorted(verdicts, key=lambda verdict: verdict.margin or unmeasured.get(verdict.outcome, float("inf")))


def verdict_table(verdicts: list[Verdict]) -> str:
    rows = [
        [case, target, measured[:120], outcome, f"{margin:.2f}" if margin else ""]
        for case, target, measured, outcome, margin in worst_first(verdicts)
    ]
    return tabulate(rows, Verdict._fields, tablefmt="github", disable_numparse=True)


def plot(results: Results, cases: list[Case], title: str, path: Path) -> None:
    """Every library's warm time on each case, kernax's first call, and the floor."""
    from matplotlib.figure import Figure  # here, to keep the parent small and quick while it measures

    points: dict[str, list[tuple[float, int]]] = {}
    for row, case in enumerate(cases):
        for library, measurement in results.of(case).items():
            if measurement["status"] == "ok":
                points.setdefault(library, []).append((measurement["warm"], row))
                if library == "kernax":
                    points.setdefault("kernax, first call", []).append((measurement["first"], row))
                    if floor := results.floor(case, measurement):
                        points.setdefault("floor", []).append((floor, row))
            elif "at_least" in measurement:
                points.setdefault("stopped", []).append((measurement["at_least"], row))
    styles: dict[str, dict[str, Any]] = {
        "kernax": {"marker": "o", "color": "black", "zorder": 3},
        "kernax, first call": {"marker": "o", "color": "black", "fillstyle": "none"},
        "floor": {"marker": "|", "color": "black", "markersize": 12},
        "stopped": {"marker": ">", "color": "grey"},
    }
    figure = Figure(figsize=(10, 1.8 + 0.26 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for label, values in points.items():
        axes.plot(*zip(*values, strict=True), linestyle="", label=label, **styles.get(label, {"marker": "s"}))
    axes.set(xscale="log", xlabel="seconds, warm", title=title, ylim=(len(cases) - 0.5, -0.5))
    axes.set_yticks(range(len(cases)), [case.name for case in cases])
    axes.grid(alpha=0.3)
    if points:
        figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=130)
