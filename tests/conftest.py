"""Settings and fixtures for every test. Settings go through the environment, so that child processes share them."""

import os
import tempfile
from types import SimpleNamespace

import hypothesis
import pytest

os.environ["MPLBACKEND"] = "Agg"
# Idle OpenBLAS threads otherwise spin, and starve XLA and the other workers.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# kernax must work for those who forbid implicit promotion.
os.environ.setdefault("JAX_NUMPY_RANK_PROMOTION", "raise")
os.environ.setdefault("JAX_NUMPY_DTYPE_PROMOTION", "strict")

# Compilation is most of the suite's time: skip LLVM's optimiser, and share programs between the workers of one run.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")
if "PYTEST_XDIST_WORKER" not in os.environ:
    _programs = tempfile.TemporaryDirectory(prefix="kernax-tests-")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _programs.name)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")

import jax

from tests.problems import without_host

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=20)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def x64():
    """JAX's x64 flag on, as a caller's jit, grad or vmap needs it. Other tests run with it off, as users do."""
    with jax.enable_x64(True):
        yield


@pytest.fixture
def broadcasting():
    """NumPy's promotion, which kernax's entry points set, for tests that go behind them."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture(scope="module", params=["host", "XLA"])
def either_engine(request):
    """Run once as small jobs do, and once by XLA, as large jobs and accelerators do."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "XLA":
            without_host(patch)
        yield request.param


@pytest.fixture(scope="module")
def as_on_a_card():
    """A card's formulas, sizes and budgets, with every job given to XLA. Programs traced without are not reused."""
    card = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 60 << 30, "bytes_in_use": 0})
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kernax.device.default_device", lambda: card)
        without_host(patch)
        yield
    jax.clear_caches()


def pytest_addoption(parser):
    parser.addoption("--as-on-a-card", action="store_true", help="use a card's formulas and tile sizes on the CPU")


@pytest.fixture(scope="module", autouse=True)
def chosen_sizes(request):
    if request.config.getoption("--as-on-a-card"):
        request.getfixturevalue("as_on_a_card")


@pytest.fixture
def compilations():
    """A list that gains the name of each program that is compiled during the test."""
    names = []

    def record(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record)
    yield names
    jax.monitoring.unregister_event_duration_listener(record)
