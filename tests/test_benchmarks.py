"""The benchmark harness: what it reports of each process, and that no wrong answer earns a ratio."""

import itertools
import json
import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks import datasets, known_optima, runner, tuning_trial
from benchmarks.__main__ import main
from benchmarks.case import Case, Target
from benchmarks.jobs import Jobs, Task
from benchmarks.judge import Judge
from benchmarks.libraries import LIBRARIES
from benchmarks.report import worst_first
from benchmarks.results import Results
from benchmarks.suites import SUITES

CASE = Case("toy", "fit", 30, 2, ("sklearn", "gpytorch"), (Target("speedup", 3),))
ANSWER = {"predictions": [0.5, -1.0], "error": [0.2]}


class Misbehaving(Jobs):
    """Jobs for the worker process, which imports them from this file."""

    def crash(self):
        return Task(lambda: os.kill(os.getpid(), signal.SIGKILL), dict)

    def fail(self):
        return Task(lambda: 1 / 0, dict)

    def hang(self):
        return Task(lambda: time.sleep(60), dict)

    def allocate(self):
        def run():
            held = np.ones(25_000_000)
            time.sleep(0.4)
            return held.sum()

        return Task(run, lambda total: {"loss": total})


@pytest.fixture
def measure(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    return lambda job, timeout=60: runner.measure(
        replace(CASE, job=job), "test_benchmarks:Misbehaving", "cpu", None, timeout
    )


def finished(seconds, answer=ANSWER, memory=0):
    times = dict.fromkeys(("cold", "first", "warm"), seconds)
    return {"status": "ok", "run": "now", "answer": answer, "memory": memory, "calls": 2} | times


def stopped(seconds):
    return {"status": "timeout", "run": "now", "at_least": seconds}


def judged(folder, case, other=None, **measurements):
    results, plain = Results(folder / "results.json"), replace(CASE, name="other")
    results.runs["now"] = {"flops": {"float64": case.flops()}}  # so the floor is one second
    for library, measurement in measurements.items():
        results.add(case, library, measurement)
    if other:
        results.add(plain, "kernax", other)
    return Judge(results, {"other": plain}).verdicts(case)


def test_a_crash_an_error_and_a_timeout_are_told_apart(measure):
    assert measure("crash") == {"status": "crashed", "detail": "SIGKILL in first call"}
    assert measure("fail")["detail"] == "ZeroDivisionError: division by zero"
    hung = measure("hang", timeout=0.1)
    assert hung["status"] == "timeout"
    assert hung["at_least"] >= 0.1


def test_memory_is_the_peak_above_the_idle_process(measure):
    measurement = measure("allocate")
    assert measurement["answer"] == {"loss": [25_000_000]}
    assert measurement["memory"] == pytest.approx(200e6, rel=0.05)


def test_a_missing_peer_is_listed_and_a_late_case_is_skipped(monkeypatch):
    monkeypatch.setitem(LIBRARIES, "gpytorch", ("unused", "a_package_that_is_not_installed"))
    found = dict(runner.measure_case(CASE, ["sklearn", "gpytorch"], "cpu", None, deadline=-np.inf))
    assert {name: one["status"] for name, one in found.items()} == {"sklearn": "skipped", "gpytorch": "missing"}


def test_the_fastest_peer_sets_the_ratio(tmp_path):
    (verdict,) = judged(tmp_path, CASE, kernax=finished(1), sklearn=finished(9), gpytorch=finished(2))
    assert (verdict.measured, verdict.outcome, verdict.margin) == ("2.00× gpytorch", "MISSED", 2 / 3)


@pytest.mark.parametrize(("bound", "outcome"), [(6, "met"), (2, "open")])
def test_a_lower_bound_can_meet_a_target_but_not_miss_it(tmp_path, bound, outcome):
    (verdict,) = judged(tmp_path, CASE, kernax=finished(1), sklearn=stopped(bound), gpytorch=finished(9))
    assert (verdict.measured, verdict.outcome) == (f">{bound}.00× sklearn", outcome)


@pytest.mark.parametrize("predictions", [[0.5, -1.001], [0.5, np.nan], [0.5]])
@pytest.mark.parametrize("wrong", ["kernax", "sklearn"])
def test_different_answers_get_no_ratio(tmp_path, predictions, wrong):
    measurements = {"kernax": finished(1), "sklearn": finished(9)}
    measurements[wrong]["answer"] = ANSWER | {"predictions": predictions}
    assert [(verdict.outcome, verdict.margin) for verdict in judged(tmp_path, CASE, **measurements)] == [
        ("WRONG", None)
    ]


@pytest.mark.parametrize(
    ("key", "ours", "theirs", "outcome"),
    [("loss", -101, -100, "met"), ("loss", -99, -100, "WRONG"), ("error", 21, 20, "met"), ("error", 23, 20, "WRONG")],
)
def test_tuning_must_do_as_well_as_the_peer(tmp_path, key, ours, theirs, outcome):
    case = replace(CASE, compare=key, tolerance=0.1)
    (verdict,) = judged(tmp_path, case, kernax=finished(1, {key: [ours]}), sklearn=finished(9, {key: [theirs]}))
    assert verdict.outcome == outcome


def test_limits_on_the_floor_memory_and_another_case(tmp_path):
    targets = Target("floor", 1.5), Target("bytes", 1e9), Target("seconds", 2, of="other")
    verdicts = judged(tmp_path, replace(CASE, targets=targets), finished(8), kernax=finished(2, memory=5e8))
    assert [verdict.margin for verdict in verdicts] == pytest.approx([0.75, 2, 8])
    assert worst_first(verdicts[::-1]) == verdicts


@pytest.mark.parametrize(
    ("ours", "peer", "outcome"),
    [(0.05, 0.06, "met"), (1.2, 1.1, "MISSED"), (1.2, 1.5, "met"), (2, 3, "MISSED"), (2, 5, "met")],
)
def test_the_width_rule(tmp_path, ours, peer, outcome):
    case = replace(CASE, targets=(Target("width"),))
    assert judged(tmp_path, case, kernax=finished(ours), sklearn=finished(peer))[0].outcome == outcome


def test_results_merge_until_the_problem_changes(tmp_path):
    for library in ("sklearn", "kernax"):
        results = Results(tmp_path / "results.json")
        results.add(CASE, library, finished(1))
        results.save()
    results = Results(tmp_path / "results.json")
    assert set(results.of(replace(CASE, targets=()))) == {"sklearn", "kernax"}
    assert results.of(replace(CASE, n=31)) == {}


def test_cases_are_distinct_and_name_only_what_exists():
    cases = [case for suite in SUITES.values() for case in suite]
    names = {case.name for case in cases}
    assert len(names) == len(cases)
    for case in cases:
        assert case.flops() >= 0
        assert set(case.peers) <= set(LIBRARIES)
        assert case.reference is None or case.reference[0] in names
        assert {target.of for target in case.targets} <= {None, *names, *case.peers}


def test_splits_are_scaled_by_their_training_rows(tmp_path):
    test = np.array([[False, True], [False, False], [True, False]])
    np.savez(tmp_path / "toy.npz", X=[[1.0, 7.0], [3.0, 7.0], [6.0, 7.0]], y=[0.0, 4.0, 8.0], test=test)
    first, second = datasets.load(tmp_path, "toy")
    assert second.y_test.tolist() == [0]
    assert [part.tolist() for part in first.z_scored()] == [[[-1, 0], [1, 0]], [-1, 1], [[4, 0]], [3]]


def test_a_memmap_holds_the_same_generated_rows(tmp_path):
    mapped = datasets.generate(20, 3, memmap_folder=tmp_path)
    assert isinstance(mapped.X, np.memmap)
    np.testing.assert_equal(tuple(mapped), tuple(datasets.generate(20, 3)))


def test_the_command_checks_kernax_against_a_peer_and_saves_its_reports(tmp_path, capsys):
    assert main(["core", "-k", "fit-rbf-d8-n2000", "--small", "--output", str(tmp_path)]) == 0
    assert "× sklearn" in capsys.readouterr().out
    saved = json.loads((tmp_path / "cpu-small-generated.json").read_text())
    assert [one["status"] for one in saved["cases"]["fit-rbf-d8-n2000"]["libraries"].values()] == ["ok", "ok"]
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".md", ".png"}


def test_the_tuning_trial_compares_losses_in_the_same_units():
    problems = (known_optima.draw(seed, 60) for seed in itertools.count())
    problem = next(p for p in problems if p.description.startswith("rbf,") and p.peer and p.true.mean == "zero")
    outcomes = tuning_trial.run(problem)
    assert [outcome.gap for outcome in outcomes.values()] == pytest.approx([0, 0], abs=0.1)
    assert "98%: met" in tuning_trial.table([outcomes])
