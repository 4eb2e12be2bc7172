"""What every solver provides."""

import abc
import math
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp

from kernax.device import require_memory
from kernax.kernels import Kernel
from kernax.parameters import Module
from kernax.precision import Array
from kernax.solvers.problem import Data, Problem

Job = Literal["fit", "evidence", "held_out"]

# Row numbers of each fold, as (folds, size) arrays of similar sizes, filled up with -1. None is leave-one-out.
Folds = tuple[Array, ...] | None

NOT_FINITE = "The kernel matrix is not finite: the kernel overflows or is undefined at these inputs."


class SolverError(ValueError):
    """A solver could not reach an answer that it can vouch for."""


def residual_limit(dtype: Any) -> float:
    """The relative residual past which a direct solve counts as failed: 7e-4 in float64, 4e-2 in float32."""
    return float(jnp.finfo(dtype).eps) ** 0.2


def nan_unless(ok: Array, tree: Any) -> Any:
    """Poison a failed result and its derivatives."""
    return jax.tree.map(lambda leaf: leaf * jnp.where(ok, 1, jnp.nan).astype(leaf.dtype), tree)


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
    jitter: Array = 0.0
    iterations: Array = 0
    note: str = eqx.field(static=True, default="")

    def __repr__(self) -> str:
        values = ", ".join(
            f"{name}={getattr(self, name)}" for name in ("ok", "residual", "rank", "jitter", "iterations")
        )
        return f"Report(solver={self.solver!r}, {values}, note={self.note!r})"


class Posterior(Module):
    """What a fit keeps and saves. Its methods are traceable, and take one chunk of rows Z (m, d).

    Variances need a `cache`, such as a factor, which is large and so is rebuilt rather than saved.
    They are for scale 1, and include the uncertainty of the trend.
    """

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """How many basis functions a prediction sums."""

    @property
    def iterates(self) -> bool:
        """Whether variances come from an iteration that compiles its own steps, and must be able to raise."""
        return False

    @abc.abstractmethod
    def mean(self, Z: Array) -> Array:
        """Predictions, (m, t)."""

    @abc.abstractmethod
    def variance(self, cache: Any, Z: Array) -> Array:
        """The function's variance, (m,)."""

    def moments(self, cache: Any, Z: Array) -> Array:
        """`mean` with `variance` as a last column, (m, t + 1), for which one pass over k(Z, X) may do."""
        return jnp.column_stack([self.mean(Z), self.variance(cache, Z)])

    @abc.abstractmethod
    def covariance(self, cache: Any, Z: Array) -> Array:
        """The function's covariance, (m, m), for Z padded to whole tiles."""

    @abc.abstractmethod
    def build_cache(self) -> Any:
        """The cache, made again."""

    @abc.abstractmethod
    def coefficients(self, rows: int) -> Array:
        """The dual coefficients α, (rows, t), for a fit to `rows` rows."""

    def quadratic(self, y: Array) -> Array:
        """rᵀ(K + λ / weight)⁻¹r for each output, (t,), where r is the training y (n, t) less its fitted trend."""
        # α is orthogonal to the trend, so the trend need not be taken off y.
        return (self.coefficients(len(y)) * y).sum(axis=0)

    def weights(self) -> Array:
        """The weights of the features, (m, t)."""
        raise AttributeError("Only a fit by the Primal solver has feature weights; this one has `coef`.")


Solution = tuple[Posterior, Any, Report]


class Solver(Module):
    """A way to solve a `Problem`.

    Callers `select` a solver for a job, let it `lay_out` the data, and then call the job's method.
    Under a transform a failure gives NaN. On concrete arrays `fit` recovers or raises `SolverError`.
    """

    # False where `evidence` is a random estimate.
    exact_evidence: ClassVar[bool] = True

    def basis_size(self, kernel: Kernel, columns: int) -> float:
        """m, for a solver whose work is n·m²; infinite for one that works with the n × n system."""
        return math.inf

    def select(self, problem: Problem, job: Job) -> "Solver":
        """The solver that will do the job, having refused a problem that would not fit in memory."""
        name = f"{type(self).__name__} on {len(problem.data.X):,} rows"
        require_memory(self.memory_needed(problem, job), name, self.remedy())
        return self

    def memory_needed(self, problem: Problem, job: Job) -> float:
        """Bytes that the job allocates at its peak, derivatives included."""
        raise NotImplementedError

    def remedy(self) -> str:
        """What to do when the job is too large."""
        return "Use solver=ConjugateGradient() for the exact model, or solver=Nystrom(centers) to approximate it."

    def lay_out(self, data: Data) -> Data:
        """The data as this solver's methods take it."""
        return data.padded()

    @abc.abstractmethod
    def fit(self, problem: Problem) -> Solution:
        """The posterior, its cache (or None, to build it on demand), and the report."""

    def evidence(self, problem: Problem) -> tuple[Array, Array]:
        """rᵀA⁻¹r for each output, (t,), and log det A, where A = K + λ / weight and r is y less its fitted trend."""
        raise ValueError(f"{type(self).__name__} does not compute the marginal likelihood.")

    def held_out(self, problem: Problem, folds: Folds) -> tuple[Array, Array, Array]:
        """Each row's residual (N, t) and its variance (N,), noise included, from a fit without that row's fold.

        The variance that an approximate kernel leaves out is not leverage, and comes apart, as the third result.
        """
        raise ValueError(f"{type(self).__name__} does not cross-validate. Use Holdout, or solver=Cholesky().")
