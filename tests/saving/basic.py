"""A fit by each solver and each estimator, as the stored files hold them."""

from unittest import mock

import jax.numpy as jnp
import numpy as np
import pandas as pd
from sklearn.gaussian_process import kernels as gp

import kernax as kx
from kernax.estimators import KernelClassifier, KernelRegressor, KernelRidge

X, Y = np.random.RandomState(0).normal(size=(2, 20, 2))
TABLE = pd.DataFrame({"size": X[:, 0], "day": pd.date_range("2020-01-01", periods=20), "kind": ["a", "b"] * 10})


def fitted():
    """A fit by each solver, and each estimator."""
    with mock.patch("kernax.solvers.features.iteration._affordable_passes", return_value=100):
        iterated = kx.Ridge(kx.RBF(), solver=kx.Nystrom(10)).fit(X, Y)
    return {
        "Nystrom, iterated": iterated,
        "Cholesky": kx.Ridge(kx.RBF(), 0.1, "linear", scale=[1.0, 4.0]).fit(X, Y, np.arange(20) % 3),
        "Eigen": kx.Ridge(kx.RBF(0.3), 0.0).fit(X, Y),
        "Primal": kx.Ridge(kx.Linear(), solver=kx.Primal()).fit(X, Y),
        "ConjugateGradient": kx.Ridge(kx.RBF(), solver=kx.ConjugateGradient(1e-10)).fit(X, Y),
        "Nystrom": kx.Ridge(kx.RBF(), solver=kx.Nystrom(5)).fit(X, Y),
        "KernelRegressor": KernelRegressor(progress=False).fit(TABLE, np.sin(X[:, 0]) + 0.1 * Y[:, 0]),
        "KernelClassifier": KernelClassifier(kx.RBF(), progress=False).fit(
            X, np.where(X[:, 0] > Y[:, 0], "up", "down")
        ),
        "KernelRidge": KernelRidge(kernel=gp.RBF() + gp.WhiteKernel()).fit(X, Y),
    }


def answers(model):
    """What a fit or an estimator says at rows that it has not seen."""
    if isinstance(model, kx.Fit):
        return [model.predict(Y), model.variance(Y, noise=True)]
    if isinstance(model, KernelRegressor):
        return list(model.predict(TABLE.assign(size=Y[:, 1]), return_std=True))
    return [model.predict_proba(Y) if isinstance(model, KernelClassifier) else model.predict(Y)]


def others():
    """The classes that no fit above holds."""
    return [
        2.0 * kx.Matern().on([0]) ** 2 + kx.RationalQuadratic().after(jnp.sin) + kx.Laplacian() + kx.Periodic(),
        kx.Ridge(kx.SpectralMixture() * kx.Polynomial() * kx.Precomputed(np.eye(2)), solver=kx.Cholesky()),
        [kx.MarginalLikelihood(), kx.LeaveOneOut(), kx.GCV(), kx.KFold(3), kx.Holdout(X, Y), kx.LogNormal()],
        kx.lam_path(kx.Ridge(kx.RBF()), X, Y, [0.1]),
    ]
