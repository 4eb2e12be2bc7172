"""Every fit and estimator can be saved, and the format stays what files already written need."""

import importlib
import json
import pkgutil
import re
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file
from sklearn.base import BaseEstimator

import kernax as kx
from kernax.objectives import Objective
from kernax.saving.table import CLASSES, class_named, name_of
from kernax.solvers.base import Posterior, Solver
from tests.saving import version_1, wider


@pytest.fixture(scope="module")
def models():
    return version_1.fitted()


def test_a_loaded_model_answers_the_same_to_the_last_bit(models, tmp_path):
    kx.save(models, tmp_path / "models")
    for name, loaded in kx.load(tmp_path / "models").items():
        assert getattr(getattr(loaded, "fit_", loaded), "cache", None) is None
        assert type(loaded) is type(models[name])
        for found, expected in zip(version_1.answers(loaded), version_1.answers(models[name]), strict=True):
            np.testing.assert_array_equal(found, expected, err_msg=name, strict=True)


def test_the_stored_file_has_todays_fields_and_answers_as_it_did(models):
    # Loading compares the fields of every dataclass and named tuple with the file's.
    stored = kx.load(version_1.PATH, custom=jnp.sin)
    for name, model in models.items():
        assert vars(stored["models"][name]).keys() == vars(model).keys()
        found = version_1.answers(stored["models"][name])
        np.testing.assert_allclose(found, stored["answers"][name], rtol=1e-7, atol=1e-9, err_msg=name)


def test_the_stored_file_holds_every_kernax_class_in_the_table():
    named = set(re.findall(r'"class":"(\w+)"', load_file(version_1.PATH)["tree"].tobytes().decode()))
    assert named == {name for name in CLASSES if not name.startswith("sklearn.")}


def test_the_table_resolves_and_lacks_no_class_that_a_fit_can_hold():
    assert [name for name in CLASSES if name_of(class_named(name)) != name] == []
    modules = [importlib.import_module(module.name) for module in pkgutil.walk_packages(kx.__path__, "kernax.")]
    kinds = (kx.Kernel, Solver, Posterior, Objective, BaseEstimator)
    classes = {
        cls
        for module in modules
        for cls in vars(module).values()
        if isinstance(cls, type) and cls.__module__ == module.__name__ and issubclass(cls, kinds)
    }
    leaves = classes - {base for cls in classes for base in cls.__mro__[1:]}
    # These two live only while a fit or a tuning run does.
    assert {cls.__name__ for cls in leaves if name_of(cls) is None} <= {"Attempts", "Custom"}


def test_a_new_process_loads_a_fit_without_scikit_learn(models, tmp_path):
    kx.save([models["Cholesky"], version_1.Y], tmp_path / "fit")
    script = (
        "import json, sys, kernax; fit, Z = kernax.load(sys.argv[1]);"
        "print(json.dumps([fit.predict(Z).tolist(), 'sklearn' in sys.modules]))"
    )
    printed = subprocess.run([sys.executable, "-c", script, tmp_path / "fit"], check=True, capture_output=True).stdout
    assert json.loads(printed) == [models["Cholesky"].predict(version_1.Y).tolist(), False]


def test_the_wider_stored_file_answers_as_it_did():
    stored = kx.load(wider.PATH)
    for name, model in stored["models"].items():
        tolerance = 1e-3 if "float32" in name else 1e-7
        for found, expected in zip(wider.answers(model), stored["answers"][name], strict=True):
            np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance / 100, err_msg=name, strict=True)
