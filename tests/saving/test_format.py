"""Every fit and estimator can be saved, and the format stays what files already written need."""

import dataclasses
import importlib
import json
import pkgutil
import subprocess
import sys

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.base import BaseEstimator

import kernax as kx
from kernax.likelihoods import Likelihood
from kernax.objectives import Objective
from kernax.saving.file import VERSION
from kernax.saving.records import RECORDS, class_named, name_of
from kernax.solvers.base import Posterior, Solver
from tests.saving import basic, stored


@pytest.fixture(scope="module")
def models():
    return basic.fitted()


def test_a_loaded_model_answers_the_same_to_the_last_bit(models, tmp_path):
    kx.save(models, tmp_path / "models")
    for name, loaded in kx.load(tmp_path / "models").items():
        assert getattr(getattr(loaded, "fit_", loaded), "cache", None) is None
        assert type(loaded) is type(models[name])
        for found, expected in zip(basic.answers(loaded), basic.answers(models[name]), strict=True):
            np.testing.assert_array_equal(found, expected, err_msg=name, strict=True)


def assert_answers_as_it_did(version, suffix):
    file = kx.load(stored.path(version, suffix), custom=jnp.sin)
    for name, model in file["models"].items():
        tolerance = 1e-3 if "float32" in name else 1e-7
        for found, expected in zip(stored.SETS[suffix].answers(model), file["answers"][name], strict=True):
            np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance / 100, err_msg=name, strict=True)


@pytest.mark.parametrize("suffix", stored.SETS)
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_stored_file_answers_as_it_did(version, suffix):
    assert_answers_as_it_did(version, suffix)


def test_changed_constants_do_not_reach_a_saved_model(monkeypatch):
    monkeypatch.setattr("kernax.estimators.standardised._FAR", 2.0)
    monkeypatch.setattr("kernax.estimators.scatter._ROWS_TO_WIDEN", 10**6)
    monkeypatch.setattr("kernax.solvers.features.centers._JITTER", {8: 1e14, 4: 1e6})
    assert_answers_as_it_did(VERSION, "_wider")


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_stored_file_opens_whole(models, version):
    file = kx.load(stored.path(version), custom=jnp.sin)
    for name, model in models.items():
        assert vars(file["models"][name]).keys() == vars(model).keys()
    assert eqx.tree_equal(file["others"], basic.others(), rtol=1e-9)
    assert file["models"]["Cholesky"].posterior.X.shape == basic.X.shape


def test_a_record_leaves_out_only_what_belongs_to_a_process():
    for name, record in RECORDS.items():
        cls = class_named(name)
        if dataclasses.is_dataclass(cls) and name not in ("After", "Heteroscedastic", "MeanFunction"):
            saved = {path.partition(".")[0] for path in record.paths().values()}
            assert {field.name for field in dataclasses.fields(cls)} - saved <= {"cache", "chain", "mesh", "filled"}, (
                name
            )


def test_the_table_resolves_and_lacks_no_class_that_a_fit_can_hold():
    assert [name for name in RECORDS if name_of(class_named(name)) != name] == []
    modules = [importlib.import_module(module.name) for module in pkgutil.walk_packages(kx.__path__, "kernax.")]
    kinds = (kx.Kernel, Solver, Posterior, Objective, Likelihood, BaseEstimator)
    classes = {
        cls
        for module in modules
        for cls in vars(module).values()
        if isinstance(cls, type) and cls.__module__ == module.__name__ and issubclass(cls, kinds)
    }
    leaves = classes - {base for cls in classes for base in cls.__mro__[1:]}
    # These live only while a fit or a tuning run does.
    transient = {"Compiled", "PinnedAfter", "PinnedOwn", "_DirectNystrom", "_LessAverage", "Along", "Offset", "Custom"}
    assert {cls.__name__ for cls in leaves if name_of(cls) is None} <= transient


def test_a_new_process_loads_a_fit_without_scikit_learn(models, tmp_path):
    kx.save([models["Cholesky"], basic.Y], tmp_path / "fit")
    script = (
        "import json, sys, kernax; fit, Z = kernax.load(sys.argv[1]);"
        "print(json.dumps([fit.predict(Z).tolist(), 'sklearn' in sys.modules]))"
    )
    printed = subprocess.run([sys.executable, "-c", script, tmp_path / "fit"], check=True, capture_output=True).stdout
    assert json.loads(printed) == [models["Cholesky"].predict(basic.Y).tolist(), False]
