"""The classes that a file may name.

The names on the left are part of the format, and never change. When a class moves, only its place on the right does.
Places are resolved on demand, so that scikit-learn and SciPy are imported only for a file that needs them.
"""

import functools
import pkgutil


def _in(module: str, names: str, prefix: str = "") -> dict[str, str]:
    return {prefix + name: f"{module}:{name}" for name in names.split()}


CLASSES: dict[str, str] = {
    **_in("kernax.kernels", "RBF Matern RationalQuadratic Laplacian Periodic SpectralMixture Linear Polynomial"),
    **_in("kernax.kernels", "Constant Sum Product Power OnColumns After Precomputed"),
    **_in("kernax.model", "Ridge Fit"),
    **_in("kernax.solvers", "Auto Cholesky Eigen Primal ConjugateGradient Nystrom Report"),
    **_in("kernax.solvers.dual.posterior", "DualPosterior"),
    **_in("kernax.solvers.dual.detrending", "Detrended"),
    **_in("kernax.solvers.primal", "PrimalPosterior"),
    **_in("kernax.solvers.features.kernel_features", "KernelFeatures"),
    **_in("kernax.solvers.nystrom", "NystromPosterior"),
    **_in("kernax.solvers.features.centers", "CenterFeatures"),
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

SPARSE = _in("scipy.sparse", "csr_array csc_array csr_matrix csc_matrix")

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
    package, ending = cls.__module__.partition(".")[0] + ".", f":{cls.__name__}"
    for name, place in CLASSES.items():
        if place.endswith(ending) and place.startswith(package) and class_named(name) is cls:
            return name
    return None
