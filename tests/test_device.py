import functools
import pickle
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import kernax as kx
from kernax import device
from kernax.estimators import KernelClassifier
from tests import problems

HUGE = np.zeros(3_000_000)


@pytest.mark.parametrize("solver", [kx.Cholesky(), kx.Eigen()], ids=["Cholesky", "Eigen"])
def test_a_problem_too_large_is_refused_before_anything_runs(solver, compilations):
    model = kx.Ridge(kx.RBF(), solver=solver)
    for job in (model.fit, lambda *data: kx.LeaveOneOut()(model, *data)):
        with pytest.raises(kx.TooLargeError, match=r"3,000,000 rows needs [\d,.]+ GB.*Nystrom"):
            job(HUGE, HUGE)
    assert compilations == []


def test_matrices_too_large_are_refused():
    with pytest.raises(kx.TooLargeError, match="matvec"):
        kx.RBF()(HUGE)
    with pytest.raises(kx.TooLargeError, match="variance"):
        kx.Ridge(kx.RBF()).fit(*problems.curve()).sample(0, HUGE)


V2 = {"memory.max": "1000\n", "memory.current": "700\n"}
V1 = {"memory.limit_in_bytes": "1000\n", "memory.usage_in_bytes": "400\n"}


@pytest.mark.parametrize(
    ("membership", "groups", "room"),
    [
        (None, {}, []),
        ("0::/", {"": {"memory.max": "max\n"}}, []),
        ("0::/", {"": V2 | {"memory.stat": "anon 5\ninactive_file 50\nactive_file 600\nshmem 30\n"}}, [950]),
        ("0::/outside/name", {"": V2}, [300]),
        ("0::/slurm/job/step", {"slurm/job": V2, "slurm/job/step": {"memory.max": "max\n"}}, [300]),
        ("3:cpu:/a\n2:memory:/b\n0::/", {"memory/b": V1 | {"memory.stat": "total_inactive_file 20\n"}}, [620]),
        (None, {"memory": V1}, [600]),
    ],
    ids=["none", "unlimited", "cache", "container", "parent's limit", "version 1", "no statistics"],
)
def test_control_groups_are_read(tmp_path, membership, groups, room):
    files = {f"sys/fs/cgroup/{folder}/{name}": text for folder, group in groups.items() for name, text in group.items()}
    for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(device._cgroup_room(tmp_path)) == room


def test_a_loaded_fit_checks_the_memory_for_its_factor(monkeypatch):
    x, y = problems.curve()
    loaded = pickle.loads(pickle.dumps(kx.Ridge(kx.RBF()).fit(x, y)))
    structure = jax.tree.structure(loaded)
    with monkeypatch.context() as patch:
        patch.setattr(device, "fits_in_memory", lambda needed: False)
        with pytest.raises(kx.TooLargeError, match="Cholesky on 40 rows"):
            loaded.variance(x)
    first = loaded.variance(x)
    monkeypatch.setattr(kx.Cholesky, "factorise", None)
    assert np.array_equal(loaded.variance(x), first) and jax.tree.structure(loaded) == structure


def nested(depth):
    return functools.reduce(lambda kernel, _: (kernel + 1.0) * 2.0, range(depth), kx.RBF())


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (lambda: kx.Ridge(kx.RBF()).fit(*problems.curve()).sample(0, np.arange(40), 10**12), "Draw fewer"),
        (lambda: nested(2000), "nesting is limited to 50"),
        (lambda: functools.reduce(lambda k, _: k * k + k, range(20), kx.RBF()), "parts is limited to 10,000"),
        (lambda: kx.Polynomial(1000), "degree is limited to 100"),
        (lambda: kx.RBF() ** 10**9, "exponent is limited to 100"),
        (lambda: kx.SpectralMixture(10**9), "components is limited"),
        (lambda: kx.SpectralMixture(2, columns=10**10), "columns is limited"),
        (lambda: kx.Ridge(kx.Polynomial(100) ** 100, solver=kx.Primal()).fit(np.eye(900), np.ones(900)), "features"),
        (lambda: kx.tune(kx.Ridge(kx.RBF()), *problems.curve(), starts=10**9), "starts is limited"),
        (lambda: KernelClassifier().fit(np.arange(40_000)[:, None], np.arange(40_000) // 2), "classes is limited"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_are_refused_before_anything_runs(job, words, compilations):
    with pytest.raises(ValueError, match=words):
        job()
    assert compilations == []


def test_the_deepest_kernel_and_the_highest_degree_work(either_engine):
    x, y = problems.curve()
    np.testing.assert_allclose(nested(24)(x), 2.0**24 * (kx.RBF()(x) + 2) - 2)
    assert np.isfinite(kx.tune(kx.Ridge(nested(24), 1e6), x, y, starts=0, max_steps=1).loss)
    fit = kx.Ridge(kx.Polynomial(100, 1.0, 0.0), lam=1.0).fit(np.eye(1000)[:40], y)
    np.testing.assert_allclose(fit.predict(np.eye(1000)[:40]), y / 2)


def test_programs_are_dropped_before_the_memory_maps_run_out(monkeypatch):
    cleared, model = [], kx.Ridge(kx.RBF(), solver=kx.Nystrom(5))
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(True))
    for most, expected in ((10**6, []), (-1, [True])):
        monkeypatch.setattr(device, "_MOST_MAPS", most)
        device.make_room_to_compile.cache_clear()
        model.fit(*problems.curve())
        assert cleared == expected


@pytest.mark.parametrize(("stats", "free"), [(None, 8 << 30), ({"bytes_limit": 900, "bytes_in_use": 200}, 700)])
def test_sizes_and_budgets_follow_the_default_device(monkeypatch, stats, free):
    chosen = SimpleNamespace(platform="gpu", memory_stats=lambda: stats)
    monkeypatch.setattr(device, "jax", SimpleNamespace(config=SimpleNamespace(jax_default_device=chosen)))
    assert not device.on_cpu() and device.free_memory() == free


def test_the_default_device_may_be_named():
    with jax.default_device("cpu"):
        assert device.default_device() == jax.devices("cpu")[0]
