"""The JSON file of measurements, which each run adds to."""

import json
from pathlib import Path
from typing import Any

from benchmarks.case import Case
from benchmarks.runner import Measurement


class Results:
    def __init__(self, path: Path):
        self.path = path
        saved = json.loads(path.read_text()) if path.exists() else {}
        self.runs: dict[str, dict[str, Any]] = saved.get("runs", {})  # the machine, by the time that the run began
        self.cases: dict[str, dict[str, Any]] = saved.get("cases", {})

    def of(self, case: Case) -> dict[str, Measurement]:
        """Each library's measurement of this very problem."""
        saved = self.cases.get(case.name, {})
        return saved["libraries"] if saved.get("problem") == case.problem() else {}

    def add(self, case: Case, library: str, measurement: Measurement) -> None:
        libraries = self.of(case)
        if measurement["status"] != "skipped" or library not in libraries:
            self.cases[case.name] = {"problem": case.problem(), "libraries": libraries | {library: measurement}}

    def floor(self, case: Case, measurement: Measurement) -> float:
        return case.flops() / self.runs[measurement["run"]]["flops"][case.dtype]

    def save(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = self.path.with_suffix(".part")
        unfinished.write_text(json.dumps({"runs": self.runs, "cases": self.cases}))
        unfinished.replace(self.path)
