"""NCCL with one rank, started and called as a group's ranks do. A rehearsal has gloo in its place.

A group of one skips its exchanges, so this makes them on its wire. No GPU is opened beforehand,
since starting a group must leave CUDA alone.
"""

import os
import tempfile

import numpy as np
import torch
import torch.distributed as dist

import graphmill as gm
from benchmarks.gpu.figures import NO_GPU, Finding
from graphmill.distributed import group as groups
from graphmill.interop.torch import Embedding

OPENS_GPU = False


def results(_, small):
    if not (small or torch.cuda.device_count()):
        raise SystemExit(NO_GPU)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"RANK": "0", "WORLD_SIZE": "1", groups.RENDEZVOUS: folder}
        os.environ |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
        group = gm.Group(groups._default_process_group(30), timeout=30)
        yield from _findings(group, "cpu" if small else "cuda")
        dist.destroy_process_group()


def _exchanged(group, rows):
    """As `Collectives.start_all_to_all` does: bytes, with counts, and without blocking."""
    out = torch.empty_like(rows)
    sent, wire, counts = group._wire_bytes(rows), group._wire_bytes(out), [rows.nbytes]
    start = lambda: dist.all_to_all_single(wire, sent, counts, counts, async_op=True)  # noqa: E731
    return group._started(start, wire, out)()


def _findings(group, device):
    backends, rows = dist.get_backend_config(), torch.rand(1000, 7)
    holds = torch.equal(_exchanged(group, rows), rows) and not torch.cuda.is_initialized()
    yield Finding("An exchange on the CPU leaves CUDA alone", {"backends": backends}, holds)
    for name, each in {"floats": rows, "halves": rows.half(), "no rows": rows[:0].long()}.items():
        each = each.to(device)
        holds = group._wire(each) is each and torch.equal(_exchanged(group, each), each)
        yield Finding(f"All-to-all of {name}", {"device": str(each.device)}, holds)

    table = gm.EmbeddingTable(4, gm.SGD(1.0), initial_scale=0, group=group, device=device)
    model = torch.nn.Sequential(Embedding(table), torch.nn.Linear(4, 1)).to(device)
    model = torch.nn.parallel.DistributedDataParallel(model)
    model(torch.tensor([7, 7], device=device)).sum().backward()
    row, weight = (torch.as_tensor(t).cpu() for t in (table.pull([7]), model.module[1].weight.data))
    yield Finding("A table's step under DDP", {"rows": len(table)}, np.allclose(row, -2 * weight))
