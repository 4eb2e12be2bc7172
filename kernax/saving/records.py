"""The records that a file may hold, and how each maps to a live class.

The names of records and fields are the format, and never change. A refactoring changes only what they map to. Places
are resolved on demand, so that scikit-learn is imported only for a file that needs it.
"""

import functools
import operator
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

from kernax.arrays import Array
from kernax.kernels.base import Kernel
from kernax.kernels.input_maps import After
from kernax.likelihoods import Heteroscedastic
from kernax.model.means import as_mean
from kernax.solvers.dual.detrending import Detrended
from kernax.solvers.dual.posterior import DualPosterior
from kernax.solvers.features.centers import CenterFeatures
from kernax.solvers.features.kernel_features import KernelFeatures
from kernax.solvers.innovations import SequentialPosterior
from kernax.solvers.kronecker import KroneckerPosterior
from kernax.solvers.nystrom import NystromPosterior
from kernax.solvers.primal import PrimalPosterior
from kernax.solvers.problem import Trend


class Record(NamedTuple):
    """One kind of record.

    Attributes:
        place: The live class.
        fields: "name" for the attribute of that name, or "name=path" for another.
        build: Makes the object from the fields, where setting attributes would not.
        is_open: Whether it holds just those of its public attributes that are set, as scikit-learn's objects do.
    """

    place: str
    fields: str = ""
    build: Callable | None = None
    is_open: bool = False

    def paths(self) -> dict[str, str]:
        """Where each field is in a live object."""
        return {field.partition("=")[0]: field.rpartition("=")[2] for field in self.fields.split()}

    def read(self, value: Any) -> dict[str, Any]:
        """The fields of a live object."""
        if not self.is_open:
            value = getattr(value, "_portable", lambda: value)()
            return {name: operator.attrgetter(path)(value) for name, path in self.paths().items()}
        # What is computed on demand is saved, so that a later rule cannot change it.
        getattr(value, "_settle", lambda: None)()
        return {name: item for name, item in vars(value).items() if not name.startswith("_")}


def _dual(kind: type, alpha: Array, beta: Array, solved_basis: Array, inverse_gram: Array, **fields: Any) -> Any:
    return kind(solution=Detrended(alpha, beta, solved_basis, inverse_gram), **fields)


def _primal(kernel: Kernel, trend: Trend, floor: Array, **fields: Any) -> PrimalPosterior:
    return PrimalPosterior(KernelFeatures(kernel, trend, floor), **fields)


def _nystrom(kernel: Kernel, trend: Trend, centers: Array, jitter: float, **fields: Any) -> NystromPosterior:
    return NystromPosterior(CenterFeatures(kernel, trend, centers, fields["dtype"], jitter), **fields)


def _plain(module: str, **fields: str) -> dict[str, Record]:
    return {name: Record(f"kernax.{module}:{name}", names) for name, names in fields.items()}


def _open(module: str, names: str, prefix: str = "") -> dict[str, Record]:
    return {prefix + name: Record(f"{module}:{name}", is_open=True) for name in names.split()}


_FIT = "model solution=posterior report input_shape output_shape column_names"
_DUAL = (
    "solver kernel lam X root_weight trend alpha=solution.alpha beta=solution.beta "
    "solved_basis=solution.solved_basis inverse_gram=solution.inverse_gram"
)
_FEATURES = "kernel=design.kernel trend=design.trend theta spread least_quadratic dtype"

RECORDS: dict[str, Record] = {
    **_plain(
        "kernels", RBF="lengthscale", Matern="lengthscale nu", RationalQuadratic="lengthscale alpha",
        Laplacian="lengthscale", Periodic="lengthscale period", SpectralMixture="weight frequency lengthscale",
        Linear="offset", Polynomial="degree scale offset", Constant="value", Precomputed="matrix", Sum="terms",
        Product="factors", Power="kernel exponent", OnColumns="kernel columns mask_length names",
        RandomWalk="origin", Changepoint="first second location width column", Cycle="lengthscale period",
        Growth="ratio span", Shifted="kernel origin",
    ),
    "After": Record("kernax.kernels:After", "kernel function", lambda kernel, function: After(kernel, function)),
    **_plain(
        "likelihoods", Gaussian="", StudentT="df", Warped="power centre width base anchors", Bernoulli="",
        Categorical="classes", Poisson="", NegativeBinomial="dispersion",
    ),
    "Heteroscedastic": Record("kernax.likelihoods:Heteroscedastic", "log_noise base", Heteroscedastic),
    **_plain("likelihoods.heteroscedastic", Ramps="ratios pieces"),
    **_plain("kernels.pieces", Pieces="low high columns"),
    **_plain(
        "solvers", Auto="", Cholesky="", Eigen="", Primal="", ConjugateGradient="tol memory max_iterations probes",
        Nystrom="centers count variances", StateSpace="tol", Vecchia="neighbours",
        Report="solver ok residual rank jitter iterations note",
    ),
    "Kronecker": Record("kernax.solvers.kronecker:Kronecker", "points"),
    "MeanFunction": Record("kernax.model.means:MeanFunction", "function", lambda function: as_mean(function)),
    **_plain("model", Ridge="kernel lam mean solver scale dtype likelihood outputs gradient_noise", Fit=_FIT),
    **_plain("model.stacked_fit", StackedFit=_FIT),
    **_plain("kernels.correlated", Correlated="rank loadings own noise unit", Coregional="kernel loadings own"),
    **_plain("kernels.derivatives", WithSlopes="kernel channels"),
    **_plain("kernels.channels", Outputs="level unit", ValueAndSlopes="level unit has_values"),
    **_plain("likelihoods.channel_noise", OutputNoise="noise channels", SlopeNoise="noise channels"),
    **_plain("solvers.problem", Trend="kind offset centre whitening channels"),
    "Observations": Record("kernax.solvers.rows:Data", "X y weight"),
    "DualSolution": Record(
        "kernax.solvers.dual.posterior:DualPosterior", _DUAL, functools.partial(_dual, DualPosterior)
    ),
    "KroneckerSolution": Record(
        "kernax.solvers.kronecker:KroneckerPosterior", _DUAL, functools.partial(_dual, KroneckerPosterior)
    ),
    "SequentialSolution": Record(
        "kernax.solvers.innovations:SequentialPosterior",
        "solver kernel lam trend observations beta inverse_gram least_quadratic dtype", SequentialPosterior,
    ),
    "PrimalSolution": Record(
        "kernax.solvers.primal:PrimalPosterior", f"{_FEATURES} floor=design.floor alpha present", _primal
    ),
    "NystromSolution": Record(
        "kernax.solvers.nystrom:NystromPosterior",
        f"{_FEATURES} centers=design.centers jitter=design.jitter lam observations", _nystrom,
    ),
    **_plain(
        "objectives", MarginalLikelihood="", LeaveOneOut="score", GCV="score", KFold="k groups score",
        Holdout="validation output_shape column_names score gradients",
    ),
    **_plain("objectives.path", LamPath="lams leave_one_out gcv likelihood degrees_of_freedom"),
    **_plain(
        "tuning", LogNormal="median sigma",
        TuneResult="model loss loss_name rows converged message history trajectory evaluations",
    ),
    **_open("kernax.estimators", "KernelRegressor KernelClassifier KernelRidge"),
    **_plain("tuning.local", LeftOut="mean variance fitted"),
    **_plain("estimators.member", Member="words fit bend share left_out interval_share calibration doubt"),
    **_plain("structure.doubt", Doubt="column low high distances factors drift"),
    **_plain("estimators.scatter", Scatter="factor knots widths shape"),
    **_plain("estimators.softmax", Softmax="sharpness offsets"),
    **_plain("estimators.outcome", Outcome="centre unit low high whole reach"),
    **_plain("estimators.standardised", Standardised="source centre unit far kinds normal"),
    **_plain("estimators.table_matern", TableMatern="lengthscale nu groups categorical"),
    **_plain("estimators.table_laplacian", TableLaplacian="lengthscale weights categorical"),
    **_plain("estimators.effects", Effects="variance linear pieces groups categorical"),
    **_plain("estimators.bent", Bend="slopes mixing pieces", Bent="kernel bend"),
    **_plain("estimators.given_kernel", Indicated="source level fill"),
    **_plain("estimators.table", Column="name kind levels origin"),
    "Sample": Record("kernax.estimators.rows:Rows", "X y weight position groups"),
    **_open(
        "sklearn.gaussian_process.kernels",
        "RBF Matern RationalQuadratic ExpSineSquared DotProduct ConstantKernel WhiteKernel PairwiseKernel "
        "Sum Product Exponentiation",
        prefix="sklearn.",
    ),
    **_open(
        "sklearn.model_selection",
        "KFold GroupKFold StratifiedKFold StratifiedGroupKFold LeaveOneOut LeaveOneGroupOut PredefinedSplit",
        prefix="sklearn.",
    ),
}  # fmt: skip

SPARSE = {name: f"scipy.sparse:{name}" for name in ("csr_array", "csc_array", "csr_matrix", "csc_matrix")}


@functools.cache
def class_named(name: str) -> type:
    """The live class of the record with this name."""
    if name not in RECORDS:
        raise ValueError(f"it names the unknown class {name!r}")
    return pkgutil.resolve_name(RECORDS[name].place)


def name_of(cls: type) -> str | None:
    """The name of the record for exactly this class, if it has one."""
    package, ending = cls.__module__.partition(".")[0] + ".", f":{cls.__name__}"
    for name, (place, *_) in RECORDS.items():
        if place.endswith(ending) and place.startswith(package) and class_named(name) is cls:
            return name
    return None
