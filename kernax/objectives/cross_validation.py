"""Cross-validation from one factorisation."""

import itertools
from typing import Any, ClassVar

import equinox as eqx
import numpy as np

from kernax.arrays import Array, concrete, xp
from kernax.model import Ridge
from kernax.model.stacked import Stack
from kernax.objectives.base import Objective
from kernax.objectives.scoring import Score, Scorer, ValidationLoss, score_field, stacked_score
from kernax.parameters import replace
from kernax.solvers.base import Folds, HeldOut, Job
from kernax.solvers.dual.validation import Derivatives, linearise_folds
from kernax.solvers.rows import Data


class CrossValidationLoss(ValidationLoss):
    """`LeaveOneOut` or `KFold` bound to data."""

    folds: Folds = None

    job: ClassVar[Job] = "held_out"

    def validated(self, model: Ridge, with_variance: bool) -> tuple[HeldOut, Data]:
        solver, problem = self.at(model)
        return solver.held_out(problem, self.folds), problem.data

    def linearised(self, model: Ridge) -> tuple[HeldOut, Derivatives]:
        return linearise_folds(*self.factoriser_at(model), self.folds)


def generalise(held_out: HeldOut, weight: Array) -> HeldOut:
    """Turn leave-one-out residuals and variances into GCV's, by giving every row the mean leverage."""
    precision = 1 / (held_out.variance * xp.where(weight > 0, weight, 1).astype(held_out.variance.dtype))
    ratio = precision / xp.mean(precision, where=weight > 0)
    return held_out._replace(residual=held_out.residual * ratio[:, None], variance=held_out.variance * ratio)


class GeneralisedLoss(CrossValidationLoss):
    """`GCV` bound to data."""

    continuous_in_weights: ClassVar[bool] = False

    def validated(self, model: Ridge, with_variance: bool) -> tuple[HeldOut, Data]:
        held_out, sites = super().validated(model, with_variance)
        return generalise(held_out, sites.weight), sites

    def linearised(self, model: Ridge) -> tuple[HeldOut, Derivatives]:
        (plain, derivatives), weight = super().linearised(model), self.problem.data.weight
        ratio = (general := generalise(plain, weight)).variance / plain.variance

        def chained(slopes: HeldOut, mixture: Array) -> tuple[Array, Array]:
            d_ratio = xp.sum(slopes.residual * plain.residual, axis=1) + slopes.variance * plain.variance
            d_ratio = d_ratio - xp.mean(d_ratio * ratio, where=weight > 0)
            d_variance = ratio * (slopes.variance - d_ratio / plain.variance) * (weight > 0)
            gradient, jacobian = derivatives(HeldOut(slopes.residual * ratio[:, None], d_variance), mixture)
            return gradient, jacobian * ratio[:, None]

        return general, chained


class LeaveOneOut(Objective):
    """The mean loss of predicting each row from all the others. The residual is αᵢ / [(K + λI)⁻¹]ᵢᵢ.

    `score` is as in `Holdout`.

    Examples:
        >>> import kernax as kx
        >>> float(kx.LeaveOneOut()(kx.Ridge(kx.RBF(), lam=1.0), [0.0, 0.0], [2.0, 2.0]).round(6))  # (2 − 1)²
        1.0
    """

    score: Score = score_field()

    def for_stack(self, stack: Stack) -> Objective:
        return KFold(groups=stack.points, score=stacked_score(self.score))

    def bind(self, model: Ridge, data: Data, output_shape: tuple[int, ...]) -> CrossValidationLoss:
        return CrossValidationLoss.of(model, data, Scorer.of(self.score, data, output_shape))


class GCV(Objective):
    """Generalised cross-validation: mean((y − ŷ)²) / (1 − tr(A)/n)², where ŷ = Ay. `score` is as in `Holdout`.

    Examples:
        >>> import kernax as kx
        >>> float(kx.GCV()(kx.Ridge(kx.RBF(), lam=1.0), [0.0, 0.0], [2.0, 2.0]).round(6))
        1.0
    """

    score: Score = score_field()

    def bind(self, model: Ridge, data: Data, output_shape: tuple[int, ...]) -> GeneralisedLoss:
        if not model.likelihood.is_plain:
            raise ValueError(f"GCV is for Gaussian noise. Under {type(model.likelihood).__name__}, use LeaveOneOut.")
        return GeneralisedLoss.of(model, data, Scorer.of(self.score, data, output_shape))


class KFold(Objective):
    """The mean loss, over all rows, of predicting each fold from the others. No fold is refitted.

    Args:
        k: A number of folds, or a scikit-learn splitter whose test sets partition the rows. With a number, the rows
            (or groups) are dealt into folds in a fixed random order. The default is 5, or with `groups` one fold each.
        groups: (n,) labels. Rows with the same label are held out together.
        score: As in `Holdout`.

    Examples:
        >>> import kernax as kx
        >>> loss = kx.KFold(groups=["a", "b"])
        >>> float(loss(kx.Ridge(kx.RBF(), lam=1.0), [0.0, 0.0], [2.0, 2.0]).round(6))
        1.0
    """

    k: Any = eqx.field(default=None, static=True)
    groups: Any = eqx.field(default=None, static=True, converter=lambda groups: _as_labels(groups))
    score: Score = score_field()

    @property
    def _is_splitter(self) -> bool:
        return hasattr(self.k, "split") and not isinstance(self.k, str | bytes)

    @property
    def pairs_copies(self) -> bool:
        return self.groups is None and not self._is_splitter

    def __check_init__(self) -> None:
        if not (self.k is None or self._is_splitter or (isinstance(self.k, int | np.integer) and self.k >= 2)):
            raise ValueError(f"k must be an integer of at least 2 or a scikit-learn splitter, got {self.k!r}.")

    def bind(self, model: Ridge, data: Data, output_shape: tuple[int, ...]) -> CrossValidationLoss:
        folds = self.folds(data, output_shape)
        if len(folds) < 2:
            raise ValueError("KFold needs at least two folds, but these groups or this splitter give one.")
        return CrossValidationLoss.of(model, data, Scorer.of(self.score, data, output_shape), _stacked(folds))

    def subset(self, index: np.ndarray) -> KFold:
        return self if self.groups is None else replace(self, groups=tuple(self.groups[row] for row in index))

    def with_fixed_folds(self, y: np.ndarray) -> KFold:
        return self if self.groups is None and not self._is_splitter else self._labelled(y)

    def _labelled(self, y: np.ndarray) -> KFold:
        labels = np.empty(len(y), int)
        for label, fold in enumerate(self.folds(*Data.checked(np.zeros(len(y)), y, None))):
            labels[fold] = label
        return KFold(groups=tuple(labels), score=self.score)

    def for_stack(self, stack: Stack) -> Objective:
        return replace(self._labelled(np.zeros(len(stack.measured.X))), score=stacked_score(self.score)).subset(
            stack.points
        )

    def rows_to_hold_out(self, data: Data, count: int, rng: np.random.Generator) -> np.ndarray:
        if self.groups is None and not self._is_splitter:
            return super().rows_to_hold_out(data, count, rng)
        # Whole folds, so that no group is on both sides.
        folds = self.folds(data, data.y.shape[1:] if data.y.shape[1] > 1 else ())
        folds = [fold[data.weight[fold] > 0] for fold in (folds[index] for index in rng.permutation(len(folds)))]
        # The largest goes last, where it is never taken.
        folds.append(folds.pop(int(np.argmax([len(fold) for fold in folds]))))
        needed = int(np.searchsorted(np.cumsum([len(fold) for fold in folds]), count)) + 1
        return np.sort(np.concatenate(folds[: min(needed, len(folds) - 1)]))

    def folds(self, data: Data, output_shape: tuple[int, ...]) -> list[np.ndarray]:
        """The row numbers of each fold."""
        rows = len(data.X)
        if self.groups is not None and len(self.groups) != rows:
            raise ValueError(f"groups has {len(self.groups)} labels, but X has {rows} rows.")
        if self._is_splitter:
            return _split(self.k, rows, concrete(data.y.reshape(rows, *output_shape)), self.groups)
        labels = np.arange(rows) if self.groups is None else np.unique(self.groups, return_inverse=True)[1]
        units = labels.max() + 1
        count = self.k or (5 if self.groups is None else units)
        if count > units:
            raise ValueError(f"k is {count}, but there are only {units} {'rows' if self.groups is None else 'groups'}.")
        fold = np.random.RandomState(0).permutation(units)[labels] % count
        return np.split(np.argsort(fold, kind="stable"), np.cumsum(np.bincount(fold))[:-1])


def _as_labels(groups: Any) -> tuple | None:
    if groups is None:
        return None
    if np.ndim(groups) != 1:
        raise ValueError(f"groups must have one label per row, got shape {np.shape(groups)}.")
    labels = tuple(np.asarray(groups).tolist())
    for row, label in enumerate(labels):
        if label is None or (label == label) is not True:
            raise ValueError(f"groups has a missing label at row {row}.")
    return labels


def _split(splitter: Any, rows: int, y: np.ndarray | None, groups: tuple | None) -> list[np.ndarray]:
    folds, complementary = [], True
    for train, test in splitter.split(np.zeros((rows, 1)), y, None if groups is None else np.array(groups)):
        folds.append(test)
        complementary &= len(train) + len(test) == rows
    if not complementary or not np.array_equal(np.sort(np.concatenate(folds)), np.arange(rows)):
        raise ValueError(
            f"k: {type(splitter).__name__} must test every row exactly once, and train on all the other rows. "
            "For other splits, use Holdout."
        )
    return folds


def _stacked(folds: list[np.ndarray]) -> Folds:
    """Stack folds of similar size, so that one large group does not make every small one as costly."""
    stacks, ordered = [], sorted(folds, key=len)
    for _, similar in itertools.groupby(
        ordered, key=lambda fold: (len(fold) // (len(ordered[0]) + 1) // 2).bit_length()
    ):
        members = list(similar)
        size = len(members[-1]) + (-len(members[-1]) % 16 if len(members[-1]) > 8 else 0)
        stacks.append(np.stack([np.pad(fold, (0, size - len(fold)), constant_values=-1) for fold in members]))
    return tuple(stacks)
