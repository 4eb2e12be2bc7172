"""The model."""

from functools import partial
from typing import Any

import equinox as eqx
import numpy as np

from kernax.arrays import Array, concrete, transforming, xp
from kernax.checks import (
    column_names,
)
from kernax.engine import engine
from kernax.kernels import Correlated, Kernel
from kernax.kernels.input_maps import map_points
from kernax.likelihoods import Gaussian, Likelihood
from kernax.likelihoods.laplace import Sites
from kernax.likelihoods.offset import Offset
from kernax.likelihoods.quadrature import Latent
from kernax.model.fit import Fit
from kernax.model.means import as_mean, function_at
from kernax.model.stacked import Stack
from kernax.parameters import Declared, Parametrised, nonnegative, positive, replace, show
from kernax.precision import entry_point, require_precision, to_numpy, widest
from kernax.snapshots import Snapshot
from kernax.solvers import Auto, Solver, SolverError
from kernax.solvers.base import Job
from kernax.solvers.fallback import solve_if_resolved
from kernax.solvers.problem import Problem, Trend
from kernax.solvers.rows import Data
from kernax.solvers.weights import heavy_threshold, with_slopes_at_zero


class Ridge(Parametrised):
    """Kernel ridge regression, which is also Gaussian-process regression with noise variance λ.

    The weights are α = (K + λI)⁻¹(y − m(X)), and a prediction is m(z) + k(z, X) α.

    Attributes:
        kernel: The covariance function.
        lam: λ ≥ 0. A row of weight w has noise λ / w.
        mean: m: "zero", or "constant" or "linear", which are unpenalised and fitted together with α. Or else a JAX
            function from one point (d,) to a number or (t,). `tune` sets an Equinox module's arrays.
        solver: How to solve. `Auto()` picks the cheapest exact way.
        scale: One number or one per output. The covariance of y is scale · (K + λI); no prediction depends on it.
        dtype: float64, or float32 for speed on cards with slow float64.
        likelihood: How an observation scatters about the function.
        outputs: `Correlated(rank)`, for outputs that inform one another. By default they are independent.
        gradient_noise: A slope's noise variance over λ: one number or one per column. By default 1, until it is tuned.

    Examples:
        >>> import kernax as kx
        >>> fit = kx.Ridge(kx.RBF(), lam=1.0).fit([0.0], [4.0])
        >>> fit.predict([0.0]).round(6), fit.variance([0.0]).round(6)
        (array([2.]), array([0.5]))
    """

    kernel: Kernel
    lam: Declared = nonnegative(1.0)
    mean: Any = eqx.field(default="zero", converter=as_mean)
    solver: Solver = Auto()
    scale: Declared = positive(1.0)
    dtype: np.dtype = eqx.field(default=np.float64, static=True, converter=np.dtype)
    likelihood: Likelihood = Gaussian()
    outputs: Correlated | None = None
    gradient_noise: Declared = positive(None)

    def __check_init__(self) -> None:
        if not isinstance(self.kernel, Kernel):
            raise ValueError(f"kernel must be a kernax kernel such as RBF(), got {self.kernel!r}.")
        if not isinstance(self.solver, Solver):
            raise ValueError(f"solver must be a kernax solver such as Cholesky(), got {self.solver!r}.")
        if not isinstance(self.likelihood, Likelihood):
            raise ValueError(f"likelihood must be a kernax likelihood such as Gaussian(), got {self.likelihood!r}.")
        if not isinstance(self.outputs, Correlated | None):
            raise ValueError(f"outputs must be None or Correlated(rank), got {self.outputs!r}.")
        if self.dtype not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64, got {self.dtype}.")
        if self.lam.ndim:
            raise ValueError(f"lam must be one number, got shape {self.lam.shape}. To compare many, use lam_path.")

    def check_against(self, data: Data) -> None:
        """Raise if the shapes of the kernel's parameters do not suit the data."""
        with engine(host=True):
            self.pinned(self.kernel, data.X.shape[1]).runnable().diagonal(np.asarray(data.X[:1], float), float)
        self._check_scale(data)

    def _check_scale(self, data: Data) -> None:
        if np.shape(self.scale) not in ((), data.y.shape[1:]):
            raise ValueError(f"scale has shape {np.shape(self.scale)}, but y has {data.y.shape[1]} outputs.")

    @property
    def latent_scale(self) -> Array:
        """What multiplies K to give the covariance of f."""
        return self.scale if self.likelihood.has_noise else 1 / self.lam

    @property
    def trend(self) -> str:
        """The part of the mean that solvers fit."""
        return "zero" if callable(self.mean) else str(self.mean)

    def mean_at(self, X: Array, outputs: int) -> Array:
        """A mean function at the rows X, as (n, 1) or (n, outputs)."""
        at_points, channels = partial(map_points, self.mean), self.likelihood.channels
        values = function_at(at_points if channels is None else partial(channels.read, at_points), X)
        if values.shape[1] not in (1, outputs):
            raise ValueError(f"mean returns {values.shape[1]} numbers, but y has {outputs} outputs.")
        if not transforming() and not (finite := xp.isfinite(values).all(axis=1)).all():
            raise ValueError(f"mean is not finite at {X[finite.argmin()]}.")
        return values

    def with_mean(self, X: Array, fitted: Array) -> Array:
        """f (n, t) at the rows X, from the part of it that solvers fit."""
        return fitted + self.mean_at(X, fitted.shape[1]).astype(fitted.dtype) if callable(self.mean) else fitted

    def core_at(self, data: Data) -> Likelihood:
        """The likelihood of that part at these rows."""
        if self.likelihood.has_noise or not callable(self.mean):
            return self.likelihood.core
        return Offset(self.likelihood.core, self.mean_at(data.X, data.y.shape[1]))

    def snapshot(self, columns: int) -> tuple[Snapshot | None, ...]:
        """What any code of the user's in the likelihood and the mean now computes."""
        point = np.zeros((1, columns - (self.likelihood.channels is not None)), np.float32)
        mean = Snapshot(self.mean, map_points, self.mean, point) if callable(self.mean) else None
        return self.likelihood.snapshot(columns), mean

    def observing(self, X: Any, y: Any, sample_weight: Any) -> tuple[Ridge, Data, tuple[int, ...]]:
        """The model with its likelihood adapted to the user's arrays, those checked, and the shape of one output."""
        if self.outputs is not None:
            raise ValueError("This does not take Correlated outputs. Use fit, tune or an objective.")
        (data, output_shape), model = Data.checked(X, y, sample_weight), to_numpy(self)
        if names := column_names(X):
            model = replace(model, kernel=model.kernel.with_column_names(names))
        if self.likelihood.is_plain or self.likelihood.channels is not None:
            return model, data, output_shape
        if (lam := concrete(self.lam)) is not None and lam == 0:
            raise ValueError(f"lam must be positive under the likelihood {type(self.likelihood).__name__}.")
        data = to_numpy(data._replace(y=data.y.astype(widest())))
        if concrete(data.weight) is not None and concrete(data.y) is not None:
            data = data._replace(y=np.where(data.weight[:, None] > 0, data.y, data.y[data.weight.argmax()]))
        likelihood = model.likelihood.adapted(data)
        y = likelihood.checked(data.y)
        shape = output_shape if y.shape == data.y.shape else y.shape[1:]
        return replace(model, likelihood=likelihood), data._replace(y=y), shape

    def sites(self, data: Data, state: Array | None) -> Sites:
        """The Gaussian observations that stand for the observed rows, in this state of the likelihood."""
        sites = self.core_at(data).sites(self.working(data), state, self.dtype)
        jacobian = xp.where(data.weight > 0, self.likelihood.log_jacobian(data.y).sum(axis=1), 0)
        return sites._replace(remainder=sites.remainder - jacobian)

    @entry_point
    def latent(self, X: Array, weight: Array, mean: Array, variance: Array) -> Latent:
        """f and the noise at rows of this weight (m,), from f's mean (m, t) and variance (m,) or (m, t) at scale 1."""
        scale, noise = self.latent_scale * xp.ones_like(mean), self.lam / self.likelihood.weights(X, weight)
        variance = xp.minimum(variance.reshape(len(mean), -1) * scale, self.likelihood.most_variance)
        noise = noise[:, None] * (1 if self.outputs is None else self.outputs.noise * self.outputs.unit**2)
        return Latent(self.with_mean(X, mean).astype(scale.dtype), variance, noise * scale)

    def working(self, data: Data) -> Data:
        """The observed rows as the likelihood's core sees them."""
        targets = self.likelihood.targets(data.y)
        if callable(self.mean) and self.likelihood.has_noise:
            targets = targets - self.mean_at(data.X, targets.shape[1])
        return Data(data.X, targets, self.likelihood.weights(data.X, data.weight))

    def pinned(self, kernel: Kernel, columns: int) -> Kernel:
        """The model's kernel, held to what any code of the user's in it now computes."""
        return kernel.pinned(columns, tuple(dict.fromkeys((widest(), self.dtype))))

    def plan(self, data: Data, job: Job) -> tuple[tuple[Solver, ...], Problem]:
        """The solvers to try for a job on checked data, and the problem to give them."""
        require_precision(self.dtype)
        self._check_scale(data)
        return self.plan_working(self.working(data), job)

    def plan_working(self, data: Data, job: Job) -> tuple[tuple[Solver, ...], Problem]:
        """`plan`, for rows that are already `working`."""
        kernel = self.pinned(self.kernel, data.X.shape[1])
        heavy, core = heavy_threshold(data.weight) if self.likelihood.has_noise else None, self.likelihood.core
        trend = Trend.of(
            self.trend, data if core.has_noise else data._replace(y=core.guess(data.y)), self.likelihood.channels
        )
        problem = Problem(kernel, xp.asarray(self.lam), trend, data, self.dtype, heavy=heavy)
        job = job if core.job == "fit" else core.job
        return self.solver.plan(problem, job), problem

    @entry_point
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, gradients: Any = None) -> Fit:
        """Fit to X (n, d) and y (n,) or (n, t). `sample_weight` is a number or (n,).

        `gradients` (n, d) are measured slopes of y. With them, NaN marks what was not measured, and y may be None.
        """
        if stack := Stack.of(self, X, y, sample_weight, gradients):
            return stack.fit(X)
        model, data, output_shape = self.observing(X, y, sample_weight)
        plan, problem = model.plan(data, "fit")
        problem = replace(problem, data=with_slopes_at_zero(problem.data, problem.lam)).capped()
        problem = problem if model.likelihood.core.is_conjugate else model._at_sites(plan, problem)
        if (solution := solve_if_resolved(plan, problem)) is None:
            fit = replace(model, dtype=np.dtype(np.float64)).fit(X, y, sample_weight)
            note = f"float32 cannot resolve this λ, so the fit is in float64. {fit.report.note}".strip()
            return replace(fit, report=replace(fit.report, note=note))
        fit = Fit(
            model, solution.posterior, solution.report, data.X.shape, output_shape, column_names(X), solution.cache
        )
        fit._require_same_code()
        return fit

    def _at_sites(self, plan: tuple[Solver, ...], problem: Problem) -> Problem:
        core, solver = self.likelihood.core, min(plan, key=lambda solver: solver.iterates)
        posed = solver.lay_out(problem, core.job)
        with engine(posed.on_host):
            state = self.core_at(posed.data).settle(solver, posed, self.scale, None, for_evidence=False)[
                : len(problem.data.X)
            ]
            if not transforming() and not xp.isfinite(state).all():
                raise SolverError(
                    f"No fit was found under {type(core).__name__}: its log density or the kernel is not finite, or "
                    f"the kernel is too large beside lam={self.lam}. Raise lam, or use float64."
                )
            return replace(problem, data=self.core_at(problem.data).sites(problem.data, state, self.dtype).data)

    def __repr__(self) -> str:
        further = "" if self.outputs is None else f", outputs={self.outputs}"
        further += "" if self.gradient_noise is None else f", gradient_noise={show(self.gradient_noise)}"
        return (
            f"Ridge({self.kernel}, lam={show(self.lam)}, mean={self.mean!r}, solver={self.solver}, "
            f"scale={show(self.scale)}, dtype={self.dtype}, likelihood={self.likelihood}{further})"
        )
