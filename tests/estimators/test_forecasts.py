"""With no options, the estimators carry trends and cycles on past their data."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import kernax as kx
from kernax.estimators import KernelClassifier, KernelRegressor
from kernax.structure.trial import Setting

MONTHS = pd.DataFrame({"month": pd.date_range("1990-01-01", periods=144, freq="MS")})
DAYS = pd.DataFrame({"day": pd.date_range("2021-03-01", periods=240)})
WEEKEND = (DAYS.day.dt.day_of_week >= 5).to_numpy()
STEP = np.arange(240)
LEVEL = 100 * np.exp(STEP[:144] / 80 + 0.2 * np.sin(STEP[:144] * np.pi / 6) + 0.2 * (STEP[:144] % 12 == 11))


def noise(size, seed=0):
    return np.random.default_rng(seed).normal(size=size)


def rmse(found, truth):
    return np.sqrt(np.mean((found - truth) ** 2))


@pytest.fixture(scope="module")
def growing():
    return KernelRegressor().fit(MONTHS[:120], (LEVEL * np.exp(0.02 * noise(144)))[:120])


def test_a_season_grows_with_the_level(growing):
    assert_allclose(growing.predict(MONTHS[120:]), LEVEL[120:], rtol=0.04)
    assert all(words in str(growing.summary()) for words in ("a cycle of 1.0 years", "logarithmic", "No trouble"))


def test_the_backtest_is_a_new_fit_on_the_earlier_rows(growing, tmp_path):
    y, tested = (LEVEL * np.exp(0.02 * noise(144)))[:120], growing.summary().backtest
    earlier = KernelRegressor().fit(MONTHS[:102], y[:102])
    low, high = earlier.predict_interval(MONTHS[102:120])
    assert (tested.start, tested.rows) == ("1998-07-01", 18) and "backtest" in str(growing.summary())
    assert_allclose(tested.error, rmse(earlier.predict(MONTHS[102:120]), y[102:]), rtol=1e-2)
    assert_allclose(tested.baseline_error, rmse(y[101], y[102:]))
    assert tested.coverage == np.mean((low <= y[102:]) & (y[102:] <= high))
    kx.save(growing, tmp_path / "model")
    assert kx.load(tmp_path / "model").summary().backtest == tested


def test_a_backtest_that_fails_is_trouble():
    y = np.where(STEP < 175, 0, 20) + noise(240)
    assert "fell outside their intervals" in KernelRegressor().fit(DAYS[:200], y[:200]).summary().trouble[0]


def test_gaps_uneven_times_and_the_order_of_rows_do_not_matter():
    rng = np.random.default_rng(0)
    hours = rng.permutation(np.concatenate([rng.uniform(0, 200, 150), rng.uniform(330, 500, 120)]))
    new = np.append(np.linspace(220, 300, 20), np.linspace(510, 600, 20))

    def table(hours):
        return pd.DataFrame({"when": pd.Timestamp("2024-01-01", tz="UTC") + pd.to_timedelta(hours, "h")})

    def truth(hours):
        return 3 * np.cos(2 * np.pi * hours / 24) - 0.01 * hours

    model = KernelRegressor().fit(table(hours), truth(hours) + 0.3 * noise(270))
    assert rmse(model.predict(table(new)), truth(new)) < 0.2


def test_a_cycle_goes_on_however_far_ahead():
    model = KernelRegressor().fit(DAYS[:70], 3.0 * WEEKEND[:70] + 0.01 * noise(70) - 5)
    far = pd.DataFrame({"day": DAYS.day[:7] + pd.Timedelta(weeks=200)})
    assert np.corrcoef(model.predict(far), WEEKEND[:7])[0, 1] > 0.99


@pytest.mark.parametrize("options", [{}, {"solver": kx.Cholesky()}, {"likelihood": kx.Gaussian()}], ids=str)
def test_trend_and_week_are_found_beside_other_columns(options):
    table = DAYS.assign(price=noise(240, 1), shop=np.resize(["a", "b", "c"], 240))
    truth = 0.05 * STEP + 3 * WEEKEND + np.sin(2 * table.price) + (table.shop == "b")
    model = KernelRegressor(**options).fit(table[:180], (truth + 0.2 * noise(240))[:180])
    assert rmse(model.predict(table[180:]), truth[180:]) < 0.25


def test_found_terms_stay_straight_while_other_columns_are_bent():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"day": pd.date_range("2021-01-01", periods=320), "dose": rng.lognormal(0, 1.5, 320)})
    truth = 0.02 * np.arange(320) + (table.day.dt.day_of_week == 2) + np.sin(2 * np.log(table.dose))
    model = KernelRegressor().fit(table[:280], (truth + 0.1 * noise(320))[:280])
    assert np.median(np.abs(model.predict(table[280:]) - truth[280:])) < 0.1


def test_one_column_of_numbers_is_carried_on_through_zero():
    x = np.linspace(0, 10, 80)
    truth = 11 - x + 0.5 * np.sin(4 * x)
    model = KernelRegressor().fit(x[:, None], truth + 0.1 * noise(80))
    assert_allclose(model.predict([[13.0], [15.0]]), [-2 + 0.5 * np.sin(52), -4 + 0.5 * np.sin(60)], atol=0.3)
    assert model.summary().backtest is None


def test_counts_stay_counts():
    rate = np.exp(0.5 + 1.5 * WEEKEND)
    model = KernelRegressor().fit(DAYS[:200], np.random.default_rng(0).poisson(rate)[:200])
    low, high = model.predict_interval(DAYS[200:])
    assert_allclose(model.predict(DAYS[200:]), rate[200:], rtol=0.35)
    assert low.min() == 0 and np.all(high == np.round(high)) and np.all(high[WEEKEND[200:]] > 2 * high.min())


def test_each_output_and_a_class_follow_the_week():
    both = KernelRegressor().fit(DAYS[:100], (WEEKEND[:100, None] + 0.1 * noise((100, 2))) * [1, -1e3])
    assert_allclose(both.predict(DAYS[200:]) / [1, -1e3], np.tile(WEEKEND[200:, None], 2), atol=0.15)
    classifier = KernelClassifier().fit(DAYS[:100], WEEKEND[:100] ^ (noise(100) > 1.6))
    assert np.all(classifier.predict(DAYS[200:]) == WEEKEND[200:]) and classifier.summary().backtest.error < 0.25


def test_intervals_cover_random_walks_with_drift():
    covered = []
    for seed in range(20):
        y = np.cumsum(0.2 + noise(60, seed))
        low, high = KernelRegressor().fit(DAYS[:40], y[:40]).predict_interval(DAYS[40:60])
        covered.append((low <= y[40:]) & (y[40:] <= high))
    assert 0.88 <= np.mean(covered) < 1


def test_doubt_widens_forecasts_and_nothing_else():
    model = KernelRegressor().fit(DAYS[:30], np.cumsum(noise(30)))
    wide = model.predict(DAYS[:60], return_std=True)[1]
    for member in model.members_:
        member.doubt = None
    ratios = wide / model.predict(DAYS[:60], return_std=True)[1]
    assert np.all(ratios[:30] == 1) and np.all(ratios[30:] >= 1) and ratios[-1] > 1.03


def test_ctrl_c_in_the_search_leaves_a_model(monkeypatch):
    def tick(setting):
        setting.evaluations += 1
        if setting.evaluations == 12:
            monkeypatch.undo()
            raise KeyboardInterrupt

    monkeypatch.setattr(Setting, "tick", tick)
    with pytest.raises(KeyboardInterrupt):
        (model := KernelRegressor()).fit(MONTHS[:120], (LEVEL * np.exp(0.02 * noise(144)))[:120])
    assert_allclose(model.predict(MONTHS[120:126]), LEVEL[120:126], rtol=0.1)
    assert "Interrupted" in model.summary().trouble[0]


SEASONAL = 50 + 0.5 * STEP[:72] + 8 * np.sin(STEP[:72] * np.pi / 6)


@pytest.mark.parametrize(("spike", "offset"), [(700, -100), (5000, 0), (-1e6, 0)])
def test_one_spike_hides_no_pattern_and_is_named(spike, offset):
    y = np.where(STEP[:60] == 30, spike, SEASONAL[:60] + noise(60)) + offset
    model = KernelRegressor().fit(MONTHS[:60], y)
    low, high = model.predict_interval(MONTHS[60:72])
    assert rmse(model.predict(MONTHS[60:72]), SEASONAL[60:] + offset) < 1.5 and np.max(high - low) < 12
    assert "row 30" in " ".join(model.summary().trouble)


def test_a_spike_in_every_year_is_a_season():
    truth = 10 + 50.0 * (STEP[:72] % 12 == 11)
    assert_allclose(
        KernelRegressor().fit(MONTHS[:60], truth[:60] + noise(60)).predict(MONTHS[60:72]), truth[60:], atol=3
    )


@pytest.mark.parametrize(
    "y",
    [
        np.append(np.zeros(48), 20 + 3 * noise(24, 2)),
        np.append(np.zeros(55), 3.0 * np.arange(17)),
        np.repeat([9.99, 10.99, 12.49, 12.99, 14.99, 15.99], 12),
    ],
    ids=["launch", "ramp", "staircase"],
)
def test_rows_that_never_changed_do_not_promise_that_none_will(y):
    low, high = KernelRegressor().fit(MONTHS[:60], y[:60]).predict_interval(MONTHS[60:72])
    assert np.mean((low <= y[60:]) & (y[60:] <= high)) >= 0.7


@pytest.mark.parametrize("rows", [15, 72])
def test_a_decay_tends_to_zero_from_above(rows):
    model = KernelRegressor().fit(MONTHS[:rows], 100 * np.exp(-7 * STEP[:rows] / rows + 0.05 * noise(rows)))
    later = pd.DataFrame({"month": pd.to_datetime(["2000", "2010", "2200"])})
    assert (
        np.all((model.predict(later) >= 0) & (model.predict(later) < 0.1))
        and model.predict_interval(later)[0].min() >= 0
    )


def test_a_constant_output_does_not_stop_the_search():
    model = KernelRegressor().fit(MONTHS[:60], np.column_stack([SEASONAL[:60] + noise(60), np.zeros(60)]))
    assert_allclose(model.predict(MONTHS[60:72]), np.column_stack([SEASONAL[60:], np.zeros(12)]), atol=3)
