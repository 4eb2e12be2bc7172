"""The likelihood under forward mode, and its higher derivatives.

Its gradient has a closed form, which JAX can only run in reverse. The derivative along a tangent is the product with
that gradient, and the gradient's own derivatives come from a factorisation that JAX differentiates for itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

from kernax.arrays import Array, dot
from kernax.engine import in_turn
from kernax.kernels.distance import small_tiles
from kernax.precision import broadcasting, full_precision
from kernax.solvers.base import Evidence, Solver
from kernax.solvers.dual.detrending import detrend, scaled
from kernax.solvers.dual.evidence import unweighted
from kernax.solvers.problem import Problem

# A batch of models of up to so many rows is taken in turn, about so many differences of inputs at a time.
_FEW_ROWS, _ENTRIES = 512, 1 << 15


def _by_jax(problem: Problem) -> Evidence:
    system, Y, H = scaled(problem)
    with full_precision():
        lower = jnp.linalg.cholesky(system.matrix())
        fitted = detrend(Y, H, cho_solve((lower, True), jnp.hstack([Y, H])))
    quadratic = jnp.sum((Y - dot(H, fitted.beta)) * fitted.alpha, axis=0)
    return unweighted(Evidence(quadratic, 2 * jnp.sum(jnp.log(lower.diagonal()))), problem)


def _total(varied: Any, fixed: Any, evidence: Any) -> Array:
    problem, slopes = eqx.combine(varied, fixed)
    return sum(jnp.sum(term * slope) for term, slope in zip(evidence(problem), slopes, strict=True))  # type: ignore[return-value]


def _closed_form(function: Callable, varied: Any, fixed: Any, solver: Solver) -> Any:
    compute, (rows, columns) = (
        partial(function, varied, fixed, solver.evidence),
        eqx.combine(varied, fixed)[0].data.X.shape,
    )
    if rows > _FEW_ROWS:
        return compute()
    if (together := _ENTRIES // (rows**2 * max(columns, 4))) < 2:
        return in_turn(compute)
    with small_tiles():
        return in_turn(compute, together)


def _split(tree: Any, tangents: Any) -> tuple[Any, Any]:
    """The leaves that have a tangent, and the others."""
    return eqx.partition(tree, jax.tree.map(lambda tangent: tangent is not None, tangents, is_leaf=lambda x: x is None))


@eqx.filter_custom_jvp
def _with_gradient(inputs: tuple, *, solver: Solver) -> tuple[Array, Any]:
    return _closed_form(jax.value_and_grad(_total), inputs[0], inputs[1], solver)


@_with_gradient.def_jvp
@broadcasting
def _with_gradient_jvp(primals: tuple, tangents: tuple, *, solver: Solver) -> tuple:
    varied, fixed = _split(primals[0], tangents[0])
    return jax.jvp(lambda varied: jax.value_and_grad(_total)(*eqx.combine(varied, fixed), _by_jax), (varied,), tangents)


@eqx.filter_custom_jvp
def _value(inputs: tuple, *, solver: Solver, twice: bool) -> Array:
    return _closed_form(_total, inputs, inputs, solver)


@_value.def_jvp
@broadcasting
def _value_jvp(primals: tuple, tangents: tuple, *, solver: Solver, twice: bool) -> tuple[Array, Array]:
    parts = _split(primals[0], tangents[0])
    once = partial(_closed_form, jax.value_and_grad(_total), *parts, solver)
    value, gradient = _with_gradient(parts, solver=solver) if twice else once()
    products = jax.tree.leaves(jax.tree.map(lambda slope, step: jnp.sum(slope * step), gradient, tangents[0]))
    return value, sum(products, jnp.zeros_like(value)).astype(value.dtype)


def weighted_evidence(solver: Solver, problem: Problem, slopes: Evidence, twice: bool) -> Array:
    """The sum of the evidence's terms times their `slopes`. A second derivative raises, unless `twice`."""
    return _value((problem, slopes), solver=solver, twice=twice)
