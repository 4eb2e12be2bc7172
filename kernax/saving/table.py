"""The classes that a file may name.

The names on the left are part of the format, and never change. When a class moves, only its place on the right does.
Places are resolved on demand, so that scikit-learn is imported only for a file that needs it.
"""

import functools
import pkgutil

from scipy import sparse


def _in(module: str, names: str, prefix: str = "") -> dict[str, str]:
    return {prefix + name: f"{module}:{name}" for name in names.split()}


CLASSES: dict[str, str] = {
    **_in("kernax.kernels", "RBF Matern RationalQuadratic Laplacian Periodic SpectralMixture Linear Polynomial"),
    **_in("kernax.kernels", "Constant Sum Product Power OnColumns After Precomputed"),
    **_in("kernax.model", "Ridge Fit"),
    **_in("kernax.solvers", "Auto Cholesky Eigen Primal ConjugateGradient Nystrom Report"),
    **_in("kernax.solvers.dual", "DualPosterior Detrended"),
    **_in("kernax.solvers.primal", "PrimalPosterior"),
    **_in("kernax.solvers.primal_basis", "KernelFeatures"),
    **_in("kernax.solvers.nystrom", "NystromPosterior"),
    **_in("kernax.solvers.nystrom_basis", "CenterFeatures"),
    **_in("kernax.solvers.problem", "Data Trend Problem"),
    **_in("kernax.linalg.system", "System"),
    **_in("kernax.objectives", "MarginalLikelihood LeaveOneOut GCV KFold Holdout"),
    **_in("kernax.objectives.scoring", "Scorer"),
    **_in("kernax.objectives.path", "LamPath"),
    **_in("kernax.tuning", "TuneResult LogNormal"),
    **_in("kernax.estimators", "KernelRegressor KernelClassifier KernelRidge"),
    **_in("kernax.estimators.base", "LeftOut"),
    **_in("kernax.estimators.default_kernel", "TableMatern Standardised"),
    **_in("kernax.estimators.given_kernel", "Indicated"),
    **_in("kernax.estimators.rows", "Rows"),
    **_in("kernax.estimators.table", "Column"),
    **_in(
        "sklearn.gaussian_process.kernels",
        "RBF Matern RationalQuadratic ExpSineSquared DotProduct ConstantKernel WhiteKernel PairwiseKernel "
        "Sum Product Exponentiation",
        prefix="sklearn.",
    ),
    **_in(
        "sklearn.model_selection",
        "KFold GroupKFold StratifiedKFold StratifiedGroupKFold LeaveOneOut LeaveOneGroupOut PredefinedSplit",
        prefix="sklearn.",
    ),
}

SPARSE = {cls.__name__: cls for cls in (sparse.csr_array, sparse.csc_array, sparse.csr_matrix, sparse.csc_matrix)}

# Fields of kernax's classes that are saved as None: a factor is rebuilt on demand, and a mesh belongs to a process.
DROPPED = ("cache", "mesh")


@functools.cache
def class_named(name: str) -> type:
    """The class with this name in the format."""
    if name not in CLASSES:
        raise ValueError(f"it names the unknown class {name!r}")
    return pkgutil.resolve_name(CLASSES[name])


def name_of(cls: type) -> str | None:
    """The format's name for exactly this class, if it has one."""
    name = {"kernax": cls.__name__, "sklearn": f"sklearn.{cls.__name__}"}.get(cls.__module__.partition(".")[0], "")
    return name if name in CLASSES and class_named(name) is cls else None
