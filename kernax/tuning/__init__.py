"""Tuning by gradient: starts, steps, stopping and history."""

from kernax.tuning.priors import LogNormal
from kernax.tuning.result import TuneResult, TuningInterrupted
from kernax.tuning.tune import tune

__all__ = ["LogNormal", "TuneResult", "TuningInterrupted", "tune"]
