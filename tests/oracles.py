"""Right answers from dense NumPy algebra and brute force. They read a model's values and share no code with it."""

from typing import NamedTuple

import jax
import numpy as np
from scipy.stats import multivariate_normal


def columns(array):
    return np.asarray(array, float).reshape(len(array), -1)


def gram(kernel, X, Z=None):
    """k(X, Z) by the textbook formulas. A kernel of the tests' own supplies `oracle(X, Z)`."""
    X, Z = columns(X), columns(X if Z is None else Z)
    if hasattr(kernel, "oracle"):
        return kernel.oracle(X, Z)
    gaps = X[:, None] - Z
    r = np.linalg.norm(gaps / np.asarray(getattr(kernel, "lengthscale", 1.0)), axis=2)
    match type(kernel).__name__:
        case "RBF":
            return np.exp(-(r**2) / 2)
        case "Matern":
            s = np.sqrt(2 * kernel.nu) * r
            return {0.5: 1, 1.5: 1 + s, 2.5: 1 + s + s**2 / 3}[kernel.nu] * np.exp(-s)
        case "RationalQuadratic":
            return (1 + r**2 / (2 * kernel.alpha)) ** -kernel.alpha
        case "Laplacian":
            return np.exp(-np.abs(gaps / kernel.lengthscale).sum(axis=2))
        case "Periodic":
            return np.exp(-2 * np.sum(np.sin(np.pi * gaps / kernel.period) ** 2 / kernel.lengthscale**2, axis=2))
        case "Linear":
            return X @ Z.T + kernel.offset
        case "Polynomial":
            return (kernel.scale * X @ Z.T + kernel.offset) ** kernel.degree
        case "Constant":
            return np.full(r.shape, kernel.value)
        case "Sum":
            return np.sum([gram(term, X, Z) for term in kernel.terms], axis=0)
        case "Product":
            return np.prod([gram(factor, X, Z) for factor in kernel.factors], axis=0)
        case "Power":
            return gram(kernel.kernel, X, Z) ** kernel.exponent
        case "OnColumns":
            return gram(kernel.kernel, X[:, list(kernel.columns)], Z[:, list(kernel.columns)])
        case "After":
            return gram(kernel.kernel, kernel.function.oracle(X), kernel.function.oracle(Z))
    raise NotImplementedError(kernel)


def basis(mean, X):
    X = columns(X)
    return np.hstack([np.ones((len(X), 1)), X])[:, : {"zero": 0, "constant": 1, "linear": None}[mean]]


def used(X, y, weight):
    """X (n, d), y (n, t) and the weights, without the rows of weight zero."""
    weight = np.broadcast_to(1.0 if weight is None else weight, len(X))
    return columns(X)[weight > 0], columns(y)[weight > 0], weight[weight > 0]


class Posterior(NamedTuple):
    """`mean` is (m, t), `covariance` (m, m) at scale 1, and `coef` (n, t) for the rows of positive weight."""

    mean: np.ndarray
    covariance: np.ndarray
    coef: np.ndarray


def posterior(model, X, y, Z, weight=None):
    """Universal kriging, from the system bordered by the mean's basis."""
    X, y, weight = used(X, y, weight)
    H = basis(model.mean, X)
    bordered = np.block([[gram(model.kernel, X) + np.diag(model.lam / weight), H], [H.T, np.zeros((H.shape[1],) * 2)]])
    cross = np.hstack([gram(model.kernel, Z, X), basis(model.mean, Z)])
    solved = np.linalg.solve(bordered, np.vstack([y, np.zeros((H.shape[1], y.shape[1]))]))
    covariance = gram(model.kernel, Z) - cross @ np.linalg.solve(bordered, cross.T)
    return Posterior(cross @ solved, covariance, solved[: len(X)])


def likelihood(model, X, y, weight=None):
    """−log p(y), with the mean at its generalised least-squares fit."""
    X, y, weight = used(X, y, weight)
    C, H = gram(model.kernel, X) + np.diag(model.lam / weight), basis(model.mean, X)
    solved = np.linalg.solve(C, H)
    residuals = y - H @ np.linalg.solve(H.T @ solved, solved.T @ y)
    scales = np.broadcast_to(model.scale, y.shape[1])
    return -sum(multivariate_normal.logpdf(r, cov=s * C) for r, s in zip(residuals.T, scales, strict=True))


def score(name, model, residual, variance, weight):
    """The weighted mean loss of residuals (m, t), whose variances (m,) are at scale 1 and include noise."""
    variance = variance[:, None] * model.scale
    losses = {
        "squared_error": residual**2,
        "log_density": (residual**2 / variance + np.log(2 * np.pi * variance)) / 2,
        "absolute_error": np.abs(residual),
    }[name]
    return np.average(losses.mean(axis=1), weights=weight)


def held_out(model, X, y, weight, X_val, y_val, weight_val):
    """Residuals, variances and weights of the validation rows of positive weight."""
    X_val, y_val, weight_val = used(X_val, y_val, weight_val)
    fitted = posterior(model, X, y, X_val, weight)
    return y_val - fitted.mean, np.diag(fitted.covariance) + model.lam / weight_val, weight_val


def refits(model, X, y, weight, labels):
    """`held_out` for every row, by refitting without each label's rows in turn."""
    weight, labels = np.ones(len(X)) if weight is None else weight, np.asarray(labels)
    tests = [labels == label for label in np.unique(labels[weight > 0])]
    parts = [held_out(model, X[~test], y[~test], weight[~test], X[test], y[test], weight[test]) for test in tests]
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def gcv(model, X, y, weight=None):
    """Generalised cross-validation, from the matrix that maps y to its fitted values."""
    X, y, weight = used(X, y, weight)
    smoother = posterior(model, X, np.eye(len(X)), X, weight).mean
    return np.average(((y - smoother @ y) ** 2).mean(axis=1), weights=weight) / (1 - np.trace(smoother) / len(X)) ** 2


def slope(function, point, direction, step=1e-5):
    """The central difference of `function` at the pytree `point`, along the pytree `direction`."""
    ahead, behind = (jax.tree.map(lambda p, d, s=s: p + s * d, point, direction) for s in (step, -step))
    return (function(ahead) - function(behind)) / (2 * step)


def assert_gradient(gradient, function, point, rtol=1e-6, step=1e-5):
    """Check each leaf of `gradient` against a finite difference of `function`, along a random relative direction."""
    rng = np.random.default_rng(0)
    leaves, structure = jax.tree.flatten(point)
    for index, (path, derivative) in enumerate(jax.tree.leaves_with_path(gradient)):
        moves = [(i == index) * leaf * rng.uniform(0.5, 1.5, np.shape(leaf)) for i, leaf in enumerate(leaves)]
        terms = np.asarray(derivative) * moves[index]
        expected = slope(function, point, jax.tree.unflatten(structure, moves), step)
        tolerance = rtol * np.abs(terms).sum() + 1e-9
        assert abs(terms.sum() - expected) <= tolerance, f"{jax.tree_util.keystr(path)}: {terms.sum()} != {expected}"
