"""Each additive term's mean and variance, against the joint normal of the terms and the data."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernax as kx
from tests import oracles, problems

X, Y, WEIGHT = problems.table(40)
WEIGHT = WEIGHT + 0.1
Z = problems.table(7, seed=1)[0]
SMOOTH = 2.0 * kx.Matern(2.0) + 0.5 * kx.Linear().on([0]) + problems.Cauchy()
FINITE = 2.0 * kx.Linear().on([0]) ** 2 + 0.5 * kx.Polynomial(2).on([1, 2])


def by_conditioning(model, about):
    """The mean is a further term, of a variance so large that it is unpenalised."""
    rows = np.vstack([X, Z, X if about is None else about])
    terms, basis = [oracles.gram(term, rows) for term in model.kernel.terms], oracles.basis(model.mean, rows)
    terms += [1e7 * basis @ basis.T] * (model.mean != "zero")
    picked = np.eye(len(rows))[len(X) : len(X) + len(Z)]
    if about is not None:
        picked[:, -len(about) :] = -1 / len(about)
    noisy = sum(terms)[: len(X), : len(X)] + np.diag(model.lam / WEIGHT)
    for term in terms:
        gain = np.linalg.solve(noisy, (cross := picked @ term[:, : len(X)]).T).T
        yield gain @ Y, np.outer(np.diag(picked @ term @ picked.T - gain @ cross.T), model.scale)


@pytest.mark.parametrize("about", [None, X[:9]], ids=["whole", "centred"])
@pytest.mark.parametrize(
    ("kernel", "mean", "solver"),
    [
        (SMOOTH, "zero", kx.Cholesky()),
        (SMOOTH, "linear", kx.Eigen()),
        (SMOOTH, "constant", kx.ConjugateGradient(tol=1e-10)),
        (SMOOTH, "constant", kx.Nystrom(X)),
        (FINITE, "constant", kx.Primal()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_term_is_its_conditional(kernel, mean, solver, about):
    model = kx.Ridge(kernel, 0.3, mean, solver, scale=np.arange(1.0, Y.shape[1] + 1))
    parts = (fit := model.fit(X, Y, WEIGHT)).components(Z, about)
    assert [part.name for part in parts] == [*map(str, kernel.terms), *["mean"] * (mean != "zero")]
    for part, (expected, variance) in zip(parts, by_conditioning(model, about), strict=True):
        assert_allclose(part.mean, expected, rtol=1e-4, atol=1e-4)
        assert_allclose(part.variance, variance, rtol=1e-3, atol=1e-4)
    level = 0 if about is None else fit.predict(about).mean(axis=0)
    assert_allclose(sum(part.mean for part in parts), fit.predict(Z) - level, atol=1e-7)


def test_the_terms_of_counts_add_up_to_the_log_rate():
    fit = kx.Ridge(kx.RBF() + kx.Linear(), mean="constant", likelihood=kx.Poisson()).fit(X, np.arange(40) % 5)
    assert_allclose(sum(part.mean for part in fit.components(Z)), fit.latent(Z))


def test_they_have_derivatives(x64):
    def total(lam):
        first = kx.Ridge(kx.RBF() + kx.Linear(), lam, "constant").fit(X, Y[:, 0]).components(Z)[0]
        return (first.mean + first.variance).sum()

    assert_allclose(jax.jit(jax.grad(total))(0.3), (total(0.3001) - total(0.2999)) / 0.0002, rtol=1e-5)
