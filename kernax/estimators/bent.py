"""Table kernels on columns that are warped one by one, and then mixed."""

from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jax.typing import DTypeLike

from kernax.arrays import Array, dot, special
from kernax.kernels import Kernel
from kernax.kernels.input_maps import Mapped
from kernax.kernels.pieces import Pieces
from kernax.linalg.slopes import Slope, Tile
from kernax.parameters import Declared, Parametrised


class Bend(Parametrised):
    """A map of the inputs. Each piece of a column is stretched by its slope, which warps the column monotonically.

    Then those columns w become (I + mixing) w, which lets a kernel follow directions that no one column does.
    Either `slopes` or `mixing` may be None.
    """

    slopes: Declared = eqx.field(metadata={"domain": "positive"})
    mixing: Declared = eqx.field(metadata={"domain": "real"})
    pieces: Pieces

    @staticmethod
    def evening(X: np.ndarray, columns: list[int], count: int) -> Bend:
        """The bend that takes some columns half way to their normal scores, and leaves them a spread of 1."""
        pieces = Pieces.between_quantiles(X, columns, count).without_empty()
        slopes, sources = np.ones(len(pieces.columns)), np.array(pieces.columns)
        for column in columns:
            values, own = np.sort(X[:, column]), sources == column
            knots = np.append(pieces.low[own], pieces.high[own][-1])
            ranks = (np.searchsorted(values, knots) + np.searchsorted(values, knots, "right")) / (2 * len(values))
            evened = knots + special.ndtri(ranks)
            slopes[own] = np.diff(evened) / np.diff(knots) / np.interp(values, knots, evened).std()
        return Bend(slopes if len(slopes) else None, None, pieces)

    @property
    def columns(self) -> list[int]:
        """Those that it changes."""
        return sorted(set(self.pieces.columns))

    def stages(self, X: Array) -> tuple[Array, Array, Array | None, Array]:
        """The length passed in each piece, the warped columns, the matrix that mixes all of them, and the result."""
        lengths, warped = X[:, :0], X
        if self.slopes is not None:
            lengths = self.pieces.shares(X, open_ends=True) * (self.pieces.high - self.pieces.low)
            sources = np.equal.outer(self.pieces.columns, range(X.shape[1]))
            warped = X + dot(lengths, (self.slopes - 1)[:, None] * sources)
        if self.mixing is None:
            return lengths, warped, None, warped
        chosen = (identity := np.eye(X.shape[1]))[self.columns]
        matrix = identity + dot(chosen.T, dot(self.mixing, chosen))
        return lengths, warped, matrix, dot(warped, matrix.T)

    def __call__(self, X: Array) -> Any:
        return X if self.slopes is None and self.mixing is None else self.stages(X)[3].astype(X.dtype)


class Bent(Mapped):
    """k(bend(x), bend(z)) for a sum of terms `amplitude * TableMatern`, in a form in which the bend can be tuned."""

    kernel: Kernel
    bend: Bend

    closed_form: ClassVar[bool] = True

    def transform(self, X: Array) -> Array:
        return self.bend(X)

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        stages, columns = (self.bend.stages(X), self.bend.stages(Z)), self.bend.columns
        U, V, matrix = stages[0][3], stages[1][3], stages[0][2]
        # With the metric w, ∂r²/∂θ = 2 Σ_c w_c Δu_c ∂Δu_c/∂θ. For every θ here that is Δa_i Δb_j, for one i and j.
        count, pieces = len(columns), 0 if self.bend.slopes is None else len(self.bend.slopes)
        i, j = np.searchsorted(columns, self.bend.pieces.columns[:pieces]), np.arange(pieces)
        if matrix is not None:
            rows, entries = np.divmod(np.arange(count**2), count)
            i, j = np.append(i, count + rows), np.append(j, pieces + entries)
        b = [np.hstack([side[0], side[1][:, columns]]) for side in stages]

        def factors(side: int, metric: Array) -> Array:
            """[a, b, a_i b_j, 1] for the rows of one side."""
            pulled = (stages[side][3] - V.mean(axis=0)) * metric
            a = np.hstack([(pulled if matrix is None else dot(pulled, matrix))[:, columns], pulled[:, columns]])
            return np.hstack([a, b[side], a[:, i] * b[side][:, j], np.ones((len(a), 1))])

        values, slopes, bends, last = np.zeros(()), list[Slope](), [], 2 * count + j
        for term in _flat_terms(self.kernel):
            if not term.column_sharpness(X.shape[1])[1][columns].any():
                # It lies along a column that is not bent.
                tile = term.linearised(U, V, dtype)
                values, slopes = values + tile.values, slopes + tile.slopes
                continue
            amplitude, shape = term.factors[0].value.item(), term.factors[1]  # type: ignore[attr-defined]
            own, slope = shape.linearised_profile(r2 := shape._r2(U, V, dtype))
            values = values + amplitude * own
            slopes += [Slope(own), shape._lengthscale_slope(slope, r2, U, V).times(np.asarray(amplitude))]
            bends.append((slope, [factors(side, 2 * amplitude * shape.column_lengthscales() ** -2) for side in (0, 1)]))

        def sums(weights: Array, v: Array, mirrored: bool) -> Any:
            total, both = np.zeros((len(weights), len(i))), slice(-1 - len(i), -1)
            for slope, sides in bends:
                own, other = sides[mirrored], dot(weights * (slope.T if mirrored else slope) * v, sides[not mirrored])
                total += (
                    own[:, both] * other[:, -1:]
                    + other[:, both]
                    - own[:, i] * other[:, last]
                    - own[:, last] * other[:, i]
                )
            return total

        return Tile(np.asarray(values), [*slopes, Slope(np.ones((), dtype), sums)])


def _flat_terms(kernel: Kernel) -> list[Kernel]:
    terms = kernel.additive_terms()
    return [kernel] if terms[0] is kernel else [part for term in terms for part in _flat_terms(term)]
