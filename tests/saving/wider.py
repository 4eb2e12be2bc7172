"""The corners that `basic` leaves out, as the stored files hold them."""

import jax
import numpy as np
import pandas as pd

import kernax as kx
from kernax.estimators import KernelClassifier, KernelRegressor, KernelRidge
from kernax.kernels import Growth

X, Y = np.random.RandomState(1).normal(size=(2, 210, 2))
TABLE = pd.DataFrame({"size": X[:, 0], "kind": ["a", "b", "c"] * 70, "depth": X[:, 1]})
TARGET = np.sin(2 * X[:, 0]) + (TABLE["kind"] == "b").to_numpy() + 0.1 * Y[:, 0]

# New rows: near the data, thousands of spreads away from it, and of a category that training never saw.
Z = np.vstack([Y[:6], [[40.0, 0.0], [0.0, -1e3], [1e6, 1e6]]])
NEW_TABLE = pd.DataFrame({"size": Z[:, 0], "kind": ["a", "b", "new"] * 3, "depth": Z[:, 1]})

DATES = pd.DataFrame({"month": pd.date_range("2001-01-01", periods=100, freq="MS")})
SEASON = np.sin(np.arange(72) * np.pi / 6) / 3


def batched(solver, kernel):
    with jax.enable_x64(True):
        fits = jax.vmap(lambda lam: kx.Ridge(kernel, lam, "constant", solver).fit(X[:20], Y[:20]))(np.array([0.1, 2]))
        return jax.tree.map(np.asarray, fits)


def fitted():
    wild = TABLE.assign(depth=np.where(np.arange(210) == 7, 5e4, X[:, 1]))
    return {
        "float32": kx.Ridge(2.0 * kx.Matern([1.0, 2.0]), 0.1, "constant", dtype=np.float32).fit(X[:70], Y[:70]),
        "steps": KernelRegressor(progress=False).fit(TABLE[:90], (X[:90] > 0).all(axis=1) + Y[:90, 0] / 20),
        "Vecchia": kx.Ridge(kx.RBF(), 0.1, "constant", kx.Vecchia(4)).fit(X, Y),
        "float32, Nystrom": kx.Ridge(kx.RBF(), 0.1, solver=kx.Nystrom(X[:6]), dtype=np.float32).fit(X, Y),
        "batched": batched(kx.Cholesky(), kx.RBF()),
        "batched, Primal": batched(kx.Primal(), kx.Linear()),
        "polynomial features": kx.Ridge(kx.Polynomial(2) + kx.Linear().on([1]), 0.5, "linear").fit(X[:30], Y[:30]),
        "two terms": KernelRegressor(progress=False).fit(TABLE, TARGET),
        "a wild value": KernelRegressor(progress=False).fit(wild[:60], np.c_[TARGET, 100 * X[:, 0]][:60]),
        "categories under a given kernel": KernelRegressor(kx.RBF([1.0, 1.0, 1.0]), progress=False).fit(
            TABLE[:60], TARGET[:60], np.arange(60) % 3 + 1
        ),
        "three classes": KernelClassifier(progress=False).fit(TABLE[:60], np.digitize(TARGET[:60], [0, 1])),
        "blanks and skew": KernelRegressor(progress=False).fit(
            TABLE.mask(Y[:, :1] > [1, 1, 9])[:90], np.exp(2 * TARGET[:90])
        ),
        "counts in groups": KernelRegressor(progress=False).fit(
            TABLE[:60], np.exp(TARGET[:60]).round(), groups=np.arange(60) // 4
        ),
        "a series": KernelRegressor(progress=False).fit(
            DATES[:72], np.exp(np.arange(72) / 50 + SEASON + Y[:72, 0] / 20)
        ),
        "changes": kx.Ridge(kx.Changepoint(kx.RandomWalk(-4.0), Growth(2.0).on(0), 0.2, 0.1, 1), 0.1).fit(
            X[:30], Y[:30]
        ),
        "slopes": kx.Ridge(kx.RBF(), 0.1, "linear", gradient_noise=2.0).fit(X[:9], Y[:9, 0], gradients=Y[9:18]),
        "outputs with blanks": KernelRegressor(progress=False).fit(TABLE[:30], np.where(X[:30] > 1, np.nan, Y[:30])),
        "complete outputs": kx.Ridge(kx.RBF(), 0.1, outputs=kx.Correlated()).fit(X[:130], np.c_[X, Y][:130]),
        "KernelRidge": KernelRidge(0.1, kernel="rbf").fit(X[:30], Y[:30]),
    }


def answers(model):
    """What a fit or an estimator says at rows that it has not seen."""
    if isinstance(model, kx.Fit) and model.model.lam.ndim:
        with jax.enable_x64(True):
            return [np.asarray(part) for part in jax.vmap(lambda fit: (fit.predict(Z), fit.variance(Z)))(model)]
    if isinstance(model, kx.Fit):
        return [model.predict(Z), model.variance(Z, noise=True), model.covariance(Z[:3]), model.coef]
    if isinstance(model, KernelRidge):
        return [model.predict(Z)]
    summary = model.summary()
    figures = [summary.relevance, summary.lengthscales, np.asarray(summary.error)]
    if isinstance(model, KernelRegressor):
        return [*model.predict(DATES[70:] if summary.backtest else NEW_TABLE, return_std=True), *figures]
    return [model.predict_proba(NEW_TABLE), *figures]
