"""Fits on a mesh of four CPU devices: `python -m tests.solvers.mesh_worker OUTPUT [PORT PROCESS]`.

With a port it is one of two processes that have two devices each, and talk over the loopback interface alone.
"""

import functools
import sys
from unittest import mock

import jax
import numpy as np
from jaxlib import _jax

import kernax as kx
from kernax.linalg.neighbours import SparseRoot
from tests import problems

# Three tiles among four devices leaves one with nothing to do.
X, y, weight = problems.table(250)
Z, y_val, _ = problems.table(12, seed=1)


def model(solver):
    return kx.Ridge(kx.RBF([1.0, 2.0, 3.0]), 0.05, solver=solver)


def predictions(solver):
    return model(solver).fit(X, y, weight).predict(Z)


def vecchia_slopes(mesh):
    gradient = jax.jit(jax.grad(kx.MarginalLikelihood()))(model(kx.Vecchia(5, mesh)), X, y, weight)
    return np.append(gradient.kernel.lengthscale, gradient.lam)


def with_uneven_rounding(mesh):
    """A fit at a small λ, in which each device's preconditioner errs in its own way by an ulp, as on cards."""
    exact = SparseRoot.transposed_times

    def perturbed(array):
        return array * (1 + 2e-16 * jax.lax.axis_index("devices") * jax.numpy.sign(jax.numpy.sin(1e9 * array)))

    solver = kx.ConjugateGradient(1e-6, 1e8, mesh)
    spread = jax.shard_map(perturbed, mesh=solver.mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    with mock.patch.object(SparseRoot, "transposed_times", lambda root, V: spread(exact(root, V))):
        return kx.Ridge(kx.Matern(3.0), 1e-5, solver=solver).fit(X, y).predict(Z)


def join(port, process):
    # Gloo listens on whatever the host's name resolves to, and JAX has no setting to change that.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=2,
        process_id=process,
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )


if __name__ == "__main__":
    output, *cluster = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if cluster else 4)
    if cluster:
        join(*map(int, cluster))
    mesh = jax.make_mesh((2, 2), ("hosts", "cards"))
    assert mesh.is_multi_process == bool(cluster)
    iterative = kx.ConjugateGradient(1e-10, 1e8, mesh)
    results = {"nystrom": predictions(kx.Nystrom(X[:30], mesh)), "vecchia": predictions(kx.Vecchia(5, mesh))}
    # Compiling takes most of the time, so the concrete solve runs on two processes and the traced one on one.
    if cluster:
        results["iterative"] = predictions(iterative)
    else:
        with jax.enable_x64(True):
            step = jax.jit(jax.value_and_grad(kx.Holdout(Z, y_val)))
            loss, gradient = step(model(iterative), X, y, weight)
            results |= {"loss": loss, "lam": gradient.lam, "lengthscale": gradient.kernel.lengthscale}
            results["slopes"] = vecchia_slopes(mesh)
        with jax.set_mesh(mesh):
            rows = jax.device_put((X[:248], y[:248]), jax.P(mesh.axis_names))
            with jax.enable_x64(True):
                results["sharded"] = jax.jit(lambda *rows: model(iterative).fit(*rows).predict(Z))(*rows)
        results["uneven"] = with_uneven_rounding(mesh)
    np.savez(output, **results)
