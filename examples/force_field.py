"""A force field for ethanol from forces alone: python examples/force_field.py rmd17_ethanol.npz [geometries]

The file holds positions `R_train` and `R_test` and forces `F_train` and `F_test`, each (geometries, 9, 3), for the
atoms C, C, O, the first carbon's two hydrogens, the second's three, and the oxygen's.
"""

import sys

import jax.numpy as jnp
import numpy as np

import kernax as kx

FIRST, SECOND = np.triu_indices(9, 1)

# The molecule is the same after its methyl group turns, and in a mirror.
TURNS = [[0, 1, 2, 3, 4, *np.roll([5, 6, 7], turn), 8] for turn in range(3)]
SYMMETRIES = np.array(TURNS + [np.take(order, [0, 1, 2, 4, 3, 5, 7, 6, 8]) for order in TURNS])


def inverse_distances(X, orders):
    """For each geometry (n, 27) with its atoms in each of some orders, (n · orders, 36)."""
    atoms = X.reshape(len(X), 9, 3)
    return 1 / jnp.linalg.norm(atoms[:, orders[:, FIRST]] - atoms[:, orders[:, SECOND]], axis=-1).reshape(-1, 36)


class Ethanol(kx.Kernel):
    """A kernel on the inverse distances between atoms, summed over the symmetries."""

    base: kx.Kernel

    def block(self, X, Z, dtype):
        each = self.base.block(inverse_distances(X, SYMMETRIES), inverse_distances(Z, SYMMETRIES[:1]), dtype)
        return each.reshape(len(X), -1, len(Z)).sum(axis=1)


def fit_forces(positions, forces):
    """Forces are minus the energy's gradient. These have no noise, and any long lengthscale serves."""
    fit = kx.Ridge(Ethanol(kx.Matern(20.0)), lam=1e-10).fit(
        positions.reshape(-1, 27), gradients=-forces.reshape(-1, 27)
    )
    return lambda new: -fit.gradient(new.reshape(-1, 27), variances=False).mean.reshape(new.shape)


if __name__ == "__main__":
    data, count = np.load(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 200
    forces = fit_forces(data["R_train"][:count], data["F_train"][:count])(data["R_test"])
    print(f"Mean absolute error of the forces: {1000 * np.abs(forces - data['F_test']).mean():.1f} meV/Å")
