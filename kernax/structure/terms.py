"""A kernel's structure: a sum of products of factors, each with its priors and its cost."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from kernax.kernels import Constant, Kernel, Product, Sum
from kernax.parameters import replace
from kernax.tuning.priors import LogNormal


class Factor(NamedTuple):
    """One kernel in a product.

    Attributes:
        kind: What it stands for, such as "cycle".
        column: The one that it varies along, or None for all.
        priors: By path within the kernel. None holds a value fixed.
        cost: −log of the prior probability of choosing it, in nats.
        variant: Tells it from others of its kind, such as by its first period.
        size: Its typical k(x, x).
        is_on_column: Whether the kernel picks its column from a wider table.
    """

    kind: str
    column: int | None
    kernel: Kernel
    priors: Mapping[str, LogNormal | None]
    cost: float = 0.0
    variant: Any = ""
    size: float = 1.0
    is_on_column: bool = False

    def on(self, column: int) -> Factor:
        """A factor of one column, for a table in which that has this position."""
        priors = {f"kernel.{path}": prior for path, prior in self.priors.items()}
        return self._replace(column=column, kernel=self.kernel.on(column), priors=priors, is_on_column=True)

    @property
    def bare(self) -> Any:
        """The kernel without its choice of column."""
        return self.kernel.child_kernels()[0] if self.is_on_column else self.kernel


class Term(NamedTuple):
    """variance · the product of the factors. The first of them says what the term is."""

    variance: float
    prior: LogNormal
    factors: tuple[Factor, ...]

    @property
    def kind(self) -> str:
        return self.factors[0].kind

    @property
    def kernel(self) -> Product:
        return Product((Constant(self.variance), *(factor.kernel for factor in self.factors)))

    def factor(self, *kinds: str) -> Factor | None:
        """Its first factor of one of these kinds."""
        return next((factor for factor in self.factors if factor.kind in kinds), None)

    def times(self, *factors: Factor) -> Term:
        return self._replace(factors=(*self.factors, *factors))


class Structure(NamedTuple):
    """The terms, and the noise λ."""

    terms: tuple[Term, ...]
    lam: float

    @property
    def cost(self) -> float:
        return sum(factor.cost for term in self.terms for factor in term.factors)

    @property
    def key(self) -> str:
        """The same for structures that differ only in order and in tuned values."""
        return str(sorted(sorted(str((f.kind, f.column, f.variant)) for f in term.factors) for term in self.terms))

    def plus(self, *terms: Term) -> Structure:
        return self._replace(terms=(*self.terms, *terms))

    def swapping(self, index: int, *terms: Term) -> Structure:
        """With these terms, or none, in the place of one."""
        return self._replace(terms=(*self.terms[:index], *terms, *self.terms[index + 1 :]))

    def keeping(self, terms: Iterable[Term]) -> Structure:
        return self._replace(terms=tuple(terms))

    def after(self, first: Kernel) -> tuple[Sum, dict[str, LogNormal | None]]:
        """The sum of a `first` kernel and the terms, and the terms' priors by their paths in a model."""
        priors: dict[str, LogNormal | None] = {}
        for i, term in enumerate(self.terms, 1):
            priors[f"kernel.terms.{i}.factors.0.value"] = term.prior
            for j, factor in enumerate(term.factors, 1):
                priors |= {f"kernel.terms.{i}.factors.{j}.{path}": prior for path, prior in factor.priors.items()}
        return Sum((first, *(term.kernel for term in self.terms))), priors

    def tuned(self, products: Iterable[Any], lam: Any) -> Structure:
        """With the values of these tuned kernels, one for each term."""

        def term(old: Term, amplitude: Constant, *kernels: Kernel) -> Term:
            factors = (factor._replace(kernel=kernel) for factor, kernel in zip(old.factors, kernels, strict=True))
            return Term(float(amplitude.value), old.prior, tuple(factors))

        return Structure(
            tuple(term(old, *new.factors) for old, new in zip(self.terms, products, strict=True)), float(lam)
        )

    def scaled(self, ratio: float) -> Structure:
        """For a y with so many times the variance."""

        def term(old: Term) -> Term:
            prior = replace(old.prior, median=np.asarray(ratio * old.prior.median))
            return Term(ratio * old.variance, prior, old.factors)

        return Structure(tuple(map(term, self.terms)), ratio * self.lam)
