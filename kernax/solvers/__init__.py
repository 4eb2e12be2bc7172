"""Solvers, one to a file, behind the interface in `base`."""

from kernax.solvers.base import Report, Solver, SolverError
from kernax.solvers.cholesky import Cholesky
from kernax.solvers.conjugate_gradient import ConjugateGradient
from kernax.solvers.eigen import Eigen
from kernax.solvers.nystrom import Nystrom
from kernax.solvers.planner import Auto
from kernax.solvers.primal import Primal
from kernax.solvers.state_space import StateSpace
from kernax.solvers.vecchia import Vecchia

__all__ = [
    "Auto",
    "Cholesky",
    "ConjugateGradient",
    "Eigen",
    "Nystrom",
    "Primal",
    "Report",
    "Solver",
    "SolverError",
    "StateSpace",
    "Vecchia",
]
