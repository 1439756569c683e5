"""What `EmbeddingTable`, the torch modules and click training ask of a table, on any device.

Input is checked already. Keys are flat. Those of pulls and pushes are where `LocalTable.as_keys`
put them; the others are NumPy arrays. In a group, every call is collective.
"""

from graphmill.distributed.group import Group
from graphmill.table.cpu import CpuTable
from graphmill.table.cuda import CudaTable
from graphmill.table.distributed import ShardedTable
from graphmill.table.local import LocalTable
from graphmill.table.optimizers import Optimizer
from graphmill.table.settings import TableSettings

# `LocalTable` declares what a device must do. `ShardedTable` does the same over a group.
TableBackend = LocalTable | ShardedTable


def open_backend(
    settings: TableSettings, optimizer: Optimizer, group: Group
) -> tuple[TableBackend, LocalTable]:
    """The whole table, and this process's part of it. Without a group they are one object."""
    local = (CpuTable if settings.device == "cpu" else CudaTable)(settings, optimizer, group)
    return ShardedTable(local) if group.size > 1 else local, local
