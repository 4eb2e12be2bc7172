"""A fitted model."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from kernax.arrays import Array, concrete, namespace, scan, transforming, xp
from kernax.checks import (
    as_inputs,
    as_levels,
    as_targets,
    as_weights,
    column_names,
    require_finite_result,
    require_same_columns,
    require_same_index,
)
from kernax.device import require_memory
from kernax.engine import engine, program, resident
from kernax.kernels.base import is_kernel
from kernax.kernels.derivatives import require_smooth
from kernax.kernels.matrices import laid_out
from kernax.likelihoods.quadrature import Latent, by_chunks
from kernax.linalg.sampling import draw_normal, require_room_for_draws
from kernax.linalg.tiles import map_rows
from kernax.model import updates
from kernax.model.means import function_at
from kernax.model.paths import Paths
from kernax.parameters import Module, replace
from kernax.precision import deliver, entry_point, require_precision, to_numpy, widest
from kernax.solvers import Report
from kernax.solvers.base import Posterior, nan_unless
from kernax.solvers.parts import parts, slope
from kernax.solvers.rows import Data

if TYPE_CHECKING:
    from kernax.model.ridge import Ridge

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
# Rows do not affect one another, so one pass in reverse gives every row's slope along every column.
_mean_slopes = jax.jit(lambda posterior, Z: jax.jacrev(lambda Z: posterior.mean(Z).sum(axis=0))(Z).transpose(1, 2, 0))
_variance = _program_unless_iterative(lambda posterior, cache, Z: posterior.moments(cache, Z)[:, -1])
_moments = _program_unless_iterative(lambda posterior, cache, Z: posterior.moments(cache, Z))
_part_moments = _program_unless_iterative(lambda posterior, *arguments: posterior.part_moments(*arguments))
_covariance = _program_unless_iterative(lambda posterior, cache, Z: posterior.covariance(cache, Z))


def _sent(posterior: Posterior, Z: Array) -> Posterior:
    """On the device once, if several chunks will use it."""
    return resident(posterior) if len(Z) > 512 else posterior


class Component(NamedTuple):
    """One additive part of a fit: its kernel's formula or "mean", and its mean and variance, each (m,) or (m, t)."""

    name: str
    mean: Array
    variance: Array


class Gradient(NamedTuple):
    """The mean and the variance of the function's slope along each column, each (m, d) or (m, d, t)."""

    mean: Array
    variance: Any


class Fit(Module):
    """A fitted `Ridge`: an immutable pytree. Results have one trailing axis of t if y had one.

    Attributes:
        model: The model that was fitted.
        report: The solver used, its residual, and any jitter or loss of rank.
        cache: The factor that variances need. It is never saved or pickled, and is rebuilt on demand.
        filled: `rows`, once it has room for more. The first entry of `input_shape` is then 0.
    """

    # Equinox evaluates annotations at once, and `Ridge` imports this module.
    model: "Ridge"  # noqa: UP037
    posterior: Posterior
    report: Report
    input_shape: tuple[int, ...] = eqx.field(static=True)
    output_shape: tuple[int, ...] = eqx.field(static=True)
    column_names: tuple[str, ...] | None = eqx.field(static=True)
    cache: Any = None
    filled: Any = None

    @property
    def rows(self) -> Any:
        """How many rows it has been given."""
        return self.input_shape[0] if self.filled is None else self.filled[()]

    @property
    @entry_point
    def coef(self) -> Array:
        """The dual coefficients α, (n,) or (n, t)."""
        require_precision(self.model.dtype)
        return self._per_output(self._trimmed()._pinned_posterior().coefficients())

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
        self._require_same_code()
        Z = to_numpy(self._checked(Z)).astype(widest())
        weight = to_numpy(as_weights(sample_weight, len(Z))).astype(widest())
        both = to_numpy(require_finite_result(self._map_rows(_moments, Z), "A prediction"))
        with np.errstate(divide="ignore"):
            return self.model.latent(Z, weight, both[:, :-1], both[:, -1])

    def _require_same_code(self) -> None:
        if (self.model.likelihood.is_closed() and not callable(self.model.mean)) or transforming():
            return
        now = self.model.snapshot(self.input_shape[1])
        for name, then, own in zip(("likelihood", "mean"), self._remembered("code", lambda: now), now, strict=True):
            if then != own:
                raise ValueError(
                    f"The {name} reads a value that has changed since this fit was made. Fit again, and to keep "
                    "several fits, make that value a field."
                )

    @entry_point
    def latent(self, Z: Any) -> Array:
        """The mean of f, m(z) + k(z, X) α, for each row of Z (m, d), as (m,) or (m, t)."""
        means = self._mean_of(self._pinned_posterior(), Z := self._checked(Z))
        if callable(self.model.mean):
            self._require_same_code()
            means = self.model.with_mean(Z, means)
        return self._per_output(require_finite_result(means, "A prediction"))

    def _mean_of(self, posterior: Posterior, Z: Array) -> Array:
        with engine(self._is_numpy and posterior.host_predicts(len(Z))):
            return posterior.map_rows(partial(_mean, _sent(posterior.laid_out(), Z)), Z)

    @entry_point
    def gradient(self, Z: Any, variances: bool = True) -> Gradient:
        """The slopes of f at each row of Z (m, d), with their variances. The kernel must be smooth.

        Along column c, the mean is ∂k(z, X)/∂z_c · α, and the variance is as in `variance`, with ∂²k(z, z′)/∂z_c∂z′_c.
        With `variances=False` they are None, and a row costs O(n) where it would cost O(n²d).

        Examples:
            >>> import kernax as kx
            >>> slope = kx.Ridge(kx.RBF(), lam=1.0).fit([0.0], gradients=[4.0]).gradient([0.0])
            >>> slope.mean.round(6), slope.variance.round(6)
            (array([[2.]]), array([[0.5]]))
        """
        Z = self._checked(Z)
        require_smooth(self._pinned_model().kernel, Z)
        return self._slopes(Z, Z.shape[1], variances)

    def _slopes(self, Z: Array, columns: int, variances: bool) -> Gradient:
        """Along the first so many columns."""
        self._require_same_code()
        directions, outputs = np.eye(columns, Z.shape[1], dtype=widest()), self.posterior.outputs

        def along(_: None, direction: Array) -> tuple[None, Array]:
            part = slope(posterior.portable(), direction)
            return None, posterior.map_rows(partial(_part_moments, posterior, cache, part), Z, cache)

        def of_mean(Z: Array) -> Array:
            at = partial(self.model.mean_at, outputs=outputs)
            return jax.vmap(lambda step: jax.jvp(at, (Z,), (0 * Z + step,))[1], out_axes=1)(directions)

        if variances:
            with self._with_cache(Z) as (posterior, cache):
                found = scan(along, None, directions)[1].swapaxes(0, 1)
        else:
            with engine(host=False):
                found = map_rows(partial(_mean_slopes, self._laid_out(Z)), Z, widest())[:, :columns]
        found = require_finite_result(found, "A slope")
        means = found[..., :outputs] + (function_at(of_mean, Z) if callable(self.model.mean) else 0)
        means = deliver(means.astype(found.dtype).reshape(len(Z), columns, *self.output_shape))
        return Gradient(means, self._scaled(found[..., -1]) if variances else None)

    @entry_point
    def update(self, X: Any, y: Any = None, sample_weight: Any = None, *, gradients: Any = None) -> Fit:
        """The fit to its rows and these, with the same parameters, in O(n²) a row. This fit stays as it is.

        The result has room to spare, so further updates keep its shapes and reuse compiled code until that is used up.
        Under a JAX transform it cannot grow, and holds NaN if it would have to: see `with_capacity`.

        Examples:
            >>> import kernax as kx
            >>> kx.Ridge(kx.RBF(), lam=2.0).fit([0.0], [3.0]).update([0.0], [5.0]).predict([0.0]).round(6)
            array([2.])
        """
        if gradients is not None:
            raise ValueError("This fit was made without gradients. Give it gradients= too, NaN if none is measured.")
        self._checked(X, "X")
        self._require_same_code()
        require_same_index(X, sample_weight=sample_weight)
        X, y, _ = Data.checked(X, y, None)[0]
        data = Data(X, self.model.likelihood.checked(y), as_weights(sample_weight, len(X), are_all=False))
        if data.y.shape[1] != np.prod(self.output_shape):
            raise ValueError(f"y has {data.y.shape[1]} outputs, but the fit has {int(np.prod(self.output_shape))}.")
        return self._with_same_code(updates.updated(self, data))

    @entry_point
    def with_capacity(self, rows: int) -> Fit:
        """This fit, with room for `update` to bring it to so many rows, as `lax.scan` needs.

        Up to a capacity of 1,024, its shapes do not depend on how many rows it has, so new fits reuse code too.
        """
        return self._with_same_code(updates.with_capacity(self, rows))

    def _with_same_code(self, fit: Fit) -> Fit:
        if code := _REMEMBERED.get((id(self), "code")):
            fit._remembered("code", lambda: code)
        return fit

    def _counted(self) -> Fit:
        """With its rows in `input_shape`, if they are one known number."""
        if self.filled is None or (rows := concrete(self.filled)) is None or rows.ndim:
            return self
        return replace(self, input_shape=(int(rows), self.input_shape[1]), filled=None)

    def _trimmed(self) -> Fit:
        """The same, without its spare room."""
        if (fit := self._counted()) is self:
            return self
        return replace(fit, posterior=self._pinned_posterior().trimmed(fit.rows), cache=None)

    @entry_point
    def paths(self, key: Any, count: int = 1, frequencies: int = Paths.FREQUENCIES) -> Any:
        """Draw `count` functions, as one pytree that takes Z (m, d) and gives (count, m) or (count, m, t).

        A draw's value at a point does not depend on the other points, takes O(n + frequencies), and is differentiable.
        Their mean is exact. Their variance is off by about 2 / √frequencies of itself. `key` is as in `sample`.

        Examples:
            >>> import kernax as kx
            >>> draws = kx.Ridge(kx.RBF(), lam=1e-8).fit([0.0], [3.0]).paths(0, 2)
            >>> draws([0.0]).round(2)
            array([[3.],
                   [3.]])
        """
        paths = Paths.of(self, key, count, frequencies)
        self._with_same_code(paths.fit)
        return paths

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
        if callable(self.model.mean):
            self._require_same_code()
            mean = self.model.with_mean(Z, 0 * both[:, :-1])
            mean = mean if about is None else mean - self.model.mean_at(about, mean.shape[1]).mean(axis=0)
            found.append(xp.column_stack([mean, 0 * both[:, -1]]))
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
    def _basis_size(self) -> int:
        return self.posterior.size

    @property
    def _is_numpy(self) -> bool:
        """False for a fit that came out of `jit`, whose arrays stay with XLA."""
        return not isinstance(self.report.ok, jax.Array)

    def _laid_out(self, Z: Array, cache: Any = None) -> Posterior:
        """The posterior for the present engine."""
        return _sent(self._pinned_posterior().laid_out(cache), Z)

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
        if model.lam.ndim or (model.kernel.is_closed() and model.likelihood.is_closed() and not callable(model.mean)):
            return None
        X = np.asarray(getattr(self.posterior, "X", np.linspace(0.1, 0.9, 3 * columns).reshape(3, -1))[:3], float)
        with np.errstate(all="ignore"):
            values = (
                self._pinned_model().kernel.block(X, X, X.dtype),
                model.likelihood.own_formula(X, np.full((len(X), 1), 0.5)),
                model.mean_at(X, self.posterior.outputs) if callable(model.mean) else (),
            )
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(values)])

    def _portable(self) -> Fit:
        """Without what belongs to this process: the factor, and snapshots of the user's code."""
        structure, fit = jax.tree.structure(self.model.kernel), self._trimmed()
        posterior = fit.posterior.portable().map_kernel(lambda own: jax.tree.unflatten(structure, jax.tree.leaves(own)))
        # A batch of fits keeps its spare room, as rows of weight zero.
        rows = fit.rows if fit.filled is None else posterior.size
        return replace(fit, cache=None, posterior=posterior, input_shape=(rows, fit.input_shape[1]), filled=None)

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
        return jax.tree.map(
            lambda leaf: copy.deepcopy(leaf, memo), replace(self, cache=None) if self.filled is None else self
        )

    def __repr__(self) -> str:
        return f"Fit({self.model}, rows={self.rows}, {self.report})"
