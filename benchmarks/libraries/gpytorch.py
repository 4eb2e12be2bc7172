"""GPyTorch: exact, by Cholesky, and with its conjugate gradients, which are approximate."""

from contextlib import ExitStack
from typing import Any

import gpytorch
import numpy as np
import torch
from gpytorch import kernels, settings
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.jobs import NU, PEER_CG_TOLERANCE, Task, differentiated, minimise
from benchmarks.libraries.torch import OnTorch

ADAM_STEPS = 50  # with a rate of 0.1, as in GPyTorch's own examples


def in_logs() -> gpytorch.constraints.Positive:
    return gpytorch.constraints.Positive(transform=torch.exp, inv_transform=torch.log)


class Model(gpytorch.models.ExactGP):
    def __init__(self, X: torch.Tensor, y: torch.Tensor, kernel: kernels.Kernel, lam: float, mean: str):
        super().__init__(X, y, gpytorch.likelihoods.GaussianLikelihood(noise_constraint=in_logs()))
        self.likelihood.noise = lam
        self.kernel = kernel
        self.mean = gpytorch.means.ConstantMean() if mean == "constant" else gpytorch.means.ZeroMean()

    def forward(self, X: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean(X), self.kernel(X))


class GPyTorch(OnTorch):
    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        self.until_exit = ExitStack()
        for setting in (settings.debug(False), settings.skip_posterior_variances(), *self.solver_settings()):
            self.until_exit.enter_context(setting)

    def solver_settings(self) -> list[Any]:
        return [settings.fast_computations(False, False, False), settings.max_cholesky_size(self.case.n)]

    def factor(self, name: str, **values: Any) -> kernels.Kernel:
        if name == "linear":
            return kernels.LinearKernel().initialize(variance=1.0).requires_grad_(False)
        columns = np.size(values["lengthscale"])
        options = {"ard_num_dims": columns if columns > 1 else None, "lengthscale_constraint": in_logs()}
        if name == "rq":
            kernel = kernels.RQKernel(alpha_constraint=in_logs(), **options)
        else:
            kernel = kernels.RBFKernel(**options) if name == "rbf" else kernels.MaternKernel(NU[name], **options)
        return kernel.initialize(**{key: torch.tensor(value) for key, value in values.items()})

    def scaled(self, kernel: kernels.Kernel, amplitude: float) -> kernels.Kernel:
        return kernels.ScaleKernel(kernel, outputscale_constraint=in_logs()).initialize(outputscale=amplitude)

    def _model(self) -> Model:
        kernel = self.kernel(self.parameters())
        return Model(self.inputs, self.targets, kernel, self.case.lam, self.case.mean).to(self.inputs.device)

    def _loss(self, model: Model) -> torch.Tensor:
        prior = model(self.inputs)
        if self.case.objective == "loo-density":
            return -gpytorch.mlls.LeaveOneOutPseudoLikelihood(model.likelihood, model)(prior, self.targets)
        return -model.likelihood(prior).log_prob(self.targets)

    def _value_and_gradient(self, model: Model) -> tuple[float, np.ndarray]:
        loss = self._loss(model)
        gradients = torch.autograd.grad(loss, [values for values in model.parameters() if values.requires_grad])
        return loss.item(), torch.cat([part.reshape(-1) for part in gradients]).cpu().numpy()

    def _predict(self, model: Model) -> torch.Tensor:
        with torch.no_grad():
            return model.eval()(self.test_inputs).mean.cpu()

    def gradient(self) -> Task:
        model = self._model()
        return Task(lambda: self._value_and_gradient(model), lambda result: differentiated(result[0], [result[1]]))

    def tune(self) -> Task:
        def run() -> float:
            model = self._model()

            def value_and_gradient(logs: np.ndarray) -> tuple[float, np.ndarray]:
                vector_to_parameters(self.tensor(logs), model.parameters())
                return self._value_and_gradient(model)

            return minimise(value_and_gradient, parameters_to_vector(model.parameters()).detach().cpu().numpy())

        return Task(run, lambda loss: {"loss": loss})

    def predict(self) -> Task:
        model = self._model()
        self._predict(model)  # the first prediction is where GPyTorch fits
        return Task(lambda: self._predict(model), self.predicted)


class GPyTorchCG(GPyTorch):
    def precision(self) -> str:
        return "float32"  # its default, and twice as fast; the test error is checked

    def solver_settings(self) -> list[Any]:
        return [
            settings.max_cholesky_size(0),
            settings.max_preconditioner_size(100),  # as its authors chose for large data sets
            settings.eval_cg_tolerance(PEER_CG_TOLERANCE),
        ]

    def fit_predict(self) -> Task:
        return Task(lambda: self._predict(self._model()), self.predicted)

    def tune_predict(self) -> Task:
        def run() -> torch.Tensor:
            model = self._model()
            optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
            for _ in range(ADAM_STEPS):
                optimizer.zero_grad()
                self._loss(model).backward()
                optimizer.step()
            return self._predict(model)

        return Task(run, self.predicted)
