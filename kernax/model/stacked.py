"""Slopes and correlated outputs, as a model of one output with a row for each measurement."""

from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import numpy as np

from kernax.arrays import Array, concrete, stop_gradient, xp
from kernax.checks import (
    column_names,
)
from kernax.kernels.channels import Outputs, ValueAndSlopes
from kernax.kernels.correlated import Coregional
from kernax.kernels.derivatives import WithSlopes, require_smooth
from kernax.likelihoods.channel_noise import OutputNoise, SlopeNoise
from kernax.model.measurements import Measurements
from kernax.model.stacked_fit import StackedFit
from kernax.parameters import parameters, replace
from kernax.precision import to_numpy, widest
from kernax.solvers import Auto
from kernax.solvers.kronecker import Kronecker
from kernax.solvers.rows import Data

if TYPE_CHECKING:
    from kernax.model.ridge import Ridge


class Stack(NamedTuple):
    """A user's model with what it leaves to the data filled in, and its equal for stacked rows.

    Attributes:
        points: (N,), the row of X that each stacked row is from.
    """

    given: Any
    model: Any
    data: Data
    points: np.ndarray
    measured: Measurements

    @staticmethod
    def of(model: Ridge, X: Any, y: Any, sample_weight: Any, gradients: Any, tunes_noise: bool = False) -> Stack | None:
        """None if there are neither slopes nor correlated outputs."""
        if gradients is None and model.outputs is None:
            return None
        _require_supported(model, gradients)
        measured, model = (
            Measurements.checked(X, y, sample_weight, gradients, model.outputs is None).nonempty("y"),
            to_numpy(model),
        )
        if names := column_names(X):
            model = replace(model, kernel=model.kernel.with_column_names(names))
        given, stacked = (
            _with_slopes(model, measured, tunes_noise) if model.outputs is None else _mixed(model, measured)
        )
        channels = stacked.likelihood.channels
        data, points = measured.stacked(channels)
        solver = model.solver.map_points(lambda Z: channels.rows(Z, np.arange(len(channels.unit))))
        if model.outputs is not None and measured.is_complete and type(model.solver) is Auto:
            solver = Kronecker(len(measured.X))
        return Stack(given, replace(stacked, solver=solver, outputs=None, gradient_noise=None), data, points, measured)

    def fit(self, X: Any) -> StackedFit:
        """The user's fit."""
        inner, shape = self.model.fit(*self.arguments), () if self.given.outputs is None else self.measured.y.shape[1:]
        model = replace(self.given, dtype=inner.model.dtype)
        return StackedFit(model, inner, inner.report, self.measured.X.shape, shape, column_names(X))

    @property
    def arguments(self) -> tuple[Array, Array, Array]:
        """X, y and sample_weight for the stacked model."""
        return self.data.X, self.data.y[:, 0], self.data.weight

    @property
    def idle_parameters(self) -> list[str]:
        """With no values, λ already is the slopes' noise. A solver's points were copied for each channel."""
        no_values = self.given.outputs is None and not np.any(concrete(self.measured.counts[0]) != 0)
        own = [leaf.path for leaf in parameters({"solver": self.model.solver}) if eqx.is_inexact_array(leaf.value)]
        return own + ["gradient_noise"] * (no_values and self.model.likelihood.noise.size == 1)

    def unstacked(self, model: Any) -> Ridge:
        """The user's model with the values of a stacked one."""
        kernel, noise = model.kernel, model.likelihood.noise
        tuned = replace(self.given, kernel=kernel.kernel, lam=model.lam, mean=model.mean, scale=model.scale)
        if tuned.outputs is None:
            return replace(tuned, gradient_noise=noise)
        return replace(tuned, outputs=replace(tuned.outputs, loadings=kernel.loadings, own=kernel.own, noise=noise))


def _require_supported(model: Ridge, gradients: Any) -> None:
    what = "Correlated outputs" if gradients is None else "Gradients"
    if not model.likelihood.is_plain:
        raise ValueError(f"{what} take normal noise, not {type(model.likelihood).__name__}. Use Gaussian().")
    if model.solver.is_sequential:
        raise ValueError(f"{what} cannot be solved by {model.solver}. Use Auto(), ConjugateGradient() or Nystrom().")
    if model.scale.size > 1:
        raise ValueError(f"{what} take one number for scale, got shape {model.scale.shape}.")


def _mixed(model: Any, measured: Measurements) -> tuple[Ridge, Ridge]:
    if (counts := concrete(measured.counts)) is not None and not counts.all():
        raise ValueError(f"y has no value in column {counts.argmin()}, so nothing relates that output to the others.")
    level = measured.level * (model.trend != "zero")
    outputs = model.outputs.adapted(measured.deviations(level), measured.counts)
    kernel = Coregional(model.kernel, outputs.loadings, outputs.own)
    likelihood = OutputNoise(noise=outputs.noise, channels=Outputs(level, outputs.unit))
    return replace(model, outputs=outputs), replace(model, kernel=kernel, likelihood=likelihood)


def _with_slopes(model: Ridge, measured: Measurements, tunes_noise: bool) -> tuple[Ridge, Ridge]:
    X, noise, columns = stop_gradient(measured.X).astype(widest()), model.gradient_noise, measured.X.shape[1]
    if noise is not None and noise.shape not in ((), (columns,)):
        raise ValueError(f"gradient_noise has shape {noise.shape}, but X has {columns} columns.")
    require_smooth(model.pinned(model.kernel, columns), X)
    level, spread = measured.level * (np.arange(columns + 1) == 0), (X - X[0]).std(axis=0)
    if noise is None:
        # Tuning starts from noises in proportion to what was measured.
        squares = xp.sum(measured.deviations(level) ** 2, axis=0)
        values, slopes = squares[0] * measured.counts[1:].sum(), squares[1:].sum() * measured.counts[0]
        usable = (values > 0) & (slopes > 0) & tunes_noise
        noise = xp.where(usable, slopes / xp.where(usable, values, 1), 1)
    # A slope times its column's spread is in the units of a value.
    channels = ValueAndSlopes(level * (model.trend != "zero"), xp.append(1.0, 1 / xp.where(spread > 0, spread, 1)))
    stacked = replace(
        model, kernel=WithSlopes(model.kernel, channels), likelihood=SlopeNoise(noise=noise, channels=channels)
    )
    return model, stacked
