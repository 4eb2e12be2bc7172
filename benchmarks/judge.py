"""Compare a case's answers, and only then its times with its targets."""

from typing import NamedTuple

import numpy as np

from benchmarks.case import Case, Target
from benchmarks.results import Results
from benchmarks.runner import Measurement

NOTICEABLE = 0.1  # seconds: below this the width sweep asks only that no peer is faster


class Verdict(NamedTuple):
    case: str
    target: str
    measured: str
    outcome: str  # met, MISSED, WRONG (the answers differ), FAILED (kernax gave none), or open
    margin: float | None = None  # 1 where the target is just met


def difference(key: str, ours: list[float], theirs: list[float]) -> float:
    """The largest difference: absolute for predictions, whose targets have unit scale, and otherwise relative."""
    if len(ours) != len(theirs):
        return np.inf
    scale = 1.0 if key == "predictions" else np.max(np.abs(theirs))
    return np.max(np.abs(np.subtract(ours, theirs))) / scale


def disagreement(case: Case, ours: dict[str, list[float]], theirs: dict[str, list[float]]) -> str | None:
    """Why our answer does not stand beside theirs, or None if it does. Each test is written so that NaN fails it."""
    if case.compare != "answers":
        (mine,), (other,) = ours[case.compare], theirs[case.compare]
        limit = other + case.tolerance * (other if case.compare == "error" else 1)
        return None if mine <= limit else f"{case.compare} {mine:.6g} against {other:.6g}"
    if ours.keys() != theirs.keys():
        return f"gives {sorted(ours)} against {sorted(theirs)}"
    for key in ours:
        if not (gap := difference(key, ours[key], theirs[key])) <= case.tolerance:
            return f"{key} off by {gap:.1e}"
    return None


class Judge:
    def __init__(self, results: Results, cases: dict[str, Case]):
        self.results, self.cases = results, cases

    def verdicts(self, case: Case) -> list[Verdict]:
        measurements = self.results.of(case)
        ours = measurements.get("kernax")
        if ours is None:
            return []
        if ours["status"] != "ok":
            outcome = "open" if ours["status"] == "skipped" else "FAILED"
            return [Verdict(case.name, "an answer", f"{ours['status']}: {ours.get('detail', '')}", outcome)]
        peers = {name: measurements[name] for name in case.peers if name in measurements}
        verdicts = self._check(case, ours["answer"], peers)
        if any(verdict.outcome == "WRONG" for verdict in verdicts):
            return verdicts
        return verdicts + [self._against(case, target, ours, peers) for target in case.targets]

    def _finished(self, name: str) -> Measurement | None:
        measurement = self.results.of(self.cases[name]).get("kernax")
        return measurement if measurement and measurement["status"] == "ok" else None

    def _check(self, case: Case, answer: dict[str, list[float]], peers: dict[str, Measurement]) -> list[Verdict]:
        if not all(np.isfinite(values).all() for values in answer.values()):
            return [Verdict(case.name, "a finite answer", "NaN or infinity", "WRONG")]
        verdicts = [
            Verdict(case.name, f"agrees with {name}", reason, "WRONG")
            for name, peer in peers.items()
            if peer["status"] == "ok" and (reason := disagreement(case, answer, peer["answer"]))
        ]
        if case.at_most is not None:
            (value,) = answer[case.compare]
            outcome = "met" if value <= case.at_most else "WRONG"
            verdicts.append(Verdict(case.name, f"{case.compare} ≤ {case.at_most:g}", f"{value:.6g}", outcome))
        if case.reference:
            name, tolerance = case.reference
            target = f"within {tolerance:g} of {name}"
            if reference := self._finished(name):
                gap = difference("predictions", answer["predictions"], reference["answer"]["predictions"])
                verdicts.append(Verdict(case.name, target, f"{gap:.1e}", "met" if gap <= tolerance else "WRONG"))
            else:
                verdicts.append(Verdict(case.name, target, f"needs {name}", "open"))
        return verdicts

    def _against(self, case: Case, target: Target, ours: Measurement, peers: dict[str, Measurement]) -> Verdict:
        def verdict(wanted: str, measured: str, margin: float | None, lower_bound: bool = False) -> Verdict:
            wanted += "" if target.clock == "warm" else f", {target.clock}"
            if margin is None or (lower_bound and margin < 1):
                return Verdict(case.name, wanted, measured, "open")
            return Verdict(case.name, wanted, measured, "met" if margin >= 1 else "MISSED", margin)

        seconds, floor = ours[target.clock], self.results.floor(case, ours)
        if target.kind == "floor":
            return verdict(f"≤ {target.value:g}× floor", f"{seconds / floor:.2f}×", target.value * floor / seconds)
        if target.pool:
            pooled = [self.results.of(other) for name, other in self.cases.items() if name.startswith(target.pool)]
            times = [[each.get(name, {}).get(target.clock) for each in pooled] for name in ("kernax", case.peers[0])]
            ratio = None if None in times[0] + times[1] else sum(times[1]) / sum(times[0])
            text = f"{ratio:.2f}× {case.peers[0]}" if ratio else f"needs all of {target.pool}*"
            return verdict(f"≥ {target.value:g}× over {target.pool}*", text, ratio and ratio / target.value)
        if target.kind == "speedup":
            ratio, text, lower_bound = _speedup(target, ours, peers)
            return verdict(
                f"≥ {target.value:g}× {target.of or 'peers'}", text, ratio and ratio / target.value, lower_bound
            )
        if target.kind == "width":
            ratio, text, lower_bound = _speedup(target, ours, peers)
            margin = max(NOTICEABLE / seconds, 1.3 * floor / seconds)
            if case.peers:
                margin = ratio and min(ratio, max(margin, ratio / 2))  # type: ignore[assignment]
            parts = [f"{seconds:.3g} s", text if case.peers else "", f"{seconds / floor:.1f}× floor" if floor else ""]
            return verdict("width", ", ".join(filter(None, parts)), margin, lower_bound)

        key, unit, per_unit = ("memory", " GB", 1e9) if target.kind == "bytes" else (target.clock, " s", 1)
        value, limit = ours[key] / per_unit, target.value / per_unit
        if target.of:
            unit, limit = f"× the {'memory' if key == 'memory' else 'time'} of {target.of}", target.value
            if not (other := self._finished(target.of)) or not other[key]:
                return verdict(f"≤ {limit:g}{unit}", f"needs {target.of}", None)
            value = ours[key] / other[key]
        measured = f"{value:.3g}{'×' if target.of else unit}"
        return verdict(f"≤ {limit:.3g}{unit}", measured, limit / value if value else np.inf)


def _speedup(target: Target, ours: Measurement, peers: dict[str, Measurement]) -> tuple[float | None, str, bool]:
    """The fastest peer's time over ours, the same in words, and whether it is only a lower bound."""
    times = {
        name: peer[target.clock] if peer["status"] == "ok" else peer["at_least"]
        for name, peer in peers.items()
        if target.of in (None, name) and (peer["status"] == "ok" or "at_least" in peer)
    }
    if not times:
        return None, "no peer's time", False
    name = min(times, key=times.__getitem__)
    ratio, lower_bound = times[name] / ours[target.clock], peers[name]["status"] != "ok"
    earlier = "" if peers[name]["run"] == ours["run"] else " (another run)"
    return ratio, f"{'>' * lower_bound}{ratio:.2f}× {name}{earlier}", lower_bound
