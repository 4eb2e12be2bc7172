"""What the libraries built on PyTorch share, and a Cholesky fit as one would write it without any of them."""

from typing import Any

import torch

from benchmarks.jobs import Jobs, Task


class OnTorch(Jobs):
    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        self.compiles = self.device == "gpu"  # CUDA loads its libraries at the first call
        torch.set_default_dtype(getattr(torch, self.precision()))
        self.inputs, self.targets, self.test_inputs = map(self.tensor, (self.X, self.y, self.X_test))

    def precision(self) -> str:
        return self.case.dtype

    def tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(
            values, dtype=torch.get_default_dtype(), device="cuda" if self.device == "gpu" else "cpu"
        )

    def in_lengthscales(self, points: torch.Tensor) -> torch.Tensor:
        return points / self.tensor(self.parameters()["terms"][0]["factors"][0]["lengthscale"])

    def device_peak(self) -> int:
        return torch.cuda.max_memory_allocated()


class Torch(OnTorch):
    """The RBF kernel, built in place."""

    def _matrix(self, rows: torch.Tensor) -> torch.Tensor:
        left, right = self.in_lengthscales(rows), self.in_lengthscales(self.inputs)
        return (left @ right.T).sub_(0.5 * left.square().sum(1)[:, None]).sub_(0.5 * right.square().sum(1)).exp_()

    def fit(self) -> Task:
        def run() -> torch.Tensor:
            K = self._matrix(self.inputs)
            K.diagonal().add_(self.case.lam)
            factor = torch.linalg.cholesky(K)
            del K
            whitened = torch.linalg.solve_triangular(factor, self.targets[:, None], upper=False)
            return torch.linalg.solve_triangular(factor.T, whitened, upper=True).cpu()

        return Task(run, lambda weights: self.predicted((self._matrix(self.test_inputs) @ self.tensor(weights)).cpu()))
