"""What every solver provides."""

import abc
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import equinox as eqx
import jax
import numpy as np

from kernax.arrays import Array, transforming, xp
from kernax.device import fits_in_memory, require_memory
from kernax.engine import program
from kernax.kernels import Kernel
from kernax.kernels.base import is_kernel
from kernax.linalg.mesh import without_mesh
from kernax.linalg.tiles import map_rows
from kernax.parameters import Module, Struct, replace
from kernax.precision import to_numpy, widest
from kernax.solvers.problem import Problem, Trend
from kernax.solvers.rows import Data

Job = Literal["fit", "evidence", "held_out"]

# Row numbers of each fold, as (folds, size) arrays of similar sizes, filled up with -1. None is leave-one-out.
Folds = tuple[Array, ...] | None

# From targets (N, t) to the fit to them at the same rows, with a problem's kernel, weights and trend.
Smoother = Callable[[Array], Array]

NOT_FINITE = "The kernel matrix is not finite: the kernel overflows or is undefined at these inputs."


class SolverError(ValueError):
    """A solver could not reach an answer that it can vouch for."""


def residual_limit(dtype: Any) -> float:
    """The relative residual past which a direct solve counts as failed: 7e-4 in float64, 4e-2 in float32."""
    return float(xp.finfo(dtype).eps) ** 0.2


def cheaper_than_exact(basis: float, rows: int) -> bool:
    """A pass over m basis functions costs about 8nm² with its gradient, against n³."""
    return 8 * basis**2 < rows**2


def nan_unless(ok: Array, tree: Any) -> Any:
    """Poison a failed result and its derivatives."""
    if not transforming() and ok:
        return tree
    return jax.tree.map(lambda leaf: leaf * xp.where(ok, 1, xp.nan).astype(leaf.dtype), tree)


class Report(Module):
    """How a fit was computed.

    Attributes:
        solver: The solver that gave the answer.
        ok: False only under a JAX transform, where a failed fit cannot raise and holds NaN instead.
        residual: ‖(K + λI)α − y‖ / ‖y‖, for the worst output, recomputed from the kernel.
        rank: The rank of the system that was solved.
        jitter: What was added to λ to make the system solvable.
        iterations: Passes of an iterative solver.
        note: What was done beyond a plain solve, in words.
    """

    solver: str = eqx.field(static=True)
    ok: Array
    residual: Array
    rank: Array
    jitter: Array | float = 0.0
    iterations: Array | int = 0
    note: str = eqx.field(static=True, default="")

    def __repr__(self) -> str:
        values = ", ".join(
            f"{name}={getattr(self, name)}" for name in ("ok", "residual", "rank", "jitter", "iterations")
        )
        return f"Report(solver={self.solver!r}, {values}, note={self.note!r})"


# For each new row and basis function, a variance holds four numbers at its peak.
VARIANCE_BYTES = 32


class Posterior(Struct):
    """What a fit keeps and saves. Its methods are traceable, and take one chunk of rows Z (m, d).

    Variances need a `cache`, such as a factor, which is large and so is rebuilt rather than saved.
    They are for scale 1, and include the uncertainty of the trend.
    """

    # Whether its weights are those of the kernel's own features.
    has_own_features: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """How many basis functions a prediction sums."""

    @property
    def iterates(self) -> bool:
        """Whether variances come from an iteration that compiles its own steps, and must be able to raise."""
        return False

    @abc.abstractmethod
    def host_predicts(self, rows: int) -> bool:
        """Whether the host should compute the means at so many rows."""

    def host_gives_variances(self, cache: Any, rows: int) -> bool:
        """Whether the host should compute so many variances, from this cache or else from a new one."""
        return False

    def has_room(self, cache: Any, rows: int) -> bool:
        """Whether so many variances can be computed at a time."""
        return fits_in_memory(VARIANCE_BYTES * rows * self.size)

    def map_rows(self, function: Callable[[Array], Array], Z: Array, cache: Any = None) -> Array:
        """One of its methods at any number of rows: the mean, or else one that takes this `cache`."""
        if cache is None:
            return map_rows(function, Z, widest(), light=True)
        return map_rows(function, Z, widest(), fits=partial(self.has_room, cache))

    @property
    def is_complete(self) -> bool:
        """False if it is `portable`, and must be `completed` to predict."""
        return True

    def portable(self) -> Posterior:
        """Without what can be made again."""
        return self

    def completed(self) -> Posterior:
        """The inverse of `portable`."""
        return self

    def laid_out(self, cache: Any = None) -> Posterior:
        """This posterior, padded as the present engine, or else its `cache`, needs it."""
        return self

    @abc.abstractmethod
    def mean(self, Z: Array) -> Array:
        """Predictions, (m, t)."""

    @abc.abstractmethod
    def moments(self, cache: Any, Z: Array) -> Array:
        """`mean` with the function's variance as a last column, (m, t + 1), from one pass over k(Z, X)."""

    def part_moments(self, cache: Any, part: Posterior, Z: Array) -> Array:
        """`moments` of one of its `parts`."""
        return part.moments(cache, Z)

    @abc.abstractmethod
    def covariance(self, cache: Any, Z: Array) -> Array:
        """The function's covariance, (m, m), for Z laid out for the engine."""

    @abc.abstractmethod
    def build_cache(self) -> Any:
        """The cache, made again."""

    @abc.abstractmethod
    def coefficients(self) -> Array:
        """The dual coefficients α, (n, t)."""

    def map_kernel(self, function: Callable[[Kernel], Kernel]) -> Posterior:
        """This posterior, with `function` applied to its kernel."""
        return jax.tree.map(lambda part: function(part) if is_kernel(part) else part, self, is_leaf=is_kernel)

    def trimmed(self, rows: int) -> Posterior:
        """Without the padding of a fit to `rows` rows."""
        return self

    @property
    @abc.abstractmethod
    def outputs(self) -> int:
        """t."""

    @property
    @abc.abstractmethod
    def points(self) -> Array:
        """The inputs at which it has basis functions, unless it `has_own_features`."""

    @abc.abstractmethod
    def of_prior_draws(self, cache: Any, prior: Any, normal: Callable[[int], Array]) -> Posterior:
        """One whose mean leaves of each draw prior(Z) (m, c) a draw from the posterior, less its mean.

        normal(rows) gives standard normal numbers, (rows, c). With its own features, the prior is taken as 0.
        """

    def why_not_appendable(self) -> str:
        """Why new rows cannot be `appended`, if they cannot."""
        return "its solver has no factor to extend. Use solver=Cholesky()."

    @property
    def capacity(self) -> float:
        """The rows that it has room for."""
        return math.inf

    def next_capacity(self, rows: int, more: int) -> int:
        """The room to make for `more` rows."""
        return rows + more

    def with_capacity(self, cache: Any, capacity: int) -> tuple[Posterior, Any]:
        """This posterior and its cache, with shapes that appending rows leaves alone."""
        raise NotImplementedError

    def appended(self, cache: Any, rows: Array, new: Data, lam: Array) -> tuple[Posterior, Any, Array]:
        """Both with `new` rows after the first `rows`, and whether that succeeded."""
        raise NotImplementedError

    def observed(self) -> Data:
        """The rows that the solver was given."""
        raise ValueError(f"This fit keeps no rows, and {self.why_not_appendable()} Or fit again on all the rows.")

    def quadratic(self, y: Array) -> Array:
        """rᵀ(K + λ / weight)⁻¹r for each output, (t,), where r is the training y (n, t) less its fitted trend."""
        # α is orthogonal to the trend, so the trend need not be taken off y.
        return (self.coefficients() * y).sum(axis=0)

    def weights(self) -> Array:
        """The weights of the features, (m, t)."""
        raise AttributeError("Only a fit by the Primal solver has feature weights; this one has `coef`.")


class Solution(NamedTuple):
    """A fit. Its cache is None where that is built on demand."""

    posterior: Posterior
    cache: Any
    report: Report


class Evidence(NamedTuple):
    """rᵀA⁻¹r for each output (t,), and log det A, where A = K + λ / weight and r is y less its fitted trend."""

    quadratic: Array
    logdet: Array


class HeldOut(NamedTuple):
    """Predictions of rows by fits that did not see them, at scale 1.

    Attributes:
        residual: (N, t), the target less the prediction.
        variance: (N,), noise included.
        unexplained: The further variance that an approximate kernel leaves out, which is not leverage.
    """

    residual: Array
    variance: Array
    unexplained: Array = np.zeros((), np.float32)


class Solver(Module):
    """A way to solve a `Problem`. It states what it can do and at what cost, and `planner` does the choosing.

    A job's method takes a problem that `lay_out` has prepared, and runs in that problem's engine. A failure gives NaN.
    """

    # Whether it stops at a tolerance. Its `evidence` is then a random estimate, and its variances are slow.
    iterates: ClassVar[bool] = False

    # Whether it factors the n × n system, which limits how small λ can be and gives derivatives in closed form.
    factors_kernel: ClassVar[bool] = False

    # Whether it predicts each row from earlier ones, in linear time.
    is_sequential: ClassVar[bool] = False

    # Whether its arithmetic is in the model's dtype, and not only its results.
    rounds_to_dtype: ClassVar[bool] = True

    __getstate__ = without_mesh

    def __deepcopy__(self, memo: dict) -> Solver:
        # Unlike a pickle, a copy keeps the mesh. scikit-learn's `clone` makes one.
        return replace(self)

    @property
    def solves_kernel(self) -> bool:
        """Whether it solves the n × n system, in whatever way."""
        return self.factors_kernel or self.iterates or self.is_sequential

    def basis_size(self, kernel: Kernel, columns: int) -> float:
        """m, for a solver whose work is n·m²; infinite for one that works with the n × n system."""
        return math.inf

    def cost(self, problem: Problem, job: Job) -> float:
        """The job's time, in operations of a matrix product. Infinite keeps the planner from trying it first."""
        return math.inf

    def resolves_singular(self, problem: Problem) -> bool:
        """Whether it can solve this problem, in reasonable time, even if K + λI is singular."""
        return False

    def memory_needed(self, problem: Problem, job: Job) -> float:
        """Bytes that the job allocates at its peak, derivatives included."""
        raise NotImplementedError

    def remedy(self) -> str:
        """What to do when the job is too large."""
        return "Use solver=ConjugateGradient() for the exact model, or solver=Nystrom(centers) to approximate it."

    def plan(self, problem: Problem, job: Job) -> tuple[Solver, ...]:
        """The solvers to try in turn. It refuses a job that it cannot do, or that would not fit in memory."""
        self.require_room(problem, job)
        return (self,)

    def require_room(self, problem: Problem, job: Job) -> None:
        """Refuse a job that would not fit in memory."""
        name = f"{type(self).__name__} on {len(problem.data.X):,} rows"
        require_memory(self.memory_needed(problem, job), name, self.remedy())

    def lay_out(self, problem: Problem, job: Job, host: bool = True) -> Problem:
        """The problem as this solver's methods take it: for the host if that suits, unless not `host`."""
        raise NotImplementedError

    def on_subset(self, rows: int) -> Solver:
        """The solver with which to tune on so many of the rows."""
        return self

    def map_points(self, function: Callable[[Array], Array]) -> Solver:
        """This solver, with `function` applied to any inputs that it holds."""
        return self

    def with_variances(self) -> Solver:
        """This solver, with fits that give variances."""
        return self

    def fit(self, problem: Problem) -> Solution:
        """One attempt, whose report says whether it succeeded."""
        raise NotImplementedError

    def jitters(self, problem: Problem) -> Iterable[float]:
        """What to add to λ, in turn, when every solver has failed."""
        return ()

    def failure(self, problem: Problem) -> str:
        """Why a fit can fail, and what to do."""
        return NOT_FINITE

    def evidence(self, problem: Problem) -> Evidence:
        """The terms of the marginal likelihood."""
        raise NotImplementedError

    def held_out(self, problem: Problem, folds: Folds) -> HeldOut:
        """Each row, as predicted by a fit without its fold."""
        raise NotImplementedError

    def fitted(self, problem: Problem) -> Array:
        """The fit at its own rows, (N, t), with no offset taken off y."""
        return _fitted(self, problem)

    def smoother(self, problem: Problem) -> Smoother:
        """The fit as a linear map of the targets. It is never differentiated."""
        return lambda y: to_numpy(self.fitted(replace(problem, data=problem.data._replace(y=y))))

    def influence(self, problem: Problem) -> tuple[Array, Array]:
        """The fit's residuals (N, t), and each row's leverage (N,) on it with the trend held fixed."""
        return to_numpy(_influence(self, problem))


@program
def _fitted(solver: Solver, problem: Problem) -> Array:
    X, trend = problem.data.X, replace(problem.trend, offset=xp.zeros_like(problem.trend.offset))
    return map_rows(solver.fit(replace(problem, trend=trend)).posterior.mean, X, widest(), light=True).astype(widest())


@program
def _influence(solver: Solver, problem: Problem) -> tuple[Array, Array]:
    _, y, weight = problem.data
    held_out = solver.held_out(replace(problem, trend=Trend.of("zero", problem.data)), None)
    noise = problem.lam / xp.where(weight > 0, weight, 1)
    # What an approximation leaves out adds to the doubt about each row, as its bound has it.
    return y - solver.fitted(problem), 1 - noise / held_out.variance + held_out.unexplained / noise
