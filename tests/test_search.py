"""`search` on series whose structure is known."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import kernax as kx
from kernax.engine import engine
from kernax.solvers.rows import Data
from kernax.structure.bases import Axis
from kernax.structure.scans import Scan
from kernax.structure.trial import Setting
from tests import oracles, problems

T, LATER = np.arange(120.0), np.arange(120.0, 150.0)


def noise(size=120, seed=0):
    return np.random.default_rng(seed).normal(size=size)


def wave(t, period):
    return np.sin(2 * np.pi * t / period)


def forecast_error(found, t, y, later, truth):
    return np.sqrt(np.mean((found.model.fit(t, y).predict(later) - truth(later)) ** 2))


def periods(found):
    return sorted(float(part.period) for part in found.model.kernel.nested_kernels() if isinstance(part, kx.Periodic))


def test_a_growing_season_on_a_trend_is_described_and_carried_on(compilations, tmp_path):
    def truth(year):
        return 30 * (year - 1949) + (year - 1945) * (4 * wave(year, 1) + 2 * wave(year, 0.5))

    years = pd.DataFrame({"year": 1949 + T / 12})
    found = kx.search(years, y := truth(years.year) + 2 * noise())
    assert found.candidates[0].terms() == ["a linear trend", "a cycle of 1.0 years that grows with time"]
    assert "- a cycle of 1.0 years that grows with time (±" in found.describe() == str(found)
    assert forecast_error(found, years.year, y, 1949 + LATER / 12, truth) < 2 and not compilations
    losses = [candidate.loss for candidate in found.candidates]
    assert len(losses) > 1 and losses == sorted(losses)
    kx.save(found.model, tmp_path / "model")
    assert str(kx.load(tmp_path / "model")) == str(found.model)


@given(st.integers(0, 1000), st.floats(-6, 6), st.booleans())
@settings(max_examples=6, phases=[Phase.generate])
def test_several_periods_are_found_in_any_units_and_spacing(seed, exponent, even):
    rng, unit = np.random.default_rng(seed), 10.0**exponent
    t, own = T if even else np.sort(rng.uniform(0, 120, 120)), np.array([4.3, 7.1, 19.0]) * rng.uniform(0.9, 1.1, 3)
    y = wave(t[:, None], own).sum(axis=1) + 0.2 * rng.normal(size=120)
    assert_allclose(periods(kx.search(unit * (t + 1e5), (y + 1e3) / unit)), own * unit, rtol=0.02)


def test_noise_has_no_cycle_and_seldom_any_term():
    found = [kx.search(T[:80], noise(80, seed)) for seed in range(10)]
    assert not any(map(periods, found))
    assert sum(each.describe().startswith("No structure") for each in found) >= 8


def test_a_step_is_placed_between_its_rows():
    found = kx.search(T, 3.0 * (T > 70) + wave(T, 10) + 0.3 * noise())
    assert found.candidates[0].terms("s") == ["a step at 70.5", "a cycle of 10.0 s"]


def test_a_cycle_that_has_stopped_is_not_carried_on():
    found = kx.search(T, y := 2 * wave(T, 6.3) * (T < 60) + 0.2 * noise())
    assert "ends at" in found.describe() and forecast_error(found, T, y, LATER, np.zeros_like) < 0.1


def test_a_change_of_slope_is_carried_on():
    def truth(t):
        return 0.1 * t - 0.3 * np.maximum(t - 70, 0)

    assert forecast_error(kx.search(T, y := truth(T) + 0.3 * noise()), T, y, LATER, truth) < 0.5


def test_each_column_gets_its_own_term():
    X = pd.DataFrame(np.random.default_rng(0).uniform(0, 10, (120, 3)), columns=["angle", "load", "idle"])
    terms = kx.search(X, wave(X.angle, 2.5) + 0.1 * X.load + 0.1 * noise()).candidates[0].terms()
    assert terms == ["a cycle of 2.5 along angle", "a linear trend along load"]


def test_outputs_share_the_kernel_at_their_own_scales():
    y = (wave(T, 8)[:, None] + 0.2 * noise((120, 2))) * [1, 1e5]
    fit = (found := kx.search(T, y)).model.fit(T, y)
    assert periods(found) == [8.0]
    assert_allclose(fit.variance([121.0], noise=True)[0] ** 0.5, [0.2, 2e4], rtol=0.2)


def test_zero_weights_and_copies_change_nothing():
    y = wave(T, 8) + 0.3 * noise()
    plain = kx.search(T, y)
    assert kx.search(np.append(T, 7.5), np.append(y, 1e3), np.append(np.ones(120), 0)).describe() == plain.describe()
    assert kx.search(np.tile(T, 2), np.tile(y, 2)).candidates[0].terms() == plain.candidates[0].terms()


@pytest.mark.parametrize("truth", [np.zeros_like, lambda t: 5 + 2 * t, lambda t: wave(t, 9.7)])
def test_a_series_without_noise_is_followed(truth):
    assert forecast_error(kx.search(T[:60], y := truth(T[:60])), T[:60], y, T[60:70], truth) < 1e-2


def test_a_long_series_is_searched_on_some_rows_and_tuned_on_all(monkeypatch):
    monkeypatch.setattr("kernax.structure.finder.SEARCH_ROWS", 100)
    t = np.arange(700.0)
    found = kx.search(t, wave(t, 5.3) + wave(t, 150) + 0.3 * noise(700))
    assert_allclose(periods(found), [5.3, 150], rtol=0.01)


def test_only_the_given_kernels_are_used():
    found = kx.search(
        T[:80], T[:80] * wave(T[:80], 13) / 20 + 0.1 * noise(80), base_kernels=[kx.Linear(), kx.Periodic()]
    )
    assert {type(part).__name__ for part in found.model.kernel.factors} == {"Constant", "Linear", "Periodic"}
    assert_allclose(periods(found), [13], rtol=0.01)


def test_a_kernel_of_the_users_own_can_be_a_base():
    found = kx.search(T[:40], np.sin(T[:40] / 4) + 0.1 * noise(40), base_kernels=[problems.Cauchy()])
    assert "Cauchy" in found.describe() and 0.05 < found.model.lam**0.5 < 0.15


def test_an_objective_tunes_and_ranks_the_finalists():
    t, objective = T[:60], kx.LeaveOneOut()
    found = kx.search(t, y := 0.05 * t + wave(t, 7) + 0.3 * noise(60), objective=objective)
    losses = [float(objective(candidate.model, t, y)) for candidate in found.candidates]
    assert_allclose([candidate.loss for candidate in found.candidates], losses, rtol=1e-2)
    assert np.argmin(losses) == 0 and losses[0] <= objective(kx.search(t, y).model, t, y)


@pytest.mark.parametrize("evaluations", [1, 4, 40])
def test_ctrl_c_leaves_the_best_so_far(monkeypatch, evaluations):
    def tick(setting):
        setting.evaluations += 1
        if setting.evaluations == evaluations:
            raise KeyboardInterrupt

    monkeypatch.setattr(Setting, "tick", tick)
    with pytest.raises(kx.TuningInterrupted) as caught:
        kx.search(T, y := wave(T, 8) + 0.3 * noise())
    found = caught.value.result
    assert found.evaluations == evaluations and np.isfinite(found.model.fit(T, y).predict(LATER)).all()
    assert periods(found) == [8.0] or evaluations < 40


def test_a_scans_gain_is_the_likelihoods(x64, broadcasting):
    data = Data(T[:, None], (y := 1.0 * (T > 40) + 0.5 * noise())[:, None] - y.mean(), np.ones(120))
    model = kx.Ridge(0.2 * kx.Matern(30.0) + 4.0, 0.25)
    with engine(host=True):
        peak = Scan(model, data).step(Axis.of(data.X, 0))
    covariance = oracles.gram(model.kernel, data.X) + 0.25 * np.eye(120)
    stepped = covariance + peak.variance * np.outer(peak.place < T, peak.place < T)
    before, after = (
        (data.y.T @ np.linalg.solve(C, data.y) + np.linalg.slogdet(C)[1]) / 2 for C in (covariance, stepped)
    )
    assert_allclose(peak.gain, (before - after).item())


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((T[:3], T[:3]), {}, "at least 4 rows"),
        ((0 * T, T), {}, "an X that varies"),
        ((noise((120, 9)), T), {}, "columns that search takes"),
        ((T, np.where(T == 5, np.nan, T)), {}, "y contains NaN at row 5"),
        ((T, T), {"base_kernels": [kx.RBF]}, "with their brackets"),
        ((T, T), {"base_kernels": [kx.RBF([1.0, 2.0])]}, "lengthscale has shape"),
        ((T, T), {"objective": kx.LeaveOneOut}, "with its brackets"),
    ],
)
def test_bad_input_is_named_before_any_search(arguments, options, message, monkeypatch):
    monkeypatch.delattr(Setting, "tick")
    with pytest.raises(ValueError, match=message):
        kx.search(*arguments, **options)


def test_a_given_sum_is_named_whole_and_the_noise_is_a_typical_rows():
    found = kx.search(
        T[:60], 0.5 * T[:60] + wave(T[:60], 12) + 0.1 * noise(60), 100.0, base_kernels=[kx.Periodic() + kx.Linear()]
    )
    assert "a function from (Periodic" in found.describe() and "noise (±0.0" in found.describe()


def test_the_product_behind_a_trend_with_an_oscillation_is_found():
    x, y = problems.trend_with_oscillation()[:2]
    found = kx.search(
        x, y, base_kernels=[kx.Linear(1.0), kx.Periodic()], objective=kx.MarginalLikelihood(), mean="zero"
    )
    assert {type(part).__name__ for part in found.model.kernel.factors} == {"Constant", "Linear", "Periodic"}
    assert -found.candidates[0].loss > 0.7
