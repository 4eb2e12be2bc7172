"""Which models a regressor tries. Each costly one must first be called for by the errors of those before it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit

from kernax.estimators import stacking
from kernax.estimators.default_kernel import Design, Designer
from kernax.estimators.member import bent, held_latent, typical_held_latent
from kernax.estimators.outcome import Outcome
from kernax.estimators.trials import Candidate, Trials
from kernax.kernels import Constant, Kernel, Sum
from kernax.kernels.pieces import Pieces
from kernax.likelihoods import Gaussian, Heteroscedastic, Likelihood, NegativeBinomial, StudentT, Warped
from kernax.likelihoods.heteroscedastic import Ramps
from kernax.parameters import replace
from kernax.solvers.rows import Data
from kernax.tuning import LogNormal

# The nats that a warp of y must gain, and that it must promise for each row before it is tried.
_WORTHWHILE, _PROMISED_PER_ROW = 4.0, 0.02

# An error calls for heavy tails at so many robust standard deviations: of the errors, of them after a warp, and of y.
_WILD = 6.0, 3.5, 1.5

# No flattery takes a squared error down to this share of y's variance.
_SURE_GAIN = 0.6

# Integrating out a constant model's noise costs half the logarithm of the rows, and log(σ / √2) for its prior.
_NOISE_OCCAM = np.log(4 / 2**0.5)

# Each step under heavy tails takes a dozen solves.
_MOST_ROBUST_STEPS = 20

# The columns that the noise may follow, and the flags for blanks.
_MOST_NOISE_COLUMNS, _MOST_FLAGS = 6, 12

# Bends have some hundred parameters. They need these rows, and a tolerance that stops short of their last nats.
_ROWS_TO_BEND = 250
_BENDING: dict[str, Any] = {"tol": 2.0, "max_steps": 20}


# The rows that another likelihood needs, and a statistic that errors of even size pass once in twenty.
_ROWS_FOR_NOISE, _UNEVEN = 20, 6.0

_MOST_TIES = 0.2


def _rescaled(kernel: Any, variance: float) -> Kernel:
    """A found sum, with the amplitudes for a y of this variance in place of 1."""
    level, *terms = kernel.additive_terms()
    return Sum((level, *(replace(t, factors=(Constant(t.factors[0].value * variance), *t.factors[1:])) for t in terms)))


class RegressionTrials:
    """The search for one output y (n, 1), in its own units, at the rows of `trials`."""

    def __init__(self, trials: Trials, designer: Designer, outcome: Outcome, y: np.ndarray):
        self.trials, self.designer, self.outcome, self.y = trials, designer, outcome, y
        self.X, self.weight, self.targets = trials.rows.X, trials.rows.weight, outcome.encode(y, Gaussian())
        flags = designer.flags
        self.flags = sorted(flags[np.argsort(-self.X[:, flags].sum(axis=0), kind="stable")[:_MOST_FLAGS]].tolist())

    def errors(self, candidate: Candidate) -> np.ndarray:
        """Its held-out errors (n,), in spreads of y."""
        assert candidate.left_out is not None
        latent = typical_held_latent(candidate.model, bent(candidate.design.bend, self.X), candidate.left_out)
        return ((self.outcome.expected(candidate.model.likelihood, latent) - self.y) / self.outcome.unit)[:, 0]

    def best(self, *candidates: Candidate | None) -> Candidate | None:
        """The one with the least error."""
        if not (found := [candidate for candidate in candidates if candidate is not None]):
            return None
        errors = np.column_stack([self.errors(candidate) for candidate in found])
        return found[int(np.argmin(stacking.tempered(errors, self.weight) @ errors**2))]

    def chance_of_signal(self) -> float:
        """The probability, at even odds, that some candidate is right and not the same noise about a constant."""
        lead = self.best(*self.trials.found)
        if (
            lead is None
            or "lam" in self.trials.frozen
            or np.mean(self.errors(lead) ** 2) < _SURE_GAIN * self.targets.var()
        ):
            return 1.0
        factors = []
        for candidate in filter(lambda candidate: candidate.model.likelihood.has_noise, self.trials.found):
            model, data = self.trials.observed(candidate)
            if model.likelihood.core.is_conjugate:
                (_, targets, weight), remainder = model.sites(data, None)
                variance = weight @ (targets[:, 0] - np.average(targets[:, 0], weights=weight)) ** 2 / len(weight)
                loss = np.sum(np.log(2 * np.pi * variance / weight) + 1) / 2 + remainder.sum()
                factors.append(candidate.log_evidence + loss + _NOISE_OCCAM + np.log(len(weight)) / 2)
            else:
                # Heavy tails are tried only once the others' errors stand out from y's own spread.
                factors.append(np.inf if lead is candidate else -np.inf)
        chance = float(expit(max(factors, default=np.inf)))
        return 1.0 if chance > 0.99 else max(chance, 0.01)

    def _start(self, make: Callable[[float], Design], likelihood: Likelihood, priors: dict | None = None) -> Candidate:
        y = self.outcome.encode(self.y, likelihood)
        likelihood = likelihood.adapted(Data(self.X, y, self.weight))
        working = np.asarray(likelihood.core.guess(likelihood.targets(likelihood.checked(y))))
        # A few wild rows would set the size of a model that is meant to ignore them.
        central = np.clip(working, *np.quantile(working, [0.05, 0.95]))
        variance = float((working if likelihood.core.is_conjugate else central).var() or working.var() or 1.0)
        return Candidate.of(make(variance), likelihood, y, variance, priors)

    def _noise(self, base: Likelihood, ramps: Ramps | None = None) -> tuple[Likelihood, dict]:
        """The noise with its priors. It may be larger where a number is blank, and follows any further `ramps`."""
        count, none = len(self.flags), Pieces(np.empty(0), np.empty(0), ())
        if not count and ramps is None:
            return base, {}
        more = none if ramps is None else ramps.pieces
        pieces = Pieces(
            np.append([0.0] * count, more.low), np.append([1.0] * count, more.high), (*self.flags, *more.columns)
        )
        sigma = np.append([2.5] * count, [] if ramps is None else [ramps.typical_step()] * len(more.columns))
        return Heteroscedastic(Ramps(np.ones(len(sigma)), pieces), base), {"*.ratios": LogNormal(1.0, sigma)}

    def with_likelihood(self, likelihood: Likelihood, lam: float | None = None) -> Candidate | None:
        """Try each kernel under one likelihood, with this λ if it is known. Returns the best of the flexible ones."""

        def start(make: Callable[[float], Design]) -> Candidate:
            return self._start(make, likelihood).with_lam(lam)

        free = self.trials.run(start(self.designer.free), starts=None)
        for make in (self.designer.shrunk, self.designer.additive):
            self.trials.run(start(make))
        return self._bend(free)

    def for_more_rows(self) -> Candidate | None:
        """One model to go on with on a large table, whose likelihood takes one solve."""
        free = self.trials.run(self._start(self.designer.free, *self._noise(Gaussian())), starts=None, tol=1.0)
        # A warp that suits the noise can raise the error.
        return self._bend(self.best(free, free and self._warp(free, self.designer.free, starts=None, tol=1.0)))

    def automatic(self) -> Candidate | None:
        """Choose the likelihoods too. Returns the best of the flexible models."""
        run, designer = self.trials.run, self.designer
        likelihood, priors = self._noise(Gaussian())
        shrunk = run(self._start(designer.shrunk, likelihood, priors))
        warped, counts = shrunk and self._warp(shrunk, designer.shrunk), self.outcome.whole
        shrunk = warped or shrunk
        # A warp makes a spike of the many equal counts, which a kernel under weak priors would then chase.
        chosen = warped.model.likelihood if warped and not counts else likelihood
        free = run(self._start(designer.free, chosen, priors), starts=None)
        run(self._start(designer.additive, likelihood, priors))
        if shrunk:
            run(self._start(partial(designer.forest_like, shrunk.design), likelihood, priors), tol=0.5)
        if counts:
            for make in (designer.shrunk, designer.additive):
                run(self._start(make, NegativeBinomial()), tol=0.5)
            if self.best(*self.trials.found) is not free:
                return free
        flexible, lead = self._bend(free), self.best(shrunk, free)
        # Errors at the level of rounding have no shape.
        if lead is not None and self.errors(lead).std() > 1e-4:
            likeliest = max(self.trials.found, key=lambda candidate: candidate.log_evidence)
            self._vary_noise(lead)
            if self._has_wild_rows(self.best(lead, flexible) or lead):
                # A left-out row has still lowered its neighbours' weights, so heavy tails must also be the likeliest.
                make = designer.shrunk if lead is shrunk else designer.free
                run(self._start(make, *self._noise(StudentT())), likeliest, tol=0.5, max_steps=_MOST_ROBUST_STEPS)
        return flexible

    def other_noise(self, lead: Candidate, plain_only: bool) -> Candidate | None:
        """The kernel of a judged candidate under another likelihood, if its errors call for one and that is likelier.

        With `plain_only`, only those that take one solve are tried.
        """
        if lead.left_out is None or len(self.y) < _ROWS_FOR_NOISE or self.errors(lead).std() < 1e-4:
            return None
        self.trials.found = [lead]

        def make(variance: float) -> Design:
            return lead.design._replace(kernel=_rescaled(lead.design.kernel, variance))

        if (
            self.outcome.whole
            and not plain_only
            and (counts := self.trials.run(self._start(make, NegativeBinomial()), tol=0.5))
        ):
            # A density of the scaled y is not yet a probability of a count.
            self.trials.found[-1] = counts._replace(
                log_evidence=counts.log_evidence + len(self.y) * np.log(self.outcome.unit[0])
            )
        if lead.model.likelihood.is_plain and not self.outcome.whole:
            self._warp(lead, make)
        noisy = (candidate for candidate in self.trials.found if candidate.model.likelihood.has_noise)
        self._vary_noise(max(noisy, key=lambda candidate: candidate.log_evidence), _UNEVEN)
        # Where y often stays as it was, heavy tails would fit those rows exactly and call all the others wild.
        if not plain_only and np.mean(np.diff(self.y[:, 0]) == 0) < _MOST_TIES and self._has_wild_rows(lead):
            self.trials.run(self._start(make, StudentT()), tol=0.5, max_steps=_MOST_ROBUST_STEPS)
        best = max(self.trials.found, key=lambda candidate: candidate.log_evidence)
        return best if best.log_evidence > lead.log_evidence + _WORTHWHILE else None

    def _warp(self, plain: Candidate, make: Callable[[float], Design], **options: Any) -> Candidate | None:
        """The candidate under a warp of y, if that is clearly likelier."""
        assert plain.left_out is not None and plain.tuning is not None
        y, identity = plain.y, Warped(base=plain.model.likelihood).adapted(Data(self.X, plain.y, self.weight))
        about = np.clip(plain.left_out.mean, y.min(), y.max())
        start = identity.start(y, about)
        if identity.misfit(y, about) - start.misfit(y, about) < max(_WORTHWHILE, _PROMISED_PER_ROW * len(y)):
            return None
        priors = {path: prior for path, prior in plain.priors.items() if path != "lam"}
        warped = self.trials.run(self._start(make, start, priors), **options)
        return warped if warped and warped.tuning and warped.tuning.loss < plain.tuning.loss - _WORTHWHILE else None

    def _bend(self, free: Candidate | None) -> Candidate | None:
        """The likeliest of a `free` candidate and of those that bend its inputs."""
        if free is None or len(self.y) < _ROWS_TO_BEND:
            return free
        # The other kernels see evened columns, so a lead of theirs may be owed to that.
        alike = (each for each in self.trials.found if type(each.model.likelihood) is type(free.model.likelihood))
        behind = max(alike, key=lambda each: each.log_evidence) is not free or self.designer.is_skewed(free.design)
        if behind and (evened := self.designer.evened(free.design)):
            free = self.trials.run(free.redesigned(evened), free) or free
        if (design := self.designer.warped(free.design)) is None:
            return free
        best, latest = free, free.redesigned(design)
        if self.trials.local(latest).promises("*.slopes") and (warped := self.trials.run(latest, best, **_BENDING)):
            best = latest = warped
        if (design := self.designer.mixed(latest.design, best is not free or free.design.bend is not None)) is not None:
            latest = latest.redesigned(design)
            if self.trials.local(latest).promises("*.mixing"):
                best = self.trials.run(latest, best, **_BENDING) or best
        return best

    def _vary_noise(self, lead: Candidate, least: float = 0.0) -> None:
        """Tried only if Kruskal and Wallis's statistic for the errors' sizes reaches `least` along some column."""
        X, sizes = bent(lead.design.bend, self.X), np.argsort(np.argsort(np.abs(self._standardised(lead))))
        if not (columns := [c for c in range(X.shape[1]) if c not in self.flags and np.ptp(X[:, c])]):
            return
        # Those along which the errors' ranks differ most between thirds.
        thirds = np.searchsorted([1 / 3, 2 / 3], [np.searchsorted(np.sort(X[:, c]), X[:, c]) / len(X) for c in columns])
        scores = [np.sum(np.bincount(t, sizes - sizes.mean()) ** 2 / np.bincount(t).clip(1)) for t in thirds]
        if 12 * max(scores) < least * len(X) ** 2:
            return
        chosen = sorted(np.array(columns)[np.argsort(scores)[-_MOST_NOISE_COLUMNS:]].tolist())
        noise, priors = self._noise(Gaussian(), Ramps.along(X, chosen))
        likelihood = lead.model.likelihood
        likelihood = noise if likelihood.predicts_latent else replace(likelihood, base=noise)
        start = Candidate(lead.design, replace(lead.model, likelihood=likelihood), lead.y, lead.priors | priors)
        if self.trials.local(start).promises("*.ratios"):
            self.trials.run(start, tol=0.5)

    def _standardised(self, candidate: Candidate) -> np.ndarray:
        model = candidate.model
        assert candidate.left_out is not None
        mean, variance, noise = held_latent(model, bent(candidate.design.bend, self.X), self.weight, candidate.left_out)
        return np.asarray((model.likelihood.targets(candidate.y) - mean) / np.sqrt(variance + noise))[:, 0]

    def _has_wild_rows(self, lead: Candidate) -> bool:
        """Whether some error is large beside y's spread, and beside the other errors with or without a warp."""
        sizes = [np.abs(self._standardised(candidate)) for candidate in (self.trials.found[0], lead)]
        typical = [np.median(size) / 0.6745 for size in (*sizes, np.abs(self.targets - np.median(self.targets)))]
        largest = sizes[0].max(), sizes[1].max(), np.abs(self.errors(lead)).max()
        return bool(np.all(largest > np.multiply(_WILD, typical)))
