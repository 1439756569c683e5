"""Random walks: uniform or by weight, and node2vec's biased walks (Grover and Leskovec, 2016).

A step is a chain of cache misses, so many walks advance together, one stage at a time, and each
stage prefetches for the next. A draw depends only on (stream, walk number, step, trial) and is made
in integers, which makes a walk the same in any batch and on any device.

node2vec needs no tables: a neighbour is proposed as in a plain walk and accepted in proportion to
its bias. The way back is an outcome of its own, so a small p costs nothing (Yang et al., 2019).
"""

from typing import Any

import numpy as np

from graphmill.base.arrays import Array
from graphmill.kernels.cpu.compiler import inline, kernel
from graphmill.kernels.cpu.primitives import atomic_add, prefetch, select, unsigned
from graphmill.kernels.cpu.random import below, draw

# A row's weights become running sums that end at this, or at 0 if all are zero.
FULL = 2**32 - 1
# The rows of the int64 scratch, with one column per walk under way.
_LIVE, _SEARCHING, _STREAM, _LOW, _SIZE, _KEY = range(6)
_STEP, _TRIAL, _START, _DEGREE, _OLD_START, _OLD_DEGREE, _BACK, _CHOICE, _HEIGHT = range(6, 15)
SCRATCH_SHAPE = (15, 136)
_LANES = 128


@kernel
def accumulate(indptr: Array, weight: Array, start: int, stop: int, sums: Array) -> None:
    """Fills `sums` for rows start..stop-1. A positive weight gets at least one part in FULL."""
    for row in range(start, stop):
        whole, positive = 0.0, 0
        for arc in range(indptr[row], indptr[row + 1]):
            whole = max(whole, np.float64(weight[arc]))
            positive += weight[arc] > 0
        # Integers add up the same in any order, where floats would vary with the vector width.
        scale = np.float64(2**62 // (positive + 1)) / whole if positive else 0.0
        units = 0
        for arc in range(indptr[row], indptr[row + 1]):
            units += int(weight[arc] * scale)
        share = np.float64(FULL - positive) / np.float64(max(units, 1))
        running = seen = 0
        for arc in range(indptr[row], indptr[row + 1]):
            running += int(weight[arc] * scale)
            seen += weight[arc] > 0
            sums[arc] = FULL if seen == positive > 0 else np.int64(running * share) + seen


@kernel
def add_strengths(
    indptr: Array,
    indices: Array,
    weight: Array | None,
    start: int,
    stop: int,
    leaving: Array,
    arriving: Array | None,
) -> None:
    """Adds the weight of each arc of rows start..stop-1 to both of its ends."""
    for row in range(start, stop):
        for arc in range(indptr[row], indptr[row + 1]):
            amount = 1.0 if weight is None else weight[unsigned(arc)]
            leaving[row] += amount
            if arriving is not None:
                arriving[unsigned(indices[unsigned(arc)])] += amount


@kernel
def mark_ends(
    indptr: Array,
    indices: Array,
    weight: Array | None,
    start: int,
    stop: int,
    leaves: Array,
    arrives: Array,
) -> None:
    """Marks both ends of each arc of rows start..stop-1, but for self-loops and weights of zero."""
    for row in range(start, stop):
        for arc in range(indptr[row], indptr[row + 1]):
            target = indices[unsigned(arc)]
            amount = 1.0 if weight is None else weight[unsigned(arc)]
            if target != row and amount > 0:
                leaves[row] = True
                if not arrives[unsigned(target)]:  # threads then share a hub's cache line
                    arrives[unsigned(target)] = True


@kernel
def count_arrivals(indptr: Array, indices: Array, start: int, stop: int, counts: Array) -> None:
    """Counts each arc of rows start..stop-1 at its target, but for self-loops."""
    for row in range(start, stop):
        for arc in range(indptr[row], indptr[row + 1]):
            counts[unsigned(indices[unsigned(arc)])] += indices[unsigned(arc)] != row


@kernel
def fill_both_ways(
    indptr: Array,
    indices: Array,
    weight: Array | None,
    first: int,
    cursors: Array,
    out: Array,
    out_weight: Any,
) -> None:
    """Writes each row from `first` on at its cursor: its own arcs, then the arriving ones."""
    for i in range(len(cursors)):
        for arc in range(indptr[first + i], indptr[first + i + 1]):
            out[unsigned(cursors[i])] = indices[unsigned(arc)]
            if weight is not None:
                out_weight[unsigned(cursors[i])] = weight[unsigned(arc)]
            cursors[i] += 1
    for row in range(len(indptr) - 1):
        for arc in range(indptr[row], indptr[row + 1]):
            place = unsigned(indices[unsigned(arc)] - first)
            if place < unsigned(len(cursors)) and indices[unsigned(arc)] != row:
                out[unsigned(cursors[place])] = row
                if weight is not None:
                    out_weight[unsigned(cursors[place])] = weight[unsigned(arc)]
                cursors[place] += 1


@kernel
def rows_ascend(indptr: Array, indices: Array, start: int, stop: int) -> bool:
    """Whether rows start..stop-1 are sorted by neighbour, with none repeated."""
    faults = 0
    for row in range(start, stop):
        for arc in range(indptr[row] + 1, indptr[row + 1]):
            faults += indices[unsigned(arc)] <= indices[unsigned(arc - 1)]
    return faults == 0


@kernel
def fill_starts(stream: Any, first_walk: int, count: int, out: Array) -> None:
    """Each run of `count` walk numbers gives 0..count-1, in an order of its own.

    The order is a scrambling of the next power of two, repeated until it lands below `count`.
    """
    bits = 1
    while (1 << bits) < count:
        bits += 1
    mask, shift = unsigned((1 << bits) - 1), unsigned((bits + 1) // 2)
    for i in range(len(out)):
        key, place = draw(stream, (first_walk + i) // count), unsigned((first_walk + i) % count)
        while True:
            for turn in range(3):
                salt = draw(key, turn)
                place = (place * (salt | np.uint64(1)) + (salt >> np.uint64(32))) & mask
                place ^= place >> shift
            if place < unsigned(count):
                break
        out[i] = place


@kernel
def count_visits(walks: Array, counts: Array) -> None:
    """Counts the nodes of every walk that took a step. Threads may share `counts`."""
    flat, length = walks.size, walks.shape[1]
    for walk in range(len(walks)):
        for step in range(length if length > 1 and walks[walk, 1] >= 0 else 0):
            prefetch(counts, walks.flat[min(walk * length + step + 24, flat - 1)])
            if walks[walk, step] >= 0:
                atomic_add(counts, walks[walk, step], 1)


@inline
def _search(values: Array, state: Array, searching: int) -> None:
    """For the lanes listed in _SEARCHING: moves _LOW to the first of its _SIZE sorted values that
    is at least _KEY, or else to the last. All lanes halve their ranges in turn."""
    while searching:
        kept = 0
        for i in range(searching):
            lane = unsigned(state[_SEARCHING, i])
            low, size = state[_LOW, lane], state[_SIZE, lane]
            half = size >> 1
            beyond = values[unsigned(low + half - (half > 0))] < state[_KEY, lane]
            low, size = select(beyond, low + half, low), size - half
            prefetch(values, low + (size >> 1) - 1)
            state[_LOW, lane], state[_SIZE, lane] = low, size
            state[_SEARCHING, unsigned(kept)] = lane
            kept += size > 1
        searching = kept


@inline
def _ask(values: Array, state: Array, place: int, lane: Any, low: int, size: int, key: Any) -> None:
    """Lists a lane for the next `_search`."""
    state[_SEARCHING, unsigned(place)] = lane
    state[_LOW, lane], state[_SIZE, lane], state[_KEY, lane] = low, size, key
    prefetch(values, low + (size >> 1) - 1)


@inline
def _begin(indptr: Array, stream: Any, first_walk: int, walks: Array, state: Array) -> None:
    for lane in range(len(walks)):
        state[_LIVE, lane], state[_STREAM, lane] = lane, draw(stream, first_walk + lane)
        prefetch(indptr, walks[lane, 0])
        for step in range(1, walks.shape[1]):
            walks[lane, step] = -1


@kernel
def walk(
    indptr: Array,
    indices: Array,
    sums: Array | None,
    stream: Any,
    first_walk: int,
    out: Array,
    steps: int,
    state: Array,
) -> None:
    """Takes up to `steps` steps from each node in the first column of `out`; the rest is -1."""
    for first in range(0, len(out), _LANES):
        walks = out[first : first + _LANES]
        _begin(indptr, stream, first_walk + first, walks, state)
        live = len(walks)
        for step in range(1, steps + 1):
            kept = 0
            for i in range(live):
                lane = unsigned(state[_LIVE, i])
                node = walks[lane, unsigned(step - 1)]
                start, stop = indptr[unsigned(node)], indptr[unsigned(node + 1)]
                bits = draw(state[_STREAM, lane], step)
                state[_LIVE, unsigned(kept)] = lane
                if sums is None:
                    state[_LOW, lane] = start + below(bits, stop - start)
                    prefetch(indices, state[_LOW, lane])
                else:
                    _ask(sums, state, kept, lane, start, stop - start, 1 + below(bits, FULL))
                kept += start < stop
            live = kept
            if sums is not None:
                _search(sums, state, live)
                kept = 0
                for i in range(live):
                    lane = unsigned(state[_LIVE, i])
                    prefetch(indices, state[_LOW, lane])
                    state[_LIVE, unsigned(kept)] = lane
                    kept += sums[unsigned(state[_LOW, lane])] > 0
                live = kept
            for i in range(live):
                lane = unsigned(state[_LIVE, i])
                node = indices[unsigned(state[_LOW, lane])]
                walks[lane, unsigned(step)] = node
                prefetch(indptr, node)
            if not live:
                break


@inline
def _mass(sums: Array | None, start: int, arc: int) -> Any:
    if sums is None:
        return 1
    return np.int64(sums[arc]) - (np.int64(sums[arc - 1]) if arc > start else 0)


@inline
def _scan(
    indices: Array, sums: Array | None, state: Array, lane: Any, old: int, biases: Any, bits: Any
) -> Any:
    """One exact step by reading the whole row, for biases so uneven that trials keep failing."""
    start, old_stop = state[_START, lane], state[_OLD_START, lane] + state[_OLD_DEGREE, lane]
    goal, running, node = -1, 0, -1
    for _ in range(2):  # once to add up the row, once to find the goal in it
        running, other = 0, state[_OLD_START, lane]
        for arc in range(start, start + state[_DEGREE, lane]):
            node = indices[arc]
            while other < old_stop - 1 and indices[other] < node:
                other += 1
            bias = biases[0] if node == old else biases[1 if indices[other] == node else 2]
            running += bias * _mass(sums, start, arc)
            if running > goal >= 0:
                break
        goal = below(bits, running)
    return node


@inline
def _advance(indptr: Array, walks: Array, state: Array, lane: Any, node: Any) -> None:
    walks[lane, unsigned(state[_STEP, lane])] = node
    prefetch(indptr, node)
    state[_STEP, lane] += 1
    state[_TRIAL, lane] = 0
    state[_OLD_START, lane], state[_OLD_DEGREE, lane] = state[_START, lane], state[_DEGREE, lane]


@kernel
def walk_with_memory(
    indptr: Array,
    indices: Array,
    sums: Array | None,
    symmetric: bool,
    biases: tuple[int, int, int],
    stream: Any,
    first_walk: int,
    out: Array,
    steps: int,
    state: Array,
) -> None:
    """`walk`, where going back, to a neighbour of the last node, or further out has these biases,
    each from 1 to 2^31. Rows must ascend. `symmetric`: every arc has its mirror."""
    back, near, far = biases
    least, most = min(near, far), max(near, far)
    extra = max(back - most, 0)
    seeks_back = extra > 0 and not (symmetric and sums is None)
    for first in range(0, len(out) if steps else 0, _LANES):
        walks = out[first : first + _LANES]
        _begin(indptr, stream, first_walk + first, walks, state)
        live = len(walks)
        for i in range(live):
            state[_STEP, i], state[_TRIAL, i] = 1, 0
        while live:
            # Walks that have just arrived read their row, and find the way back in it.
            kept = searching = 0
            for i in range(live):
                lane = unsigned(state[_LIVE, i])
                step = state[_STEP, lane]
                node = walks[lane, unsigned(step - 1)]
                start, stop = indptr[unsigned(node)], indptr[unsigned(node + 1)]
                state[_START, lane], state[_DEGREE, lane] = start, stop - start
                goes_on = (start < stop) & (step <= steps)
                if sums is not None:
                    goes_on = goes_on and sums[stop - 1] > 0
                if seeks_back and goes_on and step > 1 and not state[_TRIAL, lane]:
                    _ask(
                        indices, state, searching, lane, start, stop - start, walks[lane, step - 2]
                    )
                    searching += 1
                state[_LIVE, unsigned(kept)] = lane
                kept += goes_on
            live = kept
            _search(indices, state, searching)

            # Each proposes an arc, and a height that the arc's bias must exceed.
            for i in range(live):
                lane = unsigned(state[_LIVE, i])
                step, trial = state[_STEP, lane], state[_TRIAL, lane]
                start, degree = state[_START, lane], state[_DEGREE, lane]
                if seeks_back and step > 1 and not trial:
                    arc = state[_LOW, lane]
                    found = indices[unsigned(arc)] == state[_KEY, lane]
                    state[_BACK, lane] = _mass(sums, start, arc) if found else 0
                bits = draw(state[_STREAM, lane], step + (trial << 32))
                area = most * (degree if sums is None else FULL)
                way_back = extra * (state[_BACK, lane] if seeks_back else 1)
                returns = below(draw(bits, 0), area + select(step > 1, way_back, 0)) >= area
                height = select((step > 1) & (degree > 1), below(draw(bits, 1), most), 0)
                state[_HEIGHT, lane] = select(returns, -1, height)
                if sums is None:
                    state[_LOW, lane] = start + below(bits, degree)
                    prefetch(indices, state[_LOW, lane])
                else:
                    _ask(sums, state, i, lane, start, degree, 1 + below(bits, FULL))
            if sums is not None:
                _search(sums, state, live)
                for i in range(live):
                    prefetch(indices, state[_LOW, unsigned(state[_LIVE, i])])

            # Only a height between the two biases needs to know if the last node is a neighbour.
            searching = 0
            for i in range(live):
                lane = unsigned(state[_LIVE, i])
                old = np.int64(walks[lane, unsigned(max(state[_STEP, lane] - 2, 0))])
                height, node = state[_HEIGHT, lane], np.int64(indices[unsigned(state[_LOW, lane])])
                node = select(height < 0, old, node)
                state[_CHOICE, lane] = node
                low, size = state[_OLD_START, lane], state[_OLD_DEGREE, lane]
                _ask(indices, state, searching, lane, low, size, node)
                searching += (height >= least) & (node != old)
            _search(indices, state, searching)

            for i in range(live):
                lane = unsigned(state[_LIVE, i])
                step, node = state[_STEP, lane], state[_CHOICE, lane]
                old, height = walks[lane, unsigned(max(step - 2, 0))], state[_HEIGHT, lane]
                searched = (height >= least) & (node != old)
                arc = select(searched, state[_LOW, lane], 0)
                bias = select(searched, select(indices[unsigned(arc)] == node, near, far), least)
                state[_TRIAL, lane] += 1
                if height < select(node == old, back, bias):
                    _advance(indptr, walks, state, lane, node)
                elif state[_TRIAL, lane] > 32 + (state[_DEGREE, lane] >> 3):
                    bits = draw(state[_STREAM, lane], step + (state[_TRIAL, lane] << 32))
                    node = _scan(indices, sums, state, lane, old, biases, bits)
                    _advance(indptr, walks, state, lane, node)
