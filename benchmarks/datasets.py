"""Data for the benchmarks: splits of a folder of .npz files, or generated rows.

A file holds `X` (n, d), `y` (n,) or (n, t), and `test`, a boolean (n, splits) that marks each split's test rows.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

CHUNK = 1_000_000


class Split(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray

    def z_scored(self) -> Split:
        """Inputs and targets in units of the training rows' spread about their mean."""
        X, X_test = _z_scores(self.X, self.X_test)
        y, y_test = _z_scores(self.y, self.y_test)
        return Split(X, y, X_test, y_test)


def _z_scores(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean, spread = train.mean(axis=0), train.std(axis=0)
    spread = np.where(spread > 0, spread, 1.0)
    return (train - mean) / spread, (test - mean) / spread


def load(folder: str | Path, name: str) -> list[Split]:
    """Every split of `folder/name.npz`, in the data's own units."""
    with np.load(Path(folder) / f"{name}.npz") as file:
        X, y, test = file["X"], file["y"], file["test"]
    return [Split(X[~rows], y[~rows], X[rows], y[rows]) for rows in test.reshape(len(X), -1).T]


def generate(n: int, d: int, outputs: int = 1, test_rows: int = 200, memmap_folder: Path | None = None) -> Split:
    """Normal inputs, and noisy sines of directions in which later columns matter less. Both are near unit scale.

    With `memmap_folder` the training rows are written there a chunk at a time, and come back as read-only memmaps.
    """
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(d, 3)) / np.arange(1, d + 1)[:, None]
    directions *= 1.5 / np.linalg.norm(directions, axis=0)
    phases, mixing = rng.uniform(0, np.pi, 3), rng.normal(size=(3, outputs))
    mixing *= 1.4 / np.linalg.norm(mixing, axis=0)
    y_shape = (outputs,) if outputs > 1 else ()

    def draw(rows: int) -> tuple[np.ndarray, np.ndarray]:
        X = rng.normal(size=(rows, d))
        y = np.sin(X @ directions + phases) @ mixing + 0.1 * rng.normal(size=(rows, outputs))
        return X, y.reshape(rows, *y_shape)

    test = draw(test_rows)
    if memmap_folder is None:
        return Split(*draw(n), *test)
    paths = memmap_folder / "X.npy", memmap_folder / "y.npy"
    X = np.lib.format.open_memmap(paths[0], "w+", float, (n, d))
    y = np.lib.format.open_memmap(paths[1], "w+", float, (n, *y_shape))
    for start in range(0, n, CHUNK):
        X[start : start + CHUNK], y[start : start + CHUNK] = draw(min(CHUNK, n - start))
    X.flush()
    y.flush()
    return Split(np.load(paths[0], mmap_mode="r"), np.load(paths[1], mmap_mode="r"), *test)
