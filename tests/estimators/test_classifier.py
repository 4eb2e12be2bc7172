"""KernelClassifier's labels and probabilities."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

import kernax as kx
from kernax.estimators import KernelClassifier
from kernax.estimators.softmax import fit_softmax


def draw(rows, seed, chance):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (rows, 2))
    return X, rng.random(rows) < chance(X)


@pytest.mark.parametrize(
    "chance",
    [lambda X: expit(3 * X[:, 0] * X[:, 1]), lambda X: expit(2 * X[:, 0] - 3), lambda X: np.full(len(X), 0.3)],
    ids=["interaction", "rare", "noise"],
)
def test_probabilities_are_close_to_the_true_ones(chance):
    X, y = draw(250, 0, chance)
    Z = draw(500, 1, chance)[0]
    model = KernelClassifier().fit(X * [1e-4, 1e6] + 300, y)
    assert np.mean(np.abs(model.predict_proba(Z * [1e-4, 1e6] + 300)[:, 1] - chance(Z))) < 0.07
    assert bool(model.summary().trouble) == (np.ptp(chance(Z)) == 0)


def test_few_distinct_inputs_give_their_frequencies():
    def chance(X):
        return np.where((X[:, 0] > 0) ^ (X[:, 1] > 0), 0.9, 0.2)

    X, y = draw(2000, 0, chance)
    model = KernelClassifier().fit(X > 0, y)
    assert_allclose(model.predict_proba(X[:16] > 0)[:, 1], chance(X[:16]), atol=0.04)
    assert model.summary().error == pytest.approx(0.15, abs=0.02)


def test_copied_rows_do_not_make_noise_look_predictable():
    X, y = draw(60, 0, lambda X: 0.5)
    model = KernelClassifier().fit(np.tile(X, (3, 1)), np.tile(y, 3))
    assert model.summary().error > 0.3 and np.abs(model.predict_proba(X + 0.3) - 0.5).mean() < 0.15


def test_leave_one_out_scores_match_refits():
    X, y = draw(40, 0, lambda X: expit(3 * X[:, 0]))
    # The first input also has two observations of the other class.
    X, y = np.vstack([X, X[0], X[0]]), np.append(y, [~y[0]] * 2)
    model = KernelClassifier(solver=kx.Auto(), frozen=["kernel", "lam"]).fit(X, y)
    scores, counts = model._held_out_scores(model.sample_, model.fit_.model, model.members_[0].left_out)
    inputs, expected = model.inputs_.encode(X), []
    for row in range(41):
        weight = (np.arange(42) != row) / model.mean_weight_
        expected.append(model.fit_.model.fit(inputs, 1.0 * y[:, None], weight).predict(inputs[[row]]).item())
    assert_allclose(np.sort(scores[:, 1]), np.sort(expected), atol=1e-8)
    assert_allclose(counts.sum(axis=0) * model.mean_weight_, np.bincount(y))


def test_the_softmax_recovers_its_parameters():
    scores = np.random.default_rng(0).random((3000, 3))
    sharpness, offsets = fit_softmax(scores, softmax(7 * scores + [1, 0, -1], axis=1), 4.0)
    assert_allclose([sharpness, *offsets], [7, 1, 0, -1], atol=0.02)


def test_one_row_per_class_is_learned():
    assert KernelClassifier().fit([[0.0], [1.0]], ["a", "b"]).predict([[0.1], [0.9]]).tolist() == ["a", "b"]


@pytest.mark.parametrize("missing", [None, np.nan])
def test_a_missing_label_is_named(missing):
    with pytest.raises(ValueError, match="missing label at row 1"):
        KernelClassifier().fit([[0.0], [1.0], [2.0]], ["a", missing, "b"])


def test_rules_on_a_few_booleans_are_learnt_exactly():
    X = np.random.default_rng(0).random((170, 4)) < 0.5
    y = np.where(X[:, :3].all(axis=1), 2, X[:, 3])
    assert KernelClassifier().fit(X, y).score(X, y) == 1
    assert KernelClassifier().fit([[0], [1]] * 500, [0, 1] * 500).predict_proba([[1]])[0, 1] > 0.98


def test_a_rare_class_has_no_floor_and_keeps_rising():
    X, y = draw(600, 0, lambda X: expit(4 * X[:, 0] - 7))
    chances = KernelClassifier().fit(X, y).predict_proba(np.c_[np.linspace(-2, 2.5, 10), np.zeros(10)])[:, 1]
    assert chances[:4].max() < 0.01 and np.all(np.diff(chances[4:]) > 0) and chances[-1] > 0.6


def test_the_summary_does_not_flatter_a_wide_noisy_table():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2300, 25))
    y = rng.random(2300) < expit(X[:, 0] - X[:, 1])
    model = KernelClassifier().fit(X[:300], y[:300])
    assert model.summary().error == pytest.approx(1 - model.score(X[300:], y[300:]), abs=0.04)


def test_class_weights_are_sample_weights():
    X, y = draw(80, 0, lambda X: expit(2 * X[:, 0] - 2))
    expected = KernelClassifier().fit(X, y, np.where(y, 0.5 / y.mean(), 0.5 / (1 - y.mean()))).predict_proba(X)
    assert_allclose(KernelClassifier(class_weight="balanced").fit(X, y).predict_proba(X), expected, atol=1e-6)
    with pytest.raises(ValueError, match=r"class_weight names \['yes'\]"):
        KernelClassifier(class_weight={"yes": 2}).fit(X, y)


# scikit-learn's check of the labels, which is the slow one, would warn that they are all different.
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [int, float, str, object])
def test_too_many_classes_are_refused_before_the_labels_are_checked(kind):
    numbers = np.arange(10_001)
    with pytest.raises(ValueError, match="classes is limited to 10,000, got 10,001"):
        KernelClassifier().fit(numbers[:, None], numbers.astype(kind))
