"""The kernels that the estimators try, with their priors."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kernax.estimators.bent import Bend, Bent
from kernax.estimators.effects import Effects
from kernax.estimators.screening import MANY_COLUMNS
from kernax.estimators.standardised import FLAG, NUMBER, Standardised
from kernax.estimators.table_laplacian import TableLaplacian
from kernax.estimators.table_matern import TableMatern
from kernax.kernels import Kernel, Product, Sum
from kernax.kernels.pieces import Pieces
from kernax.parameters import replace
from kernax.structure.terms import Structure
from kernax.tuning.priors import LogNormal, Normal

# The second term is added when there are this many rows, and this many for each of its lengthscales.
_ROWS_FOR_DETAIL, _ROWS_PER_LENGTHSCALE = 200, 25

# The pieces of a column's warp or effect, and the most columns that are bent.
_PIECES, _MOST_BENT = 12, 12

_SKEWED = 1.0

_EVENED = ", on columns of evened skew"


class Design(NamedTuple):
    """A kernel to tune, in words and with its priors, and the fixed `bend` of its inputs if there is one.

    A prior of None holds a value fixed. It `is_found` if a search gave it some of its terms.
    """

    words: str
    kernel: Kernel
    priors: dict
    bend: Bend | None = None
    is_found: bool = False

    def plus(self, structure: Structure, words: str) -> Design:
        """With the terms of a structure too."""
        kernel, priors = structure.after(self.kernel)
        own = {re.sub("^kernel", "kernel.terms.0", path): prior for path, prior in self.priors.items()}
        return Design(f"{words} + {self.words}", kernel, own | priors, self.bend, True)


class Designer:
    """Makes designs for the inputs X (n, d), of which those that are not `own` are too many to tell apart.

    Each takes the `variance` that the function is expected to have. Inputs that are `straight` are never bent.
    """

    def __init__(self, inputs: Standardised, own: np.ndarray, X: np.ndarray, straight: Sequence[int] = ()):
        self.found: list[tuple[Structure, str]] = []
        self.X, self.own, self.flags = X, own, np.flatnonzero(inputs.kinds == FLAG)
        self.categorical = tuple(np.flatnonzero(inputs.kinds != NUMBER).tolist())
        # Tight priors let many more columns have parameters of their own.
        self.tied = own | (len(own) <= MANY_COLUMNS)
        numbers = np.flatnonzero(self.tied & (inputs.kinds == NUMBER))
        self.curved = [c for c in numbers.tolist() if c not in straight and len(np.unique(X[:, c])) > 2]

    def add(self, structure: Structure, words: str) -> None:
        """Put terms that were found for a y of variance 1 into every design."""
        self.found.append((structure, words))

    def _with_found(self, design: Design, variance: float) -> Design:
        for structure, words in self.found:
            design = design.plus(structure.scaled(variance), words)
        return design

    def _groups(self, own: np.ndarray) -> tuple[tuple[int, ...], int]:
        groups = np.where(own, np.cumsum(own) - 1, own.sum())
        return tuple(groups.tolist()), int(groups.max()) + 1

    def _term(self, own: np.ndarray, variance: float, length: float, nu: float, sigma: float, path: str) -> Design:
        # Rows lie about √count apart, so the lengthscales that keep them correlated grow with it.
        groups, count = self._groups(own)
        shape = TableMatern(np.full(count, typical := length * np.sqrt(count)), nu, groups, self.categorical)
        priors = {f"{path}.*.value": LogNormal(variance, 3.0), f"{path}.*.lengthscale": LogNormal(typical, sigma)}
        return Design(f"Matérn-{2 * nu:.0f}/2", variance * shape, priors)

    def free(self, variance: float, detail: bool = True) -> Design:
        """A Matérn-5/2 under weak priors. With `detail` and enough rows, a Matérn-3/2 is added for local structure."""
        groups, count = self._groups(self.own)
        sharing = np.bincount(groups).max()
        each = "one lengthscale " + (f"shared by {sharing:,} columns" if sharing > 1 else "per column")
        if not detail or len(self.X) < max(_ROWS_FOR_DETAIL, _ROWS_PER_LENGTHSCALE * count):
            alone = self._term(self.own, variance, 2.0, 2.5, 2.0, "kernel")
            return self._with_found(alone._replace(words=f"{alone.words} with {each}"), variance)
        broad = self._term(self.own, variance, 2.0, 2.5, 2.0, "kernel.terms.0")
        fine = self._term(self.own, variance / 10, 0.5, 1.5, 2.0, "kernel.terms.1")
        words = f"{broad.words} + {fine.words} with {each}"
        return self._with_found(Design(words, broad.kernel + fine.kernel, broad.priors | fine.priors), variance)

    def additive(self, variance: float) -> Design:
        """One effect for each column, after evening out their skew."""
        return self._with_found(self._effects(variance, 0.3, 1.5), variance)

    def _effects(self, variance: float, share: float, sigma: float) -> Design:
        bend, (groups, count) = Bend.evening(self.X, self.curved, _PIECES), self._groups(self.tied)
        pieces = Pieces.between_quantiles(bend(self.X), self.curved, _PIECES).without_empty()
        kernel = Effects(pieces, groups, self.categorical, np.full(count, typical := share * variance / count))
        priors = {"*.variance": LogNormal(typical, sigma), "*.linear": LogNormal(1.0, 2.0)}
        return Design("additive effects", kernel, priors, bend)

    def shrunk(self, variance: float) -> Design:
        """Additive effects beside a Matérn-3/2 whose lengthscales are held close together, for few or noisy rows."""
        effects, joint = self._effects(variance, 0.1, 1.0), self._term(self.tied, variance, 2.0, 1.5, 0.5, "kernel")
        words = f"{joint.words} + {effects.words}"
        both = Design(words, Sum((joint.kernel, effects.kernel)), joint.priors | effects.priors, effects.bend)
        return self._with_found(both, variance)

    def forest_like(self, shrunk: Design, variance: float) -> Design:
        """A Laplacian kernel, whose columns count for as much as they do in a tuned `shrunk` design."""
        parts = list(shrunk.kernel.nested_kernels())
        joint = next(part for part in parts if isinstance(part, Product))
        effects = next(part for part in parts if isinstance(part, Effects))
        amplitude, sharpness = joint.column_sharpness(self.X.shape[1])
        sizes = np.sqrt(amplitude * sharpness + effects.column_variances() * (1 + effects.linear))
        kernel = variance * TableLaplacian(self.categorical, sizes / sizes.sum(), 3.0)
        priors = {"kernel.*.value": LogNormal(variance, 3.0), "kernel.*.lengthscale": LogNormal(3.0, 2.0)}
        return self._with_found(Design("Laplacian", kernel, priors, shrunk.bend), variance)

    def _most_telling(self, design: Design) -> list[int]:
        sharpness = design.kernel.column_sharpness(self.X.shape[1])[1]
        return sorted(sorted((c for c in self.curved if self.own[c]), key=lambda c: -sharpness[c])[:_MOST_BENT])

    def is_skewed(self, design: Design) -> bool:
        """Whether a column that matters to a tuned design has a long tail."""
        gaps = (X := self.X[:, self._most_telling(design)]) - X.mean(axis=0)
        return bool(np.any(np.abs(np.mean(gaps**3, axis=0)) > _SKEWED * X.std(axis=0) ** 3))

    def evened(self, design: Design) -> Design | None:
        """A tuned `free` design on columns whose skew is evened out; None if none can be."""
        if not (columns := self._most_telling(design)):
            return None
        return design._replace(words=design.words + _EVENED, bend=Bend.evening(self.X, columns, _PIECES))

    def warped(self, design: Design) -> Design | None:
        """A tuned `free` or `evened` design with a learned warp of the columns that matter most; None if none can."""
        if not (columns := self._most_telling(design)):
            return None
        pieces = Pieces.between_quantiles(self.X, columns, _PIECES).without_empty()
        bend = design.bend or Bend(np.ones(len(pieces.columns)), None, pieces)
        priors = {path.replace("kernel", "kernel.kernel", 1): prior for path, prior in design.priors.items()}
        words = design.words.removesuffix(_EVENED) + ", on warped columns"
        return Design(
            words, Bent(design.kernel, bend), priors | {"*.slopes": LogNormal(bend.slopes, 0.6)}, None, design.is_found
        )

    def mixed(self, design: Design, keep_warps: bool) -> Design | None:
        """A `warped` design that learns directions among those columns, too or instead; None if there is only one."""
        bend = design.kernel.bend  # type: ignore[attr-defined]
        if (count := len(bend.columns)) < 2:
            return None
        bend = replace(bend, slopes=bend.slopes if keep_warps else None, mixing=np.zeros((count, count)))
        priors = {path: prior for path, prior in design.priors.items() if keep_warps or path != "*.slopes"}
        words = design.words + " and" if keep_warps else design.words.removesuffix(" warped columns")
        return Design(
            f"{words} learned directions",
            replace(design.kernel, bend=bend),
            priors | {"*.mixing": Normal(0.15)},
            None,
            design.is_found,
        )
