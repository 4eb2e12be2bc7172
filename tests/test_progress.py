"""Progress bars."""

import kernax as kx
from kernax.progress import progress_bar
from tests import problems


def test_hiding_bars_holds_through_nested_calls_and_then_ends():
    with kx.show_progress(False), kx.show_progress(True):
        assert progress_bar("Inside").disable
    with progress_bar("Outside") as bar:
        assert not bar.disable


def test_tuning_needs_no_standard_error(monkeypatch):
    monkeypatch.setattr("kernax.progress._QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr", None)
    assert kx.tune(kx.Ridge(1.0 * kx.RBF()), *problems.curve()).converged
