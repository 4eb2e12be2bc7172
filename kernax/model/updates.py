"""More rows for a fit."""

from typing import Any

import numpy as np

from kernax.arrays import concrete, transforming, xp
from kernax.parameters import replace
from kernax.precision import to_numpy, widest
from kernax.solvers.fallback import float32_resolves, solve
from kernax.solvers.rows import Data


def _require_conjugate(fit: Any) -> None:
    if not fit.model.likelihood.core.is_conjugate:
        name = type(fit.model.likelihood.core).__name__
        raise ValueError(f"Under {name} a new row changes the weight of every other. Fit again on all the rows.")


def require_capacity(fit: Any, capacity: int) -> np.ndarray:
    """The fit's rows, which must be known and no more than this."""
    if (rows := concrete(fit.rows)) is None:
        raise ValueError("This fit's capacity is already fixed. Call with_capacity before it enters the transform.")
    if not isinstance(capacity, int | np.integer) or capacity < rows:
        raise ValueError(f"The capacity must be an integer of at least the fit's {rows} rows, got {capacity!r}.")
    return rows


def with_capacity(fit: Any, capacity: int) -> Any:
    """The fit, with shapes that stay the same up to so many rows."""
    _require_conjugate(fit)
    rows = require_capacity(fit, capacity)
    fit = fit._trimmed()
    if reason := fit._pinned_posterior().why_not_appendable():
        raise ValueError(f"This fit cannot keep room for more rows: {reason}")
    with fit._with_cache(np.empty((1, 0))) as (_, cache):
        posterior, cache = fit._pinned_posterior().with_capacity(cache, int(capacity))
    # A note is part of the pytree's structure.
    report, shape = replace(fit.report, note=""), (0, fit.input_shape[1])
    return replace(fit, posterior=posterior, cache=cache, report=report, input_shape=shape, filled=rows)


def updated(fit: Any, observed: Data) -> Any:
    """By extending the factor, and where that is impossible or fails, by solving again."""
    _require_conjugate(fit)
    new, posterior = fit.model.working(to_numpy(observed).padded(len(observed.X))), fit._pinned_posterior()
    new, rows = Data(*(to_numpy(array).astype(widest()) for array in new)), concrete(fit.rows)
    if (
        not transforming()
        and fit.model.dtype == np.float32
        and fit.model.solver.rounds_to_dtype
        and not float32_resolves(fit.model.kernel, fit.model.lam, new, int(fit.rows) + len(new.X))
    ):
        return _refitted(replace(fit, model=replace(fit.model, dtype=np.dtype(float)), posterior=posterior), new)
    if posterior.why_not_appendable():
        return _refitted(fit, new)
    if fit.filled is None or (rows is not None and rows + len(new.X) > posterior.capacity):
        fit = with_capacity(fit, posterior.next_capacity(int(fit.rows), len(new.X)))
    lam = fit.model.lam + fit.report.jitter
    posterior, cache, ok = fit._pinned_posterior().appended(fit.cache, fit.filled, new, lam)
    if not transforming() and not ok:
        return _refitted(fit, new)
    rank = xp.minimum(fit.report.rank + xp.count_nonzero(new.weight), posterior.size).astype(fit.report.rank.dtype)
    report = replace(fit.report, ok=xp.asarray(to_numpy(fit.report.ok) & ok), rank=xp.asarray(rank))
    return replace(fit, posterior=posterior, cache=cache, report=report, filled=advanced(fit.filled, len(new.X)))


def _refitted(fit: Any, new: Data) -> Any:
    capacity, fit = fit.posterior.capacity if fit.filled is not None else 0, fit._trimmed()
    old = fit._pinned_posterior().observed()
    data = Data(*(xp.concatenate(pair) for pair in zip(old, new, strict=True)))
    solution = solve(*fit._pinned_model().plan_working(data, "fit"))
    fit = replace(fit, **solution._asdict(), input_shape=data.X.shape)
    has_room = len(data.X) <= capacity < np.inf and not solution.posterior.why_not_appendable()
    return with_capacity(fit, int(capacity)) if has_room else fit


def advanced(rows: Any, more: int) -> Any:
    """A count as an array, which stays concrete if it was."""
    return rows + more if (known := concrete(rows)) is None else np.asarray(known + more)
