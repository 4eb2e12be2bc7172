"""Nearest neighbours by SciPy's k-d tree. Arrays are concrete, and a missing neighbour is −1."""

import numpy as np
from scipy.spatial import KDTree

# The results that one query holds at a time.
_QUERY_ENTRIES = 1 << 22

# Each tree for earlier rows holds this many times the rows of the last, so that most of any row's nearest are earlier.
_GROWTH = 1.25

# Neighbours lie on one side if their centre is this share of their mean distance away. On a straight edge it is 0.64.
_ONE_SIDED = 0.75

# The thinned samples, and how many times fewer rows each has than the last.
_LEVELS, _THINNING = 3, 8


def tree_of(points: np.ndarray) -> KDTree:
    # Midpoint splits are twice as quick to build as medians, and as quick to search.
    return KDTree(points, leafsize=24, balanced_tree=False, compact_nodes=False)


def nearest(tree: KDTree, points: np.ndarray, count: int, below: np.ndarray | None = None) -> np.ndarray:
    """The tree's rows nearest to each point (m, count), among those whose numbers are `below` (m,)."""
    found, left = np.full((len(points), count), -1, np.int32), np.arange(len(points))
    asked = count if below is None else int(count * _GROWTH) + 4
    while len(left):
        asked, short = min(asked, tree.n), []
        for rows in np.array_split(left, -(-len(left) * asked // _QUERY_ENTRIES)):
            near = tree.query(points[rows], asked, workers=-1)[1].reshape(len(rows), asked)
            allowed = near < (tree.n if below is None else below[rows, None])
            places = allowed.cumsum(axis=1)
            i, j = np.nonzero(allowed & (places <= count))
            found[rows[i], places[i, j] - 1] = near[i, j]
            short.append(rows[(places[:, -1] < count) & (asked < tree.n)])
        left, asked = np.concatenate(short), 2 * asked
    return found


def nearest_earlier(points: np.ndarray, count: int) -> np.ndarray:
    """For each row, the nearest of those before it, (n, count)."""
    found, start = np.empty((len(points), count), np.int32), 0
    while start < len(points):
        stop = min(max(int(start * _GROWTH), 8 * count), len(points))
        tree = tree_of(points[:stop])
        # In the tree's order, one query leaves in the cache what the next needs.
        rows = tree.indices[tree.indices >= start]
        found[rows], start = nearest(tree, points[rows], count, rows), stop
    return found


class Around:
    """Finds new points' neighbours among rows that are in random order.

    Beside a gap in the data, the nearest rows all lie on one side. So there, some are taken from thinned samples.
    """

    def __init__(self, points: np.ndarray):
        sizes = (len(points) // _THINNING**level for level in range(_LEVELS + 1))
        self.points, self.trees = points, [tree_of(points[:size]) for size in sizes if size]

    def __call__(self, new: np.ndarray, count: int) -> np.ndarray:
        found = nearest(self.trees[0], new, count)
        if count >= len(self.points):
            return found
        offsets = self.points[found[:, :: max(count // 8, 1)]] - new[:, None]
        centre, distance = np.linalg.norm(offsets.mean(axis=1), axis=1), np.linalg.norm(offsets, axis=2).mean(axis=1)
        if len(far := np.flatnonzero(centre > _ONE_SIDED * distance)):
            share = max(count // (_LEVELS + 1), 1)
            thinned = [nearest(tree, new[far], min(share, tree.n)) for tree in self.trees[1:]]
            found[far] = _distinct(np.hstack([found[far, :share], *thinned, found[far]]), count)
        return found


def _distinct(rows: np.ndarray, count: int) -> np.ndarray:
    """The first `count` different entries of each row."""
    order, each = rows.argsort(axis=1, kind="stable"), np.arange(len(rows))[:, None]
    repeats = np.empty(rows.shape, bool)
    repeats[each, order] = np.diff(rows[each, order], prepend=-1) == 0
    return rows[each, repeats.argsort(axis=1, kind="stable")[:, :count]]
