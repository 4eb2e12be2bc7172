"""The models that a regressor averages when its table is one column: the most probable structures, on y or log y."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import median_filter
from scipy.special import softmax

from kernax.engine import engine
from kernax.estimators.default_kernel import Design
from kernax.estimators.job import Chosen, Job
from kernax.estimators.outcome import Outcome
from kernax.estimators.predictor import Predictor
from kernax.estimators.regression_trials import RegressionTrials
from kernax.estimators.rows import Rows
from kernax.estimators.timeline import Timeline
from kernax.estimators.trials import Candidate
from kernax.likelihoods import Gaussian, Likelihood, Warped
from kernax.parameters import replace
from kernax.precision import entry_point
from kernax.solvers import planner
from kernax.solvers.rows import Data
from kernax.structure import doubt
from kernax.structure.explorer import Explorer
from kernax.structure.trial import Trial
from kernax.tuning.local import leave_out

# At this power a warp is a logarithm to three digits.
_LOG_POWER = 1e-3

_MOST_MEMBERS, _LEAST_SHARE = 4, 0.05

# No structure is the true one, so the odds between them count for only their root.
_TEMPERATURE = 2.0

# A scale of y is tried further if its start is within so many nats of the best.
_EXPLORED_NATS = 8.0

# How many times y's range a forecast may go beyond it. This only keeps an exponential finite.
_REACH = 1e30

# A spike is this many times the step between neighbours that one in ten exceeds, and at most this share of rows are.
_SPIKE, _MOST_SPIKES = 6.0, 0.02


class Scale(NamedTuple):
    """A fixed transform of y, with the search on it and the logarithm of its Jacobian there."""

    likelihood: Likelihood
    explorer: Explorer
    log_jacobian: float

    @property
    def score(self) -> float:
        return min((trial.score for trial in self.explorer.ranked()), default=np.inf) - self.log_jacobian


def _without_spikes(rows: Rows) -> Rows:
    """The rows, with next to no weight on the rare one that stands far above or below both its neighbours.

    Under normal noise, one such row would hide every pattern. It takes a neighbour's y, so as to set no prior.
    Of a positive y, it must stand out in logarithms too.
    """
    y, sizes = rows.y[order := np.argsort(rows.X[:, 0], kind="stable"), 0], []
    for values in (y, *([np.log(y)] if y.min() > 0 else [])):
        usual = np.quantile(np.abs(np.diff(values)), 0.9)
        sizes.append(np.abs(values - median_filter(values, 3, mode="nearest")) / (usual or np.inf))
    if not 0 < (spikes := np.min(sizes, axis=0) > _SPIKE).sum() <= max(1, _MOST_SPIKES * len(y)):
        return rows
    weight, tamed = rows.weight.copy(), rows.y.copy()
    tamed[order[spikes], 0] = median_filter(y, 3, mode="nearest")[spikes]
    weight[order[spikes]] /= (10 * sizes[0][spikes]) ** 2
    return rows._replace(y=tamed, weight=weight)


def _explore(scales: list[Scale]) -> None:
    """Search on the scale whose start is the likeliest, and on another only if the result is likelier there."""
    for scale in scales:
        scale.explorer.race(scale.explorer.moves.starts())
    lead, *others = sorted(scales, key=lambda scale: scale.score)
    close = [scale for scale in others if scale.score < lead.score + _EXPLORED_NATS]
    lead.explorer.explore(wide=False)
    for scale in close:
        scale.explorer.race(trial.structure for trial in lead.explorer.ranked()[:1])
        if scale.score < lead.score:
            scale.explorer.explore(wide=False)


def _ranked(scales: list[Scale]) -> list[tuple[float, Scale, Trial]]:
    found = [(trial.score - scale.log_jacobian, scale, trial) for scale in scales for trial in scale.explorer.ranked()]
    return sorted(found, key=lambda each: each[0])


def _judged(candidate: Candidate, scale: Scale, trial: Trial) -> Candidate:
    """With its held-out predictions, where the search has seen every row."""
    left_out = leave_out(trial.point.model, trial.setting.data, None, trial)
    return candidate._replace(
        left_out=left_out if left_out.is_finite else None, log_evidence=trial.log_evidence + scale.log_jacobian
    )


class Series:
    """The search for one output along one timeline."""

    def __init__(self, job: Job, timeline: Timeline, outcome: Outcome):
        self.job, self.timeline, self.outcome = job, timeline, outcome
        self.y = outcome.encode(job.rows.y, Gaussian())

    def _scale(self, likelihood: Likelihood) -> Scale:
        rows = self.job.rows
        explorer = self.timeline.explorer(
            Data(rows.X, np.asarray(likelihood.targets(self.y)), rows.weight), self.job.trials
        )
        jacobian = likelihood.log_jacobian(likelihood.inverse_link(explorer.moves.setting.data.y))
        return Scale(likelihood, explorer, float(np.sum(jacobian)))

    def _warps(self) -> list[Likelihood]:
        """The logarithm, if y is positive and varies enough for that to matter."""
        y, (low, high) = self.job.rows.y, np.quantile(self.y, [0.1, 0.9])
        if self.outcome.whole or not 0 < y.min() < 0.95 * y.max() or low == high:
            return []
        zero, least = self.outcome.encode(np.array([[0.0], [1e-6 * y.min()]]), Gaussian())[:, 0]
        centre, width = (2 * zero - low - high) / (high - low), 2 * (least - zero) / (high - low)
        return [Warped(power=_LOG_POWER, centre=centre, width=width, anchors=[low, high, 0.0])]

    @entry_point
    def _explore(self) -> list[tuple[float, Scale, Trial]]:
        """Each structure on each scale, with its score, the best first."""
        scales = list(map(self._scale, [Gaussian(), *self._warps()]))
        try:
            with engine(host=True):
                _explore(scales)
        except KeyboardInterrupt:
            for _, scale, trial in _ranked(scales)[:1]:
                tuning = dataclasses.replace(trial.result(), converged=False, message="Interrupted.")
                self.job.trials.current = self._candidate(scale, trial)._replace(tuning=tuning)
            raise
        return _ranked(scales)

    def _candidate(self, scale: Scale, trial: Trial) -> Candidate:
        model, priors = scale.explorer.moves.setting.model(structure := trial.structure)
        held = {"likelihood": None} if not scale.likelihood.is_plain else {}
        design = Design(
            self.timeline.words(structure), model.kernel, {p: v for p, v in priors.items() if p != "lam"}, is_found=True
        )
        y = self.outcome.encode(self.job.trials.rows.y, scale.likelihood)
        tuned = Candidate(design, replace(model, likelihood=scale.likelihood), y, {"lam": priors["lam"]} | held)
        return tuned._replace(tuning=trial.result())

    def chosen(self) -> tuple[list[Chosen], doubt.Doubt | None, np.ndarray]:
        """The members, the doubt about their forecasts, and their typical y ahead. No members if all fail."""
        job, trials = self.job, self.job.trials
        if not (found := self._explore()):
            return [], None, np.empty(0)
        scores, scales, ends = zip(*found[: 1 if job.is_large else _MOST_MEMBERS], strict=True)
        shares = softmax(-np.array(scores) / _TEMPERATURE)
        shares = shares[kept := shares >= _LEAST_SHARE] / shares[kept].sum()
        scales, ends = scales[: len(shares)], ends[: len(shares)]
        links = [scale.likelihood.inverse_link for scale in scales]
        with np.errstate(all="ignore"):
            widening, ahead = doubt.measure(ends, shares, links, self.timeline.axis, np.random.default_rng(trials.seed))
        ahead = self.outcome.decode(ahead, Gaussian())
        candidates = list(map(self._candidate, scales, ends, strict=True))
        trials.current = candidates[0]
        if len(trials.rows.X) > len(ends[0].setting.data.X):
            candidates = [trials.run(candidate, tol=0.5) or candidate for candidate in candidates]
        else:
            candidates = list(map(_judged, candidates, scales, ends, strict=True))
        search = RegressionTrials(trials, job.designer, self.outcome, trials.rows.y)
        if other := search.other_noise(candidates[0], plain_only=job.is_large):
            candidates, shares = [other], np.ones(1)
        if len(job.rows.X) > planner.MOST_EXACT_ROWS:
            candidates = [job.tune_on_all(candidates[0])]
        return list(map(Chosen, candidates, shares.tolist(), shares.tolist(), strict=True)), widening, ahead


def choose(regressor: Any, job: Job) -> list[Chosen]:
    """The regressor's members, or none if no structure can be fitted. It also suits the range of y to forecasts."""
    outcome = regressor.outcome_.reaching(_REACH)
    if regressor.time_column_ is not None:
        outcome = outcome.without_plateaus(job.rows.y[:, 0])
    if not outcome.whole:
        job.use(_without_spikes(job.rows))
    with job.searching():
        chosen, job.doubt, ahead = Series(job, job.timelines[0], outcome).chosen()
    on_logs = sum(each.share for each in chosen if "likelihood" in each.candidate.held)
    regressor.outcome_ = (
        outcome._replace(low=max(outcome.low, 0.0)) if on_logs > 0.5 else outcome.allowing(ahead, job.rows.y)
    )
    # The intervals' shape comes from the rows as they were weighed. The summary still names the spikes.
    predictor = Predictor(regressor, job.trials.rows)

    def calibrated(each: Chosen) -> Chosen:
        if (left_out := each.candidate.left_out) is None or job.is_large:
            return each
        held = predictor.held_forecast(each.candidate.model, None, left_out)
        return each._replace(calibration=predictor.scatter(held, is_whole=True))

    return list(map(calibrated, chosen))
