"""Classification from a raw table."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
from scipy.special import expit, logsumexp, ndtri
from sklearn.base import ClassifierMixin
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from kernax.checks import as_numbers, as_weights, require_at_most
from kernax.device import require_memory
from kernax.estimators import diagnosis, stacking
from kernax.estimators.base import SAMPLE_ROWS, TunedEstimator
from kernax.estimators.class_scores import held_out_scores, per_class, scores
from kernax.estimators.job import Chosen, Job
from kernax.estimators.member import Member
from kernax.estimators.rows import Rows, merge_repeats, moments, repeats_are_observations
from kernax.estimators.softmax import Softmax, fit_softmax
from kernax.estimators.summary import Summary
from kernax.estimators.table import is_missing
from kernax.estimators.trials import Candidate
from kernax.estimators.validation import group_codes, require_fitted, require_targets
from kernax.kernels import Kernel
from kernax.likelihoods import Bernoulli, Categorical, Gaussian, Likelihood
from kernax.likelihoods.categorical import MOST_CLASSES
from kernax.objectives import KFold, LeaveOneOut, Objective
from kernax.solvers import Solver

# The arrays with an entry for each row and class that a fit holds at once.
_COPIES = 4

# Laplace's approximation takes tens of solves for each class, where least squares takes one for all.
_MOST_LAPLACE_CLASSES = 8

# The variance that logits are expected to have.
_LOGIT_VARIANCE = 4.0

# The typical sharpness for least-squares scores, and how much more a likelihood's own probabilities are trusted.
_TYPICAL_SHARPNESS, _TRUST = 4.0, 25.0


class KernelClassifier(ClassifierMixin, TunedEstimator):
    """Gaussian-process classification from a raw table, with calibrated probabilities.

    With no options it tunes a few kernels under `Bernoulli` or `Categorical`, and for more than two classes also
    regresses their 0/1 indicators. It averages their probabilities by log loss that tuning has not flattered.
    With over eight classes, or given an `objective` or a `solver`, it only regresses the indicators, by default on
    `LeaveOneOut()`. Each model gives p = softmax(a · scores + b), with a and b fitted to its held-out scores.

    It takes the tables and arguments that `KernelRegressor` takes, except `likelihood`.

    Args:
        class_weight: "balanced", or {label: weight}. The probabilities are then those of the reweighted classes.

    Attributes:
        classes_: The labels, (k,), in the order of `predict_proba`'s columns.
        members_, fit_, tuning_: As in `KernelRegressor`.

    Examples:
        >>> X = np.random.default_rng(0).uniform(0, 1000, (60, 2))
        >>> model = KernelClassifier().fit(X, np.where(X[:, 0] > 500, "high", "low"))
        >>> model.predict([[900.0, 500.0], [100.0, 500.0]]).tolist()
        ['high', 'low']
    """

    # A leave-one-out gradient costs two of the likelihood's.
    _max_rows = 4096

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        class_weight: dict | str | None = None,
        objective: Objective | Callable | None = None,
        solver: Solver | None = None,
        frozen: str | Iterable[str] = (),
        progress: bool = True,
        random_state: int | np.random.RandomState | None = 0,
    ):
        options = {"objective": objective, "solver": solver, "frozen": frozen, "progress": progress}
        super().__init__(kernel, random_state=random_state, **options)  # type: ignore[arg-type]
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Fit to X (n, d) and labels y (n,). Rows with the same label in `groups` (n,) are held out together."""
        table = self._read_training_table(X, y=y, sample_weight=sample_weight, groups=groups)
        require_targets(self, y)
        self.classes_, codes = np.unique(_labels(y, len(table)), return_inverse=True)
        job = f"Classifying {len(table):,} rows into {len(self.classes_):,} classes"
        require_memory(_COPIES * 8 * len(table) * len(self.classes_), job, "Merge rare classes, or use fewer rows.")
        weight = np.asarray(as_weights(sample_weight, len(table)), float)
        weight = weight * self._class_weights(codes, weight)
        table = self._without_row_index(table, codes)
        # Leaving out one class's rows at an x while another's stay would make every such x look unpredictable.
        rows = merge_repeats(table, self._indicators(codes), weight, group_codes(groups, len(table)), same_y=False)
        mixed = np.any((rows.y > 1e-12) & (rows.y < 1 - 1e-12), axis=1).sum()
        self.counts_repeats_ = repeats_are_observations(
            rows.X, int(mixed), int(np.sum(rows.weight > rows.weight.min()))
        )
        one = min(float(weight[weight > 0].mean()), 1.0) if self.counts_repeats_ else float(rows.weight.mean())
        self.mean_weight_ = one
        self._fit_rows(rows, codes)
        return self

    def _fit_rows(self, rows: Rows, y: np.ndarray) -> None:
        # Probabilities need no error bars.
        self._fit(rows, y, self.mean_weight_, ("scale",))

    def _judge_forecast(self, later: Rows, levels: list[np.ndarray]) -> tuple[Any, Any, Any]:
        classes = len(self.classes_)
        logs = self._map_rows(lambda _, X: self._log_probabilities(X), self._with_group_column(later.X))
        right, simple = per_class(later.y, classes), per_class(np.array(levels), classes).argmax(axis=1)
        own = later.mean(right[np.arange(len(right)), logs.argmax(axis=1)])
        return float(1 - own), float(1 - later.mean(right[:, simple]).max()), None

    def _class_weights(self, codes: np.ndarray, weight: np.ndarray) -> np.ndarray:
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            totals = np.bincount(codes, weight)
            return (weight.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, 1))[codes]
        if not isinstance(self.class_weight, dict | None):
            raise ValueError(f'class_weight must be None, "balanced" or a dict, got {self.class_weight!r}.')
        labels, named = set(self.classes_.tolist()), set(self.class_weight or ())
        # A fold of cross-validation may lack a class, so a further name is a slip only if some class has none.
        if named - labels and labels - named:
            raise ValueError(f"class_weight names {list(named - labels)}, but y has {self.classes_.tolist()}.")
        return np.array([(self.class_weight or {}).get(label, 1.0) for label in self.classes_.tolist()])[codes]

    def _indicators(self, codes: np.ndarray) -> np.ndarray:
        """(n, k), or for two classes the second's alone."""
        indicators = (codes[:, None] == np.arange(len(self.classes_))).astype(float)
        return indicators[:, 1:] if len(self.classes_) == 2 else indicators

    def _encode_targets(self, y: np.ndarray, likelihood: Likelihood) -> np.ndarray:
        matches = y[:, :1] == self.classes_.astype(object)
        if y.shape[1] != 1 or not matches.any(axis=1).all():
            raise ValueError("y_val must be one column of labels that occur in y.")
        return self._indicators(matches.argmax(axis=1))

    def _choose(self, job: Job) -> list[Chosen]:
        job.find_terms()
        rows, classes = job.trials.rows, len(self.classes_)
        likelihood = Bernoulli() if classes == 2 else Categorical(classes)
        # An unpenalised mean has no mode unless every class occurs.
        by_laplace = 1 < classes <= _MOST_LAPLACE_CLASSES and per_class(rows.y, classes).any(axis=0).all()
        if not by_laplace or self.objective is not None or self.solver is not None:
            return [Chosen(self._by_least_squares(job))]
        designs = [job.design(_LOGIT_VARIANCE, detail=False)]
        if not job.is_steered:
            designs += [job.designer.shrunk(_LOGIT_VARIANCE), job.designer.additive(_LOGIT_VARIANCE)]
        for design in designs:
            starts = None if job.is_steered or rows.X.shape[1] == 1 else 0
            job.trials.run(Candidate.of(design, likelihood, rows.y, _LOGIT_VARIANCE), starts=starts, tol=0.3)
        if classes > 2 and not job.is_steered:
            job.trials.run(self._least_squares_start(job), starts=None)
        if not (found := job.trials.found):
            return [Chosen(self._by_least_squares(job))]
        held = [self._held_out_scores(rows, candidate.model, candidate.left_out) for candidate in found]
        softmaxes = [self._softmax(candidate.model, *pair) for candidate, pair in zip(found, held, strict=True)]
        counts = held[0][1]
        logs = [softmax.log_probabilities(own)[counts > 0] for softmax, (own, _) in zip(softmaxes, held, strict=True)]
        shares = stacking.by_log_loss(np.exp(np.transpose(logs)), counts[counts > 0])
        if not job.is_large:
            return [
                each
                for each in map(Chosen, found, shares.tolist(), shares.tolist(), softmaxes, strict=True)
                if each.share
            ]
        best = found[int(shares.argmax())]
        return [
            Chosen(self._by_least_squares(job))
            if best.model.likelihood.is_plain
            else Chosen(best, 1.0, 1.0, softmaxes[shares.argmax()])
        ]

    def _least_squares_start(self, job: Job) -> Candidate:
        variance = float(np.mean(moments(job.rows.y, job.rows.weight)[1] ** 2)) or 1.0
        start = Candidate.of(job.design(variance, detail=False), Gaussian(), job.trials.rows.y, variance)
        return start._replace(priors=start.priors if self.kernel is None else {})

    def _by_least_squares(self, job: Job) -> Candidate:
        start, objective = self._least_squares_start(job), LeaveOneOut() if job.rows.groups is None else KFold()
        return job.tune_as_told(start, objective) if np.ptp(job.rows.y, axis=0).any() else start

    def _held_out_scores(self, rows: Rows, model: Any, left_out: Any) -> tuple[np.ndarray, np.ndarray]:
        one = 1.0 if self.counts_repeats_ else 1 / max(self.mean_weight_, 1)
        return held_out_scores(model, rows, left_out, len(self.classes_), one, self.counts_repeats_)

    def _softmax(self, model: Any, held: np.ndarray, counts: np.ndarray) -> Softmax:
        counts = counts if self.counts_repeats_ else counts * len(counts) / (counts.sum() or 1)
        return fit_softmax(held, counts, *((_TYPICAL_SHARPNESS, 1.0) if model.likelihood.is_plain else (1.0, _TRUST)))

    def _finish(self, chosen: list[Chosen], rows: Rows) -> None:
        super()._finish(chosen, rows)
        for member in filter(lambda member: member.calibration is None, self.members_):
            held = self._held_out_scores(self.sample_, member.fit.model, self._left_out(member))
            member.calibration = self._softmax(member.fit.model, *held)

    def _scores(self, member: Member, X: np.ndarray) -> np.ndarray:
        # Past the sample's size, variances would cost more than the fit, and are small wherever there is data.
        certain = member.fit.model.likelihood.is_plain or self.fitted_rows_ > SAMPLE_ROWS
        latent = member.typical_latent(X, 0.0) if certain else member.latent(X, np.ones(len(X)))
        return scores(member.fit.model.likelihood, latent, len(self.classes_))

    def _mixed(self, own_scores: Iterable[np.ndarray]) -> np.ndarray:
        """The log probabilities (m, k), from each member's scores."""
        pairs = zip(self.members_, own_scores, strict=True)
        return logsumexp(
            [np.log(member.share) + member.calibration.log_probabilities(own) for member, own in pairs], axis=0
        )

    def _log_probabilities(self, X: np.ndarray) -> np.ndarray:
        return self._mixed(self._scores(member, X) for member in self.members_)

    def _response(self, X: np.ndarray) -> np.ndarray:
        """The prediction at encoded inputs, on the scale of the sampled y."""
        if len(self.members_) == 1 and self.fit_.model.likelihood.is_plain:
            return self.members_[0].mean(X)
        classes = len(self.classes_)
        own = (scores(each.fit.model.likelihood, each.typical_latent(X, 0.0), classes) for each in self.members_)
        return np.exp(self._mixed(own))[:, int(classes == 2) :]

    def _with_band(self, table: np.ndarray, X: np.ndarray, level: float | None, noise: bool) -> tuple[np.ndarray, Any]:
        logs, lead = self._log_probabilities(X), self.members_[0]
        odds = logs - np.log1p(-np.exp(logs).clip(max=1 - 1e-15))
        shown = slice(int(len(self.classes_) == 2), None)
        if level is None:
            return np.exp(logs)[:, shown], None
        # The doubt about each class's own score, on the scale of its log odds.
        half = ndtri((1 + level) / 2) * lead.calibration.sharpness * np.sqrt(lead.latent(X, np.ones(len(X))).variance)
        return np.exp(logs)[:, shown], expit([odds - half, odds + half])[..., shown]

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return self._map_rows(lambda _, X: self._log_probabilities(X), self._read(X))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability at each row of X (m, d), as (m, k)."""
        return np.exp(self.predict_log_proba(X))

    def decision_function(self, X: Any) -> np.ndarray:
        """Logits, (m, k); for two classes, the log odds of the second, (m,)."""
        table, lead = self._read(X), self.members_[0]
        if len(self.members_) == 1:
            logits = self._map_rows(lambda _, X: lead.calibration.logits(self._scores(lead, X)), table)
        else:
            logits = self._map_rows(lambda _, X: self._log_probabilities(X), table)
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label at each row of X (m, d), as (m,)."""
        best = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[best]

    def summary(self) -> Summary:
        """What was learned and whether to trust it. Print it, or show it in a notebook."""
        require_fitted(self, "members_")
        held = [self._held_out_scores(self.sample_, each.fit.model, self._left_out(each)) for each in self.members_]
        if not all(len(counts) for _, counts in held):
            return diagnosis.of_classifier(self, np.empty(0), np.empty(0))
        return diagnosis.of_classifier(self, self._mixed(own for own, _ in held), held[0][1])


def _labels(y: Any, rows: int) -> np.ndarray:
    # NumPy would turn a NaN in a list of strings into the label "nan".
    given = np.array(y, object) if isinstance(y, list | tuple) else y
    labels = column_or_1d(np.asarray(y), warn=True)
    if len(labels) != rows:
        raise ValueError(f"y has {len(labels)} rows, but X has {rows}.")
    if labels.dtype.kind == "f":
        as_numbers(labels, "y")
    # The checks below take seconds on a million classes. Fractions are left for them to name as a regression target.
    if labels.dtype.kind != "f" or not np.any(labels % 1):
        names = map(str, labels) if labels.dtype == object else labels.tolist()
        require_at_most(len(set(names)), MOST_CLASSES, "The number of classes")
    if labels.dtype.kind in "OU" and any(missing := list(map(is_missing, np.asarray(given).ravel().tolist()))):
        raise ValueError(f"y contains NaN or a missing label at row {missing.index(True)}.")
    check_classification_targets(labels)
    return labels
