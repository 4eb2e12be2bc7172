import copy
import os
import pickle
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import kernax as kx
from kernax.parameters import replace
from tests import oracles
from tests.solvers.mesh_worker import X, Z, model, predictions, vecchia_slopes, weight, y, y_val


@pytest.fixture(scope="module")
def nystrom_on_one_device():
    return predictions(kx.Nystrom(X[:30]))


def run_workers(folder, *arguments):
    """Run one worker for each list of arguments, at the same time, and return what each computed."""
    outputs = [folder / f"{index}.npz" for index in range(len(arguments))]
    # gRPC would send even loopback traffic to a proxy.
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    command = [sys.executable, "-m", "tests.solvers.mesh_worker"]
    workers = [
        subprocess.Popen([*command, output, *rest], cwd=Path(__file__).parents[2], env=environment)
        for output, rest in zip(outputs, arguments, strict=True)
    ]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0] * len(workers)
    finally:
        for worker in workers:
            worker.kill()
    return [np.load(output) for output in outputs]


def test_four_devices_match_one(tmp_path, nystrom_on_one_device):
    def loss(model):
        return np.mean((oracles.posterior(model, X, y, Z, weight).mean - y_val) ** 2)

    (results,), exact = run_workers(tmp_path, []), model(kx.Cholesky())
    np.testing.assert_allclose(results["nystrom"], nystrom_on_one_device, atol=1e-8)
    np.testing.assert_allclose(results["vecchia"], predictions(kx.Vecchia(5)), atol=1e-10)
    with jax.enable_x64(True):
        np.testing.assert_allclose(results["slopes"], vecchia_slopes(None), rtol=1e-9)
    assert results["loss"] == pytest.approx(loss(exact), rel=1e-7)
    rounded = (array[:248].astype(np.float32).astype(float) for array in (X, y))
    np.testing.assert_allclose(results["sharded"], exact.fit(*rounded).predict(Z), atol=1e-8)
    np.testing.assert_allclose(results["uneven"], kx.Ridge(kx.Matern(3.0), 1e-5).fit(X, y).predict(Z), atol=1e-3)
    kernel = replace(exact.kernel, lengthscale=results["lengthscale"])
    oracles.assert_gradient(replace(exact, kernel=kernel, lam=results["lam"], scale=0.0), loss, exact)


@pytest.mark.skipif(sys.platform != "linux", reason="Gloo's TCP transport is Linux's.")
def test_two_processes_match_one_device(tmp_path, nystrom_on_one_device):
    exact = oracles.posterior(model(kx.Cholesky()), X, y, Z, weight).mean
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    for results in run_workers(tmp_path, [port, "0"], [port, "1"]):
        np.testing.assert_allclose(results["nystrom"], nystrom_on_one_device, atol=1e-8)
        np.testing.assert_allclose(results["vecchia"], predictions(kx.Vecchia(5)), atol=1e-10)
        np.testing.assert_allclose(results["iterative"], exact, atol=1e-8)


@pytest.mark.parametrize(
    "make", [lambda mesh: kx.ConjugateGradient(mesh=mesh), partial(kx.Nystrom, X[:30]), partial(kx.Vecchia, 5)]
)
def test_a_pickle_drops_the_mesh_and_a_copy_keeps_it(make, monkeypatch):
    monkeypatch.setattr("kernax.solvers.features.iteration._affordable_passes", lambda *_: 100)
    solver = make(jax.sharding.Mesh(jax.devices(), "devices"))
    fit = kx.Ridge(kx.RBF(), 0.1, solver=solver).fit(X[:60], y[:60])
    loaded = pickle.loads(pickle.dumps(fit))
    assert loaded.model.solver.mesh is None and copy.deepcopy(solver).mesh is not None
    np.testing.assert_allclose(loaded.predict(Z), fit.predict(Z), rtol=1e-9)
    np.testing.assert_allclose(loaded.variance(Z), fit.variance(Z), rtol=1e-6)
