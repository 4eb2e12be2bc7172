"""The command line."""

import argparse
import sys
import time
from dataclasses import replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path

import benchmarks
from benchmarks import report
from benchmarks.case import Case
from benchmarks.judge import Judge
from benchmarks.libraries import LIBRARIES
from benchmarks.results import Results
from benchmarks.runner import describe_machine, measure_case
from benchmarks.suites import SUITES

CPU_TARGETS = ["first", "core", "validation", "estimators", "scale"]
GPU_SECONDS = 580.0  # ten minutes, less the time to report


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=benchmarks.__doc__,
        epilog="The exit status is 1 if kernax failed or gave a wrong answer; a missed target does not change it.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    libraries = [name for name in LIBRARIES if name != "kernax-estimators"]
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: {' '.join(CPU_TARGETS)})")
    add("-k", "--cases", nargs="+", default=["*"], metavar="GLOB", help="only the cases whose names match")
    add("-x", "--exclude", nargs="+", default=[], metavar="GLOB", help="leave out the cases whose names match")
    add("-l", "--libraries", nargs="+", choices=libraries, default=libraries, metavar="NAME", help=", ".join(libraries))
    add("--data", type=lambda text: Path(text).resolve(), metavar="FOLDER", help="the data sets, as .npz files")
    add("--device", choices=["cpu", "gpu"], default="cpu")
    add("--small", action="store_true", help="rehearse at toy sizes: answers are checked, but times mean nothing")
    add("--budget", type=float, metavar="SECONDS", help=f"stop after this long (default for gpu: {GPU_SECONDS:g})")
    add(
        "--patience", type=float, default=1, metavar="FACTOR", help="multiply each call's time limit, on a slow machine"
    )
    add("--resume", action="store_true", help="leave out what the saved results already hold")
    add("--report", action="store_true", help="measure nothing; redo the tables and plots from the saved results")
    add("--list", action="store_true", help="print the chosen cases and stop")
    add("--output", type=Path, default=Path("results"), metavar="FOLDER", help="default: results")
    return parser


def run(cases: list[Case], results: Results, options: argparse.Namespace) -> None:
    deadline = time.monotonic() + (options.budget or (GPU_SECONDS if options.suites == ["gpu"] else float("inf")))
    began = datetime.now(UTC).isoformat(timespec="seconds")
    results.runs[began] = describe_machine(options.device, options.small)
    print(report.machine_text(results.runs[began]), flush=True)
    for case in cases:
        done = [name for name, saved in results.of(case).items() if saved["status"] == "ok" or "at_least" in saved]
        libraries = [name for name in options.libraries if not (options.resume and name in done)]
        for library, measurement in measure_case(case, libraries, options.device, options.data, deadline):
            print(report.progress_line(case, library, measurement), flush=True)
            results.add(case, library, measurement | {"run": began})
            results.save()


def write_reports(suites: dict[str, list[Case]], results: Results, judge: Judge) -> None:
    """The table and plots of all that is saved, whichever run measured it."""
    path = results.path
    sections = [f"# {path.stem}", report.machine_text(results.runs[max(results.runs)])]
    for suite, cases in suites.items():
        if measured := [case for case in cases if results.of(case)]:
            verdicts = [verdict for case in measured for verdict in judge.verdicts(case)]
            sections += [f"## {suite}", report.verdict_table(verdicts), report.measurement_table(results, measured)]
            report.plot(results, measured, f"{suite} ({path.stem})", path.with_name(f"{path.stem}-{suite}.png"))
    path.with_suffix(".md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def main(arguments: list[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(sorted(unknown))}; choose from {', '.join(SUITES)}")

    def adapted(case: Case) -> Case:
        case = replace(case, timeout=options.patience * case.timeout, peer_timeout=options.patience * case.peer_timeout)
        case = case if options.data else case.generated()
        return case.small() if options.small else case

    def matches(case: Case, globs: list[str]) -> bool:
        return any(fnmatchcase(case.name, glob) for glob in globs)

    suites = {suite: [adapted(case) for case in cases] for suite, cases in SUITES.items()}
    candidates = [case for suite in options.suites or CPU_TARGETS for case in suites[suite]]
    chosen = [case for case in candidates if matches(case, options.cases) and not matches(case, options.exclude)]
    if not chosen:
        parser.error(f"no case in {', '.join(options.suites or CPU_TARGETS)} matches; --list shows their names")
    if absent := {case.data for case in chosen if case.data and not (options.data / f"{case.data}.npz").exists()}:
        parser.error(f"{options.data} lacks {', '.join(f'{name}.npz' for name in sorted(absent))}")
    if options.list:
        for case in chosen:
            print(f"{case.name:<52} n={case.n:<10} d={case.d:<4} {' '.join(case.peers)}")
        return 0

    stem = options.device + "-small" * options.small + "-generated" * (not options.data)
    results = Results(options.output / f"{stem}.json")
    if not options.report:
        run(chosen, results, options)
    if not results.cases:
        parser.error(f"nothing has been measured into {results.path}")
    judge = Judge(results, {case.name: case for cases in suites.values() for case in cases})
    write_reports(suites, results, judge)
    verdicts = [verdict for case in chosen for verdict in judge.verdicts(case)]
    print("", report.measurement_table(results, chosen), "", report.verdict_table(verdicts), sep="\n")
    print(f"\n{'A rehearsal: the times mean nothing. ' * options.small}Saved in {options.output / stem}*")
    return int(any(verdict.outcome in ("WRONG", "FAILED") for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
