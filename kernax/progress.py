"""Progress bars, which appear only on long runs."""

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from kernax.arrays import transforming

# Long enough that compiling alone shows no bar.
_QUIET_SECONDS = 5

_shown = contextvars.ContextVar("progress_shown", default=True)


@contextlib.contextmanager
def show_progress(shown: bool) -> Iterator[None]:
    """With False, hide the progress bars of all tuning and solving inside the block.

    Examples:
        >>> import kernax as kx
        >>> with kx.show_progress(False):
        ...     fit = kx.Ridge(kx.RBF()).fit([0.0], [1.0])
    """
    token = _shown.set(shown and _shown.get())
    try:
        yield
    finally:
        _shown.reset(token)


def progress_bar(description: str, **options: Any) -> tqdm:
    """A bar that waits a few seconds before it appears, and clears itself."""
    hidden = transforming() or not _shown.get() or sys.stderr is None
    return tqdm(desc=description, delay=_QUIET_SECONDS, mininterval=1, leave=False, disable=hidden, **options)
