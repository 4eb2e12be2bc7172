"""The model and its fit."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from kernax.arrays import Array, concrete, namespace, transforming, xp
from kernax.checks import (
    as_inputs,
    as_levels,
    as_targets,
    as_weights,
    column_names,
    require_finite_result,
    require_same_columns,
)
from kernax.device import require_memory
from kernax.engine import engine, program, resident
from kernax.kernels import Kernel
from kernax.kernels.base import is_kernel
from kernax.kernels.matrices import laid_out
from kernax.likelihoods import Gaussian, Likelihood
from kernax.likelihoods.laplace import Sites
from kernax.likelihoods.quadrature import Latent, by_chunks
from kernax.linalg.sampling import draw_normal, require_room_for_draws
from kernax.parameters import Declared, Module, Parametrised, nonnegative, positive, replace, show
from kernax.precision import deliver, entry_point, require_precision, to_numpy, widest
from kernax.solvers import Auto, Report, Solver, SolverError
from kernax.solvers.base import Job, Posterior, nan_unless
from kernax.solvers.fallback import solve_if_resolved
from kernax.solvers.parts import parts
from kernax.solvers.problem import MEANS, Problem, Trend
from kernax.solvers.rows import Data
from kernax.solvers.weights import heavy_threshold, with_slopes_at_zero

# The share of k(z, z) from which λ gives float32 variances any meaning.
_LEAST_FLOAT32_LAM = 2e-5

# The most rows over which a component's average is taken.
_MOST_AVERAGED = 512

# What fits have built on demand, by their identity.
_REMEMBERED: dict[tuple[int, str], Any] = {}


def _program_unless_iterative(method: Callable) -> Callable:
    staged = program(method)
    return lambda posterior, *arguments: (method if posterior.iterates else staged)(posterior, *arguments)


_mean = program(lambda posterior, Z: posterior.mean(Z))
_variance = _program_unless_iterative(lambda posterior, cache, Z: posterior.moments(cache, Z)[:, -1])
_moments = _program_unless_iterative(lambda posterior, cache, Z: posterior.moments(cache, Z))
_part_moments = _program_unless_iterative(lambda posterior, *arguments: posterior.part_moments(*arguments))
_covariance = _program_unless_iterative(lambda posterior, cache, Z: posterior.covariance(cache, Z))


class Component(NamedTuple):
    """One additive part of a fit: its kernel's formula or "mean", and its mean and variance, each (m,) or (m, t)."""

    name: str
    mean: Array
    variance: Array


class Ridge(Parametrised):
    """Kernel ridge regression, which is also Gaussian-process regression with noise variance λ.

    The weights are α = (K + λI)⁻¹(y − m(X)), and a prediction is m(z) + k(z, X) α.

    Attributes:
        kernel: The covariance function.
        lam: λ ≥ 0. A row of weight w has noise λ / w.
        mean: m: "zero", "constant" or "linear". It is unpenalised, and fitted together with α.
        solver: How to solve. `Auto()` picks the cheapest exact way.
        scale: One number or one per output. The covariance of y is scale · (K + λI); no prediction depends on it.
        dtype: float64, or float32 for speed on cards with slow float64.
        likelihood: How an observation scatters about the function.

    Examples:
        >>> import kernax as kx
        >>> fit = kx.Ridge(kx.RBF(), lam=1.0).fit([0.0], [4.0])
        >>> fit.predict([0.0]).round(6), fit.variance([0.0]).round(6)
        (array([2.]), array([0.5]))
    """

    kernel: Kernel
    lam: Declared = nonnegative(1.0)
    mean: str = eqx.field(default="zero", static=True)
    solver: Solver = Auto()
    scale: Declared = positive(1.0)
    dtype: np.dtype = eqx.field(default=np.float64, static=True, converter=np.dtype)
    likelihood: Likelihood = Gaussian()

    def __check_init__(self) -> None:
        if not isinstance(self.kernel, Kernel):
            raise ValueError(f"kernel must be a kernax kernel such as RBF(), got {self.kernel!r}.")
        if not isinstance(self.solver, Solver):
            raise ValueError(f"solver must be a kernax solver such as Cholesky(), got {self.solver!r}.")
        if not isinstance(self.likelihood, Likelihood):
            raise ValueError(f"likelihood must be a kernax likelihood such as Gaussian(), got {self.likelihood!r}.")
        if self.mean not in MEANS:
            raise ValueError(f"mean must be one of {MEANS}, got {self.mean!r}.")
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

    def observing(self, X: Any, y: Any, sample_weight: Any) -> tuple[Ridge, Data, tuple[int, ...]]:
        """The model with its likelihood adapted to the user's arrays, those checked, and the shape of one output."""
        (data, output_shape), model = Data.checked(X, y, sample_weight), to_numpy(self)
        if names := column_names(X):
            model = replace(model, kernel=model.kernel.with_column_names(names))
        if self.likelihood.is_plain:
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
        sites = self.likelihood.core.sites(self.working(data), state, self.dtype)
        jacobian = xp.where(data.weight > 0, self.likelihood.log_jacobian(data.y).sum(axis=1), 0)
        return sites._replace(remainder=sites.remainder - jacobian)

    @entry_point
    def latent(self, X: Array, weight: Array, mean: Array, variance: Array) -> Latent:
        """f and the noise at rows of this weight (m,), from f's mean (m, t) and its variance (m,) at scale 1."""
        scale, noise = self.latent_scale * xp.ones_like(mean), self.lam / self.likelihood.weights(X, weight)
        variance = xp.minimum(variance[:, None] * scale, self.likelihood.most_variance)
        return Latent(mean.astype(scale.dtype), variance, noise[:, None] * scale)

    def working(self, data: Data) -> Data:
        """The observed rows as the likelihood's core sees them."""
        return Data(data.X, self.likelihood.targets(data.y), self.likelihood.weights(data.X, data.weight))

    def pinned(self, kernel: Kernel, columns: int) -> Kernel:
        """The model's kernel, held to what any code of the user's in it now computes."""
        return kernel.pinned(columns, tuple(dict.fromkeys((widest(), self.dtype))))

    def plan(self, data: Data, job: Job) -> tuple[tuple[Solver, ...], Problem]:
        """The solvers to try for a job on checked data, and the problem to give them."""
        require_precision(self.dtype)
        self._check_scale(data)
        data, kernel = self.working(data), self.pinned(self.kernel, data.X.shape[1])
        heavy, core = heavy_threshold(data.weight) if self.likelihood.has_noise else None, self.likelihood.core
        trend = Trend.of(self.mean, data if core.has_noise else data._replace(y=core.guess(data.y)))
        problem = Problem(kernel, xp.asarray(self.lam), trend, data, self.dtype, heavy=heavy)
        job = job if core.job == "fit" else core.job
        return self.solver.plan(problem, job), problem

    @entry_point
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Fit:
        """Fit to X (n, d) and y (n,) or (n, t). `sample_weight` is a number or (n,)."""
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
        fit._require_same_likelihood()
        return fit

    def _at_sites(self, plan: tuple[Solver, ...], problem: Problem) -> Problem:
        core, solver = self.likelihood.core, min(plan, key=lambda solver: solver.iterates)
        posed = solver.lay_out(problem, core.job)
        with engine(posed.on_host):
            state = core.settle(solver, posed, self.scale, None, for_evidence=False)[: len(problem.data.X)]
            if not transforming() and not xp.isfinite(state).all():
                raise SolverError(
                    f"No fit was found under {type(core).__name__}: its log density or the kernel is not finite, or "
                    f"the kernel is too large beside lam={self.lam}. Raise lam, or use float64."
                )
            return replace(problem, data=core.sites(problem.data, state, self.dtype).data)

    def __repr__(self) -> str:
        return (
            f"Ridge({self.kernel}, lam={show(self.lam)}, mean={self.mean!r}, solver={self.solver}, "
            f"scale={show(self.scale)}, dtype={self.dtype}, likelihood={self.likelihood})"
        )


class Fit(Module):
    """A fitted `Ridge`: an immutable pytree. Results have one trailing axis of t if y had one.

    Attributes:
        model: The model that was fitted.
        report: The solver used, its residual, and any jitter or loss of rank.
        cache: The factor that variances need. It is never saved or pickled, and is rebuilt on demand.
    """

    model: Ridge
    posterior: Posterior
    report: Report
    input_shape: tuple[int, ...] = eqx.field(static=True)
    output_shape: tuple[int, ...] = eqx.field(static=True)
    column_names: tuple[str, ...] | None = eqx.field(static=True)
    cache: Any = None

    @property
    @entry_point
    def coef(self) -> Array:
        """The dual coefficients α, (n,) or (n, t)."""
        require_precision(self.model.dtype)
        return self._per_output(self._pinned_posterior().coefficients())

    @property
    @entry_point
    def weights(self) -> Array:
        """After `Primal`, the weights w = Ψᵀα of the kernel's features Ψ, (m,) or (m, t)."""
        require_precision(self.model.dtype)
        return self._per_output(self.posterior.weights())

    @entry_point
    def predict(self, Z: Any) -> Array:
        """The expected y at each row of Z (m, d), as (m,) or (m, t). Under plain noise it is `latent`."""
        if self.model.likelihood.predicts_latent:
            return self.latent(Z)
        means = self._predictive(lambda latent: self.model.likelihood.moments(latent)[0], Z, None)
        return self._per_output(require_finite_result(means, "A prediction"))

    @entry_point
    def quantile(self, Z: Any, levels: Any, sample_weight: Any = None) -> Array:
        """The values that a new observation stays below with probabilities `levels` (L,), as (m, L) or (m, L, t).

        One number for `levels` drops that axis.

        Examples:
            >>> import kernax as kx
            >>> kx.Ridge(kx.RBF(), lam=0.5).fit([0.0], [3.0]).quantile([0.0], [0.5, 0.975]).round(2)
            array([[2.  , 3.79]])
        """
        levels = as_levels(levels)
        stacked = xp.asarray(levels, widest()).reshape(-1, 1, 1)
        found = self._predictive(lambda f: self.model.likelihood.quantile(f, stacked).swapaxes(0, 1), Z, sample_weight)
        return deliver(found.reshape(len(found), *levels.shape, *self.output_shape))

    @entry_point
    def log_density(self, Z: Any, y: Any, sample_weight: Any = None) -> Array:
        """log p(y) for a new observation y at each row of Z by itself, as (m,) or (m, t); (m,) for classes."""
        likelihood = self.model.likelihood
        y = as_targets(y, len(self._checked(Z)), "y", "Z")
        y = likelihood.checked(to_numpy(y).reshape(len(y), -1).astype(widest()))
        if y.shape[1] != np.prod(self.output_shape):
            raise ValueError(f"y has {y.shape[1]} outputs, but the fit has {int(np.prod(self.output_shape))}.")
        found = self._predictive(likelihood.log_predictive, Z, sample_weight, y)
        return self._per_output(found) if found.shape == y.shape else deliver(found[:, 0])

    def _predictive(self, function: Callable, Z: Any, sample_weight: Any, *rows: Array) -> Array:
        """function(f and the noise at Z, *rows), for a few rows at a time, since each has many nodes."""
        return by_chunks(function, self.model.likelihood.chunk_rows(), self._latent_at(Z, sample_weight), *rows)

    @entry_point
    def _latent_at(self, Z: Any, sample_weight: Any) -> Latent:
        self._require_same_likelihood()
        Z = to_numpy(self._checked(Z)).astype(widest())
        weight = to_numpy(as_weights(sample_weight, len(Z))).astype(widest())
        both = to_numpy(require_finite_result(self._map_rows(_moments, Z), "A prediction"))
        with np.errstate(divide="ignore"):
            return self.model.latent(Z, weight, both[:, :-1], both[:, -1])

    def _require_same_likelihood(self) -> None:
        if self.model.likelihood.is_closed() or transforming():
            return
        now = self.model.likelihood.snapshot(self.input_shape[1])
        if self._remembered("likelihood", lambda: now) != now:
            raise ValueError(
                "The likelihood reads a value that has changed since this fit was made. Fit again, and to keep several "
                "fits, make that value a field."
            )

    @entry_point
    def latent(self, Z: Any) -> Array:
        """The mean of f, m(z) + k(z, X) α, for each row of Z (m, d), as (m,) or (m, t)."""
        Z = self._checked(Z)
        with engine(self._is_numpy and self.posterior.host_predicts(len(Z))):
            means = self.posterior.map_rows(partial(_mean, self._laid_out(Z)), Z)
        return self._per_output(require_finite_result(means, "A prediction"))

    @entry_point
    def variance(self, Z: Any, noise: bool = False, sample_weight: Any = None) -> Array:
        """The function's variance at each row of Z, as (m,) or (m, t).

        It is scale · (k(z, z) − k(z, X)(K + λI)⁻¹k(X, z)), plus the uncertainty of a fitted mean.
        With `noise`, it is a new observation's: under `Gaussian`, scale · λ / sample_weight is added.
        """
        Z = self._checked(Z)
        if sample_weight is not None and not noise:
            raise ValueError("sample_weight sets the noise of new observations, so it needs noise=True.")
        if noise and not self.model.likelihood.is_plain:
            return self._per_output(self._predictive(lambda f: self.model.likelihood.moments(f)[1], Z, sample_weight))
        variances = require_finite_result(self._map_rows(_variance, Z), "A variance")
        if transforming() and self.model.dtype == np.float32 and self.report.solver != "Primal":
            # A traced fit cannot turn to float64, and rounding would be most of these.
            variances = nan_unless(self.model.lam > _LEAST_FLOAT32_LAM * jnp.mean(self.model.kernel.diag(Z)), variances)
        if noise:
            weight = as_weights(sample_weight, len(Z)).astype(widest())
            with np.errstate(divide="ignore"):
                variances = variances + (self.model.lam / weight).astype(variances.dtype)
        scaled = self._scaled(variances)
        # A caller's root would have an infinite slope at 0.
        return jnp.where(scaled == 0, jnp.finfo(scaled.dtype).tiny ** 0.5, scaled) if transforming() else scaled

    @entry_point
    def components(self, Z: Any, about: Any = None) -> list[Component]:
        """Each term of a sum at the rows of Z, and then any fitted mean. Their means add up to `latent(Z)`.

        Term j has the mean kⱼ(z, X) α and the variance scale · (kⱼ(z, z) − kⱼ(z, X)(K + λI)⁻¹kⱼ(X, z)), plus what the
        fitted mean adds. The data cannot tell which term holds a constant, and that doubt is in each variance. Given
        rows `about`, such as X, each component is taken less its average over them, which leaves the doubt about its
        shape. Of more than 512 such rows, an even selection is used.

        Examples:
            >>> import kernax as kx
            >>> fit = kx.Ridge(3.0 * kx.RBF() + 1.0 * kx.Matern(), lam=1.0).fit([0.0], [5.0])
            >>> for part in fit.components([0.0]):
            ...     print(*part.mean.round(2), *part.variance.round(2))
            3.0 1.2
            1.0 0.8
        """
        Z, found = self._checked(Z), []
        if about is not None:
            about = to_numpy(self._checked(about, "about")).astype(widest())
            about = about[:: -(-len(about) // _MOST_AVERAGED)]
        with self._with_cache(Z) as (posterior, cache):
            for part in parts(posterior.portable(), about):
                both = posterior.map_rows(partial(_part_moments, posterior, cache, part), Z, cache)
                found.append(require_finite_result(both, "A component"))
        names = [*map(str, self.model.kernel.additive_terms()), "mean"]
        return [
            Component(name, self._per_output(both[:, :-1]), self._scaled(both[:, -1]))
            for name, both in zip(names, found, strict=False)
        ]

    @entry_point
    def covariance(self, Z: Any) -> Array:
        """The function's joint covariance at the rows of Z, as (m, m) or (m, m, t)."""
        return self._scaled(self._unit_covariance(self._checked(Z), copies=3 + int(np.prod(self.output_shape))))

    @entry_point
    def sample(self, key: Any, Z: Any, count: int = 1) -> Array:
        """Draw `count` functions at the rows of Z, as (count, m) or (count, m, t). `key` is a JAX key or an integer."""
        Z = self._checked(Z)
        require_room_for_draws((count, *self.output_shape), len(Z))
        draws = to_numpy(draw_normal(key, self._unit_covariance(Z, copies=6), (count, *self.output_shape)))
        draws = namespace(draws).moveaxis(draws, -1, 1)
        return deliver(self.latent(Z) + draws * (self.model.latent_scale**0.5).squeeze().astype(draws.dtype))

    def _map_rows(self, method: Callable, Z: Array) -> Array:
        with self._with_cache(Z) as (posterior, cache):
            return posterior.map_rows(partial(method, posterior, cache), Z, cache)

    def _checked(self, Z: Any, name: str = "Z") -> Array:
        require_precision(self.model.dtype)
        require_same_columns(self.column_names, column_names(Z), name)
        return as_inputs(Z, name, self.input_shape[1])

    @property
    def _is_numpy(self) -> bool:
        """False for a fit that came out of `jit`, whose arrays stay with XLA."""
        return not isinstance(self.report.ok, jax.Array)

    def _laid_out(self, Z: Array, cache: Any = None) -> Posterior:
        """The posterior for the present engine, sent to the device once if several chunks will use it."""
        posterior = self._pinned_posterior().laid_out(cache)
        return resident(posterior) if len(Z) > 512 else posterior

    def _pinned_posterior(self) -> Posterior:
        """A fit that was loaded is held to the user's code as it first finds it."""
        if self.model.kernel.is_closed() and self.posterior.is_complete:
            return self.posterior

        pinned = partial(self.model.pinned, columns=self.input_shape[1])
        return self._remembered("posterior", lambda: self.posterior.map_kernel(pinned).completed())

    def _pinned_model(self) -> Ridge:
        """The model, with the kernel that made this fit."""
        kernels = filter(is_kernel, jax.tree.leaves(self._pinned_posterior(), is_leaf=is_kernel))
        return replace(self.model, kernel=next(kernels))

    @entry_point
    def _probe(self) -> np.ndarray | None:
        """What the user's code in the model gives at a few rows, by which a file knows it again."""
        model, columns = self.model, self.input_shape[1]
        if model.lam.ndim or (model.kernel.is_closed() and model.likelihood.is_closed()):
            return None
        X = np.asarray(getattr(self.posterior, "X", np.linspace(0.1, 0.9, 3 * columns).reshape(3, -1))[:3], float)
        with np.errstate(all="ignore"):
            values = (
                self._pinned_model().kernel.block(X, X, X.dtype),
                model.likelihood.own_formula(X, np.full((len(X), 1), 0.5)),
            )
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(values)])

    def _portable(self) -> Fit:
        """Without what belongs to this process: the factor, and snapshots of the user's code."""
        structure = jax.tree.structure(self.model.kernel)
        posterior = self.posterior.portable().map_kernel(
            lambda own: jax.tree.unflatten(structure, jax.tree.leaves(own))
        )
        return replace(self, cache=None, posterior=posterior)

    def _remembered[T](self, name: str, build: Callable[[], T]) -> T:
        """What `build` gave when first asked. It is kept outside the pytree, whose structure must not change."""
        if (key := (id(self), name)) in _REMEMBERED:
            return _REMEMBERED[key]
        value = build()
        if not transforming():
            _REMEMBERED[key] = value
            weakref.finalize(self, _REMEMBERED.pop, key, None)
        return value

    @contextlib.contextmanager
    def _with_cache(self, Z: Array) -> Iterator[tuple[Posterior, Any]]:
        """In the engine that gives variances, the posterior laid out for it and the cache."""
        cache = _REMEMBERED.get((id(self), "cache")) if self.cache is None else self.cache
        with engine(self._is_numpy and self.posterior.host_gives_variances(cache, len(Z))):
            if cache is None:
                cache = self._remembered("cache", lambda: self._laid_out(Z).build_cache())
            yield self._laid_out(Z, cache), cache

    def _unit_covariance(self, Z: Array, copies: int) -> Array:
        needed = len(Z) * (copies * len(Z) + 4 * self.posterior.size) * self.model.dtype.itemsize
        require_memory(needed, f"The joint covariance of {len(Z):,} rows", "Use variance(), or fewer rows.")
        with self._with_cache(Z) as (posterior, cache):
            covariance = to_numpy(_covariance(posterior, cache, laid_out(Z, widest())))
        return require_finite_result(covariance[: len(Z), : len(Z)], "The covariance")

    def _per_output(self, columns: Array) -> Array:
        return deliver(columns.reshape(len(columns), *self.output_shape))

    def _scaled(self, unit: Array) -> Array:
        scale = namespace(scale := self.model.latent_scale).broadcast_to(scale.squeeze(), self.output_shape)
        return deliver(
            namespace(unit, scale).multiply(unit.reshape(unit.shape + (1,) * scale.ndim), scale.astype(unit.dtype))
        )

    def __getstate__(self) -> dict:
        return vars(self._portable())

    def __copy__(self) -> Fit:
        return replace(self)

    def __deepcopy__(self, memo: dict) -> Fit:
        return jax.tree.map(lambda leaf: copy.deepcopy(leaf, memo), replace(self, cache=None))

    def __repr__(self) -> str:
        return f"Fit({self.model}, rows={self.input_shape[0]}, {self.report})"
