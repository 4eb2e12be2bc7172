"""Progress bars."""

import kernax as kx
from kernax.progress import progress_bar


def test_hiding_bars_holds_through_nested_calls_and_then_ends():
    with kx.show_progress(False), kx.show_progress(True):
        assert progress_bar("Inside").disable
    with progress_bar("Outside") as bar:
        assert not bar.disable
