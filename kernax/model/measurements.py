"""A table of measurements with blanks, a column for each channel."""

from typing import Any, NamedTuple

import numpy as np

from kernax.arrays import Array, concrete, namespace, stop_gradient, xp
from kernax.checks import (
    as_inputs,
    as_numbers,
    as_targets,
    as_weights,
    column_names,
    require_same_columns,
    require_same_index,
)
from kernax.kernels.channels import Channels
from kernax.precision import widest
from kernax.solvers.rows import Data


class Measurements(NamedTuple):
    """Points X (n, d), and y and weight (n, c), which are both 0 at a blank."""

    X: Array
    y: Array
    weight: Array

    @staticmethod
    def checked(X: Any, y: Any, sample_weight: Any, gradients: Any, has_slopes: bool, suffix: str = "") -> Measurements:
        """From the user's arrays: the outputs, or else the value and then the slopes, of which either may be None."""
        require_same_index(X, **{"y" + suffix: y, "sample_weight": sample_weight, "gradients": gradients})
        names, X = column_names(X), as_inputs(X, "X" + suffix)
        y = np.full(len(X), np.nan) if y is None else as_targets(y, len(X), "y" + suffix, "X" + suffix, blanks=True)
        y = y.reshape(len(X), -1).astype(widest())
        if gradients is not None and not has_slopes:
            raise ValueError(
                "Gradients are of one output, so they do not go with Correlated. Fit each output by itself."
            )
        if has_slopes:
            if y.shape[1] > 1:
                raise ValueError(f"Gradients are of one output, but y{suffix} has {y.shape[1]}. Fit each by itself.")
            slopes = np.full(X.shape, np.nan) if gradients is None else _as_slopes(gradients, X.shape, names)
            y = namespace(y, slopes).hstack([y, slopes.astype(y.dtype)])
        # Concrete arrays stay so inside a transform, where their blanks can then be left out.
        own = as_weights(sample_weight, len(X), are_all=False).astype(y.dtype)
        library, blank = namespace(y, own), namespace(y).isnan(y)
        weight = library.where(blank, 0, own[:, None])
        return Measurements(X, library.where(blank, 0, y), weight)

    @property
    def is_empty(self) -> bool:
        """Whether nothing is known to have been measured."""
        return (weight := concrete(self.weight)) is not None and not weight.any()

    def nonempty(self, name: str) -> Measurements:
        """Raise if it `is_empty`."""
        if self.is_empty:
            raise ValueError(f"{name} has no measurement: every value is blank, or has weight zero.")
        return self

    @property
    def counts(self) -> Array:
        """How often each channel was measured."""
        return (self.weight > 0).sum(axis=0)

    @property
    def is_complete(self) -> bool:
        """Whether every channel is known to be measured at every point."""
        return (weight := concrete(self.weight)) is not None and bool(weight.all())

    @property
    def level(self) -> Array:
        """Each channel's mean."""
        return xp.sum(stop_gradient(self.y) * (self.weight > 0), axis=0) / xp.maximum(self.counts, 1)

    def deviations(self, level: Array) -> Array:
        """y less a level, and 0 at blanks."""
        return (stop_gradient(self.y) - level) * (self.weight > 0)

    def stacked(self, channels: Channels) -> tuple[Data, np.ndarray]:
        """A row for each measurement, point by point, and its point's number. Traced blanks have weight 0."""
        if self.y.shape[1] != len(channels.unit):
            raise ValueError(f"y has {self.y.shape[1]} outputs, but the model has {len(channels.unit)}.")
        known = concrete(self.weight)
        points, channel = np.nonzero(np.ones(self.y.shape) if known is None else known)
        X, y = self.X[points].astype(widest()), (self.y - channels.level) / channels.unit
        X = namespace(X).column_stack([X, channel.astype(X.dtype)])
        return Data(X, y[points, channel, None], self.weight[points, channel]), points


def _as_slopes(gradients: Any, shape: tuple[int, ...], names: tuple[str, ...] | None) -> Array:
    own = column_names(gradients)
    if names and own and sorted(names) == sorted(own):
        require_same_columns(names, own, "gradients")
    slopes = as_numbers(gradients, "gradients", blanks=True)
    if slopes.shape != shape and (*slopes.shape, 1) != shape:
        raise ValueError(
            f"gradients must have X's shape {shape}, with NaN for a slope not measured, got {slopes.shape}."
        )
    return slopes.reshape(shape)
