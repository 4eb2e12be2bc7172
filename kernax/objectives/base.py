"""The interface of a loss."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, cast

import equinox as eqx
import jax
import numpy as np

from kernax.arrays import Array, dot, transforming, xp
from kernax.engine import engine
from kernax.kernels.base import Kernel
from kernax.model import Ridge
from kernax.model.stacked import Stack
from kernax.parameters import DECLARED, Module, Parameter, parameters, replace
from kernax.precision import deliver, entry_point, to_numpy
from kernax.snapshots import Snapshot
from kernax.solvers import Solver, SolverError
from kernax.solvers.base import Job
from kernax.solvers.dual.factor import Factoriser
from kernax.solvers.problem import Problem
from kernax.solvers.rows import Data
from kernax.solvers.weights import with_slopes_at_zero


def random_rows(data: Data, count: int, rng: np.random.Generator) -> np.ndarray:
    """Up to `count` rows of positive weight, in random order."""
    rows: Any = len(data.X) if data.weight.min() > 0 else np.flatnonzero(data.weight)
    return rng.choice(rows, min(count, int(np.count_nonzero(data.weight))), replace=False)


class Expansion(NamedTuple):
    """A loss, its gradient (p,) and an approximate Hessian (p, p) in the entries of `expanded_parameters`.

    The likelihood's `state` is a good start for the next evaluation.
    """

    value: Array
    gradient: Array
    curvature: Array
    state: Array | None = None

    def with_scale(self, scale: Array, slopes: Array, bends: Array, coupling: Array) -> Expansion:
        """Extended to `scale`, from the loss's `slopes` and `bends` (t,) in the logarithm of each output's.

        Each output has its share of the mixed derivatives `coupling` (p,), as it has of the bends.
        """
        chain = (xp.eye(len(slopes)) if scale.size > 1 else xp.ones((len(slopes), 1))) / scale
        mixed = coupling[:, None] * dot(bends, chain) / xp.where(bends.sum() > 0, bends.sum(), 1)
        curvature = xp.vstack([xp.hstack([self.curvature, mixed]), xp.hstack([mixed.T, dot(chain.T * bends, chain)])])
        return Expansion(self.value, xp.append(self.gradient, dot(slopes, chain)), curvature)


def expanded_parameters(model: Ridge) -> list[Parameter]:
    """The leaves that an `Expansion` covers, in its order: the kernel's declared ones, λ, `scale`, the likelihood's."""
    leaves = parameters({"kernel": model.kernel, "lam": model.lam, "scale": model.scale})
    leaves += parameters({"likelihood": model.likelihood})
    return [leaf for leaf in leaves if leaf.domain in DECLARED or leaf.path in ("lam", "scale")]


_compiled = eqx.filter_jit(lambda method, loss, model: method(loss, model))


class Loss(Module):
    """An objective bound to data that is checked and laid out once. It is a pytree, and traceable in the model.

    Attributes:
        problem: Holds the rows as they were observed.
        start: Where the likelihood begins to settle its state, if not from nothing.
        code: Snapshots of the user's code in the likelihood and the mean.
    """

    solver: Solver
    problem: Problem
    start: Array | None = eqx.field(default=None, kw_only=True)
    is_plain: bool = eqx.field(default=True, kw_only=True, static=True)
    code: tuple[Snapshot | None, ...] | None = eqx.field(default=None, kw_only=True, static=True)

    job: ClassVar[Job]

    # Whether it is continuous as a weight falls to 0. One that counts its rows is not.
    continuous_in_weights: ClassVar[bool] = False

    @classmethod
    def of(cls, model: Ridge, data: Data, *fields: Any) -> Self:
        """The loss on these observed rows, by the model's solver: a direct one if it has the choice."""
        plan, problem = model.plan(data, cls.job)
        if plan[0].is_sequential and not model.solver.is_sequential and not cls.has_innovations(model):
            # Such a loss would wait for JAX to compile its gradient, as cross-validation does.
            plan = model.plan(data, "held_out")[0]
        solver = min(plan, key=lambda solver: solver.iterates)
        # Derivatives need more than a fit, and under another likelihood they hold B⁻¹ whole.
        solver.require_room(problem, "evidence" if model.likelihood.is_plain else "held_out")
        data = with_slopes_at_zero(data, model.lam) if cls.continuous_in_weights else data
        code = None if transforming() else model.snapshot(data.X.shape[1])
        problem = solver.lay_out(replace(problem, data=data), cls.job)
        return cls(solver, problem, *fields, is_plain=model.likelihood.is_plain, code=code)

    @classmethod
    def has_innovations(cls, model: Ridge) -> bool:
        """Whether a sequential solver's innovations give its derivatives.

        Under Laplace's approximation the mode moves with the parameters, and is not found to enough digits.
        """
        return cls.job == "evidence" and model.likelihood.has_noise

    @property
    def has_sure_curvature(self) -> bool:
        """Whether the curvature of its expansion can be trusted to tell a minimum."""
        return False

    def for_tuning(self) -> Self:
        """The loss as `tune` minimises it."""
        return self

    def started(self, state: Array | None) -> Self:
        """The loss, with its likelihood starting from this state."""
        return replace(self, start=state)

    def for_xla(self, rows: int = 0) -> Self:
        """The loss laid out for XLA, with room for `rows` rows, so that it shares the program of that many."""
        data = self.problem.data
        problem = replace(self.problem, data=data.padded(rows) if rows > len(data.X) else data)
        return replace(self, problem=self.solver.lay_out(problem, self.job, host=False))

    def run[T](self, method: Callable[[Self, Ridge], T], model: Ridge) -> T:
        """method(self, model), in the engine that the data is laid out for."""
        with engine(self.problem.on_host):
            return method(self, model) if self.problem.on_host else to_numpy(_compiled(method, self, model))

    @abc.abstractmethod
    def __call__(self, model: Ridge) -> Array:
        """The loss, or NaN if the solver fails."""

    @property
    def expands(self) -> bool:
        """Whether `expand` is available. It does not follow the cap on heavy rows."""
        return self.solver.factors_kernel and self.problem.heavy is None

    def expand(self, model: Ridge) -> Expansion:
        """The loss and its derivatives in closed form."""
        raise NotImplementedError

    def at(self, model: Ridge) -> tuple[Solver, Problem]:
        """The solver and the Gaussian problem at this model's parameters."""
        solver, problem, state = self.settled(model)
        return solver, replace(problem, data=model.core_at(problem.data).sites(problem.data, state, problem.dtype).data)

    def settled(self, model: Ridge, for_evidence: bool = False) -> tuple[Solver, Problem, Any]:
        """The solver, the problem that the likelihood's core sees, and the state of that."""
        solver, problem = self.posed(model)
        return (
            solver,
            problem,
            model.core_at(problem.data).settle(solver, problem, model.scale, self.start, for_evidence),
        )

    def posed(self, model: Ridge) -> tuple[Solver, Problem]:
        """The first two of `settled`."""
        # A solver that the model names may hold parameters of its own, such as centres.
        own = len({jax.tree.structure(solver) for solver in (model.solver, self.solver)}) == 1
        data, lam = model.working(self.problem.data), xp.asarray(model.lam)
        problem = replace(self.problem, kernel=self.kernel_at(model), lam=lam, data=data).capped()
        return model.solver if own else self.solver, problem

    def kernel_at(self, model: Ridge) -> Kernel:
        """The pinned kernel, with this model's parameters."""
        if model.kernel.is_closed():
            return model.kernel
        return jax.tree.unflatten(jax.tree.structure(self.problem.kernel), jax.tree.leaves(model.kernel))

    def factoriser_at(self, model: Ridge) -> tuple[Factoriser, Problem]:
        """`at`, for a loss that `expands`."""
        return cast(Factoriser, self.solver), self.at(model)[1]

    def calibrated_scale(self, model: Ridge) -> Array:
        """For each output, the `scale` that fits error bars to the errors, where the loss does not judge them."""
        raise NotImplementedError

    @property
    def has_natural_units(self) -> bool:
        """Whether `in_nats` can do without its `reference`."""
        return False

    def in_nats(self, value: Any, reference: Any) -> tuple[Any, Any]:
        """The loss on the scale of a log likelihood, where tolerances and priors have a meaning, and its slope.

        A loss of unknown units is read like a mean squared error near `reference`.
        """
        slope = len(self.problem.data.X) / (2 * reference)
        return slope * value, slope

    def tolerance_factor(self) -> float:
        """How far to widen the tuner's tolerance: here, to a fixed share of a mean loss."""
        return max(1.0, len(self.problem.data.X) / 100)


class Objective(Module):
    """A loss `(model, X, y, sample_weight=None) -> scalar`, differentiable in the model. Lower is better."""

    # Whether it is the marginal likelihood, and whether it means the same on a subset of the rows.
    is_likelihood: ClassVar[bool] = False
    takes_subsets: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def judges_scale(self) -> bool:
        """Whether the loss depends on the size of the error bars."""
        return self.is_likelihood or getattr(self, "score", None) == "log_density"

    @property
    def pairs_copies(self) -> bool:
        """Whether a row may be predicted from a copy of itself, and nothing that the user gave prevents it."""
        return self.takes_subsets

    def check_arguments(self, model: Any, X: Any) -> None:
        """Raise if the user's arguments do not suit this objective."""
        if not isinstance(model, Ridge):
            raise ValueError(f"model must be a Ridge, such as Ridge(kernel), got {type(model).__name__}.")

    def subset(self, index: np.ndarray) -> Objective:
        """The same objective for these rows of the data."""
        return self

    def with_fixed_folds(self, y: np.ndarray) -> Objective:
        """The same objective, in a form whose folds stay with their rows in a `subset`."""
        return self

    def map_validation(self, function: Callable[[Data, tuple[str, ...] | None], Data]) -> Objective:
        """The same objective, with any rows that it holds replaced by function(rows, their column names)."""
        return self

    def for_stack(self, stack: Stack) -> Objective:
        """The same objective for stacked rows. Whatever was measured at a point is held out together."""
        raise ValueError(f"{self.name} does not take gradients or Correlated outputs. Use MarginalLikelihood or KFold.")

    def rows_to_hold_out(self, data: Data, count: int, rng: np.random.Generator) -> np.ndarray:
        """About `count` rows for a validation set in the spirit of this objective."""
        return np.sort(random_rows(data, count, rng))

    def hold_out(self, data: Data, count: int, rng: np.random.Generator) -> tuple[Data, Array]:
        """Those rows, and training weights that are zero at them, which takes them out without copying X."""
        index, weight = self.rows_to_hold_out(data, count, rng), np.array(data.weight, float)
        weight[index] = 0
        return data.subset(index), weight

    @abc.abstractmethod
    def bind(self, model: Ridge, data: Data, output_shape: tuple[int, ...]) -> Loss:
        """Fix the data, for models of the same structure as `model`."""

    @entry_point
    def __call__(
        self, model: Ridge, X: Any, y: Any = None, sample_weight: Any = None, *, gradients: Any = None
    ) -> Array:
        self.check_arguments(model, X)
        if stack := Stack.of(model, X, y, sample_weight, gradients):
            return self.for_stack(stack)(stack.model, *stack.arguments)
        model, data, output_shape = model.observing(X, y, sample_weight)
        loss = self.bind(model, data, output_shape)
        value = deliver(loss.run(type(loss).__call__, model))
        if not transforming() and not xp.isfinite(value):
            raise SolverError(
                f"{type(self).__name__} is not finite at lam={model.lam}: K + λI is singular or indefinite to working "
                "precision, or a fold leaves too few rows to fit the mean. Raise lam, check the kernel, or use float64."
            )
        return value
