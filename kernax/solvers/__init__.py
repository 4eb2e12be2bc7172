"""Solvers, one to a file, behind the interface in `base`."""

from kernax.solvers.auto import Auto
from kernax.solvers.base import Report, Solver, SolverError
from kernax.solvers.cholesky import Cholesky
from kernax.solvers.eigen import Eigen

__all__ = ["Auto", "Cholesky", "Eigen", "Report", "Solver", "SolverError"]
