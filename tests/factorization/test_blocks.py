"""The grid, the locks and the timer."""

import threading
import time

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphmill as gm
from graphmill.factorization.blocks import (
    BlockGrid,
    ItemLayout,
    StepTimer,
    balanced_cuts,
    run_blocks,
)
from graphmill.kernels.cpu.blocks import release_block, take_block

pytestmark = pytest.mark.kernels


@numba.njit(nogil=True)
def take(locks, pending, left, ticket, ordered):
    return take_block(locks, pending, left, ticket, ordered)


@numba.njit(nogil=True)
def release(locks, band, ticket, ordered):
    release_block(locks, band, ticket, ordered)


def with_each_block(visit):
    """A stand-in for a training kernel, which takes its turns in the same way."""

    def train(row, turn):
        locks, pending, left, ticket, ordered = turn
        while left and (column := take(locks, pending, left, ticket, ordered)) >= 0:
            visit(row, column)
            release(locks, column, ticket, ordered)
            left -= 1
        return left

    return train


@pytest.mark.parametrize("ordered", [False, True])
def test_blocks_in_flight_never_conflict(ordered):
    lock, in_flight, snapshots, visits = threading.Lock(), [], [], []

    def visit(row, column):
        with lock:
            in_flight.append((row, column))
            snapshots.append(list(in_flight))
            visits.append((row, column))
        time.sleep(0.002)
        with lock:
            in_flight.remove((row, column))

    # A partition of the column bands, as a worker that holds part of the items would train.
    rows, columns = [5, 0, 9, 3, 1, 8, 2, 7, 4, 6], [6, 3, 4, 7, 5]
    run_blocks(with_each_block(visit), rows, np.array(columns), ordered=ordered, threads=7)
    assert sorted(visits) == sorted((row, column) for row in rows for column in columns)
    assert max(map(len, snapshots)) > 1
    for blocks in snapshots:
        assert all(len(set(side)) == len(blocks) for side in zip(*blocks, strict=True))
    if ordered:
        assert all([r for r, c in visits if c == column] == rows for column in columns)
        assert all([c for r, c in visits if r == row] == columns for row in rows)


@pytest.mark.parametrize("ordered", [False, True])
def test_a_failure_behind_a_held_lock_hangs_nobody(ordered):
    def visit(row, column):
        time.sleep(0.005)
        if (row, column) == (1, 1):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run_blocks(with_each_block(visit), range(9), np.arange(3), ordered=ordered, threads=4)


def test_a_step_starts_no_band_after_its_time():
    train = with_each_block(lambda row, column: time.sleep(0.002))
    trained = run_blocks(train, range(4), np.arange(2), ordered=False, threads=1, seconds=0.001)
    assert trained == [True, False, False, False]


@pytest.mark.parametrize("ratio", [0.2, 0.5, 0.9])
def test_the_timer_holds_its_ratio_as_the_speed_changes(ratio):
    timer, total = StepTimer(ratio), 0
    for step in range(60):
        seconds_each = 5.0 if step == 0 else 1e-3 if step < 30 else 3e-3
        done = int(np.clip(timer.allow(1000) / seconds_each, 10, 1000))
        timer.record(done, done * seconds_each)
        total += done
    assert total / 60_000 == pytest.approx(ratio, abs=0.02)


@given(st.lists(st.integers(0, 50), min_size=1).filter(sum), st.integers(1, 20))
def test_cuts_cover_the_rows_within_one_row_of_balance(counts, bands):
    ends = np.cumsum([0, *counts])
    cuts = balanced_cuts(ends, bands)
    assert (cuts[0], cuts[-1]) == (0, len(counts))
    assert np.diff(cuts).min() > 0
    assert np.diff(ends[cuts]).max() <= sum(counts) / bands + max(counts)


def unpacked(grid):
    """Every (row, item, value) of the grid, each checked to lie in its own block."""
    found = []
    for band in range(grid.bands):
        starts, cuts, places, values = grid.blocks(band)
        blocks = np.repeat(np.arange(len(cuts) - 1), np.diff(starts))
        rows, columns = grid.row_cuts[band] + (places >> 16), cuts[blocks] + (places & 0xFFFF)
        assert (rows < grid.row_cuts[band + 1]).all()
        assert (columns < cuts[blocks + 1]).all()
        found.append(np.column_stack([rows, grid.layout.item_at[columns], values]))
    found = np.concatenate(found)
    return found[np.lexsort((found[:, 1], found[:, 0]))]


@pytest.mark.parametrize(("shape", "bands"), [((900, 700), 8), ((5, 2), 8), ((9, 400_000), 1)])
def test_the_grid_holds_each_rating_once(shape, bands):
    random, size = np.random.default_rng(0), shape[0] * shape[1]
    pairs = np.divmod(random.choice(size, min(size, 150_000), replace=False), shape[1])
    ratings = gm.read_ratings((*pairs, random.normal(size=len(pairs[0]))))
    grid = BlockGrid(ratings, ItemLayout.of(ratings.item_counts, bands), (0.0, 1.0), 3)
    matrix = ratings.to_scipy().tocoo()
    np.testing.assert_array_equal(unpacked(grid), np.column_stack([*matrix.coords, matrix.data]))


@pytest.mark.parametrize(("last", "size"), [(-63.5, 1), (64, 4), (0.25, 4)])
def test_stars_take_a_byte_and_lose_nothing(last, size):
    values = np.append(np.arange(70_000) % 10 / 2, last)
    ratings = gm.read_ratings((*np.divmod(np.arange(len(values)), 300), values))
    grid = BlockGrid(ratings, ItemLayout.of(ratings.item_counts, 8), (3.0, 2.0), 2)
    assert grid.values.itemsize == size
    decoded = unpacked(grid)[:, 2] * grid.decoding[0] + grid.decoding[1]
    np.testing.assert_array_equal(decoded, (values - 3) / 2)


def test_blocks_are_balanced_though_counts_are_skewed():
    random = np.random.default_rng(0)
    user, item = (np.int64(5000 * random.random(200_000) ** 2) for _ in range(2))
    ratings = gm.read_ratings((user, item))
    sizes = np.diff(BlockGrid(ratings, ItemLayout.of(ratings.item_counts, 8), None, 2).starts)
    assert sizes.shape[1] == 8
    assert 0.6 < sizes.min() / sizes.mean() < sizes.max() / sizes.mean() < 1.4
