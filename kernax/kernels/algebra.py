"""Constants, sums, products and powers. Each hands its tiles to its parts, so composing keeps the fast path."""

import functools
import itertools
import math
import operator
from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jax.typing import DTypeLike

from kernax.arrays import Array, transforming, xp
from kernax.kernels.base import Features, Kernel, positive_integer, scalar
from kernax.kernels.guess import Guess
from kernax.kernels.lags import Lags, summed
from kernax.kernels.modes import Harmonics, Mode, product
from kernax.kernels.waves import Frequencies, Waves
from kernax.linalg.slopes import Slope, Tile
from kernax.parameters import Declared, nonnegative, replace, show

# The highest power, and a count of features that stands for any larger one: far past any memory, and safe to cube.
MOST_EXPONENT = 100
_COUNTLESS = 10**18


def as_kernel(operand: Any) -> Kernel:
    """A kernel as it is, and a number as a `Constant`."""
    return operand if isinstance(operand, Kernel) else Constant(operand)


def bracketed(kernel: Kernel, *looser: type) -> str:
    """A kernel's formula as an operand, in brackets if it is of a kind that binds more loosely."""
    if isinstance(kernel, Constant) and Product not in looser:
        return show(kernel.value)
    return f"({kernel})" if isinstance(kernel, looser) else str(kernel)


def power(base: Array, exponent: int) -> Array:
    """base^exponent by squaring. NumPy's own power of a negative number takes a hundred times as long."""
    if exponent < 2:
        return base if exponent else xp.ones_like(base)
    even = power(base * base, exponent // 2)
    return even * base if exponent % 2 else even


def power_features(base: Features, exponent: int) -> Features:
    """The features of a kernel's power: each monomial once, weighted by its multinomial coefficient."""
    monomials = np.array(list(itertools.combinations_with_replacement(range(len(base[1])), exponent)))
    repeats = (monomials[:, :, None] == monomials[:, None, :]) & np.tri(exponent, dtype=bool)
    orderings = np.prod(np.arange(1.0, exponent + 1) / repeats.sum(axis=2), axis=1).astype(base[1].dtype)
    features, variances = (functools.reduce(operator.mul, (a[..., column] for column in monomials.T)) for a in base)
    return features, variances * orderings


def power_feature_count(count: float, exponent: int) -> float:
    """How many features `power_features` gives."""
    return count if math.isinf(count) else min(math.comb(int(count) + exponent - 1, exponent), _COUNTLESS)


class Constant(Kernel):
    """k(x, z) = value. A number times a kernel is `Constant(number) * kernel`, whose value is a variance."""

    value: Declared = nonnegative(1.0, role="amplitude")

    closed_form: ClassVar[bool] = True
    keeps_stationarity: ClassVar[bool] = True

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        return xp.broadcast_to(scalar(self, "value", dtype), (len(X), len(Z)))

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        return xp.full(len(X), scalar(self, "value", dtype))

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        return Tile(scalar(self, "value", dtype), [Slope(np.ones((), dtype))])

    def column_sharpness(self, columns: int) -> tuple[float, np.ndarray]:
        return float(self.value.item()), np.zeros(columns)

    def feature_count(self, columns: int) -> float:
        return 1

    def feature_degree(self) -> float:
        return 0

    def features(self, X: Array) -> Features:
        return xp.ones((len(X), 1), X.dtype), scalar(self, "value", X.dtype)[None]

    def modes(self, x: Array, harmonics: Harmonics) -> list[Mode]:
        return [Mode(np.ones((1, 1), x.dtype), scalar(self, "value", x.dtype).reshape(1, 1))]

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        return replace(self, value=xp.full_like(self.value, guess.variance)), guess.variance


class Sum(Kernel):
    """k₁ + k₂ + …, written with `+`."""

    terms: tuple[Kernel, ...]

    closed_form: ClassVar[bool] = True
    keeps_stationarity: ClassVar[bool] = True

    @staticmethod
    def of(*operands: Any) -> Sum:
        """The flat sum of kernels and numbers."""
        return Sum(sum((as_kernel(operand).additive_terms() for operand in operands), ()))

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        lags = self._lags(X, Z)
        tiles = [term.block(X, Z, dtype) for term in self.terms if lags is None or not term.is_stationary()]
        if lags is not None:
            tiles.append(lags.block(replace(self, terms=tuple(filter(Kernel.is_stationary, self.terms))), dtype))
        return functools.reduce(operator.add, tiles)

    def _lags(self, X: Array, Z: Array) -> Lags | None:
        return (
            Lags.of(X, Z)
            if X.shape[1] == 1 and not transforming() and any(map(Kernel.is_stationary, self.terms))
            else None
        )

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        return functools.reduce(operator.add, (term.diagonal(X, dtype) for term in self.terms))

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        if lags := self._lags(X, Z):
            return summed(self.terms, X, Z, dtype, lags)
        values, slopes = zip(*(term.linearised(X, Z, dtype) for term in self.terms), strict=True)
        return Tile(functools.reduce(operator.add, values), list(itertools.chain(*slopes)))

    def child_kernels(self) -> tuple[Kernel, ...]:
        return self.terms

    def has_amplitude(self, X: Array | None = None) -> bool:
        return all(term.has_amplitude(X) for term in self.terms)

    def additive_terms(self) -> tuple[Kernel, ...]:
        return self.terms

    def column_sharpness(self, columns: int) -> tuple[float, np.ndarray]:
        # Along each column, that of the term that varies most.
        amplitudes, parts = zip(*(term.column_sharpness(columns) for term in self.terms), strict=True)
        leading = np.argmax(np.array(amplitudes)[:, None] * parts, axis=0)
        return sum(amplitudes), np.array(parts)[leading, np.arange(columns)]

    def feature_degree(self) -> float:
        return max(term.feature_degree() for term in self.terms)

    def feature_count(self, columns: int) -> float:
        return sum(term.feature_count(columns) for term in self.terms)

    def features(self, X: Array) -> Features:
        features, variances = zip(*(term.features(X) for term in self.terms), strict=True)
        return xp.hstack(features), xp.hstack(variances)

    def modes(self, x: Array, harmonics: Harmonics) -> list[Mode]:
        return [mode for term in self.terms for mode in harmonics.of(term, x)]

    def waves(self, X: Array, anchors: Array, frequencies: Frequencies) -> list[Waves]:
        return [waves for term in self.terms for waves in frequencies.of(term, X, anchors)]

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        share = guess.variance / len(self.terms)
        starts = [term.start(guess._replace(variance=share * guess.factor(0.01, 3))) for term in self.terms]
        return Sum(tuple(term for term, _ in starts)), sum(size for _, size in starts)

    def formula(self) -> str:
        return " + ".join(bracketed(term) for term in self.terms)


class Product(Kernel):
    """k₁ · k₂ · …, written with `*`."""

    factors: tuple[Kernel, ...]

    closed_form: ClassVar[bool] = True
    keeps_stationarity: ClassVar[bool] = True

    @staticmethod
    def of(*operands: Any) -> Product:
        """The flat product of kernels and numbers."""
        return Product(sum((k.factors if isinstance(k, Product) else (k,) for k in map(as_kernel, operands)), ()))

    def child_kernels(self) -> tuple[Kernel, ...]:
        return self.factors

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        return functools.reduce(operator.mul, (factor.block(X, Z, dtype) for factor in self.factors))

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        return functools.reduce(operator.mul, (factor.diagonal(X, dtype) for factor in self.factors))

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        def product_rule(left: Tile, right: Tile) -> Tile:
            slopes = [
                slope.times(other.values) for own, other in ((left, right), (right, left)) for slope in own.slopes
            ]
            return Tile(left.values * right.values, slopes)

        return functools.reduce(product_rule, (factor.linearised(X, Z, dtype) for factor in self.factors))

    def column_sharpness(self, columns: int) -> tuple[float, np.ndarray]:
        amplitudes, parts = zip(*(factor.column_sharpness(columns) for factor in self.factors), strict=True)
        return math.prod(amplitudes), np.sum(parts, axis=0)

    def feature_degree(self) -> float:
        return sum(factor.feature_degree() for factor in self.factors)

    def feature_count(self, columns: int) -> float:
        counts = [factor.feature_count(columns) for factor in self.factors]
        return math.inf if math.inf in counts else min(math.prod(counts), _COUNTLESS)

    def features(self, X: Array) -> Features:
        def times(left: Features, right: Features) -> Features:
            return (left[0][:, :, None] * right[0][:, None]).reshape(len(X), -1), xp.kron(left[1], right[1])

        return functools.reduce(times, (factor.features(X) for factor in self.factors))

    def modes(self, x: Array, harmonics: Harmonics) -> list[Mode]:
        return product(harmonics.of(factor, x) for factor in self.factors)

    def waves(self, X: Array, anchors: Array, frequencies: Frequencies) -> list[Waves]:
        return frequencies.product(self.factors, X, anchors)

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        # Constants go last, to make up whatever size the other factors leave.
        factors, size = list(self.factors), 1.0
        if guess.rng is not None and sum(any(k.multimodal for k in f.nested_kernels()) for f in factors) > 1:
            guess = guess._replace(beats=guess.rng.random() < 2 / 3)
        for index in np.argsort([isinstance(factor, Constant) for factor in factors], kind="stable"):
            factors[index], own_size = factors[index].start(guess._replace(variance=guess.variance / size))
            size *= own_size
        return Product(tuple(factors)), size

    def formula(self) -> str:
        return " * ".join(bracketed(factor, Sum) for factor in self.factors)


class Power(Kernel):
    """k(x, z)^exponent for a positive integer, written with `**`."""

    kernel: Kernel
    exponent: int = eqx.field(static=True, converter=positive_integer("A kernel's exponent", MOST_EXPONENT))

    closed_form: ClassVar[bool] = True
    keeps_stationarity: ClassVar[bool] = True

    def child_kernels(self) -> tuple[Kernel, ...]:
        return (self.kernel,)

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        return power(self.kernel.block(X, Z, dtype), self.exponent)

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        return self.kernel.diagonal(X, dtype) ** self.exponent

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        base = self.kernel.linearised(X, Z, dtype)
        lower = power(base.values, self.exponent - 1)
        return Tile(lower * base.values, [slope.times(self.exponent * lower) for slope in base.slopes])

    def column_sharpness(self, columns: int) -> tuple[float, np.ndarray]:
        amplitude, inner = self.kernel.column_sharpness(columns)
        return amplitude**self.exponent, inner * self.exponent

    def feature_count(self, columns: int) -> float:
        return power_feature_count(self.kernel.feature_count(columns), self.exponent)

    def features(self, X: Array) -> Features:
        return power_features(self.kernel.features(X), self.exponent)

    def modes(self, x: Array, harmonics: Harmonics) -> list[Mode]:
        return product([harmonics.of(self.kernel, x)] * self.exponent)

    def waves(self, X: Array, anchors: Array, frequencies: Frequencies) -> list[Waves]:
        return frequencies.product([self.kernel] * self.exponent, X, anchors)

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        kernel, size = self.kernel.start(guess._replace(variance=guess.variance ** (1 / self.exponent)))
        return replace(self, kernel=kernel), size**self.exponent

    def formula(self) -> str:
        return f"{bracketed(self.kernel, Sum, Product, Power)} ** {self.exponent}"
