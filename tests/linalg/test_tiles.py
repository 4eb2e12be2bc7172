import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from kernax.linalg import tiles


@pytest.mark.parametrize("cpu", [True, False], ids=["cpu", "accelerator"])
@settings(max_examples=200)
@given(rows=st.integers(1, 10_000) | st.integers(1, 10**7))
@example(rows=8191)
def test_padding_is_whole_tiles_and_stable(cpu, rows):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "on_cpu", lambda: cpu)
        padded = tiles.padded_size(rows)
        assert 0 <= padded - rows < tiles.tile_size(rows)
        assert padded % tiles.tile_size(padded) == 0
        assert tiles.padded_size(padded) == padded


@given(st.integers(1, 20_000))
def test_map_rows_covers_every_row_in_bounded_chunks(rows):
    inputs, sizes = np.arange(rows)[:, None], set()
    assert_array_equal(tiles.map_rows(lambda chunk: sizes.add(len(chunk)) or 2 * chunk, inputs, float), 2 * inputs)
    assert len(sizes) == 1 and max(sizes) <= 8192


def test_packed_slots_follow_the_lower_pairs():
    assert_array_equal(tiles.slot(*tiles.lower_pairs(7).T), np.arange(28))


@given(st.integers(8193, 10**6))
@example(8193)
def test_padding_on_a_card_adds_at_most_a_half_to_a_factorisation(rows):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "on_cpu", lambda: False)
        assert (tiles.padded_size(rows) / rows) ** 3 < 1.5


def test_chunks_shrink_until_they_fit():
    assert tiles.chunk_size(5000, fits=lambda rows: rows <= 100) == 64
