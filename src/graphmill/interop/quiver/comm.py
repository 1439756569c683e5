"""Quiver's features on many hosts: which host has each row, and fetching it from there."""

import secrets
from typing import Any

import numpy as np
import torch

from graphmill.base.arrays import Array, aranges, as_indices, as_integers, stable_order
from graphmill.base.errors import InputError, quote
from graphmill.distributed.group import Group
from graphmill.distributed.route import Route
from graphmill.interop.quiver.devices import placed


def getNcclId() -> bytes:
    """A name for one job. Make it on one rank, and give it to every rank's `NcclComm`."""
    return secrets.token_hex(16).encode()


class NcclComm:
    """The `ws` ranks of torch's default process group, NCCL or gloo, as `hosts` runs of
    `rank_per_host`. All ranks make it together, with one `id`."""

    def __init__(
        self,
        rank: int,
        ws: int,
        id: Any,
        hosts: int | None = None,
        rank_per_host: int | None = None,
    ) -> None:
        self._group = group = Group()
        self.rank, self.size = group.rank, group.size
        self.hosts = hosts or self.size // (rank_per_host or 1)
        self.rank_per_host = rank_per_host or self.size // self.hosts
        with group.raise_on_all():
            if (rank, ws) != (self.rank, self.size):
                raise InputError(
                    f"This is said to be rank {quote(rank)} of {quote(ws)}, but torch has it as "
                    f"{self.rank} of {self.size}. Call init_process_group first, with the same."
                )
            if self.hosts < 1 or self.hosts * self.rank_per_host != ws:
                raise InputError(
                    f"{quote(hosts)} hosts of {quote(rank_per_host)} ranks are not {ws} ranks. "
                    "Give every host the same number."
                )
        group.check_same({"id": repr(id), "hosts": self.hosts})
        self.host = self.rank // self.rank_per_host


class PartitionInfo:
    """`global2host` gives each node's host, or -1 for none. A host's rows are those of its own
    nodes in ascending order, and then copies of the nodes in `replicate`."""

    def __init__(
        self, device: Any, host: int, hosts: int, global2host: Any, replicate: Any = None
    ) -> None:
        owners = as_integers(global2host, "global2host").copy()
        if (
            host not in range(hosts)
            or not -1 <= owners.min(initial=0) <= owners.max(initial=0) < hosts
        ):
            raise InputError(
                f"There are {hosts:,} hosts, so host and global2host must be from 0 to "
                f"{hosts - 1}. A node without a host has -1."
            )
        self.device, self.host, self.hosts, self.size = device, host, hosts, len(owners)
        counts, rows = np.bincount(owners + 1, minlength=hosts + 1), np.empty(len(owners), np.int64)
        rows[stable_order(owners + 1)] = aranges(np.zeros_like(counts), counts)
        copies = as_indices([] if replicate is None else replicate, len(owners), "replicate")
        owners[copies], rows[copies] = host, counts[host + 1] + np.arange(len(copies))
        self._owners, self._rows = owners, rows

    def _located(self, ids: Any) -> tuple[Array, Array]:
        """Each node's host, and its row there."""
        nodes = as_indices(ids, self.size, "ids")
        if (hosts := self._owners[nodes]).min(initial=0) < 0:
            raise InputError(
                f"Node {nodes[hosts.argmin()]} has the host -1 in global2host. Give it a host."
            )
        return hosts.astype(np.int64), self._rows[nodes]


class DistFeature:
    """`features[ids]` takes each row from this host's `feature`, or else from the rank that has the
    same place on the row's host. All ranks must make this call, if only with no ids."""

    def __init__(self, feature: Any, info: PartitionInfo, comm: NcclComm) -> None:
        self.feature, self.info, self.comm = feature, info, comm
        with comm._group.raise_on_all():
            if (info.host, info.hosts) != (comm.host, comm.hosts):
                raise InputError(
                    f"info is for host {info.host} of {info.hosts}, but comm is for host "
                    f"{comm.host} of {comm.hosts}. Give both the same hosts."
                )
            no_rows = feature[torch.empty(0, dtype=torch.int64)]
        self._device = no_rows.device
        row = {"the shape of a row": no_rows.shape[1:], "the type of the rows": str(no_rows.dtype)}
        comm._group.check_same(row)

    def __getitem__(self, ids: Any) -> torch.Tensor:
        group, per_host = self.comm._group, self.comm.rank_per_host
        with group.raise_on_all():
            hosts, rows = self.info._located(ids)
        route = Route(group, placed(hosts * per_host + group.rank % per_host, self._device))
        asked = route.send(placed(rows, self._device))
        with group.raise_on_all():
            found = self.feature[asked]
        return route.answer(found)
