"""The λ path against the objectives, and against the hat matrix formed in NumPy."""

import jax
import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

import kernax as kx

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 2))
Y = np.column_stack([np.sin(X[:, 0]) + 0.02 * RNG.normal(size=40), 5 + X[:, 1] + RNG.normal(size=40)])
WEIGHT = np.r_[0.0, RNG.uniform(0.2, 3, 38), 0.0]
LAMS = np.array([1.0, 1e-4, 30.0])


def hat_matrix(K, H, noise):
    """y ↦ ŷ, from the saddle-point system of ridge with an unpenalised trend H."""
    system = np.block([[K + np.diag(noise), H], [H.T, np.zeros((H.shape[1],) * 2)]])
    return np.hstack([K, H]) @ np.linalg.inv(system)[:, : len(K)]


@pytest.mark.parametrize("mean", ["zero", "constant", "linear"])
def test_matches_the_hat_matrix(mean):
    path = kx.lam_path(kx.Ridge(kx.RBF(), mean=mean), X, Y, LAMS, WEIGHT)
    x, y, w = X[1:-1], Y[1:-1], WEIGHT[1:-1]
    H = np.column_stack([np.ones(len(x)), x])[:, : {"zero": 0, "constant": 1, "linear": 3}[mean]]
    for index, lam in enumerate(LAMS):
        hat = hat_matrix(rbf_kernel(x, gamma=0.5), H, lam / w)
        squared, leverage = (y - hat @ y) ** 2, np.diag(hat)[:, None]
        np.testing.assert_allclose(path.degrees_of_freedom[index], leverage.sum(), rtol=1e-8)
        np.testing.assert_allclose(path.leave_one_out[index], w @ (squared / (1 - leverage) ** 2) / w.sum(), rtol=1e-6)
        np.testing.assert_allclose(path.gcv[index], w @ squared / (1 - leverage.mean()) ** 2 / w.sum(), rtol=1e-6)


def test_equals_the_objectives():
    def model(lam):
        return kx.Ridge(kx.RBF(), lam, mean="constant", scale=[0.5, 3.0])

    path = kx.lam_path(model(7.0), X, Y, LAMS, WEIGHT)
    for objective, values in [
        (kx.LeaveOneOut(), path.leave_one_out.mean(axis=1)),
        (kx.GCV(), path.gcv.mean(axis=1)),
        (kx.MarginalLikelihood(), path.likelihood.sum(axis=1)),
    ]:
        np.testing.assert_allclose(values, [objective(model(lam), X, Y, WEIGHT) for lam in LAMS], rtol=1e-8)


def test_default_grid_finds_each_outputs_own_lam_in_any_units():
    path = kx.lam_path(kx.Ridge(kx.RBF(), mean="constant"), X, Y)
    assert path.lams[0] < path.best_lam[0] < path.best_lam[1] / 30 < path.lams[-1]
    assert np.isfinite(path.likelihood).all()
    heavy = kx.lam_path(kx.Ridge(kx.RBF(), mean="constant"), X, Y, sample_weight=1e6)
    np.testing.assert_allclose(heavy.best_lam, 1e6 * path.best_lam)


def test_a_singular_system_has_infinite_loss_and_its_rank_as_freedom():
    path = kx.lam_path(kx.Ridge(kx.Linear(), mean="constant"), X, Y[:, 0], [0.0, 0.5, 1e9])
    assert path.leave_one_out.shape == (3,)
    assert path.leave_one_out[0] == path.gcv[0] == path.likelihood[0] == np.inf
    assert path.best_lam == 0.5
    np.testing.assert_allclose(path.degrees_of_freedom[[0, 2]], [3, 1], rtol=1e-6)
    with pytest.raises(kx.SolverError, match="undefined at every λ"):
        kx.lam_path(kx.Ridge(kx.Linear(), mean="constant"), X, Y[:, 0], [0.0, 0.0, 0.0])


@pytest.mark.parametrize("lams", [[], [-1.0], [np.nan], [[1.0]], "auto"])
def test_refuses_bad_lams(lams):
    with pytest.raises(ValueError, match="lams"):
        kx.lam_path(kx.Ridge(kx.RBF()), X, Y, lams)


def test_refuses_to_be_differentiated():
    with pytest.raises(ValueError, match="concrete"):
        jax.grad(lambda y: kx.lam_path(kx.Ridge(kx.RBF()), X, y).gcv.sum())(Y)
