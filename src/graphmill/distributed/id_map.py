"""One numbering of the ids that all ranks hold, the same as one process would give them.

It is a sample sort: the ranks agree on splitters, and each ends up with one sorted range of the
distinct ids. No rank ever holds them all.
"""

import bisect
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.base import arrow
from graphmill.base.arrays import Array, index_type, release_freed_memory
from graphmill.distributed.group import Group
from graphmill.distributed.route import send_text
from graphmill.ids import remap
from graphmill.ids.id_map import IdMap
from graphmill.store import Writer

_SAMPLES_PER_RANK = 256


@dataclass(frozen=True, eq=False)
class DistributedIdMap:
    """Rank r holds the ids of the indices starts[r]..starts[r + 1]-1. Methods are collective."""

    group: Group
    # An int64 or uint64 array, or Arrow text: this rank's ids.
    own: Any
    starts: Array

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def is_text(self) -> bool:
        return not isinstance(self.own, np.ndarray)

    def gathered(self) -> IdMap:
        """All the ids, on every rank."""
        return IdMap(_gathered(self.group, self.own))

    def find(self, ids: Any) -> Array:
        """The index of each id, or -1 where it is unknown. Ids match by written form."""
        group, (asked, (places,)) = self.group, IdMap.of(ids)
        own, distinct = IdMap(self.own), asked.to_arrow()
        found = np.full(len(asked), -1)
        for step in range(group.size):  # the question visits each rank in turn
            to, source = (group.rank + step) % group.size, (group.rank - step) % group.size
            counts = np.where(np.arange(group.size) == to, len(asked), 0)
            received = group.exchange_counts(counts)
            index = own.find(send_text(group, arrow.as_text(distinct), counts, received))
            index = np.where(index < 0, -1, index + self.starts[group.rank])
            answer = group.start_send_recv(index, source, np.empty(len(asked), np.int64), to)()
            found = np.maximum(found, answer)
        return found[places]

    def write(self, writer: Writer, name: str) -> None:
        """Saves this rank's part of what `IdMap.read` opens."""
        IdMap(self.own).write(writer, name)
        writer.meta[name]["count"] = len(self)


def number_ids(group: Group, *spaces: list[Any]) -> list[tuple[DistributedIdMap, list[Array]]]:
    """For each id space, given as this rank's columns of ids: its ids, and the columns as indices.

    The id type is decided once, over all spaces and ranks.
    """
    release_freed_memory()
    with group.raise_on_all():
        local = [IdMap.of(*columns) for columns in spaces]
    arrays = [id_map.to_arrow() for id_map, _ in local]
    seen = {
        kind for kinds in group.all_gather_json([_kind(each) for each in arrays]) for kind in kinds
    }
    is_text = "text" in seen or {"negative", "huge"} <= seen
    numbered = []
    release_freed_memory()
    for distinct, (_, columns) in zip(arrays, local, strict=True):
        if is_text:
            text, place = remap.ranked(arrow.as_text(distinct), keep_text=True)
            ids, index = _spread(group, text)
            index = index[place]
        else:
            integers = arrow.to_numbers(distinct).astype(
                "u8" if "huge" in seen else "i8", copy=False
            )
            ids, index = _spread(group, integers)
        numbered.append((ids, [_renumbered(column, index) for column in columns]))
    release_freed_memory()
    return numbered


def _renumbered(column: Array, index: Array) -> Array:
    """In place where the type allows: a rank's columns are most of its memory."""
    if column.dtype != index.dtype or not column.flags.writeable:
        return index[column]
    for start in range(0, len(column), 1 << 20):
        part = column[start : start + (1 << 20)]
        part[:] = index[part]
    return column


def _kind(distinct: Any) -> str:
    if not len(distinct):
        return "none"
    if "string" in str(distinct.type):
        return "text"
    if distinct[0].as_py() < 0:
        return "negative"
    return "huge" if distinct[-1].as_py() >= 2**63 else "small"


def _gathered(group: Group, ids: Any) -> Any:
    if isinstance(ids, np.ndarray):
        return group.all_gather(ids)[0]
    offsets, data = arrow.to_packed(ids)
    ends = np.concatenate([[0], np.cumsum(group.all_gather(np.diff(offsets))[0])])
    return arrow.from_packed(ends, group.all_gather(data[offsets[0] : offsets[-1]])[0])


def _spread(group: Group, ids: Any) -> tuple[DistributedIdMap, Array]:
    """From this rank's sorted distinct ids: the distributed map, and the index of each of them."""
    picks = np.linspace(0, len(ids), min(len(ids), _SAMPLES_PER_RANK), endpoint=False).astype(int)
    samples = ids[picks] if isinstance(ids, np.ndarray) else arrow.take(ids, picks)
    samples = sorted(_gathered(group, samples).tolist())
    splitters = [samples[len(samples) * r // group.size] for r in range(1, group.size) if samples]
    key: Any = int if isinstance(ids, np.ndarray) else (lambda each: each.as_py())
    cuts = [bisect.bisect_left(ids, each, key=key) for each in splitters] or [0] * (group.size - 1)
    counts = np.diff([0, *cuts, len(ids)])
    received = group.exchange_counts(counts)
    if isinstance(ids, np.ndarray):
        arrived = group.all_to_all(ids, counts, received)
        own = remap.sorted_distinct(arrived)
        place = np.searchsorted(own, arrived)
    else:
        import pyarrow.compute as pc

        arrived = send_text(group, ids, counts, received)
        own = pc.unique(arrived).sort()
        place = arrow.to_numbers(pc.index_in(arrived, value_set=own))
    starts = np.concatenate([[0], np.cumsum(group.exchange_counts([len(own)] * group.size))])
    del arrived
    place = np.add(place, starts[group.rank], dtype=index_type(starts[-1]), casting="unsafe")
    index = group.all_to_all(place, received, counts)
    return DistributedIdMap(group, own, starts), index


def row_numbers(group: Group, runs: list[tuple[int, int]]) -> Array:
    """Where each of this rank's (order, rows) runs begins, in the whole input."""
    ours = np.array(runs, np.int64).reshape(-1, 2)
    everyone, counts = group.all_gather(ours)
    order = np.argsort(everyone[:, 0], kind="stable")
    first = np.empty(len(everyone), np.int64)
    first[order] = np.cumsum(everyone[order, 1]) - everyone[order, 1]
    return first[counts[: group.rank].sum() :][: len(ours)]
