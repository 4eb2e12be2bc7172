"""`tune`: from a model and data to the best model."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import equinox as eqx
import numpy as np

from kernax.model import Ridge
from kernax.objectives import MarginalLikelihood, Objective
from kernax.objectives.base import random_rows
from kernax.objectives.custom import Custom
from kernax.parameters import replace
from kernax.precision import entry_point, to_numpy, transforming
from kernax.solvers import Cholesky, SolverError
from kernax.solvers.problem import Data
from kernax.tuning import large, screening
from kernax.tuning.landscape import Landscape, Point
from kernax.tuning.newton import Descent, descend
from kernax.tuning.result import Record, TuneResult, TuningInterrupted
from kernax.tuning.space import Space

# Newton's method holds a dense matrix over the parameters. Past this many, and for networks, L-BFGS takes over.
_MOST_NEWTON_PARAMETERS = 1024

_MAX_NEWTON_STEPS, _MAX_OPTAX_STEPS = 200, 1000

_calibrated_scale = eqx.filter_jit(lambda loss, model: loss.calibrated_scale(model))


@entry_point
def tune(
    model: Ridge,
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    objective: Objective | Callable = MarginalLikelihood(),
    optimizer: Any = None,
    frozen: str | Iterable[str] = (),
    bounds: Mapping[str, tuple] | None = None,
    priors: Mapping[str, Callable] | None = None,
    starts: int | None = None,
    max_steps: int | None = None,
    tol: float = 1e-2,
    max_rows: int | None = None,
    progress: bool = True,
    seed: int = 0,
) -> TuneResult:
    """Minimise `objective(model, X, y)` over λ and every kernel parameter.

    Parameters are named by path, such as `lam` or `kernel.terms.0.lengthscale`; `*` in a pattern matches anything.
    An exact 0 stays 0. After an objective that scores predictions only, `scale` is set to calibrate error bars.

    Args:
        model: Gives the structure, and values that compete with data-driven starts.
        X: (n, d).
        y: (n,) or (n, t).
        sample_weight: A number or (n,).
        objective: One of kernax's, or any JAX function `(model, X, y) -> scalar`.
        optimizer: An Optax optimizer. The default takes trust-region Newton steps, or L-BFGS ones for networks.
        frozen: Patterns of parameters to leave alone.
        bounds: {pattern: (low, high)} in natural units; None leaves a side open.
        priors: {pattern: function from a value to its log density}, such as `LogNormal`.
        starts: How many data-driven starts to screen. 0 starts from the model's own values.
        max_steps: Steps after screening, at most: by default 200, or 1,000 with Optax.
        tol: Stop when about this many nats are left to gain. It widens with the rows, as their noise does.
        max_rows: Past this many rows, tune on a random subset and then adjust λ on all of them. By default 8,192 on a
            CPU and 32,768 on a GPU, and more for `Primal` and `Nystrom`.
        progress: Whether to show a bar on runs of more than a few seconds.
        seed: Seeds the starts and the subsets.

    Raises:
        TuningInterrupted: On Ctrl-C, with the best model so far.

    Example:
        >>> import kernax as kx
        >>> x = np.linspace(0, 10, 50)
        >>> y = np.sin(x) + 0.1 * np.random.default_rng(0).normal(size=50)
        >>> result = kx.tune(kx.Ridge(1.0 * kx.RBF()), x, y)
        >>> result.converged, float(np.sqrt(result.model.lam).round(1))
        (True, 0.1)
    """
    if transforming():
        raise ValueError(
            "tune runs a Python loop, so it cannot be traced. Under jit or vmap, step an objective yourself."
        )
    if not isinstance(model, Ridge):
        raise ValueError(f"model must be a Ridge, such as Ridge(kernel), got {type(model).__name__}.")
    if isinstance(objective, type) or not callable(objective):
        raise ValueError(f"objective must be a loss such as LeaveOneOut(), with its brackets, got {objective!r}.")
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise ValueError(f"optimizer must be an Optax optimizer such as optax.adam(0.05), got {optimizer!r}.")
    for name, count, least in (("starts", starts, 0), ("max_steps", max_steps, 0), ("max_rows", max_rows, 10)):
        if count is not None and not (isinstance(count, int | np.integer) and count >= least):
            raise ValueError(f"{name} must be an integer of at least {least}, got {count!r}.")
    if not tol > 0:
        raise ValueError(f"tol must be positive, got {tol!r}.")
    data, output_shape = to_numpy(Data.checked(X, y, sample_weight))
    if not isinstance(objective, Objective):
        objective = Custom(objective, sample_weight is not None, np.ndim(X) == 1)
    model = to_numpy(model)
    space_of = partial(
        Space.of, frozen=[frozen] if isinstance(frozen, str) else list(frozen), bounds=bounds or {}, priors=priors or {}
    )
    # Faults of shape are reported here, by name, before any start is guessed.
    model.check_against(data)
    record = Record(model, progress)
    run = _Run(space_of, objective, tuple(output_shape), record, np.random.default_rng(seed))
    try:
        limit = max_rows or large.default_max_rows(model, data.X.shape[1])
        if isinstance(objective, Custom) or np.count_nonzero(data.weight) <= limit:
            outcome = run.optimise(model, data, optimizer, starts, max_steps, tol)
        else:
            index = np.sort(random_rows(data, int(limit), run.rng))
            run.objective, run.suffix = objective.subset(index), f" on a random {len(index):,} rows"
            outcome = run.optimise(model, data.subset(index), optimizer, starts, max_steps, tol)
            if space_of(model).slot("lam"):
                large.retune_lam(space_of(model), data, objective, run.rng, record)
        return record.result(*outcome)
    except KeyboardInterrupt:
        raise TuningInterrupted(record.result(False, "Interrupted.")) from None
    finally:
        record.bar.close()


class _Run:
    """Screening and descent on rows that fit in one evaluation."""

    def __init__(
        self,
        space_of: Callable[..., Space],
        objective: Objective,
        output_shape: tuple,
        record: Record,
        rng: np.random.Generator,
    ):
        self.space_of, self.objective, self.output_shape, self.record, self.rng = (
            space_of,
            objective,
            output_shape,
            record,
            rng,
        )
        self.suffix = ""

    def optimise(
        self, model: Ridge, data: Data, optimizer: Any, starts: int | None, max_steps: int | None, tol: float
    ) -> tuple[bool, str]:
        record, space, rows = self.record, self.space_of(model), int(np.count_nonzero(data.weight))
        # An iterative solver's model is Cholesky's, whose losses are exact.
        exact = model if model.solver.exact_evidence else replace(model, solver=Cholesky())
        loss = self.objective.bind(exact, data, self.output_shape)
        newton = (
            optimizer is None and len(space.lower) <= _MOST_NEWTON_PARAMETERS and all(s.declared for s in space.slots)
        )
        landscape = Landscape.of(space, loss, record.tick, curved=newton)
        proposal = self._screen(model, data, starts)
        candidates = [model] if proposal is None else [model, proposal.model if optimizer is None else proposal.origin]
        points = self._evaluate(landscape, candidates)
        best = min(points, key=lambda point: point.value)
        name = self.objective.name + self.suffix
        record.steps = [(landscape.model(point), point.loss) for point in points[: 1 + (best is not points[0])]]
        record.best(*record.steps[-1], name, rows)

        tol *= loss.tolerance_factor()
        descent: Descent
        if not space.slots:
            descent = iter(())  # type: ignore[assignment]
        elif newton:
            same_space = proposal is not None and len(proposal.curvature) == len(space.lower)
            descent = descend(landscape, best, tol, proposal.curvature * rows if proposal and same_space else None)
        else:
            descent = _follow(landscape, best, tol, optimizer)
        steps = max_steps if max_steps is not None else _MAX_NEWTON_STEPS if newton else _MAX_OPTAX_STEPS
        outcome = False, f"Stopped at max_steps={steps}."
        try:
            for _ in range(steps):
                point = next(descent)
                record.steps.append((landscape.model(point), point.loss))
                if point.value < best.value:
                    best = point
                    record.best(*record.steps[-1], name, rows)
        except StopIteration as stop:
            outcome = stop.value or (True, "No parameter is free.")
        if not self.objective.judges_scale:
            record.model = space.with_scale(record.model, _calibrated_scale(landscape.loss, record.model))
        return outcome

    def _screen(self, model: Ridge, data: Data, starts: int | None) -> screening.Proposal | None:
        space = self.space_of(model, declared_only=True)
        starts = screening.default_starts(space) if starts is None else starts
        if starts == 0 or not 0 < len(space.lower) <= _MOST_NEWTON_PARAMETERS:
            return None
        # Other objectives and solvers need only a start, which a modest subset gives.
        shared = isinstance(self.objective, MarginalLikelihood) and np.isinf(
            model.solver.basis_size(model.kernel, data.X.shape[1])
        )
        sample = data.subset(random_rows(data, len(data.X) if shared else 4096, self.rng))
        return screening.propose(space, sample, starts, self.rng, self.record, not self.objective.judges_scale)

    def _evaluate(self, landscape: Landscape, candidates: list[Ridge]) -> list[Point]:
        """The candidates at which the loss is finite, all on the scale that the best of them sets."""
        points = [landscape(landscape.space.vector(candidate)) for candidate in candidates]
        points = [point for point in points if np.isfinite(point.value)]
        if not points:
            raise SolverError(
                f"{self.objective.name} or its gradient is not finite at any start. Raise lam or leave it free, and "
                "check a kernel of your own with kernax.testing.check_kernel."
            )
        if not landscape.loss.has_natural_units:
            landscape.reference = abs(min(point.loss for point in points)) or 1.0
            points = [landscape(point.vector) for point in points]
        return points


def _follow(landscape: Landscape, point: Point, tol: float, optimizer: Any) -> Descent:
    # Optax takes a quarter of a second to import, and the default path does not need it.
    from kernax.tuning import first_order

    return first_order.follow(landscape, point, tol, optimizer or first_order.DEFAULT)
