"""How many threads BLAS uses while the host engine runs.

A small call is over before other threads wake. On a busy machine it would also wait for one that is not running, which
makes a whole job tens of times slower. So BLAS gets one thread, except for the calls that are long enough to gain.
"""

import contextlib
import threading
from collections.abc import Iterator

import scipy.linalg  # noqa: F401  Its BLAS must be loaded to be found.
from threadpoolctl import ThreadpoolController

_LIBRARIES = ThreadpoolController().select(user_api="blas").lib_controllers


class _OneThread:
    """A context that holds BLAS to one thread. That is set for the process, so the last to leave restores it."""

    def __init__(self) -> None:
        self.lock, self.depth, self.allowed = threading.Lock(), 0, [1] * len(_LIBRARIES)

    def _set(self, limited: bool) -> None:
        for library, count in zip(_LIBRARIES, self.allowed, strict=True):
            library.set_num_threads(1 if limited else count)

    def __enter__(self) -> None:
        with self.lock:
            self.depth += 1
            if self.depth == 1:
                self.allowed = [library.num_threads for library in _LIBRARIES]
                self._set(limited=True)

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.depth -= 1
            if self.depth == 0:
                self._set(limited=False)

    @contextlib.contextmanager
    def lifted(self, worthwhile: bool) -> Iterator[None]:
        """If `worthwhile`, give BLAS back the threads that it had."""
        try:
            if worthwhile and self.depth:
                self._set(limited=False)
            yield
        finally:
            if worthwhile and self.depth:
                self._set(limited=True)


one_thread = _OneThread()
