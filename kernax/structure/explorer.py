"""The greedy search: race the structures that lie one change away, and move to the most probable."""

from collections.abc import Callable, Iterable

import numpy as np

from kernax.solvers.rows import Data
from kernax.structure.moves import Moves
from kernax.structure.terms import Structure
from kernax.structure.trial import Trial

# A move must gain this many nats, and a structure within so many of the best is finished, to be ranked.
_WORTHWHILE, _CLOSE = 0.1, 1.0

_MOST_ROUNDS = 24

# After so many evaluations, only what the residuals call for is still tried.
_MOST_WIDE_EVALUATIONS = 400

# The steps that one race may take.
_MOST_STEPS = 80


def telling_rows(data: Data, count: int, rng: np.random.Generator) -> np.ndarray:
    """At most `count` rows. Of one column, the last half of them are the latest, which show the finest structure."""
    if len(data.X) <= count:
        return np.arange(len(data.X))
    order = np.argsort(data.X[:, 0], kind="stable")
    earlier = len(order) - count // 2 * (data.X.shape[1] == 1)
    return np.sort(np.append(order[rng.choice(earlier, count - len(order) + earlier, replace=False)], order[earlier:]))


class Explorer:
    """Keeps every structure that was tuned to its end."""

    def __init__(self, moves: Moves, report: Callable[[Trial], None] = lambda _: None):
        self.moves, self.report, self.finished, self.seen = moves, report, dict[str, Trial](), set[str]()
        self.leader: Trial | None = None

    def ranked(self) -> list[Trial]:
        """The finished trials, the most probable first; or the one under way."""
        return sorted(self.finished.values(), key=lambda trial: trial.score) or [t for t in [self.leader] if t]

    def explore(self, wide: bool) -> None:
        """Move until nothing is gained. Only a `wide` search tries what the residuals do not call for."""
        moves = self.moves
        self.race(moves.starts())
        for _ in range(_MOST_ROUNDS * bool(self.finished)):
            best = self.ranked()[0]
            wide = wide and moves.setting.evaluations < _MOST_WIDE_EVALUATIONS
            kinds = [moves.called_for, lambda trial: [*moves.simpler(trial), moves.empty()], *[moves.others] * wide]
            if not any(self.race(kind(best)) for kind in kinds):
                break

    def race(self, structures: Iterable[Structure]) -> bool:
        """Always step the trial with the most hope, until none has any. Returns whether one beat all before it."""
        new = [each for each in structures if each.key not in self.seen and self.moves.allows(each)]
        self.seen.update(structure.key for structure in new)
        before = best = min((trial.score for trial in self.finished.values()), default=np.inf)
        running = [Trial(self.moves.setting, structure) for structure in new]
        for _ in range(_MOST_STEPS):
            if not (running := [trial for trial in running if trial.hope < best + _CLOSE]):
                break
            (trial := min(running, key=lambda trial: trial.hope)).advance()
            best = min(best, trial.score)
            if trial.finished:
                running.remove(trial)
            self._note(trial)
        for trial in running:
            while trial.score <= best and not trial.finished:
                trial.advance()
                self._note(trial)
        return min((trial.score for trial in self.finished.values()), default=np.inf) < before - _WORTHWHILE

    def _note(self, trial: Trial) -> None:
        if self.leader is None or trial.score < self.leader.score:
            self.report(trial)
            self.leader = trial
        if trial.finished and trial.score < self.finished.get(key := trial.start.key, trial).score + 1e-9:
            self.finished[key] = trial
