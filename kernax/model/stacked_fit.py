"""A fit to slopes or to correlated outputs."""

from typing import Any

import jax
import numpy as np

from kernax.arrays import Array, namespace
from kernax.checks import as_weights
from kernax.kernels.channels import Channels
from kernax.kernels.derivatives import require_smooth
from kernax.likelihoods.quadrature import Latent
from kernax.model.fit import Component, Fit, Gradient
from kernax.model.measurements import Measurements
from kernax.model.paths import Paths
from kernax.model.updates import advanced, require_capacity
from kernax.parameters import Module, replace
from kernax.precision import deliver, entry_point, to_numpy


class StackedFit(Fit):
    """A `Fit` whose `posterior` is the fit to the stacked rows. Each method asks that for some channels."""

    posterior: Any

    @property
    def _channels(self) -> Channels:
        return self.posterior.model.likelihood.channels

    @property
    def _basis_size(self) -> int:
        return self.posterior._basis_size * len(self._channels.predicted)

    def _rows(self, Z: Any, channels: np.ndarray | None = None, name: str = "Z") -> Array:
        return self._channels.rows(self._checked(Z, name), self._channels.predicted if channels is None else channels)

    def _weights(self, sample_weight: Any, Z: Any) -> Array | None:
        if sample_weight is None:
            return None
        return as_weights(sample_weight, len(self._checked(Z))).repeat(len(self._channels.predicted))

    def _in_units(self, flat: Array, power: int = 1, level: bool = False) -> Array:
        """(..., m · t) in the solver's units as (..., m, t) in y's."""
        channels, index = self._channels, self._channels.predicted
        table = to_numpy(flat).reshape(*flat.shape[:-1], -1, len(index)) * to_numpy(channels.unit)[index] ** power
        return (table + level * to_numpy(channels.level)[index]).astype(flat.dtype)

    def _shaped(self, table: Array) -> Array:
        return deliver(table.reshape(*table.shape[:-1], *self.output_shape))

    @property
    def coef(self) -> Array:
        """The dual coefficient of each measurement, point by point, in the solver's units."""
        return self.posterior.coef

    @property
    def weights(self) -> Array:
        return self.posterior.weights

    @entry_point
    def latent(self, Z: Any) -> Array:
        return self._shaped(self._in_units(self.posterior.latent(self._rows(Z)), level=True))

    @entry_point
    def variance(self, Z: Any, noise: bool = False, sample_weight: Any = None) -> Array:
        variances = self.posterior.variance(self._rows(Z), noise, self._weights(sample_weight, Z))
        return self._shaped(self._in_units(variances, 2))

    @entry_point
    def _latent_at(self, Z: Any, sample_weight: Any) -> Latent:
        mean, *variances = self.posterior._latent_at(self._rows(Z), self._weights(sample_weight, Z))
        return Latent(self._in_units(mean[:, 0], level=True), *(self._in_units(part[:, 0], 2) for part in variances))

    @entry_point
    def gradient(self, Z: Any, variances: bool = True) -> Gradient:
        (rows, columns), unit = self._checked(Z).shape, to_numpy(self._channels.unit)
        if self.model.outputs is None and variances:
            both = self.posterior._latent_at(self._rows(Z, 1 + np.arange(columns)), None)[:2]
            return Gradient(*(deliver(part.reshape(rows, -1) * unit[1:] ** (1 + i)) for i, part in enumerate(both)))
        if self.model.outputs is not None:
            require_smooth(self.posterior._pinned_model().kernel.kernel, self._checked(Z))
        both, unit = self.posterior._slopes(self._rows(Z), columns, variances), unit[self._channels.predicted]
        mean, variance = jax.tree.map(lambda part: to_numpy(part).reshape(rows, -1, columns).swapaxes(1, 2), both)
        return Gradient(self._shaped(mean * unit), self._shaped(variance * unit**2) if variances else None)

    @entry_point
    def components(self, Z: Any, about: Any = None) -> list[Component]:
        def of_output(channel: np.ndarray) -> list[Component]:
            return self.posterior.components(
                self._rows(Z, channel), None if about is None else self._rows(about, channel, "about")
            )

        found = []
        for parts in zip(*map(of_output, self._channels.predicted[:, None]), strict=True):
            (name, *_), means, variances = zip(*parts, strict=True)
            mean = self._in_units(_interleaved(means), level=name == "mean" and about is None)
            found.append(Component(name, self._shaped(mean), self._shaped(self._in_units(_interleaved(variances), 2))))
        return found

    @entry_point
    def covariance(self, Z: Any) -> Array:
        each = [self.posterior.covariance(self._rows(Z, channel)) for channel in self._channels.predicted[:, None]]
        return self._shaped(self._in_units(_interleaved(each), 2))

    @entry_point
    def sample(self, key: Any, Z: Any, count: int = 1) -> Array:
        return self._shaped(self._in_units(self.posterior.sample(key, self._rows(Z), count), level=True))

    def paths(self, key: Any, count: int = 1, frequencies: int = Paths.FREQUENCIES) -> Any:
        paths = self.posterior.paths(key, count, frequencies)
        return StackedPaths(replace(self, posterior=paths.fit), paths)

    @entry_point
    def update(self, X: Any, y: Any = None, sample_weight: Any = None, *, gradients: Any = None) -> StackedFit:
        self._checked(X, "X")
        measured = Measurements.checked(X, y, sample_weight, gradients, self.model.outputs is None)
        if measured.is_empty:
            return self._around(self.posterior, len(measured.X))
        data = measured.stacked(self._channels)[0]
        return self._around(self.posterior.update(data.X, data.y[:, 0], data.weight), len(measured.X))

    @entry_point
    def with_capacity(self, rows: int) -> StackedFit:
        require_capacity(self, rows)
        return self._around(self.posterior.with_capacity(rows * len(self._channels.unit)), 0)

    def _around(self, inner: Fit, more: int) -> StackedFit:
        counted = replace(self, input_shape=(0, self.input_shape[1]), filled=advanced(self.rows, more))
        return replace(counted, posterior=inner, report=inner.report)

    def _portable(self) -> Fit:
        return replace(self._counted(), posterior=self.posterior._portable())

    def _probe(self) -> None:
        return None


def _interleaved(outputs: Any) -> Array:
    """Arrays (..., m), one for each of t outputs, as (..., m · t)."""
    return namespace(*outputs).stack(outputs, axis=-1).reshape(*outputs[0].shape[:-1], -1)


class StackedPaths(Module):
    """The `Paths` of such a fit. A draw's outputs are correlated."""

    fit: StackedFit
    stacked: Paths

    @entry_point
    def __call__(self, Z: Any) -> Array:
        return self.fit._shaped(self.fit._in_units(self.stacked(self.fit._rows(Z)), level=True))
