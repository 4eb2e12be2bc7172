"""Gaussian conditioning, written out."""

import numpy as np


def condition(joint, basis, y, noise):
    """The mean and covariance of the entries after y's, and −log p(y). NaN in y is unobserved; `basis` is flat."""
    seen, new = np.flatnonzero(~np.isnan(y)), np.arange(len(y), len(joint))
    C, cross = joint[np.ix_(seen, seen)] + np.diag(noise[seen]), joint[np.ix_(new, seen)]
    basis = basis[:, basis[seen].any(axis=0)]
    H, inverse = basis[seen], np.linalg.inv(C)
    spread = np.linalg.inv(H.T @ inverse @ H)
    residual, gap = y[seen] - H @ (beta := spread @ H.T @ inverse @ y[seen]), basis[new] - cross @ inverse @ H
    covariance = joint[np.ix_(new, new)] - cross @ inverse @ cross.T + gap @ spread @ gap.T
    loss = (residual @ inverse @ residual + np.linalg.slogdet(2 * np.pi * C)[1]) / 2
    return basis[new] @ beta + cross @ inverse @ residual, covariance, loss


def trend_basis(mean, X):
    return np.column_stack([np.ones(len(X)), X])[:, : {"zero": 0, "constant": 1, "linear": None}[mean]]


def rbf(X, Z, scale):
    return np.exp(-0.5 * (((X[:, None] - Z) / scale) ** 2).sum(axis=2))
