"""How a model is cut into partitions, from its size and the memory that there is for it."""

import math
import os
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from graphmill.base.arrays import Array, memory_limit
from graphmill.base.errors import InputError, option
from graphmill.base.messages import in_bytes, log, warn
from graphmill.base.settings import parse_size
from graphmill.distributed.group import Group
from graphmill.kernels import cpu
from graphmill.training.partitions.homes import DISK_BLOCK

# Python and the libraries; and torch, which a group or a GPU adds.
RESERVED_BYTES, _TORCH_BYTES = 250 << 20, 250 << 20
# Of the machine's memory, or of a GPU's.
USABLE = 0.8
_LEAST_ROOM = 32 << 20
# Of the room, what holds partitions. The rest is for examples.
_FOR_SLOTS = 0.85
# More resident partitions mean fewer bytes moved, but smaller reads and shorter steps.
_FEWEST_RESIDENT, _MOST_RESIDENT, _SMALL_PARTITION = 4, 8, 16 << 20
# For each rank. With more, the index of a sweep's examples would crowd out the rows.
_MOST_PARTITIONS = 512


@dataclass(frozen=True)
class Room:
    bytes: int
    # The setting, and the bytes that it stands for, that Python takes, and that the data takes.
    memory: Any
    budget: int
    reserved: int
    held: int = 0

    def say_if_exceeded(self, passing: int = 0) -> None:
        """`passing` more bytes are resident now and then, in place of the rows."""
        if self.memory is None:
            return
        memory, needed = option("memory", self.memory), self.reserved + self.held + passing
        if self.budget <= self.reserved:
            log.info(
                f"Python and its libraries take about {in_bytes(self.reserved)}, so {memory} "
                "cannot be kept. It limits the vectors in memory."
            )
        elif needed > self.budget:
            remedy = (
                "Walks need all of the graph; LINE does not."
                if passing
                else "A graph takes least when it is saved by graphmill convert, and opened from "
                "its folder."
            )
            warn(
                f"Python and the graph take about {in_bytes(needed)}, so training will exceed "
                f"{memory}. {remedy}"
            )


@dataclass(frozen=True)
class PartitionPlan:
    """`nodes` rows of `floats` each, in `count` partitions. A rank trains `resident` at a time, and
    keeps its others at `home`. It may use `room` bytes of host memory."""

    nodes: int
    floats: int
    room: int
    count: int = 1
    resident: int = 1
    home: Literal["memory", "disk"] | None = None

    @property
    def row_step(self) -> int:
        """Runs of so many rows are whole blocks of a disk."""
        return DISK_BLOCK // math.gcd(DISK_BLOCK, 4 * self.floats)

    @property
    def rows(self) -> int:
        """In each partition. The last few may have no node."""
        return -(-self.nodes // (self.count * self.row_step)) * self.row_step

    @property
    def bytes(self) -> int:
        return 4 * self.floats * self.rows * self.count

    def nodes_of(self, partition: int, start: int, stop: int) -> Array:
        """The nodes in a range of a partition's rows, ascending."""
        nodes = np.empty(stop - start, np.int64)
        cpu.buckets.fill_nodes(partition, self.count, start, nodes)
        return nodes[: np.searchsorted(nodes, self.nodes)]

    def rows_below(self, partition: int, node: int) -> int:
        """How many of a partition's nodes come before `node`."""
        row = node // self.count
        return row + int((self.nodes_of(partition, row, row + 1) < node).sum())


def room_for_rows(memory: Any, held: int, group: Group, has_gpu: bool) -> Room:
    """What is left of a rank's budget beside Python and the `held` bytes of its data.
    It is a formula, not a measurement, so that the same settings give the same partitions."""
    reserved = RESERVED_BYTES + _TORCH_BYTES * (has_gpu or group.size > 1)
    if memory is None:
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if group.size > 1 else 1
        budget = int(USABLE * (memory_limit() or 1 << 62)) // ranks
    else:
        budget = parse_size(memory, "memory")
    # Of a budget that is too small for Python, the resident rows get about all.
    least = min(int(budget / _FOR_SLOTS * (1 + 1 / _FEWEST_RESIDENT)), _LEAST_ROOM)
    left = int(group.all_reduce(max(budget - reserved - held, least), "min"))
    return Room(left, memory, budget, reserved, held)


def plan_partitions(
    nodes: int, floats: int, room: int, ranks: int, gpu_bytes: int | None = None
) -> PartitionPlan:
    """`gpu_bytes` is what is free on the GPU that trains, if one does."""
    share = 4 * nodes * floats / ranks
    for_slots = _FOR_SLOTS * room if gpu_bytes is None else USABLE * gpu_bytes
    if ranks == 1 and share <= for_slots:
        return PartitionPlan(nodes, floats, room)
    # On ranks, a spare slot receives the next partition.
    if ranks > 1 and share * (1 + 1 / _MOST_RESIDENT) <= for_slots:
        return PartitionPlan(nodes, floats, room, _MOST_RESIDENT * ranks, _MOST_RESIDENT)
    resident = int(np.clip(for_slots // _SMALL_PARTITION - 1, _FEWEST_RESIDENT, _MOST_RESIDENT))
    each = max(math.ceil(0.999 * share * (resident + 1) / max(for_slots, 1)), resident + 1)
    count = each if ranks == 1 else (each + each % 2) * ranks
    if each > _MOST_PARTITIONS:
        more = f"Raise {option('memory')}" if gpu_bytes is None else "Free some of the GPU's memory"
        raise InputError(
            f"The model takes {in_bytes(share * ranks)}, and {in_bytes(for_slots)} are left to "
            f"train it in, which is too little. {more}, or lower {option('dim')}."
        )
    in_memory = gpu_bytes is not None and share <= _FOR_SLOTS * room
    return PartitionPlan(nodes, floats, room, count, resident, "memory" if in_memory else "disk")
