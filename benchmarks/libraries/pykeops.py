"""PyKeOps, for the RBF kernel."""

from typing import Any

import pykeops
import torch
from pykeops.torch import LazyTensor

from benchmarks.jobs import PEER_CG_TOLERANCE, Task
from benchmarks.libraries.torch import OnTorch


class PyKeOps(OnTorch):
    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        if self.device == "gpu" and not pykeops.config.gpu_available:
            raise RuntimeError("PyKeOps did not find CUDA, and would fall back to the CPU")
        self.backend = self.device.upper()
        self.points, self.test_points = self.in_lengthscales(self.inputs), self.in_lengthscales(self.test_inputs)

    def _matrix(self, rows: torch.Tensor, columns: torch.Tensor) -> LazyTensor:
        return (-0.5 * LazyTensor(rows[:, None]).sqdist(LazyTensor(columns[None]))).exp()

    def _product(self, rows: torch.Tensor, columns: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
        terms = self._matrix(rows, columns) * LazyTensor(vector.reshape(1, -1, 1))
        return terms.sum(dim=1, backend=self.backend).cpu()

    def matvec(self) -> Task:
        self._product(self.points[:9], self.points[:9], self.targets[:9])  # compiled once a machine, so not timed
        return Task(lambda: self._product(self.points, self.points, self.targets), lambda product: {"product": product})

    def fit_predict(self) -> Task:
        def run(points: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            weights = self._matrix(points, points).solve(
                targets[:, None], alpha=self.case.lam, eps=PEER_CG_TOLERANCE, backend=self.backend
            )
            return self._product(self.test_points, points, weights)

        run(self.points[:9], self.targets[:9])
        return Task(lambda: run(self.points, self.targets), self.predicted)
