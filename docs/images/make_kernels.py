"""Draw the pictures of docs/kernels.md. Run it as `python docs/images/make_kernels.py`."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import kernax as kx
from kernax import plot

BASIC = {
    "RBF": kx.RBF(),
    "Matern, ν = 2.5": kx.Matern(nu=2.5),
    "Matern, ν = 1.5": kx.Matern(nu=1.5),
    "Matern, ν = 0.5, or Laplacian": kx.Matern(nu=0.5),
    "RationalQuadratic": kx.RationalQuadratic(0.5, alpha=0.2),
    "Periodic": kx.Periodic(period=2.5),
    "SpectralMixture": kx.SpectralMixture(weight=[1.0, 0.3], frequency=[0.25, 1.2], lengthscale=[4.0, 1.5]),
    "Polynomial": kx.Polynomial(3, scale=0.1),
}

COMPOSED = {
    "Linear + Periodic": kx.Linear() + kx.Periodic(period=1.5),
    "Linear * Periodic": kx.Linear() * kx.Periodic(period=1.5),
    "RBF * Periodic": kx.RBF(3.0) * kx.Periodic(period=1.5),
    "RBF.after(x ↦ 1.7ˣ)": kx.RBF().after(lambda x: 1.7**x),
}


def draw(kernels: dict[str, kx.Kernel], name: str) -> None:
    """Two draws from each kernel's prior, four kernels to a row."""
    rows = len(kernels) // 4
    figure, axes = plt.subplots(rows, 4, figsize=(10, 1.9 * rows), layout="constrained")
    for ax, (title, kernel) in zip(axes.flat, kernels.items(), strict=True):
        plot.samples(kernel, np.linspace(-5, 5, 384), count=2, key=1, ax=ax)
        ax.set(xlabel="", ylabel="", xticks=[], yticks=[])
        ax.set_title(title, fontsize=11)
    figure.savefig(Path(__file__).with_name(name), dpi=90)


if __name__ == "__main__":
    draw(BASIC, "kernels.png")
    draw(COMPOSED, "composed_kernels.png")
