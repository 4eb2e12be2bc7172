"""Losses to tune on."""

from kernax.objectives.base import Objective
from kernax.objectives.cross_validation import GCV, KFold, LeaveOneOut
from kernax.objectives.holdout import Holdout
from kernax.objectives.likelihood import MarginalLikelihood

__all__ = ["GCV", "Holdout", "KFold", "LeaveOneOut", "MarginalLikelihood", "Objective"]
