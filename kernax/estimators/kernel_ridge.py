"""scikit-learn's KernelRidge on kernax's solvers."""

from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn import kernel_ridge
from sklearn.utils import check_array, gen_batches

from kernax.arrays import Array
from kernax.checks import as_numbers, column_names, require_faithful_integers, require_no_times, require_same_index
from kernax.estimators.nested import NestedKernelParameters
from kernax.estimators.translation import translate_name, translate_object
from kernax.estimators.validation import check_columns, numeric_targets, require_fitted
from kernax.kernels import Kernel, Precomputed
from kernax.model import Ridge
from kernax.parameters import replace

# Entries of scikit-learn's kernel matrix to hold at once when predicting.
_BATCH_ENTRIES = 1 << 23


class KernelRidge(NestedKernelParameters, kernel_ridge.KernelRidge):
    """`sklearn.kernel_ridge.KernelRidge` with the same arguments and answers: α = (K + alpha·I)⁻¹y, untuned.

    A kernel whose formula kernax has is computed by kernax. For the others, and for sparse input, the matrix comes
    from scikit-learn and kernax solves it. Results are float64.

    Args:
        alpha: The penalty: one number, or one per output.
        kernel: A name that `pairwise_kernels` knows, "precomputed", a function of two rows, a
            `sklearn.gaussian_process.kernels` object, or a kernax kernel.
        gamma, degree, coef0: The parameters of a named kernel.
        kernel_params: Keyword arguments for a function.

    Attributes:
        dual_coef_: α, (n,) or (n, t).
        X_fit_: The training inputs.
        kernel_: The kernax kernel that was used, or None if the matrix came from scikit-learn.
        reports_: How the system was solved, for each distinct alpha.

    Examples:
        >>> KernelRidge(alpha=1.0, kernel="rbf").fit([[0.0]], [4.0]).predict([[0.0]]).round(6)
        array([2.])
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X (n, d), or the matrix (n, n) if precomputed, and y (n,) or (n, t)."""
        self._validate_params()
        self.__dict__.pop("dual_coef_", None)
        require_same_index(X, y=y, sample_weight=sample_weight)
        names, X = column_names(X), self._checked(X, reset=True)
        y = numeric_targets(self, y, X.shape[0])
        targets = y.reshape(len(y), -1)
        alpha = as_numbers(self.alpha, "alpha").ravel()
        if len(alpha) not in (1, targets.shape[1]) or alpha.min() < 0:
            raise ValueError(f"alpha must be one number ≥ 0, or one for each of {targets.shape[1]} outputs: {alpha}.")
        self.kernel_ = self._translated(X)
        if names and self.kernel_ is not None:
            self.kernel_ = self.kernel_.with_column_names(names)
        kernel, inputs = self.kernel_, X
        if kernel is None:
            kernel, inputs = Precomputed(_dense(self._get_kernel(X))), np.arange(X.shape[0])
        coefficients, fits = np.empty(targets.shape), []
        for lam in np.unique(alpha):
            outputs = np.broadcast_to(alpha == lam, targets.shape[1:])
            # Only variances need the factor, which is as large as K.
            fits.append(replace(Ridge(kernel, lam).fit(inputs, targets[:, outputs], sample_weight), cache=None))
            coefficients[:, outputs] = fits[-1].coef
        self.fit_ = fits[0] if self.kernel_ is not None and len(fits) == 1 else None
        self.reports_ = [fit.report for fit in fits]
        self.X_fit_, self.dual_coef_ = X, coefficients.reshape(y.shape)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """k(X, X_fit_) · dual_coef_ for X (m, d), or the matrix (m, n) if precomputed, as (m,) or (m, t)."""
        require_fitted(self, "dual_coef_")
        X = self._checked(X, reset=False)
        batches = gen_batches(X.shape[0], max(1, _BATCH_ENTRIES // max(self.X_fit_.shape)))
        if issparse(X) or self.kernel_ is None:
            return np.concatenate([self._predict(X[batch]) for batch in batches])
        return np.asarray(self._predict(X))

    def _predict(self, X: Any) -> Array:
        if self.kernel_ is None:
            return self._get_kernel(X, self.X_fit_) @ self.dual_coef_
        # The coefficients may have been assigned or edited.
        if self.fit_ is None or not np.array_equal(
            self.fit_.posterior.coefficients().ravel(), np.ravel(self.dual_coef_)
        ):
            return self.kernel_.matvec(_dense(X), self.X_fit_, self.dual_coef_)
        return self.fit_.predict(_dense(X)).reshape(X.shape[0], *self.dual_coef_.shape[1:])

    def _checked(self, X: Any, reset: bool) -> Any:
        array = X
        if not (type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype == np.float64):
            require_no_times(X, "X")
            if getattr(getattr(X, "dtype", None), "kind", "") in ("m", "M"):
                raise ValueError(f"X holds {X.dtype}, not numbers. Convert it to numbers in a unit of your choice.")
            array = X.astype(float).filled(np.nan) if np.ma.is_masked(X) else X
            array = check_array(array, ("csr", "csc"), dtype=np.float64, ensure_all_finite=issparse(X), input_name="X")
            if reset:
                require_faithful_integers(X, "X")
        array = _dense(array) if isinstance(self.kernel, Kernel) else array
        array = array if issparse(array) else as_numbers(array, "X")
        check_columns(self, X, reset)
        return array

    def _translated(self, X: Any) -> Kernel | None:
        if isinstance(self.kernel, Kernel):
            return self.kernel
        if issparse(X):
            return None
        if isinstance(self.kernel, str):
            gamma = 1 / X.shape[1] if self.gamma is None else float(self.gamma)
            return translate_name(self.kernel, gamma, self.degree, self.coef0)
        return None if self.kernel_params else translate_object(self.kernel, X.shape[1])


def _dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if issparse(matrix) else matrix
