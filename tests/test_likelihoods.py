"""Each likelihood against dense algebra, quadrature, sampling and scikit-learn."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats
from scipy.special import expit, logsumexp, softmax
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process import kernels as gp
from sklearn.linear_model import LogisticRegression

import kernax as kx
from kernax.kernels.pieces import Pieces
from kernax.likelihoods.heteroscedastic import Ramps
from kernax.objectives.base import expanded_parameters
from tests import oracles, problems

RNG = np.random.default_rng(0)
X, Z = RNG.uniform(-2, 2, (40, 2)), RNG.uniform(-2, 2, (3, 2))
F = np.sin(2 * X[:, 0]) + X[:, 1]
WEIGHT = np.r_[0, RNG.uniform(0.5, 2, 39)]
KERNEL = 1.5 * kx.RBF([1.0, 2.0])


class Gamma(kx.Likelihood):
    shape: jax.Array = kx.positive(3.0)

    support = "positive"

    def log_density(self, y, f):
        return jax.scipy.stats.gamma.logpdf(y, self.shape, scale=jnp.exp(f) / self.shape)


class Cauchy(kx.Likelihood):
    """Not concave in f."""

    width: jax.Array = kx.positive(0.8)

    def log_density(self, y, f):
        return -jnp.log(jnp.pi * self.width * (1 + ((y - f) / self.width) ** 2))


RAMPS = Ramps([2.0, 0.5], Pieces(np.array([-2.0, 0.0]), np.array([1.0, 1.0]), (0, 1)))
CASES = {
    "Bernoulli": (kx.Bernoulli(), RNG.random(40) < expit(2 * F)),
    "Categorical": (kx.Categorical(3), np.digitize(F + RNG.normal(size=40), [-0.7, 0.7])),
    "Poisson": (kx.Poisson(), RNG.poisson(np.exp(F + 1))),
    "NegativeBinomial": (kx.NegativeBinomial(0.3), RNG.poisson(np.exp(F + 1) * RNG.gamma(3, 1 / 3, 40))),
    "StudentT": (kx.StudentT(3.0), F + 0.3 * RNG.standard_t(2, 40)),
    "Warped": (kx.Warped(0.4, -1.2, 0.3, anchors=[0.2, 5, 0.01]), np.exp(F + 0.3 * RNG.normal(size=40))),
    "Heteroscedastic": (kx.Heteroscedastic(RAMPS, kx.StudentT()), F + 0.3 * RNG.normal(size=40)),
    "own": (Gamma(), np.exp(F) * RNG.gamma(3, 1 / 3, 40)),
    "own, not concave": (Cauchy(), F + 0.4 * RNG.standard_cauchy(40)),
}


def case(name, kernel=KERNEL, mean="constant", **options):
    return kx.Ridge(kernel, 0.5, mean, likelihood=CASES[name][0], **options), CASES[name][1]


@pytest.mark.parametrize("host", [True, False])
def test_bernoulli_is_scikit_learns_laplace_classifier(host, monkeypatch):
    if not host:
        problems.without_host(monkeypatch)
    y = CASES["Bernoulli"][1]
    theirs = GaussianProcessClassifier(3.0 * gp.RBF([1.0, 2.0]), optimizer=None).fit(X, y)
    model = case("Bernoulli", mean="zero")[0]
    assert -kx.MarginalLikelihood()(model, X, y) == pytest.approx(theirs.log_marginal_likelihood_value_, abs=1e-6)
    assert_allclose(model.fit(X, y).predict(Z), theirs.predict_proba(Z)[:, 1], atol=5e-4)


def test_tuned_bernoulli_reaches_scikit_learns_optimum_with_no_compilation(compilations):
    y = CASES["Bernoulli"][1]
    theirs = GaussianProcessClassifier(1.0 * gp.RBF()).fit(X, y)
    for kernel in (1.0 * kx.RBF(), kx.RBF()):
        result = kx.tune(kx.Ridge(kernel, likelihood=kx.Bernoulli()), X, y)
        assert result.converged and -result.loss == pytest.approx(theirs.log_marginal_likelihood_value_, abs=0.01)
    assert compilations == []


def test_categorical_with_a_linear_kernel_is_logistic_regression():
    model, y = case("Categorical", kx.Linear())
    theirs = LogisticRegression(alpha=0.5, tol=1e-12, max_iter=1000).fit(X, y, WEIGHT)
    assert_allclose(softmax(model.fit(X, y, WEIGHT).latent(Z), axis=1), theirs.predict_proba(Z), atol=1e-5)


def test_two_categories_are_bernoulli():
    model, y = case("Bernoulli")
    two = kx.Ridge(KERNEL, 1.0, "constant", likelihood=kx.Categorical())
    assert kx.MarginalLikelihood()(two, X, y) == pytest.approx(kx.MarginalLikelihood()(model, X, y), abs=1e-6)
    assert_allclose(two.fit(X, y).predict(Z)[:, 1], model.fit(X, y).predict(Z), atol=0.01)
    assert two.fit(X, y).log_density(Z, [0, 1, 1]).shape == (3,)


DENSITIES = {
    "Bernoulli": lambda f: stats.bernoulli(expit(f)),
    "Poisson": lambda f: stats.poisson(np.exp(f)),
    "NegativeBinomial": lambda f: stats.nbinom(1 / 0.3, 1 / (1 + 0.3 * np.exp(f))),
    "own": lambda f: stats.gamma(3.0, scale=np.exp(f) / 3),
    "StudentT": lambda f: stats.t(3.0, f, 0.5**0.5),
}


def log_density(name, y, f):
    law = DENSITIES[name](f)
    return law.logpmf(y) if hasattr(law.dist, "logpmf") else law.logpdf(y)


@pytest.mark.parametrize("name", DENSITIES)
def test_the_posterior_and_the_evidence_are_near_those_of_sampling(name):
    model, rows = case(name, 0.2 * kx.RBF(2.0), "zero")[0], slice(5)
    y = np.array([1, 0, 1, 1, 0] if name == "Bernoulli" else [1, 2, 1, 1, 2])
    prior = oracles.gram(model.kernel, X[rows]) * model.latent_scale
    draws = np.random.default_rng(1).multivariate_normal(np.zeros(5), prior, 200_000)
    logs = log_density(name, y[rows], draws).sum(axis=1)
    gap = logsumexp(logs, b=1 / len(logs)) + kx.MarginalLikelihood()(model, X[rows], y[rows])
    # Student's is a lower bound.
    assert 0 < gap < 0.5 if name == "StudentT" else abs(gap) < 0.05
    fit, mean = model.fit(X[rows], y[rows]), softmax(logs) @ draws
    assert_allclose(fit.latent(X[rows]), mean, atol=0.08)
    assert_allclose(fit.variance(X[rows]), softmax(logs) @ (draws - mean) ** 2, rtol=0.2)


@pytest.mark.parametrize("name", DENSITIES)
def test_predictions_integrate_over_the_function(name):
    model, y = case(name)
    fit, levels = model.fit(X, y), np.array([0.03, 0.5, 0.9])
    z = np.linspace(-9, 9, 2001)[:, None]
    law, weight = DENSITIES[name](f := fit.latent(Z) + np.sqrt(fit.variance(Z)) * z), softmax(-(z**2) / 2)
    mean = np.sum(weight * law.mean(), axis=0)
    assert_allclose(fit.predict(Z), mean, rtol=1e-3)
    assert_allclose(fit.variance(Z, noise=True), np.sum(weight * (law.var() + (law.mean() - mean) ** 2), 0), rtol=2e-3)
    assert_allclose(fit.log_density(Z, y[:3]), logsumexp(log_density(name, y[:3], f), 0, weight), atol=1e-5)
    # A user's quantiles are among a finite set of points.
    slack = 0.01 if name == "own" else 1e-4
    for level, quantile in zip(levels, fit.quantile(Z, levels).T, strict=True):
        step = 1 if hasattr(law.dist, "logpmf") else 0
        below, reached = (np.sum(weight * law.cdf(quantile - back), axis=0) for back in (step, 0))
        assert np.all(below < level + slack) and np.all(reached > level - slack)


@given(st.floats(-3, 9), st.floats(-8, 2), st.floats(-3, 3))
def test_the_quadrature_resolves_narrow_and_wide_densities(mean, log_variance, offset):
    deviation = np.exp(log_variance / 2)
    y = np.round(np.exp(mean + offset * deviation))
    f = np.linspace(mean - 12 * deviation, mean + 12 * deviation, 400_001)
    expected = integrate.trapezoid(stats.norm.pdf(f, mean, deviation) * stats.poisson.pmf(y, np.exp(f)), f)
    latent = kx.likelihoods.quadrature.Latent(*np.reshape([mean, deviation**2, 1.0], (3, 1, 1)))
    assert kx.Poisson().log_predictive(latent, np.full((1, 1), y)).item() == pytest.approx(np.log(expected), abs=1e-3)


def test_a_users_counts_match_the_built_in_ones():
    class Counted(kx.Likelihood):
        support = "counts"

        def log_density(self, y, f):
            return y * f - jnp.exp(f) - jax.scipy.special.gammaln(y + 1)

    model, y = case("Poisson")
    fits = model.fit(X, y), eqx.tree_at(lambda m: m.likelihood, model, Counted()).fit(X, y)
    assert_allclose(*(fit.predict(Z) for fit in fits), rtol=2e-3)
    assert_array_equal(*(fit.quantile(Z, [0.1, 0.9]) for fit in fits))


def test_a_warp_is_a_gaussian_model_of_the_warped_targets():
    model, y = case("Warped")
    warp, plain = model.likelihood.targets, kx.Ridge(KERNEL, 0.5, "constant")
    log_slopes = np.log((warp(y + 1e-6) - warp(y - 1e-6)) / 2e-6)
    loss = kx.MarginalLikelihood()
    assert loss(model, X, y) == pytest.approx(loss(plain, X, warp(y)) - log_slopes.sum())
    fit, grid = model.fit(X, y), np.sinh(np.linspace(-6, 7, 4001))
    assert_allclose(warp(fit.quantile(Z, 0.9)), plain.fit(X, warp(y)).quantile(Z, 0.9))
    density = np.exp(fit.log_density(np.tile(Z[0], (4001, 1)), grid))
    assert_allclose(integrate.trapezoid([density, density * grid], grid), [1, fit.predict(Z)[0]], rtol=1e-4)


@pytest.mark.parametrize("solver", [kx.Cholesky(), kx.Primal(), kx.ConjugateGradient(1e-10)], ids=str)
def test_a_noise_function_divides_the_weights(solver):
    model = kx.Ridge(kx.Polynomial(2), 0.1, solver=solver, likelihood=kx.Heteroscedastic(lambda x: 0.7 * x[0]))
    fit, expected = model.fit(X, F, WEIGHT), oracles.posterior(model, X, F, Z, WEIGHT * np.exp(-0.7 * X[:, 0]))
    assert_allclose(fit.predict(Z), expected.mean.ravel(), rtol=1e-6)
    assert_allclose(fit.variance(Z, noise=True), np.diag(expected.covariance) + 0.1 * np.exp(0.7 * Z[:, 0]), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "solver"),
    [("Poisson", kx.ConjugateGradient(1e-9)), ("Categorical", kx.Nystrom(X)), ("StudentT", kx.Primal())],
    ids=str,
)
def test_solvers_agree(name, solver):
    fits = (
        case(name, kx.Polynomial(2), solver=each)[0].fit(X, CASES[name][1], WEIGHT) for each in (solver, kx.Cholesky())
    )
    assert_allclose(*(fit.predict(Z) for fit in fits), rtol=1e-4)


def differences(function, model):
    """Central differences in the entries of `expanded_parameters`."""
    leaves, structure = jax.tree.flatten(model)
    found = []
    for parameter in expanded_parameters(model):
        for step in 1e-4 * np.eye(parameter.value.size).reshape(-1, *parameter.value.shape):
            moved = ([a + sign * step if a is parameter.value else a for a in leaves] for sign in (1, -1))
            above, below = (function(jax.tree.unflatten(structure, each)) for each in moved)
            found.append((above - below) / 2e-4)
    return found


@pytest.mark.parametrize(
    ("name", "host"), [*((name, True) for name in CASES), ("own", False), ("Heteroscedastic", False)]
)
def test_the_tuners_gradient_is_the_evidences(name, host, x64, broadcasting):
    model, y = case(name)
    loss = kx.MarginalLikelihood().bind(*model.observing(X, y, WEIGHT))
    expansion = (loss if host else loss.for_xla()).run(type(loss).expand, model)
    expected = differences(lambda model: kx.MarginalLikelihood()(model, X, y, WEIGHT), model)
    assert_allclose(expansion.gradient, expected, rtol=1e-3, atol=1e-4)
    assert np.linalg.eigvalsh(expansion.curvature).min() > -1e-8


@pytest.mark.parametrize("name", ["NegativeBinomial", "Categorical", "StudentT", "Warped"])
def test_jax_differentiates_through_the_fit(name, x64):
    model, y = case(name)

    def both(model):
        return kx.MarginalLikelihood()(model, X, y, WEIGHT) + 5 * model.fit(X, y, WEIGHT).log_density(Z, y[:3]).sum()

    gradient = np.concatenate([leaf.value.ravel() for leaf in expanded_parameters(jax.jit(jax.grad(both))(model))])
    assert_allclose(gradient, differences(both, model), rtol=1e-3, atol=1e-3)


def test_validation_scores_the_observations_themselves():
    model, y = case("Warped")
    refits = [model.fit(X, y, np.arange(40) != row) for row in range(40)]
    errors = [fit.predict(X[[row]]) - y[row] for row, fit in enumerate(refits)]
    assert kx.LeaveOneOut()(model, X, y) == pytest.approx(np.mean(np.square(errors)))
    model, y = case("Categorical")
    held = -model.fit(X[9:], y[9:]).log_density(X[:9], y[:9]).mean()
    assert kx.Holdout(X[:9], y[:9], score="log_density")(model, X[9:], y[9:]) == pytest.approx(held)


def tuned(likelihood, x, y, **options):
    result = kx.tune(kx.Ridge(1.0 * kx.RBF(), mean="constant", likelihood=likelihood), x, y, **options)
    assert result.converged
    return result.model


def test_tune_recovers_each_likelihoods_parameters():
    rng, x = np.random.default_rng(2), np.linspace(0, 6, 300)
    f, noise = np.sin(x), rng.normal(size=300)
    heavy = tuned(kx.StudentT(), x, 1e3 * (f + 0.1 * (errors := rng.standard_t(2, 300))))
    assert_allclose([heavy.likelihood.df, heavy.lam**0.5 / 100], stats.t.fit(errors)[::2], rtol=0.1)
    counts = tuned(kx.NegativeBinomial(), x, rng.poisson(np.exp(f + 3) * rng.gamma(5, 0.2, 300)))
    assert counts.likelihood.dispersion == pytest.approx(0.2, rel=0.25) and counts.lam == 1
    skewed = tuned(kx.Warped(), x, y := 1e5 * np.exp(2 * f + 0.5 * noise)).fit(x, y)
    assert_allclose(skewed.quantile([1.5, 4.5], 0.9), 1e5 * np.exp(2 * np.sin([1.5, 4.5]) + 0.64), rtol=0.25)
    growing = tuned(kx.Heteroscedastic(), x, y := f + 0.05 * np.exp(x / 2) * noise).fit(x, y)
    assert_allclose(growing.variance([1.0, 5.0], noise=True) ** 0.5, 0.05 * np.exp([0.5, 2.5]), rtol=0.3)
    assert tuned(kx.StudentT(7.0), x, y, frozen="likelihood").likelihood.df == 7


def test_data_that_leave_f_free_to_one_side_still_give_firm_predictions():
    x = np.linspace(0, 6, 60)
    assert_allclose(
        tuned(kx.Bernoulli(), x, np.sin(x) > 0).fit(x, np.sin(x) > 0).predict([1.5, 4.7]), [1, 0], atol=0.02
    )
    for likelihood in (kx.Bernoulli(), kx.Poisson()):
        assert kx.Ridge(kx.RBF(), mean="constant", likelihood=likelihood).fit(x, 0 * x).predict([3.0]) < 0.02


def test_a_row_of_weight_zero_may_hold_anything():
    model, y = kx.Ridge(KERNEL, likelihood=kx.Categorical()), CASES["Categorical"][1]
    assert_allclose(model.fit(X, np.r_[-5, y[1:]], WEIGHT).predict(Z), model.fit(X[1:], y[1:], WEIGHT[1:]).predict(Z))


def test_a_fit_is_saved_whole(tmp_path):
    fits = [case(name)[0].fit(X, CASES[name][1]) for name in CASES if name != "own, not concave"]
    kx.save(fits, tmp_path / "fits")
    for loaded, fit in zip(kx.load(tmp_path / "fits", custom=[Gamma]), fits, strict=True):
        assert_array_equal(loaded.variance(Z, noise=True), fit.variance(Z, noise=True))


def test_a_changed_noise_function_is_never_stale():
    rate = [0.5]
    fit = (model := kx.Ridge(KERNEL, likelihood=kx.Heteroscedastic(lambda x: rate[0] * x[0]))).fit(X, F)
    rate[0] = 0.0
    assert kx.MarginalLikelihood()(model, X, F) == pytest.approx(kx.MarginalLikelihood()(kx.Ridge(KERNEL), X, F))
    with pytest.raises(ValueError, match="has changed since"):
        fit.quantile(Z, 0.9)


class Unstated(kx.Likelihood):
    def log_density(self, y, f):
        return y * f - jnp.logaddexp(0, f)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kx.Ridge(KERNEL, likelihood="gaussian"), "likelihood must be a kernax likelihood"),
        (lambda: case("Bernoulli")[0].fit(X, np.sign(F)), r"Bernoulli needs y in \[0, 1\], but row \d+ is -1"),
        (lambda: case("Poisson")[0].fit(X, X**2), "takes one output"),
        (lambda: case("Categorical")[0].fit(X, np.abs(F)), "labels from 0 to 2"),
        (lambda: kx.Ridge(KERNEL, 0.0, likelihood=kx.Poisson()).fit(X, F**2), "lam must be positive"),
        (lambda: case("StudentT", solver=kx.ConjugateGradient())[0].fit(X, F), "no leverages for StudentT"),
        (lambda: kx.Warped(base=kx.StudentT()), "base must be Gaussian"),
        (lambda: kx.Heteroscedastic(base=kx.Poisson()), "base must have a noise"),
        (lambda: kx.lam_path(case("StudentT")[0], X, F), "use tune"),
        (lambda: kx.Ridge(KERNEL).fit(X, F).quantile(Z, [5, 95]), "levels must be"),
        (lambda: kx.Ridge(KERNEL, likelihood=Unstated()).fit(X, F > 0).predict(Z), "set the class's `support`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
