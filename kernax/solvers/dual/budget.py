"""How conjugate gradients spends its memory: on vectors, then the preconditioner, then tiles of K."""

import dataclasses
import math

from kernax.linalg.low_rank import panel_width
from kernax.linalg.neighbours import GROUP
from kernax.linalg.tile_cache import product_tile_size

# Arrays of the size of the right-hand sides that are alive during a step.
_VECTORS = 12

# Building the preconditioner takes 2·n·rank² operations, so a rank of this times √n costs a fixed number of products.
_RANK_PER_ROOT_ROW = 12

# The share of the budget that is planned for. The rest is for compiled code and the allocator's slack.
_PLANNED = 0.75


@dataclasses.dataclass(frozen=True)
class Budget:
    """`memory` bytes on each device, for a system of `rows` padded rows with `inputs` columns in X."""

    memory: float
    rows: int
    inputs: int

    @property
    def unplanned(self) -> float:
        """Bytes that no solve counts on."""
        return (1 - _PLANNED) * self.memory

    def _working(self, columns: int) -> float:
        """Bytes for the data, the sparse factor, the tiles in progress and `columns` right-hand sides."""
        per_row = 2 * self.inputs + 4 * GROUP + _VECTORS * columns
        return 8 * (self.rows * per_row + 8 * product_tile_size(self.rows) ** 2)

    def _low_rank(self, rank: int) -> float:
        return 8 * rank * (self.rows + rank)

    def least(self, columns: int) -> float:
        """The smallest `memory` that can solve for `columns` right-hand sides at once."""
        return (self._working(columns) + self._low_rank(panel_width(0))) / _PLANNED

    def rank(self, columns: int) -> int:
        """The preconditioner's rank. It may take two thirds of what the vectors leave."""
        affordable = (_PLANNED * self.memory - self._working(columns)) * 2 / 3 / self._low_rank(1)
        rank = int(min(_RANK_PER_ROOT_ROW * math.sqrt(self.rows), affordable))
        return max(rank - rank % panel_width(rank), panel_width(0))

    def for_tiles(self, rank: int, columns: int) -> float:
        """Bytes left for tiles of K; negative if even the vectors do not fit."""
        return _PLANNED * self.memory - self._low_rank(rank) - self._working(columns)

    def batch(self, rank: int, columns: int) -> int:
        """The largest divisor of `columns` to solve for at once. Batches leave half the room for the whole."""
        if self.for_tiles(rank, columns) >= 0:
            return columns
        fitting = (size for size in range(2, columns) if columns % size == 0 and self.for_tiles(rank, 2 * size) >= 0)
        return max(fitting, default=1)
