"""What `EmbeddingTable`, the torch modules and click training ask of a table, on any device.

Input is checked already. Keys are flat. Those of pulls and pushes are where `LocalTable.as_keys`
put them; the others are NumPy arrays. In a group, every call is collective.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from graphmill.base.arrays import Array
from graphmill.distributed.group import Group
from graphmill.table.cpu import CpuTable
from graphmill.table.cuda import CudaTable
from graphmill.table.distributed import ShardedTable
from graphmill.table.eviction import Hold
from graphmill.table.keys import Bags, Push
from graphmill.table.local import LocalTable
from graphmill.table.optimizers import Optimizer
from graphmill.table.settings import TableSettings


class TableBackend(Protocol):
    def pull(self, keys: Any, create: bool, bags: Bags | None = None) -> Any:
        """A row for each key, or for each of the `bags`, which hold those keys."""

    def push(self, push: Push, releasing: Sequence[Hold | None] = ()) -> None:
        """Steps each row once, and then lets the held rows be evicted."""

    def coalesce(self, push: Push) -> Push:
        """The same push with each key once. Not collective. Raises `UnfitGradientError`."""

    def send_to_owners(self, coalesced: Push) -> Push:
        """The parts of all ranks' pushes whose keys this rank owns."""

    def read(self, keys: Array, names: Sequence[str]) -> dict[str, Array]:
        """The arrays that `TablePartition.layout` names; "present" says which keys have rows."""

    def assign(self, keys: Array, arrays: Mapping[str, Array]) -> None: ...

    def remove(self, keys: Array) -> int: ...

    def statistics(self) -> dict[str, Any]: ...


def open_backend(
    settings: TableSettings, optimizer: Optimizer, group: Group
) -> tuple[TableBackend, LocalTable]:
    """The whole table, and this process's part of it. Without a group they are one object."""
    local = (CpuTable if settings.device == "cpu" else CudaTable)(settings, optimizer, group)
    return ShardedTable(local) if group.size > 1 else local, local
