"""Finding good starts, by races on a random subset and on a patch of neighbouring rows.

Races are always on the likelihood, whose Newton steps are few and cheap. Their winners are only proposals: the real
objective decides between them and the user's values.
"""

import numpy as np

from kernax.solvers.rows import Data
from kernax.tuning.newton import same_optimum
from kernax.tuning.patches import is_local, nearest_first, neighbours_agree, telling_columns
from kernax.tuning.race import (
    CHEAP_ROWS,
    CLOSE_NATS,
    MULTIMODAL_RACE_ROWS,
    RACE_ROWS,
    SUBSET_TOL,
    Course,
    Proposal,
    Runner,
)
from kernax.tuning.result import Record
from kernax.tuning.space import Space
from kernax.tuning.starts import Guesser, has_rival_optima, wave_count

# The most runners-up that are left for all the rows to judge.
_MOST_CLOSE = 2


def propose(
    space: Space, data: Data, total_rows: int, starts: int, rng: np.random.Generator, record: Record, follows_own: bool
) -> list[Proposal]:
    """Race the user's values against `starts` data-driven ones, on `data`, a sample of `total_rows` in random order.

    The likeliest proposal comes first. There are none if no start can be evaluated. If the caller `follows_own` values
    to their end anyway, a winner that they reach too is not refined, unless the kernel has rival optima.
    """
    rows, multimodal, given = len(data.X), wave_count(space) > 0, space.vector(space.template)
    count, patch_count = MULTIMODAL_RACE_ROWS if multimodal else RACE_ROWS
    guesser = Guesser(space, data, total_rows, rng)
    best, *others = guesser.guesses(starts)
    course = Course(space, data, min(count, rows), best, record)
    own = Runner(course.evaluator, given)
    others = course.best_of(others, starts if rows <= CHEAP_ROWS else (starts - 1) // 2)
    finishers = course.race([best, *others, *course.best_of(guesser.long_cycles(), 1)], [own])
    if not finishers:
        return []
    finishers = course.vary(finishers, guesser)
    # Near ties go to the user's values, whose terms mean what the user meant.
    winner = own if own.value < finishers[0].value + 2 * SUBSET_TOL else finishers[0]
    close = [runner for runner in finishers if runner.value < winner.value + CLOSE_NATS and rows > count]
    rivals = [runner for runner in dict.fromkeys([*close[: _MOST_CLOSE + 1], own]) if runner in finishers]
    # An optimizer that begins at a proposal's origin is offered the user's values anyway.
    own.origin = best
    if follows_own and not has_rival_optima(space) and (winner is own or same_optimum(own.point, winner.point)):
        proposals = [Proposal(space.model(best), winner.point.model, None, is_spare=True)]
    else:
        proposals = [course.carry_up(winner, guesser if multimodal else None)]
    proposals += [
        Proposal(space.model(r.origin), r.point.model, None) for r in rivals if not same_optimum(r.point, winner.point)
    ]

    columns = telling_columns(proposals[0].model.kernel, data.X)
    if rows > count and is_local(patch_count, rows, columns):
        near = data.subset(nearest_first(data.X, 0, columns))
        proposals += _from_patch(
            Course(space, near, patch_count, best, record, typical=False), proposals[0], columns, starts, rng
        )
    return proposals


def _from_patch(
    patch: Course, leader: Proposal, columns: np.ndarray, starts: int, rng: np.random.Generator
) -> list[Proposal]:
    """A random subset hides whatever is finer than its gaps. This is what neighbouring rows show, if it differs."""
    space, rows = patch.space, patch.data.subset(slice(patch.count))
    if not wave_count(space) and not neighbours_agree(rows.X[:, columns], patch.residual(leader.model)):
        return []
    runner, guesser = Runner(patch.evaluator, space.vector(leader.model)), Guesser(space, rows, patch.count, rng)
    before, (best, *others) = runner.value, guesser.guesses(starts)
    others = patch.best_of([space.vector(space.template), *others], max(starts // 4, 1))
    if not (finishers := patch.race([best, *others], [runner])):
        return []
    winner = patch.vary(finishers, guesser)[0]
    # Fitting each parameter to the patch would gain half a nat by chance.
    return [patch.carry_up(winner)] if winner.value < before - len(best) - 2 else []
