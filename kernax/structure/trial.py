"""One structure on its way to its optimum, and how probable it is."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from kernax.kernels import Constant
from kernax.model import Ridge
from kernax.solvers import Cholesky
from kernax.solvers.rows import Data
from kernax.solvers.weights import HEAVY_RATIO, light_weight
from kernax.structure.bases import SIGMA
from kernax.structure.terms import Structure
from kernax.tuning.local import Local
from kernax.tuning.newton import descend, promised_gain
from kernax.tuning.priors import LogNormal
from kernax.tuning.result import TuneResult

# The variance of the constant term, over y's. With it the likelihood integrates the mean out, and no term is rewarded
# for leaving the level certain.
_LEVEL = 4.0

# A descent may gain this many times what its curvature foretells.
_OPTIMISM = 2.0

_TOL, _MOST_STEPS = 0.1, 40

# The share of the steps between neighbours that is typically noise.
_NOISE_SHARE = 0.3


class Setting:
    """The rows that structures are tried on, and the size of y.

    Attributes:
        variance: y's, as a mean over the outputs.
        output: The one from which starts are guessed.
        scale: Each output's variance over that.
        roughness: Half the mean squared step between neighbouring rows, over the variance: 1 for noise.
    """

    def __init__(self, data: Data, tick: Callable[[], Any], mean: str = "constant"):
        # Weights that are further apart than this would leave the likelihood without its curvature.
        data = data._replace(weight=np.minimum(data.weight, HEAVY_RATIO * light_weight(np.asarray(data.weight))))
        self.data, self.report, self.evaluations = data, tick, 0
        self.mean, sizes = mean, np.mean(data.y**2, axis=0) if mean == "zero" else (data.y - data.y[0]).var(axis=0)
        self.output = int(sizes.argmax())
        self.variance = float(sizes.mean()) or 1.0
        self.scale = np.where(sizes > 0, sizes / self.variance, 1.0).squeeze()
        steps = (np.diff(data.y[np.argsort(x, kind="stable")] / np.sqrt(self.scale), axis=0) for x in data.X.T)
        self.roughness = float(np.clip(min(np.mean(step**2) for step in steps) / 2 / self.variance, 1e-8, 1))
        self.noise = LogNormal(_NOISE_SHARE * self.roughness * self.variance * np.median(data.weight), SIGMA)

    def tick(self) -> None:
        self.evaluations += 1
        self.report()

    def model(self, structure: Structure) -> tuple[Ridge, dict[str, LogNormal | None]]:
        """A structure's model, and its priors by path. None holds a value fixed."""
        kernel, priors = structure.after(Constant(_LEVEL * self.variance * (self.mean != "zero")))
        model = Ridge(kernel, structure.lam, self.mean, Cholesky(), self.scale)
        return model, priors | {"kernel.terms.0.value": None, "lam": self.noise}


def held_and_priors(priors: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """The paths whose prior is None, and the other priors."""
    return [path for path in priors if priors[path] is None], {
        p: prior for p, prior in priors.items() if prior is not None
    }


class Trial(Local):
    """A descent that is taken a step at a time.

    Attributes:
        score: −log p(y, structure), with the parameters integrated out by Laplace's approximation.
        hope: The least score that the descent may still reach.
    """

    def __init__(self, setting: Setting, structure: Structure):
        model, priors = setting.model(structure)
        held, priors = held_and_priors(priors)
        super().__init__(model, setting.data, priors, held, tick=setting.tick)
        self.start, self.steps = structure, 0
        self._descent, self.finished = descend(self.evaluator, self.point, _TOL), not np.isfinite(self.point.value)
        self.setting, self.outcome = setting, cast(tuple[bool, str] | None, None)
        self._judge(0.0)

    @property
    def structure(self) -> Structure:
        """With its values so far."""
        return self.start.tuned(self.point.model.kernel.additive_terms()[1:], self.point.model.lam)

    def advance(self) -> None:
        """Take one step."""
        before, self.steps = self.point, self.steps + 1
        try:
            self.move_to(next(self._descent))
        except StopIteration as stop:
            self.outcome = stop.value
        self.finished = self.outcome is not None or self.steps >= _MOST_STEPS
        self._judge(before.value - self.point.value)

    def result(self) -> TuneResult:
        """As `tune` would give it, without the path."""
        (model, loss), rows = self.point[1:3], len(self.setting.data.X)
        outcome = self.outcome or (False, "The search moved on.")
        return TuneResult(
            model, loss, "MarginalLikelihood", rows, *outcome, np.array([loss]), {}, self.setting.evaluations
        )

    def doubt(self, term: int) -> float:
        """The standard deviation of the logarithm of a term's variance."""
        slot = self.space.slot(f"kernel.terms.{term + 1}.factors.0.value")
        return np.inf if slot is None else float(self.covariance[slot.start, slot.start] ** 0.5)

    def _judge(self, gained: float) -> None:
        self.score = self.hope = self.start.cost - self.log_evidence
        if not self.finished:
            self.hope -= _OPTIMISM * max(promised_gain(self.space, self.point), gained) + 1
