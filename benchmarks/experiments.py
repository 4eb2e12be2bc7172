"""kernax inside an experiment, beside BoTorch, tinygp, scikit-learn, GPyTorch and sGDML.

    python -m benchmarks.experiments optimise update tiny many slopes
    python -m benchmarks.experiments forces metals --data FOLDER

Each figure comes from a process of its own, so a first call has nothing compiled.
"""

import argparse
import contextlib
import io
import runpy
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from tabulate import tabulate

import kernax as kx
from benchmarks import command
from benchmarks.forecasts import timed
from benchmarks.linear_time import alone

# Hartmann's function of six variables, whose least value in the unit cube is this.
LEAST = -3.32237
DEPTHS = np.array([1.0, 1.2, 3.0, 3.2])
SHARPNESS = np.array(
    [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14], [3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14]]
)
CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)

# Both optimisers start from so many random points, and refine the best few of so many more at each step.
FIRST_POINTS, RESTARTS, CANDIDATES = 12, 8, 512

MODELS = 2000


def hartmann(X: np.ndarray) -> np.ndarray:
    return -np.exp(-np.sum(SHARPNESS * (X[:, None] - CENTRES) ** 2, axis=2)) @ DEPTHS


def warm(function: Callable, repeats: int = 5) -> tuple[Any, float, float]:
    """The result, and the seconds of the first call and of the median later one."""
    runs = [timed(lambda: jax.block_until_ready(function())) for _ in range(1 + repeats)]
    return runs[0][0], runs[0][1], float(np.median([seconds for _, seconds in runs[1:]]))


def compared(rows: list[tuple[str, tuple, tuple]], result: str) -> str:
    """A table of (job, kernax's figures, the peer's), where figures are as `warm` gives them."""
    table = [
        [job, *ours[1:], *peer[1:], peer[1] / ours[1], peer[2] / ours[2], ours[0], peer[0]] for job, ours, peer in rows
    ]
    headers = "job", "first, s", "warm, s", "peer first, s", "peer warm, s", "first ratio", "warm ratio"
    return tabulate(table, (*headers, result, f"peer's {result}"), "github", floatfmt=".4g")


@jax.jit
def next_point(fit: kx.Fit, least: jax.Array, candidates: jax.Array) -> jax.Array:
    def promise(Z: jax.Array) -> jax.Array:
        """The logarithm of the expected improvement, with its asymptote in the far tail."""
        size = jnp.sqrt(fit.variance(Z))
        near = jnp.maximum(z := (least - fit.predict(Z)) / size, -6)
        tail = (near**2 - z**2) / 2
        return jnp.log(size * (near * jax.scipy.stats.norm.cdf(near) + jax.scipy.stats.norm.pdf(near))) + tail

    def step(state: tuple, _: None) -> tuple[tuple, None]:
        change, memory = optimizer.update(jax.grad(lambda Z: -promise(Z).sum())(state[0]), state[1])
        return (jnp.clip(state[0] + change, 0, 1), memory), None

    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, 40))
    Z = candidates[jax.lax.top_k(promise(candidates), RESTARTS)[1]]
    Z = jax.lax.scan(step, (Z, optimizer.init(Z)), length=40)[0][0]
    return Z[promise(Z).argmax()]


def optimise_by_kernax(X: np.ndarray, steps: int, rng: np.random.Generator) -> np.ndarray:
    model = kx.Ridge(1.0 * kx.RBF(np.full(6, 0.5)), 1e-3, "constant")
    options = {"priors": {"*.lengthscale": kx.LogNormal(0.5, 1.5)}, "bounds": {"lam": (1e-6, None)}, "progress": False}
    for _ in range(steps):
        model = kx.tune(model, X, y := hartmann(X), starts=0, tol=0.1, **options).model  # type: ignore[arg-type]
        fit = model.fit(X, y).with_capacity(128 if len(X) <= 128 else 256)
        X = np.vstack([X, next_point(fit, y.min(), rng.random((CANDIDATES, 6)))])
    return X


def optimise_by_botorch(X: np.ndarray, steps: int, rng: np.random.Generator) -> np.ndarray:
    import torch
    from botorch import acquisition, fit_gpytorch_mll, models, optim
    from gpytorch import ExactMarginalLogLikelihood

    torch.manual_seed(int(rng.integers(1 << 30)))
    bounds, values = torch.tensor([[0.0] * 6, [1.0] * 6]).double(), dict[str, Any]()
    for _ in range(steps):
        model = models.SingleTaskGP(torch.tensor(X), y := torch.tensor(-hartmann(X)[:, None]))
        # As kernax does, it starts from the last step's parameters.
        model.load_state_dict(values, strict=False)
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        values = dict(model.named_parameters())
        promise = acquisition.LogExpectedImprovement(model, y.max())
        X = np.vstack([X, optim.optimize_acqf(promise, bounds, 1, RESTARTS, CANDIDATES)[0]])
    return X


def optimisation(optimise: Callable, seed: int, steps: int) -> tuple[float, float, int]:
    """The regret, the seconds and the compilations."""
    if optimise is optimise_by_botorch:
        import botorch  # noqa: F401  # Imports are not timed.
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    events, rng = list[str](), np.random.default_rng(seed)
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
    X, seconds = timed(optimise, rng.random((FIRST_POINTS, 6)), steps, rng)
    return hartmann(X).min() - LEAST, seconds, events.count("/jax/core/compile/backend_compile_duration")


def optimise(options: argparse.Namespace) -> str:
    table = []
    for name, function in (("kernax", optimise_by_kernax), ("BoTorch", optimise_by_botorch)):
        regrets, seconds, counts = np.transpose(
            [alone(optimisation, function, s, options.steps) for s in range(options.seeds)]
        )
        table.append([name, seconds.mean(), np.median(regrets), " ".join(f"{r:.2g}" for r in regrets), counts.max()])
    return tabulate(table, ("by", "mean s", "median regret", "regrets", "compilations"), "github", floatfmt=".3g")


def wavy(*shape: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return (X := rng.uniform(0, 4, shape)), np.sin(X).sum(axis=-1) + 0.1 * rng.normal(size=shape[:-1])


def one_more_row(by_update: bool) -> tuple[float, float, float]:
    (X, y), model = wavy(4001, 8), kx.Ridge(kx.RBF(3.0), 0.01)
    more = partial(model.fit(X[:-1], y[:-1]).update, X[-1:], y[-1:]) if by_update else partial(model.fit, X, y)
    fit, *times = warm(more)
    return fit.predict(X[-1:])[0], *times  # type: ignore[return-value]


def update(options: argparse.Namespace) -> str:
    return compared([("one row more than 4,000", alone(one_more_row, True), alone(one_more_row, False))], "prediction")


def tiny_gradients(is_peer: bool, rows: int) -> tuple[float, float, float]:
    from tinygp import GaussianProcess, kernels, transforms

    def loss(logs: jax.Array, X: jax.Array, y: jax.Array) -> Any:
        size, noise, scales = jnp.exp(logs[0]), jnp.exp(logs[1]), jnp.exp(logs[2:])
        if is_peer:
            return -GaussianProcess(
                size * transforms.Linear(1 / scales, kernels.ExpSquared()), X, diag=noise
            ).log_probability(y)
        return kx.MarginalLikelihood()(kx.Ridge(size * kx.RBF(scales), noise), X, y)

    jax.config.update("jax_enable_x64", True)
    arguments = jax.device_put((np.zeros((MODELS, 5)), *wavy(MODELS, rows, 3)))
    (losses, _), *times = warm(partial(jax.jit(jax.vmap(jax.value_and_grad(loss))), *arguments))
    return float(losses.mean()), *times  # type: ignore[return-value]


def tiny(options: argparse.Namespace) -> str:
    runs = [
        (f"{rows} rows", *(alone(tiny_gradients, is_peer, rows) for is_peer in (False, True))) for rows in (10, 20, 100)
    ]
    return compared(runs, "loss")  # type: ignore[arg-type]


def tune_many(is_peer: bool) -> tuple[float, float, float]:
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    X, y = wavy(MODELS, 20, 3)
    if is_peer:
        peer = GaussianProcessRegressor(1.0 * kernels.RBF(np.ones(3)) + kernels.WhiteKernel(0.1))
        losses, seconds = timed(
            lambda: [-peer.fit(*data).log_marginal_likelihood_value_ for data in zip(X, y, strict=True)]
        )
        return float(np.mean(losses)), seconds, seconds
    result, *times = warm(
        partial(jax.jit(jax.vmap(partial(kx.tune, kx.Ridge(1.0 * kx.RBF(np.ones(3)), 0.1)))), X, y), 2
    )
    return float(result.loss.mean()), *times  # type: ignore[return-value]


def many(options: argparse.Namespace) -> str:
    return compared([("tune 2,000 models", alone(tune_many, False), alone(tune_many, True))], "loss")


def exactly() -> contextlib.AbstractContextManager:
    import gpytorch

    return gpytorch.settings.max_cholesky_size(10**6)


def torch_model(X: Any, y: Any, likelihood: Any, mean: Any, kernel: Any, distribution: Any) -> Any:
    import gpytorch

    class Model(gpytorch.models.ExactGP):
        def forward(self, *inputs: Any) -> Any:
            return distribution(self.mean(*inputs), self.kernel(*inputs))

    model = Model(X, y, likelihood)
    model.mean, model.kernel = mean, kernel
    return model.double()


def gradient_with_slopes(is_peer: bool) -> tuple[float, float, float]:
    jax.config.update("jax_enable_x64", True)
    (X, y), scales = wavy(400, 8), np.full(8, 3.0)
    if not is_peer:
        both = jax.jit(jax.value_and_grad(lambda model: kx.MarginalLikelihood()(model, X, y, gradients=np.cos(X))))
        return warm(lambda: both(kx.Ridge(1.0 * kx.RBF(scales), 0.01, gradient_noise=1.0))[0], 3)
    import gpytorch
    import torch

    inputs, targets = torch.tensor(X), torch.tensor(np.column_stack([y, np.cos(X)]))
    likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(9, has_task_noise=False)
    kernel, normal = gpytorch.kernels.RBFKernelGrad(ard_num_dims=8), gpytorch.distributions.MultitaskMultivariateNormal
    model = torch_model(
        inputs, targets, likelihood, gpytorch.means.ConstantMeanGrad(), gpytorch.kernels.ScaleKernel(kernel), normal
    )
    kernel.lengthscale, model.kernel.outputscale, likelihood.noise = torch.tensor(scales), 1.0, 0.01

    def by_torch() -> float:
        with exactly():
            (loss := -likelihood(model(inputs)).log_prob(targets)).backward()
        return loss.item()

    return warm(by_torch, 3)


def slopes(options: argparse.Namespace) -> str:
    return compared([("400 points in 8 dimensions", *(alone(gradient_with_slopes, p) for p in (False, True)))], "loss")  # type: ignore[list-item]


def by_sgdml(data: Any, count: int) -> np.ndarray:
    """As its own command does: longer lengthscales in turn, until the error on other geometries rises."""
    # sGDML still calls this by the name that NumPy has dropped.
    vars(np).setdefault("in1d", np.isin)
    from sgdml.predict import GDMLPredict
    from sgdml.train import GDMLTrain

    def dataset(part: str) -> dict:
        arrays = {name: data[f"{name}_{part}"] for name in "REF"} | {"z": data["z"]}
        return arrays | {name: np.array(part) for name in ("name", "theory")} | {"type": np.array("d")}

    trainer, (R, F) = GDMLTrain(), (data[f"{name}_test"].reshape(-1, 27) for name in "RF")
    chosen = dataset("train") | {name: data[f"{name}_train"][:count] for name in "REF"}
    task, least, best = trainer.create_task(chosen, count, dataset("test"), 100, sig=10), np.inf, None
    for sig in range(10, 100, 10):
        model = GDMLPredict(trainer.train(task | {"sig": sig}))
        if (error := np.abs(model.predict(R[task["idxs_valid"]])[1] - F[task["idxs_valid"]]).mean()) > least:
            break
        least, best = error, model
    return best.predict(R)[1].reshape(-1, 9, 3)  # type: ignore[union-attr]


def force_error(is_peer: bool, folder: Path, count: int) -> tuple[float, float]:
    data = dict(np.load(folder / "rmd17_ethanol.npz"))
    fit_forces = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "force_field.py"))["fit_forces"]
    if is_peer:
        import sgdml.train  # noqa: F401

        with contextlib.redirect_stdout(io.StringIO()):
            found, seconds = timed(by_sgdml, data, count)
    else:
        found, seconds = timed(lambda: fit_forces(data["R_train"][:count], data["F_train"][:count])(data["R_test"]))
    return 1000 * np.abs(found - data["F_test"]).mean(), seconds


def forces(options: argparse.Namespace) -> str:
    table = [
        [count, *alone(force_error, False, options.data, count), *alone(force_error, True, options.data, count)]
        for count in options.geometries
    ]
    return tabulate(table, ("geometries", "MAE, meV/Å", "s", "sGDML's MAE", "s"), "github", floatfmt=".3g")


def by_multitask(X: np.ndarray, y: np.ndarray, Z: np.ndarray) -> np.ndarray:
    import gpytorch
    import torch

    (points, outputs), centre, spread = np.nonzero(~np.isnan(y)), np.nanmean(y, axis=0), np.nanstd(y, axis=0)
    inputs, targets = (
        torch.tensor(np.column_stack([X[points], outputs])),
        torch.tensor(((y - centre) / spread)[points, outputs]),
    )
    kernel = gpytorch.kernels.MaternKernel(1.5, active_dims=(0, 1)) * gpytorch.kernels.IndexKernel(
        3, 2, active_dims=(2,)
    )
    likelihood = gpytorch.likelihoods.HadamardGaussianLikelihood(num_tasks=3, task_feature_index=2)
    model = torch_model(
        inputs, targets, likelihood, gpytorch.means.ZeroMean(), kernel, gpytorch.distributions.MultivariateNormal
    )
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=200, tolerance_change=1e-5, line_search_fn="strong_wolfe"
    )

    def loss() -> Any:
        optimizer.zero_grad()
        (value := -gpytorch.ExactMarginalLogLikelihood(likelihood, model)(model(inputs), targets, [inputs])).backward()
        return value

    with exactly():
        optimizer.step(loss)
        return (
            model.eval()(torch.tensor(np.column_stack([Z, 0 * Z[:, 0]]))).mean.detach().numpy() * spread[0] + centre[0]
        )


def by_correlated(X: np.ndarray, y: np.ndarray, Z: np.ndarray) -> np.ndarray:
    model = kx.Ridge(1.0 * kx.Matern(nu=1.5), mean="constant", outputs=kx.Correlated(2))
    return np.asarray(kx.tune(model, X, y, progress=False).model.fit(X, y).predict(Z)[:, 0])


def cadmium_error(predict: Callable, folder: Path) -> tuple[float, float]:
    """Both libraries model the logarithms, with a Matérn-3/2 and rank 2."""
    if predict is by_multitask:
        import gpytorch  # noqa: F401
        import torch

        torch.manual_seed(0)
    table = pd.read_csv(folder / "jura.csv.gz")
    X, y, is_test = (
        table[["Xloc", "Yloc"]].to_numpy(),
        np.log(table[["Cd", "Ni", "Zn"]].to_numpy()),
        (table["split"] != "train").to_numpy(),
    )
    y[is_test, 0] = np.nan
    found, seconds = timed(predict, X, y, X[is_test])
    return np.abs(np.exp(found) - table["Cd"][is_test]).mean(), seconds


def metals(options: argparse.Namespace) -> str:
    table = [
        [name, *alone(cadmium_error, way, options.data)]
        for name, way in (("kernax", by_correlated), ("GPyTorch", by_multitask))
    ]
    return tabulate(table, ("by", "MAE of cadmium", "s"), "github", floatfmt=".4g")


JOBS = {job.__name__: job for job in (optimise, update, tiny, many, slopes, forces, metals)}


def main(arguments: list[str] | None = None) -> None:
    parser = command.parser_for(JOBS, __doc__, "rmd17_ethanol.npz and jura.csv.gz")
    parser.add_argument("--steps", type=int, default=200, help="of each optimisation")
    parser.add_argument("--seeds", type=int, default=5, help="how many optimisations")
    parser.add_argument("--geometries", type=int, nargs="+", default=[200, 1000], help="of ethanol")
    options = parser.parse_args(arguments)
    if options.data is None and {"forces", "metals"} & set(options.jobs):
        parser.error("forces and metals need --data.")
    command.run(JOBS, options)


if __name__ == "__main__":
    main()
