import numpy as np
import pytest

import kernax as kx
from kernax import device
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


@pytest.mark.parametrize(
    ("files", "room"),
    [
        ({}, []),
        ({"memory.max": "max\n"}, []),
        ({"memory.max": "1000\n", "memory.current": "700\n", "memory.stat": "anon 5\ninactive_file 50\n"}, [350]),
        (
            {
                "memory/memory.limit_in_bytes": "1000\n",
                "memory/memory.usage_in_bytes": "400\n",
                "memory/memory.stat": "total_inactive_file 20\n",
            },
            [620],
        ),
    ],
)
def test_container_limits_are_read(tmp_path, files, room):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert device._container_room(tmp_path) == room
