"""Tuning candidate models on the same rows, and judging each by predictions that its tuning has not flattered."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernax.estimators.bent import Bent
from kernax.estimators.default_kernel import Design
from kernax.estimators.member import bent
from kernax.estimators.rows import Rows
from kernax.likelihoods import Likelihood
from kernax.model import Ridge
from kernax.parameters import replace
from kernax.precision import entry_point
from kernax.solvers import SolverError
from kernax.solvers.rows import Data
from kernax.structure.trial import held_and_priors
from kernax.tuning import LogNormal, TuneResult, TuningInterrupted, tune
from kernax.tuning.local import LeftOut, Local, leave_out

# Candidates are tried on at most this many rows, where nothing need be compiled.
TRIAL_ROWS = 1999

# A candidate is one of several that are averaged, so its last fractions of a nat are not worth their time.
_TOL = 0.1

# The most that one piece may change the noise's variance. Rows that y fits exactly would take it to 0.
_MOST_RATIO = 1e4


class Candidate(NamedTuple):
    """A model of the targets y (n, t), with the design that it came from and any further `priors`."""

    design: Design
    model: Ridge
    y: np.ndarray
    priors: dict
    tuning: TuneResult | None = None
    left_out: LeftOut | None = None
    log_evidence: float = -np.inf

    @staticmethod
    def of(
        design: Design, likelihood: Likelihood, y: np.ndarray, variance: float, priors: dict | None = None
    ) -> Candidate:
        """A start, where the working targets have this `variance`."""
        lam = 0.1 * variance if likelihood.has_noise else 1.0
        noise = {"lam": LogNormal(lam, 4.0)} if likelihood.has_noise else {}
        return Candidate(
            design, Ridge(design.kernel, lam, "constant", likelihood=likelihood), y, noise | (priors or {})
        )

    @property
    def all_priors(self) -> dict:
        return held_and_priors(self.design.priors | self.priors)[1]

    @property
    def held(self) -> list[str]:
        """The paths of its fixed values."""
        return held_and_priors(self.design.priors | self.priors)[0]

    def options(self, given: dict) -> dict:
        """`tune`'s options with its priors and fixed values. Terms that a search found need no screening."""
        given = given | {"priors": self.all_priors, "frozen": [*given.get("frozen", ()), *self.held]}
        return given | {"starts": 0} if self.design.is_found else given

    def tuned(self, result: TuneResult) -> Candidate:
        """The candidate at the end of this tuning."""
        design = self.design._replace(kernel=result.model.kernel)
        return self._replace(design=design, model=result.model, tuning=result, left_out=None)

    def with_lam(self, lam: float | None) -> Candidate:
        """With this λ, if it is known."""
        return self if lam is None else self._replace(model=replace(self.model, lam=np.array(lam)))

    def redesigned(self, design: Design) -> Candidate:
        """A start with another kernel."""
        return Candidate(design, replace(self.model, kernel=design.kernel), self.y, self.priors)

    def with_fixed_bend(self) -> Candidate:
        """The same model, with a bend that was tuned moved out of the kernel and on to the inputs."""
        if not isinstance(kernel := self.model.kernel, Bent):
            return self
        priors = {
            p.replace("kernel.", "", 1): prior for p, prior in self.design.priors.items() if p.startswith("kernel.")
        }
        design = self.design._replace(kernel=kernel.kernel, priors=priors, bend=kernel.bend)
        return self._replace(design=design, model=replace(self.model, kernel=kernel.kernel))


class Trials:
    """Tunes candidates on `rows`, and keeps those that can be judged in `found`. `current` is the latest model."""

    def __init__(self, rows: Rows, frozen: Sequence[str], progress: bool, seed: int):
        self.rows, self.frozen, self.progress, self.seed = rows, list(frozen), progress, seed
        self.found: list[Candidate] = []
        self.current: Candidate | None = None
        self.tick: Callable[[], Any] = lambda: None

    @entry_point
    def observed(self, candidate: Candidate) -> tuple[Ridge, Data]:
        """Its model and its rows, checked."""
        return candidate.model.observing(bent(candidate.design.bend, self.rows.X), candidate.y, self.rows.weight)[:2]

    def local(self, candidate: Candidate, **options: Any) -> Local:
        """The likelihood's expansion about a candidate."""
        return Local(*self.observed(candidate), candidate.all_priors, [*self.frozen, *candidate.held], **options)

    def run(self, candidate: Candidate, rival: Candidate | None = None, **options: Any) -> Candidate | None:
        """The candidate tuned, from its own values unless `starts` says otherwise; None if it fails.

        It is also None unless its evidence, which allows for its number of parameters, beats that of a `rival`.
        """
        model, data = self.observed(candidate)
        options = {
            "starts": 0,
            "tol": _TOL,
            "progress": self.progress,
            "seed": self.seed,
            "frozen": self.frozen,
        } | options
        bounds = {"*.ratios": (1 / _MOST_RATIO, _MOST_RATIO)} if "*.ratios" in candidate.priors else None
        try:
            result = tune(model, *data, bounds=bounds, **candidate.options(options))
        except TuningInterrupted as interruption:
            self.current = candidate.tuned(interruption.result)
            raise
        except SolverError:
            return None
        self.current = candidate.tuned(result)
        if (judged := self.judged(self.current)).left_out is None or (
            rival and judged.log_evidence <= rival.log_evidence
        ):
            return None
        self.found.append(judged)
        return judged

    def judged(self, candidate: Candidate) -> Candidate:
        """A tuned candidate with its held-out predictions, unless they are not finite."""
        left_out = leave_out(*self.observed(candidate), self.rows.groups, local := self.local(candidate))
        return candidate._replace(left_out=left_out if left_out.is_finite else None, log_evidence=local.log_evidence)
