"""`tune`: from a model and data to the best model."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np

from kernax.arrays import transforming
from kernax.checks import require_at_most
from kernax.device import TooLargeError
from kernax.engine import in_turn
from kernax.model import Ridge
from kernax.model.stacked import Stack
from kernax.objectives import MarginalLikelihood, Objective
from kernax.objectives.custom import Custom
from kernax.objectives.likelihood import LikelihoodLoss
from kernax.parameters import replace
from kernax.precision import entry_point, to_numpy
from kernax.progress import show_progress
from kernax.solvers.planner import most_tuned_rows
from kernax.solvers.rows import Data
from kernax.tuning import large, traced
from kernax.tuning.repeats import merge_copies
from kernax.tuning.result import Record, TuneResult, TuningInterrupted
from kernax.tuning.search import Search
from kernax.tuning.size import frees_scale, idle_parameters, rounding_hides_noise
from kernax.tuning.space import Space

_MOST_STARTS = 10_000

# The rows that are searched where a solver of linear time will go on with all of them.
_SEQUENCE_ROWS = 512

# Copied rows below this share are merged only if they do drive the noise to zero.
_FEW_COPIES = 0.05


def require_objective(objective: Any) -> None:
    """Raise unless this can be called as a loss."""
    if isinstance(objective, type) or not callable(objective):
        raise ValueError(f"objective must be a loss such as LeaveOneOut(), with its brackets, got {objective!r}.")


def _is_sequential(model: Ridge, objective: Objective, data: Data) -> bool:
    """Whether the objective takes linear time. `Auto` may have such a solver for one column."""
    if model.solver.is_sequential or data.X.shape[1] > 1 or len(data.X) <= _SEQUENCE_ROWS:
        return model.solver.is_sequential
    with contextlib.suppress(TooLargeError):
        is_quick = objective.is_likelihood and LikelihoodLoss.has_innovations(model)
        return model.plan(data, "evidence" if is_quick else "held_out")[0][0].is_sequential
    return False


@entry_point
def tune(
    model: Ridge,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    gradients: Any = None,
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
    """Minimise `objective(model, X, y)` over λ and every parameter of the kernel and the likelihood.

    Parameters are named by path, such as `lam` or `kernel.terms.0.lengthscale`; `*` in a pattern matches anything.
    An exact 0 stays 0. `scale` is tuned too where the kernel cannot set its own size. After an objective that scores
    predictions only, it is set to calibrate error bars.

    Under `jit` or `vmap` it uses all the rows and runs no races. It follows the given values and each of `starts` to
    its end. By default, a kernel of one part takes one descent, from those values or a guess, whichever is better.
    A failure shows as a `loss` of NaN.

    Args:
        model: Gives the structure, and values that compete with data-driven starts.
        X: (n, d).
        y: (n,) or (n, t).
        sample_weight: A number or (n,).
        gradients: (n, d), measured slopes, as in `Ridge.fit`.
        objective: One of kernax's, or any JAX function `(model, X, y) -> scalar`.
        optimizer: An Optax optimizer. The default takes trust-region Newton steps, or L-BFGS ones for networks.
        frozen: Patterns of parameters to leave alone.
        bounds: {pattern: (low, high)} in natural units; None leaves a side open.
        priors: {pattern: function from a value to its log density}, such as `LogNormal`.
        starts: How many data-driven starts to screen. 0 starts from the model's own values.
        max_steps: Steps after screening, at most: by default 200, or 1,000 with Optax.
        tol: Stop when about this many nats are left to gain. It widens with the rows, as their noise does.
        max_rows: Past this many rows, search on a random subset, and then refine on all of them: the likelihood for up
            to twice as many, and otherwise λ. By default 8,192 on a CPU and 32,768 on a GPU, and more for few features.
            With `StateSpace` or `Vecchia` it is 512 unless the kernel has cycles, and every parameter is refined.
        progress: Whether to show bars on runs of more than a few seconds.
        seed: Seeds the starts and the subsets.

    Raises:
        TuningInterrupted: On Ctrl-C, with the best model so far.

    Examples:
        >>> import kernax as kx
        >>> x = np.linspace(0, 10, 50)
        >>> y = np.sin(x) + 0.1 * np.random.default_rng(0).normal(size=50)
        >>> result = kx.tune(kx.Ridge(1.0 * kx.RBF()), x, y)
        >>> result.converged, float(np.sqrt(result.model.lam).round(1))
        (True, 0.1)
    """
    require_objective(objective)
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise ValueError(f"optimizer must be an Optax optimizer such as optax.adam(0.05), got {optimizer!r}.")
    for name, count, least in (("starts", starts, 0), ("max_steps", max_steps, 0), ("max_rows", max_rows, 10)):
        if count is not None and not (isinstance(count, int | np.integer) and count >= least):
            raise ValueError(f"{name} must be an integer of at least {least}, got {count!r}.")
    require_at_most(starts or 0, _MOST_STARTS, "starts")
    if not tol > 0:
        raise ValueError(f"tol must be positive, got {tol!r}.")
    if not isinstance(objective, Objective):
        objective = Custom(objective, sample_weight is not None, np.ndim(X) == 1)
    objective.check_arguments(model, X)
    patterns = [frozen] if isinstance(frozen, str) else list(frozen or ())
    tunes_noise = not any(fnmatchcase("gradient_noise", pattern) for pattern in patterns)
    if stack := Stack.of(model, X, y, sample_weight, gradients, tunes_noise):
        options = {"optimizer": optimizer, "bounds": bounds, "priors": priors, "starts": starts, "max_steps": max_steps}
        options |= {"tol": tol, "max_rows": max_rows, "progress": progress, "seed": seed}
        return _tune_stacked(stack, objective, patterns, options)
    model, data, output_shape = to_numpy(model.observing(X, y, sample_weight))
    if transforming():
        if optimizer is not None:
            raise ValueError(
                "Under jit or vmap, tune takes its own steps. To use Optax there, step an objective yourself."
            )
        settings = {"frozen": patterns, "bounds": bounds or {}, "priors": priors or {}}
        return in_turn(
            lambda: traced.tune(model, data, output_shape, objective, settings, starts, max_steps, tol, seed)
        )
    # Faults of shape are reported here, by name, before any start is guessed.
    model.check_against(data)
    patterns += idle_parameters(model, data)
    space_of = partial(Space.of, data=data, frozen=patterns, bounds=bounds or {}, priors=priors or {})
    lam_is_free = space_of(model, scale=True).slot("lam") is not None
    tunes_scale, races_scale = frees_scale(model, objective, data, lam_is_free)
    limit = max_rows or most_tuned_rows(model.solver.basis_size(model.kernel, data.X.shape[1]), model.dtype)
    in_sequence = objective.takes_subsets and len(data.X) > 1 and _is_sequential(model, objective, data)
    if in_sequence and not max_rows and not any(kernel.multimodal for kernel in model.kernel.nested_kernels()):
        limit = _SEQUENCE_ROWS

    # A kernel with few features cannot follow single rows, and a frozen λ cannot fall.
    flexible = (
        lam_is_free and model.likelihood.has_noise and model.kernel.feature_count(data.X.shape[1]) >= len(data.X) / 2
    )
    merged = merge_copies(data) if objective.pairs_copies and flexible else data
    many_copies = np.count_nonzero(merged.weight) < (1 - _FEW_COPIES) * np.count_nonzero(data.weight)

    def run(model: Ridge, rows: Data) -> tuple[tuple[bool, str], bool]:
        spaces = space_of(model, scale=tunes_scale), space_of(model, scale=races_scale, declared_only=True)
        search = Search(*spaces, len(data.X), optimizer, starts, max_steps, tol, np.random.default_rng(seed), record)
        name = objective.name + ", with copied rows merged" * (rows is not data)
        # Neighbours depend on the lengthscales, so they are found after a search by the exact likelihood.
        if in_sequence and (len(rows.X) > limit or model.solver.on_subset(len(rows.X)) is not model.solver):
            return large.search_in_sequence(search, objective, rows, output_shape, int(limit)), search.floored
        if not objective.takes_subsets or np.count_nonzero(rows.weight) <= limit:
            return search.run(objective, name, rows, output_shape), search.floored
        return large.search_in_stages(search, objective, rows, output_shape, int(limit)), search.floored

    with show_progress(progress), Record(model) as record:
        try:
            outcome, floored = run(model, merged if many_copies else data)
            # What holds λ at its floor may be a few copies, or float32's rounding.
            if floored and (model.dtype == np.float32 or (merged is not data and not many_copies)):
                outcome, floored = run(replace(model, dtype=np.dtype(np.float64)), merged)
        except KeyboardInterrupt:
            raise TuningInterrupted(record.result(False, "Interrupted.")) from None
    record.model = replace(record.model, dtype=model.dtype)
    if model.likelihood.has_noise and rounding_hides_noise(record.model, data, floored) and objective.is_likelihood:
        outcome = False, "The kernel is so large that its rounding hides the noise. Centre X, or fit a mean."
    return record.result(*outcome)


def _tune_stacked(stack: Stack, objective: Objective, frozen: list[str], options: dict[str, Any]) -> TuneResult:
    def unstacked(result: TuneResult) -> TuneResult:
        name = result.loss_name.replace(stacked.name, objective.name)
        return dataclasses.replace(result, model=stack.unstacked(result.model), loss_name=name)

    stacked = objective.for_stack(stack)
    try:
        return unstacked(
            tune(stack.model, *stack.arguments, objective=stacked, frozen=frozen + stack.idle_parameters, **options)
        )
    except TuningInterrupted as interruption:
        raise TuningInterrupted(unstacked(interruption.result)) from None
