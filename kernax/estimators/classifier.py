"""Classification from a raw table."""

from typing import Any, Self

import numpy as np
from scipy.special import log_softmax, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from kernax.checks import as_numbers, require_at_most
from kernax.device import require_memory
from kernax.estimators import diagnosis
from kernax.estimators.base import TunedEstimator
from kernax.estimators.rows import Rows, merge_repeats
from kernax.estimators.softmax import fit_softmax
from kernax.estimators.summary import Summary
from kernax.estimators.table import is_missing
from kernax.estimators.validation import require_fitted, require_targets
from kernax.objectives import LeaveOneOut, Objective

# The limit on classes, and the arrays with an entry for each row and class that a fit holds at once.
_MOST_CLASSES, _COPIES = 10_000, 4


class KernelClassifier(ClassifierMixin, TunedEstimator):
    """Kernel ridge classification from a raw table, with calibrated probabilities.

    It regresses the classes' 0/1 indicators with one factorisation, tunes on their leave-one-out squared error, and
    gives p = softmax(a · scores + b), with a and b fitted to the leave-one-out scores.

    It takes the tables and arguments that `KernelRegressor` takes. The default objective is `LeaveOneOut()`.

    Attributes:
        classes_: The labels, (k,), in the order of `predict_proba`'s columns.
        fit_: The core's `Fit`, on the encoded inputs.
        tuning_: The `TuneResult`, or None if there is one class.

    Example:
        >>> X = np.random.default_rng(0).uniform(0, 1000, (60, 2))
        >>> model = KernelClassifier().fit(X, np.where(X[:, 0] > 500, "high", "low"))
        >>> model.predict([[900.0, 500.0], [100.0, 500.0]]).tolist()
        ['high', 'low']
    """

    # A leave-one-out gradient costs two of the likelihood's.
    _max_rows, _detail = 4096, False
    # Probabilities need no error bars.
    _frozen = ("scale",)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X (n, d) and labels y (n,)."""
        table = self._read_training_table(X)
        require_targets(self, y)
        self.classes_, codes = np.unique(_labels(y, len(table)), return_inverse=True)
        require_at_most(len(self.classes_), _MOST_CLASSES, "The number of classes")
        job = f"Classifying {len(table):,} rows into {len(self.classes_):,} classes"
        require_memory(_COPIES * 8 * len(table) * len(self.classes_), job, "Merge rare classes, or use fewer rows.")
        # Leaving out one class's rows at an x while another's stay would make every such x look unpredictable.
        self._fit(merge_repeats(table, self._indicators(codes), sample_weight, same_y=False), codes)
        return self

    def _default_objective(self, rows: Rows) -> Objective:
        return LeaveOneOut()

    def _indicators(self, codes: np.ndarray) -> np.ndarray:
        """(n, k), or for two classes the second's alone."""
        indicators = (codes[:, None] == np.arange(len(self.classes_))).astype(float)
        return indicators[:, 1:] if len(self.classes_) == 2 else indicators

    def _per_class(self, outputs: np.ndarray) -> np.ndarray:
        return np.hstack([1 - outputs, outputs]) if len(self.classes_) == 2 else outputs

    def _encode_targets(self, y: np.ndarray) -> np.ndarray:
        matches = y[:, :1] == self.classes_.astype(object)
        if y.shape[1] != 1 or not matches.any(axis=1).all():
            raise ValueError("y_val must be one column of labels that occur in y.")
        return self._indicators(matches.argmax(axis=1))

    def _held_out_scores(self) -> tuple[np.ndarray, np.ndarray]:
        """Scores (h, k) for observations that were left out, and each one's weight under its class (h, k)."""
        left_out, rows = self._leave_one_out(), self.sample_
        shares = self._per_class(rows.y)
        if left_out is None:
            return shares[:0], shares[:0]
        row, label = np.nonzero(shares > 1e-12)
        own, share, weight = np.eye(shares.shape[1])[label], shares[row, label], rows.weight[row]
        elsewhere = self._per_class(rows.y - left_out.residual)[row]
        # Rows that agree may be copies, and leave together. Classes that differ at one x are separate observations,
        # so one leaves and the others pull the score towards their mean.
        leaving = np.where(share < 1 - 1e-12, np.minimum(share * weight, 1 / max(self.mean_weight_, 1)), weight)
        signal = np.maximum(left_out.variance[row] / self.fit_.model.lam - 1 / weight, 0)
        pull = weight[:, None] * (shares[row] - elsewhere) - leaving[:, None] * (own - elsewhere)
        scores = elsewhere + (signal / (1 + signal * (weight - leaving)))[:, None] * pull
        return scores, own * (share * weight)[:, None]

    def _calibrate(self) -> None:
        scores, counts = self._held_out_scores()
        self.sharpness_, self.offsets_ = fit_softmax(scores, counts * len(counts) / (counts.sum() or 1))

    def _logits(self, outputs: np.ndarray) -> np.ndarray:
        return self.sharpness_ * outputs + self.offsets_

    def _predict_logits(self, X: Any) -> np.ndarray:
        return self._map_rows(lambda Z: self._logits(self._per_class(np.asarray(self.fit_.predict(Z)))), X)

    def decision_function(self, X: Any) -> np.ndarray:
        """The logits, (m, k); for two classes, the log odds of the second, (m,)."""
        logits = self._predict_logits(X)
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability at each row of X (m, d), as (m, k)."""
        return softmax(self._predict_logits(X), axis=1)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return log_softmax(self._predict_logits(X), axis=1)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label at each row of X (m, d), as (m,)."""
        best = self._predict_logits(X).argmax(axis=1)
        return self.classes_[best]

    def summary(self) -> Summary:
        """What was learned and whether to trust it. Print it, or show it in a notebook."""
        require_fitted(self, "fit_")
        scores, counts = self._held_out_scores()
        return diagnosis.of_classifier(self, log_softmax(self._logits(scores), axis=1), counts)


def _labels(y: Any, rows: int) -> np.ndarray:
    # NumPy would turn a NaN in a list of strings into the label "nan".
    given = np.array(y, object) if isinstance(y, list | tuple) else y
    labels = column_or_1d(np.asarray(y), warn=True)
    if len(labels) != rows:
        raise ValueError(f"y has {len(labels)} rows, but X has {rows}.")
    if labels.dtype.kind == "f":
        as_numbers(labels, "y")
    if labels.dtype.kind in "OU" and any(missing := list(map(is_missing, np.asarray(given).ravel().tolist()))):
        raise ValueError(f"y contains NaN or a missing label at row {missing.index(True)}.")
    check_classification_targets(labels)
    return labels
