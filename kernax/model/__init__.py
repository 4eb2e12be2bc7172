"""The model and its fit."""

from kernax.model.fit import Fit
from kernax.model.ridge import Ridge

__all__ = ["Fit", "Ridge"]
